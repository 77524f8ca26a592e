"""How much of an agent's prompts the prefix cache gives: `python -m benchmarks.prefix_cache`.

The real engine runs over the scripted worker, which computes nothing but checks
every block and state that it is given. So the figures count tokens, and are alike on any machine.
Each layout has a published model's block size, sliding windows and size of state, and memory for
two and a half conversations. A token is a byte.
"""

import argparse
import random
import string
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

import trio
from rich.console import Console
from rich.table import Table

from tercet.actors.pipeline import Pipeline
from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.text.picture import MAX_IMAGES
from tercet.model.text.text_model import TextModel
from tercet.wire.events import Usage
from tercet.wire.request import Conversation, Image, Message, Request
from tests.support.harness import run, scripted_pipeline
from tests.support.pictures import data_url, noise, write_vision_text_side
from tests.support.scripted import ScriptedWorker

Disk = dict[bytes, object]  # the scripted worker's files

LENGTH = 30_000  # of a conversation, in tokens
CONVERSATIONS_IN_MEMORY = 2.5
_REPLY = "Next."
_REPLY_TOKENS = len(_REPLY) + 1  # Random weights would go on for ever.
_MESSAGE_TOKENS = 500  # on average
_SYSTEM_SHARE = 0.1  # of a conversation
_WINDOW_SHARE = 0.25  # The memory of a windowed group, as a share of a full one's.


@dataclass(frozen=True)
class Layout:
    block_size: int
    kv_groups: tuple[int | None, ...] = (None,)
    state_tokens: int = 0  # A slot of state is as large as the KV of this many tokens.

    def blocks_for(self, tokens: float) -> int:
        shares = sum(_WINDOW_SHARE if window else 1 for window in self.kv_groups)
        return int(shares * tokens / self.block_size)


LAYOUTS = {
    "dense": Layout(32),
    "windowed": Layout(32, (None, 128)),  # gpt-oss
    "hybrid": Layout(32, state_tokens=1600),  # Qwen3.5-9B: 52 MB, and 33 kB a token
    "DeepSeek-V4": Layout(256, state_tokens=2600),  # Flash: 18 MB, and 6.9 kB a token
}


def scripted_worker(
    text: TextModel, layout: Layout, tokens: float, disk: Disk | None, context: int | None = None
) -> ScriptedWorker:
    """A worker with memory for this many tokens."""
    return ScriptedWorker(  # type: ignore[no-untyped-call]
        text,
        _REPLY,
        block_size=layout.block_size,
        num_blocks=layout.blocks_for(tokens),
        # As `size_kv_pool` has it, slots take as much memory as blocks.
        num_states=int(tokens / layout.state_tokens) if layout.state_tokens else 0,
        kv_groups=layout.kv_groups,
        context_length=context,
        max_step_tokens=512,
        token_seconds=1e-7,  # so that the scheduler fills its steps
        disk=disk,
        disk_capacity=10**6,
    )


@dataclass
class Setup:
    text: TextModel
    layout: Layout
    length: int  # of a conversation, in tokens
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def server(
        self, disk: Disk | None = None, context_length: int | None = None
    ) -> AbstractAsyncContextManager[Pipeline]:
        tokens = CONVERSATIONS_IN_MEMORY * self.length
        worker = scripted_worker(self.text, self.layout, tokens, disk, context_length)
        return scripted_pipeline(worker)

    def prose(self, length: float) -> str:
        return "".join(self.rng.choices(string.ascii_lowercase, k=int(length)))

    def history(self, share: float = 1.0) -> list[Message]:
        """A new conversation of this share of the length, which ends with a user's message."""
        messages = [Message("system", (self.prose(_SYSTEM_SHARE * self.length),))]
        messages.append(Message("user", (self.prose(_MESSAGE_TOKENS),)))
        while _size(messages) < share * self.length - _MESSAGE_TOKENS:
            self.extend(messages, self.rng.uniform(0.2, 1.8) * _MESSAGE_TOKENS)
        return messages

    def extend(self, messages: list[Message], length: float | None = None) -> None:
        content = self.prose(self.length / 200 if length is None else length)
        messages += [Message("assistant", (_REPLY,)), Message("user", (content,))]

    async def converse(self, pipeline: Pipeline) -> list[Message]:
        """Bring a conversation to the full length. Its last tenth comes a turn at a time."""
        messages = self.history()
        for count in range(2, len(messages) + 1, 2):
            if _size(messages[:count]) > 0.9 * self.length or count >= len(messages) - 4:
                await _ask(pipeline, messages[:count])
        return messages


def _size(messages: list[Message]) -> int:
    """In tokens, with what the template adds to each message."""
    return sum(len(str(message.content[0])) + len(message.role) + 4 for message in messages)


async def _ask(pipeline: Pipeline, messages: list[Message], truncate: bool = False) -> Usage:
    request = Request((Conversation(tuple(messages), truncate=truncate),), max_tokens=_REPLY_TOKENS)
    usage: Usage = (await run(pipeline, request))[-1].usage  # type: ignore[no-untyped-call]
    return usage


def _hit_rate(*usages: Usage) -> float:
    return sum(each.cached_tokens for each in usages) / sum(each.prompt_tokens for each in usages)


async def edit(setup: Setup) -> float:
    async with setup.server() as pipeline:
        for _ in range(2):  # The cache is full, as on a server that has run for a while.
            await _ask(pipeline, setup.history())
        messages = await setup.converse(pipeline)
        size = _size(messages)
        edited = next(n for n in range(1, len(messages), 2) if _size(messages[:n]) >= 0.9 * size)
        messages[edited] = Message("user", (setup.prose(len(str(messages[edited].content[0]))),))
        return _hit_rate(await _ask(pipeline, messages))


async def three_agents(setup: Setup, disk: Disk | None = None) -> float:
    agents, usages = [setup.history(0.98) for _ in range(3)], []
    async with setup.server(disk) as pipeline:
        for _ in range(6):
            for messages in agents:
                usages.append(await _ask(pipeline, messages))
                setup.extend(messages)
    return _hit_rate(*usages[len(agents) :])


async def three_agents_with_disk(setup: Setup) -> float:
    return await three_agents(setup, {})


async def sub_agents(setup: Setup) -> float:
    async with setup.server() as pipeline:
        messages = await setup.converse(pipeline)
        for _ in range(8):
            await _ask(pipeline, setup.history(0.5))
        setup.extend(messages)
        return _hit_rate(await _ask(pipeline, messages))


async def restart(setup: Setup) -> float:
    disk: Disk = {}
    async with setup.server(disk) as pipeline:
        messages = await setup.converse(pipeline)
    setup.extend(messages)
    async with setup.server(disk) as pipeline:
        return _hit_rate(await _ask(pipeline, messages))


async def truncation(setup: Setup, turns_in_context: int = 12) -> float:
    """The mean over as many turns as fill the context once more, from the first that is cut."""
    setup = replace(setup, length=setup.length // 3)  # A cut takes many renderings.
    messages, usages = setup.history(0.75), []
    async with setup.server(context_length=setup.length) as pipeline:
        await _ask(pipeline, messages, truncate=True)
        for _ in range(turns_in_context):
            setup.extend(messages, 0.75 * setup.length / turns_in_context)
            usages.append(await _ask(pipeline, messages, truncate=True))
    return _hit_rate(*usages)


async def truncation_with_short_turns(setup: Setup) -> float:
    return await truncation(setup, turns_in_context=50)


async def screenshots(setup: Setup, turns: int = 30) -> float:
    messages, usages = [Message("system", (setup.prose(_MESSAGE_TOKENS),))], []
    async with setup.server() as pipeline:
        for number in range(1, MAX_IMAGES + turns + 1):
            url = data_url(noise(number, (8, 8)))  # type: ignore[no-untyped-call]
            messages.append(Message("user", (Image(url, detail="low"),)))
            if number >= MAX_IMAGES:
                usages.append(await _ask(pipeline, messages, truncate=True))
            messages.append(Message("assistant", (_REPLY,)))
    return _hit_rate(*usages[1:])


Moment = Callable[[Setup], Awaitable[float]]
MOMENTS: dict[str, Moment] = {
    "An edit at 90% of the history": edit,
    "Three agents take turns": three_agents,
    "The same, with a disk": three_agents_with_disk,
    "The parent resumes after eight sub-agents": sub_agents,
    "The server restarts, with a disk": restart,
    "Turns past the limit, 12 to a context": truncation,
    "The same, 50 to a context": truncation_with_short_turns,
    "Screenshots past the hundredth": screenshots,
}


def text_model(folder: Path) -> TextModel:
    write_vision_text_side(folder)  # type: ignore[no-untyped-call]
    return TextModel.load(Checkpoint(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=LENGTH, help="of a conversation, in tokens")
    length = parser.parse_args().length
    table = Table("Prompt tokens from the cache", *LAYOUTS)
    with tempfile.TemporaryDirectory() as folder:
        text = text_model(Path(folder))
    for name, moment in MOMENTS.items():
        rates = [trio.run(moment, Setup(text, layout, length)) for layout in LAYOUTS.values()]
        table.add_row(name, *(f"{rate:.0%}" for rate in rates))
    Console().print(table)


if __name__ == "__main__":
    main()
