"""`tercet models list`, `pull`, `rm` and `fit`. None of them needs a running server."""

import os
import sys
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import App, Parameter
from msgspec.structs import replace
from pydantic import ByteSize, TypeAdapter, ValidationError
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tercet.model.checkpoint.fetch import fetch_checkpoint
from tercet.model.checkpoint.outline import read_outline
from tercet.model.checkpoint.quantized_copies import copies_in
from tercet.model.errors import StartupError
from tercet.model.fit import Fit, judge_fit
from tercet.model.machine import available_memory
from tercet.model.preflight import detect_hardware, free_memory
from tercet.model.protocol import Device, KvDtype, Quantize, WorkerConfig
from tercet.model.specs.memory import Hardware
from tercet.model.units import in_units
from tercet.ops.logs import configure_logging
from tercet.ops.models.downloads import Downloads, Removal, total_size
from tercet.ops.settings import Settings, load_settings
from tercet.ops.visible import visible

app = App(name="models", help_format="plaintext")

Json = Annotated[bool, Parameter(negative=(), help="Print JSON, on one line.")]
Switch = Annotated[bool, Parameter(negative=())]
CacheDir = Annotated[str | None, Parameter(help="As for `tercet serve`.")]


@app.command(name="list")
def list_models(*, json: Json = False, cache_dir: CacheDir = None) -> None:
    """List the downloaded models, and the quantized copies that have been made of them."""
    settings = _settings(cache_dir=cache_dir)
    downloads = Downloads(settings.weights_dir)
    models, others = downloads.listed(), total_size(downloads.other_copies())
    kv = total_size(settings.kv_disk_dir.rglob("*"))
    if json:
        _print_json({"models": models, "other_quantized_copy_bytes": others, "kv_disk_bytes": kv})
        return
    sizes = (Column(title, justify="right", no_wrap=True) for title in ("Size", "Quantized copies"))
    table = Table(Column("Model", overflow="fold"), "Weights", *sizes, box=None, pad_edge=False)
    for each in models:
        copies = in_units(each.quantized_copy_bytes) if each.quantized_copy_bytes else ""
        cells = (each.model, ", ".join(each.formats) or "none whole", in_units(each.bytes), copies)
        table.add_row(*(Text(visible(cell)) for cell in cells))
    if models:
        Console(width=None if sys.stdout.isatty() else 200).print(table)
    else:
        print("No model has been downloaded; `tercet models pull OWNER/NAME` gets one.")
    if others:
        print(f"Quantized copies of other models: {in_units(others)} (tercet models rm --copies)")
    if kv:
        print(f"The prefix cache on disk: {in_units(kv)}, in {visible(str(settings.kv_disk_dir))}")


@app.command
def pull(model: str, /) -> None:
    """Download a model without serving it. An interrupted download resumes.

    Args:
        model: OWNER/NAME, with @REVISION or a GGUF repository's :TAG if wanted, or a hub URL.
    """
    if os.path.exists(model):  # noqa: PTH110 (which never raises)
        raise StartupError(f"{model!r} is on this machine already: `tercet serve` takes its path.")
    configure_logging("plain", "info")
    config = _worker_config(_settings())
    checkpoint = fetch_checkpoint(
        model,
        lambda on_the_hub: on_the_hub.tensors.check(on_the_hub.spec),
        lambda: free_memory(config),
    )
    print(visible(f"{checkpoint.name} is in {checkpoint.path}"))


@app.command
def rm(
    model: str | None = None,
    /,
    *,
    copies: Switch = False,
    yes: Annotated[bool, Parameter(name=["--yes", "-y"], negative=())] = False,
    cache_dir: CacheDir = None,
) -> None:
    """Delete a downloaded model and its quantized copies, after asking.

    Args:
        model: OWNER/NAME; with @REVISION or :TAG, only that. Of a path, only its copies go.
        copies: Delete only quantized copies, which the next start makes again. With no model, all.
        yes: Don't ask.
    """
    removal = _removal(model, copies, _settings(cache_dir=cache_dir).weights_dir)
    parts = []
    if removal.downloads:
        size = in_units(removal.downloads.expected_freed_size)
        parts.append(f"{model} ({size}) from the Hugging Face cache, which other programs share")
    if removal.copies:
        parts.append(f"{in_units(total_size(removal.copies))} of quantized copies")
    if not parts:
        print("There are no quantized copies to delete.")
        return
    if not (yes or _is_confirmed(visible(f"Delete {', and '.join(parts)}?"))):
        raise StartupError("Nothing was deleted. Answer y, or pass --yes.")
    try:
        removal.carry_out()
    except OSError as error:
        raise StartupError(f"Can't delete {error.filename}: {error.strerror}.") from None
    # The library only logs what it can't delete.
    done = removal.downloads
    if left := done and [path for path in done.repos | done.blobs if path.exists()]:
        raise StartupError(f"Can't delete {left[0]}: check its owner and permissions.")
    print("Deleted.")


@app.command
def fit(
    model: str,
    /,
    *,
    quantize: Quantize | None = None,
    kv_dtype: KvDtype | None = None,
    device: Device | None = None,
    memory: str | None = None,
    gpu_memory: str | None = None,
    json: Json = False,
) -> None:
    """Say whether a model fits this machine or a described one. No weights are downloaded.

    Args:
        model: What `tercet serve` takes, or a config.json, or a folder that has only that.
        quantize: As for `tercet serve`.
        kv_dtype: As for `tercet serve`.
        device: As for `tercet serve`.
        memory: The free memory of a machine to plan for, such as 32GiB.
        gpu_memory: The free memory of its GPU. With --memory alone, it has none.
    """
    config = _worker_config(_settings(quantize=quantize, kv_dtype=kv_dtype, device=device))
    hardware = _hardware(config, _size("--memory", memory), _size("--gpu-memory", gpu_memory))
    outline = read_outline(model, lambda: hardware.gpu_memory if hardware.gpus else hardware.memory)
    verdict = judge_fit(outline, config, hardware)
    if json:
        _print_json(verdict)
    else:
        print(*map(visible, _sentences(verdict)), sep="\n")


def _settings(**flags: object) -> Settings:
    return load_settings(**{name: value for name, value in flags.items() if value is not None})


def _worker_config(settings: Settings) -> WorkerConfig:
    names = ("quantize", "dtype", "kv_dtype", "device")
    return WorkerConfig("", (), **{name: getattr(settings, name) for name in names})


def _removal(model: str | None, only_copies: bool, weights_dir: Path) -> Removal:
    if model is None:
        if not only_copies:
            raise StartupError(
                "Name the model to delete, or pass --copies for all quantized copies."
            )
        return Removal(None, copies_in(weights_dir))
    if os.path.exists(model):  # noqa: PTH110 (which never raises)
        return Removal(None, copies_in(weights_dir, Path(model)))
    removal = Downloads(weights_dir).removal(model)
    return Removal(None, removal.copies) if only_copies else removal


def _is_confirmed(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


def _size(flag: str, text: str | None) -> int | None:
    try:
        return None if text is None else int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise StartupError(f"{flag}: {text!r} is not a size such as 16GiB.") from None


def _hardware(config: WorkerConfig, memory: int | None, gpu_memory: int | None) -> Hardware:
    if memory is None and gpu_memory is None:
        if (hardware := detect_hardware(config)) is None:
            raise StartupError("Can't tell what this machine has: describe it with --memory.")
        return hardware
    hardware = Hardware(available_memory() if memory is None else memory, has_cpu_kernels=True)
    if not gpu_memory or config.device == "cpu":
        return hardware
    return replace(hardware, gpus=1, gpu_memory=gpu_memory)


def _sentences(fit: Fit) -> list[str]:
    where = "the GPU" if fit.device == "gpu" else "the CPU"
    if not fit.fits:
        verdict = f"won't fit on {where}"
    elif fit.context < fit.max_context:
        verdict = (
            f"fits on {where}, with {fit.context:,} of its {fit.max_context:,} tokens of context"
        )
    else:
        verdict = f"fits on {where}, with all {fit.context:,} tokens of its context"
    lines = [
        f"{fit.model} {verdict}.",
        f"It needs {in_units(fit.needed_bytes)} to start, of which its weights take "
        f"{in_units(fit.weights_bytes)}, and {in_units(fit.free_bytes)} is free.",
    ]
    if layers := fit.expert_layers_in_ram:
        size = in_units(fit.experts_in_ram_bytes)
        lines.append(f"{layers} layers' experts run on the CPU, and take {size} of RAM.")
    if fit.is_estimate:
        lines.append("The weights' size is estimated from the config alone.")
    if fit.would_help:
        lines += ["What would help:", *(f"  {each}" for each in fit.would_help)]
    return lines


def _print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode())
