"""No real weights are used: the heads are random, and are compared with transformers' own."""

import random
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.companions import checked_mtp_head, plan_checkpoint
from tercet.model.compute.models.mtp_head import MtpHead
from tercet.model.compute.spec_decode.network_proposer import NetworkProposer
from tercet.model.compute.spec_decode.speculator import Speculator
from tercet.model.compute.worker import serve as worker
from tercet.model.preflight import plan_share
from tercet.model.protocol import WorkerConfig
from tercet.model.specs.memory import Hardware
from tests.support.exactness import assert_close, random_tokens
from tests.support.mtp_heads import assert_head_is_exact, write_model_with_head
from tests.support.speculation import KnowingProposer
from tests.support.steps import Driver, admission
from tests.support.tiny_text import write_text_side


def configure(folder, **changes):
    return WorkerConfig(str(folder), (), "none", "float32", "cpu", 1, **changes)


def notes_of(folder, **changes):
    return " ".join(note.text for note in worker.start(configure(folder, **changes))[1].notes)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    write_text_side(folder := tmp_path_factory.mktemp("qwen"))
    return folder, write_model_with_head(folder, "qwen3_5")[0]


@pytest.mark.parametrize(
    "family", ["qwen3_5", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm4_moe"]
)
def test_the_heads_logits_are_those_of_transformers(tmp_path, family):
    oracles = write_model_with_head(tmp_path, family)
    checkpoint = Checkpoint(tmp_path)
    assert_head_is_exact(checkpoint, checked_mtp_head(checkpoint), *oracles)


def test_the_head_gets_each_token_with_the_hidden_state_before_it_whatever_was_accepted(qwen):
    folder, model = qwen
    runner, info = worker.start(configure(folder))
    driver, seen, combine = (
        Driver(runner.run, info.block_size, info.num_blocks),
        [],
        MtpHead.combine,
    )
    (proposer,) = [p for p in runner._speculator._proposers if isinstance(p, NetworkProposer)]
    request = admission(0, random_tokens(300, 0), temperature=1.0)
    plain = Driver(worker.start(configure(folder, speculate=False))[0].run, info.block_size, 16)
    plain.admit(request)
    plain.generate(0, 90)
    knowing = KnowingProposer([plain.tokens[0]], random.Random(0))
    runner._speculator = Speculator([knowing, proposer], clock=lambda: 0)
    driver.admit(request)
    with mock.patch.object(proposer, "propose", lambda requests, *_: [[] for _ in requests]):
        driver.generate(0, 80, chunk=110, lookahead=8)
    assert 0 < driver.accepted < driver.proposed

    head, sequence = proposer._runner, runner._sequences[0].drafting
    head._combine = lambda *inputs: seen.append(inputs) or combine(head._network, *inputs)
    with torch.inference_mode():
        assert head.admit(sequence) == head.num_hidden_states
        assert sequence in head.begin([sequence])
        text = torch.tensor(driver.tokens[0])
        expected = model.base_model(text[None], use_cache=False).last_hidden_state[0]
    ((tokens, hidden),) = seen
    assert tokens.tolist() == text[-len(tokens) :].tolist()
    assert_close(hidden, expected[-len(tokens) - 1 : -1])


def test_the_head_is_used_unless_it_is_turned_off_or_damaged(qwen, tmp_path):
    assert "drafts from: the context, earlier replies, the checkpoint's MTP" in notes_of(qwen[0])
    assert "MTP" not in notes_of(qwen[0], speculate=False)
    shutil.copytree(qwen[0], tmp_path, dirs_exist_ok=True)
    tensors = load_file(qwen[0] / "model.safetensors")
    del tensors["mtp.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    assert "left out. The checkpoint has no tensor mtp.norm.weight" in notes_of(tmp_path)


def test_the_head_is_in_the_memory_plan_but_never_makes_a_model_too_large(qwen):
    def plan(memory, **changes):
        config = configure(qwen[0], **changes)
        return plan_checkpoint(Checkpoint(qwen[0]), config, Hardware(memory, True))

    without, roomy = plan(2**33, speculate=False).memory, plan(2**33)
    assert roomy.mtp_head and roomy.memory.spare < without.spare
    assert plan(2**33, mtp=False).mtp_head is None
    for budget in (without.needed, 2**33):
        share = plan_share(configure(qwen[0]), Checkpoint(qwen[0]), Hardware(budget, True))
        assert share.has_mtp_head == (budget > without.needed)
    for tight in (plan(without.needed), plan(2**33, kv_memory=without.spare)):
        assert tight.mtp_head is None and tight.memory.weights == without.weights
        assert "too much of the memory" in tight.notes[0].text
