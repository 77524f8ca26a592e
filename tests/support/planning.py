from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.companions import plan_checkpoint
from tercet.model.compute.backends.platforms import detect_hardware


def plan_here(folder, config):
    """The memory plan that a worker would make on this machine."""
    hardware = detect_hardware(config.device)
    return plan_checkpoint(Checkpoint(folder), config, hardware).memory
