"""What the server tells a console.

These are also what `--json` prints and what a capture's files hold. docs/reference/console.md
states them.
Every later release must read those files, so a field may be added, with a default, and none may be
renamed, removed or given another meaning.
"""

from typing import Literal

from msgspec import Struct

# The pipeline

State = Literal["loading", "serving", "paused", "unhealthy"]


class ModelInfo(Struct, frozen=True):
    name: str
    state: str  # as in /v1/models
    requests: int  # that are live


class ServerInfo(Struct, frozen=True):
    pid: int
    socket: str
    address: str | None
    model: str
    state: State
    gateway: bool
    uptime: float
    log_level: str
    python: bool
    capture: bool
    models: tuple[ModelInfo, ...] = ()  # of a server with several; `model` is the one in view


class Inbox(Struct, frozen=True):
    depth: int
    capacity: int


class Actor(Struct, frozen=True):
    name: str
    state: str
    busy: bool
    rate: float
    unit: str
    inbox: Inbox | None = None


class Kv(Struct, frozen=True):
    """In tokens."""

    capacity: int
    in_use: int
    cached: int
    on_disk: int


class Steps(Struct, frozen=True):
    count: int
    seconds: tuple[float, ...]  # of the latest
    budget: int  # tokens
    preemptions: int
    restarts: int


class Overview(Struct, frozen=True):
    about: ServerInfo
    actors: tuple[Actor, ...] = ()
    tokens_per_second: float = 0.0
    kv: Kv | None = None  # these two only with a local model
    steps: Steps | None = None


# Requests


class Row(Struct, frozen=True, kw_only=True):
    id: str
    path: str
    via: str
    key: str  # its name
    time: float  # of arrival, on the Unix clock
    seconds: float
    timeline: dict[str, float]  # seconds after arrival, in order
    stage: str
    live: bool
    prompt_tokens: int | None  # each is `None` where it isn't known
    cached_tokens: int | None
    computed_tokens: int | None  # of the prompt, while it is live
    output_tokens: int | None
    preview: str
    call_ids: tuple[str, ...]
    result_ids: tuple[str, ...]  # the calls that it brought results for
    model: str = ""  # on a server with several


class ToolResult(Struct, frozen=True):
    call_id: str
    request_id: str  # that brought it
    text: str
    is_error: bool


class Part(Struct):
    """A run of reasoning or of text, or a call with its arguments."""

    kind: Literal["reasoning", "text", "call"]
    text: str = ""
    name: str = ""
    call_id: str = ""
    closed: bool = True
    result: ToolResult | None = None


class Output(Struct):
    raw: str | None = None  # where the source gives text
    parts: list[Part] = []
    finish: str | None = None


Verdict = Literal[
    "hit", "cold", "extended", "diverged", "retokenized", "unusable", "between_snapshots", "lost"
]


class CacheMiss(Struct, frozen=True):
    verdict: Verdict
    position: int  # tokens taken from the cache
    shared: int  # tokens in common, which are more where a model resumes only at snapshots
    prompt_tokens: int
    in_system: bool  # whether the shared tokens end within the system text and the tools
    common: str  # the end of what both have
    this: str
    cached: str
    lost: int = 0  # the length of a longer prefix that had been cached, if any
    lost_because: str | None = None  # "evicted", "flushed", "restarted" or "slow_disk"
    evicted_for: str | None = None  # a request's id
    on_disk: bool = False  # The closest prompt is only on disk, so how it goes on is not known.


class Upstream(Struct, frozen=True):
    sent: str
    received: str


class Detail(Struct, frozen=True):
    error: str | None = None
    repairs: tuple[str, ...] = ()
    cache: CacheMiss | None = None
    outputs: tuple[Output, ...] = ()
    results: tuple[ToolResult, ...] = ()  # that it brought
    prompts: tuple[str, ...] = ()
    upstream: Upstream | None = None
    seed: int | None = None
    body: str | None = None  # JSON, as the client sent it
    clipped: bool = False  # it was too large to keep whole
    unparsed_body: str | None = None  # the start of a body that was refused as no JSON object


class Record(Struct, frozen=True):
    request: Row
    detail: Detail


# Internals


class Frame(Struct, frozen=True):
    module: str
    function: str
    line: int
    source: str


class Task(Struct, frozen=True):
    id: int
    name: str
    request_id: str | None
    stack: tuple[Frame, ...]  # the innermost last
    nurseries: tuple["Nursery", ...]


class Nursery(Struct, frozen=True):
    cancelled: bool
    tasks: tuple[Task, ...]
    omitted: int = 0


class Message(Struct, frozen=True):
    time: float
    text: str


class TapResult(Struct, frozen=True):
    messages: tuple[Message, ...]
    dropped: int  # after these, for want of room


class TextResult(Struct, frozen=True):
    """The answer of a command that only has text to show."""

    text: str
    failed: bool = False
