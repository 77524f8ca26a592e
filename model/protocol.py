"""What the server and its worker process say to each other.

The server sends `WorkerConfig`, and the worker answers `WorkerInfo` or `Refused`. From then on each
step's `SchedulerOutput` gets one `RunnerOutput`, in order, and several steps may be in flight. A
step names only what has changed: the worker keeps each sequence's tokens and block table, so a
step's size doesn't grow with the context.

A `Control` goes by a second pipe, so that the worker receives it in the middle of a step.

On either pipe, a message is its length (`HEADER`) and then msgpack.
"""

import struct
from typing import Literal

import msgspec

from tercet.wire.request import Task

HEADER = struct.Struct("<I")
MOST_DRAFTING_SEQUENCES = 16  # in one step, on a worker that takes several steps at once

Quantize = Literal["auto", "none", "int8", "int4"]
Dtype = Literal["auto", "float32", "bfloat16"]
KvDtype = Literal["auto", "int8"]
Device = Literal["auto", "cpu", "cuda"]


class Record(msgspec.Struct, frozen=True, array_like=True):
    pass


class WorkerConfig(Record, frozen=True, tag=True):
    checkpoint: str  # its path
    stop_tokens: tuple[int, ...]
    quantize: Quantize = "auto"
    dtype: Dtype = "auto"
    device: Device = "auto"
    threads: int | None = None
    context_length: int | None = None
    kv_memory: int | None = None  # bytes
    speculate: bool = True
    kv_disk: int = 0  # bytes
    kv_disk_dir: str = ""
    weights_dir: str = ""  # where quantized weights are kept, if anywhere
    tensor_parallel: int = 1
    # A worker that replaces another, or that is one of several models, takes less than `kv_memory`,
    # if it must, rather than refuse.
    is_replacement: bool = False
    kv_dtype: KvDtype = "auto"
    marker_tokens: tuple[int, ...] = ()  # the special tokens that a grammar may let the model write
    lora: str = ""  # the path of an adapter, if there is one
    images: bool = True  # Otherwise the vision encoder is left out.
    image_size: int | None = None  # the operator's limit on an image's longer side
    mmproj: str = ""  # the path of a GGUF model's vision encoder, if there is one
    draft_model: str = ""  # the path of a smaller model that drafts tokens, if there is one
    mtp: bool = True  # One of several models may have no room for its MTP head in their budget.


class Note(Record, frozen=True):
    """A line for the operator: what was chosen or reduced, or what failed and is done without."""

    text: str
    is_warning: bool = False


class DiskContents(Record, frozen=True):
    capacity: int  # blocks
    keys: list[bytes]  # of blocks and of states


class WorkerInfo(Record, frozen=True, tag=True):
    block_size: int
    num_blocks: int
    context_length: int  # A sequence of this length always fits in the pool.
    vocab_size: int
    fingerprint: str  # of the weights, and of each setting that changes the KV that they give
    max_step_tokens: int
    max_steps_in_flight: int = 1
    lookahead: int = 0  # the most draft tokens for a sequence in one step; 0 without speculation
    disk: DiskContents | None = None
    notes: tuple[Note, ...] = ()
    num_states: int = 0  # slots, if a sequence has recurrent state beside its blocks
    block_bytes: int = 0  # of one group's block, as `ReadKv` gives it
    state_bytes: int = 0
    kv_format: str = ""  # as `fingerprint`, but the same for any copy of the weights
    weights_hash: str = ""  # of all their bytes, where that is known
    # Each KV cache group's sliding window in tokens, the query's own included; None for full
    # attention. A model with state slots has the one full group.
    kv_groups: tuple[int | None, ...] = (None,)
    tasks: tuple[Task, ...] = ("generate",)
    pooled_size: int = 0  # how many values an embedding has
    chunks_prompts: bool = True  # An encoder takes each prompt whole, in one step.
    efficient_step_tokens: int = 0  # as `specs/step_size.py` has it


class Refused(Record, frozen=True, tag=True):
    message: str  # one line, as for `StartupError`


class SamplingParams(Record, frozen=True):
    """Sampling with every default applied. A draw depends only on seed, choice and position."""

    seed: int  # 0 to 2**64 - 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()


class ThinkingBudget(Record, frozen=True):
    """Once a reply has reasoned for `tokens` tokens, the worker writes `closer` for it."""

    tokens: int
    opener: str | None  # what begins the reasoning, unless the prompt has opened it already
    closer: str
    calls: str | None = None  # a regex for the start of a call, which ends the reasoning too


class Constraint(Record, frozen=True):
    grammar: str | None = None  # llguidance source that covers the whole reply
    budget: ThinkingBudget | None = None
    is_costly: bool = False  # The server found that the grammar takes long to compile.


class Tile(Record, frozen=True):
    """A rectangle of an image, whose embeddings take the place of a run of the prompt's tokens."""

    start: int
    tokens: int
    key: bytes  # names the pixels, and whose they are
    pixels: bytes  # RGB, row by row
    columns: int = 0  # tokens across it, for a model whose tiles differ in shape and have M-RoPE

    @property
    def end(self) -> int:
        return self.start + self.tokens


class ImageGrid(Record, frozen=True):
    """The place and shape of a tile's tokens. With M-RoPE, all later positions depend on them."""

    start: int
    rows: int
    columns: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


class PoolingParams(Record, frozen=True):
    dimensions: int | None = None  # Only the first so many values are kept.
    first_pooled: int = 0  # Earlier positions hold an instruction that the model doesn't pool.
    second_text_start: int | None = None  # for a pair of texts


class NewSequence(Record, frozen=True):
    """All that the worker needs to build a sequence, or to rebuild one that was preempted."""

    sequence: int
    tokens: list[int]  # the prompt, and whatever has been generated already
    prompt_length: int
    sampling: SamplingParams
    choice: int = 0
    constraint: Constraint | None = None
    logprobs: int | None = None  # return each sampled token's logprob, and this many alternatives
    score_prompt: bool = False  # return the logprobs of the prompt's tokens too
    state: int = 0  # its slot, where sequences have state
    tiles: list[Tile] = []  # in order, from the first that is not cached whole
    group: int | None = None  # If its prompt has other choices, the worker keeps it under this id.
    pooling: PoolingParams | None = None  # Its last chunk gives a vector, and samples nothing.
    cache_salt: str = (
        ""  # Its draft tokens may come from other sequences only if they have this too.
    )
    image_grids: list[ImageGrid] = []  # of all its tiles that have M-RoPE, cached or not


class ForkedSequence(Record, frozen=True):
    """A choice of a prompt that an earlier `NewSequence` brought.

    It shares that one's prompt, sampling, constraint and number of logprobs.
    """

    sequence: int
    group: int | None
    generated: list[int]
    choice: int
    score_prompt: bool = False
    state: int = 0
    tiles: list[Tile] = []


class CopyBlock(Record, frozen=True, tag=True):
    source: int
    target: int


class CopyState(Record, frozen=True, tag=True):
    source: int
    target: int


class SaveBlock(Record, frozen=True, tag=True):
    block: int
    key: bytes


class LoadBlock(Record, frozen=True, tag=True):
    """It comes with a chunk of the block's sequence, which computes nothing until it has loaded."""

    block: int
    key: bytes


class SaveState(Record, frozen=True, tag=True):
    state: int
    key: bytes


class LoadState(Record, frozen=True, tag=True):
    """As `LoadBlock`, into the slot of the chunk's sequence."""

    state: int
    key: bytes


class TouchBlocks(Record, frozen=True, tag=True):
    """Mark these saved blocks and states as the most recently used, in this order."""

    keys: list[bytes]


class DropSaved(Record, frozen=True, tag=True):
    """Remove these saved blocks and states, or else all that were saved for these weights."""

    keys: list[bytes] | None = None


class CacheLocation(Record, frozen=True):
    """A block, or a slot of state."""

    index: int
    is_state: bool = False


class ReadKv(Record, frozen=True, tag=True):
    """Return these locations' bytes, as one item of `RunnerOutput.read`."""

    locations: list[CacheLocation]


class WriteKv(Record, frozen=True, tag=True):
    """`data` is what one `ReadKv` of as many locations gave, on a worker with this `kv_format`."""

    locations: list[CacheLocation]
    data: bytes


CacheOperation = (
    CopyBlock
    | CopyState
    | SaveBlock
    | LoadBlock
    | SaveState
    | LoadState
    | TouchBlocks
    | DropSaved
    | ReadKv
    | WriteKv
)


class ScheduledChunk(Record, frozen=True):
    """Compute the KV of positions `start` to `start + count`, and maybe sample the next token.

    A step that was scheduled ahead may name a token that the step before it failed to sample. The
    worker then takes the new blocks, computes nothing, and reports `start` as what it has computed.
    It does the same while the sequence's blocks are loading from disk, and it stops short at a tile
    that it has not finished encoding.

    A block table is interleaved: group g's block for logical block n is entry
    `n * len(kv_groups) + g`. An entry that is wholly before the window of `start` may name any
    block of the pool, so it must never be read or written.
    """

    sequence: int
    start: int
    count: int
    new_blocks: list[int]  # appended to the sequence's block table first
    sample: bool
    # Further positions that have blocks, for draft tokens. The next step waits for such a chunk.
    lookahead: int = 0


class SchedulerOutput(Record, frozen=True, tag=True):
    """One step. All of its lists may be empty.

    The worker releases, then adds the new sequences and the forks, and then runs the operations
    and the chunks.
    """

    epoch: int
    step: int
    released: list[int]  # sequences that have finished or were preempted
    new_sequences: list[NewSequence]
    operations: list[CacheOperation]
    chunks: list[ScheduledChunk]
    forks: list[ForkedSequence] = []
    released_groups: list[int] = []  # whose choices have all finished


class TokenLogprobs(Record, frozen=True):
    token: int
    logprob: float  # always finite
    alternatives: list[tuple[int, float]]  # the likeliest first


class ChunkOutput(Record, frozen=True):
    """What one `ScheduledChunk` gave. It has no token while the sequence's grammar is compiling."""

    sequence: int
    computed: int  # positions whose KV is now in place
    tokens: list[int] = []
    logprobs: list[TokenLogprobs] = []  # of `tokens`
    prompt_logprobs: list[TokenLogprobs] = []  # of the prompt's tokens from position `start + 1` on
    error: str | None = None  # for the log; this sequence alone has failed
    proposed: int = 0  # draft tokens; all of `tokens` but the last are accepted drafts
    lost: bool = False  # a block failed to load, or memory ran out: it must be admitted again
    pooled: bytes | None = None  # an embedding or a score, as little-endian float32


class RunnerOutput(Record, frozen=True, tag=True):
    epoch: int
    step: int
    outputs: list[ChunkOutput]  # one for each `ScheduledChunk`, in order
    seconds: float
    forgotten: list[bytes] = []  # saved blocks and states that were dropped, or found damaged
    read: list[bytes] = []  # one for each `ReadKv`, in order
    disk_seconds_per_byte: float | None = (
        None  # if the disk cache has been read since the last step
    )


class Abandon(Record, frozen=True, tag=True):
    """Nobody waits for this step any more. Its output may report nothing computed."""

    epoch: int
    step: int


class ShowStack(Record, frozen=True, tag=True):
    id: int


class Profile(Record, frozen=True, tag=True):
    id: int
    steps: int  # 0 withdraws the request with this id


class Report(Record, frozen=True, tag=True):
    """The answer to `ShowStack` or `Profile`."""

    id: int
    text: str


Control = Abandon | ShowStack | Profile
ToWorker = WorkerConfig | SchedulerOutput | Control
FromWorker = WorkerInfo | Refused | RunnerOutput | Report


def pack(message: Record) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return HEADER.pack(len(payload)) + payload
