"""`python -m tercet.model.compute.backends` describes this machine for `model.preflight`.

It reads a `WorkerConfig` as JSON. Its last line of output is the `Hardware`, or a refusal's text.
"""

import sys

import msgspec

from tercet.model.compute.backends.platforms import detect_hardware
from tercet.model.errors import StartupError
from tercet.model.protocol import WorkerConfig

if __name__ == "__main__":
    config = msgspec.json.decode(sys.stdin.buffer.read(), type=WorkerConfig)
    try:
        answer = msgspec.json.encode(detect_hardware(config.device))
    except StartupError as refusal:
        answer = msgspec.json.encode(str(refusal))
    print(flush=True)
    sys.stdout.buffer.write(answer)
