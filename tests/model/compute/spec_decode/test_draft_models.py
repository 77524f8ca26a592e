import itertools
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer, models

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.companions import check_draft_model, plan_checkpoint
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.compute.spec_decode.draft_runner import DraftRunner
from tercet.model.compute.spec_decode.network_proposer import NetworkProposer
from tercet.model.compute.spec_decode.speculator import Speculator
from tercet.model.compute.worker.runner import ModelRunner
from tercet.model.errors import StartupError
from tercet.model.protocol import WorkerConfig
from tercet.model.specs.drafts import DRAFT_SEQUENCES
from tercet.model.specs.memory import Hardware
from tercet.ops.service import Service, load_engine_config
from tercet.ops.settings import Settings
from tests.support.exactness import assert_close, expected_logits, random_tokens
from tests.support.networks import network_of
from tests.support.speculation import draft_sequence
from tests.support.steps import Driver, admission
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_text import write_text_side

VOCABULARY = 301


def write(folder, family="llama", **changes):
    write_text_side(folder)
    return folder, write_tiny_model(folder, family, **changes)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


@pytest.fixture(params=["dense", "hybrid"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


def load(folder, **changes):
    return network_of(folder, ReferenceBackend(torch.float32), **changes)


def watched(prompt, salt=""):
    """A sequence, and the logits that its drafts were drawn from."""
    sequence, rows = draft_sequence(prompt, salt), []
    sequence.draw = lambda row, _: rows.append(torch.tensor(row)) or int(row.argmax())
    return sequence, rows


def assert_drafts_are_exact(runner, oracle, *pairs, start=0):
    sequences = [sequence for sequence, _ in pairs]
    assert all(map(runner.admit, sequences))
    texts = {sequence: list(sequence.tokens[start:]) for sequence in sequences}
    for advance in (runner.begin, runner.extend, runner.extend):
        drafted = advance(sequences)
        for sequence, rows in pairs:
            assert_close(rows[-1], expected_logits(oracle, texts[sequence])[-1])
            texts[sequence].append(drafted[sequence].token)


def test_rejected_drafts_leave_no_trace_in_the_draft_models_caches(model):
    runner = DraftRunner(load(model[0]), VOCABULARY)
    pairs = [watched(random_tokens(count, count)) for count in (30, 5)]
    for count in (1, 3):
        assert_drafts_are_exact(runner, model[1], *pairs)
        for sequence, _ in pairs:
            sequence.tokens.extend(random_tokens(count, 9))
    assert_drafts_are_exact(runner, model[1], *pairs)


def test_a_next_turn_reuses_the_cache_but_only_with_the_same_salt(model):
    runner, prompt = DraftRunner(load(model[0]), VOCABULARY), random_tokens(40, 0)
    first = watched(prompt, "ann")
    assert_drafts_are_exact(runner, model[1], first)
    runner.release(first[0])
    assert runner.admit(draft_sequence([*prompt, 1, 2], "bob")) == 42
    second = watched([*prompt, 1, 2], "ann")
    assert runner.admit(second[0]) == 2
    assert_drafts_are_exact(runner, model[1], second)
    runner.release(second[0])
    branch = watched([*prompt[:35], 7, 7], "ann")
    assert runner.admit(branch[0]) == (37 if runner._network.state_bytes else 2)
    assert_drafts_are_exact(runner, model[1], branch)


def test_a_draft_model_with_a_shorter_context_sees_the_sequences_end(dense):
    runner = DraftRunner(load(dense[0], max_position_embeddings=64), VOCABULARY)
    pair = watched(random_tokens(30, 0))
    assert_drafts_are_exact(runner, dense[1], pair)
    pair[0].tokens.extend(random_tokens(70, 1))
    backlog = runner.admit(pair[0])
    assert 16 < backlog < 64
    assert_drafts_are_exact(runner, dense[1], pair, start=100 - backlog)


def test_a_long_prompt_is_caught_up_over_several_steps_and_caches_are_few(dense):
    runner, sequence = DraftRunner(load(dense[0]), VOCABULARY), draft_sequence([1] * 300)
    assert runner.admit(sequence) == 300 and not runner.begin([sequence])
    assert runner.admit(sequence) < 50 and runner.begin([sequence])
    backlogs = [runner.admit(draft_sequence([1])) for _ in range(DRAFT_SEQUENCES)]
    assert backlogs == [1] * (DRAFT_SEQUENCES - 1) + [None]


@pytest.mark.parametrize("vocabulary", [260, 400])
def test_the_two_models_may_pad_their_vocabularies_differently(dense, vocabulary):
    runner, (sequence, rows) = DraftRunner(load(dense[0]), vocabulary), watched([vocabulary - 1])
    assert runner.admit(sequence) and runner.begin([sequence])[sequence].token < VOCABULARY
    assert rows[0].shape == (vocabulary,)


def test_logits_that_are_not_finite_give_no_draft(dense):
    runner, sequence = DraftRunner(load(dense[0]), VOCABULARY), draft_sequence([1])
    sequence.draw = mock.Mock(side_effect=ValueError("the logits hold nan"))
    assert runner.admit(sequence) and runner.begin([sequence]) == {}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_model_that_drafts_for_itself_is_right_at_any_temperature(model, temperature):
    def generate(*proposers):
        network = load(model[0])
        speculator = Speculator(proposers, clock=itertools.count().__next__)
        runner = ModelRunner(network, 8, None, speculator, num_states=int(network.state_bytes > 0))
        driver = Driver(runner.run, network.block_size, 8)
        driver.admit(admission(0, random_tokens(20, 0), temperature=temperature, top_p=0.9))
        return driver.generate(0, 60, lookahead=6), driver

    reply, driver = generate(NetworkProposer(DraftRunner(load(model[0]), VOCABULARY), lambda: 0))
    assert reply == generate()[0]
    assert driver.accepted == driver.proposed > 30


def test_the_plan_counts_the_draft_models_weights_and_the_caches_that_it_allocates(dense, hybrid):
    def plan(folder, memory=2**33, **changes):
        config = WorkerConfig(str(folder), (), "none", "float32", **changes)
        return plan_checkpoint(Checkpoint(folder, "Big"), config, Hardware(memory, False)).memory

    alone, both = plan(dense[0]), plan(dense[0], draft_model=str(hybrid[0]))
    caches = DraftRunner(load(hybrid[0]), VOCABULARY)._network._caches
    allocated = caches.blocks.numel() + caches.slots.numel()
    drafter = plan(hybrid[0])  # As a draft model, it is loaded without its vision encoder.
    assert alone.spare - both.spare == drafter.weights - drafter.encoder_weights + allocated
    with pytest.raises(StartupError, match=r"Big, with its draft model, won't fit"):
        plan(dense[0], alone.needed, draft_model=str(hybrid[0]))


def test_another_vocabulary_is_refused_and_other_added_tokens_are_not(dense, tmp_path):
    write(tmp_path)
    with_more = write_text_side(tmp_path / "more", special=("<a>", "<b>"))
    with_more.save(str(tmp_path / "tokenizer.json"))
    check_draft_model(Checkpoint(dense[0]), Checkpoint(tmp_path))
    Tokenizer(models.BPE({"!": 0, "x": 1}, [])).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(
        StartupError,
        match=rf"model \S*{tmp_path.name} has another vocabulary.*token 1 is 'x' in place",
    ):
        load_engine_config(Settings(model=str(dense[0]), draft_model=str(tmp_path)))


@pytest.mark.parametrize(
    ("others", "cause"),
    [({"speculate": False}, "--no-speculate"), ({"upstream": "http://127.0.0.1:9"}, "engine")],
)
def test_a_draft_model_that_could_not_run_is_refused(others, cause):
    with pytest.raises(StartupError, match=f"--draft-model .*{cause}"):
        Service(Settings(draft_model="small", **others))
