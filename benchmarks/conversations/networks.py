"""The table of `benchmarks.prefix_cache`, through real networks and a real disk cache.

    python -m benchmarks.conversations.networks [dense windowed hybrid DeepSeek-V4] [--length 30000]

The networks are tiny and have random weights, but their windows, and their states in proportion to
their KV, are about those of the published models. The worker divides its memory as it always does.
Only the dense one takes images.
"""

import argparse
import json
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import trio

from benchmarks import prefix_cache
from benchmarks.prefix_cache import CONVERSATIONS_IN_MEMORY, MOMENTS, Disk, Layout, Setup
from tercet.actors.pipeline import Pipeline
from tests.support.deepseek_v4 import TINY, write_deepseek_v4
from tests.support.exactness import InProcessWorker
from tests.support.harness import scripted_pipeline
from tests.support.pictures import write_vision_model
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_text import write_text_side

_CONTEXT = {"max_position_embeddings": 65_536}
_ONE_HEAD = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
_DELTA_NET = {"linear_num_key_heads": 1, "linear_num_value_heads": 12}
_DELTA_NET |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
_DEEPSEEK = TINY | _CONTEXT | {"num_hidden_layers": 4, "compress_ratios": [0, 0, 4, 128, 0]}
_DEEPSEEK |= {"sliding_window": 128, "num_attention_heads": 2, "index_n_heads": 2}


def _write_text_model(folder: Path, model_type: str, config: dict[str, object]) -> None:
    write_text_side(folder)  # type: ignore[no-untyped-call]
    write_tiny_model(folder, model_type, **_CONTEXT | _ONE_HEAD | config)  # type: ignore[no-untyped-call]


def _write_vision_model(folder: Path) -> None:
    write_vision_model(folder)  # type: ignore[no-untyped-call]
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= _CONTEXT
    (folder / "config.json").write_text(json.dumps(config))


WRITERS: dict[str, Callable[[Path], object]] = {
    "dense": lambda folder: _write_text_model(folder, "llama", {"num_hidden_layers": 1}),
    "windowed": lambda folder: _write_text_model(folder, "gpt_oss", {"sliding_window": 128}),
    "hybrid": lambda folder: _write_text_model(folder, "qwen3_5", {**_DELTA_NET}),
    "DeepSeek-V4": lambda folder: write_deepseek_v4(folder, _DEEPSEEK),  # type: ignore[no-untyped-call]
}


@dataclass(kw_only=True)
class NetworkSetup(Setup):
    model: Path
    disk_folder: Path
    kv_memory: int

    @classmethod
    def of(cls, model: Path, disk_folder: Path, length: int) -> "NetworkSetup":
        worker = _worker(model)
        info = worker.info
        state_tokens = info.state_bytes * info.block_size // info.block_bytes
        layout = Layout(info.block_size, info.kv_groups, state_tokens)
        memory = layout.blocks_for(CONVERSATIONS_IN_MEMORY * length) * info.block_bytes
        memory *= 2 if info.state_bytes else 1  # Slots of state take half.
        return cls(
            worker.text, layout, length, model=model, disk_folder=disk_folder, kv_memory=memory
        )

    @asynccontextmanager
    async def server(
        self, disk: Disk | None = None, context_length: int | None = None
    ) -> AsyncIterator[Pipeline]:
        worker = _worker(
            self.model,
            kv_memory=self.kv_memory,
            context_length=context_length,
            kv_disk=0 if disk is None else 1 << 30,
            kv_disk_dir=str(self.disk_folder),
        )
        async with scripted_pipeline(worker) as pipeline:
            yield pipeline
        if disk is not None:
            worker.close_disk()  # type: ignore[no-untyped-call]


def _worker(model: Path, **config: object) -> InProcessWorker:
    return InProcessWorker(model, {"dtype": "auto", **config})  # type: ignore[no-untyped-call]


def measure(name: str, folder: Path, length: int) -> None:
    WRITERS[name](folder / "model")
    for number, (row, moment) in enumerate(MOMENTS.items()):
        model = folder / "model"
        if moment is prefix_cache.screenshots:
            if name != "dense":
                continue
            _write_vision_model(model := folder / "vision")
        setup = NetworkSetup.of(model, folder / f"disk-{number}", length)
        if number == 0:
            print(f"{name}: {setup.layout}")
        print(f"  {trio.run(moment, setup):4.0%}  {row}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="by default, all")
    parser.add_argument("--length", type=int, default=prefix_cache.LENGTH, help="in tokens")
    options = parser.parse_args()
    if unknown := set(options.kinds) - WRITERS.keys():
        parser.error(f"there is no kind of model {unknown.pop()!r}")
    for name in options.kinds or WRITERS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), options.length)


if __name__ == "__main__":
    main()
