"""A random DeepSeek-V4 of 1B parameters: a real server's 16 streams, beside one and transformers.

    python -m benchmarks.deepseek_v4 [--layers 8] [--rounds 2] [--quantize auto]

The model is V4-Flash at a quarter of its width, with 64 experts of which a token uses 6.
`benchmarks.generation` has the method.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.generation import (
    STREAMS,
    Transformers,
    ask_tercet,
    measure,
    report,
    spell_every_token,
)
from tests.support.deepseek_v4 import FLASH, write_deepseek_v4
from tests.support.processes import served

QUARTER = {
    "vocab_size": 32320,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "q_lora_rank": 256,
    "o_lora_rank": 256,
    "index_n_heads": 16,
    "index_topk": 128,
    "moe_intermediate_size": 512,
    "n_routed_experts": 64,
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 0,
}


def write_model(folder: Path, layers: int) -> None:
    depth = {"num_hidden_layers": layers, "compress_ratios": [0, *[4, 128] * layers][:layers]}
    write_deepseek_v4(folder, FLASH | QUARTER | depth)  # type: ignore[no-untyped-call]
    spell_every_token(folder, QUARTER["vocab_size"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--quantize", default="auto")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_model(folder := Path(scratch, "model"), options.layers)
        peer = Transformers(folder)
        print(f"{peer.parameters / 1e9:.2f}B parameters", flush=True)
        peer.tune(STREAMS)
        flags = ("--quantize", options.quantize, "--cache-dir", Path(scratch, "cache"))
        with served(folder, *flags) as server:
            tercet = partial(ask_tercet, server.url)
            tercet(STREAMS, 2)
            rounds = [
                (measure(tercet, 1), measure(tercet, STREAMS), measure(peer, STREAMS))
                for _ in range(options.rounds)
            ]
    one, many, theirs = zip(*rounds, strict=True)
    report(f"{STREAMS} at once, against one", many, one)
    report(f"{STREAMS} at once, against transformers", many, theirs)


if __name__ == "__main__":
    main()
