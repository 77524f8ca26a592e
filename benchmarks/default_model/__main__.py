"""Compare the candidates for the default model.

    python -m benchmarks.default_model tuning|held-out [MODEL ...] [--reasoning] [--threads N]
    python -m benchmarks.default_model first-answer [MODEL ...] [--reasoning] [--threads N]

The first two run one half of the tasks, and need bubblewrap and the agents (`tests/agents`). The
third times start-up and the README's question, so it needs a quiet machine. Models must have been
downloaded already, or the download is timed too.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai

from benchmarks.default_model.attempts import Attempt, by_agent, by_sdk
from benchmarks.default_model.tasks import HELD_OUT, TUNING, Task
from tests.support.processes import served
from tests.support.sdk_loops import DIALECTS

# The sampling that each model's card or generation_config.json recommends. Granite's names none,
# and its card's example decodes greedily.
_CANDIDATES: dict[str, dict[str, float]] = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": {"temperature": 0.2, "top_p": 0.9},
    "HuggingFaceTB/SmolLM3-3B": {"temperature": 0.6, "top_p": 0.95},
    "ibm-granite/granite-3.3-2b-instruct": {"temperature": 0},
}
_HALVES = {"tuning": TUNING, "held-out": HELD_OUT}
_CONTEXT_LENGTH = "8192"  # SmolLM2's, so that `tercet launch` gives every model the same prompts
_README_QUESTION = "What is a tercet?"


def run_tasks(arguments: Sequence[str], tasks: Sequence[Task], *, reasoning: bool) -> str:
    sdk_tasks = [task for task in tasks if task.client in DIALECTS]
    agent_tasks = [task for task in tasks if task.client not in DIALECTS]
    with served(*arguments, "--context-length", _CONTEXT_LENGTH) as server:
        # Batching them is much quicker, and on a CPU it doesn't change any reply.
        with ThreadPoolExecutor(len(sdk_tasks)) as pool:
            attempts = pool.map(partial(by_sdk, server, reasoning=reasoning), sdk_tasks)
            sdk = sum(map(_report, sdk_tasks, attempts))
        agents = sum(
            _report(task, by_agent(server, task, reasoning=reasoning)) for task in agent_tasks
        )
        tokens = server.metric("tercet_generated_tokens_total")
    return (
        f"SDK loops {sdk} of {len(sdk_tasks)}, agents {agents} of {len(agent_tasks)}, "
        f"{tokens:.0f} tokens generated"
    )


def _report(task: Task, attempt: Attempt) -> bool:
    print(f"  {'ok  ' if attempt.solved else 'FAIL'} {task.name} ({task.client})")
    for step in (*attempt.calls, attempt.answer):
        print(f"         {step[:200]!r}", flush=True)
    return attempt.solved


def time_first_answer(arguments: Sequence[str]) -> str:
    """A first start quantizes the weights, and a later one finds them in the cache."""
    with tempfile.TemporaryDirectory() as cache:
        first, later = (_time_one_start([*arguments, "--cache-dir", cache]) for _ in range(2))
    return f"\n  first start: {first}\n  later start: {later}"


def _time_one_start(arguments: Sequence[str]) -> str:
    started = time.monotonic()
    with served(*arguments) as server:
        ready, first_word = time.monotonic() - started, None
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        for chunk in client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": _README_QUESTION}],
            seed=0,
            stream=True,
        ):
            if first_word is None and chunk.choices and chunk.choices[0].delta.content:
                first_word = time.monotonic() - started
        answered = time.monotonic() - started
        tokens = server.metric("tercet_generated_tokens_total")
    if first_word is None:
        return f"ready at {ready:.1f} s, and no answer in {tokens:.0f} tokens"
    return (
        f"ready at {ready:.1f} s, the answer's first word at {first_word:.1f} s, "
        f"and its last at {answered:.1f} s ({tokens:.0f} tokens)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=[*_HALVES, "first-answer"])
    parser.add_argument("models", nargs="*", default=list(_CANDIDATES), metavar="MODEL")
    parser.add_argument("--reasoning", action="store_true", help="on, where a model has it")
    parser.add_argument("--threads", help="the server's")
    options = parser.parse_args()
    for model in options.models:
        defaults = {**_CANDIDATES.get(model, {}), "thinking": options.reasoning}
        arguments = [model, "--defaults", json.dumps(defaults)]
        if options.threads:
            arguments += ["--threads", options.threads]
        print(model, flush=True)
        if options.mode == "first-answer":
            result = time_first_answer(arguments)
        else:
            result = run_tasks(arguments, _HALVES[options.mode], reasoning=options.reasoning)
        print(f"{model}: {result}", flush=True)


if __name__ == "__main__":
    main()
