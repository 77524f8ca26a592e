import pytest
import trio

from tests.support.harness import tiny_text_model
from tests.support.mock_time import run_inline


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return tiny_text_model(tmp_path_factory.mktemp("text"))


@pytest.fixture
def clock(autojump_clock, monkeypatch):
    """A mock clock that jumps whenever all tasks wait. It can't see threads, so they run inline."""
    monkeypatch.setattr(trio.to_thread, "run_sync", run_inline)
    return autojump_clock
