"""Inkling's decoder, whose residual stream is an attention over blocks of layers.

Each block of layers starts a new residual stream, and the finished ones are kept. A sublayer's
input is a softmax-weighted mean of all those streams. Some blocks may run several times. Each pass
starts again from the streams before the loop, and reads the last pass's streams as messages.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from torch import Tensor

from tercet.model.compute.backends.reference.rowwise import MessageGate
from tercet.model.compute.layers.blocks import normalized_sublayer
from tercet.model.compute.layers.context import BuildContext, ForwardContext
from tercet.model.compute.layers.convolution import ShortConvolution
from tercet.model.compute.layers.relative_attention import RelativeAttention
from tercet.model.compute.models.decoder import Decoder
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.specs.spec import LayerSpec, MessageGateSpec, RelativeAttentionSpec
from tercet.model.specs.tensors import ParameterSpec, UnweightedNormSpec

_STREAM_EPSILON = 1e-6
_RINGS = 4  # in each pass of a layer: of the keys, the values, and the two sublayers' outputs


@dataclass(frozen=True, slots=True)
class Streams:
    blocks: tuple[Tensor, ...]  # the finished blocks' streams, normalized
    current: Tensor


class LoopedDecoder(Decoder):
    def _build_layers(self, build: BuildContext) -> None:
        spec = self._spec
        assert spec.head_query is not None and spec.norm is not None
        self._stream_norm = build.load.rms_norm(
            UnweightedNormSpec(spec.hidden_size, _STREAM_EPSILON)
        )
        self._attend_over_depth = build.load.rowwise.attend_over_depth
        layers = [_Layer(layer, index, build) for index, layer in enumerate(spec.layers)]
        self._stages = [(passes, list(run)) for passes, run in groupby(layers, lambda x: x.passes)]
        self._head_query = _queries([spec.head_query], build)
        self._norm = build.load.rms_norm(spec.norm)

    def _run_layers(
        self, hidden: Tensor, context: ForwardContext, abandoned: Callable[[], bool]
    ) -> Tensor | None:
        streams = Streams((), hidden)
        for passes, layers in self._stages:
            before = streams
            for loop_pass in range(passes):
                # A pass's first block is the loop's input, which is no message.
                sent = streams.blocks[len(before.blocks) + 1 :]
                messages = (*sent, self._stream_norm(streams.current)) if loop_pass else ()
                streams = before
                for layer in layers:
                    if abandoned():
                        return None
                    streams = layer(streams, messages, loop_pass, context)
        # The last convolution has state too, so only now can the unwanted rows be dropped.
        wanted, last = context.batch.wanted, self._stream_norm(streams.current)
        states = [stream.index_select(0, wanted) for stream in (*streams.blocks, last)]
        return self._norm(self._attend_over_depth(states, self._head_query)[0])


class _Layer:
    def __init__(self, spec: LayerSpec, index: int, build: BuildContext) -> None:
        load, residual = build.load, spec.attention_residual
        assert residual is not None and isinstance(spec.mixer, RelativeAttentionSpec)
        self.passes, self._starts_block = spec.passes, residual.starts_block
        self._stream_norm = load.rms_norm(UnweightedNormSpec(spec.mixer_norm.size, _STREAM_EPSILON))
        self._attend_over_depth = load.rowwise.attend_over_depth
        first = residual.mixer_queries
        self._mixer_queries = _queries([first], build) if first else None
        self._feed_forward_query = _queries([residual.feed_forward_query], build)
        self._norms = [load.rms_norm(n) for n in (spec.mixer_norm, *residual.key_and_value_norms)]
        self._attention = RelativeAttention(spec.mixer, index, spec.passes, build)
        self._moe = normalized_sublayer(spec.feed_forward_norm, spec.feed_forward, index, build)
        self._convolve_attention = ShortConvolution(residual.mixer_convolution, load)
        self._convolve_moe = ShortConvolution(residual.feed_forward_convolution, load)
        self._gates = [_message_gate(gate, load) for gate in residual.message_gates]
        if self._gates:
            self._message_queries = _queries([gate.query for gate in residual.message_gates], build)
        self._rings = build.caches.tables(index)

    def __call__(
        self, streams: Streams, sent: Sequence[Tensor], loop_pass: int, context: ForwardContext
    ) -> Streams:
        rings = self._rings[loop_pass * _RINGS : (loop_pass + 1) * _RINGS]
        messages = self._attend_over_depth(sent, self._message_queries) if sent else []
        states = (*streams.blocks, self._stream_norm(streams.current))
        inputs: Sequence[Tensor] = [streams.current]
        if self._mixer_queries is not None:
            inputs = self._attend_over_depth(states, self._mixer_queries)
        attended = self._attention(self._mixer_inputs(inputs, messages), loop_pass, rings, context)
        current, blocks = self._convolve_attention(attended, rings[2], context), streams.blocks
        if self._starts_block:
            blocks = states
        else:
            current += streams.current

        (x,) = self._attend_over_depth(
            (*blocks, self._stream_norm(current)), self._feed_forward_query
        )
        if messages:
            x = self._gates[3](x, messages[3])
        return Streams(
            blocks, current.add_(self._convolve_moe(self._moe(x, context), rings[3], context))
        )

    def _mixer_inputs(self, inputs: Sequence[Tensor], messages: Sequence[Tensor]) -> list[Tensor]:
        """Three, normalized. Where there is only one input, or one norm, it serves all three."""
        if len(inputs) == len(self._norms) == 1 and not messages:
            return [self._norms[0](inputs[0])] * 3
        inputs, norms = ([*inputs] * 3)[:3], (self._norms * 3)[:3]
        if messages:
            inputs = [self._gates[n](inputs[n], messages[n]) for n in range(3)]
        return [norm(x) for norm, x in zip(norms, inputs, strict=True)]


def _message_gate(spec: MessageGateSpec, load: WeightLoader) -> MessageGate:
    up = load.stacked([spec.gain, spec.forget])
    return load.rowwise.message_gate(load.parameter(spec.down), up, spec.epsilon)


def _queries(specs: Sequence[ParameterSpec], build: BuildContext) -> Tensor:
    """[queries, hidden], with the scale of the scores."""
    hidden = specs[0].shape[-1]
    return build.load.stacked(specs).view(-1, hidden).mul_(hidden**-0.5)
