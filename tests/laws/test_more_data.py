"""Law 3: a useless column, table or relation costs at most a tenth of the lead over chance, and no
size, count or unit is a cliff."""

from dataclasses import replace

import numpy as np
import pandas
import pytest
import torch
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext import fit, read_graph
from pyg_sage_ext.graph import relevance, scaling
from tests.laws.worlds import PEOPLE, SHOPS, each_world

PLAIN = {"hidden_channels": 32, "progress": False, "baselines": False}


def cluttered(world):
    """With useless additions, and the useful numbers in other units."""
    draws, (people, events) = (
        np.random.RandomState(1),
        (world.tables[k] for k in ("people", "events")),
    )
    people = people.assign(
        hint=people.hint / 1e6 + 1,
        income=draws.lognormal(10, 2, PEOPLE).round(),
        colour=draws.choice(list("rgb"), PEOPLE),
        note=[f"ref {n}" for n in range(PEOPLE)],
    )
    world = world.changed(people=people, events=events.assign(amount=events.amount * 1e5))
    if not world.typed:
        return world
    shops = pandas.DataFrame({"id": [f"s{n}" for n in range(SHOPS)], "size": draws.rand(SHOPS)})
    passed = events[["source", "day"]].assign(target=draws.permutation(events.target))
    passed = passed.assign(source=draws.permutation(passed.source))
    return replace(world.changed(shops=shops, passed=passed), more=("passed",))


@each_world(lambda world: world.mode != "walks")
def test_useless_data_costs_little(world, tmp_path):
    plain, more = (
        world.lead(world.fit(each.read(tmp_path), epochs=25))
        for each in (world.filled(), cluttered(world.filled()))
    )
    assert plain > 0.7 and more >= 0.9 * plain


def deciding_column(form, unit, offset):
    """The accuracy where one column decides the label, beside a flag that says nothing."""
    draws = np.random.RandomState(0)
    y = draws.randint(2, size=300)
    value, flag = (60 * y + draws.randint(40, size=300)) * unit + offset, draws.randint(2, size=300)
    edges = draws.randint(300, size=(2, 600))
    if form == "table":
        table = pandas.DataFrame({"id": range(300), "value": value, "flag": flag, "label": y})
        data = read_graph(edges, features=table, labels=table, label_column="label")
    else:
        x = torch.tensor(np.stack([value, flag], 1))
        data = Data(x=x, y=torch.tensor(y), edge_index=torch.tensor(edges))
    return fit(data, **PLAIN).report["test"]


@pytest.mark.parametrize("form", ["table", "tensor"])
@pytest.mark.parametrize(("unit", "offset"), [(1e-5, 0), (1e-3, 0), (1e-3, 2), (1, 1_700_000_000)])
def test_a_deciding_column_is_found_in_any_unit(form, unit, offset):
    assert deciding_column(form, unit, offset) == 1


def telling_cards(cards, coloured=False):
    """The AUC for payments whose fraud only their card tells."""
    draws, data = torch.Generator().manual_seed(0), HeteroData()
    card = torch.randperm(6 * cards, generator=draws) % cards
    data["payment"].x = torch.randn(len(card), 2, generator=draws)
    data["payment"].y = (torch.rand(cards, generator=draws) < 0.2).long()[card]
    data["card"].update(
        {"x": torch.randn(cards, 1, generator=draws)} if coloured else {"num_nodes": cards}
    )
    data["payment", "by", "card"].edge_index = torch.stack([torch.arange(len(card)), card])
    return fit(data, metric="auc", **PLAIN).report["test"]


@pytest.mark.parametrize(
    ("cards", "coloured"), [(40, False), (1000, False), (1001, False), (300, True)]
)
def test_a_node_tells_its_neighbours_labels_whatever_the_size_and_the_features_of_its_type(
    cards, coloured
):
    assert telling_cards(cards, coloured) > 0.95


def counted_orders(typed):
    """The accuracy for whether a user, who has one useless feature, has many orders."""
    draws = torch.Generator().manual_seed(0)
    counts = torch.randint(1, 12, (400,), generator=draws)
    users = torch.arange(400).repeat_interleave(counts)
    x, y, orders = (
        torch.randn(400, 1, generator=draws),
        (counts > 6).long(),
        torch.arange(len(users)),
    )
    if typed:
        data = HeteroData(user={"x": x, "y": y})
        data["order", "of", "user"].edge_index = torch.stack([orders, users])
    else:
        data = Data(x=x, y=y, edge_index=torch.stack([orders % 400, users]))
    return fit(data, **PLAIN).report["test"]


@pytest.mark.parametrize("typed", [False, True])
def test_a_type_with_features_keeps_its_counts(typed):
    assert counted_orders(typed) > 0.9


def test_planted_faults_break_the_law(monkeypatch):
    monkeypatch.setattr(scaling, "_far_from_unit_size", lambda *_: False)
    monkeypatch.setattr(relevance, "_explains", lambda *_: False)
    monkeypatch.setattr(relevance, "_MOST_IDS", 0)
    assert max(deciding_column("tensor", 1e-5, 0), counted_orders(True), telling_cards(300)) < 0.9
