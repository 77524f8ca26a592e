"""The answer to `model.fit`: `python -m model.compute.fit` takes a `Question` on its input."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch

from model.compute.backends import choose_platform, free_memory, uses_gpu
from model.compute.footprint import loaded_bytes, stored_precision
from model.compute.memory import memory_for_kv
from model.compute.shards import Entry
from model.division import check_division
from model.errors import StartupError
from model.families import Kind, admit
from model.fit import Answer, Question
from model.folder import read_json
from model.protocol import Device, Launch, Quantize

_GPU_COUNTS = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True, slots=True)
class Placement:
    """The weights in one precision, on one kind of device."""

    weights: int  # bytes
    free: int  # bytes on one device
    gpus: int = 0  # that the machine has, if the weights go to GPUs

    def share(self, ranks: int) -> int:
        """The least that one device holds. Ranks on a CPU share its memory."""
        return self.weights // ranks if self.gpus else self.weights

    def fits(self, ranks: int = 1) -> bool:
        try:
            memory_for_kv(self.free, self.share(ranks), self.share(ranks), None)
        except StartupError:
            return False
        return True


Place = Callable[[Device, Quantize], Placement]


def answer(question: Question) -> Answer:
    launch = question.launch
    entries = [
        Entry(Path(launch.folder), name, tensor.shape, tensor.dtype, *tensor.data_offsets)
        for name, tensor in question.tensors.items()
    ]

    def place(device: Device, quantize: Quantize) -> Placement:
        platform = choose_platform(stored_precision(entries), quantize, launch.dtype, device)
        gpus = torch.cuda.device_count() if uses_gpu(device, quantize) else 0
        weights = loaded_bytes(config, entries, platform)
        return Placement(weights, free_memory(device, quantize), gpus)

    try:
        config = read_json(Path(launch.folder) / "config.json")
        check_division(config, launch.tensor_parallel)
        if admit(config) is Kind.HOSTED:
            from model.compute.hosted.skeleton import build_skeleton

            build_skeleton(config)  # for its refusals
        return Answer(True, judge(question.name, launch, place))
    except StartupError as refusal:
        return Answer(False, str(refusal))


def judge(name: str, launch: Launch, place: Place) -> str:
    """Says that the model will fit, or raises `StartupError` with what would."""
    asked, ranks = place(launch.device, launch.quantize), launch.tensor_parallel
    where = "of memory" if not asked.gpus else "on the GPU" if ranks == 1 else "on each GPU"
    sizes = f"its weights take {_size(asked.weights)}, and {_size(asked.free)} {where} is free"
    if not asked.fits(ranks):
        remedies = [*_remedies(asked, place), "--upstream URL, as a gateway to a larger machine"]
        raise StartupError(
            f"{name} won't fit, so it was not downloaded: {sizes}. "
            f"What would: {'; or '.join(remedies)}."
        )
    memory_for_kv(asked.free, asked.share(ranks), asked.share(ranks), launch.kv_memory)
    return f"{name} will fit: {sizes}."


def _remedies(asked: Placement, place: Place) -> Iterator[str]:
    if asked.gpus and (count := next(filter(asked.fits, _GPU_COUNTS), None)):
        lacking = f" (this machine has {asked.gpus})" if count > asked.gpus else ""
        yield f"--tensor-parallel {count} at the least, over as many such GPUs{lacking}"
    for quantize in ("int8", "int4"):
        if (quantized := place("cpu", quantize)).fits():
            device = "--device cpu " if asked.gpus else ""
            yield f"{device}--quantize {quantize}, in {_size(quantized.weights)}"
            break
    if not asked.gpus:
        yield "a machine with more memory, or with several GPUs and --tensor-parallel"


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"


if __name__ == "__main__":
    reply = answer(msgspec.json.decode(sys.stdin.buffer.read(), type=Question))
    print(flush=True)
    sys.stdout.buffer.write(msgspec.json.encode(reply))
