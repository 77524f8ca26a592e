"""The work that `record.py` gives each agent, and the model that is scripted to do it.

Every agent gets the same kinds of turn, in its own tools' terms. The model answers in Qwen's syntax
for reasoning and calls, with prose of the length that a model might write.
"""

import json
import random
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tercet.ops.bench.prompts import Calibration, Corpus, Prompts

Call = tuple[str, Mapping[str, object]]  # a tool's name, and its arguments
Reply = str | Callable[[str], str]  # or a function from the prompt to one

_FILE_TOKENS = 300, 2400  # the least and the most
_THOUGHT_TOKENS = 20, 200
_CHECK = "Has the agent done all that it was asked to?"  # the question of Claude Code's hook
_SUMMARY = "Summary of the requests so far."
_OUT_OF_REPLIES = "The script has run out."
_USERS_REQUEST = re.compile(rf"Request \d+\.|{_SUMMARY}")


@dataclass(frozen=True, slots=True)
class Agent:
    name: str
    context_length: int  # from which it works out when to compact
    resume: tuple[str, ...]  # the arguments with which it goes on from its last turn
    read: Callable[[Path], Call]
    shell: Callable[[str], Call]
    delegate: Callable[[str], Call]
    asks_for_summary: str
    # For an agent that doesn't wait for a sub-agent by itself: the call that does, from a prompt.
    wait: Callable[[str], Call] | None = None
    settings: Mapping[str, object] = field(default_factory=dict)  # JSON files in its project
    files_in_long_turn: int = 6


AGENTS = (
    Agent(
        "claude",
        64_000,
        resume=("--continue",),
        read=lambda path: ("Read", {"file_path": str(path)}),
        shell=lambda command: ("Bash", {"command": command}),
        delegate=lambda task: (
            "Agent",
            {"description": "Read some notes", "prompt": task, "run_in_background": False},
        ),
        asks_for_summary="<summary>",
        settings={
            ".claude/settings.json": {
                "hooks": {"Stop": [{"hooks": [{"type": "prompt", "prompt": _CHECK}]}]}
            }
        },
    ),
    Agent(
        "codex",
        56_000,
        resume=("resume", "--last"),
        read=lambda path: ("exec_command", {"cmd": f"cat {path}"}),
        shell=lambda command: ("exec_command", {"cmd": command}),
        delegate=lambda task: ("multi_agent_v1.spawn_agent", {"message": task}),
        asks_for_summary="CONTEXT CHECKPOINT COMPACTION",
        wait=lambda prompt: (
            "multi_agent_v1.wait_agent",
            {"targets": re.findall(r'"agent_id":"(.*?)"', prompt)[-1:]},
        ),
    ),
    Agent(
        "opencode",
        120_000,
        resume=("--continue",),
        read=lambda path: ("read", {"filePath": str(path)}),
        shell=lambda command: ("bash", {"command": command}),
        delegate=lambda task: (
            "task",
            {"description": "Read some notes", "prompt": task, "subagent_type": "general"},
        ),
        asks_for_summary="Do not mention the summary process",
        settings={"opencode.json": {"compaction": {"prune": True}}},
        # It clears results once there are 60,000 tokens of them before the last two turns, so the
        # context must be long enough that it doesn't compact first.
        files_in_long_turn=30,
    ),
)


class ScriptedModel:
    """Call it with a prompt for the reply. A method that plans a turn returns the user's words."""

    def __init__(self, agent: Agent, project: Path) -> None:
        self.num_sub_agent_requests = self.num_side_requests = self.num_compactions = 0
        self.has_run_out = False
        self._agent = agent
        self._project = project
        self._random = random.Random(agent.name)
        self._prompts = Prompts(Corpus.load(), Calibration(), agent.name)
        self._num_turns = self._num_files = 0
        self._replies: Iterator[Reply] = iter(())
        self._sub_agents: dict[str, Iterator[Reply]] = {}  # by their tasks

    def __call__(self, prompt: str) -> str:
        last_message = prompt.rpartition("<|im_start|>user")[2]
        if _CHECK in last_message:
            self.num_side_requests += 1
            return self._reply('{"ok": true, "reason": "It has."}')
        if "Generate a title" in prompt:
            self.num_side_requests += 1
            return self._reply("Reading the notes")
        if self._agent.asks_for_summary in last_message:
            self.num_compactions += 1
            return self._reply(f"<summary>{_SUMMARY} {self._prose(800)}</summary>")
        replies = self._replies
        if not _USERS_REQUEST.search(prompt):
            self.num_sub_agent_requests += 1
            replies = next(its for task, its in self._sub_agents.items() if task in prompt)
        reply = next(replies, _OUT_OF_REPLIES)
        self.has_run_out |= reply == _OUT_OF_REPLIES
        return reply(prompt) if callable(reply) else reply

    def reading(self, num_files: int) -> str:
        return self._turn(self._tool_loop(num_files))

    def delegating(self, num_sub_agents: int) -> str:
        def replies() -> Iterator[Reply]:
            for number in range(num_sub_agents):
                task = f"Task {self._num_turns}.{number}: read the notes."
                self._sub_agents[task] = self._tool_loop(3)
                yield self._calls(self._agent.delegate(f"{task} {self._prose(100)}"))
                if wait := self._agent.wait:
                    yield lambda prompt: self._calls(wait(prompt))
            yield from self._tool_loop(1)

        return self._turn(replies())

    def reading_until_compacted(self) -> str:
        def replies() -> Iterator[Reply]:
            before = self.num_compactions
            while self.num_compactions == before:
                yield self._calls(self._new_file(), self._new_file())
            yield from self._tool_loop(2)

        return self._turn(replies())

    def _turn(self, replies: Iterator[Reply]) -> str:
        self._num_turns += 1
        self._replies = replies
        return f"Request {self._num_turns}. {self._prose(40)}"

    def _tool_loop(self, num_files: int) -> Iterator[Reply]:
        """Files are read singly or in pairs. A short result and an answer follow."""
        while num_files:
            count = min(num_files, self._random.choice((1, 1, 2)))
            yield self._calls(*(self._new_file() for _ in range(count)))
            num_files -= count
        yield self._calls(self._agent.shell("wc -l *.txt | tail -n 3"))
        yield self._reply(self._prose(150))

    def _new_file(self) -> Call:
        self._num_files += 1
        path = self._project / f"notes-{self._num_files}.txt"
        path.write_text(textwrap.fill(self._prose(self._random.randint(*_FILE_TOKENS)), 100))
        return self._agent.read(path)

    def _calls(self, *calls: Call) -> str:
        return self._reply("\n".join(_in_qwen_syntax(*call) for call in calls))

    def _reply(self, text: str) -> str:
        return f"{self._prose(self._random.randint(*_THOUGHT_TOKENS))}\n</think>\n\n{text}"

    def _prose(self, tokens: int) -> str:
        return " ".join(self._prompts.turn(tokens)["content"].split("\n\n", 1)[1].split())


def _in_qwen_syntax(name: str, arguments: Mapping[str, object]) -> str:
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
