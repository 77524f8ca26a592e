"""The recipes of ops/deploy, run as they are shipped but for their addresses."""

import os
import re
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.processes import BIN, free_port, running, until
from tests.support.programs import require

DEPLOY = Path(__file__).parents[2] / "ops" / "deploy"
KEY = "the-key-of-the-fleet"
SECRET = "what the peers sign with"
_PATH = os.pathsep.join([str(BIN), os.environ["PATH"], "/usr/sbin"])


def _wait_until_up(child, path):
    def is_up():
        assert child.process.poll() is None, child.log
        with suppress(httpx.TransportError):
            return client.get(child.url + path).status_code == 200

    with httpx.Client(trust_env=False, verify=False) as client:
        until(is_up, explain=lambda: child.log)


def haproxy_program():
    return require("haproxy", _PATH)


@contextmanager
def haproxy(replicas, *, router=None, disaggregated=False):
    port = free_port()
    recipe = (DEPLOY / ("haproxy-router.cfg" if router else "haproxy.cfg")).read_text()
    recipe = re.sub(r"  server replica\d .*\n", "", recipe)  # they come last
    recipe = recipe.replace("127.0.0.1:8000", f"127.0.0.1:{port}")
    if router:
        recipe = recipe.replace("127.0.0.1:30000", f"127.0.0.1:{router.port}")
        recipe = recipe.replace("127.0.0.1:30001", f"127.0.0.1:{free_port()}")
    for number, replica in enumerate(replicas):
        recipe += f"  server replica{number} 127.0.0.1:{replica.port}\n"
    variables = {"TERCET_API_KEY": KEY} | ({"DISAGGREGATED": "1"} if disaggregated else {})
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "haproxy.cfg")).write_text(recipe)
        with running(haproxy_program(), "-n", 1000, "-f", path, env=variables) as child:
            child.url = f"http://127.0.0.1:{port}"
            _wait_until_up(child, "/health")
            yield child


@contextmanager
def vllm_router(*arguments):
    require("vllm-router", _PATH)
    ports = ("--port", port := free_port(), "--prometheus-port", free_port())
    variables = {"TERCET_API_KEY": KEY, "PATH": _PATH}
    script = DEPLOY / "vllm-router.sh"
    with running(script, *arguments, *ports, "--log-level=warning", env=variables) as child:
        child.url = f"http://127.0.0.1:{port}"
        _wait_until_up(child, "/readiness")
        yield child


@contextmanager
def routed(replicas):
    with (
        vllm_router("--worker-urls", *(replica.url for replica in replicas)) as router,
        haproxy(replicas, router=router) as front,
    ):
        yield front


@contextmanager
def disaggregated(prefills, decodes):
    roles = [f"--prefill={each.url}" for each in prefills]
    roles += [f"--decode={each.url}" for each in decodes]
    with (
        vllm_router(*roles) as router,
        haproxy(decodes, router=router, disaggregated=True) as front,
    ):
        yield front
