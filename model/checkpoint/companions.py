"""What is loaded beside a model, and so counts in its memory plan.

That is a LoRA adapter, a draft model, and the checkpoint's own multi-token prediction (MTP) head.
The first two were asked for, so they work or are refused. The head is loaded only where it can be.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from tercet.model.checkpoint.checkpoint import NO_IMAGES, Checkpoint
from tercet.model.checkpoint.lora.adapter import open_adapter
from tercet.model.errors import StartupError
from tercet.model.protocol import Note, WorkerConfig
from tercet.model.specs.drafts import MtpHeadSpec, drafting_bytes
from tercet.model.specs.families.mtp_heads import read_mtp_head
from tercet.model.specs.memory import Hardware, MemoryPlan, plan_memory
from tercet.model.specs.spec import tensors_in

# An MTP head only saves time, so it gets no more than this share of the memory for context.
_MTP_HEAD_SHARE = 1 / 8


@dataclass(frozen=True, slots=True)
class CheckpointPlan:
    memory: MemoryPlan
    mtp_head: MtpHeadSpec | None = None  # if it is to be loaded
    notes: tuple[Note, ...] = ()


def plan_checkpoint(
    checkpoint: Checkpoint, config: WorkerConfig, hardware: Hardware
) -> CheckpointPlan:
    """Raises `StartupError` for settings that this model or this machine can't meet."""
    name, spec = checkpoint.name, checkpoint.spec
    can_draft = config.tensor_parallel == 1
    companion_bytes = adapter.weight_bytes() if (adapter := open_adapter(config, spec)) else 0
    if draft := open_draft_model(config):
        if not can_draft:
            raise StartupError("--draft-model can't be used with --tensor-parallel.")
        name += ", with its draft model,"
        companion_bytes += drafting_bytes(draft.spec, draft.tensors, config, hardware)
    plan = plan_memory(name, spec, checkpoint.tensors, config, hardware, companion_bytes)
    if config.speculate and config.mtp and can_draft and spec.generates:
        return _with_mtp_head(plan, checkpoint, config, hardware)
    return CheckpointPlan(plan)


def _with_mtp_head(
    plan: MemoryPlan, checkpoint: Checkpoint, config: WorkerConfig, hardware: Hardware
) -> CheckpointPlan:
    def without(reason: object) -> CheckpointPlan:
        return CheckpointPlan(plan, notes=(Note(f"The MTP head is left out. {reason}"),))

    try:
        head = checked_mtp_head(checkpoint)
    except StartupError as fault:
        return without(fault)
    if head is None:
        return CheckpointPlan(plan)
    if plan.expert_layers_in_ram:
        return without("The GPU has no room for it.")
    size = drafting_bytes(head, checkpoint.tensors, config, hardware)
    larger = replace(plan, weights=plan.weights + size)
    has_room = larger.fits and larger.spare >= (config.kv_memory or 0)
    if not has_room or size > _MTP_HEAD_SHARE * plan.spare:
        return without("It would take too much of the memory for context.")
    return CheckpointPlan(larger, head)


def checked_mtp_head(checkpoint: Checkpoint) -> MtpHeadSpec | None:
    """Raises `StartupError` if the checkpoint has only part of one, or one that we can't read."""
    head = read_mtp_head(checkpoint.spec, checkpoint.config, checkpoint.tensors)
    for tensor in tensors_in(head.own_weights if head else ()):
        checkpoint.tensors.locate(tensor)
    return head


def open_draft_model(config: WorkerConfig) -> Checkpoint | None:
    return Checkpoint(Path(config.draft_model), images=NO_IMAGES) if config.draft_model else None


def check_draft_model(model: Checkpoint, draft: Checkpoint) -> None:
    """Refuse a draft model whose tokens mean something else, since it would never be right.

    The two may pad their vocabularies differently, and each may have added tokens of its own.
    """
    for each in (model, draft):
        if not each.spec.generates:
            raise StartupError(f"--draft-model can't be used: {each.name} doesn't generate text.")
    ours, theirs = _ordinary_tokens(model), _ordinary_tokens(draft)
    if differing := [id for id in ours.keys() & theirs.keys() if ours[id] != theirs[id]]:
        id = min(differing)
        raise StartupError(
            f"The draft model {draft.name} has another vocabulary than {model.name}: "
            f"{len(differing):,} tokens differ, and token {id} is {theirs[id]!r:.40} in place of "
            f"{ours[id]!r:.40}. Choose a smaller model of the same family."
        )


def _ordinary_tokens(checkpoint: Checkpoint) -> dict[int, str]:
    tokenizer = checkpoint.tokenizer()
    added = tokenizer.get_added_tokens_decoder()
    return {id: text for text, id in tokenizer.get_vocab().items() if id not in added}
