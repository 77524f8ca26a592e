"""The limits on one request, whether it comes by HTTP, over a WebSocket or in a batch.

Each is far above what agents send, since an agent can't repair a history that is refused.
docs/reference/limits.md states the same figures.
"""

from collections.abc import Sized

from tercet.wire.compact_json import dumps
from tercet.wire.errors import InvalidRequest
from tercet.wire.request import Conversation, JsonSchema, Lark, OutputFormat, Regex, Request

MAX_BODY_BYTES = 64 * 2**20  # agents replay screenshots past 16 MiB
MAX_DEPTH = 128  # of JSON's arrays and objects
MAX_EMBEDDED_DEPTH = 100  # of JSON in a string, so that a request has room to hold it parsed
MAX_VALUES = 2**22  # in a body; each costs up to 70 bytes once it is parsed
MAX_MESSAGES = 100_000
MAX_TOOLS = 4096
MAX_SCHEMA_BYTES = 2**18  # of one schema or grammar; a larger one takes too long to compile
MAX_ALL_SCHEMAS_BYTES = 4 * 2**20
MAX_GRAMMAR_SECONDS = 60  # of CPU, to compile all of a request's schemas and grammars
MAX_GRAMMAR_MEMORY = 2**31
MAX_TEMPLATE_SECONDS = 60  # of CPU, for one run of a chat template
MAX_N = 128
MAX_CHOICES = 1024  # of all a request's prompts
MAX_POOLING_INPUTS = 2048  # texts to embed or documents to rerank, as at OpenAI
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 20
MAX_PDF_SECONDS = 60  # of CPU for one; a request begins no other once its PDFs have taken as long
MAX_PDF_MEMORY = 2**30
MAX_PDF_CHARACTERS = 16_000_000  # of all a request's PDFs
MAX_PDFS_RUNNING = 4  # of all requests
MAX_PDFS_WAITING = 20  # each holds one of the server's 40 threads, and other requests need the rest


class OverLimit(InvalidRequest):
    code = "limit_exceeded"


def mebibytes(size: int) -> str:
    return f"{size // 2**20:,} MiB"


def check_count(items: Sized, most: int, param: str) -> None:
    if len(items) > most:
        raise OverLimit(f"{param}: there are {len(items):,}, and the most is {most:,}", param=param)


def check_request(request: Request, format_param: str) -> None:
    """Check tools and schemas after decoding, since the history may have added more tools."""
    source = request.sources[0]
    tools = source.tools if isinstance(source, Conversation) else ()
    check_count(tools, MAX_TOOLS, "tools")
    total = _checked_size(request.output_format, "the schema or grammar", format_param)
    for tool in tools:
        definition = tool.input_format or JsonSchema(tool.parameters)
        total += _checked_size(definition, f"the schema or grammar of {tool.name!r:.80}", "tools")
    if total > MAX_ALL_SCHEMAS_BYTES:
        message = f"tools: their schemas are over {mebibytes(MAX_ALL_SCHEMAS_BYTES)} together"
        raise OverLimit(message, param="tools")


def check_expansion(size: int, param: str) -> None:
    """Limit what references expand to: a few bytes can name a large item, again and again."""
    if size > MAX_BODY_BYTES:
        message = f"{param}: its references stand for over {mebibytes(MAX_BODY_BYTES)} together"
        raise OverLimit(message, param=param)


def _checked_size(definition: OutputFormat | None, subject: str, param: str) -> int:
    match definition:
        case JsonSchema(schema):
            size = len(dumps(schema))
        case Regex(text) | Lark(text):
            size = len(text.encode(errors="replace"))
        case _:
            return 0
    if size > MAX_SCHEMA_BYTES:
        raise OverLimit(f"{param}: {subject} is over {MAX_SCHEMA_BYTES // 2**10} KiB", param=param)
    return size
