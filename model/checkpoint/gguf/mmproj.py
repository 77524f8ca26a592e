"""An `mmproj` file, in which llama.cpp keeps a model's vision encoder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tercet.model.checkpoint.entries import TensorEntry
from tercet.model.checkpoint.gguf.header import GgufHeader
from tercet.model.errors import StartupError
from tercet.model.specs.config_fields import UnusableConfig, unusable
from tercet.model.specs.families import qwen_vision
from tercet.model.specs.families.gguf_layout import GgufLayout, GgufMetadata

_PROCESSOR_KEYS = {
    "vision.image_mean": "image_mean",
    "vision.image_std": "image_std",
    "vision.image_min_pixels": "min_pixels",
    "vision.image_max_pixels": "max_pixels",
}


@dataclass(frozen=True, slots=True)
class Mmproj:
    path: Path
    header: GgufHeader

    @property
    def entries(self) -> dict[str, TensorEntry]:
        """An audio encoder's tensors are left out."""
        tensors = self.header.tensors.items()
        own = ((name, tensor) for name, tensor in tensors if name.startswith(("v.", "mm.")))
        return {name: TensorEntry.of(self.path, name, tensor) for name, tensor in own}

    @property
    def image_processor_config(self) -> dict[str, Any]:
        return self._metadata.renamed(_PROCESSOR_KEYS)

    def added_to(self, layout: GgufLayout, model: GgufMetadata) -> GgufLayout:
        """The layout of a model together with this encoder. Raises `StartupError`."""
        try:
            if self.header.metadata.get("general.architecture") != "clip":
                raise unusable("it is not an mmproj file")
            if (kind := layout.config["model_type"]) not in qwen_vision.MODEL_TYPES:
                raise unusable(f"only Qwen3.5 and later take one, and this model is {kind}")
            vision_config, names = qwen_vision.mmproj_layout(self._metadata)
            sections = model.get("rope.dimension_sections", list[int], list[int]())[:3]
        except UnusableConfig as error:
            raise self.unusable(error.cause) from None
        # The axes matter only to images, so a model that has none leaves them unread.
        rope = layout.config["rope_scaling"] | ({"mrope_section": sections} if sections else {})
        config = layout.config | {"vision_config": vision_config, "rope_scaling": rope}
        return replace(layout, config=config, root={**layout.root, **names})

    def unusable(self, cause: str) -> StartupError:
        return StartupError(
            f"{self.path.name} can't be this model's vision encoder: {cause}. Name the mmproj file "
            "that came with the model in --mmproj."
        )

    @property
    def _metadata(self) -> GgufMetadata:
        values = {key.removeprefix("clip."): value for key, value in self.header.metadata.items()}
        return GgufMetadata(values, {name: entry.shape for name, entry in self.entries.items()})
