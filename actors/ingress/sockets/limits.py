"""A WebSocket's limits, as docs/reference/websocket.md has them, and its open requests' count."""

from tercet.actors.ingress.capacity import Quota
from tercet.wire.errors import Overloaded
from tercet.wire.limits import MAX_BODY_BYTES, mebibytes

MAX_MESSAGE_BYTES = MAX_BODY_BYTES
MAX_REQUESTS = 128  # running, or waiting in a lane
MAX_REQUEST_BYTES = 2 * MAX_MESSAGE_BYTES  # of those requests together
MAX_LANES = 128  # whose latest response is cached
MAX_CACHED_BYTES = 2 * MAX_MESSAGE_BYTES
MAX_CACHED_BYTES_PER_KEY = 2**30  # over all of an API key's sockets
MAX_UNSENT_CONTROL_BYTES = 2**20  # of errors and acknowledgements that are queued unread

PING_SECONDS = 20.0
SILENCE_SECONDS = 60.0
CLOSE_SECONDS = 2.0  # for the peer to answer our close frame


class OpenRequests:
    """The requests that a socket has taken and not yet answered in full."""

    def __init__(self, quota: Quota) -> None:
        self.requests = 0
        self._quota = quota

    def add(self, size: int) -> None:
        if self.requests >= MAX_REQUESTS:
            raise Overloaded(f"This socket has {MAX_REQUESTS} requests open; wait for one to end.")
        if self._quota.held + size > MAX_REQUEST_BYTES:
            limit = mebibytes(MAX_REQUEST_BYTES)
            raise Overloaded(
                f"This socket's open requests would pass {limit}; wait for one to end."
            )
        self._quota.add(size)
        self.requests += 1

    def remove(self, size: int) -> None:
        self.requests -= 1
        self._quota.remove(size)
