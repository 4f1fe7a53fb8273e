import csv
import re
from collections import defaultdict
from pathlib import Path
from statistics import mean

import pytest

from pyg_sage_ext import TrainedModel, read_graph
from tests.tasks.link_graphs import BUYS, shop


def rows_of(path):
    return list(csv.reader(Path(path).read_text().splitlines()))


def test_the_commands_write_what_python_gives(run):
    # Users and items share the ids 0, 1, ...
    lines = [f"{a},{b},{a * b % 50}\n" for a, b in shop()[BUYS].edge_index.T.tolist()]
    Path("e.csv").write_text("user,item,when\n" + "".join(lines))
    types = "--source-type user --target-type item --time-column when"
    report = run(f"train --task link --edges e.csv {types} --epochs 1 --out m.sage").out
    assert "Recall@20" in report and "popularity" in report
    assert "user -> to -> item" in run("info m.sage").out
    run("info m.sage --json")

    run("recommend m.sage --edges e.csv --top 3 --out best.csv")
    data = read_graph("e.csv", source_type="user", target_type="item")
    found, (header, *rows) = TrainedModel.load("m.sage").recommend(data, k=3), rows_of("best.csv")
    assert header == ["source", "rank", "target", "score"]
    listed = zip(found.ids, found.targets, strict=True)
    expected = [[a, str(n), b] for a, targets in listed for n, b in enumerate(targets, 1)]
    assert [row[:3] for row in rows] == expected

    pairs = [[row[0], row[2]] for row in rows[::-7]]
    Path("pairs.csv").write_text("source,target\n" + "".join(f"{a},{b}\n" for a, b in pairs))
    run("predict m.sage --edges e.csv --pairs pairs.csv --out scores.csv")
    header, *scored = rows_of("scores.csv")
    assert header == ["source", "target", "score"] and [row[:2] for row in scored] == pairs
    assert [float(row[2]) for row in scored] == pytest.approx(
        [float(row[3]) for row in rows[::-7]], abs=1e-5
    )

    Path("some.txt").write_text("5\n")
    assert len(run("recommend m.sage --edges e.csv --nodes some.txt").out.splitlines()) == 11
    Path("bad.csv").write_text("source,target\n5,999\n")
    for line, cause in (
        ("predict m.sage --edges e.csv --pairs bad.csv", "'999' is not in the graph"),
        ("predict m.sage --edges e.csv --pairs pairs.csv --out pairs.csv", "it is an input"),
        ("predict m.sage --edges e.csv --pairs pairs.csv --nodes some.txt", "cannot go with"),
        ("predict m.sage --edges e.csv", "--pairs"),
        ("recommend m.sage --edges e.csv --top 0", "at least 1"),
    ):
        assert cause in run(line, status=1).err


def test_the_tutorial_runs_from_top_to_bottom(run):
    text = (Path(__file__).parents[2] / "docs" / "recommendations.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})  # All run in the docs' test.
    for code in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for line in code.replace("\\\n", " ").splitlines():
            run(line.removeprefix("pyg-sage "))
    best = rows_of("best.csv")[1:]
    assert len(best) == 1500 and sum(row[0][-1] == row[2][-1] for row in best) > 1400
    liked, other = (float(row[2]) for row in rows_of("scores.csv")[1:])
    assert liked > other


@pytest.mark.slow
def test_movielens_reaches_the_recall_of_a_tuned_svd(run, shared_data):
    """Ratings by Harper and Konstan (2015). No default was chosen on future.csv."""
    ratings, types = (
        shared_data / "movielens" / "ratings.csv",
        "--source-type user --target-type movie",
    )
    run(f"train --task link --edges {ratings} {types} --time-column timestamp --out m.sage")
    run(f"recommend m.sage --edges {ratings} --top 20 --out best.csv")
    listed, later = {(row[0], row[2]) for row in rows_of("best.csv")[1:]}, defaultdict(list)
    for user, movie, *_ in rows_of(ratings.with_name("future.csv"))[1:]:
        later[user].append((user, movie) in listed)
    assert mean(map(mean, later.values())) >= 0.118
