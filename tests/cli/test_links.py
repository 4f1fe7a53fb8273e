import csv
import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import mean

import pytest
import torch

from pyg_sage_ext import TrainedModel, read_graph
from tests.tasks.link_graphs import BUYS, link_fit, picks, shop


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


TRAIN = "train --task link --edges e.csv --source-type user --target-type item --epochs 1"


def write_log(header, rows):
    lines = (",".join(map(str, row)) + "\n" for row in rows)
    Path("e.csv").write_text(f"user,item,{header}\n" + "".join(lines))


def test_a_split_column_is_the_split(run):
    parts = ["train"] * 7 + ["val", "test", "test"]
    write_log("split", ([*pair, parts[n % 10]] for n, pair in enumerate(picks().T.tolist())))
    assert "1,050 training, 150 validation, 300 test, as the split says" in run(TRAIN).out
    assert "Drop one" in run(f"{TRAIN} --split-column split --split-by item", status=1).err


def test_a_later_log_needs_no_split(run):
    parts = ["train", "train", "val", "test"]
    write_log("part", ([*pair, parts[n % 4]] for n, pair in enumerate(picks().T.tolist())))
    run(f"{TRAIN} --split-column part --steps-per-epoch 1 --out m.sage")
    Path("e.csv").write_text("user,item\nnew,3\n")
    assert len(run("recommend m.sage --edges e.csv").out.splitlines()) == 11


def test_dislikes_in_words_are_not_learned_as_likes(run):
    write_log("vote", ([*p, ["Like", "Dislike"][n % 2]] for n, p in enumerate(picks().T.tolist())))
    assert "--edge-label vote" in run(TRAIN, status=1).err
    assert "600 training" in run(f"{TRAIN} --edge-label vote --steps-per-epoch 1").out


def test_a_column_that_may_say_no_is_read_or_refused(run):
    yes, no = ([[*p, 1 - shift] for p in picks(shift=shift).T.tolist()] for shift in (0, 1))
    write_log("liked", yes + no)
    assert "--edge-label liked" in run(TRAIN, status=1).err
    assert "2,400 training" in run(f"{TRAIN} --no-weighted --steps-per-epoch 1").out
    assert "1,200 training" in run(f"{TRAIN} --edge-label liked --out m.sage").out
    run("recommend m.sage --edges e.csv --top 5 --out best.csv")
    assert mean(int(row[0]) % 8 == int(row[2]) % 8 for row in rows_of("best.csv")[1:]) > 0.85


def test_weights_do_not_hide_a_column_of_yes_and_no(run):
    write_log("weight,liked", ([*pair, 2.5, pair[1] % 2] for pair in picks().T.tolist()))
    said = run(TRAIN, status=1).err
    assert "--edge-label liked" in said and "give --weighted" in said
    assert "1,200 training" in run(f"{TRAIN} --weighted --steps-per-epoch 1").out


def test_repeats_are_reported_and_offered_among_the_candidates(run):
    pairs = picks(each=3, shift=None).T.tolist()
    write_log("day", ([*pair, f"2024-05-{day:02}"] for day in range(1, 6) for pair in pairs))
    out = run(f"{TRAIN} --split-by day --repeats --out m.sage").out
    assert "450 test, by one cut in time" in out and "own most frequent" in out
    assert "80% of the links repeat" in run(f"{TRAIN} --time-column day").out
    own, other = pairs[0][1], pairs[-1][1]
    Path("stock.txt").write_text(f"{other}\n{own}\n")
    write_log("day", [[*pairs[0], "2024-06-01"]])
    run("recommend m.sage --edges e.csv --candidates stock.txt --out best.csv")
    assert [int(row[2]) for row in rows_of("best.csv")[1:]] == [own, other]

    # Without times, the reader keeps a pair once, so its repeats could not be counted.
    Path("e.csv").write_text("user,item\n" + "".join(f"{a},{b}\n" for a, b in pairs * 2))
    assert "--repeats needs the times" in run(f"{TRAIN} --repeats", status=1).err
    assert "read without times" in run("recommend m.sage --edges e.csv", status=1).err


def train_on_days(run):
    pairs = picks(60, 60, 5).T.tolist()
    write_log("day", ([*pair, f"2024-05-0{1 + n % 5}"] for n, pair in enumerate(pairs)))
    run(f"{TRAIN} --time-column day --no-baselines --out m.sage")


def test_a_pair_is_not_scored_from_links_of_its_time_or_later(run):
    def scored(header, cells, flags="", status=0):
        Path("pairs.csv").write_text(f"user,item{header}\n1,9{cells}\n")
        return run(f"predict m.sage --edges e.csv --pairs pairs.csv {flags}", status=status)

    train_on_days(run)
    now = scored("", "").out
    assert scored(",day", ",2024-05-06").out == now
    assert scored(",day", ",2024-05-05", "--until 2024-05-04").out != now
    for header in ",day", ",time":
        assert "--until" in scored(header, ",2024-05-05", status=1).err
    assert "one unit" in scored(",day", ",1715000000000", status=1).err


def test_a_column_named_after_a_type_holds_the_listed_ids(run):
    train_on_days(run)
    Path("lists.csv").write_text("rank,item,user\n1,58,7\n")
    run("recommend m.sage --edges e.csv --nodes lists.csv --candidates lists.csv --out best.csv")
    assert [row[:3] for row in rows_of("best.csv")[1:]] == [["7", "1", "58"]]
    out = run("embed m.sage --edges e.csv --node-type item --nodes lists.csv").out
    assert out.splitlines()[1].startswith("58,")


def test_a_model_with_the_targets_features_is_described_in_json(run):
    data = shop()
    data["item"].x = torch.eye(4).repeat(60, 1)
    link_fit(data, epochs=1, baselines=False).save("m.sage")
    item = json.loads(run("info m.sage --json").out)["schema"]["nodes"]["item"]
    assert (item["num_features"], item["table_rows"]) == (4, 240)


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
def test_movielens_beats_the_recall_of_item_knn_and_ease(run, shared_data):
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
    assert mean(map(mean, later.values())) >= 0.14
