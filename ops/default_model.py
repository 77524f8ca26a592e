"""The model that is served when the operator names none, and the settings that it is given.

docs/reference/performance.md has the comparison that chose it.
"""

import logging

from tercet.model.checkpoint.fetch import is_cached
from tercet.ops.settings import DEFAULT_MODEL, Settings
from tercet.wire.request import Sampling

logger = logging.getLogger("tercet")

PREVIOUS_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

# Neither model's generation_config.json recommends any sampling, which would leave these small
# models to write tool calls at a temperature of 1. These values are from SmolLM2's model card.
_SAMPLING = Sampling(temperature=0.2, top_p=0.9)


def model_to_serve(settings: Settings) -> str:
    """An upgrade never starts a download of gigabytes, or changes the model, by itself."""
    if settings.has_model:
        return settings.model
    # In this order, most starts leave the default model's files to be checked once, when it loads.
    if not is_cached(PREVIOUS_DEFAULT_MODEL) or is_cached(DEFAULT_MODEL):
        return DEFAULT_MODEL
    logger.warning(
        "Using %s, which is already downloaded. The default model is now %s, which is better "
        "with tools: run `tercet serve %s` once to download it, and it will be used from then on.",
        PREVIOUS_DEFAULT_MODEL,
        DEFAULT_MODEL,
        DEFAULT_MODEL,
    )
    return PREVIOUS_DEFAULT_MODEL


def fallback_sampling(model: str) -> Sampling:
    """What applies where neither the request, the operator nor the checkpoint says anything."""
    return _SAMPLING if model in (DEFAULT_MODEL, PREVIOUS_DEFAULT_MODEL) else Sampling()
