"""When two names of columns are the same."""

import re
from collections.abc import Sequence


def fold(name: str) -> str:
    """A column's name without what people vary: case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


def usual(name: str) -> str:
    """A name to compare with the usual ones. Neo4j's user:START_ID(User) is known by its role, and
    weight:float and RecBole's zip:token by what stands before their type."""
    if role := re.fullmatch(r".*:(START_ID|END_ID|ID|LABEL)(\(.*\))?", name):
        return fold(role[1])
    return fold(re.sub(r":(int|long|float|double|string|token)(_seq)?$", "", name))


def singulars(noun: str) -> list[str]:
    """`noun`, and what it may be the plural of: a type is often named after its table."""
    return list(dict.fromkeys([noun, noun.removesuffix("s"), re.sub("ies$", "y", noun)]))


def words_of(name: str) -> list[str]:
    """The folded words of a name such as buyerUserId or buyer_user_id."""
    name = re.sub(r":(token|int|long|string)$", "", name)
    words = re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name)
    return [fold(word) for word in words if len(word) > 1]


class Names:
    """The one matcher of columns: by the exact name, or else by the folded or the usual one."""

    def __init__(self, names: Sequence[str]) -> None:
        self._places: list[dict[str, list[int]]] = [{}, {}, {}]
        for place, name in enumerate(names):
            for found, key in zip(self._places, (name, fold(name), usual(name)), strict=True):
                found.setdefault(key, []).append(place)

    def find(self, name: str) -> list[int]:
        """The places of the names that fit best."""
        exact, folded, _ = self._places
        return exact.get(name) or (fold(name) and folded.get(fold(name))) or self.usual(fold(name))

    def usual(self, *words: str) -> list[int]:
        """The places of the names that are among the folded `words`, in the order of those."""
        return [place for word in words if word for place in self._places[2].get(word, ())]


def places(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Where each of `wanted` is in `names`. Empty unless each has a place of its own."""
    found = list(map(Names(names).find, wanted))
    alone = [each[0] for each in found if len(each) == 1]
    return alone if len(set(alone)) == len(wanted) else []
