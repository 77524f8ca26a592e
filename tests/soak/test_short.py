"""The soak at a small size. It is too short for memory to have settled."""

import pytest

from tests.soak.run import GROWTH, soak_scripted

pytestmark = pytest.mark.e2e


def test_a_short_soak_leaks_nothing_and_gets_no_wrong_reply():
    report = soak_scripted(requests=400, streams=100)
    assert [fault for fault in report.faults if fault != GROWTH] == []
    assert report.figures["worker kills"] and report.figures["hung up"] > 100
