"""Published models' shapes, as networks with random weights."""

import torch

from tercet.model.compute.models.loading import build_network
from tercet.model.compute.network import ForwardBatch
from tercet.model.specs.families import read_spec
from tests.support.batches import make_batch
from tests.support.deepseek_v4 import FLASH
from tests.support.random_weights import RandomWeights

QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
QWEN3_CODER_30B = QWEN3_8B | {
    "model_type": "qwen3_moe",
    "max_position_embeddings": 262144,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "rope_theta": 1e7,
}
QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": False,
}
QWEN3_5_35B = QWEN3_5_27B | {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
_QWEN3_5_ENCODER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_QWEN3_5_ENCODER |= {"num_position_embeddings": 2304, "patch_size": 16, "spatial_merge_size": 2}
_QWEN3_5_ENCODER |= {"temporal_patch_size": 2, "hidden_act": "gelu_pytorch_tanh"}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "rope_theta": 150000,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "mxfp4"},
}
TOY = QWEN3_8B | {
    "vocab_size": 280,
    "max_position_embeddings": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
# One layer of each kind, and one more that routes by scores.
V4_FLASH_LAYERS = FLASH | {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4, 0]}
_V4_ENCODINGS = {
    r"\.experts\.": "fp4",
    r"shared_experts|\.w[qo]_[ab]\.|attn\.wkv\.": "fp8",
}


def with_images(qwen3_5):
    """As Qwen3.5 is published, with a vision encoder around the text model."""
    return {
        "model_type": qwen3_5["model_type"].removesuffix("_text"),
        "text_config": qwen3_5,
        "vision_config": _QWEN3_5_ENCODER | {"out_hidden_size": qwen3_5["hidden_size"]},
        "tie_word_embeddings": False,
        "image_token_id": 248056,
        "vision_start_token_id": 248053,
        "vision_end_token_id": 248054,
    }


def random_network(config, backend, weights_device=None):
    is_v4 = config["model_type"] == "deepseek_v4"
    encodings, experts = _V4_ENCODINGS if is_v4 else {}, config.get("n_routed_experts", 1)
    network = build_network(
        read_spec(config),
        RandomWeights(weights_device or backend.device, encodings, experts),
        backend,
    )
    RandomWeights.forget()
    return network


def batch_of(chunks, groups=1):
    """From each sequence's first position and length."""
    tables = [list(range(-(-(start + count) // 32))) for start, count in chunks]
    new = [([0] * n, start, table) for (start, n), table in zip(chunks, tables, strict=True)]
    batch = make_batch(new, groups=groups)
    fields = (batch.tokens, batch.positions, batch.query_starts, batch.block_tables)
    slots = torch.arange(len(chunks), dtype=torch.int32)
    return ForwardBatch(*fields, wanted=batch.query_starts[1:] - 1, states=slots)
