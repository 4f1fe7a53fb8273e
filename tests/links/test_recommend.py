import csv
import re
from collections import defaultdict
from pathlib import Path
from statistics import mean

import pytest
import torch
from torch.nn.functional import normalize

from pyg_sage_ext import TrainedModel
from tests.cli.conftest import run  # noqa: F401
from tests.links.graphs import BUYS, friends, link_fit, shop
from tests.train.helpers import quick_fit, small_graph


@pytest.fixture(scope="module")
def trained():
    return link_fit(shop(), epochs=6)


def rows_of(path):
    return list(csv.reader(Path(path).read_text().splitlines()))


def test_recommendations_are_the_best_cosines_among_new_links(trained, tmp_path):
    data = shop()
    users, items = (normalize(trained.embed(data, node_type=kind)) for kind in ("user", "item"))
    scores = (users @ items.T).index_put_(tuple(data[BUYS].edge_index), torch.tensor(-2.0))
    best, places = scores.topk(5)
    found = trained.recommend(data, k=5)
    assert found.ids == data["user"].node_ids
    assert found.targets == [[f"i{item}" for item in row] for row in places.tolist()]
    torch.testing.assert_close(found.scores, best)
    some = trained.recommend(data, ["u7", "u3"], k=5, scratch=tmp_path)
    assert (some.ids, some.targets) == (["u7", "u3"], [found.targets[7], found.targets[3]])
    assert trained.recommend(data, []).targets == []


def test_a_new_user_gets_recommendations_from_their_links_alone(trained):
    data = shop()
    for kind, node in ("user", "new"), ("item", "novelty"):
        data[kind].num_nodes, data[kind].node_ids = (
            len(data[kind].node_ids) + 1,
            [*data[kind].node_ids, node],
        )
    links = torch.tensor([[120, 120, 120], [3, 11, 19]])
    data[BUYS].edge_index = torch.cat([data[BUYS].edge_index, links], 1)
    (targets,) = trained.recommend(data, ["new"]).targets
    assert {int(item[1:]) % 8 for item in targets} == {3}
    assert not {"i3", "i11", "i19"} & set(targets)


def test_a_list_ends_where_no_target_is_left_and_never_holds_its_source():
    data = friends(16, 30)
    found = link_fit(data).recommend(data, k=100)
    for node, targets in enumerate(found.targets):
        linked = data.edge_index[1, data.edge_index[0] == node].tolist()
        assert sorted(targets) == sorted(set(range(16)) - {node, *linked})
        assert int(found.scores[node].isfinite().sum()) == len(targets)


def test_requests_that_do_not_fit_are_named(trained):
    with pytest.raises(ValueError, match="k is 0"):
        trained.recommend(shop(), k=0)
    with pytest.raises(ValueError, match="'i3' is not in the graph"):
        trained.recommend(shop(), ["i3"])
    with pytest.raises(ValueError, match="predicts links, not labels"):
        trained.predict(shop())
    with pytest.raises(ValueError, match="not trained to predict links"):
        quick_fit(small_graph(), epochs=1).recommend(small_graph())


def test_the_commands_write_what_python_gives(run):  # noqa: F811
    pytest.importorskip("duckdb")
    from pyg_sage_ext import read_graph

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


def test_the_tutorial_runs_from_top_to_bottom(run):  # noqa: F811
    pytest.importorskip("duckdb")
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
def test_movielens_reaches_the_recall_of_a_tuned_svd(run, shared_data):  # noqa: F811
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
