"""How a runner's room is divided, so that nobody's long queue keeps another's short one waiting."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Demand:
    id: str
    owner: str
    running: int
    waiting: int


def share(demands: Sequence[Demand], room: int) -> Counter[str]:
    """Owners get equal shares, and so do the demands of each. A tie goes to the first listed."""
    given, owned = Counter[str](), Counter[str]()
    for demand in demands:
        owned[demand.owner] += demand.running
    for _ in range(room):
        if not (wanting := [demand for demand in demands if given[demand.id] < demand.waiting]):
            break
        chosen = min(wanting, key=lambda each: (owned[each.owner], each.running + given[each.id]))
        given[chosen.id] += 1
        owned[chosen.owner] += 1
    return given
