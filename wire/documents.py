"""Documents, as the text that a model can read in them.

A document that has none is a 400 where a user attached it. In a tool result it becomes a notice,
because an agent replays its results for ever and could never get past the error.
"""

import base64
import codecs
import hashlib
import io
import logging
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple
from urllib.parse import unquote, unquote_to_bytes

from wire.errors import InvalidRequest
from wire.request import Image

_PDF_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?\s*%PDF-")
# Splitting a whole file at its spaces or escapes could take gigabytes. No piece ends in an escape.
_PIECE = re.compile(r".{1,65536}[^%]{0,2}", re.DOTALL)
_REMEMBERED_PDFS = 1024
_REMEMBERED_CHARACTERS = 16_000_000
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # begins like UTF-16's, so it goes first
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Unreadable(InvalidRequest):
    def __init__(self, reason: str, param: str) -> None:
        super().__init__(f"{param}: {reason}", param=param)
        self.reason = reason


def notice(kind: str, reason: str = "this model reads only text") -> str:
    """What stands in a tool result for an image, a document or the like."""
    return f"[{kind} omitted: {reason}]"


def as_lines(parts: Iterable[str | Image]) -> list[str | Image]:
    """A tool result's parts, with each run of texts as one."""
    joined: list[str | Image] = []
    for are_texts, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += ["\n".join(map(str, run))] if are_texts else run
    return joined


def titled(text: str, title: str | None) -> str:
    return f"Document: {title}\n\n{text}" if title else text


def document_text(data: str, param: str) -> str:
    """Read a PDF or a text file, given in base64 or as a data URL, or raise `Unreadable`."""
    content = file_bytes(data, param)
    if _PDF_HEADER.match(content):
        text, fault = _PDFS.read(content)
        if fault:
            raise Unreadable(fault, param)
        return text
    return _plain_text(content, param)


def file_bytes(data: str, param: str) -> bytes:
    """Decode base64 or a data URL, or raise `Unreadable`."""
    try:
        is_url = data[:5].lower() == "data:"
        header, _, data = data.partition(",") if is_url else ("base64", "", data)
        pieces: Iterable[str] = (piece[0] for piece in _PIECE.finditer(data))
        if not header.lower().rstrip().endswith("base64"):
            return b"".join(map(unquote_to_bytes, pieces))
        if is_url:
            pieces = map(unquote, pieces)
        # As wrapped by `base64`, padded or not.
        digits = "".join("".join(piece.split()) for piece in pieces).rstrip("=")
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise Unreadable("the data is not valid base64", param) from None


def _plain_text(content: bytes, param: str) -> str:
    marked = [encoding for mark, encoding in _BYTE_ORDER_MARKS if content.startswith(mark)]
    for encoding in marked[:1] or ("utf-8-sig", "cp1252"):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise Unreadable("the file is neither a PDF nor text", param)


class _Extract(NamedTuple):
    text: str = ""
    fault: str | None = None


def _extract(content: bytes) -> _Extract:
    import pypdf  # slow to import, and rarely needed

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # its complaints quote the user's file
    try:
        pages = [page.extract_text().strip() for page in pypdf.PdfReader(io.BytesIO(content)).pages]
    except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
        return _Extract(fault="the PDF is encrypted")
    except Exception:  # a damaged file makes pypdf raise built-in errors of every kind
        return _Extract(fault="the PDF is damaged")
    if not any(pages):
        return _Extract(fault="the PDF has no text layer, as is usual for a scan")
    return _Extract("\n\n".join(filter(None, pages)))


class _RecentPdfs:
    """Extraction takes seconds, and a conversation sends its PDFs again with every turn."""

    def __init__(self) -> None:
        self._extracts: OrderedDict[bytes, _Extract] = OrderedDict()  # by digest, the oldest first
        self._lock = threading.Lock()

    def read(self, content: bytes) -> _Extract:
        digest = hashlib.sha256(content).digest()
        extract = self._extracts.get(digest) or _extract(content)
        with self._lock:
            self._extracts[digest] = extract
            self._extracts.move_to_end(digest)
            characters = sum(len(each.text) for each in self._extracts.values())
            while characters > _REMEMBERED_CHARACTERS or len(self._extracts) > _REMEMBERED_PDFS:
                characters -= len(self._extracts.popitem(last=False)[1].text)
        return extract


_PDFS = _RecentPdfs()
