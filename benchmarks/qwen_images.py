"""The time that Qwen's vision encoder takes for a new screenshot, beside llama-server's.

The encoder has the published shapes, random weights and `--layers` of its 27 layers. The decoder is
tiny, so nearly all of the time to the first token is the encoder's. Both servers read the same
mmproj file. It needs llama-server on PATH, and llama.cpp's source in LLAMA_CPP_SOURCE.
"""

import argparse
import itertools
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks.images import ask, fresh_images, longest_wait, timed
from tercet.model.machine import usable_cores
from tests.support import llama, pictures, processes, qwen_pictures

# The tests' helpers have no annotations.
_qwen: Any = qwen_pictures
_data_url: Any = pictures.data_url
_served: Any = processes.served
_llama_server: Any = llama.llama_server

_TYPES = ("q8_0", "f16")


def compare(model: Path, mmproj: Path, rounds: int) -> None:
    urls = map(_data_url, fresh_images())
    options = ("--mmproj", mmproj, "--threads", usable_cores())
    with (
        _served(model, *options) as server,
        _llama_server(model, *options, "--no-warmup") as peer,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as ours,
        httpx.Client(base_url=peer.url, timeout=600, trust_env=False) as theirs,
    ):
        times = [
            [timed(partial(ask, client, url, "auto")) for client in (ours, theirs)]
            for url in itertools.islice(urls, rounds)
        ]
        wait = longest_wait(ours, partial(ask, ours, next(urls), "auto"))
    own, other = map(statistics.median, zip(*times, strict=True))
    print(
        f"{mmproj.name:17} Tercet {own:5.2f} s   llama-server {other:5.2f} s   {other / own:.2f}x"
        f"   a stream's longest wait meanwhile {wait:.2f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time Qwen's vision encoder on a screenshot.")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    encoder = {"depth": arguments.layers, "out_hidden_size": 72}
    decoder = _qwen.FOR_LLAMA_CPP | {"max_position_embeddings": 8192}
    with tempfile.TemporaryDirectory() as name:
        _qwen.TinyQwen.write(Path(name), encoder=encoder, **decoder).convert(*_TYPES)
        files = Path(name, "gguf")
        for kind in _TYPES:
            compare(files / "tiny-f32.gguf", files / f"mmproj-{kind}.gguf", arguments.rounds)


if __name__ == "__main__":
    main()
