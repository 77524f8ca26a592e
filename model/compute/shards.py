"""The tensors in a safetensors file, each mapped only for as long as it is in use.

safetensors checks the file. Its reader would then either keep every page mapped, or parse the
header again for each of a mixture's thousands of tensors, so the mapping is done here.
"""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model.errors import StartupError

REMEDY = "Download the model again."
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
INTEGERS = {
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_LENGTH_BYTES = 8  # ahead of the header


@dataclass(frozen=True, slots=True)
class Entry:
    file: Path
    name: str
    shape: tuple[int, ...]
    stored_as: str  # safetensors' name for the type
    start: int
    end: int

    def __str__(self) -> str:
        return f"{self.name} in {self.file.name}"

    def mapped(self) -> Tensor:
        """Costs nothing until it is read. FP8 and UE8M0 come as their bytes."""
        try:
            storage = torch.UntypedStorage.from_file(str(self.file), False, self.end)
        except RuntimeError as error:
            raise StartupError(f"{self.file} is truncated or gone ({error}). {REMEDY}") from None
        dtype = (FLOATS | INTEGERS).get(self.stored_as, torch.uint8)
        return torch.empty(0, dtype=dtype).set_(storage[self.start : self.end]).view(self.shape)


def list_entries(file: Path) -> list[Entry]:
    try:
        with safe_open(file, framework="pt"), file.open("rb") as source:
            length = int.from_bytes(source.read(_LENGTH_BYTES), "little")
            header = msgspec.json.decode(source.read(length))
    except FileNotFoundError:
        raise StartupError(f"{file} is missing. {REMEDY}") from None
    except OSError as error:
        raise StartupError(f"{file} can't be read ({error}). {REMEDY}") from None
    except SafetensorError as error:
        raise StartupError(f"{file} is truncated or damaged ({error}). {REMEDY}") from None
    header.pop("__metadata__", None)
    entries = []
    for name, fields in header.items():
        start, end = (_LENGTH_BYTES + length + offset for offset in fields["data_offsets"])
        entries.append(Entry(file, name, tuple(fields["shape"]), fields["dtype"], start, end))
    return entries
