"""A folder of safetensors, JSON and text files, as transformers saves one. See `Checkpoint`."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from tercet.model.checkpoint import folder as files
from tercet.model.checkpoint.engram_tokens import with_token_map
from tercet.model.checkpoint.entries import TensorEntry
from tercet.model.checkpoint.headers import read_file_header
from tercet.model.checkpoint.identity import weights_identity
from tercet.model.checkpoint.pooling_files import read_pooling_config
from tercet.model.checkpoint.tensors import TensorIndex
from tercet.model.checkpoint.text_files import (
    TemplateSources,
    read_templates,
    read_tokenizer,
    read_tokenizer_config,
)
from tercet.model.errors import StartupError
from tercet.model.specs.families import read_spec
from tercet.model.specs.spec import ModelSpec


class SafetensorsModel:
    """`entries` describe weights that are not on this machine yet."""

    def __init__(self, folder: Path, entries: list[TensorEntry] | None = None) -> None:
        self.folder = folder
        self._entries = entries

    @cached_property
    def config(self) -> dict[str, Any]:
        config, pooling = files.read_config(self.folder), read_pooling_config(self.folder)
        return config | {"pooling_config": pooling} if config and pooling else config

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self._settings("generation_config.json")

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return read_tokenizer_config(self.folder)

    @cached_property
    def image_processor_config(self) -> dict[str, Any]:
        """Newer versions of transformers save it within the processor's settings."""
        nested = self._settings("processor_config.json").get("image_processor")
        return nested or self._settings("preprocessor_config.json")

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.folder, self.tokenizer_config)

    def chat_templates(self) -> TemplateSources | None:
        return read_templates(self.folder, self.tokenizer_config)

    @cached_property
    def tensors(self) -> TensorIndex:
        entries = self._entries or [e for file in self.weight_files() for e in read_entries(file)]
        return TensorIndex(entries, self.config)

    @cached_property
    def spec(self) -> ModelSpec:
        if not self.config:
            raise StartupError(f"{self.folder / 'config.json'} is missing or empty: restore it.")
        return read_spec(with_token_map(self.config, self.tokenizer), self.tensors)

    def weight_files(self) -> list[Path]:
        return files.weight_files(self.folder)

    def identity(self, *, any_copy: bool) -> bytes:
        config = json.dumps(self.config, sort_keys=True)
        tensors = {}
        for path in self.weight_files():
            with path.open("rb") as file:
                tensors[path] = read_file_header(file).values()
        return weights_identity(config, tensors, any_copy=any_copy)

    def _settings(self, name: str) -> dict[str, Any]:
        return files.read_optional_json(self.folder / name)


def read_entries(file: Path) -> list[TensorEntry]:
    remedy = "Download the model again."
    try:
        # safetensors checks the file. Opened for torch, it would map the whole file as writable.
        with safe_open(file, framework="numpy"), file.open("rb") as source:
            return [TensorEntry.of(file, *tensor) for tensor in read_file_header(source).items()]
    except FileNotFoundError:
        raise StartupError(f"{file} is missing. {remedy}") from None
    except OSError as error:
        raise StartupError(f"{file} can't be read ({error}). {remedy}") from None
    except SafetensorError as error:
        raise StartupError(f"{file} is truncated or damaged ({error}). {remedy}") from None
