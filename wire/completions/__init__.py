"""OpenAI's text completions: no chat template, and fill-in-the-middle."""

from wire.completions.body import CompletionBody
from wire.completions.decode import decode
from wire.dialect import Endpoint, Generation

CREATE = Generation("/v1/completions", "Complete a text", CompletionBody, decode)
ENDPOINTS: tuple[Endpoint, ...] = (CREATE,)
