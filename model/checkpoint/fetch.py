"""From the operator's MODEL, a path or a model on the hub, to a checked model on this machine.

Whatever can be refused from the small files is refused before any weight is downloaded. A model
that is whole in the cache is used as it is, with no network call, so it never changes by itself.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tercet.model.checkpoint import hub, pooling_files, text_files
from tercet.model.checkpoint.checkpoint import DEFAULT_IMAGES, Checkpoint, ImageSettings
from tercet.model.checkpoint.entries import TensorEntry
from tercet.model.checkpoint.fetch_gguf import (
    FreeMemory,
    Preflight,
    cached_gguf,
    download_gguf,
    fetch_unread_gguf,
    open_gguf,
    with_cached_mmproj,
)
from tercet.model.checkpoint.fetch_mmproj import with_local_mmproj
from tercet.model.checkpoint.folder import (
    QUANTIZATION_FILES,
    WEIGHT_INDEX,
    WHOLE_WEIGHTS,
    check_weight_file,
    weight_names,
)
from tercet.model.checkpoint.gguf.model import GgufModel
from tercet.model.checkpoint.gguf.parts import is_gguf
from tercet.model.checkpoint.gguf.quantizations import list_quantizations
from tercet.model.checkpoint.safetensors_model import SafetensorsModel
from tercet.model.errors import StartupError
from tercet.model.machine import available_memory
from tercet.model.specs.families import read_spec

_OPTIONAL = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    *QUANTIZATION_FILES,
)

Download = Callable[[Iterable[str]], None]


class _NotCached(Exception):
    pass


def fetch_checkpoint(
    model: str,
    preflight: Preflight | None = None,
    free_memory: FreeMemory = lambda: None,
    *,
    without_headers: Preflight | None = None,
    images: ImageSettings = DEFAULT_IMAGES,
) -> Checkpoint:
    """Blocks, for minutes if it downloads. Its thread can be abandoned at any point.

    `preflight` is called only if there are weights to download, and before any is. If their headers
    can't be read, `without_headers` is called in its place. `free_memory` is called only if there
    are several quantizations to choose from.
    """
    return _fetch(
        model, preflight, free_memory, weights=True, without_headers=without_headers, images=images
    )


def fetch_text_side(model: str) -> Checkpoint:
    """The config, tokenizer and templates alone, of any architecture."""
    return _fetch(model, None, lambda: None, weights=False)


def fetch_gguf_file(model: str) -> tuple[Path, str]:
    """The first file and the name of a GGUF model of any architecture, for another engine."""
    with opening(model):
        if path := _local_gguf(model, weights=True):
            return path, GgufModel(path).name
        if _local_folder(model):
            raise StartupError(f"{model!r} is not a GGUF model: name a .gguf file.")
    return fetch_unread_gguf(hub.HubModel.parse(model), available_memory)


def is_cached(model: str) -> bool:
    """Whether the hub's cache has all of this model, ready to serve. Uses no network."""
    try:
        _from_cache(hub.HubModel.parse(model), weights=True)
    except (_NotCached, StartupError):
        return False
    return True


def _fetch(
    model: str,
    preflight: Preflight | None,
    free_memory: FreeMemory,
    *,
    weights: bool,
    without_headers: Preflight | None = None,
    images: ImageSettings = DEFAULT_IMAGES,
) -> Checkpoint:
    with opening(model):
        gguf = _local_gguf(model, weights)
        folder = None if gguf else _local_folder(model)
        files = {path.name for path in folder.iterdir()} if folder else set()
    if gguf:
        checkpoint = open_gguf(gguf, None, weights=weights)
        with opening(model):
            return with_local_mmproj(checkpoint, images) if weights else checkpoint

    def with_images(checkpoint: Checkpoint) -> Checkpoint:
        if images.mmproj:
            raise StartupError(
                f"--mmproj is for a GGUF model, and {model} is not one: leave it out."
            )
        return replace(checkpoint, images=images)

    if folder:
        return with_images(_assemble(folder.name, folder, files, lambda paths: None, weights))
    hub_model = hub.HubModel.parse(model)
    if hub_model.quantization is None:
        with suppress(_NotCached):
            return with_images(_from_cache(hub_model, weights))
    if cached := cached_gguf(hub_model, weights, free_memory):
        if ready := with_cached_mmproj(cached, hub_model, images) if weights else cached:
            return ready
        hub_model = hub.HubModel.parse(cached.name)  # Only its mmproj is to be downloaded.
    repository = hub.Repository(hub_model)
    if hub_model.quantization or _gguf_models(repository.files, weights):
        return download_gguf(hub_model, repository, weights, preflight, free_memory, images)
    name, folder = str(hub_model), repository.folder

    def download(paths: Iterable[str]) -> None:
        paths = list(paths)
        shards = [path for path in paths if path.endswith(".safetensors")]
        lacking = not all((repository.folder / shard).is_file() for shard in shards)
        if preflight and lacking and (tensors := repository.tensors(shards)):
            entries = [TensorEntry.of(Path(name), *each) for each in tensors.items()]
            preflight(with_images(Checkpoint(folder, name, SafetensorsModel(folder, entries))))
        elif without_headers and lacking:
            without_headers(Checkpoint(folder, name))
        repository.download(paths)

    return with_images(_assemble(name, folder, repository.files, download, weights))


@contextmanager
def opening(model: str) -> Iterator[None]:
    """Turn a failure to read a local path into a `StartupError` that names it."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # the latter is pathlib's, for an unknown ~user
        raise StartupError(f"Can't open {model!r} ({error}): check the path.") from error


def _local_gguf(model: str, weights: bool) -> Path | None:
    """The GGUF file that `model` names, or that of a folder which has no other model."""
    path = Path(model).expanduser().absolute()  # A link's name, not its target's, leads to parts.
    if not path.is_dir():
        return path if path.is_file() and is_gguf(path) else None
    files = [*path.iterdir(), *path.glob("*/*.gguf")]  # A large quantization has its own folder.
    models = _gguf_models([each.relative_to(path).as_posix() for each in files], weights)
    if len(models) > 1:
        raise StartupError(f"{model!r} holds several GGUF models: name one of {models}.")
    return path / models[0] if models else None


def _gguf_models(files: Collection[str], weights: bool) -> list[str]:
    """The first file of each, or none if transformers' files give what is wanted."""
    has_weights = WHOLE_WEIGHTS in files or WEIGHT_INDEX in files
    if has_weights or (not weights and all(name in files for name in _required(files))):
        return []
    return sorted(each.parts[0] for each in list_quantizations(dict.fromkeys(files, 0)))


def _local_folder(model: str) -> Path | None:
    """None if there is no such folder, so that `model` can only be on the hub."""
    path = Path(model).expanduser().resolve()
    if path.is_dir():
        return path
    if model.lower().endswith(".gguf") and not hub.names_a_quantization(model):
        raise StartupError(f"{model!r} names no GGUF file on this machine: check the path.")
    if path.exists():
        raise StartupError(
            f"{model!r} is a file, but not GGUF: name the folder that holds its config.json."
        )
    return None


def _from_cache(model: hub.HubModel, weights: bool) -> Checkpoint:
    snapshot = hub.cached_snapshot(model)
    if snapshot is None:
        raise _NotCached
    folder, files = snapshot

    def require(paths: Iterable[str]) -> None:
        if not all((folder / path).is_file() for path in paths):
            raise _NotCached

    require(_required(files))
    if weights and files.isdisjoint((WHOLE_WEIGHTS, WEIGHT_INDEX)):
        raise _NotCached
    return _assemble(str(model), folder, files, require, weights)


def _assemble(
    name: str, folder: Path, files: Collection[str], download: Download, weights: bool
) -> Checkpoint:
    if weights:
        _check_format(name, files)
    for required in _required(files):
        if required not in files:
            raise StartupError(
                f"{name} has no {required}: name a model as transformers saves it today."
            )
    optional = [path for path in _OPTIONAL if path in files]
    download([*optional, *text_files.optional_names(files), *pooling_files.optional_names(files)])
    download(_required(files))
    checkpoint = Checkpoint(folder, name)
    text_files.check_tokenizer(files, checkpoint.tokenizer_config)
    config, _ = checkpoint.config, checkpoint.generation_config  # Both must be readable.
    if weights:
        read_spec(config)  # for its refusals
        _fetch_weights(folder, files, download)
    return checkpoint


def _required(files: Collection[str]) -> tuple[str, ...]:
    """Downloaded after the optional files, so that a snapshot which has them has the rest."""
    return "config.json", text_files.tokenizer_name(files)


def _fetch_weights(folder: Path, files: Collection[str], download: Download) -> None:
    if WHOLE_WEIGHTS not in files:
        download([WEIGHT_INDEX])
    names = weight_names(folder, files)
    download(names)
    for name in names:
        check_weight_file(folder / name)


def _check_format(name: str, files: Collection[str]) -> None:
    if WHOLE_WEIGHTS in files or WEIGHT_INDEX in files:
        return
    suffixes = {Path(path).suffix.lower() for path in files}
    if ".gguf" in suffixes:
        raise StartupError(
            f"{name} has GGUF files, but only encoders (mmproj), draft heads (mtp) or importance "
            "matrices: name the model itself."
        )
    if "adapter_config.json" in files:
        raise StartupError(f"{name} is an adapter: merge it into its base model, and name that.")
    if ".safetensors" not in suffixes and suffixes & {".bin", ".pt", ".pth"}:
        raise StartupError(
            f"{name} has only pickled weights, which can run code when loaded: "
            "convert them to safetensors."
        )
    raise StartupError(
        f"{name} has neither {WHOLE_WEIGHTS} nor {WEIGHT_INDEX}: "
        "name a model as transformers saves it."
    )
