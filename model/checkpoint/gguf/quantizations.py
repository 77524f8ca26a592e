"""The quantizations that a GGUF repository offers, as its files' names tell them.

A repository holds one model many times over, each in one file or in numbered parts, sometimes in a
folder of its own. Files that are not the model lie among them.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

_SUFFIX = re.compile(r"(?:-(?P<part>\d{5})-of-(?P<count>\d{5}))?\.gguf$", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
# Other tags are those of forks of llama.cpp, or of types that it has dropped.
_USUAL_TAG = re.compile(
    r"(?:UD-)?(?:Q[458]_[01]|Q[2-8]_K(?:_[SML]|_XL)?|IQ[1-4]_(?:X*S|M|NL)|(?:MX|NV)FP4(?:_MOE)?)"
)
_FLOAT_TAG = re.compile(r"(?:BF|FP?)(?:16|32)")
# Vision encoders, the heads that propose draft tokens, and the hidden files that macOS leaves. A
# whole model may have MTP in its name, but not at the start of its name or of its folder's.
_NOT_THE_MODEL = re.compile(r"MMPROJ|(?:^|/)(?:(?:MTP|EAGLE3|DFLASH|DSPARK)[-_./]|\.)")


@dataclass(frozen=True, slots=True)
class Quantization:
    stem: str  # its path, without the number of a part and without .gguf
    tag: str | None  # such as Q4_K_M or UD-Q4_K_XL
    parts: tuple[str, ...]  # every path that it needs, in order, whether or not it was found
    size: int  # bytes of the parts that were found
    is_whole: bool


def list_quantizations(sizes: Mapping[str, int]) -> list[Quantization]:
    """From a repository's paths and their sizes. The best come first."""
    found: dict[str, Quantization] = {}
    for path in sorted(sizes):
        if not (suffix := _SUFFIX.search(path)) or _NOT_THE_MODEL.search(path.upper()):
            continue
        stem = path[: suffix.start()]
        parts: tuple[str, ...] = (path,)
        tag = next(reversed(_TAG.findall(stem.upper())), None)
        if tag is None and "IMATRIX" in stem.upper():  # calibration data
            continue
        if count := suffix["count"]:
            if stem in found:
                continue
            rest = path[suffix.end("part") :]
            parts = tuple(f"{stem}-{part:05}{rest}" for part in range(1, max(int(count), 1) + 1))
        present = [sizes[part] for part in parts if part in sizes]
        # Where a repository has the same file both whole and in parts, the whole one sorts last.
        found[stem] = Quantization(stem, tag, parts, sum(present), len(present) == len(parts))
    return sorted(found.values(), key=_rank)


def list_mmprojs(sizes: Mapping[str, int], model: str = "", *, any_name: bool = True) -> list[str]:
    """The paths of the vision encoders that may be those of the file `model`. The best come first.

    They lie in its folder or above. Unless `any_name` will do, each is named after it or no model.
    """
    folders, ranks = PurePosixPath(model).parents, {}
    for path in map(PurePosixPath, sizes):
        name = path.name.upper()
        if "MMPROJ" not in name or not name.endswith(".GGUF") or name.startswith("."):
            continue
        own = _model_name(name)
        is_its_own = own in _model_name(PurePosixPath(model).name.upper())
        if not model or (path.parent in folders and (is_its_own or any_name)):
            tag = next(reversed(_TAG.findall(name)), None)
            rank = _rank(Quantization(str(path), tag, (), sizes[str(path)], True))
            ranks[str(path)] = -len(path.parents), not is_its_own, -len(own), rank, name
    return sorted(ranks, key=ranks.__getitem__)


def has_tag(name: str) -> bool:
    return bool(_TAG.search(name.upper()))


def _model_name(file_name: str) -> str:
    """The letters and digits of a file's name that say which model it belongs to."""
    return re.sub(r"MMPROJ|MODEL|VISION|[\W_]", "", _TAG.sub("", _SUFFIX.sub("", file_name)))


def matching(offered: Sequence[Quantization], wanted: str) -> list[Quantization]:
    """`wanted` is a tag, or the path or name of any part, in either case."""
    tag, stem = wanted.upper(), _SUFFIX.sub("", wanted).upper()
    return (
        [each for each in offered if each.tag == tag]
        or [each for each in offered if each.stem.upper() == stem]
        or [each for each in offered if PurePosixPath(each.stem).name.upper() == stem]
        or [each for each in offered if each.tag == f"UD-{tag}"]
    )


def label(quantization: Quantization, offered: Sequence[Quantization]) -> str:
    """What names this one alone, after the colon."""
    if quantization.tag and len(matching(offered, quantization.tag)) == 1:
        return quantization.tag
    return f"{quantization.stem}.gguf"


def _rank(quantization: Quantization) -> tuple[int, int]:
    """Larger is better, but floats take twice the time and memory of Q8_0, and gain very little."""
    if _USUAL_TAG.fullmatch(quantization.tag or ""):
        return 0, -quantization.size
    return (
        (1, quantization.size)
        if _FLOAT_TAG.fullmatch(quantization.tag or "")
        else (2, -quantization.size)
    )
