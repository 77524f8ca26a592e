"""What the commands that talk to a server share: their options, and finding or starting one.

All of it blocks, so call it before an event loop starts. A failure is a one-line `StartupError`.
"""

import ipaddress
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

import httpx
from cyclopts import Parameter

from model.errors import StartupError
from ops.child_server import child_server
from ops.settings import load_settings

Url = Annotated[
    str | None,
    Parameter(
        name="--url",
        env_var="TERCET_URL",
        help="The server. By default, where `tercet serve` listens: http://127.0.0.1:8000.",
    ),
]
ApiKey = Annotated[
    str | None, Parameter(name="--api-key", env_var="TERCET_API_KEY", help="The server's key.")
]

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 600.0  # with a server that is not ours, and says that it is not ready
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}


class NoServer(StartupError):
    """Nothing listens at the address, or not with the model that is wanted."""


@dataclass(frozen=True, slots=True)
class Server:
    url: str  # with no /v1, and no slash at the end
    api_key: str | None = field(default=None, repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    @property
    def host(self) -> str:
        return httpx.URL(self.url).host

    @property
    def is_local(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def httpx_options(self) -> dict[str, Any]:
        """No proxy for a local server; but httpx would then drop SSL_CERT_FILE as well."""
        return {"trust_env": not self.is_local, "verify": httpx.create_ssl_context()}

    def get(self, path: str) -> httpx.Response:
        url = self.url + path
        try:
            return httpx.get(url, headers=self.headers, timeout=10, **self.httpx_options)
        except httpx.ConnectError as error:
            if "SSL" in str(error):
                advice = "check the URL's scheme, or name a private CA in SSL_CERT_FILE"
                raise StartupError(f"TLS with {self.url} failed ({error}); {advice}.") from None
            raise NoServer(
                f"No server answers at {self.url} ({error}); "
                "start one with `tercet serve`, or name another with --url."
            ) from None
        except httpx.RequestError as error:
            reason = str(error) or type(error).__name__
            raise StartupError(f"The server at {self.url} gave no reply: {reason!r}.") from None


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    context_length: int


def find_server(url: str | None, api_key: str | None, model: str | None = None) -> Server:
    """The running server, once it has loaded its model, which must be `model` if one is named."""
    server = locate(url, api_key)
    _wait_until_ready(server)
    served = served_model(server).name  # also tries the key, which /health does not
    if model not in (None, served):
        raise NoServer(f"The server at {server.url} serves {served!r}, not {model!r}.")
    return server


@contextmanager
def open_server(url: str | None, api_key: str | None, model: str | None = None) -> Iterator[Server]:
    """The running server; or, if no URL was given and none runs, one for as long as the block."""
    with ExitStack() as stack:
        try:
            server = find_server(url, api_key, model)
        except NoServer:
            if url:
                raise
            server = stack.enter_context(start_server(model, api_key))
        yield server


@contextmanager
def start_server(model: str | None = None, api_key: str | None = None) -> Iterator[Server]:
    """A healthy server on a free port. Its other settings come from the TERCET_* variables."""
    api_key = locate(None, api_key).api_key
    with child_server(model, api_key) as child:
        server = Server(child.url, api_key)
        while not _is_healthy(server):
            child.follow_start()
            time.sleep(_POLL_SECONDS)
        child.follow_start()
        yield server


def served_model(server: Server) -> Model:
    response = server.get("/v1/models")
    if response.status_code == 401:
        problem = "refuses that key" if server.api_key else "needs a key"
        raise StartupError(f"The server at {server.url} {problem}; pass its --api-key.")
    try:
        entry: Any = response.json()["data"][0]
        return Model(str(entry["id"]), int(entry["max_model_len"]))
    except (ValueError, LookupError, TypeError):
        raise StartupError(
            f"What answers at {server.url} is not Tercet: its /v1/models "
            f"(status {response.status_code}) names no model and context length. Check --url."
        ) from None


def locate(url: str | None, api_key: str | None) -> Server:
    """Where the server should be. With no URL, that follows from the server's own settings."""
    if not url:
        settings = load_settings()
        host = settings.host.strip("[]")
        host = _ANY_ADDRESS.get(host, host)
        url = f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}"
        api_key = api_key or settings.api_key or next(iter(settings.api_keys.values()), None)
    api_key = (api_key or "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise StartupError("--api-key: a key goes in a header, so it must be printable ASCII.")
    return Server(_root_of(url), api_key or None)


def _root_of(url: str) -> str:
    """People paste the SDKs' base URL, which ends in /v1, or leave the scheme out."""
    text = url.strip()
    try:
        parsed = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    is_address = parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16
    if not is_address or parsed.query or parsed.fragment:
        raise StartupError(f"--url: {url!r} is not an address like http://127.0.0.1:8000.")
    if parsed.userinfo:
        raise StartupError("--url: leave the name and password out, and pass --api-key.")
    return str(parsed).rstrip("/").removesuffix("/v1")


def _wait_until_ready(server: Server) -> None:
    if reason := _why_unready(server):
        print(f"tercet: waiting for {server.url}, which says {reason!r}", file=sys.stderr)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while reason:
        if time.monotonic() >= deadline:
            raise StartupError(
                f"After {_PATIENCE_SECONDS / 60:g} minutes the server at {server.url} still says "
                f"{reason!r}; see its log, and try again when it is ready."
            )
        time.sleep(_POLL_SECONDS)
        reason = _why_unready(server)


def _why_unready(server: Server) -> str | None:
    reply = server.get("/health")
    if reply.status_code != 503:
        return None
    try:
        return str(reply.json()["error"]["message"]) or "503"
    except (ValueError, LookupError, TypeError):
        return "503"


def _is_healthy(server: Server) -> bool:
    try:
        return server.get("/health").status_code == 200
    except StartupError:  # it doesn't listen yet, or has just failed and will say why
        return False
