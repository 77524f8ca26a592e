"""With this folder on `PYTHONPATH`, a real server's children find a simulated GPU."""

import sys

if any(argument.startswith("tercet.model.compute") for argument in sys.orig_argv):
    from tests.support.simulated_device import SimulatedDevice, install

    install(SimulatedDevice())
