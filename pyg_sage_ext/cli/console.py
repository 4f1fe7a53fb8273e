"""What the command prints, of which only the first rank of a job prints anything."""

import os
import sys

INTERRUPTED = 130


def rank() -> int:
    return int(os.environ.get("RANK", "0")) if "WORLD_SIZE" in os.environ else 0


def say(text: str) -> None:
    """Progress and remarks, on stderr."""
    if not rank():
        print(text, file=sys.stderr)


def show(text: str) -> None:
    """The result, on stdout. A class name that the console cannot show must not lose it."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
