"""Law 2: whatever is added, changed or deleted after an example's time, its prediction stays."""

import numpy as np
import pandas
import pytest
import torch

from pyg_sage_ext.graph import timeline
from pyg_sage_ext.tasks import nodes
from tests.laws.worlds import World, each_world, numbers
from tests.train.helpers import same_weights


def futures(world, day):
    """The world with another future after `day`: none, a changed one, and a longer one."""
    events = world.tables["events"]
    past, later = events[events.day <= day], events[events.day > day]
    draws = np.random.RandomState(0)
    changed = later.assign(**{name: draws.permutation(later[name]) for name in later.columns[1:]})
    changed = changed.assign(amount=1000 * changed.amount)
    longer = [past, later, changed.assign(day=changed.day + 500)]
    if world.typed:  # A new shop's id sorts before the others, and moves their positions.
        longer.append(later.assign(target="a new shop"))
    return [world.changed(events=pandas.concat(each)) for each in ([past], [changed, past], longer)]


def check_predictions(world, folder, day=40):
    world = world.filled()
    trained, events = world.fit(world.read(folder), epochs=1), world.tables["events"]
    asked, at = list(world.tables["people"].id[:50]), day
    if world.on_edges:  # The edges of the next day, which see only what is strictly earlier.
        known = events[
            (events.day == day + 1) & events.target.isin(events.target[events.day <= day])
        ]
        asked, at = (
            [(e.source, e.target, {"amount": e.amount}) for e in known.itertuples()],
            day + 1,
        )
    expected = numbers(trained.predict(world.read(folder), asked, at=at))
    for other in futures(world, day):
        data = other.read(folder)
        for found in trained.predict(data, asked, at=at), trained.bind(data).predict(asked, at=at):
            torch.testing.assert_close(numbers(found), expected, rtol=1e-5, atol=1e-5)


def check_training(world, folder):
    """With the first 60 days to train on, and no epoch to choose."""
    world = world.filled()
    name = "events" if world.on_edges else "labels"
    table = world.tables[name]
    if world.mode == "ordered":
        day = table.day.quantile(0.7)
    else:
        day, table = 59, table.assign(split=np.where(table.day < 60, "train", "test"))
    world = world.changed(**{name: table})
    first, *others = (
        world.fit(each.read(folder), epochs=1, patience=0)
        for each in (world, *futures(world, day)[1:])
    )
    assert all(same_weights(first, other) for other in others)


@each_world(lambda world: "dated" in world.mode)
def test_the_future_changes_no_prediction(world, tmp_path):
    check_predictions(world, tmp_path)


@each_world(lambda world: world.timed)
def test_what_follows_the_training_period_changes_no_weight(world, tmp_path):
    check_training(world, tmp_path)


def test_counting_later_edges_breaks_the_law(monkeypatch, tmp_path):
    monkeypatch.setattr(timeline, "drop_later", lambda *_: None)
    with pytest.raises(AssertionError):
        check_predictions(World("dated", "two", typed=True), tmp_path)


def test_training_on_the_whole_graph_breaks_the_law(monkeypatch, tmp_path):
    monkeypatch.setattr(
        nodes.NodeTask, "_visible", lambda task: dict.fromkeys(nodes.PARTS, task.graph)
    )
    with pytest.raises(AssertionError):
        check_training(World("ordered", "two", typed=False), tmp_path)
