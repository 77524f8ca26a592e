"""Random DeepSeek-V4 checkpoints, in the layout in which DeepSeek publishes its own."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.published import dequantized, fp4, fp8
from tests.support.tiny_text import write_text_side

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
MARKERS = ("<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜")
QUANTIZED = {
    "expert_dtype": "fp4",
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}
FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "max_position_embeddings": 1048576,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],  # The last is the prediction layer's.
    "num_nextn_predict_layers": 1,
    "num_hash_layers": 3,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
TINY = FLASH | {
    "vocab_size": 288,
    "max_position_embeddings": 16384,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_hash_layers": 1,
    "num_attention_heads": 8,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 8,
    "index_n_heads": 16,  # With fewer, many scores are exactly zero, and ties break by chance.
    "index_head_dim": 16,
    "index_topk": 4,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,  # low enough to bite
    "rope_scaling": FLASH["rope_scaling"] | {"original_max_position_embeddings": 1024},
}


def write_deepseek_v4(folder, config=TINY | QUANTIZED, *, seed=0, maker=None):
    """A checkpoint that can be served: a shard for each layer, and a tokenizer with the markers."""
    tokenizer = write_text_side(folder, template=None, eos=EOS, special=(BOS,), markers=MARKERS)
    ids = {"bos_token_id": tokenizer.token_to_id(BOS), "eos_token_id": tokenizer.token_to_id(EOS)}
    (folder / "config.json").write_text(json.dumps(config | ids))
    files = {}
    for number, shard in enumerate((maker or Maker)(config, seed).shards(), start=1):
        save_file(shard, folder / (file := f"model-{number:05}.safetensors"))
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def load_oracle(folder):
    """transformers' model in float32, by its own renaming and its own dequantization.

    It would do both as it loads, but only with accelerate, which nothing else needs.
    """
    from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    for scale in [name for name in tensors if name.endswith(".scale")]:
        name = scale.removesuffix("scale") + "weight"
        tensors[name] = dequantized({name: tensors[name], scale: tensors.pop(scale)})
    model, report = DeepseekV4ForCausalLM.from_pretrained(
        None,
        config=DeepseekV4Config(**config),
        state_dict=tensors,
        dtype=torch.float32,
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model.eval()


class Maker:
    """Nothing is left at zero or one, where transformers starts it: that would hide mistakes."""

    def __init__(self, config, seed):
        self._config = config
        self._hidden = config["hidden_size"]
        self._quantized = "quantization_config" in config
        self._generator = torch.Generator().manual_seed(seed)

    def shards(self):
        config, layers = self._config, self._config["num_hidden_layers"]
        yield self._matrix("embed", config["vocab_size"], self._hidden)
        for layer, ratio in enumerate(config["compress_ratios"]):
            name = f"layers.{layer}" if layer < layers else f"mtp.{layer - layers}"
            yield self._layer(name, ratio, hashed=layer < config["num_hash_layers"])
        yield (
            self._gates("hc_head", config["hc_mult"], scales=1)
            | self._norm("norm", self._hidden)
            | self._matrix("head", config["vocab_size"], self._hidden)
        )

    def _layer(self, name, ratio, hashed):
        streams = self._config["hc_mult"]
        tensors = self._attention(f"{name}.attn", ratio) | self._experts(f"{name}.ffn", hashed)
        for half in ("attn", "ffn"):
            tensors |= self._norm(f"{name}.{half}_norm", self._hidden)
            tensors |= self._gates(f"{name}.hc_{half}", (2 + streams) * streams, scales=3)
        return tensors

    def _attention(self, name, ratio):
        config, hidden = self._config, self._hidden
        heads, dim, rank = config["num_attention_heads"], config["head_dim"], config["q_lora_rank"]
        narrow = config["o_groups"] * config["o_lora_rank"]
        tensors = (
            {f"{name}.attn_sink": self._noise(heads)}
            | self._fp8(f"{name}.wq_a", rank, hidden)
            | self._norm(f"{name}.q_norm", rank)
            | self._fp8(f"{name}.wq_b", heads * dim, rank)
            | self._fp8(f"{name}.wkv", dim, hidden)
            | self._norm(f"{name}.kv_norm", dim)
            | self._fp8(f"{name}.wo_a", narrow, heads * dim // config["o_groups"])
            | self._fp8(f"{name}.wo_b", hidden, narrow)
        )
        if ratio:
            tensors |= self._compressor(f"{name}.compressor", ratio, dim)
        if ratio == 4:
            heads, dim = config["index_n_heads"], config["index_head_dim"]
            tensors |= self._compressor(f"{name}.indexer.compressor", ratio, dim)
            tensors |= self._fp8(f"{name}.indexer.wq_b", heads * dim, rank)
            tensors |= self._matrix(f"{name}.indexer.weights_proj", heads, hidden)
        return tensors

    def _compressor(self, name, ratio, dim):
        width = 2 * dim if ratio == 4 else dim
        rate = self._config.get("compress_rate_csa" if ratio == 4 else "compress_rate_hca", ratio)
        return (
            {f"{name}.ape": self._noise(rate, width)}
            | self._matrix(f"{name}.wkv", width, self._hidden)
            | self._matrix(f"{name}.wgate", width, self._hidden)
            | self._norm(f"{name}.norm", dim)
        )

    def _experts(self, name, hashed):
        config, hidden = self._config, self._hidden
        count, inner = config["n_routed_experts"], config["moe_intermediate_size"]
        tensors = self._matrix(f"{name}.gate", count, hidden)
        if hashed:
            ranking = self._noise(config["vocab_size"], count)
            tensors[f"{name}.gate.tid2eid"] = ranking.topk(config["num_experts_per_tok"]).indices
        else:
            tensors[f"{name}.gate.bias"] = 0.1 * self._noise(count)
        for part, shape in {
            "w1": (inner, hidden),
            "w2": (hidden, inner),
            "w3": (inner, hidden),
        }.items():
            tensors |= self._fp8(f"{name}.shared_experts.{part}", *shape)
            for expert in range(count):
                tensors |= self._fp4(f"{name}.experts.{expert}.{part}", *shape)
        return tensors

    def _gates(self, name, outputs, scales):
        inputs = self._config["hc_mult"] * self._hidden
        return {
            f"{name}_fn": self._noise(outputs, inputs) * inputs**-0.5,
            f"{name}_base": 0.5 * self._noise(outputs),
            f"{name}_scale": 1 + 0.2 * self._noise(scales),
        }

    def _norm(self, name, size):
        return {f"{name}.weight": (1 + 0.2 * self._noise(size)).bfloat16()}

    def _matrix(self, name, outputs, inputs):
        return {f"{name}.weight": self._noise(outputs, inputs).mul_(inputs**-0.5).bfloat16()}

    def _fp8(self, name, *shape):
        plain = self._matrix(name, *shape)
        return fp8(*plain.popitem(), ue8m0=True) if self._quantized else plain

    def _fp4(self, name, *shape):
        plain = self._matrix(name, *shape)
        return fp4(*plain.popitem()) if self._quantized else plain

    def _noise(self, *shape):
        return torch.randn(shape, generator=self._generator)
