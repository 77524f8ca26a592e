import random

import pytest

from tercet.model.compute.worker import serve as worker
from tercet.model.protocol import Constraint, WorkerConfig
from tests.support.harness import completion, run, scripted_pipeline, tiny_text_model
from tests.support.scripted import ScriptedWorker
from tests.support.steps import Driver, admission
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_text import write_text_side

STOP = 256


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_text_side(folder)
    write_tiny_model(folder)

    def start():
        runner, info = worker.start(
            WorkerConfig(str(folder), (STOP,), "none", "float32", threads=1)
        )
        return Driver(runner.run, info.block_size, info.num_blocks)

    return start


# The bias leaves so few likely tokens that a random network repeats itself, but not always.
FEW = {"logit_bias": ((64, 30.0), (65, 28.0)), "logprobs": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {**FEW, "temperature": 1.0, "seed": 3},
        {**FEW, "temperature": 1.0, "frequency_penalty": 0.02},
        {"constraint": Constraint("start: /(abcde[0-9]){200}/"), "temperature": 1.0, "logprobs": 0},
    ],
)
def test_speculative_decoding_changes_neither_tokens_nor_scores(start, settings):
    prompt = random.Random(0).choices(range(60, 70), k=40)
    plain, speculating = start(), start()
    for driver in (plain, speculating):
        driver.admit(admission(0, prompt, **settings))
    assert speculating.generate(0, 150, lookahead=8) == plain.generate(0, 150)
    assert 0 < speculating.accepted < speculating.proposed and plain.proposed == 0
    expected = pytest.approx([score.logprob for score in plain.logprobs[0]], abs=1e-3)
    assert [score.logprob for score in speculating.logprobs[0][:150]] == expected


def test_no_draft_runs_past_a_stop_token(start):
    driver = start()
    driver.admit(admission(0, [STOP] * 40, logit_bias=((STOP, 100.0),)))
    assert driver.generate(0, 5, lookahead=8) == [STOP] * 5
    assert driver.proposed == 0


@pytest.mark.parametrize(("salt", "is_drafted"), [("ann", True), ("bob", False)])
def test_a_reply_is_drafted_from_an_earlier_one_with_its_salt(start, salt, is_drafted):
    driver, prompt = start(), range(20)
    driver.admit(admission(0, prompt, temperature=2.0, cache_salt="ann"))
    reply = driver.generate(0, 60)
    driver.step(release=[0])
    driver.admit(admission(1, prompt, temperature=2.0, cache_salt=salt))
    assert driver.generate(1, 60, lookahead=8) == reply
    assert driver.accepted > 40 if is_drafted else driver.accepted == 0


def test_a_grammar_that_fails_in_a_step_with_room_for_drafts_fails_its_sequence_alone(start):
    driver = start()
    driver.admit(admission(0, [1], constraint=Constraint("start: missing")), admission(1, [2]))
    for _ in range(500):
        failed, other = driver.step(*(driver.next_chunk(n, lookahead=8) for n in (0, 1)))
        assert other.tokens and other.error is None
        if failed.error:
            break
    assert "missing" in failed.error


async def test_the_salt_is_the_keys_own_unless_the_cache_is_shared_and_a_flush_changes_it(tmp_path):
    worker = ScriptedWorker(tiny_text_model(tmp_path))
    async with scripted_pipeline(worker) as pipeline:

        async def salt_of(**caller):
            await run(pipeline, completion("Hello"), **caller)
            return [new for step in worker.steps for new in step.new_sequences][-1].cache_salt

        own = await salt_of(owner="ann")
        assert own == await salt_of(owner="ann") != await salt_of(owner="bob")
        shared = await salt_of(owner="ann", shares_cache=True)
        assert shared == await salt_of(owner="bob", shares_cache=True)
        pipeline.engine.flush_cache()
        assert own != await salt_of(owner="ann")
