"""A tiny random DeepSeek-V4.1 in the published layout, and llama-server's logprobs for it.

transformers has no module for it, and few builds of llama.cpp do yet. So the logprobs are kept in a
file, which `python -m tests.support.deepseek_v41` writes with the llama-server on PATH.
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import torch

from tercet.model.checkpoint.engram_tokens import token_map
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tests.support import deepseek_v4
from tests.support.exactness import random_tokens
from tests.support.gguf_files import rewrite_file
from tests.support.networks import logits_alone, network_of
from tests.support.published import fp8
from tests.support.tiny_text import write_text_side

RECORDING = Path(__file__).parents[1] / "data" / "deepseek-v41-logprobs.json"
RECORDED_IDS = 3  # At each position, the recording has the logprobs of the first tokens.
_YARN = {"rope_type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1}
_NOT_IN_V41 = ("architectures", "model_type", "num_hash_layers", "torch_dtype")
FLASH = {key: value for key, value in deepseek_v4.FLASH.items() if key not in _NOT_IN_V41} | {
    "hidden_size": 5120,
    "num_hidden_layers": 40,
    "compress_ratios": [0, 0, *[2] * 18, *[1] * 20, 0, 0, 0],
    "q_lora_rank": 1280,
    "moe_intermediate_size": 2304,
    "n_routed_experts": 384,
    "rms_norm_eps": 1e-20,
    "rope_scaling": _YARN | {"original_max_position_embeddings": 65536},
    "index_n_heads": 32,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "engram_layer_ids": [1, 14],
    "engram_num_embeddings": [384006168, 384016682],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 16000000,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 99092,
}
_AS_TINY_V4 = {k: v for k, v in deepseek_v4.TINY.items() if deepseek_v4.FLASH[k] != v}
# It has a layer of each kind that V4.1-Flash has, and the tests' texts pass each of its budgets.
TINY = (FLASH | _AS_TINY_V4) | {
    "num_hash_layers": 0,
    "rope_scaling": _YARN | {"original_max_position_embeddings": 1024},
    "num_hidden_layers": 6,
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4],
    "index_n_heads": 24,
    "index_topk": 6,
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 4,
    "candidate_block_size": 3,
    "engram_layer_ids": [0, 1],
    "engram_vocab_size": 20,
    "engram_num_embeddings": [204, 358],
    "engram_n_heads": 2,
    "engram_head_dim": 64,
}
_QUANTIZATION = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}


def published(text_config):
    return {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "quantization_config": _QUANTIZATION | {"expert_dtype": "fp4"},
        "text_config": text_config | {"model_type": "deepseek_v41_text"},
    }


def write_deepseek_v41(folder):
    markers = {"eos": deepseek_v4.EOS, "special": (deepseek_v4.BOS,)}
    tokenizer = write_text_side(folder, template=None, markers=deepseek_v4.MARKERS, **markers)
    ids = token_map(tokenizer)
    sizes = {"vocab_size": len(ids), "engram_compressed_vocab_size": len(set(ids))}
    return deepseek_v4.write_deepseek_v4(folder, published(TINY | sizes), maker=_Maker)


def one_pass_oracle(folder):
    """In transformers' place: the reference kernels on a whole text, which the recording checks."""
    network = network_of(folder, ReferenceBackend(torch.float32))
    return lambda ids, **_: SimpleNamespace(logits=logits_alone(network, ids[0].tolist())[None])


class _Maker(deepseek_v4.Maker):
    def __init__(self, config, seed):
        super().__init__(config | config["text_config"], seed)
        self._generator = np.random.RandomState(seed)  # Its values never change with the version.

    def shards(self):
        for shard in super().shards():
            yield {name: tensor for name, tensor in shard.items() if "hc_head" not in name}

    def _layer(self, name, ratio, hashed):
        config, hidden, layer = self._config, self._hidden, int(name.partition(".")[2])
        tensors, own = super()._layer(name, 0, hashed), f"{name}.attn"
        dim, key_dim, heads = config["head_dim"], config["index_head_dim"], config["index_n_heads"]
        if layer in config["kv_source_layer_ids"]:
            for part in ("wkv", "wgate")[:ratio]:
                tensors |= self._matrix(f"{own}.compressor.{part}", dim, hidden)
            tensors |= self._norm(f"{own}.compressor.norm", dim)
            tensors |= self._matrix(f"{own}.indexer.wk", key_dim, dim)
            tensors |= self._norm(f"{own}.indexer.k_norm", key_dim)
        if layer in config["index_source_layer_ids"]:
            tensors |= self._fp8(f"{own}.indexer.wq_b", heads * key_dim, config["q_lora_rank"])
            tensors |= self._matrix(f"{own}.indexer.weights_proj", heads, hidden)
        if layer in config["engram_layer_ids"]:
            rows = config["engram_num_embeddings"][config["engram_layer_ids"].index(layer)]
            tensors |= self._engram(f"{name}.engram", rows)
        return tensors

    def _engram(self, name, rows):
        config, hidden = self._config, self._hidden
        dim, streams = config["engram_head_dim"], config["hc_mult"]
        inputs = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"] * dim
        tensors = fp8(f"{name}.embed.weight", 0.3 * self._noise(rows, dim), (1, 32), ue8m0=True)
        for part in "qk":
            tensors[f"{name}.{part}_weight"] = (1 + 0.2 * self._noise(streams, hidden)).bfloat16()
        return tensors | self._fp8(f"{name}.wkv", (streams + 1) * hidden, inputs)

    def _fp8(self, name, *shape):
        return fp8(*self._matrix(name, *shape).popitem(), (32, 32), ue8m0=True)

    def _noise(self, *shape):
        return torch.from_numpy(self._generator.standard_normal(shape)).float()


def _in_float32(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type), gguf.GGMLQuantizationType.F32


def _record():
    from tests.support.converter import convert
    from tests.support.llama import llama_logprobs

    with tempfile.TemporaryDirectory() as name:
        folder, prompt = write_deepseek_v41(Path(name)), random_tokens(20, 0)
        convert([folder, "--outfile", folder / "a.gguf", "--outtype", "f32"], vocabulary=False)
        # llama.cpp rounds activations to int8 for MXFP4, so it gets the same values as floats.
        floats = rewrite_file(folder / "a.gguf", folder / "b.gguf", _in_float32)
        tokens, logprobs = llama_logprobs(floats, prompt, 80)
    kept = [[round(each, 5) for each in step[:RECORDED_IDS]] for step in logprobs]
    RECORDING.write_text(json.dumps({"prompt": prompt, "reply": tokens, "logprobs": kept}) + "\n")


if __name__ == "__main__":
    _record()
