"""A GGUF model, read into what a folder that transformers saved would hold. See `Checkpoint`."""

import json
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tercet.model.checkpoint.entries import TensorEntry
from tercet.model.checkpoint.gguf import tokenizer
from tercet.model.checkpoint.gguf.header import GgufHeader
from tercet.model.checkpoint.gguf.mmproj import Mmproj
from tercet.model.checkpoint.gguf.parts import (
    ReadHeader,
    read_local_header,
    read_parts,
    without_part_number,
)
from tercet.model.checkpoint.gguf.tensors import ROPE_DIVISORS, GgufTensors
from tercet.model.checkpoint.identity import weights_identity
from tercet.model.checkpoint.text_files import TemplateSources
from tercet.model.errors import StartupError
from tercet.model.specs.config_fields import UnusableConfig, unusable
from tercet.model.specs.families import GGUF_LAYOUTS, read_spec
from tercet.model.specs.families.gguf_layout import GgufLayout, GgufMetadata
from tercet.model.specs.spec import ModelSpec

_SAMPLING = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}
_OTHER_KINDS = {  # by `general.type`
    "mmproj": "an encoder (mmproj), not a model: name the model's file, and this one in --mmproj",
    "adapter": "a LoRA adapter, not a model: name its base model's file",
    "imatrix": "an importance matrix, not a model: name the model's own file",
}
_MOST_ROPE_DIVISORS = 4096


class GgufModel:
    """`path` is any of its parts. With `read_header`, the files need not be on this machine yet."""

    def __init__(
        self, path: Path, read_header: ReadHeader | None = None, mmproj: Mmproj | None = None
    ) -> None:
        self.path = path
        self._read_header = read_header
        self._mmproj = mmproj
        self.image_processor_config = mmproj.image_processor_config if mmproj else {}

    def with_mmproj(self, mmproj: Mmproj) -> "GgufModel":
        """Raises `StartupError` for a file that is of another kind."""
        model = GgufModel(self.path, self._read_header, mmproj)
        model.parts = self.parts  # A header with a large vocabulary is slow to read.
        _ = model._layout
        return model

    @cached_property
    def parts(self) -> dict[Path, GgufHeader]:
        return read_parts(self.path, self._read_header or read_local_header)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        metadata = next(iter(self.parts.values())).metadata
        is_encoder = metadata.get("general.architecture") == "clip"  # Early ones have no type.
        kind = "mmproj" if is_encoder else str(metadata.get("general.type"))
        if kind in _OTHER_KINDS:
            raise StartupError(f"{self.path.name} is {_OTHER_KINDS[kind]}.")
        return metadata

    @property
    def name(self) -> str:
        """The file's name, which tells quantizations apart. Ollama's are only hashes, though."""
        if self.path.suffix.lower() == ".gguf":
            return Path(without_part_number(self.path.name)).stem
        stated = self.metadata.get("general.name")
        words = re.findall(r"[\w.+/-]+", stated[:100]) if isinstance(stated, str) else []
        return "-".join(words) or self.path.name

    @property
    def config(self) -> dict[str, Any]:
        """A gateway takes the text side of a model that we can't run, and needs only this much."""
        try:
            return self._layout.config
        except StartupError:
            architecture = self.metadata.get("general.architecture")
            context = self.metadata.get(f"{architecture}.context_length")
            return {"model_type": str(architecture), "max_position_embeddings": context}

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        stated = {
            ours: self.metadata[key] for key, ours in _SAMPLING.items() if key in self.metadata
        }
        return stated | {"eos_token_id": sorted(tokenizer.eos_ids(self.metadata))}

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return tokenizer.named_tokens(self.metadata)

    def tokenizer(self) -> Tokenizer:
        return tokenizer.read_tokenizer(self.metadata)

    def chat_templates(self) -> TemplateSources | None:
        return tokenizer.read_templates(self.metadata)

    @cached_property
    def tensors(self) -> GgufTensors:
        return GgufTensors(self._entries.values(), self._layout)

    @cached_property
    def spec(self) -> ModelSpec:
        with self._reading_metadata():
            spec = read_spec(self._layout.config, self.tensors)
        self.tensors.check(spec)
        return spec

    def weight_files(self) -> list[Path]:
        return list(self._headers)

    def identity(self, *, any_copy: bool) -> bytes:
        types = {name: entry.stored_as for name, entry in self._entries.items()}
        tensors = {path: header.tensors.values() for path, header in self._headers.items()}
        return weights_identity(json.dumps([self.config, types]), tensors, any_copy=any_copy)

    @property
    def _headers(self) -> dict[Path, GgufHeader]:
        return self.parts | ({self._mmproj.path: self._mmproj.header} if self._mmproj else {})

    @cached_property
    def _entries(self) -> dict[str, TensorEntry]:
        entries: dict[str, TensorEntry] = {}
        for path, header in self.parts.items():
            for name, tensor in header.tensors.items():
                if name in entries:
                    raise StartupError(
                        f"{entries[name].file.name} and {path.name} both have the tensor "
                        f"{name!r:.80}: download the parts again."
                    )
                entries[name] = TensorEntry.of(path, name, tensor)
        return entries | (self._mmproj.entries if self._mmproj else {})

    @cached_property
    def _layout(self) -> GgufLayout:
        architecture = self.metadata.get("general.architecture")
        if not isinstance(architecture, str) or architecture not in GGUF_LAYOUTS:
            raise StartupError(
                f"{self.path.name} has the architecture {architecture!r:.80}, which is not "
                f"supported: choose a GGUF file with one of {', '.join(GGUF_LAYOUTS)}, or serve "
                "it with --engine llama.cpp."
            )
        if not any(name.startswith("blk.0.") for name in self._entries):
            raise StartupError(
                f"{self.path.name} lacks the model's layers, as a draft head (mtp) or a "
                "vocabulary does: name the model's own file."
            )
        prefix = f"{architecture}."
        own = {k.removeprefix(prefix): v for k, v in self.metadata.items() if k.startswith(prefix)}
        # A vision encoder's layers have tensors of the same names, such as attn_q.bias.
        shapes = {name: e.shape for name, e in self._entries.items() if not name.startswith("v.")}
        with self._reading_metadata():
            if any(key.startswith("prism.hadamard.") for key in self.metadata):
                raise unusable("weights under a Hadamard transform are not supported")
            layout = GGUF_LAYOUTS[architecture](GgufMetadata(own, shapes))
            # They change no shape, so a check of the headers alone can do without them.
            if ROPE_DIVISORS in self._entries and self._read_header is None:
                divisors = _read_rope_divisors(self._entries[ROPE_DIVISORS])
                layout.config["rope_scaling"]["frequency_divisors"] = divisors
        return self._mmproj.added_to(layout, GgufMetadata(own, shapes)) if self._mmproj else layout

    @contextmanager
    def _reading_metadata(self) -> Iterator[None]:
        try:
            yield
        except UnusableConfig as error:
            raise StartupError(
                f"The metadata of {self.path.name} can't be used: {error.cause}. Choose another "
                "file, or serve this one with --engine llama.cpp."
            ) from None


def _read_rope_divisors(entry: TensorEntry) -> list[float]:
    count = math.prod(entry.shape)
    if entry.stored_as != "F32" or not 0 < count <= _MOST_ROPE_DIVISORS:
        raise unusable(f"{ROPE_DIVISORS} is not one F32 for each frequency")
    with entry.file.open("rb") as file:
        file.seek(entry.start)
        return list(struct.unpack(f"<{count}f", file.read(entry.end - entry.start)))
