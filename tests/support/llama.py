"""A real llama-server, on the same weights that Tercet's own tests use."""

import json
import re
from contextlib import contextmanager

import httpx
import pytest

from tests.support.processes import free_port, running, until
from tests.support.programs import require

_TOO_OLD = re.compile(r"unknown model architecture|missing tensor 'blk\.\d+\.indexer\.")
_ROTATED = re.compile(r"\.[qk]_proj\.")


def write_gguf(folder, path):
    """Convert a SmolLM2 checkpoint, in float32, which even a build without AVX computes well."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    half_head = config["hidden_size"] // heads // 2
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    ids = json.loads((folder / "tokenizer.json").read_text())
    controls = {token["id"] for token in ids["added_tokens"]}
    spellings = {id: token for token, id in ids["model"]["vocab"].items()}
    kinds = gguf.TokenType
    writer.add_token_list([spellings[id] for id in range(len(spellings))])
    writer.add_token_types(
        [kinds.CONTROL if id in controls else kinds.NORMAL for id in sorted(spellings)]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if _ROTATED.search(name):  # row i of a head pairs with i + half here, and with i + 1 there
            tensor = tensor.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_logprobs(gguf_path, prompt, count):
    """Continues the prompt in float32. Gives the new tokens, and all logprobs before each."""
    exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
    body = {"prompt": prompt, "n_predict": count, "n_probs": 10**4, "return_tokens": True}
    body |= {"seed": 0, "temperature": 2, "ignore_eos": True}
    try:
        with llama_server(gguf_path, *exact, "-c", 512, "-t", 1, "--no-warmup", "-np", 1) as server:
            reply = httpx.post(f"{server.url}/completion", json=body, trust_env=False, timeout=60)
    except AssertionError as failure:
        if _TOO_OLD.search(str(failure)):
            pytest.skip("this llama-server is older than the converter, and lacks the network")
        raise
    assert reply.is_success, reply.text
    steps = reply.json()["completion_probabilities"]
    by_id = [sorted(step["top_logprobs"], key=lambda each: each["id"]) for step in steps]
    return reply.json()["tokens"], [[each["logprob"] for each in step] for step in by_id]


@contextmanager
def llama_server(gguf_path, *arguments):
    port = free_port()
    options = ("--model", gguf_path, "--host", "127.0.0.1", "--port", port, *arguments)
    with running(require("llama-server"), *options) as child:
        child.url = child.wait_for(rf"listening on (http://127\.0\.0\.1:{port})")[1]
        until(lambda: httpx.get(f"{child.url}/health", trust_env=False).is_success)
        yield child
