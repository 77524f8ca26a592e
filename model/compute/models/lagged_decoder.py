"""DeepSeek-V4.1's decoder, in which a sublayer reads the streams by the gates of the one before it.

The first sublayer reads just the first stream, and the last one's gates join the streams for the
output head. Otherwise these are the hyper-connections of DeepSeek-V4.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tercet.model.compute.backends.reference.rowwise import RmsNorm
from tercet.model.compute.layers.blocks import normalized_sublayer
from tercet.model.compute.layers.context import BuildContext, ForwardContext
from tercet.model.compute.layers.hyper_connections import HyperConnection, read_streams
from tercet.model.compute.layers.token_embeddings import Engram
from tercet.model.compute.models.decoder import Decoder
from tercet.model.specs.spec import EngramSpec, HyperConnectionSpec, LayerSpec


class LaggedDecoder(Decoder):
    def _build_layers(self, build: BuildContext) -> None:
        assert self._spec.norm is not None
        self._lagged = [_Layer(layer, n, build) for n, layer in enumerate(self._spec.layers)]
        self._norm = RmsNorm(build.load.norm(self._spec.norm))

    def _run_layers(
        self, hidden: Tensor, context: ForwardContext, abandoned: Callable[[], bool]
    ) -> Tensor | None:
        streams = hidden[:, None].repeat(1, self._lagged[0].num_streams, 1)
        shares = torch.zeros(streams.shape[:2])
        shares[:, 0] = 1
        for layer in self._lagged:
            if abandoned():
                return None
            streams, shares = layer(streams, shares, context)
        wanted = context.batch.wanted
        return self._norm(read_streams(streams[wanted], shares[wanted]))


class _Layer:
    def __init__(self, spec: LayerSpec, index: int, build: BuildContext) -> None:
        engram, first, second = (
            spec.ngram_embedding,
            spec.mixer_connection,
            spec.feed_forward_connection,
        )
        assert isinstance(first, HyperConnectionSpec) and isinstance(second, HyperConnectionSpec)
        self.num_streams = first.streams
        self._engram = Engram(engram, index, build) if isinstance(engram, EngramSpec) else None
        self._connections = HyperConnection(first, build), HyperConnection(second, build)
        self._sublayers = (
            normalized_sublayer(spec.mixer_norm, spec.mixer, index, build),
            normalized_sublayer(spec.feed_forward_norm, spec.feed_forward, index, build),
        )

    def __call__(
        self, streams: Tensor, shares: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """`shares` is [tokens, streams]: the gates by which the next sublayer reads."""
        if self._engram:
            streams = self._engram(streams, context)
        for connection, sublayer in zip(self._connections, self._sublayers, strict=True):
            result, gates = (
                sublayer(read_streams(streams, shares), context),
                connection.gates(streams),
            )
            streams, shares = gates.written(streams, result), gates.read
        return streams, shares
