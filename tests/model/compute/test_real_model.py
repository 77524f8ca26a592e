"""SmolLM2-135M-Instruct on the kernels that this machine would serve with, against transformers."""

import subprocess
import sys

import pytest
import torch

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.compute.models.loading import load_network
from tercet.model.protocol import WorkerConfig
from tests.support.backends import NATIVE
from tests.support.batches import make_batch
from tests.support.planning import plan_here

pytestmark = pytest.mark.e2e
QUESTION = "Why does a kettle sing before it boils? Explain it to a child."
REPLY_TOKENS = 40
TABLE = [2, 0, 3, 1]


@pytest.fixture(scope="module")
def oracle(smollm2_135m):
    """The prompt, transformers' greedy reply, and its logits at every position of both."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(smollm2_135m).apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(smollm2_135m, dtype=torch.float32)
    with torch.no_grad():
        whole = model.generate(**prompt, do_sample=False, max_new_tokens=REPLY_TOKENS)
        tokens = whole[0].tolist()
        return tokens[:-REPLY_TOKENS], tokens[-REPLY_TOKENS:], model(whole).logits[0]


def logits_of(folder, quantize):
    network = load_network(Checkpoint(folder), quantize=quantize, dtype="float32", threads=2)
    network.allocate_kv(len(TABLE))
    return lambda new, start: network.logits(network.forward(make_batch([(new, start, TABLE)])))


def test_greedy_text_and_logits_match_transformers(smollm2_135m, oracle):
    prompt, reply, expected = oracle
    logits = logits_of(smollm2_135m, "none")
    rows, generated = list(logits(prompt, 0)), []
    for _ in reply:
        generated.append(int(rows[-1].argmax()))
        rows.extend(logits(generated[-1:], len(rows)))
    assert generated == reply
    torch.testing.assert_close(torch.stack(rows), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("quantize", "limit"), [("int8", 0.01), ("int4", 0.4)])
def test_quantized_predictions_stay_near(smollm2_135m, oracle, quantize, limit):
    prompt, reply, expected = oracle
    exact = expected.log_softmax(1)
    rounded = logits_of(smollm2_135m, quantize)(prompt + reply, 0).log_softmax(1)
    assert (exact.exp() * (exact - rounded)).sum(1).mean() < limit


LOAD_AND_MEASURE = """
import sys, pathlib, psutil
from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.compute.models.loading import load_network
before = psutil.Process().memory_info().rss
checkpoint = Checkpoint(pathlib.Path(sys.argv[1]))
network = load_network(checkpoint, quantize=sys.argv[2], dtype="auto", threads=2)
print(psutil.Process().memory_info().rss - before, "transformers" in sys.modules)
"""


@pytest.mark.parametrize("_kernels", NATIVE[-1:])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_it_takes_the_memory_that_was_predicted(smollm2_135m, pytestconfig, quantize, _kernels):
    command = [sys.executable, "-c", LOAD_AND_MEASURE, smollm2_135m, quantize]
    grown, transformers = subprocess.check_output(command, cwd=pytestconfig.rootpath).split()
    predicted = plan_here(
        smollm2_135m, WorkerConfig(str(smollm2_135m), (), quantize, device="cpu")
    ).weights
    assert predicted < int(grown) < predicted + (48 << 20)
    assert transformers == b"False"
