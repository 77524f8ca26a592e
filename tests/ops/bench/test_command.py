"""The command, against a mock on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from xml.etree import ElementTree

import pytest
from cyclopts import App

from tercet.model.errors import StartupError, first_cause
from tercet.ops.bench import rounds
from tercet.ops.bench.command import bench
from tests.support.paced_server import count_tokens, delta, frame, usage

ROOT = Path(__file__).parents[3]
FIRST_RELEASE = (ROOT / "tests/data/bench-v1.json").read_text()  # which must never change


def good_reply(body):
    text = delta(content="a\u2028b") * body["max_tokens"]  # not a line break in an event stream
    return 200, b": ping\n\n" + text + delta("length") + usage(
        count_tokens(body), body["max_tokens"]
    )


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.reply(200, self.server.models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        self.reply(*self.server.answer(body))

    def reply(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(content)


class Mock(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.answer, self.requests = b'{"data": [{"id": "mock"}]}', good_reply, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # the client hangs up on the rest of a crowd when one fails

    def close(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def mocks(monkeypatch):
    monkeypatch.setattr(rounds, "_REST", 0)
    monkeypatch.delenv("TERCET_URL", raising=False)
    pair = Mock(), Mock()
    yield pair
    for mock in pair:
        mock.close()


def run(*words):
    app = App(result_action="return_value")
    app.default(bench)
    app(list(words))


def failure(*words):
    with pytest.raises((StartupError, ExceptionGroup)) as raised:
        run(*words)
    error = first_cause(raised.value)
    assert isinstance(error, StartupError) and str(error).isprintable()
    return str(error)


def test_two_servers_as_json(mocks, capsys):
    ours, peer = mocks
    options = "--workload prefill crowd --rounds 2 --json --api-key secret --peer-model other"
    run(ours.url + "/v1/", peer.url.removeprefix("http://"), *options.split())
    report = json.loads(capsys.readouterr().out)
    assert report["servers"] == [
        {"url": ours.url, "model": "mock"},
        {"url": peer.url, "model": "other"},
    ]
    assert [row["workload"] for row in report["workloads"]] == ["prefill", "crowd"]
    prefill = report["workloads"][0]
    pairs = zip(*(figure["rounds"] for figure in prefill["figures"]), strict=True)
    assert prefill["ratio"]["rounds"] == pytest.approx([a / b for a, b in pairs])
    assert {request[:2] for request in ours.requests} == {("/v1/chat/completions", "Bearer secret")}
    assert {request[:2] for request in peer.requests} == {("/v1/chat/completions", None)}
    stated = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True}
    assert all(stated.items() <= body.items() for *_, body in peer.requests)


@pytest.mark.parametrize("count", [1, 2])
def test_the_table(mocks, capsys, count):
    run(*(mock.url for mock in mocks[:count]), "--workload", "prefill", "--rounds", "1")
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    header, row = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert header[3:] == (["Server"] if count == 1 else ["Server", "Peer", "Ratio"])
    assert (row[0], row[2], len(row)) == ("prefill", "tokens/s", len(header))


def test_no_server(mocks):
    mocks[1].close()
    assert f"No server answers at {mocks[1].url}" in failure(mocks[0].url, mocks[1].url)
    assert mocks[0].requests == []


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:port", "ftp://127.0.0.1", "http://127.0.0.1\n:1"]
)
def test_a_bad_url(url):
    assert "127.0.0.1" in failure(url)


def test_a_wrong_scheme_is_not_taken_for_no_server(mocks):
    assert "check the URL's scheme" in failure(mocks[0].url.replace("http", "https"))


@pytest.mark.parametrize("models", [b"<html>", b'{"data": []}'])
def test_a_server_that_lists_no_model(mocks, models):
    mocks[0].models = models
    assert "/v1/models" in failure(mocks[0].url)


@pytest.mark.parametrize(
    ("status", "content", "cause"),
    [
        (400, b'{"error": {"message": "too\\nlong\\u001b[2J"}}', r"HTTP 400: 'too\nlong\x1b[2J'"),
        (502, b"<html>\nBad gateway", r"HTTP 502: '<html>\nBad gateway'"),
        (200, delta(content="a") + frame(error={"message": "died"}), "'died'"),
        (200, delta(content="a"), "no finish_reason"),
        (200, delta("length"), "must report usage"),
        (200, delta("stop") + usage(10, 0), "ignore_eos"),
        (200, delta("length") + usage(0, 1), "doesn't count prompt tokens"),
        (200, b"data: [1]\n\n", "Expected `object`"),
    ],
)
def test_a_bad_reply(mocks, status, content, cause):
    mocks[0].answer = lambda _: (status, content)
    assert cause in failure(mocks[0].url)


def test_a_failure_in_a_crowd_keeps_the_figures_before_it(mocks, capsys):
    mocks[0].answer = lambda body: (429, b"busy") if body["max_tokens"] > 1 else good_reply(body)
    assert "HTTP 429" in failure(mocks[0].url, "--workload", "prefill", "crowd")
    assert "| prefill" in capsys.readouterr().out


def test_a_cached_prompt_is_pointed_out(mocks, capsys):
    mocks[0].answer = lambda body: (200, delta("length") + usage(count_tokens(body), 1, 3000))
    run(mocks[0].url, "--workload", "prefill")
    assert "round 3: the prompt came from a cache" in capsys.readouterr().out


def test_a_record_gathers_runs_and_the_chart_draws_them_all(mocks, tmp_path):
    ours, peer = mocks
    ours.models = b'{"data": [{"id": "<b>&"}]}'
    files = {"record": tmp_path / "run.json", "chart": tmp_path / "run.svg"}
    for workload in ("crowd", "prefill", "crowd"):
        bench(ours.url, peer.url, workload=[workload], rounds=1, **files)
    recorded = json.loads(files["record"].read_text())["workloads"]
    assert [row["workload"] for row in recorded] == ["prefill", "crowd"]
    texts = [element.text for element in ElementTree.parse(files["chart"]).iter() if element.text]
    assert {"prefill", "crowd", "1×"} <= set(texts) and any(t.startswith("<b>&") for t in texts)


def test_the_server_is_found_as_by_the_other_commands(mocks, monkeypatch):
    monkeypatch.setenv("TERCET_PORT", str(mocks[0].server_port))
    run("--workload", "prefill", "--rounds", "1")
    monkeypatch.setenv("TERCET_URL", mocks[1].url)
    run("--workload", "prefill", "--rounds", "1")
    assert all(mock.requests for mock in mocks)


def test_no_secret_is_repeated(mocks):
    url = mocks[0].url
    refusals = [
        failure(url, url.replace("//", "//ann:secret@")),
        failure(url, url, "--peer-api-key", "secret\nsecret"),
    ]
    assert all("--peer-api-key" in text and "secret" not in text for text in refusals)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_of_the_first_release_is_added_to(mocks, tmp_path, encoding):
    (path := tmp_path / "run.json").write_text(FIRST_RELEASE, encoding=encoding)
    first = json.loads(FIRST_RELEASE)
    names = {"model": first["servers"][0]["model"], "peer_model": first["servers"][1]["model"]}
    bench(*(mock.url for mock in mocks), workload=["prefill"], rounds=1, record=path, **names)
    now = json.loads(path.read_text())
    kept = [row for row in now["workloads"] if row["workload"] != "prefill"]
    assert (now["version"], len(now["workloads"])) == (1, len(kept) + 1)
    assert all(a.items() <= b.items() for a, b in zip(first["workloads"], kept, strict=True))
    page = (ROOT / "docs/reference/bench.md").read_text()
    assert all(f"`{field}`" in page for field in [*now, *now["servers"][0], *kept[0]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("my notes", "is not a record"),
        ('{"version": 2}', "a later release"),
        (FIRST_RELEASE, "this run is of ['mock']"),
    ],
    ids=["foreign", "later", "other models"],
)
def test_a_record_that_does_not_fit_is_left_alone(mocks, tmp_path, content, cause):
    (path := tmp_path / "run.json").write_text(content)
    assert cause in failure(mocks[0].url, "--record", str(path))
    assert (path.read_text(), mocks[0].requests) == (content, [])


@pytest.mark.parametrize("name", ["missing/run.json", "."])
def test_a_file_that_cannot_be_written_is_found_before_the_run(mocks, tmp_path, name):
    assert "Can't write" in failure(mocks[0].url, "--record", str(tmp_path / name))
    assert mocks[0].requests == []


def test_each_workload_is_saved_before_the_next_begins(mocks, tmp_path):
    (path := tmp_path / "run.json").touch()
    seen = []

    def answer(body):
        if body["max_tokens"] > 1:
            seen.append(path.read_text())
        return good_reply(body)

    mocks[0].answer = answer
    bench(mocks[0].url, workload=["prefill", "crowd"], rounds=1, record=path)
    assert '"prefill"' in seen[0]
    assert list(tmp_path.iterdir()) == [path]
