"""Which steps may have draft tokens, where the worker takes several steps at once, as a GPU's does.

Accepted draft tokens would shift the positions of the next step, so none is scheduled while a step
that may have them is in flight. The device then idles until the scheduler has answered. That is
worth it only while drafts are accepted, so otherwise few steps try them.
"""

from collections.abc import Sequence

from tercet.model.protocol import MOST_DRAFTING_SEQUENCES, ChunkOutput

_PATIENCE = 4  # steps in a row that try drafts after some have paid
_PROBE_INTERVAL = 8  # From then on, one step in this many does.
_SEQUENCES_PER_ACCEPTED_TOKEN = 8  # Fewer accepted tokens than that don't repay the idle time.


class DraftPacing:
    def __init__(self) -> None:
        self._steps_since_gain = 0

    def allows_drafts(self, chunk_sizes: Sequence[int]) -> bool:
        """Call it once for each step. Only a small step of decodes can verify drafts."""
        if set(chunk_sizes) != {1} or len(chunk_sizes) > MOST_DRAFTING_SEQUENCES:
            return False
        self._steps_since_gain += 1
        return self._steps_since_gain <= _PATIENCE or self._steps_since_gain % _PROBE_INTERVAL == 0

    def observe(self, outputs: Sequence[ChunkOutput]) -> None:
        accepted = sum(len(output.tokens[1:]) for output in outputs)
        if accepted and accepted * _SEQUENCES_PER_ACCEPTED_TOKEN >= len(outputs):
            self._steps_since_gain = 0
