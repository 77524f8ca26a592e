"""Finds the `mmproj` file of a GGUF model, beside it on this machine or in its repository.

A file that the operator named must work, or start-up fails. One that was only found is passed over
with a warning, since the model serves text without it.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tercet.model.checkpoint.checkpoint import Checkpoint, ImageSettings
from tercet.model.checkpoint.gguf.mmproj import Mmproj
from tercet.model.checkpoint.gguf.model import GgufModel
from tercet.model.checkpoint.gguf.parts import ReadHeader, read_local_header
from tercet.model.checkpoint.gguf.quantizations import has_tag, list_mmprojs
from tercet.model.errors import StartupError
from tercet.model.specs.families import qwen_vision

logger = logging.getLogger("tercet")


def wants_mmproj(checkpoint: Checkpoint, images: ImageSettings) -> bool:
    """Whether one is to be looked for."""
    can_use_one = checkpoint.config.get("model_type") in qwen_vision.MODEL_TYPES
    return images.enabled and not images.mmproj and can_use_one and not checkpoint.spec.pooler


def with_local_mmproj(checkpoint: Checkpoint, images: ImageSettings) -> Checkpoint:
    """A folder may hold many models, so a file that is named after another is never taken."""
    folder = checkpoint.path.parent
    # A large quantization has a folder of its own, which is named after it.
    root = folder.parent if has_tag(folder.name) else folder
    files = (path for each in (folder, root) for path in each.glob("*") if path.is_file())
    sizes = {path.relative_to(root).as_posix(): path.stat().st_size for path in files}
    return with_mmproj(checkpoint, images, root, sizes, any_name=False)


def with_mmproj(
    checkpoint: Checkpoint,
    images: ImageSettings,
    root: Path,
    sizes: Mapping[str, int],
    read_header: ReadHeader = read_local_header,
    *,
    any_name: bool = True,
) -> Checkpoint:
    """`sizes` are those of the files under `root`, by their paths, which `read_header` reads."""
    if images.enabled and images.mmproj:
        path = Path(images.mmproj).expanduser().absolute()
        if images.mmproj in sizes and not path.is_file():
            return _attached(checkpoint, images, root / images.mmproj, read_header)
        if not path.is_file():
            others = " or ".join(list_mmprojs(sizes)) or "the file's path"
            raise StartupError(f"--mmproj {images.mmproj!r} names no file: give {others}.")
        return _attached(checkpoint, images, path, read_local_header)
    if wants_mmproj(checkpoint, images):
        model = checkpoint.path.relative_to(root).as_posix()
        faults = []
        for name in list_mmprojs(sizes, model, any_name=any_name):
            try:
                return _attached(checkpoint, images, root / name, read_header)
            except StartupError as error:
                faults.append(error)
        if faults:
            logger.warning("This model will read only text. %s", faults[0])
    return replace(checkpoint, images=replace(images, mmproj=""))


def _attached(
    checkpoint: Checkpoint, images: ImageSettings, path: Path, read_header: ReadHeader
) -> Checkpoint:
    assert isinstance(checkpoint.opened, GgufModel)
    mmproj = Mmproj(path, read_header(path))
    opened = checkpoint.opened.with_mmproj(mmproj)
    checkpoint = replace(checkpoint, opened=opened, images=replace(images, mmproj=str(path)))
    if checkpoint.spec.vision_encoder is None:
        raise mmproj.unusable(checkpoint.vision_fault or "it lacks the encoder's tensors")
    logger.info("Using the vision encoder in %s.", path.name)
    return checkpoint
