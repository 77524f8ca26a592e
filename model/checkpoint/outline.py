"""As much of a model as its memory plan needs, which is never its weights.

The tensors' headers make the plan exact, and are read if they are on this machine or on the hub.
Without them, the config alone gives an estimate.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tercet.model.checkpoint import folder as files
from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.fetch import fetch_checkpoint, opening
from tercet.model.checkpoint.fetch_gguf import FreeMemory
from tercet.model.checkpoint.gguf.parts import is_gguf
from tercet.model.errors import StartupError
from tercet.model.specs.families import qwen_vision, read_spec
from tercet.model.specs.memory import TensorStorage
from tercet.model.specs.spec import ModelSpec
from tercet.model.specs.stated_storage import StatedStorage
from tercet.model.specs.tensors import Scope


@dataclass(frozen=True, slots=True)
class Outline:
    name: str
    spec: ModelSpec
    storage: TensorStorage

    @property
    def is_estimate(self) -> bool:
        return isinstance(self.storage, StatedStorage)


class _WouldDownload(Exception):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint


def read_outline(model: str, free_memory: FreeMemory) -> Outline:
    """`model` is what `tercet serve` takes, or a config file, or a folder with only a config."""
    with opening(model):
        path = Path(model).expanduser()
        if path.is_file() and not is_gguf(path):
            is_named = path.name == "config.json"
            config = files.read_config(path.parent) if is_named else files.read_json(path)
            return _from_config(path.resolve().parent.name if is_named else path.name, config)
        if (path / "config.json").is_file():
            name = path.resolve().name
            if all(each.is_file() for each in files.weight_files(path)):
                return _from_headers(Checkpoint(path, name))
            if not any(path.glob("*.gguf")):
                return _from_config(name, files.read_config(path))
    try:
        return _from_headers(fetch_checkpoint(model, _stop, free_memory, without_headers=_stop))
    except _WouldDownload as stopped:
        checkpoint = stopped.checkpoint
    if checkpoint.opened is None:
        return _from_config(checkpoint.name, checkpoint.config)
    return _from_headers(checkpoint)


def _stop(checkpoint: Checkpoint) -> NoReturn:
    raise _WouldDownload(checkpoint)


def _from_headers(checkpoint: Checkpoint) -> Outline:
    checkpoint.tensors.check(checkpoint.spec)
    return Outline(checkpoint.name, checkpoint.spec, checkpoint.tensors)


def _from_config(name: str, config: Mapping[str, Any]) -> Outline:
    spec = read_spec(config)
    with suppress(StartupError):  # The model would be served without that vision encoder.
        spec = qwen_vision.with_encoder(spec, config, Scope())
    return Outline(name, spec, StatedStorage(config))
