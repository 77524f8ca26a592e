"""How many tokens Tercet and llama-server compute for a recording, on the same hybrid GGUF file.

    python -m benchmarks.conversations.replay RECORDING [--only tercet] [--template FILE]

RECORDING is a folder of `record.py`, which must have had the same template. The hybrid is tiny, but
its state is as large as about 1,500 tokens' KV, as Qwen3.5-9B's is. KV memory just holds the
longest prompt, which is half of the three conversations at their longest. It needs llama-server on
the PATH, and llama.cpp's source in LLAMA_CPP_SOURCE for the converter.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx
import trio

from benchmarks.conversations.hybrid import TEMPLATE_HELP, convert_to_gguf, write_hybrid
from benchmarks.server import running
from tercet.ops.bench.client import BenchServer
from tercet.ops.bench.replay import RecordedRequest, ReplayResult, read_recording, replay
from tercet.ops.console.server.capture import read_capture
from tests.support.llama import llama_server

_WIDTHS = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_BYTES_PER_TOKEN = 2 * 64 * 2  # a key and a value in 16 bits, in the one layer of attention
# One slot that is always swapped through a cache in RAM, which is large enough for everything. With
# --cache-ram -1 it would hold only one context's tokens.
LLAMA_CACHE = (
    "--parallel=1",
    "--slot-prompt-similarity=0",
    "--cache-ram=8192",
    "--ctx-checkpoints=256",
    "--checkpoint-min-step=0",
)


@contextmanager
def tercet(model: Path, tokens: int, disk: str) -> Iterator[str]:
    memory = 2 * tokens * _BYTES_PER_TOKEN  # Slots of state take half.
    arguments = (f"--kv-memory={memory}", f"--context-length={tokens}", "--threads=1")
    with running(str(model), *arguments, f"--kv-disk={disk}", f"--cache-dir={model.parent}") as it:
        yield it.url


@contextmanager
def llama(model: Path, tokens: int, options: Sequence[str]) -> Iterator[str]:
    words = [word for option in options for word in option.split("=")]
    with llama_server(model, "--ctx-size", tokens, "--threads", 1, *words) as server:
        yield server.url


async def count(url: str, requests: Sequence[RecordedRequest]) -> ReplayResult:
    async with httpx.AsyncClient(timeout=None, trust_env=False) as http:
        return await replay(BenchServer(http, url, "hybrid", None), requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--only", choices=("tercet", "llama-server"))
    parser.add_argument("--template", type=Path, help=TEMPLATE_HELP)
    parser.add_argument("--kv-disk", default="1GiB", help="Tercet's")
    parser.add_argument("--llama", default=" ".join(LLAMA_CACHE), help="its cache options")
    options = parser.parse_args()
    requests, _ = read_recording(options.recording)
    longest = max(each.request.prompt_tokens or 0 for each in read_capture(options.recording))
    tokens = round(longest, -3) + 1000
    print(f"KV memory holds {tokens:,} tokens.")
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name, "hybrid"), Path(name, "hybrid.gguf")
        write_hybrid(folder, periods=1, template=options.template, **_WIDTHS)
        convert_to_gguf(folder, model)
        servers = {
            "tercet": tercet(model, tokens, options.kv_disk),
            "llama-server": llama(model, tokens, options.llama.split()),
        }
        for each in [options.only] if options.only else servers:
            with servers[each] as url:
                print(each, trio.run(count, url, requests), flush=True)


if __name__ == "__main__":
    main()
