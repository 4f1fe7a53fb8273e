"""Lists and counts as they stand in messages."""

from collections.abc import Sequence
from typing import Any


def quoted(values: Sequence[Any], most: int = 8) -> str:
    """A list for a message."""
    shown = ", ".join(repr(str(value)[:60]) for value in values[:most])
    return shown + (f" and {len(values) - most:,} more" if len(values) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
