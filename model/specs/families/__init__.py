"""The registry of model families. Each family is one module, which reads a config into a spec.

A family is listed once its logits have been compared with transformers'. A key that a config leaves
out has the default that transformers gives it for that `model_type`.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any

from tercet.model.errors import StartupError
from tercet.model.specs.families import (
    bert,
    deepseek_v3,
    deepseek_v4,
    deepseek_v4_gguf,
    deepseek_v32,
    deepseek_v41,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    idefics3,
    inkling2,
    llama,
    minimax_m2,
    mistral3,
    muse_glimmer,
    qwen3,
    qwen3_next,
    qwen4,
    smollm3,
)
from tercet.model.specs.families.gguf_layout import GgufLayout, GgufMetadata
from tercet.model.specs.pooling import (
    ENCODER_TYPES,
    read_pooling,
    with_pooler,
    without_model_prefix,
)
from tercet.model.specs.quantization_config import read_quantization
from tercet.model.specs.spec import ModelSpec
from tercet.model.specs.tensors import Scope

FAMILIES: Mapping[str, Callable[[Mapping[str, Any], Scope], ModelSpec]] = {
    "llama": llama.read_llama,
    "mistral": llama.read_mistral,
    "mistral3": mistral3.read_mistral3,
    "ministral3": mistral3.read_ministral3,
    "gemma3": gemma3.read_gemma3,
    "gemma3_text": gemma3.read_gemma3,
    "gemma4": gemma4.read_gemma4,
    "gemma4_text": gemma4.read_gemma4,
    "gemma4_unified": gemma4.read_gemma4,
    "gemma4_unified_text": gemma4.read_gemma4,
    "muse_glimmer": muse_glimmer.read_muse_glimmer,
    "muse_glimmer_text": muse_glimmer.read_muse_glimmer,
    "qwen2": qwen3.read_qwen2,
    "qwen3": qwen3.read_qwen3,
    "qwen3_moe": qwen3.read_qwen3_moe,
    "qwen3_next": qwen3_next.read_qwen3_next,
    "qwen3_5": qwen3_next.read_qwen3_5,
    "qwen3_5_text": qwen3_next.read_qwen3_5,
    "qwen3_5_moe": qwen3_next.read_qwen3_5,
    "qwen3_5_moe_text": qwen3_next.read_qwen3_5,
    "qwen4": qwen4.read_qwen4,
    "qwen4_text": qwen4.read_qwen4,
    "qwen4_moe": qwen4.read_qwen4,
    "qwen4_moe_text": qwen4.read_qwen4,
    "qwen4_exp": qwen4.read_qwen4,
    "qwen4_exp_text": qwen4.read_qwen4,
    "inkling2": inkling2.read_inkling2,
    "inkling2_text": inkling2.read_inkling2,
    "inkling2_loop": inkling2.read_inkling2,
    "inkling2_loop_text": inkling2.read_inkling2,
    "glm4_moe": glm4_moe.read_glm4_moe,
    "glm4_moe_lite": deepseek_v3.read_glm4_moe_lite,
    "glm_moe_dsa": deepseek_v32.read_glm_moe_dsa,
    "minimax_m2": minimax_m2.read_minimax_m2,
    "gpt_oss": gpt_oss.read_gpt_oss,
    "deepseek_v3": deepseek_v3.read_deepseek_v3,
    "kimi_k2": deepseek_v3.read_deepseek_v3,
    "kimi_k25": deepseek_v3.read_kimi_k25,
    "deepseek_v32": deepseek_v32.read_deepseek_v32,
    "deepseek_v4": deepseek_v4.read_deepseek_v4,
    "deepseek_v41": deepseek_v41.read_deepseek_v41,
    "idefics3": idefics3.read_idefics3,
    "smolvlm": idefics3.read_idefics3,
    "smollm3": smollm3.read_smollm3,
    "granite": granite.read_granite,
    "granitemoe": granite.read_granite,
    **dict.fromkeys(ENCODER_TYPES, bert.read_bert),
}
# By a GGUF file's `general.architecture`.
GGUF_LAYOUTS: Mapping[str, Callable[[GgufMetadata], GgufLayout]] = {
    "llama": llama.gguf_layout,
    "mistral3": mistral3.gguf_layout,
    "gemma3": gemma3.gguf_layout,
    "gemma4": gemma4.gguf_layout,
    "muse-glimmer": muse_glimmer.gguf_layout,
    "qwen2": qwen3.qwen2_gguf_layout,
    "qwen3": qwen3.qwen3_gguf_layout,
    "qwen3moe": qwen3.qwen3_moe_gguf_layout,
    "qwen3next": qwen3_next.qwen3_next_gguf_layout,
    "qwen35": qwen3_next.qwen3_5_gguf_layout,
    "qwen35moe": qwen3_next.qwen3_5_gguf_layout,
    "qwen4exp": qwen4.gguf_layout,
    "inkling2": inkling2.gguf_layout,
    "inkling2_loop": inkling2.gguf_layout,
    "glm4moe": glm4_moe.gguf_layout,
    "glm-dsa": deepseek_v32.glm_moe_dsa_gguf_layout,
    "minimax-m2": minimax_m2.gguf_layout,
    "gpt-oss": gpt_oss.gguf_layout,
    "deepseek2": deepseek_v3.gguf_layout,
    "deepseek32": deepseek_v32.deepseek_v32_gguf_layout,
    "deepseek4": deepseek_v4_gguf.gguf_layout,
    "deepseek41": deepseek_v41.gguf_layout,
    "smollm3": smollm3.gguf_layout,
    "granite": granite.gguf_layout,
    "granitemoe": granite.gguf_layout,
    "bert": bert.gguf_layout,
}


def read_spec(config: Mapping[str, Any], tensor_names: Container[str] = ()) -> ModelSpec:
    """Raises `StartupError` for a model that we can't run.

    `tensor_names` are the checkpoint's, where they are known. They decide only among the namings
    in which a family is published.
    """
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise StartupError(
            f"The architecture {model_type!r} is not supported: choose a model whose model_type "
            f"is one of {', '.join(FAMILIES)}, serve its GGUF file with --engine llama.cpp, or "
            "serve it from another engine with --upstream."
        )
    read_quantization(config)  # for its refusals
    read_family, root = FAMILIES[model_type], Scope(tensor_names)
    if pooling := read_pooling(config):
        return with_pooler(read_family(config, without_model_prefix(root)), config, pooling)
    return read_family(config, root)
