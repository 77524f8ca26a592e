"""How a served checkpoint is timed beside transformers' `generate`, for models with random weights.

Tercet is a real server, asked over HTTP; transformers runs in this process. Both get as many random
tokens, sample as many at temperature 1 from the whole vocabulary, and take turns.
"""

import json
import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import torch
import transformers
import trio

STREAMS, PROMPT, REPLY = 16, 64, 48
_TRIAL_STEPS = 4
_ORDINARY_TOKENS = range(256)  # the bytes, which every tiny tokenizer starts with
Generate = Callable[[int, int], None]  # streams, and new tokens for each


class Rates(NamedTuple):
    """Generated tokens a second."""

    decoding: float
    overall: float  # with the time that the prompts take


def spell_every_token(folder: Path, vocab_size: int) -> None:
    """Grow a tiny tokenizer to the model's vocabulary."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary |= {f"w{token}": token for token in range(len(vocabulary), vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def ask_tercet(url: str, streams: int, count: int) -> None:
    async def stream(http: httpx.AsyncClient) -> None:
        body = {"model": "any", "prompt": random.choices(_ORDINARY_TOKENS, k=PROMPT)}
        settings = {"max_tokens": count, "ignore_eos": True, "temperature": 1, "stream": True}
        usage = {"stream_options": {"include_usage": True}}
        reply = await http.post(f"{url}/v1/completions", json=body | settings | usage)
        last = reply.raise_for_status().text.split("data: ")[-2]
        assert json.loads(last)["usage"]["completion_tokens"] == count

    async def ask() -> None:
        http = httpx.AsyncClient(timeout=600, trust_env=False, verify=False)
        async with http, trio.open_nursery() as nursery:
            for _ in range(streams):
                nursery.start_soon(stream, http)

    trio.run(ask)


class Transformers:
    """A `Generate`, at whichever precision and experts' kernel is fastest for that many streams."""

    def __init__(self, folder: Path) -> None:
        load = transformers.AutoModelForCausalLM.from_pretrained
        dtypes = (torch.float32, torch.bfloat16)
        self._models: list[Any] = [load(folder, dtype=dtype) for dtype in dtypes]
        self._fastest: dict[int, tuple[Any, str]] = {}
        self.parameters = self._models[0].num_parameters()

    def tune(self, streams: int) -> None:
        # batched_mm copies an expert's weights for each token, too much for a batch's prompts.
        kernels = ["grouped_mm", "eager", *(["batched_mm"] if streams == 1 else [])]
        # A batch's trial has its share of prompt, where bfloat16 can be several times slower.
        prompt = 1 if streams == 1 else PROMPT * _TRIAL_STEPS // REPLY
        trials = {}
        for model, experts in product(self._models, kernels):
            trial = partial(_generate, model, experts, streams, prompt=prompt)
            trial(1)
            step = trials[model, experts] = seconds(partial(trial, _TRIAL_STEPS)) / _TRIAL_STEPS
            print(f"transformers, {streams} at once, {model.dtype}, {experts}: {step:.3f} s a step")
        self._fastest[streams] = min(trials, key=trials.__getitem__)

    def __call__(self, streams: int, count: int) -> None:
        _generate(*self._fastest[streams], streams, count, PROMPT)


def _generate(model: Any, experts: str, streams: int, count: int, prompt: int) -> None:
    model.set_experts_implementation(experts)
    tokens = torch.randint(len(_ORDINARY_TOKENS), (streams, prompt))
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    mask = torch.ones_like(tokens)
    with torch.inference_mode():
        model.generate(tokens, attention_mask=mask, do_sample=True, top_k=0, **lengths)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(generate: Generate, streams: int) -> Rates:
    prompts, whole = (seconds(partial(generate, streams, count)) for count in (1, REPLY))
    return Rates(streams * (REPLY - 1) / (whole - prompts), streams * REPLY / whole)


def report(title: str, ours: Sequence[Rates], others: Sequence[Rates]) -> None:
    for name in Rates._fields:
        first, second = ([getattr(rates, name) for rates in side] for side in (ours, others))
        ratios = [a / b for a, b in zip(first, second, strict=True)]
        print(
            f"{title}, {name}: {statistics.median(first):.1f} against "
            f"{statistics.median(second):.1f} tokens/s, {statistics.median(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )
