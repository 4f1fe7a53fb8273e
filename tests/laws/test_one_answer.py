"""Law 4: a file, a data frame, the command, a loaded model and a standing graph agree."""

import pandas
import pytest
import torch

from pyg_sage_ext import TrainedModel
from pyg_sage_ext.cli.flags import flag
from pyg_sage_ext.cli.main import main
from pyg_sage_ext.graph import appending
from tests.laws.worlds import QUICK, World, each_world, numbers
from tests.train.helpers import same_weights


def command(*words, **options):
    for name, value in options.items():
        if name in ("progress", "baselines"):
            words += (flag(f"no_{name}"),)
        elif value is not False:
            words += (flag(name),) if value is True else (flag(name), value)
    assert main([*map(str, words)]) == 0


def with_hard_cells(world):
    """Codes that only text tells apart, and empty cells."""
    world = world.filled()
    people = world.tables["people"]
    codes = [["A", "1.1", "1.10", "B", "C"][n % 5] for n in people.index]
    return world.changed(
        people=people.assign(code=codes, hint=people.hint.where(people.index % 9 > 0))
    )


def check_standing_graph(world, trained, folder):
    """Some people and their events arrive later."""
    people, events, labels = (world.tables[name] for name in ("people", "events", "labels"))
    late = people[people.index % 50 == 1]
    arrives = events.source.isin(late.id) | events.target.isin(late.id)
    first = world.changed(
        people=people.drop(late.index),
        events=events[~arrives],
        labels=labels[~labels.id.isin(late.id)],
    )
    live = trained.bind(first.read(folder / "first"))
    used = (
        ["day"] * world.timed + ["amount"] * (world.mode != "walks") + ["answer"] * world.on_edges
    )
    rows = events[arrives].to_dict("records")
    edges = [
        (f" {r['source']} ", r["target"], *[{k: r[k] for k in used}][: len(used)]) for r in rows
    ]
    values = late.set_index("id").to_dict("index")
    live.add(edges, {"person": values} if world.typed else values)
    asked = list(late.id)
    if world.on_edges:
        asked = [(r["source"], r["target"], {"amount": r["amount"]}) for r in rows]
    expected = numbers(trained.predict(world.read(folder), asked))
    torch.testing.assert_close(numbers(live.predict(asked)), expected, rtol=1e-4, atol=1e-4)


@each_world()
def test_every_way_gives_one_answer(world, tmp_path):
    world = with_hard_cells(world)
    data, options = world.read(tmp_path), world.options(tmp_path)
    trained = world.fit(data, epochs=1)
    for ending in (None, "parquet"):
        assert same_weights(trained, world.fit(world.read(tmp_path, ending), epochs=1))

    model, out = tmp_path / "model.sage", tmp_path / "out.csv"
    command(
        "train", **options, **QUICK | {"epochs": 1}, unsupervised=world.mode == "walks", out=model
    )
    loaded, expected = TrainedModel.load(model), numbers(trained.predict(data))
    assert same_weights(trained, loaded) and torch.equal(numbers(loaded.predict(data)), expected)
    paths = {name: options[name] for name in ("edges", "features")}
    command("predict", model, **paths, probabilities=world.answer != "amounts", out=out)
    written = pandas.read_csv(out).filter(regex="^(p_|value)").to_numpy()
    torch.testing.assert_close(
        torch.tensor(written).view_as(expected), expected, rtol=1e-5, atol=1e-6
    )
    check_standing_graph(world, loaded, tmp_path)


def test_a_second_parser_breaks_the_law(monkeypatch, tmp_path):
    def as_numbers(values, *how):
        return column_of([pandas.to_numeric(value) for value in values], *how)

    column_of = appending.column_of
    monkeypatch.setattr(appending, "column_of", as_numbers)
    world = with_hard_cells(World("dated", "two", typed=False))
    people = world.tables["people"]
    world = world.changed(
        people=people.assign(code=people.code.where(people.index % 50 != 1, "1.10"))
    )
    with pytest.raises(AssertionError):
        check_standing_graph(world, world.fit(world.read(tmp_path), epochs=1), tmp_path)
