"""Law 1: where the answers are noise, the test score is chance, whatever else the input holds."""

from dataclasses import replace

import pandas
import pytest
import torch

from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.io import nodes
from tests.laws.worlds import World, each_world

CHANCE = 0.3  # of the lead; with 80 test nodes, that is more than two standard errors


def tempting(world):
    """Noise, beside every way in which the answers might get to the model."""
    world = world.filled(noise=True)
    people, events, labels = (world.tables[name] for name in ("people", "events", "labels"))
    if world.mode in ("nodes", "walks", "ordered"):
        people = people.assign(answer=labels.answer, outcome=labels.answer)
    if world.mode == "dated":  # The day after each label, an event gives it away.
        later = labels.assign(source=labels.id, target=events.target.iloc[0], day=labels.day + 1)
        later = later.assign(
            amount=50
            * pandas.factorize(labels.answer > labels.answer.sort_values().iloc[len(labels) // 3])[
                0
            ]
        )
        events = pandas.concat([events, later[events.columns]])
    world = world.changed(people=people, events=events)
    return replace(world.changed(again=events), more=("again",)) if world.typed else world


@each_world()
def test_noise_scores_chance(world, tmp_path):
    world = tempting(world)
    assert world.lead(world.fit(world.read(tmp_path))) < CHANCE


def keep_copies(monkeypatch):
    monkeypatch.setattr(nodes, "label_copies", lambda *_: [])


def forget_times(monkeypatch):
    times = Graph.edge_times
    monkeypatch.setattr(Graph, "edge_times", lambda *given: times(*given) - 5)


def admit_the_same_instant(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "nextafter", lambda time, _: time)


@pytest.mark.parametrize(
    ("mode", "plant"),
    [("nodes", keep_copies), ("dated", forget_times), ("dated edges", admit_the_same_instant)],
)
def test_a_planted_leak_breaks_the_law(mode, plant, monkeypatch, tmp_path):
    plant(monkeypatch)
    world = tempting(World(mode, "two", typed=False))
    assert world.lead(world.fit(world.read(tmp_path))) > CHANCE
