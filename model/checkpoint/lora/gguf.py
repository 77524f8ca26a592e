"""A LoRA adapter in a GGUF file, as llama.cpp's convert_lora_to_gguf.py writes one.

The converter names and reorders an adapter's tensors as it does its model's. That is undone here,
so a GGUF adapter also fits a model in safetensors.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tercet.model.checkpoint.entries import FLOATS, TensorEntry
from tercet.model.checkpoint.gguf.header import GgufHeader
from tercet.model.checkpoint.gguf.parts import read_local_header
from tercet.model.checkpoint.gguf.tensors import GgufTensors
from tercet.model.checkpoint.lora.pairs import EMBEDDING, Factor, LoraPair, Projection
from tercet.model.errors import StartupError
from tercet.model.specs.blocks import BLOCK_TYPES
from tercet.model.specs.config_fields import UnusableConfig
from tercet.model.specs.families import FAMILIES, GGUF_LAYOUTS
from tercet.model.specs.families.gguf_layout import GgufMetadata
from tercet.model.specs.spec import AttentionSpec, DeltaNetSpec, LatentAttentionSpec, ModelSpec


def read_adapter_header(path: Path) -> GgufHeader:
    """Raises `StartupError` for a file that is not a plain LoRA adapter."""
    header = read_local_header(path)
    stated = header.metadata
    if (stated.get("general.type"), stated.get("adapter.type")) != ("adapter", "lora"):
        raise StartupError(
            f"{path.name} is a GGUF file, but not a LoRA adapter: name a file that llama.cpp's "
            "convert_lora_to_gguf.py made."
        )
    if stated.get("adapter.alora.invocation_tokens"):
        raise StartupError(f"{path.name} is an activated LoRA (aLoRA), which is not supported.")
    if str(architecture := stated.get("general.architecture")) not in GGUF_LAYOUTS:
        raise StartupError(
            f"{path.name} is for the architecture {architecture!r:.80}, which is not supported."
        )
    if not isinstance(stated.get("adapter.lora.alpha", 0), int | float):
        raise StartupError(f"{path.name} is damaged: its adapter.lora.alpha is no number.")
    return header


class GgufAdapter:
    """An `AdapterFile`."""

    def __init__(self, path: Path, spec: ModelSpec) -> None:
        header = read_adapter_header(path)
        self.files = (path,)
        self.entries = {name: TensorEntry.of(path, name, t) for name, t in header.tensors.items()}
        self._spec, self._alpha = spec, header.metadata.get("adapter.lora.alpha", 0)
        architecture = header.metadata["general.architecture"]
        try:
            layout = GGUF_LAYOUTS[architecture](GgufMetadata(_sizes(spec), {}))
        except UnusableConfig:
            layout = None
        converted_as = "llama" if spec.model_type == "mistral" else spec.model_type
        if layout is None or FAMILIES[layout.config["model_type"]] != FAMILIES[converted_as]:
            raise StartupError(
                f"{path.name} is for the architecture {architecture!r}, and can't be applied to "
                f"this {spec.model_type} model: name its base model, or its PEFT folder."
            )
        self._converted = GgufTensors((), layout).converted

    def pair(self, name: str) -> LoraPair | None:
        converted = self._converted(name.replace(".language_model.", "."))
        if converted is None or (factors := self._factors(converted.name, 2)) is None:
            return None
        a, b = factors
        if name == EMBEDDING:
            a, b = b.transposed(), a
        return replace(self._scaled(a, b), rows=converted.rows, columns=converted.columns)

    def expert_pair(self, layer: int, expert: int, projection: Projection) -> LoraPair | None:
        factors = self._factors(f"blk.{layer}.ffn_{projection}_exps.weight", 3)
        if factors is None or any(expert >= factor.shape[0] for factor in factors):
            return None
        return self._scaled(*(factor.expert(expert) for factor in factors))

    def saved_copy(self, name: str) -> None:
        """The converter leaves them out."""

    def _factors(self, name: str, dimensions: int) -> tuple[Factor, Factor] | None:
        a, b = (self.entries.get(f"{name}.lora_{letter}") for letter in "ab")
        if a is None or b is None or {len(a.shape), len(b.shape)} != {dimensions}:
            return None
        for entry in (a, b):
            entry.check_type(*FLOATS, *BLOCK_TYPES)
        return Factor.whole(a), Factor.whole(b)

    def _scaled(self, a: Factor, b: Factor) -> LoraPair:
        """As in llama.cpp, an alpha of 0 means no scaling."""
        return LoraPair(a, b, self._alpha / max(1, a.shape[0]) or 1.0)


def _sizes(spec: ModelSpec) -> dict[str, Any]:
    """The metadata that decides a family's layout, which an adapter's file doesn't repeat."""
    sizes = {
        "block_count": len(spec.layers),
        "context_length": spec.context_length,
        "embedding_length": spec.hidden_size,
    }
    for layer in spec.layers:
        match mixer := layer.mixer:
            case AttentionSpec() | LatentAttentionSpec():
                sizes["attention.head_count"] = mixer.heads.queries
                sizes["attention.head_count_kv"] = mixer.heads.kv
                sizes["attention.key_length"] = sizes["attention.value_length"] = mixer.heads.dim
            case DeltaNetSpec():
                sizes["ssm.group_count"], sizes["ssm.state_size"] = mixer.key_heads, mixer.key_dim
                sizes["ssm.time_step_rank"] = mixer.value_heads
                sizes["ssm.inner_size"] = mixer.value_heads * mixer.value_dim
                sizes["ssm.conv_kernel"] = mixer.convolution[0].shape[-1]
        if isinstance(mixer, LatentAttentionSpec):
            sizes["attention.kv_lora_rank"] = mixer.latent_dim
            sizes["rope.dimension_count"] = mixer.rope.dim
    return sizes
