"""How many tokens a model's step should have."""

from collections.abc import Iterator

from tercet.model.specs.spec import MlpAndMoeSpec, ModelSpec, MoeSpec, RouterSpec

# With this many tokens, multiplying an expert takes longer than reading it, even on many cores.
_TOKENS_PER_EXPERT = 64


def efficient_step_tokens(spec: ModelSpec) -> int:
    """The tokens that a mixture's prefill needs in a step to reach its full rate; 0 if dense."""
    needs = (_TOKENS_PER_EXPERT * r.weight.shape[0] // r.top_k for r in _routers(spec))
    return max(needs, default=0)


def _routers(spec: ModelSpec) -> Iterator[RouterSpec]:
    for layer in spec.layers:
        match layer.feed_forward:
            case MoeSpec(router=router) | MlpAndMoeSpec(moe=MoeSpec(router=router)):
                yield router
