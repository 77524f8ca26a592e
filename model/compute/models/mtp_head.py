"""A checkpoint's multi-token prediction (MTP) head, as `MtpHeadSpec` describes it."""

import torch
from torch import Tensor

from tercet.model.compute.backends.interface import Linear
from tercet.model.compute.backends.reference.rowwise import RmsNorm
from tercet.model.compute.distributed import Rank
from tercet.model.compute.models.decoder import Decoder
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.specs.drafts import MtpHeadSpec


class MtpHead(Decoder):
    """A `Network` of one layer, whose batches have the result of `combine` as their embeddings."""

    def __init__(self, spec: MtpHeadSpec, load: WeightLoader, model: Decoder) -> None:
        self._model = model
        super().__init__(spec.decoder, load, Rank())
        self._token_norm = RmsNorm(load.norm(spec.embedding_norm))
        self._hidden_norm = RmsNorm(load.norm(spec.hidden_norm))
        self._projection = load.linear(spec.projection)

    def combine(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """`hidden` has the last hidden state of the position before each token."""
        tokens, hidden = tokens.to(self._backend.device), hidden.to(self._backend.device)
        parts = self._token_norm(self._embedding.rows(tokens)), self._hidden_norm(hidden)
        return self._projection(torch.cat(parts, dim=1))

    def _load_embedding(self, load: WeightLoader) -> tuple[Linear, Linear]:
        return self._model._embedding, self._model._head
