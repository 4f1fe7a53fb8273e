"""When two names of columns are the same."""

import re
from collections.abc import Sequence


def fold(name: str) -> str:
    """A column's name without what people vary: case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


def places(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Where each of `wanted` is in `names`, exactly or else folded. Empty unless all are there."""
    for same in (str, fold):
        found = {same(name): place for place, name in enumerate(names)}
        distinct = len(found) == len(names) and len(set(map(same, wanted))) == len(wanted)
        if distinct and all(same(name) in found for name in wanted):
            return [found[same(name)] for name in wanted]
    return []
