"""What the mixtures of experts share: their keys in config.json, and the ways to store experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import msgspec

from tercet.model.specs.config_fields import Count, Positive, unusable
from tercet.model.specs.families.decoder import DecoderConfig
from tercet.model.specs.spec import (
    Activation,
    ExpertsSpec,
    FeedForwardSpec,
    MlpSpec,
    MoeSpec,
    RouterSpec,
)
from tercet.model.specs.tensors import LinearSpec, MatrixSpec, Scope

NonNegative = Annotated[int, msgspec.Meta(ge=0)]


class MoeConfig(DecoderConfig, frozen=True, kw_only=True):
    scoring: ClassVar[str] = "softmax"  # what the family's router applies

    # Families, and versions of transformers, have three names for the number of routed experts.
    num_experts: NonNegative
    num_local_experts: Count | None = None
    n_routed_experts: Count | None = None
    num_experts_per_tok: Count
    scoring_func: str | None = None

    @property
    def expert_count(self) -> int:
        return self.n_routed_experts or self.num_local_experts or self.num_experts

    def router(self, scope: Scope, name: str = "gate") -> RouterSpec:
        # A checkpoint's own code may obey `scoring_func`, where transformers would ignore it.
        if self.scoring_func not in (None, self.scoring):
            raise unusable(f"the scoring_func {self.scoring_func!r} is not {self.scoring}")
        count, top_k = self.expert_count, self.num_experts_per_tok
        if top_k > count:
            raise unusable(f"num_experts_per_tok is {top_k}, of {count} experts")
        return RouterSpec(scope.parameter(f"{name}.weight", count, self.hidden_size), top_k)

    def experts(self, scope: Scope, width: int) -> ExpertsSpec:
        return read_experts(self, scope, self.expert_count, width)


def read_experts(config: DecoderConfig, scope: Scope, count: int, width: int) -> ExpertsSpec:
    """Stored one by one under either usual naming, or stacked as transformers holds them."""
    if "gate_up_proj" in scope:
        gate_up = scope.matrix("gate_up_proj", count, 2 * width, config.hidden_size)
        down = scope.matrix("down_proj", count, config.hidden_size, width)
        stacks = gate_up.rows(0, width), gate_up.rows(width, 2 * width), down
        return stacked_experts(stacks, config.activation())
    names = ("w1", "w3", "w2") if "0.w1.weight" in scope else ("gate_proj", "up_proj", "down_proj")
    return ExpertsSpec(range(count), lambda index: config.mlp(scope / index, width, names=names))


def stacked_experts(stacks: Sequence[MatrixSpec], activation: Activation) -> ExpertsSpec:
    """`stacks` are all the experts' gates, their ups, and their downs."""

    def expert(index: int) -> MlpSpec:
        gate, up, down = (LinearSpec((stack.expert(index),)) for stack in stacks)
        return MlpSpec(gate, up, down, activation)

    return ExpertsSpec(range(stacks[0].shape[0]), expert)


class GroupedMoeConfig(MoeConfig, frozen=True, kw_only=True):
    """DeepSeek-V3's mixture, which GLM shares: a few dense layers, then routing by groups."""

    scoring: ClassVar[str] = "sigmoid"

    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count
    first_k_dense_replace: NonNegative
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None  # which overrides that
    n_shared_experts: NonNegative = 1
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def feed_forward(self, index: int, layer: Scope) -> FeedForwardSpec:
        scope, count, width = layer / "mlp", self.expert_count, self.moe_intermediate_size
        is_dense = index < self.first_k_dense_replace
        if self.mlp_layer_types is not None:
            is_dense = self.of_layer(index, "mlp_layer_types", self.mlp_layer_types) == "dense"
        if is_dense:
            return self.mlp(scope)
        groups, kept = self.n_group, self.topk_group
        # A group is judged by its two best experts.
        if not kept <= groups <= max(1, count // 2) or count % groups:
            raise unusable(f"{count} experts can't form an n_group of {groups} to keep {kept} of")
        router = replace(
            self.router(scope),
            scoring="sigmoid",
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            selection_bias=scope.parameter("gate.e_score_correction_bias", count),
            num_groups=groups,
            top_groups=kept,
        )
        shared_width = width * self.n_shared_experts
        shared = self.mlp(scope / "shared_experts", shared_width) if shared_width else None
        return MoeSpec(router, self.experts(scope / "experts", width), shared)
