"""Law 5: a setting, a split or a time takes effect, or the call is refused."""

from dataclasses import fields

import numpy as np
import pytest

from pyg_sage_ext import read_graph
from pyg_sage_ext.graph import split
from pyg_sage_ext.train.settings import Settings
from tests.laws.worlds import World, each_world
from tests.train.helpers import same_weights

# A value other than the default for each setting that shapes the model.
CHANGES = {
    "task": "link",
    "class_weight": "balanced",
    "split_by": "hint",
    "split_seed": 5,
    "variant": "maxpool",
    "recipe": "paper",
    "hidden_channels": 6,
    "num_layers": 3,
    "num_neighbors": [2, 2],
    "layer_norm": True,
    "linear_head": True,
    "dropout": 0.7,
    "epochs": 2,
    "passes": 2,
    "average": False,
    "steps_per_epoch": 1,
    "batch_size": 100,
    "lr": 0.1,
    "weight_decay": 0.1,
    "clip": 1e-9,
    "resample": True,
    "neighbor_table": 2,
    "standardize": False,
    "node_table": 4,
    "inductive": True,
    "unsupervised": True,
    "walk_length": 3,
    "walks_per_node": 2,
    "negatives": 3,
    "repeats": True,
    "seed": 1,
    "precision": "bf16",
}
# These choose the epoch, or how it is scored.
OF_SCORES = {"metric", "patience", "min_gain", "sampled_scores"}


def test_every_setting_is_under_the_law():
    shaping = set(Settings().of_model()) & {spec.name for spec in fields(Settings)}
    assert shaping == {*CHANGES, *OF_SCORES}


def ignored_settings(world, folder, names):
    world = world.filled()
    data, short = world.read(folder), {"epochs": 1, "hidden_channels": 4, "patience": 0}
    short |= {"batch_size": 200, "unsupervised": world.mode == "walks"}
    plain, ignored = world.fit(data, **short), []
    for name in names:
        if plain.report["settings"][name] == CHANGES[name]:
            continue
        try:
            other = world.fit(data, **short | {name: CHANGES[name]})
        except ValueError:
            continue
        ignored += [name] * same_weights(plain, other)
    return ignored


@each_world(lambda world: world.typed == (world.mode in ("ordered", "edges", "dated")))
def test_a_setting_changes_the_model_or_is_refused(world, tmp_path):
    # A split in time has nothing random, and the labels of walks only score a finished model.
    vacuous = {"split_seed"} if world.timed else set()
    assert set(ignored_settings(world, tmp_path, CHANGES)) <= vacuous


def check_split(world, folder, where):
    world = world.filled()
    table = world.tables[where]
    parts = np.random.RandomState(0).choice(["train", "val", "test"], len(table), p=[0.3, 0.2, 0.5])
    world = world.changed(**{where: table.assign(fold=parts)})
    sizes = {part: int((parts == part).sum()) for part in ("train", "val", "test")}
    assert world.fit(world.read(folder), epochs=1).report["nodes"] == sizes


@each_world(lambda world: world.mode != "ordered")
def test_the_users_split_holds_under_any_name_and_in_any_table(world, tmp_path):
    tables = {"nodes": ["labels", "people"]}.get(
        world.mode, ["events" if world.on_edges else "labels"]
    )
    for where in tables:
        check_split(world, tmp_path, where)


@each_world(lambda world: world.mode in ("nodes", "walks"))
def test_times_without_a_time_for_the_labels_are_refused(world, tmp_path):
    data = read_graph(**world.filled().options(tmp_path), time_column="day")
    with pytest.raises(ValueError, match="label_time"):
        world.fit(data)


def test_a_split_of_our_own_breaks_the_law(monkeypatch, tmp_path):
    make = split.make_split
    monkeypatch.setattr(
        "pyg_sage_ext.tasks.nodes.make_split",
        lambda examples, *rest: (examples.split.clear(), make(examples, *rest))[1],
    )
    with pytest.raises(AssertionError):
        check_split(World("nodes", "two", typed=False), tmp_path, "labels")
