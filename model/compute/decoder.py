"""The dense decoder that Llama, Mistral, Qwen2 and Qwen3 share, over any backend."""

from collections.abc import Callable
from typing import Generic

import torch
from torch import Tensor

from model.architecture import Architecture
from model.compute.kernels.backend import BLOCK_SIZE, Attention, Backend, L, Norm, S, Step
from model.compute.kernels.reference import rms_norm
from model.compute.network import Batch, never
from model.compute.rope import Rotary
from model.compute.weights import Weights

EMBEDDING = "model.embed_tokens"


class Decoder(Generic[L, S]):
    """A `Network`."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        backend: Backend[L, S],
        notes: tuple[str, ...] = (),
        root: str = "model",  # of the tensors' names
    ) -> None:
        self.vocab_size = architecture.vocab_size
        self.context_length = architecture.context_length
        self.block_size = BLOCK_SIZE
        self.block_bytes = len(architecture.windows) * backend.kv_bytes(architecture.heads)
        self.state_bytes = 0
        self.numerics = f"{backend.name} {backend.precision}"
        self.notes = notes

        build = _Builder(architecture, weights, backend, root)
        self._backend = backend
        self._rotary = Rotary(architecture.rope, architecture.heads.dim)
        self._embedding = build.vocabulary(f"{root}.embed_tokens")
        self._layers = [
            (build.attention_block(layer), build.mlp_block(layer))
            for layer in range(len(architecture.windows))
        ]
        self._norm = build.norm(f"{root}.norm", architecture.hidden_size)
        tied = architecture.tied_embeddings
        self._head = self._embedding if tied else build.vocabulary("lm_head")
        self._pool = torch.empty(0, len(self._layers), 0, dtype=torch.uint8)

    def allocate_kv(self, num_blocks: int, num_states: int = 0) -> None:
        # A block's layers lie together, so that using it touches the fewest pages, huge or not.
        region = self._backend.reserve(num_blocks * self.block_bytes)
        self._pool = region.view(num_blocks, len(self._layers), -1)

    def state(self, index: int) -> Tensor:
        raise IndexError("a dense decoder keeps no state beside its blocks")

    def block(self, index: int) -> Tensor:
        return self._pool[index].view(-1)

    def forward(self, batch: Batch, abandoned: Callable[[], bool] = never) -> Tensor | None:
        step = self._backend.prepare(Step(batch, self._rotary(batch.positions), self._pool))
        hidden = self._embedding.rows(batch.tokens)
        for first, rows in batch.embedded:
            hidden[first : first + len(rows)] = rows
        for layer, (attention_block, mlp_block) in enumerate(self._layers, start=1):
            if abandoned():
                return None
            attention_block(hidden, step)
            if layer == len(self._layers):  # Every token's KV is in place by now.
                hidden = hidden.index_select(0, batch.wanted)
            mlp_block(hidden)
        return rms_norm(hidden, self._norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)


class _Builder(Generic[L, S]):
    """Knows what checkpoints call each tensor, and what shape it must have."""

    def __init__(
        self, architecture: Architecture, weights: Weights, backend: Backend[L, S], root: str
    ) -> None:
        self._layers = f"{root}.layers"
        self._architecture = architecture
        self._weights = weights
        self._backend = backend

    def vocabulary(self, name: str) -> L:
        shape = self._architecture
        matrix = self._weights.find(f"{name}.weight", shape.vocab_size, shape.hidden_size)
        return self._backend.vocabulary(matrix)

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self._weights.vector(f"{name}.weight", size), self._architecture.norm_epsilon)

    def attention_block(self, layer: int) -> Callable[[Tensor, S], None]:
        shape, heads = self._architecture, self._architecture.heads
        prefix = f"{self._layers}.{layer}.self_attn"
        queries, kv = heads.queries * heads.dim, heads.kv * heads.dim
        qkv = {f"{prefix}.q_proj": queries, f"{prefix}.k_proj": kv, f"{prefix}.v_proj": kv}
        attention = Attention(
            layer,
            heads,
            shape.windows[layer],
            query_norm=self.norm(f"{prefix}.q_norm", heads.dim) if shape.qk_norm else None,
            key_norm=self.norm(f"{prefix}.k_norm", heads.dim) if shape.qk_norm else None,
        )
        return self._backend.attention_block(
            self.norm(f"{self._layers}.{layer}.input_layernorm", shape.hidden_size),
            self._linear(qkv, shape.hidden_size, shape.qkv_bias),
            attention,
            self._linear({f"{prefix}.o_proj": shape.hidden_size}, queries, shape.output_bias),
        )

    def mlp_block(self, layer: int) -> Callable[[Tensor], None]:
        shape, prefix = self._architecture, f"{self._layers}.{layer}"
        outer, inner = shape.hidden_size, shape.intermediate_size
        return self._backend.mlp_block(
            self.norm(f"{prefix}.post_attention_layernorm", outer),
            self._linear({f"{prefix}.mlp.gate_proj": inner}, outer, shape.mlp_bias),
            self._linear({f"{prefix}.mlp.up_proj": inner}, outer, shape.mlp_bias),
            self._linear({f"{prefix}.mlp.down_proj": outer}, inner, shape.mlp_bias),
        )

    def _linear(self, outputs: dict[str, int], inputs: int, biased: bool) -> L:
        parts = outputs.items()
        matrices = [self._weights.find(f"{name}.weight", size, inputs) for name, size in parts]
        if not biased:
            return self._backend.linear(matrices)
        biases = [self._weights.vector(f"{name}.bias", size) for name, size in parts]
        return self._backend.linear(matrices, torch.cat(biases))
