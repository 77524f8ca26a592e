"""`Checkpoint`, through which the rest of Tercet reads a model's files, whatever their format.

Each part is read when it is first asked for, and whatever can't be read is a `StartupError` that
names the file. Settings have the keys that transformers gives them, in a GGUF model too.
"""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
from tokenizers import Tokenizer

from tercet.model.checkpoint.gguf.mmproj import Mmproj
from tercet.model.checkpoint.gguf.model import GgufModel
from tercet.model.checkpoint.gguf.parts import read_local_header
from tercet.model.checkpoint.gguf.tensors import GgufTensors
from tercet.model.checkpoint.identity import weights_hash
from tercet.model.checkpoint.safetensors_model import SafetensorsModel
from tercet.model.checkpoint.tensors import TensorIndex
from tercet.model.checkpoint.text_files import TemplateSources
from tercet.model.errors import StartupError
from tercet.model.protocol import WorkerConfig
from tercet.model.specs.config_fields import UnusableConfig
from tercet.model.specs.families import qwen_vision
from tercet.model.specs.spec import ModelSpec, tensors_in
from tercet.model.specs.tensors import Scope

logger = logging.getLogger("tercet")


@dataclass(frozen=True, slots=True)
class ImageSettings:
    enabled: bool = True  # Otherwise the vision encoder is left out.
    size: int | None = None  # the operator's limit on an image's longer side
    mmproj: str = ""  # the file that has a GGUF model's vision encoder


DEFAULT_IMAGES, NO_IMAGES = ImageSettings(), ImageSettings(enabled=False)


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # of a folder as transformers saves one, or of a GGUF file
    name: str = "The model"  # as the operator knows it
    # Given only where the files have been opened already, or are still on the hub.
    opened: SafetensorsModel | GgufModel | None = field(default=None, compare=False)
    images: ImageSettings = DEFAULT_IMAGES

    @classmethod
    def for_worker(cls, config: WorkerConfig, name: str = "The model") -> Self:
        images = ImageSettings(config.images, config.image_size, config.mmproj)
        return cls(Path(config.checkpoint), name, images=images)

    @cached_property
    def _files(self) -> SafetensorsModel | GgufModel:
        if self.opened or not self.path.is_file():
            return self.opened or SafetensorsModel(self.path)
        model, mmproj = GgufModel(self.path), Path(self.images.mmproj)
        if not (self.images.enabled and self.images.mmproj):
            return model
        return model.with_mmproj(Mmproj(mmproj, read_local_header(mmproj)))

    @property
    def folder(self) -> Path:
        return self.path.parent if isinstance(self._files, GgufModel) else self.path

    @property
    def config(self) -> dict[str, Any]:
        return self._files.config

    @property
    def generation_config(self) -> dict[str, Any]:
        return self._files.generation_config

    @property
    def tokenizer_config(self) -> dict[str, Any]:
        return self._files.tokenizer_config

    @property
    def image_processor_config(self) -> dict[str, Any]:
        return self._files.image_processor_config

    def tokenizer(self) -> Tokenizer:
        """A new one each time, which the caller may change."""
        return self._files.tokenizer()

    def chat_templates(self) -> TemplateSources | None:
        return self._files.chat_templates()

    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, which templates read as variables."""
        spellings = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in self.tokenizer_config.items()
            if name.endswith("_token")
        }
        return {name: text for name, text in spellings.items() if isinstance(text, str)}

    def eos_ids(self) -> set[int]:
        """Some tools save an id as a string or a float, or save the token's spelling instead."""
        ids: set[int] = set()
        for settings in (self.generation_config, self.config, self.config.get("text_config")):
            value = settings.get("eos_token_id") if isinstance(settings, dict) else None
            for written in value if isinstance(value, list) else [value]:
                try:
                    token = msgspec.convert(written, int | None, strict=False)
                except msgspec.ValidationError:
                    token = self.tokenizer().token_to_id(str(written))
                    if token is None:
                        logger.warning("The eos_token_id %r is no token, and is ignored.", written)
                if token is not None:
                    ids.add(token)
        return ids

    @property
    def tensors(self) -> TensorIndex | GgufTensors:
        return self._files.tensors

    @property
    def spec(self) -> ModelSpec:
        return self._spec_and_vision_fault[0]

    @property
    def takes_images(self) -> bool:
        """Whether a vision encoder that the config states is to be loaded, and can be."""
        is_optional = qwen_vision.states_encoder(self.config)
        return self.images.enabled and not (is_optional and self.spec.vision_encoder is None)

    @property
    def vision_fault(self) -> str | None:
        """Why an optional vision encoder was left out of `spec`, though its weights are here."""
        return self._spec_and_vision_fault[1] if qwen_vision.states_encoder(self.config) else None

    @cached_property
    def _spec_and_vision_fault(self) -> tuple[ModelSpec, str | None]:
        spec = self._files.spec
        if not self.images.enabled:
            return replace(spec, vision_encoder=None), None
        if not qwen_vision.has_weights(root := Scope(self.tensors)):
            return spec, None
        try:
            whole = qwen_vision.with_encoder(spec, self.config, root, self.images.size)
            for tensor in tensors_in(whole.vision_encoder):
                self.tensors.locate(tensor)
        except StartupError as error:
            cause = error.cause if isinstance(error, UnusableConfig) else str(error)
            return spec, cause.removesuffix(".")
        return whole, None

    def identity(self, *, any_copy: bool = False) -> bytes:
        """As `identity.weights_identity`."""
        return self._files.identity(any_copy=any_copy)

    def weights_hash(self) -> str:
        return weights_hash(self._files.weight_files())
