"""Clients that ask, hang up at random, and check all that they are told."""

import json
from collections import Counter
from dataclasses import dataclass, field

import httpx
import trio
import trio_websocket

from tests.soak.questions import CHAT, HELD, NEVER_ENDING, ends_well, piece_of, whole_text
from tests.support.http import post_and_hold

PATIENCE_SECONDS = 300


@dataclass
class Heard:
    text: str = ""
    ended: bool = False
    error: str | None = None

    def event(self, event):
        self.text += piece_of(event)
        self.ended |= ends_well(event)
        if event.get("error"):
            self.error = str(event)

    def whole(self, reply):
        self.text, self.ended = whole_text(reply), True


@dataclass
class Load:
    port: int
    outcomes: Counter = field(default_factory=Counter)
    wrong: list = field(default_factory=list)
    usual_seconds: float = 0.1  # of a request, lately

    def client(self):
        url = f"http://127.0.0.1:{self.port}"
        return httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, verify=False)

    async def ask(self, client, question, rng):
        leaves, stream, heard = rng.random() < 1 / 3, rng.random() < 0.6, Heard()
        if not leaves and rng.random() < 0.03:
            await self._ask_badly(client, question)
            return
        body = question.body(stream=stream, **(NEVER_ENDING if leaves else {}))
        send = self._over_socket if rng.random() < 0.1 else over_http
        began = trio.current_time()
        with trio.move_on_after(rng.random() * self.usual_seconds if leaves else PATIENCE_SECONDS):
            await send(client, question.path, body, heard)
        if leaves:
            shared = min(len(heard.text), len(question.expected))
            right = heard.text[:shared] == question.expected[:shared]
        else:
            self.usual_seconds += (trio.current_time() - began - self.usual_seconds) / 20
            right = heard.ended and heard.text == question.expected
        self._note("hung up" if leaves else "answered", right and not heard.error, question, heard)

    async def hold_streams(self, count, while_open):
        """Open them all, see each of them still flowing, and then call `while_open`."""
        body = {"messages": [{"role": "user", "content": HELD}], "stream": True}
        streams = []
        try:
            with trio.fail_after(PATIENCE_SECONDS):
                # Uncached, the prompts take so many slow steps that the replies fill the KV.
                async with self.client() as client:
                    await over_http(client, CHAT, body | {"max_tokens": 1}, Heard())
                for _ in range(count):
                    streams.append(await post_and_hold(self.port, CHAT, body | NEVER_ENDING))
                for stream in streams:
                    assert (await stream.receive_some(2**20)).startswith(b"HTTP/1.1 200")
                for stream in streams:
                    while b'"content":"' not in (data := await stream.receive_some(2**20)):
                        assert data and b'"error"' not in data, data
            return await trio.to_thread.run_sync(while_open)
        finally:
            for stream in streams:
                stream.socket.close()

    async def _ask_badly(self, client, question):
        reply = await client.post(question.path, json=question.body(temperature="hot"))
        right = reply.status_code == 400 and "temperature" in reply.text
        self._note("refused", right, question, reply.text)

    async def _over_socket(self, _, path, body, heard):
        async with trio.open_nursery() as nursery:
            stream = await trio.open_tcp_stream("127.0.0.1", self.port)
            try:
                socket = await trio_websocket.wrap_client_stream(
                    nursery, stream, "127.0.0.1", "/v1/ws"
                )
                call = {"type": "request", "id": 1, "path": path, "body": body}
                await socket.send_message(json.dumps(call))
                while (message := json.loads(await socket.get_message()))["type"] == "event":
                    heard.event(message["data"])
                (heard.whole if message.get("body") else heard.event)(
                    message.get("body") or message
                )
            finally:
                nursery.cancel_scope.cancel()
                stream.socket.close()

    def _note(self, outcome, right, question, heard):
        self.outcomes[outcome if right else "wrong"] += 1
        if not right:
            self.wrong.append(f"{question} got {heard}")


async def over_http(client, path, body, heard):
    async with client.stream("POST", path, json=body) as reply:
        if reply.status_code != 200:
            heard.error = (await reply.aread()).decode()
        elif not body["stream"]:
            heard.whole(json.loads(await reply.aread()))
        else:
            unread = b""
            async for data in reply.aiter_raw():
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        heard.event(json.loads(line.removeprefix(b"data: ")))
