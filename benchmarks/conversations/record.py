"""Record real Claude Code, Codex and OpenCode conversations against a scripted model.

    python -m benchmarks.conversations.record FOLDER [--agents claude codex opencode]

The agents work at the same time, each through `tercet launch` in the tests' sandbox, and FOLDER
becomes a `--console-capture` of their requests. It holds the agents' own prompts, which are other
people's text, so keep it out of the repository. The agents must be installed:
`npm install --prefix tests/agents`.
"""

import argparse
import json
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import trio

from benchmarks.conversations.hybrid import CONTEXT_LENGTH, TEMPLATE_HELP, write_text_files
from benchmarks.conversations.script import AGENTS, Agent, ScriptedModel
from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.text.text_model import TextModel
from tests.support.agents import UNATTENDED, Sandbox, launch
from tests.support.harness import scripted_server
from tests.support.scripted import ScriptedWorker

_CHECKOUT = Path(__file__).resolve().parents[2]
_TURN_SECONDS = 300
_CLEARED = "[Old tool result content cleared]"


@dataclass
class Conversation:
    agent: Agent
    model: ScriptedModel
    sandbox: Sandbox
    worker: ScriptedWorker

    def ask(self, prompt: str) -> None:
        resume = self.agent.resume if self.worker.prompts else ()
        name = self.agent.name
        if name == "opencode":
            command = _beside_opencodes_server(*resume, prompt)
        else:
            command = launch(name, *UNATTENDED[name], *resume, prompt)
        done = self.sandbox.run(command, _TURN_SECONDS)
        if done.returncode or self.model.has_run_out:
            sys.exit(f"{self.agent.name} left the script:\n{done.stdout}{done.stderr}")

    def ask_and_rewind(self, prompt: str) -> None:
        """Only an agent's screen can rewind, so its files are put back as they were instead."""
        home, saved = self.sandbox.home, self.sandbox.folder / "saved"
        shutil.copytree(home, saved, symlinks=True)
        self.ask(prompt)
        shutil.rmtree(home)
        saved.rename(home)

    def __str__(self) -> str:
        model, prompts = self.model, self.worker.prompts
        return (
            f"{self.agent.name}: {len(prompts)} requests, of which {model.num_sub_agent_requests} "
            f"were by sub-agents, {model.num_side_requests} on the side, {model.num_compactions} "
            f"for a compaction, and {sum(_CLEARED in each for each in prompts)} had cleared results"
        )


def _beside_opencodes_server(*arguments: str) -> list[str]:
    """OpenCode clears old results just after a turn, by when `opencode run` alone has exited."""
    port = 4096  # in the sandbox's own network
    serve = shlex.join(launch("opencode", "serve", f"--port={port}"))
    run = shlex.join(["opencode", "run", f"--attach=http://127.0.0.1:{port}", *arguments])
    wait = f"until (: < /dev/tcp/127.0.0.1/{port}) 2> /dev/null; do sleep 0.5; done"
    return ["bash", "-c", f"{serve} & {wait}; {run} && sleep 3"]


_TURNS: Sequence[Callable[[Conversation], None]] = (
    lambda each: each.ask(each.model.reading(each.agent.files_in_long_turn)),
    lambda each: each.ask(each.model.delegating(num_sub_agents=3)),
    lambda each: each.ask_and_rewind(each.model.reading(3)),
    lambda each: each.ask(each.model.reading(each.agent.files_in_long_turn // 2)),
    lambda each: each.ask(each.model.reading(1)),
    lambda each: each.ask(each.model.reading(1)),
    lambda each: each.ask(each.model.reading_until_compacted()),
    lambda each: each.ask(each.model.reading(2)),
)


async def record(agents: Sequence[Agent], text: TextModel, capture: Path, scratch: Path) -> None:
    """Each agent has a server of its own, since it compacts by the server's context length."""
    conversations = []
    async with AsyncExitStack() as stack:
        for agent in agents:
            worker = ScriptedWorker(  # type: ignore[no-untyped-call]
                text,
                block_size=64,
                num_blocks=4 * CONTEXT_LENGTH // 64,
                context_length=agent.context_length,
                max_step_tokens=8192,
            )
            settings = {"console": False, "console_capture": capture}
            server = await stack.enter_async_context(scripted_server(worker, **settings))
            await stack.enter_async_context(server.service.console.opened())
            sandbox = Sandbox(scratch / agent.name, server.url, {"PYTHONPATH": str(_CHECKOUT)})
            for name, content in agent.settings.items():
                (sandbox.project / name).parent.mkdir(exist_ok=True)
                (sandbox.project / name).write_text(json.dumps(content))
            worker.script = model = ScriptedModel(agent, sandbox.project)
            conversations.append(Conversation(agent, model, sandbox, worker))
        for turn in _TURNS:
            async with trio.open_nursery() as nursery:
                for conversation in conversations:
                    nursery.start_soon(trio.to_thread.run_sync, turn, conversation)
    print(*conversations, sep="\n")


def main() -> None:
    names = [agent.name for agent in AGENTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--agents", nargs="+", choices=names, default=names)
    parser.add_argument("--template", type=Path, help=TEMPLATE_HELP)
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists; name a new folder")
    with tempfile.TemporaryDirectory() as folder:
        write_text_files(Path(folder, "text"), options.template)
        text = TextModel.load(Checkpoint(Path(folder, "text")))
        agents = [agent for agent in AGENTS if agent.name in options.agents]
        trio.run(record, agents, text, options.folder, Path(folder))


if __name__ == "__main__":
    main()
