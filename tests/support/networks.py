"""A checkpoint's network on a backend that the test chooses."""

from dataclasses import replace

import torch

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.compute.models.loading import build_network, weights_of
from tercet.model.specs.families import read_spec
from tests.support.batches import make_batch


def network_of(folder, backend, rank=None, **config_changes):
    checkpoint = Checkpoint(folder)
    spec = checkpoint.spec
    if config_changes:
        spec = read_spec(checkpoint.config | config_changes, checkpoint.tensors)
    return build_network(spec, weights_of(checkpoint), backend, rank)


def logits_alone(network, tokens):
    """At every position, from one step."""
    blocks, groups = -(-len(tokens) // network.block_size), len(network.kv_groups)
    network.allocate_kv(blocks * groups, 1)
    batch = make_batch([(tokens, 0, range(blocks))], groups=groups)
    return network.logits(network.forward(replace(batch, states=torch.zeros(1).int())))
