import weakref

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch_geometric.data import Data

from pyg_sage_ext import read_graph
from pyg_sage_ext.sampling.sampler import Sampler
from pyg_sage_ext.train import tables
from tests.tasks.link_graphs import (
    BOUGHT,
    BUYS,
    as_set,
    friends,
    link_fit,
    log,
    picks,
    share_of_group,
    shop,
)
from tests.train.helpers import launch, same_weights, task_of, weights


def held_out(part):
    return as_set(torch.stack([part.sources[part.truth.owners()], part.truth.nodes]))


@pytest.mark.parametrize("layers", [1, 2])
def test_links_between_two_types_are_learned(layers):
    report = link_fit(shop(), epochs=3, num_layers=layers).report
    assert (
        report["scores"]["test"]["recall"]
        > 0.7
        > 3 * report["baseline_scores"]["popularity"]["recall"]
    )
    assert set(report["baselines"]) == {"popularity", "item_knn"}
    assert report["baseline_scores"]["item_knn"]["recall"] > 0.7
    assert set(report["scores"]["val"]) == {"recall", "ndcg", "mrr"}


@pytest.mark.parametrize("featured", [False, True])
def test_links_within_one_type_are_learned(featured):
    data = friends()
    if featured:
        data.x = torch.eye(8)[torch.arange(240) % 8] + torch.randn(240, 8) / 3
    report = link_fit(data, epochs=3, metric="recall").report
    assert report["test"] > 0.7 and report["baselines"]["popularity"] < 0.2
    assert report["baselines"]["common_neighbors"] > 0.4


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


def test_the_links_of_one_instant_stay_in_one_part():
    pairs = picks(each=12)
    task = task_of(log(pairs, edge_time=torch.arange(1800) % 12 // 3), task="link")
    for part in as_set(task.links), held_out(task.val), held_out(task.test):
        inside = torch.tensor([pair in part for pair in zip(*pairs.tolist(), strict=True)])
        assert set(inside.view(-1, 3).sum(1).tolist()) == {0, 3}


def test_times_that_put_no_sources_links_in_order_leave_the_split_random():
    report = link_fit(log(picks(), edge_time=picks()[0]), epochs=3).report
    assert report["split"] == "random" and report["scores"]["test"]["recall"] > 0.7


@pytest.mark.parametrize("graph", [shop, friends])
def test_with_times_both_ends_of_a_link_read_exactly_what_is_earlier(graph):
    data = graph()
    name, back, kind = (BUYS, BOUGHT, "user") if graph is shop else (None, None, None)
    store, other = (data[BUYS], "item") if graph is shop else (data, None)

    def when(one, other):  # the same both ways
        return (one + other) * 101 % 23

    store.edge_index = store.edge_index[:, store.edge_index[0] != store.edge_index[1]]
    store.edge_time = when(*store.edge_index)
    first = task_of(data, task="link")
    for task in first, first.refit():
        topology = task.train_graph.topology({}, timed=True)
        step = next(task.seeds(topology, 64, 0, lambda rows: (rows, 1.0)))
        batch = Sampler(topology, [-1], disjoint=True).sample(step.nodes, 0, step.hidden, step.time)
        count, links = len(step.truth), as_set(task.links)
        skip = count if graph is friends else 0
        pairs = zip(
            step.nodes[kind][:count].tolist(), step.nodes[other][skip:].tolist(), strict=False
        )

        def read(relation, row, of, batch=batch):
            block = batch.blocks[0][relation]
            return set(
                batch.rows[of][block.col[block.rowptr[row] : block.rowptr[row + 1]]].tolist()
            )

        for row, (source, target) in enumerate(pairs):
            earlier = {pair for pair in links if when(*pair) < when(source, target)}
            assert read(back, row, other) == {b for a, b in earlier if a == source}
            assert read(name, skip + row, kind) == {a for a, b in earlier if b == target}


@pytest.mark.parametrize("directed", [False, True])
def test_no_candidate_counts_twice_or_is_its_sources_own_even_for_a_hub(directed):
    hub = torch.stack([torch.zeros(2500, dtype=torch.int64), torch.arange(1, 5000, 2)])
    pairs = torch.cat([hub, picks(150, 5000)[:, 10:]], 1)
    task = task_of(Data(edge_index=pairs, num_nodes=5000) if directed else log(pairs), task="link")
    step = next(task.seeds(None, 64, 0, lambda rows: (rows, 1.0)))
    sources, targets = (
        each[:, 0].tolist()
        for each in task.head.ends({k: v[:, None] for k, v in step.nodes.items()}, len(step.truth))
    )
    links = as_set(task.links)
    assert 0 in sources
    for row, source in enumerate(sources):
        offered = [
            t for t, ok in zip(targets, step.truth[row].isfinite().tolist(), strict=True) if ok
        ]
        others = {t for t in targets if (source, t) not in links and not (directed and t == source)}
        assert sorted(offered) == sorted([targets[row], *others])


@pytest.mark.parametrize("options", [{}, {"variant": "gcn"}, {"num_layers": 2}])
def test_directed_links_point_forwards(options):
    data = Data(edge_index=picks(200, 200, shift=1), num_nodes=200)
    trained = link_fit(data, epochs=3, hidden_channels=32, **options)
    assert share_of_group(trained.recommend(data, k=5), shift=1) > 0.9
    live = trained.bind(data)
    live.add([(200, 1), (200, 9), (200, 17)])  # A new node is known by the links that leave it.
    assert share_of_group(live.recommend([200], k=5), shift=1) > 0.7


def test_directed_links_between_two_types_get_a_reverse():
    data = shop()
    data.directed = True
    assert share_of_group(link_fit(data, epochs=3).recommend(data, k=5)) > 0.9


def test_a_user_without_items_gets_the_taste_of_their_friends():
    pairs = picks(240, 160, each=3)
    data = log(pairs[:, torch.arange(720) % 3 < pairs[0] // 8 % 4], 240, 160)
    data["user", "knows", "user"].edge_index = picks(240, 240, each=3, seed=1)
    trained = link_fit(data, epochs=3, hidden_channels=32)
    assert trained.report["settings"]["num_layers"] == 2
    assert share_of_group(trained.recommend(data, torch.arange(240) // 8 % 4 == 0, k=5)) > 0.6


def test_a_new_item_is_recommended_by_its_features():
    data = log(picks())
    data["item"].x = torch.eye(8)[torch.arange(200) % 8]
    live = link_fit(data, epochs=3).bind(data)
    new = {f"i{200 + group}": torch.eye(8)[group] for group in range(8)}
    live.add(features={"item": new})
    assert share_of_group(live.recommend(k=1, candidates=list(new))) > 0.9


def test_a_source_that_buys_the_same_again_is_offered_that_only_with_repeats():
    pairs = picks(each=4, shift=None).repeat(1, 10)
    data = log(pairs, edge_time=torch.arange(6000) // 600)
    trained = link_fit(data, epochs=1, repeats=True, split_by="edge_time")
    report, found = trained.report, trained.recommend(data, k=4)
    assert report["repeated"] == pytest.approx(0.9) and report["links"]["test"] == 600
    assert report["test"] == pytest.approx(1) == report["baselines"]["own_items"]
    assert sorted(found.targets[0]) == sorted(f"i{item}" for item in pairs[1, :4].tolist())
    assert not set(found.targets[0]) & set(link_fit(data, epochs=1).recommend(data).targets[0])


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
    trained = link_fit(data, epochs=6, patience=0, hidden_channels=64)
    users, items = (trained.embed(data, node_type=kind) for kind in ("user", "item"))
    task = task_of(data, task="link")

    def mean_score(links):
        source, target = torch.tensor(sorted(links)).T
        return torch.cosine_similarity(users[source], items[target]).mean()

    assert trained.report["refitted"]
    assert mean_score(held_out(task.test)) > 0.5 * mean_score(as_set(task.links)) > 0.1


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
        task = task_of(log(picks(), items=items), task="link")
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
    assert 300 < moved_again.sum() < 2000 and (moved & ~moved_again).sum() > 200
    assert link_fit(shop(), epochs=3).report["scores"]["test"]["recall"] > 0.7


def _train_on_a_rank(folder, rank):
    found = [link_fit(graph(), epochs=3, batch_size=128) for graph in (shop, friends)]
    torch.save([(weights(each), each.report["scores"]) for each in found], folder / f"{rank}.pt")


def test_two_ranks_learn_one_model(tmp_path):
    assert launch(_train_on_a_rank, tmp_path) == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert all(scores["test"]["recall"] > 0.7 for _, scores in first)


@pytest.mark.parametrize("after", [2, 5], ids=["first run", "refit"])
def test_a_resumed_run_gives_the_same_weights(tmp_path, monkeypatch, after):
    monkeypatch.setattr(tables, "_LARGE", 100 * after)  # so the second case updates whole tables
    pytest.importorskip("safetensors")
    from pyg_sage_ext.train.checkpoint import Checkpoint

    options, save, saved = {"epochs": 4, "patience": 0, "checkpoint": tmp_path}, Checkpoint.save, []

    def save_and_fail(self, state):
        saved.append(save(self, state))
        if len(saved) == after:
            raise OSError("power cut")

    monkeypatch.setattr(Checkpoint, "save", save_and_fail)
    with pytest.raises(OSError, match="power cut"):
        link_fit(shop(), **options)
    resumed = link_fit(shop(), resume=True, **options)
    assert len(saved) == 8
    assert same_weights(resumed, link_fit(shop(), epochs=4, patience=0))


def test_an_extended_run_refits_from_its_new_best_epoch(tmp_path):
    pytest.importorskip("safetensors")
    for epochs in 1, 2:
        resumed = link_fit(shop(), epochs=epochs, patience=0, checkpoint=tmp_path, resume=True)
    assert same_weights(resumed, link_fit(shop(), epochs=2, patience=0))
    assert {path.stem for path in tmp_path.iterdir()} == {"checkpoint", "refit_2"}


def test_the_marked_relation_is_predicted_and_the_others_lose_only_its_held_out_pairs():
    data, views = shop(), ("user", "views", "item")
    data[views].edge_index = data[BUYS].edge_index
    data["item", "in", "shelf"].edge_index = torch.stack([torch.arange(240), torch.arange(240) % 8])
    with pytest.raises(ValueError, match=r"none is marked.*data\.predict"):
        link_fit(data)
    data.predict = BUYS
    task = task_of(data, task="link")
    assert as_set(task.train_graph.edges[views].index) == as_set(task.links)
    assert task.train_graph.edges["item", "in", "shelf"].index.size(1) == 240
    assert link_fit(data, num_layers=2).report["test"] is not None


def test_a_held_out_pair_is_hidden_behind_a_users_own_orders():
    pairs, lines = picks(), torch.arange(1500)
    data = log(pairs)
    data["user", "placed", "order"].edge_index = torch.stack([pairs[0], lines // 5]).unique(dim=1)
    data["line", "in", "order"].edge_index = torch.stack([lines, lines // 5])
    data["line", "of", "item"].edge_index = torch.stack([lines, pairs[1]])
    task = task_of(data, task="link")
    line, item = task.train_graph.edges["line", "of", "item"].index
    assert as_set(torch.stack([pairs[0, line], item])) == as_set(task.links) != as_set(pairs)
    step = next(task.seeds(None, 64, 0, lambda rows: (rows, 1.0)))
    line, item = step.hidden["line", "of", "item"]
    assert as_set(torch.stack([pairs[0, line], item])) == as_set(step.hidden[BUYS])


def test_a_graph_too_small_to_hold_links_out_still_trains():
    trained = link_fit(Data(edge_index=torch.tensor([[0, 1], [1, 0]]), num_nodes=3))
    assert trained.report["test"] is None and not trained.report["refitted"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split_by": "day"}, "no times of that name"),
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
    with pytest.raises(ValueError, match="no link to train on"):
        link_fit(log(picks(), test_mask=torch.ones(1500, dtype=torch.bool)))
    with pytest.raises(ValueError, match=r"yes or no.*'2'.*`weight_column`"):
        link_fit(log(picks(), edge_label=torch.arange(1500) % 3))


def test_until_also_leaves_out_the_later_links_that_have_labels(tmp_path):
    def read(last_day):
        rows = [f"u{a},i{b},{n % 10},{int(n % 7 > 0)}" for n, (a, b) in enumerate(pairs)]
        rows = sorted(rows, key=lambda row: row.split(",")[2])[: 30 * (last_day + 1)]
        (tmp_path / "log.csv").write_text("\n".join(["user,item,day,liked", *rows]))
        flags = {"source_type": "user", "target_type": "item", "time_column": "day", "until": "5"}
        return read_graph(tmp_path / "log.csv", edge_label="liked", task="link", **flags)

    pairs = picks(30, 12).T.tolist()
    whole, cut = read(9), read(5)
    first, second = (link_fit(each, epochs=1, baselines=False) for each in (whole, cut))
    assert same_weights(first, second)
    assert first.recommend(whole).targets == first.recommend(cut).targets


def test_the_links_masks_and_times_count_though_the_nodes_have_labels():
    data = Data(edge_index=picks(40, 40, 5, shift=1), y=torch.arange(40) % 2, num_nodes=40)
    data.day = torch.arange(200) % 10
    assert link_fit(data, epochs=1, split_by="day", baselines=False).report["split"] == "time"
    data.test_mask = data.day == 3
    report = link_fit(data, epochs=1, baselines=False).report
    assert (report["split"], report["links"]["test"]) == ("given", 20)
    data.train_mask = torch.ones(40, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"train_mask has shape \[40\]"):
        link_fit(data)
