"""The answer to `model.fit`: `python -m model.compute.fit` takes a `Question` on its input."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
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
from model.families import Kind, admit, check_disk_tier
from model.fit import Answer, Question
from model.folder import read_json
from model.protocol import Device, Launch, Quantize

_MOST_GPUS = 64


@dataclass(frozen=True, slots=True)
class Placement:
    """One rank's weights, in one precision, on one kind of device."""

    weights: int  # bytes
    free: int  # bytes that the rank can have
    gpus: int = 0  # that the machine has, if the weights go to GPUs

    @property
    def fits(self) -> bool:
        with suppress(StartupError):
            memory_for_kv(self.free, self.weights, self.weights, None)
            return True
        return False


# Raises `StartupError` if the model can't be split over that many ranks.
Place = Callable[[Device, Quantize, int], Placement]


def answer(question: Question) -> Answer:
    launch = question.launch
    entries = [
        Entry(Path(launch.folder), name, tensor.shape, tensor.dtype, *tensor.data_offsets)
        for name, tensor in question.tensors.items()
    ]

    def place(device: Device, quantize: Quantize, ranks: int) -> Placement:
        check_division(config, ranks)
        platform = choose_platform(stored_precision(entries), quantize, launch.dtype, device)
        gpus = torch.cuda.device_count() if uses_gpu(device, quantize) else 0
        free = free_memory(device, quantize) // (1 if gpus else ranks)
        return Placement(loaded_bytes(config, entries, platform, ranks), free, gpus)

    try:
        config = read_json(Path(launch.folder) / "config.json")
        check_division(config, launch.tensor_parallel)
        check_disk_tier(config, launch.kv_disk)
        if admit(config) is Kind.HOSTED:
            from model.compute.hosted.skeleton import build_skeleton

            build_skeleton(config)  # for its refusals
        return Answer(True, judge(question.name, launch, place))
    except StartupError as refusal:
        return Answer(False, str(refusal))


def judge(name: str, launch: Launch, place: Place) -> str:
    """Says that the model will fit, or raises `StartupError` with what would."""
    ranks = launch.tensor_parallel
    asked = place(launch.device, launch.quantize, ranks)
    if 0 < asked.gpus < ranks:
        raise StartupError(
            f"--tensor-parallel {ranks} needs as many GPUs, and there are {asked.gpus}."
        )
    each = f"on each of {ranks} ranks " if ranks > 1 else ""
    free = f"{_size(asked.free)} of {'GPU memory' if asked.gpus else 'memory'}"
    sizes = f"{each}its weights take {_size(asked.weights)}, and {free} is free"
    if not asked.fits:
        raise StartupError(
            f"{name} won't fit, so it was not downloaded: {sizes}. "
            f"What would: {'; or '.join(_remedies(launch, asked.gpus, place))}."
        )
    memory_for_kv(asked.free, asked.weights, asked.weights, launch.kv_memory)
    return f"{name} will fit: {sizes}."


def _remedies(launch: Launch, gpus: int, place: Place) -> Iterator[str]:
    if gpus and (ranks := _fewest_ranks(launch, place)):
        lacking = f", on a machine with {ranks} such GPUs" if ranks > gpus else ""
        yield f"--tensor-parallel {ranks}{lacking}"
    for quantize in ("int8", "int4"):
        if (quantized := place("cpu", quantize, 1)).fits:
            device = "--device cpu " if gpus else ""
            alone = " on one rank" if launch.tensor_parallel > 1 else ""
            yield f"{device}--quantize {quantize}{alone}, in {_size(quantized.weights)}"
            break
    if not gpus:
        divisible = next(_divisions(launch, place, fewest=2), None)
        several = ", or with several GPUs and --tensor-parallel" if divisible else ""
        yield f"a machine with more memory{several}"
    yield "--upstream URL, as a gateway to a larger machine"


def _fewest_ranks(launch: Launch, place: Place) -> int | None:
    divisions = _divisions(launch, place, fewest=launch.tensor_parallel + 1)
    return next((ranks for ranks, placement in divisions if placement.fits), None)


def _divisions(launch: Launch, place: Place, fewest: int) -> Iterator[tuple[int, Placement]]:
    """The numbers of ranks that the model can be split over."""
    for ranks in range(fewest, _MOST_GPUS + 1):
        with suppress(StartupError):
            yield ranks, place(launch.device, launch.quantize, ranks)


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"


if __name__ == "__main__":
    reply = answer(msgspec.json.decode(sys.stdin.buffer.read(), type=Question))
    print(flush=True)
    sys.stdout.buffer.write(msgspec.json.encode(reply))
