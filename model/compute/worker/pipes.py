"""The worker's ends of the pipes that `tercet.model.protocol` describes."""

import select
import threading
from typing import BinaryIO

from tercet.model.protocol import HEADER, Record, pack

_POLL_SECONDS = 1e-4
_READ_BYTES = 1 << 20  # An unbuffered read allocates all that it is asked for.


class PipeWriter:
    """Safe to use from several threads."""

    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()

    def send(self, message: Record) -> None:
        with self._lock:
            self._pipe.write(pack(message))
            self._pipe.flush()


def receive(pipe: BinaryIO) -> bytes:
    """Return the next message's msgpack, or raise `EOFError`."""
    (length,) = HEADER.unpack(_read_exactly(pipe, HEADER.size))
    return _read_exactly(pipe, length)


def has_message(pipe: BinaryIO) -> bool:
    """Waits a moment for one. `pipe` must be unbuffered, or a message could hide in its buffer."""
    return bool(select.select([pipe], [], [], _POLL_SECONDS)[0])


def _read_exactly(pipe: BinaryIO, count: int) -> bytes:
    parts = []
    while count:
        if not (part := pipe.read(min(count, _READ_BYTES))):
            raise EOFError
        parts.append(part)
        count -= len(part)
    return b"".join(parts)
