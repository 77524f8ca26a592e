"""The decode role: a request that comes with a peer's ticket takes its prompt's KV from there.

All else about the request is as usual, and so is one with no ticket, or with a bad one.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import trio
from quart import Response

from actors.batches.storage import Storage
from actors.handover.courier import Courier
from actors.handover.handles import Arrival, Claim
from actors.handover.peers import Peers
from actors.handover.role import LEGS, Handler, Role
from actors.ingress.app import Route
from actors.ingress.replies import current_request, read_body
from actors.ingress.routes import Routes
from actors.pipeline import Pipeline
from wire.handover import Secret, Ticket, asks_to_fetch
from wire.request import Json

logger = logging.getLogger("tercet.handover")


class DecodeRole(Role):
    _couriers: trio.Nursery  # a release is sent even when its request's scope has gone

    def __init__(self, routes: Routes, storage: Storage, secret: Secret, peers: Peers) -> None:
        super().__init__(routes, storage)
        self._secret = secret
        self._peers = peers

    def adapt(self, table: Iterable[Route]) -> Iterator[Route]:
        for operation, handler in table:
            is_leg = operation.method == "POST" and operation.path in LEGS
            yield operation, partial(self._claiming, handler) if is_leg else handler

    async def run(self, pipeline: Pipeline) -> None:
        try:
            async with trio.open_nursery() as self._couriers:
                await super().run(pipeline)
        finally:
            await self._peers.aclose()

    async def _claiming(self, handler: Handler) -> Response:
        engine, request = self._engine, current_request()
        if (ticket := self._ticket_in(await read_body(lambda body: body))) is None:
            return await handler()
        arrivals = {index: Arrival(offer) for index, offer in enumerate(ticket.offers) if offer}
        request.caller = replace(request.caller, handover=Claim(arrivals))
        scopes = {arrival: trio.CancelScope() for arrival in arrivals.values()}
        if not ticket.suits(engine.ready.kv_format, engine.ready.weights_hash):
            logger.warning("%s was prefilled with other weights, precision or kernels.", request.id)
            for arrival in scopes:
                engine.imports.end(arrival, "refused")
        for arrival, scope in scopes.items():
            parts = (ticket.replica, request.id, self._peers, engine.imports, engine.ready)
            self._couriers.start_soon(Courier(arrival, *parts).run, scope, name="courier")
        try:
            return await handler()
        finally:
            for arrival, scope in scopes.items():
                engine.imports.end(arrival, "abandoned")
                scope.cancel()

    def _ticket_in(self, body: Json) -> Ticket | None:
        ticket, id = self._secret.ticket_in(body), current_request().id
        if ticket is None and asks_to_fetch(body):
            logger.warning("%s has kv_transfer_params that our --peer-secret did not sign.", id)
            self._engine.imports.outcomes["refused"] += 1
        return ticket
