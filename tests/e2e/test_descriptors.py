"""A real server, with far more connections than its limit on open files."""

import resource
import socket
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.support.processes import BIN, SMOLLM2_135M, running, until

pytestmark = pytest.mark.e2e

SOFT, HARD = 100, 256


def test_a_flood_of_connections_leaves_it_its_worker_and_its_store():
    limited = f'ulimit -Sn {SOFT} && ulimit -Hn {HARD} && exec "$@"'
    command = (BIN / "tercet", "serve", SMOLLM2_135M, "--port", 0)
    with running("sh", "-c", limited, "sh", *command) as server, ExitStack() as flood:
        server.url = server.wait_for(r"Serving .* at (http://\S+)")[1]
        process = psutil.Process(server.process.pid)
        assert process.rlimit(resource.RLIMIT_NOFILE) == (HARD, HARD)
        at_rest = process.num_fds()
        for _ in range(2 * HARD):
            flood.enter_context(socket.create_connection(("127.0.0.1", server.port)))

        with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
            assert client.get("/health").status_code == 200
            assert at_rest + 50 < process.num_fds() < HARD - 100
            server.descendants()[0].kill()
            body = {"model": "any", "input": "Hi", "max_output_tokens": 1}
            created = client.post("/v1/responses", json=body).raise_for_status().json()
            assert client.get(f"/v1/responses/{created['id']}").json() == created
        assert server.metric("tercet_worker_restarts_total") == 1

        flood.close()
        until(lambda: process.num_fds() < at_rest + 20)
        assert "Traceback" not in server.log and "No new worker" not in server.log
