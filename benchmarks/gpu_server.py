"""The stage of `benchmarks.gpu` in which `tercet serve --device cuda` answers over HTTP.

The model is a tiny hybrid mixture, whose tokens and logprobs transformers gives too.
"""

# mypy: allow-untyped-calls

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import torch

from tests.support.gpus import REAL
from tests.support.simulated_device import SIMULATED_MACHINE
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_text import write_text_side

_SHAPE = {"vocab_size": 258, "max_position_embeddings": 64, "hidden_size": 32}
_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 2}
_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_PROMPT, _REPLY_TOKENS = [5, 80, 33, 7, 150], 4


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "tiny")
        write_text_side(folder)
        oracle = write_tiny_model(folder, "qwen3_next", **_SHAPE, **_LAYERS)
        with _served(folder, "--dtype", "float32") as client:
            ours, theirs = _greedy_logprobs(client), _oracle_logprobs(oracle)
            print(f"Logprobs of a greedy reply: {ours}; transformers: {theirs}")
            torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)
            print(f"Draft tokens in a reply that repeats itself: {_drafts(client)}")
        if REAL:  # In the interpreter, another start would take as long and show little more.
            with _served(folder, "--quantize", "int4", "--kv-dtype", "int8") as client:
                print(f"With 4-bit weights and 8-bit KV: {_greedy_logprobs(client)}")


@contextmanager
def _served(folder: Path, *flags: str) -> Iterator[httpx.Client]:
    """A warning at start-up is a failure, since it may be that of a kernel's or a graph's check."""
    settings = {name: value for name, value in os.environ.items() if not name.startswith("TERCET_")}
    settings |= dict.fromkeys(("XDG_DATA_HOME", "XDG_RUNTIME_DIR"), str(folder.parent))
    if not REAL:
        path = [str(SIMULATED_MACHINE), str(Path.cwd()), os.environ.get("PYTHONPATH")]
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    command = [sys.executable, "-m", "tercet", "serve", str(folder), "--device", "cuda", *flags]
    command += ["--port", "0", "--kv-memory", "4MiB", "--kv-disk", "0"]
    with subprocess.Popen(
        command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        assert server.stdout is not None
        try:
            log = ""
            while not (ready := re.search(r"Serving .* at (http://[^\s\"]+)", log)):
                print(line := server.stdout.readline(), end="")
                assert line, "the server ended before it was ready"
                log += line
            with httpx.Client(base_url=ready[1], trust_env=False, timeout=120) as client:
                yield client
            assert "warning" not in log.lower(), "the server warned as it started"
        finally:
            server.terminate()
            print(server.stdout.read(), end="")


def _greedy_logprobs(client: httpx.Client) -> list[float]:
    body = {"prompt": _PROMPT, "max_tokens": _REPLY_TOKENS, "temperature": 0, "logprobs": 0}
    body |= {"model": "tiny", "stream": True, "ignore_eos": True}
    lines = client.post("/v1/completions", json=body).raise_for_status().text.splitlines()
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines if "choices" in line]
    parts = [choice["logprobs"] for chunk in chunks for choice in chunk["choices"]]
    logprobs = [value for part in parts if part for value in part["token_logprobs"]]
    assert len(logprobs) == _REPLY_TOKENS, lines
    return logprobs


def _drafts(client: httpx.Client) -> dict[str, float]:
    body = {"model": "tiny", "prompt": [64] * 8, "max_tokens": 8, "logit_bias": {64: 100}}
    reply = client.post("/v1/completions", json=body).raise_for_status().json()
    counts: dict[str, float] = reply["tercet"]["spec"]
    assert reply["choices"][0]["text"] == "a" * 8 and counts["accepted"], reply
    return counts


@torch.no_grad()
def _oracle_logprobs(model: Any) -> list[float]:
    tokens, logprobs = list(_PROMPT), []
    for _ in range(_REPLY_TOKENS):
        logprob, token = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0).max(0)
        tokens.append(int(token))
        logprobs.append(float(logprob))
    return logprobs


if __name__ == "__main__":
    main()
