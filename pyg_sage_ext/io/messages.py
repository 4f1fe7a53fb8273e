"""Lists, counts and keywords as they stand in messages."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def quoted(values: Sequence[Any], most: int = 8) -> str:
    """A list for a message."""
    shown = ", ".join(repr(str(value)[:60]) for value in values[:most])
    return shown + (f" and {len(values) - most:,} more" if len(values) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def keywords(values: Mapping[str, Any]) -> str:
    """Arguments in backticks, ready to paste into a call."""
    text = ", ".join(f"{name}={value!r}" for name, value in values.items())
    return "`" + text.replace("`", r"\x60") + "`"


def advice(readings: Mapping[str, Mapping[str, Any]]) -> str:
    """For each thing that the user may have meant, a sentence with the keywords that say so."""
    return "".join(f" For {each}, give {keywords(given)}." for each, given in readings.items())


def respelt(message: str, spell: Callable[[dict[str, Any]], str | None]) -> str:
    """`message` with each run of `keywords` as `spell` writes it, unless that gives None."""

    def replaced(match: re.Match[str]) -> str:
        try:
            call: Any = ast.parse(f"f({match[1]})", mode="eval").body
            values = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        except (SyntaxError, ValueError, AttributeError):
            return match[0]
        return spell(values) or match[0]

    return re.sub(r"`(\w+=[^`]+)`", replaced, message)
