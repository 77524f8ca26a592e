"""Every setting, defined once. A flag beats a TERCET_* variable, which beats the TOML file."""

import difflib
import json
import os
import re
import shlex
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_cache_path, user_data_path
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    HttpUrl,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from tercet.actors.engine.scheduler.requests import SchedulerLimits
from tercet.actors.store.config import BatchLimits
from tercet.model.errors import StartupError
from tercet.model.protocol import Device, Dtype, KvDtype, Quantize
from tercet.ops.logs import LogFormat, LogLevel
from tercet.wire.request import Effort, Sampling, Thinking

DEFAULT_MODEL = "ibm-granite/granite-3.3-2b-instruct"
PORT_PLACEHOLDER = "{port}"
_LIMITS = SchedulerLimits()
_BATCH_LIMITS = BatchLimits()

# Read from a file, a key ends with a newline, which no client would send.
Key = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Secret = Annotated[str, StringConstraints(strip_whitespace=True, min_length=16)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class OperatorDefaults(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0)
    thinking: bool | None = None
    effort: Effort | None = None

    def as_sampling(self) -> Sampling:
        return Sampling(**self.model_dump(exclude={"thinking", "effort"}))

    def as_thinking(self) -> Thinking:
        return Thinking(enabled=self.thinking, effort=self.effort)


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _listed(normalize: Callable[[str], str]) -> BeforeValidator:
    """A list, or a string with commas between its items."""

    def read(value: Any) -> Any:
        items = value.split(",") if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            return value
        return [normalize(item) for each in items if (item := str(each).strip())]

    return BeforeValidator(read)


def _words(value: Any) -> Any:
    """A command is a list, or a string that is split as a shell would. No shell ever runs it."""
    words = shlex.split(value) if isinstance(value, str) else value
    if not isinstance(words, list | tuple):
        return words
    words = [os.path.expanduser(str(word)) for word in words]  # noqa: PTH111 (most are not paths)
    if not any(PORT_PLACEHOLDER in word for word in words[1:]):
        raise ValueError(f"it needs {PORT_PLACEHOLDER} where the engine is told its port")
    return words


def _origin(text: str) -> str:
    origin = text.rstrip("/").lower()
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s]+", origin):
        raise ValueError(f"{origin!r} is not an origin, such as http://localhost:3000")
    return origin


def _peer(text: str) -> str:
    url = text.rstrip("/")
    with suppress(ValidationError):
        if HttpUrl(url).path == "/" and re.fullmatch(r"https?://[^\s?#@]+", url):
            return url
    raise ValueError(f"{url!r} is not a replica's URL, such as http://10.0.0.5:8000")


def _host(text: str) -> str:
    host = text.lower()
    if not re.fullmatch(r"((\*\.)?[a-z0-9_-][a-z0-9_.-]*|\[[0-9a-f:.]+\])(:[0-9]{1,5})?", host):
        raise ValueError(f"{host!r} is not a host, such as img.example.com or 10.0.0.5:8080")
    return host


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TERCET_", env_ignore_empty=True, use_attribute_docstrings=True, frozen=True
    )

    model: str = DEFAULT_MODEL
    """A Hugging Face name, a folder, a GGUF file, or OWNER/NAME:TAG for a GGUF file on the hub. On
    the command line it is the first argument."""
    config: Path | None = None
    """A TOML file with any of these settings."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs --api-key or --allow-keyless."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 takes any that is free."""
    api_key: Key | None = Field(None, repr=False)
    """The key that clients must send, as a bearer token or x-api-key, on every route but /health
    and the page at /."""
    api_keys: Annotated[dict[str, Key], NoDecode, BeforeValidator(_from_json)] = Field(
        {}, repr=False
    )
    """More keys, by name, as a TOML table or JSON: {"ann": "secret"}. Keys take turns, and each has
    its own prefix cache and stored objects."""
    share_cache: bool = False
    """One prefix cache for all keys, which lets each find out the others' prompts."""
    allow_keyless: bool = False
    """Serve other machines, and any host name, without a key."""
    allowed_origins: Annotated[tuple[str, ...], NoDecode, _listed(_origin)] = ()
    """The web pages that may call the server, by CORS or a WebSocket, with commas between:
    http://localhost:3000, or *."""
    served_model_name: str | None = None
    """The model's name in replies, if not MODEL. A request may ask for any name."""
    models: Annotated[dict[str, dict[str, Any]], NoDecode, BeforeValidator(_from_json)] = Field(
        {}, repr=False
    )
    """Several models, by name, each with its own settings: [models.NAME] in TOML, or JSON."""
    memory_budget: Annotated[ByteSize, Field(gt=0)] | None = None
    """The memory that several models share, such as 24GiB; by default, what is free at start-up."""
    unload_after: float = Field(900.0, ge=0)
    """Seconds without a request after which one of several models is unloaded; inf keeps it."""
    strict_model_names: bool = False
    """Answer 404 to a request for an unknown model, instead of using the default model."""
    lora: str | None = None
    """A LoRA adapter to apply: a PEFT folder, its Hugging Face name, or a GGUF file."""
    quantize: Quantize = "auto"
    """auto is int8 with the native CPU kernels, and otherwise none, which keeps the checkpoint's
    precision. int4 is smaller, decodes faster and is much less exact."""
    dtype: Dtype = "auto"
    """The precision of unquantized weights and of their KV, float32 or bfloat16; on a CPU, with
    --quantize none."""
    kv_dtype: KvDtype = "auto"
    """int8 halves the KV's memory, and is a little less exact. Plain torch on a CPU lacks it."""
    device: Device = "auto"
    """Where the model runs: cpu, or cuda for an NVIDIA or AMD GPU; auto takes a GPU if it can."""
    tensor_parallel: int = Field(1, ge=1, le=64)
    """Split the model over this many GPUs, or processes on a CPU."""
    threads: PositiveInt | None = None
    """Compute threads, which ranks share; by default, one for each physical core within the
    affinity mask and the cgroup's quota."""
    context_length: PositiveInt | None = None
    """The most tokens in a prompt and its reply; by default the model's. It is reduced if KV
    memory can't hold it, and start-up says so."""
    kv_memory: Annotated[ByteSize, Field(gt=0)] | None = None
    """The most memory for KV, such as 4GiB, for each rank; by default, a share of what is free. A
    CPU touches it only when it is used."""
    kv_disk: ByteSize = Field(ByteSize(0), ge=0)
    """Keep up to this much of the prefix cache on disk, such as 10GiB, to outlive a restart."""
    idle_prefill: bool = True
    """While idle, compute a reply in the form that the next turn will send it back."""
    cache_dir: Location = Field(default_factory=lambda: user_cache_path("tercet"))
    """Where quantized weights and the disk's prefix cache go; by default ~/.cache/tercet. It is
    safe to delete."""
    speculate: bool = True
    """Speculative decoding: verify several draft tokens in a step, where that saves time."""
    draft_model: str | None = None
    """A smaller model with the same vocabulary, to draft tokens with."""
    format: str | None = None
    """The tool format, if not the one detected."""
    chat_template: Location | None = None
    """A Jinja file to use instead of the model's template."""
    tool_aliases: bool = True
    """Map a DeepSeek model's near misses for a shell tool's name and keys to the declared ones."""
    images: bool = True
    """Load the model's vision encoder, if it has one; without it, the model reads only text."""
    mmproj: str | None = None
    """A GGUF model's vision encoder, if not the one beside it: a path, or its name on the hub."""
    image_size: int | None = Field(None, gt=0, le=4096)
    """Scale each image's longer side to this many pixels, if not the model's; less is quicker."""
    image_hosts: Annotated[tuple[str, ...], NoDecode, _listed(_host)] = ()
    """The hosts that images may be fetched from, with commas between: *.example.com,store:9000.
    With none, only data URLs work."""
    defaults: Annotated[OperatorDefaults, NoDecode, BeforeValidator(_from_json)] = (
        OperatorDefaults()
    )
    """Sampling, thinking and effort for requests that name none, as JSON: {"temperature": 0.2}."""
    engine: Literal["tercet", "llama.cpp"] = "tercet"
    """llama.cpp runs a GGUF MODEL with the llama-server on PATH, as for Metal or Vulkan."""
    command: Annotated[tuple[str, ...] | None, NoDecode, BeforeValidator(_words)] = Field(
        None, repr=False
    )
    """Start another engine and serve it as the upstream: "llama-server -m x.gguf --port {port}"."""
    upstream: str | None = None
    """Run no model, and serve the engine at this URL instead, such as http://HOST:8000/v1."""
    upstream_api: Literal["chat", "completions"] = "chat"
    """With completions, Tercet renders MODEL's prompts and parses the upstream's raw text."""
    upstream_api_key: Key | None = Field(None, repr=False)
    """The key to send to the upstream. A client's own is never passed on."""
    upstream_model: str | None = None
    """Serve only this one of the upstream's models, whatever name a request has."""
    upstream_timeout: PositiveFloat = 600.0
    """Seconds of silence from the upstream after which a request fails."""
    role: Literal["both", "prefill", "decode"] = "both"
    """Behind a disaggregating router: prefill computes prompts for other replicas, and decode takes
    theirs."""
    peers: Annotated[tuple[str, ...], NoDecode, _listed(_peer)] = ()
    """For --role decode: the prefill replicas' URLs, with commas between."""
    peer_secret: Secret | None = Field(None, repr=False)
    """What the replicas that exchange KV sign with; at least 16 characters."""
    kv_hold: PositiveFloat = 60.0
    """For --role prefill: seconds for which a prompt's KV waits for its decode replica."""
    max_running: PositiveInt = _LIMITS.max_running
    """The most replies that are computed at once. Each of a request's n choices counts."""
    max_waiting: PositiveInt = _LIMITS.max_waiting
    """The most replies that may queue; past it, a request gets a 429 with Retry-After."""
    max_sockets: PositiveInt = 1024
    """The most WebSockets that one key may have open; past it, a handshake gets a 429."""
    data_dir: Location = Field(default_factory=lambda: user_data_path("tercet"))
    """Where files, batches and responses are stored; by default ~/.local/share/tercet."""
    database: str | None = Field(None, repr=False)
    """A PostgreSQL URL to store them in instead, which replicas can share."""
    storage_quota: Annotated[ByteSize, Field(gt=0)] = Field("10GiB", validate_default=True)
    """Past this size, the store takes nothing new."""
    retention_days: float = Field(30.0, gt=0, le=36500)
    """How long files, responses and batches that have ended are kept."""
    batch_expiry_hours: float = Field(24.0, gt=0, le=876000)
    """How long a batch may take; what has not run by then expires."""
    batch_concurrency: int = Field(_BATCH_LIMITS.concurrency, ge=1, le=4096)
    """The most requests of batches that run at once."""
    batch_max_tokens: PositiveInt = _BATCH_LIMITS.max_tokens
    """The output limit for a batch's request that names none."""
    keep_alive: PositiveFloat = 10.0
    """Seconds of silence after which a stream gets a keep-alive. Claude Code needs 20 or less."""
    step_timeout: PositiveFloat = 120.0
    """Seconds after which a step is taken to hang, and the worker is replaced. A load may make no
    progress for as long, or for 120 if that is more."""
    drain_timeout: float = Field(30.0, ge=0)
    """Seconds that running requests get to finish after SIGTERM or SIGHUP."""
    log_format: LogFormat = "plain"
    """plain, or json for one object a line."""
    log_level: LogLevel = "info"
    """debug, info, warning or error. debug adds /health and /metrics, and exceptions' messages,
    which may quote a prompt."""
    console: bool = True
    """Let `tercet console` attach, by a Unix socket that only this user can open."""
    console_dir: Location | None = None
    """The folder for that socket; by default the user's runtime folder, or the systemd unit's."""
    console_history: ByteSize = Field(
        default_factory=lambda given: ByteSize((16 if given.get("upstream") else 64) * 2**20), ge=0
    )
    """Memory for the console's finished requests, prompts included: 64MiB, or 16MiB in a gateway;
    0 keeps none."""
    console_capture: Location | None = None
    """A folder in which to keep finished requests too, prompts included, across restarts."""
    console_capture_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(256 * 2**20)
    """The most that the capture may hold; the oldest requests go first."""
    console_python: bool = False
    """Let the console run Python inside the server."""

    @property
    def weights_dir(self) -> Path:
        return self.cache_dir / "weights"

    @property
    def kv_disk_dir(self) -> Path:
        return self.cache_dir / "kv"

    @property
    def has_model(self) -> bool:
        """Whether the operator has named MODEL."""
        return "model" in self.model_fields_set

    @property
    def is_gateway(self) -> bool:
        """Whether another engine runs the model: an upstream, or a managed engine."""
        return self.upstream is not None or self.command is not None or self.engine != "tercet"


def load_settings(**flags: Any) -> Settings:
    """Raise `StartupError` for a value that is wrong, naming it and where it came from."""
    variables = EnvSettingsSource(Settings)()
    path = flags.get("config") or variables.get("config")
    from_file = _read_toml(Path(path).expanduser()) if path else {}
    try:
        return Settings(**(from_file | variables | flags))
    except ValidationError as error:
        problem = error.errors()[0]
        name, *inner = map(str, problem["loc"])
        if name in flags:
            origin = "--" + name.replace("_", "-")
        else:
            origin = f"TERCET_{name.upper()}" if name in variables else f"{name} in {path}"
        cause = problem["msg"].removeprefix("Value error, ")
        raise StartupError(": ".join([origin, *inner, cause]) + ".") from None


def misspelt_variables() -> Iterator[tuple[str, str]]:
    """Each variable that is nearly a setting's, with that one. The rest may be other programs'."""
    for variable in os.environ:
        prefix, _, name = variable.lower().partition("_")
        if prefix == "tercet" and name not in Settings.model_fields:
            for close in difflib.get_close_matches(name, Settings.model_fields, n=1, cutoff=0.75):
                yield variable, f"TERCET_{close.upper()}"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        # Notepad writes a BOM, and PowerShell writes UTF-16. JSON's detector knows them all.
        table = tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise StartupError(f"Can't read the settings file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StartupError(f"The settings file {path} is not valid TOML: {error}.") from None
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in Settings.model_fields:
            close = difflib.get_close_matches(name.lower(), Settings.model_fields, n=1)
            hint = f"did you mean {close[0]}?" if close else "see `tercet serve --help`."
            raise StartupError(f"{path} has the unknown setting {key!r}; {hint}")
        if name == "config":
            raise StartupError(f"{path} sets config, but one settings file can't name another.")
        if name in values:
            raise StartupError(f"{path} sets {name} twice.")
        values[name] = value
    return values
