"""JSON inside a string, such as a call's arguments, which the limits on a body never saw."""

import json
import math
from typing import Any

from wire.limits import OverLimit
from wire.shape import check_json


class EmbeddedJson:
    """Holds all the texts that it parses, together, to a body's limits."""

    def __init__(self) -> None:
        self._values = 0

    def parse(self, text: str) -> Any:
        """Return what is safe to walk and to write as JSON again, or raise `ValueError`."""
        try:
            self._values = check_json(text.encode(errors="replace"), self._values)
        except OverLimit as error:
            raise ValueError(error.message) from None
        return json.loads(text, parse_float=_finite, parse_constant=_finite)


def parse_embedded(text: str) -> Any:
    return EmbeddedJson().parse(text)


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError(f"{spelling:.80} is not a finite number")
    return number
