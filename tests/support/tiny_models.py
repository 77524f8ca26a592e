"""Tiny checkpoints with random weights, written by transformers, which is also their oracle."""

from copy import deepcopy

import torch

SHAPE = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
# The epsilon is large enough for a norm to show whether its input has the right scale.
_MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "rms_norm_eps": 0.05}
_MULTIPLIERS |= {"attention_multiplier": 0.15, "logits_scaling": 1.5}
DENSE = {
    "llama": {},
    "mistral": {"sliding_window": 24},
    "qwen2": {},
    "qwen3": {"head_dim": 20},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None}
    | {"bos_token_id": None, "eos_token_id": None},
    "granite": _MULTIPLIERS,
}
_EXPERTS = {"head_dim": 16, "moe_intermediate_size": 40, "num_experts_per_tok": 2}
_GROUPED = _EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1}
_GROUPED |= {"first_k_dense_replace": 1, "num_hidden_layers": 3, "routed_scaling_factor": 1.5}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0}
_YARN |= {"original_max_position_embeddings": 64}
_DELTA = {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
_SPARSE_DELTA = _DELTA | _EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 24}
_LATENT = _GROUPED | {"num_key_value_heads": 6, "q_lora_rank": 28, "kv_lora_rank": 24}
_LATENT |= {"v_head_dim": 10, "head_dim": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12}
_DEEPSEEK_V3 = _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
MIXTURES_AND_HYBRIDS = {
    "qwen3_moe": _EXPERTS | {"num_experts": 6, "norm_topk_prob": True},
    "glm4_moe": _GROUPED | {"attention_bias": True, "use_qk_norm": True},
    "minimax_m2": _EXPERTS
    | {"num_local_experts": 6, "rotary_dim": 8, "bos_token_id": None, "eos_token_id": None},
    "gpt_oss": _EXPERTS
    | {"num_local_experts": 6, "sliding_window": 9, "swiglu_limit": 2.0, "rope_parameters": _YARN},
    "deepseek_v3": _DEEPSEEK_V3,
    "granitemoe": _MULTIPLIERS | {"num_local_experts": 6, "num_experts_per_tok": 2},
    "qwen3_next": _SPARSE_DELTA,
    "qwen3_5": _DELTA,
    "qwen3_5_moe": _SPARSE_DELTA,
}
# The tests' texts pass every window, index budget and period below. With few heads an indexer's
# scores would tie at 0, and transformers breaks such ties arbitrarily.
_QWEN4 = _DELTA | {"hc_count": 3, "hc_lowrank": 8, "output_gate_type": "sigmoid"}
_QWEN4 |= {"indexer_n_heads": 16, "indexer_head_dim": 12, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_budget": 24, "indexer_compress_ratio": 4}
_QWEN4 |= {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5}}
_QWEN4["rope_parameters"] |= {"rope_type": "default", "mrope_section": [2, 1, 1]}
_NGRAMS = {"ple_layer_ids": [3], "ple_embed_dim": 32, "heads_per_ngram": 2, "eos_token_id": 55}
_NGRAMS |= {"ngram_vocab_size_base": 200, "split_ngram_parts": 3}
_WINDOWS = {"head_dim": 16, "sliding_window": 9, "final_logit_softcapping": 3.0}
_WINDOWS |= {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3_ROPE = {"full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0}}
_GEMMA3_ROPE |= {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
_GEMMA4 = _WINDOWS | {"global_head_dim": 32}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_MINISTRAL_ROPE = _YARN | {"original_max_position_embeddings": 32, "factor": 64.0}
_MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_INDEXER = {"index_topk": 20, "index_head_dim": 16, "index_n_heads": 24}
_INKLING = _EXPERTS | {"intermediate_size": 40, "n_routed_experts": 6, "unpadded_vocab_size": 296}
_INKLING |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16}
_INKLING |= {"sliding_window_size": 9, "d_rel": 4, "rel_extent": 40, "log_scaling_n_floor": 30}
_INKLING |= {"qk_l2_clip_threshold": 4.0, "rel_l2_clip_threshold": 2.0, "eos_token_id": 256}
_INKLING |= {"mlp_gate_softcap": 1.5, "mlp_up_softcap": 2.5, "final_logit_softcapping": 3.0}
_INKLING |= {"n_layers_per_attn_res_block": 2}
_LOOP = {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 8, "is_varloop": False}
INDEXED_AND_WINDOWED = {
    "qwen4_moe": _SPARSE_DELTA | _QWEN4 | _NGRAMS,
    "qwen4_exp": _SPARSE_DELTA | _QWEN4 | _NGRAMS,
    "qwen4": _QWEN4,
    # As 26B-A4B. `gemma4_text` is as the small models, E2B and E4B.
    "gemma4": _GEMMA4
    | _KEYS_AS_VALUES
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40}
    | {"hidden_size_per_layer_input": 0},
    "gemma4_text": _GEMMA4
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 301},
    "gemma4_unified_text": _GEMMA4 | _KEYS_AS_VALUES,
    "gemma3": _WINDOWS
    | {"query_pre_attn_scalar": 12, "rope_parameters": _GEMMA3_ROPE}
    | {"final_logit_softcapping": None},
    "mistral3": {"text_type": "ministral3", "head_dim": 16, "rope_parameters": _MINISTRAL_ROPE},
    "muse_glimmer": _WINDOWS | {"bos_token_id": None, "eos_token_id": None},
    "glm4_moe_lite": _LATENT | {"n_group": 1},
    "kimi_k25": _DEEPSEEK_V3 | {"n_group": 1},
    "deepseek_v32": _DEEPSEEK_V3 | _INDEXER,
    "glm_moe_dsa": _LATENT | _INDEXER | {"indexer_types": ["full", "full", "shared"]},
    "inkling2": _INKLING
    | {"num_hidden_layers": 3, "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"]},
    "inkling2_loop": _INKLING
    | {"num_hidden_layers": 7, "layer_types": [*["hybrid_sliding", "hybrid"] * 3, "hybrid"]}
    | {"loop_config": _LOOP},
}
FAMILIES = DENSE | MIXTURES_AND_HYBRIDS | INDEXED_AND_WINDOWED
_ENCODER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
_ENCODER |= {"out_hidden_size": 72, "num_position_embeddings": 4}
_VIT = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
_QWEN_VISION = {"vision_config": _ENCODER}
_INKLING_VISION = {"vision_config": _VIT | {"text_hidden_size": 72, "projection_hidden_dim": 8}}
# These are published with an image encoder around the text model.
_MULTIMODAL = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), _QWEN_VISION),
    "gemma3": {"vision_config": _VIT | {"image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": _VIT | {"head_dim": 8, "position_embedding_size": 4}},
    "mistral3": {"vision_config": _VIT | {"model_type": "pixtral", "image_size": 32}},
    "muse_glimmer": {"vision_config": _VIT, "out_hidden_size": 32, "projector_hidden_size": 8},
    "kimi_k25": {"vision_config": _VIT, "projection_hidden_size": 8},
    **dict.fromkeys(("inkling2", "inkling2_loop"), _INKLING_VISION),
}


def write_tiny_model(
    folder,
    model_type="llama",
    *,
    seed=0,
    dtype=torch.float32,
    max_shard_size="1GB",
    stacked=False,
    outer=None,
    **config,
):
    """Write config.json and the weights, and return the transformers model in float32.

    Experts are named as they are published, or `stacked` as transformers holds them.
    `outer` replaces keys of a multimodal model's own config, such as its `vision_config`.
    A type that ends in `_text` is a multimodal family's text model alone.
    For a checkpoint that can be served, call `write_text_side` first: this replaces its config.
    """
    sizes = FAMILIES[model_type if model_type in FAMILIES else model_type.removesuffix("_text")]
    model = _build(model_type, deepcopy(SHAPE | sizes | config), outer or {})
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        # transformers starts norms at one and biases at zero, which would hide mistakes in both.
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            spread = 1.5 * parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.2
            parameter.data = (noise * spread + _centre(name)).to(dtype)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.2, generator=generator)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5, generator=generator)
    model.save_pretrained(folder, max_shard_size=max_shard_size, save_original_format=not stacked)
    (folder / "generation_config.json").unlink(missing_ok=True)
    return model.float().eval()


def _centre(name):
    # A delta net with a low rate of decay remembers across chunks, so a wrong state shows.
    return -3 if name.endswith("A_log") else "norm" in name or name.endswith("scale")


def _build(model_type, settings, outer):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.initialization import no_init_weights

    auto = AutoModelForCausalLM
    if model_type in _MULTIMODAL:
        tied = settings.get("tie_word_embeddings", model_type.startswith("gemma"))
        auto = AutoModelForImageTextToText
        if "text_type" in settings:
            settings["model_type"] = settings.pop("text_type")
        parts = {"text_config": settings, **deepcopy(_MULTIMODAL[model_type] | outer)}
        settings = parts | {"tie_word_embeddings": tied}
    with no_init_weights():  # Each is about to be drawn again.
        model = auto.from_config(AutoConfig.for_model(model_type, **settings))
    model.tie_weights()
    return model
