"""/metrics and the log."""

import json
import logging
import re
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tercet.actors.gateway.client import Unreachable
from tercet.actors.pipeline import log_request
from tercet.ops.logs import JsonFormatter, PlainFormatter
from tercet.wire.events import Completed, Usage
from tests.support.harness import assert_nothing_left, eventually, scripted_server, tiny_text_model
from tests.support.http import BODIES, post_and_hold
from tests.support.scripted import Endless, ScriptedWorker

KEY = {"x-api-key": "secret"}


@pytest.fixture
def worker(tmp_path):
    script = lambda prompt: Endless("x") if prompt == "Hi" else "Fine."  # noqa: E731
    return ScriptedWorker(tiny_text_model(tmp_path), script, step_seconds=0.002)


async def scrape(server):
    families = text_string_to_metric_families(
        (await server.client.get("/metrics", headers=KEY)).text
    )
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


async def test_metrics_follow_requests_the_cache_and_aborts(worker):
    async with scripted_server(worker, api_keys={"team": "secret"}) as server:
        for _ in range(2):
            body = {"model": "any", "prompt": "How are you?"}
            await server.client.post("/v1/completions", json=body, headers=KEY)
        path = "/v1/completions"
        socket = await post_and_hold(server.port, path, BODIES[path], "x-api-key: secret\r\n")
        await eventually(lambda: any(job.trace.output_times for job in server.pipeline.jobs))
        during = await scrape(server)
        await socket.aclose()
        await assert_nothing_left(server.pipeline, worker)
        after = await scrape(server)
    assert during["vllm:num_requests_running", "tiny"] == 1
    assert during["vllm:num_requests_waiting", "tiny"] == 0
    assert during["vllm:kv_cache_usage_perc", "tiny"] > 0
    assert during["tercet_time_between_tokens_seconds_count",] == 2 * 5
    assert after["vllm:kv_cache_usage_perc", "tiny"] == 0 < after["tercet_kv_blocks_idle",]
    assert after["tercet_prompt_tokens_total", "team"] == 24 + len("Hi")
    assert after["tercet_output_tokens_total", "team"] > 2 * 6
    assert after["tercet_key_requests_total", "team"] == 3
    assert after["tercet_cached_tokens_total", "team"] == 11 + len("H")
    assert (
        after["tercet_aborts_total", "client"] == after["tercet_requests_ended_total", "499"] == 1
    )
    assert after["tercet_time_to_first_token_seconds_bucket", "+Inf"] == 3


async def test_usage_starts_at_zero_and_tells_nothing_of_an_unnamed_key(worker):
    async with scripted_server(worker, api_key="secret", api_keys={"idle": "other"}) as server:
        await server.client.post("/v1/completions", json={"model": "m", "prompt": "?"}, headers=KEY)
        await assert_nothing_left(server.pipeline, worker)
        usage = {k[1]: n for k, n in (await scrape(server)).items() if "key_requests" in k[0]}
    assert usage == {"idle": 0, "": 1}


async def test_a_narrower_kind_of_error_has_the_cause_of_its_kind(worker):
    async with scripted_server(worker) as server:
        socket = await post_and_hold(server.port, "/v1/completions", BODIES["/v1/completions"])
        await eventually(lambda: server.pipeline.jobs)
        (job,) = server.pipeline.jobs
        job.abort(Unreachable("Gone."))
        await assert_nothing_left(server.pipeline, worker)
        await socket.aclose()
        assert (await scrape(server))["tercet_aborts_total", "unavailable"] == 1


async def test_the_manual_lists_every_metric(worker):
    async with scripted_server(worker) as server:
        served = set(re.findall(r"# TYPE (\S+)", (await server.client.get("/metrics")).text))
    docs = Path(__file__).parents[2] / "docs/reference"
    manual = (docs / "monitoring.md").read_text() + (docs / "fleet.md").read_text()
    assert set(re.findall(r"`((?:tercet_|vllm:)\w+)", manual)) == served


def test_a_request_line_as_json_has_its_fields(caplog):
    caplog.set_level(logging.INFO, "tercet")
    log_request("req_1", "POST", "/v1/messages", 0.25, Completed(Usage(9, 4, 2)))
    entry = json.loads(JsonFormatter().format(caplog.records[0]))
    expected = {
        "id": "req_1",
        "status": 200,
        "seconds": 0.25,
        "prompt": 9,
        "cached": 4,
        "output": 2,
    }
    assert expected.items() <= entry.items()


@pytest.mark.parametrize("formatter", [PlainFormatter(), JsonFormatter()])
def test_no_text_can_forge_a_record_or_drive_the_terminal(formatter, caplog):
    caplog.set_level(logging.DEBUG, "tercet")
    try:
        raise ValueError("x\n2030-01-01 INFO forged\x1b[2J")
    except ValueError:
        message = "a\nb\x1b[31m\x9b\u2028\u202e\ud800\x7f"
        record = logging.LogRecord("tercet", logging.ERROR, "", 0, message, (), sys.exc_info())
    first, *rest = formatter.format(record).split("\n")
    assert all(line.isprintable() for line in (first, *rest))
    assert all(line.startswith("  ") for line in rest)
