"""The worker process: `python -P -m tercet.model.compute.worker STEPS_FD CONTROL_FD OUTPUTS_FD`.

It lives exactly as long as the server keeps its pipes open. The signals that a terminal or a
service manager sends to the whole group are for the server, which may want to finish its streams.
"""

import os
import signal
import sys
import threading
from contextlib import suppress

from tercet.model.collector import collector_paused
from tercet.model.compute.worker.control import Controls
from tercet.model.compute.worker.pipes import PipeWriter


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    steps, control, outputs = descriptors = [int(argument) for argument in sys.argv[1:]]
    for descriptor in descriptors:
        os.set_blocking(descriptor, True)
        os.set_inheritable(descriptor, False)  # A child that kept a pipe open would hide our exit.
    outbox = PipeWriter(os.fdopen(outputs, "wb"))
    controls = Controls(outbox)

    def listen_until_hangup() -> None:
        try:
            controls.listen(os.fdopen(control, "rb"))
        finally:
            os._exit(0)  # whatever the main thread is busy with

    threading.Thread(target=listen_until_hangup, name="control", daemon=True).start()

    with collector_paused():
        from tercet.model.compute.worker.serve import serve  # imports torch, which takes seconds

    with suppress(EOFError, BrokenPipeError):
        serve(os.fdopen(steps, "rb", buffering=0), outbox, controls)
    os._exit(0)  # nothing needs saving, and torch is slow to unload


if __name__ == "__main__":
    main()
