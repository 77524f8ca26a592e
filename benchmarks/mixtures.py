"""A random mixture of experts of 1B parameters: a real server, beside transformers' `generate`.

    python -m benchmarks.mixtures [--family qwen3_moe|qwen3_next] [--layers 12] [--quantize auto]

The model is Qwen3-30B-A3B at half its width, with 64 experts of which a token uses 8. `qwen3_next`
has a gated delta net in three layers of four. `benchmarks.generation` has the method.
"""

import argparse
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from benchmarks.generation import (
    STREAMS,
    Transformers,
    ask_tercet,
    measure,
    report,
    spell_every_token,
)
from tests.support.processes import served
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_text import write_text_side

SHAPE = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "moe_intermediate_size": 384,
    "num_experts": 64,
    "num_experts_per_tok": 8,
}
FAMILIES: dict[str, Mapping[str, object]] = {
    "qwen3_moe": SHAPE,
    "qwen3_next": SHAPE
    | {"layer_types": None, "shared_expert_intermediate_size": 384}
    | {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}


def write_model(folder: Path, family: str, layers: int) -> None:
    write_text_side(folder)  # type: ignore[no-untyped-call]
    spell_every_token(folder, SHAPE["vocab_size"])
    write_tiny_model(  # type: ignore[no-untyped-call]
        folder, family, dtype=torch.bfloat16, num_hidden_layers=layers, **FAMILIES[family]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, default="qwen3_moe")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--quantize", default="auto")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_model(folder := Path(scratch, "model"), options.family, options.layers)
        peer = Transformers(folder)
        print(f"{options.family}, {peer.parameters / 1e9:.2f}B parameters", flush=True)
        flags = ("--quantize", options.quantize, "--cache-dir", Path(scratch, "cache"))
        with served(folder, *flags) as server:
            tercet = partial(ask_tercet, server.url)
            for streams in (1, STREAMS):
                peer.tune(streams)
                tercet(streams, 2)
                rounds = [
                    (measure(tercet, streams), measure(peer, streams))
                    for _ in range(options.rounds)
                ]
                report(f"{streams} at once, against transformers", *zip(*rounds, strict=True))


if __name__ == "__main__":
    main()
