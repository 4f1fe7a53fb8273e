import re
from pathlib import Path

import pytest

from tests.cli.helpers import read_rows

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def _follow(text, run):
    """Runs a page's Python and commands in order. Returns the variables and what was printed."""
    names, printed = {}, ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        for line in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
            result = run(line.removeprefix("pyg-sage "))
            printed += result.err + result.out
    return names, printed


def test_the_tutorial_runs_from_top_to_bottom(run):
    text = TUTORIAL.read_text(encoding="utf-8")
    names, printed = _follow(text, run)
    # What the page shows of the summary, which no rounding can change.
    for line in re.search(r"```text\n(Read .*?)```", text, re.DOTALL)[1].splitlines():
        assert line in printed
    rows = read_rows("predictions.csv")
    assert [row["id"] for row in rows] == Path("new.txt").read_text().split()
    assert sum(row["label"] == names["topic"][row["id"]] for row in rows) >= 0.9 * len(rows)
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")


def test_the_tutorial_on_node_types_runs_from_top_to_bottom(run):
    pytest.importorskip("yaml")
    _follow(TUTORIAL.with_name("tutorial-node-types.md").read_text(encoding="utf-8"), run)
    (row,) = read_rows("new.csv")
    assert (row["id"], row["label"]) == ("new", "databases")
    assert len(Path("authors.ids.txt").read_text().split()) == 90


def test_the_tutorial_on_time_runs_from_top_to_bottom(run):
    pytest.importorskip("yaml")
    _follow(TUTORIAL.with_name("time.md").read_text(encoding="utf-8"), run)
    labels, dated = read_rows("churn.csv"), read_rows("dated.csv")
    assert [(row["id"], row["time"]) for row in dated] == [(r["id"], r["day"]) for r in labels]
    assert sum(a["leaves"] == b["label"] for a, b in zip(labels, dated, strict=True)) > 2700
    june = {row["id"]: float(row["probability"]) for row in dated if row["time"] == "2024-06-01"}
    at = {row["id"]: float(row["probability"]) for row in read_rows("june.csv")}
    assert at == pytest.approx(june, abs=1e-5)
    (row,) = read_rows("stars.csv")
    assert (row["source"], row["target"]) == ("c0", "p3")
    assert float(row["value"]) == pytest.approx(1, abs=0.5)
