"""Which proposers of draft tokens a worker has."""

from pathlib import Path

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.companions import CheckpointPlan, open_draft_model
from tercet.model.compute.models.loading import load_mtp_head, load_network
from tercet.model.compute.network import Network
from tercet.model.compute.spec_decode.draft_runner import DraftRunner
from tercet.model.compute.spec_decode.network_proposer import NetworkProposer
from tercet.model.compute.spec_decode.ngram import NgramProposer
from tercet.model.compute.spec_decode.proposer import Proposer
from tercet.model.compute.spec_decode.suffix import SuffixProposer
from tercet.model.machine import usable_cores
from tercet.model.protocol import Note, WorkerConfig


def start_proposers(
    checkpoint: Checkpoint, network: Network, plan: CheckpointPlan, config: WorkerConfig
) -> tuple[list[Proposer], list[Note]]:
    """The cheapest comes first, as `Speculator` wants them."""
    threads = config.threads or usable_cores()
    cache = Path(config.weights_dir) if config.weights_dir else None
    proposers: dict[str, Proposer] = {
        "the context": NgramProposer(),
        "earlier replies": SuffixProposer(),
    }
    if plan.mtp_head:
        own_cache = cache / "mtp" if cache else None  # The model's copy has the same file name.
        head = load_mtp_head(checkpoint, plan.mtp_head, network, config, threads, own_cache)
        runner = DraftRunner(head, network.vocab_size, head.combine)
        proposers["the checkpoint's MTP head"] = NetworkProposer(runner)
    if draft := open_draft_model(config):
        smaller = load_network(
            draft,
            quantize=config.quantize,
            dtype=config.dtype,
            kv_dtype=config.kv_dtype,
            threads=threads,
            cache=cache,
            device="cpu",
        )
        proposers["the draft model"] = NetworkProposer(DraftRunner(smaller, network.vocab_size))
    note = Note(f"Speculative decoding drafts from: {', '.join(proposers)}.")
    return list(proposers.values()), [*plan.notes, note]
