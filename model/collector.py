"""How both processes use Python's cycle collector, whose defaults suit a small, quiet program."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A step makes about ten short-lived objects for each sequence. Under the usual threshold of 700
# they are walked in mid-step and promoted, and so bring on one full collection after another.
_THRESHOLDS = (30_000, 3, 3)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For imports, a fifth of whose time is otherwise spent looking for garbage among them."""
    gc.disable()
    try:
        yield
    finally:
        settle_collector()
        gc.enable()


def settle_collector() -> None:
    """What is loaded by now stays for good, so the collector need never walk it again."""
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
