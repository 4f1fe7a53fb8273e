"""The delimiter and the comments of a text table, from its first lines.

DuckDB's sniffer is not used: it skips the rows above a longer one, cuts ``C#`` at the ``#``, knows
no decimal comma, and does not say when two delimiters fit.
"""

import re
from collections import Counter

from pyg_sage_ext.io.cells.spelling import ERROR_MARKS

SAMPLE_LINES = 200
NO_DELIMITER = "\x03"


def comment_pattern(lines: list[str]) -> re.Pattern[str]:
    """``#tag`` may be an id, so a comment needs a space after its mark, unless ids are numbers."""
    starts = [line.lstrip(' \t"')[:1] for line in lines[:SAMPLE_LINES]]
    others = [start for start in starts if start not in "#%"]
    numbered = sum(start.isdigit() for start in others) >= max(len(others) - 1, 1)
    numbered = numbered and not all(start in "#%" for start in starts[len(starts) // 2 :])
    rest, errors = ".*" if numbered else "(?: .*)?", "|".join(map(re.escape, ERROR_MARKS))
    return re.compile(rf"^ *(?!(?i:{errors}))[#%]+{rest}$", re.MULTILINE)


def delimiters(lines: list[str], given: str | None, spaces: bool) -> list[str]:
    """The marks that split the most lines alike. `given` is meant for each table that it fits, and
    `spaces` says whether runs of them may separate cells."""
    if stated := re.fullmatch(r'"?sep=([,;|\t])"?', lines[0]):
        return [stated[1]]
    # What is inside quotes says nothing about the delimiter.
    lines = re.sub(r'(?<![^\s,;|])("[^"\t]*")+', "x", "\n".join(lines)).split("\n")
    later = lines[len(lines) // 2 :]  # Those below any titles.

    def count(mark: str, line: str) -> int:
        if mark == "\t":  # After another mark, a tab is padding.
            return len(re.findall(r"(?<![,;|])\t", line))
        return len(line.split()) - 1 if mark == " " else line.count(mark)

    def alike(mark: str, part: list[str]) -> int:
        return max(Counter(n for line in part if (n := count(mark, line))).values(), default=0)

    marks = ["\t", ";", "|", ",", *" " * spaces]
    # a;1,5;2,5 splits as evenly at its decimal commas.
    if all(re.match(r"[^,]*;|\d+ +\d+ ", row) and not re.search(r",(?!\d)", row) for row in later):
        marks.remove(",")
    common = [m for m in marks if 2 * sum(count(m, line) > 0 for line in later) >= len(later)]
    scores = {mark: alike(mark, lines) for mark in common}
    best = max(scores.values(), default=1)
    if given and (alike(given, lines) >= best or alike(given, later) == len(later)):
        return [given]
    # Tabs are seldom inside cells, and spaces often are.
    found = [mark for mark in common if scores[mark] == best]
    return ["\t"] if "\t" in found else [m for m in found if m != " "] or [*" " * spaces]


def quotes_are_text(chunk: str, delimiter: str) -> bool:
    """Many programs never quote between tabs. A cell such as ``"Tall Tom" Example`` shows that."""
    return delimiter == "\t" and bool(re.search(r'(?m)(^|\t)"[^"\t\n]+" *[^" \t\n]', chunk))
