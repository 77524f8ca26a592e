"""The worker's side of the conversation in `model.protocol`: load once, then answer each step."""

import gc
import hashlib
from functools import partial
from typing import BinaryIO

import msgspec

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.companions import plan_checkpoint
from tercet.model.checkpoint.lora.adapter import open_adapter
from tercet.model.compute.backends.numa import interleave_pages
from tercet.model.compute.backends.platforms import detect_hardware
from tercet.model.compute.distributed import Rank
from tercet.model.compute.kv_cache.disk import disk_notes, open_disk_tier
from tercet.model.compute.kv_cache.operations import KvMemory, LocalKvMemory
from tercet.model.compute.sampling.constraints import GrammarMatchers
from tercet.model.compute.spec_decode.proposer import MAX_DRAFT_TOKENS
from tercet.model.compute.spec_decode.speculator import Speculator
from tercet.model.compute.worker.control import Controls
from tercet.model.compute.worker.overlap import OverlappedSteps
from tercet.model.compute.worker.parallel.driver import ParallelExecutor
from tercet.model.compute.worker.pipes import PipeWriter, has_message, receive
from tercet.model.compute.worker.proposers import start_proposers
from tercet.model.compute.worker.runner import ModelRunner
from tercet.model.compute.worker.shard import ModelShard, load_shard, refusals
from tercet.model.errors import StartupError
from tercet.model.machine import numa_nodes
from tercet.model.protocol import Note, Refused, SchedulerOutput, WorkerConfig, WorkerInfo
from tercet.model.specs.kv_pool import size_kv_pool
from tercet.model.specs.spec import ModelSpec
from tercet.model.specs.step_size import efficient_step_tokens


def serve(inbox: BinaryIO, outbox: PipeWriter, controls: Controls) -> None:
    """Returns after a refusal. Otherwise it ends in `EOFError` or `BrokenPipeError`."""
    config = msgspec.msgpack.decode(receive(inbox), type=WorkerConfig)
    try:
        with refusals():
            runner, info = start(config)
    except StartupError as error:
        outbox.send(Refused(str(error)))
        return
    gc.freeze()  # Otherwise a full collection would walk all of torch's objects in mid-stream.
    outbox.send(info)
    decoder = msgspec.msgpack.Decoder(SchedulerOutput)
    overlapped = OverlappedSteps(runner, outbox.send, partial(has_message, inbox))
    while True:
        step = decoder.decode(receive(inbox))
        if info.max_steps_in_flight > 1:
            with controls.step():
                overlapped.run(step)
        else:
            with controls.step():
                result = runner.run(step, lambda number: number == controls.abandoned_step)
            outbox.send(result)


def start(config: WorkerConfig) -> tuple[ModelRunner, WorkerInfo]:
    checkpoint = Checkpoint.for_worker(config)
    most_kv_memory = None
    if config.is_replacement:
        most_kv_memory, config = config.kv_memory, msgspec.structs.replace(config, kv_memory=None)
    hardware = detect_hardware(config.device)  # A missing GPU is named first.
    planned, spec = plan_checkpoint(checkpoint, config, hardware), checkpoint.spec
    plan = planned.memory
    spare, numa_notes = plan.spare, [] if plan.gpus else _interleave_memory()
    if spec.text_encoder:  # It has no KV to keep.
        config = msgspec.structs.replace(config, kv_disk=0)
    shard, kv = _load(config)
    network, executor = shard.network, shard.executor
    # Networks that draft are loaded first, because a GPU's KV takes all the memory that is left.
    speculates = config.speculate and spec.generates
    proposers, speculation_notes = (
        start_proposers(checkpoint, network, planned, config) if speculates else ([], [])
    )
    kv_memory = executor.kv_memory(config.kv_memory)  # which may lower `max_step_tokens`
    if most_kv_memory is not None:
        kv_memory = min(most_kv_memory, spare if kv_memory is None else kv_memory)
    pool = size_kv_pool(
        network,
        spare,
        kv_memory,
        config.context_length,
        tokens_in_flight=executor.max_step_tokens * executor.max_steps_in_flight,
    )
    matchers = GrammarMatchers(
        checkpoint, network.vocab_size, config.stop_tokens, config.marker_tokens
    )
    ranks = config.tensor_parallel
    # All of these decide what the bytes of a block or a slot mean.
    numerics = f"{network.numerics} {ranks} {network.kv_groups} {network.state_bytes}".encode()
    if adapter := open_adapter(config, spec):
        numerics += adapter.identity()
    fingerprint = hashlib.sha256(checkpoint.identity() + numerics)
    kv_format = hashlib.sha256(checkpoint.identity(any_copy=True) + numerics)
    disk = open_disk_tier(config, kv.block_bytes, fingerprint.hexdigest())
    speculator = Speculator(proposers, config.stop_tokens)
    runner = ModelRunner(
        network,
        pool.num_blocks,
        matchers.start,
        speculator,
        disk,
        pool.num_states,
        executor,
        kv,
        pooler=spec.pooler,
    )
    if executor.most_draft_tokens(1, 1) == 0:  # The executor's notes say why.
        if config.draft_model:
            reasons = " ".join(note.text for note in executor.notes)
            raise StartupError(f"--draft-model can't be used with this model on a GPU. {reasons}")
        speculator.drop_proposers()
        speculates, speculation_notes = False, []
    pool_notes = () if spec.text_encoder else pool.notes
    info = WorkerInfo(
        block_size=network.block_size,
        num_blocks=pool.num_blocks,
        context_length=pool.context_length,
        vocab_size=network.vocab_size,
        fingerprint=fingerprint.hexdigest(),
        max_step_tokens=executor.max_step_tokens,
        max_steps_in_flight=executor.max_steps_in_flight,
        lookahead=MAX_DRAFT_TOKENS if speculates else 0,
        disk=disk.contents() if disk else None,
        notes=(
            *(*shard.notes, *numa_notes, *pool_notes, *executor.notes),
            *(*speculation_notes, *disk_notes(disk), *_task_notes(spec)),
        ),
        num_states=pool.num_states,
        kv_groups=network.kv_groups,
        block_bytes=kv.block_bytes,
        state_bytes=kv.state_bytes,
        kv_format=kv_format.hexdigest(),
        weights_hash=checkpoint.weights_hash(),
        tasks=spec.tasks,
        pooled_size=spec.pooler.size if spec.pooler else 0,
        chunks_prompts=spec.text_encoder is None,
        efficient_step_tokens=efficient_step_tokens(spec),
    )
    return runner, info


def _interleave_memory() -> list[Note]:
    if len(nodes := numa_nodes()) > 1 and interleave_pages(nodes):
        return [Note(f"Memory is interleaved over {len(nodes)} NUMA nodes.")]
    return []


def _task_notes(spec: ModelSpec) -> list[Note]:
    if spec.pooler is None:
        return []
    if spec.pooler.task == "score":
        return [Note("This model is a reranker, for /v1/rerank.")]
    normalized = "normalized" if spec.pooler.normalizes else "not normalized"
    text = f"Embeddings: {spec.pooler.size} values, by {spec.pooler.mode} pooling, {normalized}"
    if spec.pooler.is_guess:
        return [Note(f"{text}. That is a guess, since there is no modules.json.", is_warning=True)]
    return [Note(text)]


def _load(config: WorkerConfig) -> tuple[ModelShard, KvMemory]:
    if config.tensor_parallel > 1:
        group = ParallelExecutor(config)
        return ModelShard(group.network, group, group.loading_notes), group
    shard = load_shard(config, Rank())
    return shard, LocalKvMemory(shard.network)
