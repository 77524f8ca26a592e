"""Keeps a GPU busy between decode steps, by launching each before the last one's results are read.

The last step's tokens reach the next one on the device, so its forward pass needs nothing of the
host's. While that pass runs, the host reads those tokens, answers the scheduler, and queues the
sampler, whose grammar masks and penalties do need them.
"""

from collections.abc import Callable

from tercet.model.compute.worker.runner import LaunchedStep, ModelRunner
from tercet.model.protocol import RunnerOutput, SchedulerOutput


class OverlappedSteps:
    """`has_next_step` says whether one has arrived, and may wait a moment to see."""

    def __init__(
        self,
        runner: ModelRunner,
        send: Callable[[RunnerOutput], None],
        has_next_step: Callable[[], bool],
    ) -> None:
        self._runner, self._send, self._has_next_step = runner, send, has_next_step
        self._unfinished: LaunchedStep | None = None

    def run(self, step: SchedulerOutput) -> None:
        """Returns once the step's output is sent, or as soon as the next step has arrived."""
        # Drafts are made from the last step's tokens. Launching a prefill takes the host long
        # enough to delay those tokens, and the gap before it is a small part of its time.
        if any(chunk.lookahead or chunk.count > 1 for chunk in step.chunks):
            self._finish()
        launched = self._runner.launch(step)
        self._finish()
        self._runner.sample(launched)
        self._unfinished = launched
        is_awaited = any(chunk.lookahead for chunk in step.chunks)  # by the scheduler
        while not (is_awaited or launched.decisions.is_ready()):
            if self._has_next_step():
                return
        self._finish()

    def _finish(self) -> None:
        launched, self._unfinished = self._unfinished, None
        if launched:
            self._send(self._runner.finish(launched))
