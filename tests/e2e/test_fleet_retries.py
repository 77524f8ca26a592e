"""What the HAProxy recipes do with a refusal that comes before any health check has noticed."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.support import fleet
from tests.support.processes import running

pytestmark = pytest.mark.e2e

AGENTS_BODY = json.dumps({"input": "A long conversation. " * 40_000}).encode()


@contextmanager
def answering(status):
    """A stand-in for a replica or the router, whose health is always good."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, status=200):
            self.send_response(status)
            self.send_header("content-length", "0")
            self.end_headers()

        def do_POST(self):
            server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.do_GET(status)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.port, server.bodies = server.server_port, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def post(front):
    how = {"headers": {"x-api-key": fleet.KEY}, "trust_env": False, "verify": False}
    return httpx.post(f"{front.url}/v1/responses", content=AGENTS_BODY, **how).status_code


def test_what_a_draining_replica_refuses_goes_to_another():
    with (
        answering(503) as draining,
        answering(200) as well,
        fleet.haproxy([draining, well]) as front,
    ):
        assert [post(front), post(front)] == [200, 200]
    assert draining.bodies and well.bodies == [AGENTS_BODY] * 2


@pytest.mark.parametrize(("status", "seen"), [(500, 200), (503, 200), (400, 400), (429, 429)])
def test_only_what_the_router_fails_at_goes_around_it(status, seen):
    with (
        answering(status) as router,
        answering(503) as draining,
        answering(200) as well,
        fleet.haproxy([draining, well], router=router) as front,
    ):
        assert [post(front), post(front)] == [seen, seen]
    assert router.bodies == [AGENTS_BODY] * 2
    assert well.bodies == (router.bodies if seen == 200 else [])


@pytest.mark.parametrize("variables", [{}, {"TERCET_API_KEY": ""}])
def test_the_router_is_not_opened_to_callers_without_a_key(variables):
    recipe = fleet.DEPLOY / "haproxy-router.cfg"
    with running(fleet.haproxy_program(), "-c", "-f", recipe, env=variables) as check:
        assert check.process.wait() != 0 and "Set TERCET_API_KEY" in check.log
