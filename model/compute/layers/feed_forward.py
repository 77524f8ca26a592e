"""The feed-forward parts of a layer: a gated MLP, and a mixture of experts with its router."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from tercet.model.compute.backends.interface import (
    FusingBackend,
    MlpLayers,
    Norm,
    RouterParams,
)
from tercet.model.compute.backends.reference.backend import activate, rms_norm, sigmoid
from tercet.model.compute.layers.context import (
    BuildContext,
    ForwardContext,
    FusedBlock,
    ResidualBlock,
)
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.errors import StartupError
from tercet.model.specs.spec import MlpSpec, MoeSpec
from tercet.model.specs.tensors import IndicesSpec, NormSpec


def fused_mlp_block(norm: NormSpec, spec: MlpSpec, build: BuildContext) -> ResidualBlock:
    """hidden += mlp(norm(hidden)), for an MLP whose activation is SwiGLU."""
    gate, up, down = map(build.load.linear, (spec.gate, spec.up, spec.down))
    add_mlp = build.backend.mlp_block(build.load.norm(norm), gate, up, down)
    if spec.down.is_partial:
        add_mlp = build.rank.summed(add_mlp)

    def block(hidden: Tensor, context: ForwardContext) -> Tensor:
        add_mlp(hidden)
        return hidden

    return block


class Mlp:
    def __init__(self, spec: MlpSpec, layer: int, build: BuildContext, merge: bool = True) -> None:
        groups = [(spec.gate, spec.up)] if merge else [(spec.gate,), (spec.up,)]
        linears = [build.load.linear(*group) for group in (*groups, (spec.down,))]
        self.layers = MlpLayers(linears, spec.activation)
        self._activate = build.load.rowwise.activation(spec.activation)
        self._rank = build.rank if spec.down.is_partial else None

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        *projections, down = self.layers.linears
        gate, *up = (project(x) for project in projections)
        out = down(activate(gate, up[0], self.layers.activation) if up else self._activate(gate))
        return self._rank.sum(out) if self._rank else out


class Moe:
    def __init__(self, spec: MoeSpec, layer: int, build: BuildContext) -> None:
        load, experts = build.load, list(spec.experts)
        self._load, self._route = load, Router(spec, load)
        self._experts = load.experts(experts)
        is_split = len(experts) < spec.router.num_experts
        self._local, self._rank = spec.experts.local if is_split else None, build.rank
        self._shared = None
        if spec.shared_expert:  # A backend that fuses the block takes its gate and up apart.
            merge = not isinstance(build.backend, FusingBackend)
            self._shared = Mlp(spec.shared_expert, layer, build, merge)

    def fuse(self, norm: Norm | None, backend: FusingBackend) -> FusedBlock | None:
        router, shared = self._route.params, self._shared.layers if self._shared else None
        if self._local is not None or router.spec.experts_by_token:
            return None
        add_moe = backend.moe_block(norm, router, self._experts, shared)
        if add_moe is None:
            return None
        return lambda hidden, context, out: add_moe(hidden, out)

    def __call__(self, x: Tensor, context: ForwardContext, hidden: Tensor | None = None) -> Tensor:
        """A router that has a norm of its own reads `hidden`, from which `x` was normalized."""
        chosen, weights = self._route(x if hidden is None else hidden, context.tokens)
        if self._local is None:
            out = self._experts(x, chosen, weights)
        else:  # Each rank computes the experts that it holds, and -1 chooses none.
            first, end = self._local.start, self._local.stop
            local = torch.where((chosen >= first) & (chosen < end), chosen - first, -1)
            out = self._rank.sum(self._experts(x, local, weights))
        if self._shared is None:
            return out
        shared = self._shared(x, context)
        if self._shared_gate:
            shared *= sigmoid(self._shared_gate(x))
        return shared.add_(out)

    @cached_property
    def _shared_gate(self) -> Callable[[Tensor], Tensor] | None:
        gate = self._route.params.shared_expert_gate
        return None if gate is None else self._load.exact_linear(gate)


class Router:
    def __init__(self, moe: MoeSpec, load: WeightLoader) -> None:
        spec = self._spec = moe.router
        self._load = load
        optional = spec.bias, spec.selection_bias, moe.shared_expert_gate, spec.expert_scales
        bias, selection_bias, gate, scales = (load.parameter(p) if p else None for p in optional)
        norm = load.norm(spec.norm) if spec.norm else None
        weight = load.parameter(spec.weight)
        self.params = RouterParams(spec, weight, bias, selection_bias, gate, scales, norm)
        table = spec.experts_by_token
        self._experts_by_token = _load_table(table, spec.num_experts, load) if table else None

    @cached_property
    def _project(self) -> Callable[[Tensor], Tensor]:
        """It is built at its first use, since a backend that fuses the block has its own."""
        return self._load.exact_linear(self.params.weight, self.params.bias)

    def __call__(self, x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts as int32 [tokens, top_k], and their weights."""
        x = rms_norm(x, self.params.norm)
        spec, logits = self._spec, self._project(x)
        match spec.scoring:
            case "softmax":
                scores = logits.softmax(1)
            case "sigmoid":
                scores = sigmoid(logits)
            case "sqrtsoftplus":
                scores = _softplus(logits).sqrt_()
        chosen = self._choose(scores, tokens)
        weights = scores.gather(1, chosen)
        if spec.renormalize:
            weights /= weights.sum(1, keepdim=True).add_(1e-20)
        if spec.scale != 1:
            weights *= spec.scale
        if self.params.expert_scales is not None:
            weights *= self.params.expert_scales[chosen]
        return chosen.int(), weights

    def _choose(self, scores: Tensor, tokens: Tensor) -> Tensor:
        spec = self._spec
        if self._experts_by_token is not None:
            return self._experts_by_token.index_select(0, tokens).long()
        if self.params.selection_bias is not None:
            scores = scores + self.params.selection_bias
        if spec.top_groups < spec.num_groups:
            groups = scores.view(len(scores), spec.num_groups, -1)
            merits = groups.topk(2).values.sum(2)  # A group is judged by its two best experts.
            dropped = merits.topk(spec.num_groups - spec.top_groups, largest=False).indices
            penalties = torch.zeros_like(merits).scatter_(1, dropped, -torch.inf)
            scores = (groups + penalties[:, :, None]).flatten(1)
        return scores.topk(spec.top_k).indices


def _softplus(x: Tensor) -> Tensor:
    """As with `sigmoid`, the bits of torch's own vary by batch."""
    return x.abs().neg_().exp_().log1p_().add_(x.relu())


def _load_table(spec: IndicesSpec, num_experts: int, load: WeightLoader) -> Tensor:
    """The kernels trust these numbers of experts, so they are checked here."""
    table = load.weights(spec)[:]
    if len(wrong := table[(table < 0) | (table >= num_experts) | (table != table.long())]):
        raise StartupError(
            f"{spec.name} names the expert {wrong[0].item()}, but config.json has "
            f"{num_experts} experts. Use the config.json that came with these weights."
        )
    return table.to(load.backend.device, torch.int32, copy=True)
