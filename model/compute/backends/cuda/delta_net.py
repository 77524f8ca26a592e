"""A delta net's whole block on a GPU: its norm, its projections and its four kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from tercet.model.compute.backends.cuda.kernels import delta_net
from tercet.model.compute.backends.cuda.kernels.rowwise import rms_norm
from tercet.model.compute.backends.interface import DeltaNetParams, Norm, StateMetadata
from tercet.model.specs.spec import DeltaNetSpec


class TritonDeltaNet:
    """A `FusedDeltaNet`. The two projections take and give `precision`."""

    def __init__(
        self,
        norm: Norm | None,
        project: Callable[[Tensor], Tensor],
        params: DeltaNetParams,
        project_out: Callable[[Tensor], Tensor],
        precision: torch.dtype,
    ) -> None:
        self._norm, self._params, self._precision = norm, params, precision
        self._project, self._project_out = project, project_out
        self._channels, self._beta_and_dt = params.taps.shape[1], params.beta_and_dt
        self._columns: Tensor | None = None
        if params.spec.is_interleaved:
            self._columns, rows = (o.to(params.taps.device) for o in _deinterleaving(params.spec))
            self._beta_and_dt = params.beta_and_dt.index_select(0, rows)

    def __call__(self, hidden: Tensor, metadata: StateMetadata, out: Tensor) -> tuple[Tensor, ...]:
        x = rms_norm(hidden, self._norm, torch.float32) if self._norm else hidden
        qkvz, rates = self._project(x.to(self._precision).contiguous()), x @ self._beta_and_dt.T
        if self._columns is not None:
            qkvz = qkvz.index_select(1, self._columns)
        heads, gates = self._mix(qkvz, rates, metadata), qkvz[:, self._channels :]
        out += self._project_out(delta_net.gated_norm(self._params, heads, gates))
        return (qkvz, rates) if metadata.batch.deferred else ()

    def update(self, qkvz: Tensor, rates: Tensor, metadata: StateMetadata) -> None:
        self._mix(qkvz, rates, metadata)

    def _mix(self, qkvz: Tensor, rates: Tensor, metadata: StateMetadata) -> Tensor:
        qkv = delta_net.convolve(self._params, qkvz[:, : self._channels], metadata)
        return delta_net.delta_rule(self._params, qkv, rates, metadata)


def _deinterleaving(spec: DeltaNetSpec) -> tuple[Tensor, Tensor]:
    """The orders that put the outputs of `qkvz`, and of `beta_and_dt`, part after part."""
    sharing = spec.value_heads // spec.key_heads

    def order(widths: list[int]) -> Tensor:
        places = torch.arange(spec.key_heads * sum(widths)).view(spec.key_heads, -1)
        return torch.cat([part.flatten() for part in places.split_with_sizes(widths, dim=1)])

    return order([spec.key_dim] * 2 + [sharing * spec.value_dim] * 2), order([sharing] * 2)
