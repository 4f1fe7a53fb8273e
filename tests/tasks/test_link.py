import weakref

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch_geometric.data import Data

from pyg_sage_ext.sampling.sampler import Sampler
from pyg_sage_ext.tasks.link import K
from pyg_sage_ext.train import tables
from tests.tasks.link_graphs import BOUGHT, BUYS, as_set, friends, link_fit, shop
from tests.train.helpers import same_weights, task_of, weights


def held_out(part):
    return as_set(torch.stack([part.sources[part.truth.owners()], part.truth.nodes]))


@pytest.mark.parametrize("layers", [1, 2])
def test_links_between_two_types_are_learned(layers):
    report = link_fit(shop(), epochs=8, num_layers=layers).report
    assert (
        report["scores"]["test"]["recall"]
        > 0.7
        > 3 * report["baseline_scores"]["popularity"]["recall"]
    )
    assert set(report["baselines"]) == {"popularity"}
    assert set(report["scores"]["val"]) == {"recall", "ndcg", "mrr"}


@pytest.mark.parametrize("featured", [False, True])
def test_links_within_one_type_are_learned(featured):
    data = friends()
    if featured:
        data.x = torch.eye(8)[torch.arange(240) % 8] + torch.randn(240, 8) / 3
    report = link_fit(data, epochs=5, metric="recall").report
    assert report["test"] > 0.7 and report["baselines"]["popularity"] < 0.2
    assert report["baselines"]["common_neighbors"] > 0.4


@pytest.mark.parametrize("graph", [shop, friends])
@pytest.mark.parametrize("leaks", [False, True])
def test_a_random_graph_scores_chance_since_no_link_carries_its_own_message(
    graph, leaks, monkeypatch
):
    """Held-out links score chance, and so does training's loss unless a step sees its links.

    Each node has random features of its own, and too many for the weights to memorise.
    """
    data = graph(*[1500] * (1 + (graph is shop)), 3000, grouped=False)
    for store in data.node_stores:
        store.x = torch.randn(1500, 8)
    if leaks:
        sample = Sampler.sample
        monkeypatch.setattr(
            Sampler, "sample", lambda self, seeds, key, *_: sample(self, seeds, key)
        )
    report = link_fit(data, epochs=3, patience=0, baselines=False, metric="recall").report
    last = report["history"][-1]
    chance = torch.tensor(1500.0).log()  # of a softmax over all targets, which the loss estimates
    assert report["test"] < 3 * K / 1500
    assert (last["loss"] < chance - 1) == leaks


@pytest.mark.parametrize("graph", [shop, friends])
def test_held_out_links_are_missing_in_both_directions(graph):
    task = task_of(graph(), task="link")
    name, reverse = (BUYS, BOUGHT) if graph is shop else (None, None)
    val, test, whole = held_out(task.val), held_out(task.test), task.graph.edges[name].index
    assert not val & test
    assert all(0.07 < len(part) / whole.size(1) < 0.13 for part in (val, test))
    for edges in task.train_graph.edges[name].index, task.train_graph.edges[reverse].index.flip(0):
        assert as_set(edges) == as_set(whole) - val - test


def test_with_times_each_sources_latest_links_are_held_out():
    data = shop()
    data[BUYS].edge_time = torch.randperm(data[BUYS].num_edges)
    when = dict(zip(zip(*data[BUYS].edge_index.tolist()), data[BUYS].edge_time.tolist()))  # noqa: B905
    task = task_of(data, task="link")
    parts = as_set(task.links), held_out(task.val), held_out(task.test)
    for user in range(120):
        times = [sorted(when[link] for link in part if link[0] == user) for part in parts]
        in_order = [time for part in times for time in part]
        assert times[0] and in_order == sorted(in_order)


def test_with_times_the_latest_of_all_undirected_links_are_held_out():
    data = friends()
    data.edge_time = data.edge_index.sum(0).double()
    task = task_of(data, task="link")
    train, val, test = (
        [*map(sum, part)] for part in (as_set(task.links), held_out(task.val), held_out(task.test))
    )
    assert max(train) <= min(val) <= max(val) <= min(test)


@pytest.mark.parametrize("graph", [shop, friends])
@pytest.mark.parametrize("resample", [False, True])
def test_with_times_a_source_reads_exactly_its_earlier_links(graph, resample):
    data = graph()
    name, back, kind = (BUYS, BOUGHT, "user") if graph is shop else (None, None, None)
    store, other = (data[BUYS], "item") if graph is shop else (data, None)

    def when(one, other):  # the same both ways, and distinct among one node's links
        return (one + other) * 101 % 1009

    store.edge_index = store.edge_index[:, store.edge_index[0] != store.edge_index[1]].repeat(1, 2)
    store.edge_time = when(*store.edge_index)
    first = task_of(data, task="link")
    for task in first, first.refit():
        topology = task.train_graph.topology({})
        step = next(task.seeds(topology, 64, 0, lambda rows: (rows, 1.0)))
        sampler = Sampler(topology, [-1, -1], resample=resample)
        batch = sampler.sample(step.nodes, 0, step.hidden, step.earlier)
        hidden = as_set(step.hidden[name])
        hidden |= {pair[::-1] for pair in hidden if graph is friends}
        shown = as_set(task.links) - hidden
        for block in (layer[back] for layer in batch.blocks):
            for row, (source, target) in enumerate(step.hidden[name].T.tolist()):
                read = batch.rows[other][block.col[block.rowptr[row] : block.rowptr[row + 1]]]
                own = {b for a, b in shown if a == source}
                assert batch.rows[kind][row] == source
                assert {*read.tolist()} == {
                    b for b in own if when(source, b) < when(source, target)
                }


@pytest.mark.parametrize("options", [{"neighbor_table": 20}, {"recipe": "authors"}])
def test_a_neighbor_table_is_refused_where_it_would_show_later_links(options):
    data = friends()
    assert link_fit(data, epochs=1, **options).report["epochs"] == 1
    data.edge_time = data.edge_index.sum(0)
    with pytest.raises(ValueError, match="Set `neighbor_table` to 0"):
        link_fit(data, epochs=1, **options)
    assert link_fit(data, epochs=1, **options | {"neighbor_table": 0}).report["epochs"] == 1


def test_the_saved_model_has_learned_from_the_held_out_links():
    data = shop(grouped=False)
    trained = link_fit(data, epochs=12, patience=0, hidden_channels=64)
    users, items = (trained.embed(data, node_type=kind) for kind in ("user", "item"))
    task = task_of(data, task="link")

    def mean_score(links):
        source, target = torch.tensor(sorted(links)).T
        return torch.cosine_similarity(users[source], items[target]).mean()

    assert trained.report["refitted"]
    assert mean_score(held_out(task.test)) > 0.9 * mean_score(as_set(task.links)) > 0.2


def test_the_first_runs_optimizer_is_freed_before_the_refit():
    alive, counts = weakref.WeakSet(), []

    def count(optimizer, *_):
        if isinstance(optimizer, torch.optim.Adam):
            alive.add(optimizer)
            counts.append(len(alive))

    with register_optimizer_step_pre_hook(count):
        assert link_fit(shop(), epochs=1).report["refitted"]
    assert set(counts) == {1}


def test_a_steps_size_does_not_follow_the_number_of_targets():
    def seeds(items):
        task = task_of(shop(items=items), task="link")
        examples = next(task.seeds(None, 64, 0, lambda rows: (rows, 1.0)))
        return [len(some) for some in examples.nodes.values()], examples.truth.shape

    assert seeds(240) == seeds(24_000)


def test_a_large_table_changes_only_in_the_rows_that_a_step_reads(monkeypatch):
    def table(steps, lr=0.02):
        options = {"epochs": 1, "steps_per_epoch": steps, "lr": lr, "baselines": False}
        return link_fit(shop(items=20_000), **options)._network.tensor("table", "item").detach()

    start, dense = table(1, lr=0.0), table(1)
    monkeypatch.setattr(tables, "_LARGE", 0)
    first, second = table(1), table(2)
    torch.testing.assert_close(first, dense)
    moved, moved_again = (first != start).any(1), (second != first).any(1)
    assert 500 < moved_again.sum() < 2000 and (moved & ~moved_again).sum() > 300
    assert link_fit(shop(), epochs=8).report["scores"]["test"]["recall"] > 0.7


def _train_on_a_rank(folder, rank):
    found = [link_fit(graph(), epochs=8, batch_size=128) for graph in (shop, friends)]
    torch.save([(weights(each), each.report["scores"]) for each in found], folder / f"{rank}.pt")


def test_two_ranks_learn_one_model(tmp_path):
    from tests.train.test_distributed import _launch

    assert _launch(_train_on_a_rank, tmp_path) == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert all(scores["test"]["recall"] > 0.7 for _, scores in first)


@pytest.mark.parametrize("after", [2, 4], ids=["first run", "refit"])
def test_a_resumed_run_gives_the_same_weights(tmp_path, monkeypatch, after):
    monkeypatch.setattr(tables, "_LARGE", 100 * after)  # so the second case updates whole tables
    pytest.importorskip("safetensors")
    from pyg_sage_ext.train.checkpoint import Checkpoint

    options, save, saved = {"epochs": 3, "patience": 0, "checkpoint": tmp_path}, Checkpoint.save, []

    def save_and_fail(self, state):
        saved.append(save(self, state))
        if len(saved) == after:
            raise OSError("power cut")

    monkeypatch.setattr(Checkpoint, "save", save_and_fail)
    with pytest.raises(OSError, match="power cut"):
        link_fit(shop(), **options)
    resumed = link_fit(shop(), resume=True, **options)
    assert len(saved) == 6
    assert same_weights(resumed, link_fit(shop(), epochs=3, patience=0))


def test_the_marked_relation_is_predicted_and_the_others_keep_their_edges():
    data, views = shop(), ("user", "views", "item")
    data[views].edge_index = data[BUYS].edge_index
    data["item", "in", "shelf"].edge_index = torch.stack([torch.arange(240), torch.arange(240) % 8])
    with pytest.raises(ValueError, match=r"none is marked.*data\.predict"):
        link_fit(data)
    data.predict = BUYS
    task = task_of(data, task="link")
    assert torch.equal(task.train_graph.edges[views].index, data[views].edge_index)
    assert link_fit(data, num_layers=2).report["test"] is not None


def test_a_graph_too_small_to_hold_links_out_still_trains():
    trained = link_fit(Data(edge_index=torch.tensor([[0, 1], [1, 0]]), num_nodes=3))
    assert trained.report["test"] is None and not trained.report["refitted"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metric": "auc"}, "Choose from: ndcg, recall, mrr"),
        ({"unsupervised": True}, "unsupervised is for node labels"),
        ({"inductive": True}, "inductive is for node labels"),
        ({"class_weight": "balanced"}, "class_weight needs classes"),
    ],
)
def test_settings_that_do_not_fit_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        link_fit(shop(), **options)


def test_graphs_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match="no link between two different nodes"):
        link_fit(Data(edge_index=torch.tensor([[0], [0]]), num_nodes=2))
    data = shop()
    data.directed = True
    with pytest.raises(ValueError, match="No edge leads into the type 'user'"):
        link_fit(data)
