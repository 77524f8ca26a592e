"""From a GGUF repository on the hub to one of its quantizations, on this machine.

Whatever can be refused from the headers is refused before any weight is downloaded. A gateway needs
nothing more than those, so for it they are cached alone, beside the repository's snapshots. So is
the list of the repository's files, so that a name means the same whatever has been downloaded.
"""

import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import msgspec

from tercet.model.checkpoint import hub
from tercet.model.checkpoint.checkpoint import Checkpoint, ImageSettings
from tercet.model.checkpoint.fetch_mmproj import wants_mmproj, with_mmproj
from tercet.model.checkpoint.folder import WEIGHT_INDEX, WHOLE_WEIGHTS
from tercet.model.checkpoint.gguf.header import GgufError, GgufHeader, read_header
from tercet.model.checkpoint.gguf.model import GgufModel
from tercet.model.checkpoint.gguf.parts import ReadHeader
from tercet.model.checkpoint.gguf.quantizations import (
    Quantization,
    label,
    list_mmprojs,
    list_quantizations,
    matching,
)
from tercet.model.checkpoint.gguf.tokenizer import check_tokenizer
from tercet.model.errors import StartupError
from tercet.model.units import in_units

logger = logging.getLogger("tercet")

# Takes a checkpoint whose weights are known only by their headers. It may refuse.
Preflight = Callable[[Checkpoint], None]
# Gives the bytes that are free for a model, or None if it can't tell. It may take seconds.
FreeMemory = Callable[[], int | None]

# The rest is for KV and working space, and for weights that are a little larger once loaded.
_SHARE_FOR_FILES = 0.7
_FILE_LIST = "files.msgpack"


def open_gguf(
    path: Path, name: str | None, *, weights: bool, read_header: ReadHeader | None = None
) -> Checkpoint:
    """Without `weights`, only the tokenizer and the template have to be of a kind that we know."""
    model = GgufModel(path, read_header)
    if weights:
        _ = model.spec  # for its refusals
    check_tokenizer(model.metadata)
    return Checkpoint(path, name or model.name, model)


def cached_gguf(model: hub.HubModel, weights: bool, free_memory: FreeMemory) -> Checkpoint | None:
    """None unless the cache has a whole quantization that `model` may mean. Uses no network."""
    for path, name, is_header in _cached_files(model, weights, free_memory):
        read = _read_saved_header if is_header else None
        with suppress(msgspec.DecodeError):  # A saved header is only a copy of the hub's.
            return open_gguf(path, name, weights=weights, read_header=read)
    return None


def with_cached_mmproj(
    cached: Checkpoint, model: hub.HubModel, images: ImageSettings
) -> Checkpoint | None:
    """None if the operator has named a file that can only be on the hub. Uses no network."""
    snapshot = _cached_snapshot(model)
    assert snapshot is not None
    (folder, listed), named = snapshot, images.mmproj
    sizes = _sizes(folder)
    if images.enabled and named and not (named in sizes or Path(named).expanduser().is_file()):
        return None
    offered = list_mmprojs(dict.fromkeys(listed, 0), cached.path.relative_to(folder).as_posix())
    if offered and sizes.keys().isdisjoint(offered) and wants_mmproj(cached, images):
        logger.info("For images, start once with --mmproj %s, which downloads it.", offered[0])
    return with_mmproj(cached, images, folder, sizes)


def fetch_unread_gguf(model: hub.HubModel, free_memory: FreeMemory) -> tuple[Path, str]:
    """The first file and the name of a model for another engine, so nothing in it is refused."""
    for path, name, _ in _cached_files(model, True, free_memory):
        return path, name
    repository = hub.Repository(model)
    offered = list_quantizations({path: file.size for path, file in repository.files.items()})
    if not offered:
        raise StartupError(f"{model.repo_id} has no GGUF model: name a repository that does.")
    chosen, name = _choose(model, offered, offered, free_memory, True, "on the hub")
    _record_files(repository, offered)
    repository.download(chosen.parts)
    return repository.folder / chosen.parts[0], name


def _cached_files(
    model: hub.HubModel, weights: bool, free_memory: FreeMemory
) -> Iterator[tuple[Path, str, bool]]:
    """Each first file that would do, with the model's name, and whether it is only a header."""
    if (snapshot := _cached_snapshot(model)) is None:
        return
    folder, listed = snapshot
    if model.quantization is None and not listed.isdisjoint((WHOLE_WEIGHTS, WEIGHT_INDEX)):
        return
    for source in (folder,) if weights else (folder, _headers_folder(folder)):
        sizes = _sizes(source)
        whole = [each for each in list_quantizations(sizes) if each.is_whole]
        offered = list_quantizations(dict.fromkeys(listed, 0) | sizes)
        if model.quantization:
            meant = {each.stem for each in matching(offered, model.quantization)}
            whole = [each for each in whole if each.stem in meant]
        if whole:
            chosen, name = _choose(model, whole, offered, free_memory, weights, "in the cache")
            yield source / chosen.parts[0], name, source != folder


def _cached_snapshot(model: hub.HubModel) -> tuple[Path, set[str]] | None:
    """With the paths of all the repository's files, as far as they are known."""
    if (snapshot := hub.cached_snapshot(model)) is None:
        return None
    folder, listed = snapshot
    with suppress(OSError, msgspec.DecodeError):  # Another tool may have filled the cache.
        saved = (_headers_folder(folder) / _FILE_LIST).read_bytes()
        listed |= msgspec.msgpack.decode(saved, type=set[str])
    return folder, listed


def _sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def download_gguf(
    model: hub.HubModel,
    repository: hub.Repository,
    weights: bool,
    preflight: Preflight | None,
    free_memory: FreeMemory,
    images: ImageSettings,
) -> Checkpoint:
    sizes = {path: file.size for path, file in repository.files.items()}
    offered = list_quantizations(sizes)
    chosen, name = _choose(model, offered, offered, free_memory, weights, "on the hub")
    folder = repository.folder

    @cache
    def read_remote_header(path: Path) -> GgufHeader:
        file = path.relative_to(folder).as_posix()
        try:
            return read_header(partial(repository.leading_bytes, file), repository.size(file))
        except GgufError as error:
            raise StartupError(f"{file} of {name} {error}: choose another file.") from None

    first = folder / chosen.parts[0]
    on_the_hub = open_gguf(first, name, weights=weights, read_header=read_remote_header)
    if weights:
        on_the_hub = with_mmproj(on_the_hub, images, folder, sizes, read_remote_header)
    if preflight:
        preflight(on_the_hub)
    _record_files(repository, offered)
    if not weights:
        for part in chosen.parts:
            _save(_headers_folder(folder) / part, read_remote_header(folder / part))
        return on_the_hub
    # The encoder comes first, since a model that is whole in the cache is used as it is.
    if mmproj := [path for path in sizes if str(folder / path) == on_the_hub.images.mmproj]:
        repository.download(mmproj)
    repository.download(chosen.parts)
    downloaded = Checkpoint(first, name, images=on_the_hub.images)
    _ = downloaded.spec  # for its refusals
    return downloaded


def _record_files(repository: hub.Repository, offered: Sequence[Quantization]) -> None:
    # The revision is about to name this commit, which must not lose what an earlier one had.
    parts = (part for each in offered if each.is_whole for part in each.parts)
    repository.link_downloaded([*parts, *list_mmprojs(dict.fromkeys(repository.files, 0))])
    _save(_headers_folder(repository.folder) / _FILE_LIST, list(repository.files))


def _choose(
    model: hub.HubModel,
    choices: Sequence[Quantization],
    offered: Sequence[Quantization],
    free_memory: FreeMemory,
    weights: bool,
    where: str,
) -> tuple[Quantization, str]:
    """One of `choices`, and the model's name, which tells it from all that are `offered`."""
    if model.quantization is None:
        candidates = [each for each in choices if each.is_whole] or choices
        chosen, reason = _best(candidates, free_memory if weights else lambda: None, where)
    else:
        chosen, reason = _named(model.repo_id, model.quantization, choices), None
    name = str(replace(model, quantization=label(chosen, offered)))
    if reason and weights:
        logger.info("Using %s (%s), %s.", name, in_units(chosen.size), reason)
    return chosen, name


def _named(repo_id: str, wanted: str, offered: Sequence[Quantization]) -> Quantization:
    found = matching(offered, wanted)
    if len(found) == 1:
        return found[0]
    if not offered:
        raise StartupError(f"{repo_id} has no GGUF model: leave out {':' + wanted!r}.")
    by_size = sorted(found or offered, key=lambda each: each.size)
    choices = ", ".join(f"{label(each, offered)} ({in_units(each.size)})" for each in by_size)
    cause = "several GGUF models with the tag" if found else "no GGUF model named"
    raise StartupError(f"{repo_id} has {cause} {wanted!r}: after the colon, put one of {choices}.")


def _best(
    offered: Sequence[Quantization], free_memory: FreeMemory, where: str
) -> tuple[Quantization, str]:
    """With the reason for it. A file's size is known before its header has been read."""
    if len(offered) == 1:
        return offered[0], f"the only quantization {where}"
    among = f"of the {len(offered)} quantizations {where}"
    smallest = min(offered, key=lambda each: each.size)
    if (free := free_memory()) is None:
        usual = next(iter(matching(offered, "Q4_K_M")), smallest)
        return usual, f"a small one {among}, since the free memory is unknown"
    limit = f"{_SHARE_FOR_FILES:.0%} of the {in_units(free)} of memory that is free"
    for each in offered:
        if each.size <= _SHARE_FOR_FILES * free:
            return each, f"the best {among} that takes at most {limit}"
    return smallest, f"the smallest {among}, since each takes over {limit}"


def _headers_folder(snapshot: Path) -> Path:
    return snapshot.parents[1] / "gguf-headers" / snapshot.name


def _save(path: Path, content: GgufHeader | list[str]) -> None:
    with suppress(OSError):  # The next start would only have to ask the hub again.
        path.parent.mkdir(parents=True, exist_ok=True)
        # Another process may be reading it, so it is replaced in one step.
        draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
        draft.write_bytes(msgspec.msgpack.encode(content))
        draft.replace(path)


def _read_saved_header(path: Path) -> GgufHeader:
    return msgspec.msgpack.decode(path.read_bytes(), type=GgufHeader)
