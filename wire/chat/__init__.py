"""OpenAI's chat completions."""

from wire.chat.body import ChatBody
from wire.chat.decode import decode
from wire.dialect import Endpoint, Generation

CREATE = Generation("/v1/chat/completions", "Create a chat completion", ChatBody, decode)
ENDPOINTS: tuple[Endpoint, ...] = (CREATE,)
