"""Our replacement for hypercorn's WebSocket stream, which `workarounds` installs."""

from dataclasses import replace
from io import BytesIO
from typing import Any, cast

import trio
from hypercorn.protocol.events import Body, Data, Request, StreamClosed
from hypercorn.protocol.events import Event as StreamEvent
from hypercorn.protocol.ws_stream import WebsocketBuffer, WSStream
from wsproto.events import Message, Ping

from actors.ingress.sockets import limits

# What `SocketStream` adds to ASGI: two types of message to send, and an extension to read.
SOCKET_PING, SOCKET_DROP, SOCKET_HEARD = "tercet.ping", "tercet.drop", "tercet.heard"


class _MessageBuffer(WebsocketBuffer):
    """Hypercorn's keeps four bytes a character, and past its limit it closes but goes on growing.

    This one gives text and binary messages alike as bytes, and `None` for one that was too large.
    """

    def extend(self, event: Message) -> None:  # type: ignore[type-arg]
        data = event.data.encode() if isinstance(event.data, str) else event.data
        self.length += len(data)
        if self.length > self.max_length:
            self.value = None
        else:
            self.value = self.value or BytesIO()
            cast(BytesIO, self.value).write(data)


class SocketStream(WSStream):
    """Lets the app keep watch: it can ping, see when the peer last spoke, and drop the connection.

    Hypercorn's own pings never time out, and its close waits behind a write that may be stuck.
    """

    async def handle(self, event: StreamEvent) -> None:
        if isinstance(event, Request):
            self.buffer = _MessageBuffer(limits.MAX_MESSAGE_BYTES)
            event = replace(event, headers=list(filter(_suits_a_handshake, event.headers)))
        elif isinstance(event, Body | Data) and not self.closed:
            if not self.handshake.accepted:
                # Hypercorn's 400 collides with the app's own answer, and that ends the server.
                await self._drop()
                return
            self.scope["extensions"][SOCKET_HEARD] = {"time": trio.current_time()}
        elif isinstance(event, StreamClosed) and not self.closed:
            await super().handle(event)
            self.app_put = _discard  # the app has left, so its queue would fill and block for ever
        await super().handle(event)

    async def app_send(self, message: Any) -> None:
        if self.closed or message is None or message["type"] not in (SOCKET_PING, SOCKET_DROP):
            await super().app_send(message)
        elif message["type"] == SOCKET_PING:
            await self._send_wsproto_event(Ping())
        else:
            await self._drop()

    async def _drop(self) -> None:
        await self.send(StreamClosed(stream_id=self.stream_id))


def _suits_a_handshake(header: tuple[bytes, bytes]) -> bool:
    name, value = header[0].lower(), header[1]
    if name == b"sec-websocket-extensions":
        return False  # compression would run on the event loop, and inflate with no limit
    # These two are decoded as ASCII, and the error would end the server.
    return value.isascii() or name not in (b"connection", b"sec-websocket-protocol")


async def _discard(message: object) -> None:
    pass
