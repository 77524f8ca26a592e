"""Which proposers of draft tokens a worker has."""

from functools import partial
from pathlib import Path

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.companions import CheckpointPlan, open_draft_model
from tercet.model.compute.backends.cuda import device as cuda
from tercet.model.compute.models.loading import load_mtp_head, load_network
from tercet.model.compute.network import Network
from tercet.model.compute.spec_decode.draft_runner import DraftRunner
from tercet.model.compute.spec_decode.network_proposer import NetworkProposer
from tercet.model.compute.spec_decode.ngram import NgramProposer
from tercet.model.compute.spec_decode.proposer import Proposer
from tercet.model.compute.spec_decode.suffix import SuffixProposer
from tercet.model.compute.worker.gpu.transfer import upload_batch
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
    notes: list[Note] = []  # from loading, of which only the warnings are shown
    start_runner = partial(DraftRunner, vocab_size=network.vocab_size)
    if plan.memory.gpus:
        upload = partial(upload_batch, device=cuda.CudaDevice().device)
        start_runner = partial(start_runner, upload=upload)
    if plan.mtp_head:
        own_cache = cache / "mtp" if cache else None  # The model's copy has the same file name.
        head = load_mtp_head(
            checkpoint, plan.mtp_head, network, config, threads, own_cache, notes.append
        )
        runner = start_runner(head, combine=head.combine)
        proposers["the checkpoint's MTP head"] = NetworkProposer(runner)
    if draft := open_draft_model(config):
        smaller = load_network(
            draft,
            quantize=config.quantize,
            dtype=config.dtype,
            kv_dtype=config.kv_dtype,
            threads=threads,
            cache=cache,
            device=config.device,
            report=notes.append,
        )
        proposers["the draft model"] = NetworkProposer(start_runner(smaller))
    note = Note(f"Speculative decoding drafts from: {', '.join(proposers)}.")
    return list(proposers.values()), [*plan.notes, *(n for n in notes if n.is_warning), note]
