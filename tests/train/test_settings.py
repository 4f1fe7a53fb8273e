import math

import pytest

from pyg_sage_ext.train.settings import Settings


def test_a_given_value_wins_over_the_recipe():
    settings = Settings(recipe="authors", lr=0.5, inductive=False).resolved()
    assert (settings.lr, settings.inductive, settings.clip) == (0.5, False, 5.0)


def test_none_means_the_default():
    assert Settings(task=None, seed=None, lr=None) == Settings()


def test_the_authors_recipe_has_their_numbers():
    wanted = {
        "num_neighbors": [10, 25],
        "hidden_channels": 256,
        "batch_size": 512,
        "neighbor_table": 128,
        "dropout": 0.0,
        "weight_decay": 0.0,
        "standardize": True,
        "inductive": True,
        "resample": False,
        "sampled_scores": True,
    }
    supervised = Settings(recipe="authors").resolved().of_model()
    assert supervised.items() >= (wanted | {"lr": 0.01, "epochs": 10}).items()
    unsupervised = Settings(recipe="authors", unsupervised=True).resolved().of_model()
    walks = {"lr": 1e-5, "epochs": 1, "walks_per_node": 50, "walk_length": 5, "negatives": 20}
    assert unsupervised.items() >= (wanted | walks).items()


@pytest.mark.parametrize("depth", [1, 2, 3, 5])
def test_depth_and_fan_outs_follow_each_other(depth):
    assert len(Settings(num_layers=depth).resolved().num_neighbors) == depth
    assert Settings(num_neighbors=[4] * depth).resolved().num_layers == depth


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"variant": "gat"}, ValueError, "variant is 'gat'. Choose from: mean"),
        ({"num_layers": 3, "num_neighbors": [5, 5]}, ValueError, "is 3, .* 2 hops"),
        ({"num_neighbors": 5}, TypeError, "must be a list"),
        ({"num_neighbors": [-2]}, ValueError, "at least -1"),
        ({"epochs": 0}, ValueError, "at least 1"),
        ({"epochs": 2.5}, TypeError, "type int"),
        ({"epochs": True}, TypeError, "type int"),
        ({"lr": math.nan}, ValueError, "finite"),
        ({"lr": math.inf}, ValueError, "finite"),
        ({"dropout": 1.5}, ValueError, "from 0 to 1"),
        ({"resume": True}, ValueError, "needs `checkpoint`"),
        ({"node_table": 8, "inductive": True}, ValueError, "cannot be inductive"),
        ({"negatives": 5}, ValueError, "Add `unsupervised`"),
        ({"learning_rate": 0.1}, TypeError, "learning_rate"),
    ],
)
def test_a_bad_setting_is_named(options, error, words):
    with pytest.raises(error, match=words):
        Settings(**options)
