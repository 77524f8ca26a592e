"""What speculative decoding gains or costs: `python -m benchmarks.speculation MODEL [options]`.

It starts one server with `--no-speculate`, one without, and one for each `--draft-model`. Any
`--peer` is running already. The servers take turns on each prompt. Only `again` sends a prompt
twice, since a server would draft the second reply from the first. Each cell is the decode rate over
all rounds, its ratio to the first server's with the rounds' range, and the share of tokens that
were accepted drafts. The run fails if two of Tercet's servers give different replies.
"""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import httpx
import trio

from benchmarks.server import running
from tercet.ops.bench.client import BenchServer, TimedReply
from tercet.ops.bench.prompts import Corpus

_PROGRAMS = (
    "merges two sorted lists",
    "parses a duration such as 1h30m into seconds",
    "finds the shortest path in a graph by breadth-first search",
    "counts the words in each file of a folder",
    "checks whether brackets are balanced",
    "computes the edit distance of two strings",
)
_TOPICS = ("tides", "printing", "vaccines", "bridges", "inflation", "glaciers")
_THINGS = ("customer", "invoice", "product", "ticket", "shipment", "supplier")
_TOKENS = 128


@dataclass(frozen=True, slots=True)
class _Workload:
    prompts: Sequence[str]
    temperature: float
    is_sent_twice: bool = False


def _workloads() -> Mapping[str, _Workload]:
    edit = "Add a comment above this function, and output all of it again:\n\n```python\n{}\n```"
    route = "Write a Flask route that returns a {} by its id as JSON, with error handling."
    return {
        "code": _Workload([f"Write a Python function that {each}." for each in _PROGRAMS], 0.0),
        "prose": _Workload([f"Write an essay about {each}." for each in _TOPICS], 0.7),
        "edit": _Workload([edit.format(each) for each in Corpus.load().functions], 0.0),
        "similar": _Workload([route.format(each) for each in _THINGS], 0.0),
        "again": _Workload([f"Tell me about a {each}." for each in _THINGS], 1.0, True),
        "noise": _Workload([f"Say something about {number}." for number in range(100)], 2.0),
    }


@dataclass(slots=True)
class _Contender:
    name: str
    server: BenchServer
    is_ours: bool
    replies: list[TimedReply] = field(default_factory=list)
    accepted: float = 0

    async def ask(self, prompt: str, workload: _Workload, http: httpx.AsyncClient) -> None:
        messages = [{"role": "user", "content": prompt}]
        for _ in range(1 + workload.is_sent_twice):
            before = await self._num_accepted(http)
            reply = await self.server.chat(messages, _TOKENS, temperature=workload.temperature)
        self.replies.append(reply)
        self.accepted += await self._num_accepted(http) - before

    async def _num_accepted(self, http: httpx.AsyncClient) -> float:
        if not self.is_ours:
            return 0
        metrics = (await http.get(httpx.URL(self.server.url).join("/metrics"))).text
        return sum(map(float, re.findall(r"\ntercet_spec_accepted_tokens_total\S* (\S+)", metrics)))

    def compared_with(self, plain: "_Contender") -> str:
        ratios = [_rate([a]) / _rate([b]) for a, b in zip(self.replies, plain.replies, strict=True)]
        rate = _rate(self.replies)
        drafted = f", {self.accepted / (_TOKENS * len(ratios)):.0%} drafted" if self.is_ours else ""
        return (
            f"{rate:6.1f} tokens/s, {rate / _rate(plain.replies):.3f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}){drafted}"
        )


def _rate(replies: Sequence[TimedReply]) -> float:
    seconds = sum(reply.to_last_token - reply.to_first_token for reply in replies)
    return sum(reply.completion_tokens - 1 for reply in replies) / seconds


async def _compare(ours: Mapping[str, str], arguments: argparse.Namespace) -> None:
    async with httpx.AsyncClient(timeout=600, trust_env=False) as http:
        urls = {**ours, **{url: url for url in arguments.peer}}
        servers = {name: BenchServer(http, url, None, None) for name, url in urls.items()}
        for server in servers.values():
            await server.find_model()
            await server.chat([{"role": "user", "content": "Count from one to twenty."}], 32)
        for title in arguments.workloads:
            workload = _workloads()[title]
            contenders = [_Contender(name, each, name in ours) for name, each in servers.items()]
            for number, prompt in enumerate(workload.prompts[: arguments.rounds]):
                for contender in contenders[:: -1 if number % 2 else 1]:
                    await contender.ask(prompt, workload, http)
                if len({each.replies[-1].text for each in contenders if each.is_ours}) > 1:
                    sys.exit(f"Speculation changed the reply to {prompt!r}.")
            for contender in contenders:
                print(f"{title:8} {contender.name:40} {contender.compared_with(contenders[0])}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure speculative decoding.")
    parser.add_argument("model")
    parser.add_argument("--draft-model", action="append", default=[])
    parser.add_argument("--peer", action="append", default=[], help="another server's URL")
    parser.add_argument("--workloads", nargs="+", choices=_workloads(), default=["code", "prose"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    flags: dict[str, Sequence[str]] = {"no speculation": ["--no-speculate"], "default": []}
    flags |= {name: ["--draft-model", name] for name in arguments.draft_model}
    with ExitStack() as stack:
        ours = {
            name: stack.enter_context(running(arguments.model, "--kv-memory", "1GiB", *own)).url
            for name, own in flags.items()
        }
        trio.run(_compare, ours, arguments)


if __name__ == "__main__":
    main()
