"""A few layers of a large model at its true widths, with random weights, as a Q4_K_M GGUF file.

    python -m benchmarks.real_shapes qwen4-35b-a3b qwen4.gguf

It is for `tercet bench` beside llama-server. It needs llama.cpp's source in LLAMA_CPP_SOURCE, and a
llama-quantize as new as that on PATH. The tokenizer is SmolLM2's, whose small vocabulary keeps the
output head from outweighing so few layers. Sizes that are not given are transformers' defaults.

Only 16 experts of a layer are converted and quantized, and the file repeats those. That saves most
of the time, and a server still reads each copy from memory of its own.
"""

import argparse
import json
import math
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import ReaderTensor
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig

from tercet.model.specs.families import read_spec
from tercet.model.specs.spec import ModelSpec, tensors_in
from tests.support import converter, gguf_files

# The tests' helpers have no annotations.
_convert: Any = converter.convert
_rewrite_file: Any = gguf_files.rewrite_file

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DISTINCT_EXPERTS = 16
_COMMON: dict[str, Any] = {"vocab_size": 49152, "max_position_embeddings": 262144}
_COMMON |= {"bos_token_id": 1, "eos_token_id": 2}
_QWEN35 = {
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_interleaved": True}
    | {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}
SHAPES: Mapping[str, Mapping[str, Any]] = {
    # 4 layers of 40.
    "qwen35-35b-a3b": {
        **_QWEN35,
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
        "hidden_size": 2048,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    # 8 layers of 32.
    "qwen35-4b": {
        **_QWEN35,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 8,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_key_value_heads": 4,
    },
    # 4 layers of 40. llama.cpp knows the mixtures only as qwen4_exp, which is the same network.
    "qwen4-35b-a3b": {
        "model_type": "qwen4_exp_text",
        "num_hidden_layers": 4,
        "layer_types": [*["linear_attention"] * 3, "full_attention"],
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "output_gate_type": "sigmoid",
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 20_000,
        "split_ngram_parts": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7}
        | {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    },
    # 6 layers of 30.
    "gemma-4-26b-a4b": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 6,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
    },
    # 4 layers of 24: one for each of its four blocks, of which the middle two run three times.
    "inkling-2-mini": {
        "model_type": "inkling2_loop_text",
        "num_hidden_layers": 4,
        "num_experts": 128,
        "unpadded_vocab_size": 49152,
        "layer_types": [*["hybrid_sliding"] * 3, "hybrid"],
        "n_layers_per_attn_res_block": 1,
        "loop_config": {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 64}
        | {"is_varloop": False},
    },
}
_ARCHITECTURES = {
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen4_exp_text": "Qwen4ExpForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "inkling2_loop_text": "Inkling2LoopForCausalLM",
}


class _Stacked:
    """In place of a checkpoint's tensor names, it says that the experts are stacked."""

    def __contains__(self, name: object) -> bool:
        return str(name).endswith("experts.gate_up_proj")


def random_tensors(spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    torch.manual_seed(0)
    noise = torch.randn(10_000_019)  # Its length is prime, so that no two rows are alike.
    hashing = _ngram_hashing(spec)
    for name, tensor in {each.name: each for each in tensors_in(spec)}.items():
        if name in hashing:
            yield name, hashing[name]
            continue
        shape = tensor.stored_shape
        if "norm" in name or name.endswith(("scale", "scalar")):
            is_offset = spec.model_type.startswith("qwen") and "linear_attn" not in name
            yield name, torch.full(shape, 0.0 if is_offset else 1.0, dtype=torch.bfloat16)
            continue
        # Large embeddings keep the tokens distinct, so that routing spreads over the experts.
        spread = 0.3 * shape[-1] ** -0.5 if len(shape) > 1 else 0.01
        if tensor.name == spec.embedding.name and spec.head:
            spread = 1.0
        values = (noise.roll(int(torch.randint(len(noise), ()))) * spread).bfloat16()
        count = math.prod(shape)
        yield name, values[:count].repeat(-(-count // len(values)))[:count].view(shape)


def _ngram_hashing(spec: ModelSpec) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for ngrams in filter(None, (layer.ngram_embedding for layer in spec.layers)):
        heads = (ngrams.size - 1) * ngrams.heads
        rows = sum(part.shape[0] for part in ngrams.table) // heads
        parts = ngrams.multipliers, ngrams.head_rows, ngrams.head_offsets
        multipliers = 2 * torch.randint(2**40, (ngrams.size,)) + 1
        values = multipliers, rows - torch.arange(heads), rows * torch.arange(heads)
        tensors |= dict(zip((each.name for each in tensors_in(parts)), values, strict=True))
    return tensors


def write_checkpoint(folder: Path, shape: Mapping[str, Any]) -> None:
    """A tensor at a time, so that the model need not fit in memory."""
    sizes = {**_COMMON, **shape}
    if sizes.pop("num_experts", None):
        name = "n_routed_experts" if "inkling" in shape["model_type"] else "num_experts"
        sizes[name] = _DISTINCT_EXPERTS
    config = AutoConfig.for_model(**sizes).to_dict()
    config |= {key: value for key, value in shape.items() if key == "loop_config"}  # as published
    config["architectures"] = [_ARCHITECTURES[shape["model_type"]]]
    files: dict[str, str] = {}
    for name, tensor in random_tensors(read_spec(config, _Stacked())):
        files[name] = f"model-{len(files):05}.safetensors"
        save_file({name: tensor}, folder / files[name])
    if shape["model_type"] == "qwen4_exp_text":
        # The converter knows only the published layer types, which AutoConfig would rename.
        config |= {"model_type": "unknown to AutoConfig", "layer_types": shape["layer_types"]}
    tokenizer = json.loads(Path(hf_hub_download(_TOKENIZER, "tokenizer_config.json")).read_text())
    tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast"
    shutil.copyfile(hf_hub_download(_TOKENIZER, "tokenizer.json"), folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def repeat_experts(source: Path, output: Path, count: int) -> None:
    def repeated(tensor: ReaderTensor) -> tuple[object, object]:
        data: Any = tensor.data
        if tensor.name.endswith(".ffn_gate_inp.weight"):
            # Published routers are bfloat16 values, which GGUF keeps in float32.
            data = (torch.randn(count, data.shape[1]) * data.std()).bfloat16().float().numpy()
        elif "_exps." in tensor.name or "exp_probs_b" in tensor.name:
            data = np.concatenate([data] * (count // _DISTINCT_EXPERTS))
        return data, tensor.tensor_type

    _rewrite_file(source, output, repeated, {"expert_count": count})


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a few layers of a large model as GGUF.")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.output.parent) as name:
        write_checkpoint(folder := Path(name), SHAPES[arguments.shape])
        floats, quantized = folder / "floats.gguf", folder / "quantized.gguf"
        options = ["--no-mtp"] if arguments.shape.startswith("qwen") else []
        command = [folder, "--outtype", "f16", "--outfile", floats, *options]
        _convert(command, pre_tokenizer="smollm")
        subprocess.run(["llama-quantize", floats, quantized, "Q4_K_M"], check=True)
        if count := SHAPES[arguments.shape].get("num_experts"):
            repeat_experts(quantized, arguments.output, count)
        else:
            quantized.rename(arguments.output)


if __name__ == "__main__":
    main()
