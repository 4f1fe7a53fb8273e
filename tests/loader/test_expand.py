"""Where nothing is left to chance, a batch equals a plain breadth-first search's, and PyG's."""

import pytest
import torch
import torch_geometric.loader as pyg
from torch_geometric.data import Data
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

from pyg_sage_ext import LinkNeighborLoader, NeighborLoader, NeighborSampler
from tests.loader.graphs import CITES, WRITES, first, plain, random_graph, typed_graph

MODES = [
    {},
    {"replace": True},
    {"disjoint": True},
    {"weight_attr": "edge_weight"},
    {"time_attr": "time"},
    {"time_attr": "edge_time"},
    {"time_attr": "edge_time", "temporal_strategy": "last"},
    {"subgraph_type": "induced"},
]


def as_typed(data):
    """Either kind of graph as its node stores and its edge stores, by type."""
    if isinstance(data, Data):
        return {"paper": data}, {CITES: data}
    return dict(data.node_items()), dict(data.edge_items())


def search(data, seeds, seed_time, fanouts, options):
    """Each type's (subgraph, node) rows, and each edge type's (source row, target row, id)."""
    nodes, edges = as_typed(data)
    time_attr = options.get("time_attr")
    apart = bool(options.get("disjoint") or time_attr)
    rows = {kind: [] for kind in nodes}
    rows["paper"] = [(i * apart, seed) for i, seed in enumerate(seeds)]
    found, done = {name: [] for name in edges}, dict.fromkeys(nodes, 0)

    def candidates(name, owner, node, fanout):
        source, target = edges[name].edge_index
        ids = (target == node).nonzero().view(-1).tolist()
        if time_attr:
            time = nodes[name[0]].time[source] if time_attr == "time" else edges[name].edge_time
            ids = sorted((e for e in ids if time[e] <= seed_time[owner]), key=time.__getitem__)
        return [(e, (owner, int(source[e]))) for e in (ids if fanout < 0 else ids[-fanout:])]

    for fanout in fanouts:
        known = {kind: len(rows[kind]) for kind in rows}
        for name in edges:
            for target in range(done[name[2]], known[name[2]]):
                for e, source in candidates(name, *rows[name[2]][target], fanout):
                    if source not in rows[name[0]]:
                        rows[name[0]].append(source)
                    found[name].append((rows[name[0]].index(source), target, e))
        done = known
    if options.get("subgraph_type") == "induced":
        for name in edges:
            found[name] = [
                (rows[name[0]].index(source), target, e)
                for target, row in enumerate(rows[name[2]])
                for e, source in candidates(name, *row, -1)
                if source in rows[name[0]]
            ]
    return rows, found


def arguments(data, seeds, options):
    fanouts = [2, 3] if options.get("temporal_strategy") == "last" else [-1, -1]
    seeds = torch.tensor(seeds)
    return {
        "num_neighbors": fanouts,
        "input_nodes": seeds if isinstance(data, Data) else ("paper", seeds),
        "input_time": 4 + seeds % 5 if "time_attr" in options else None,
        "batch_size": len(seeds),
        **options,
    }


@pytest.mark.parametrize("options", MODES, ids=str)
@pytest.mark.parametrize("make", [random_graph, typed_graph])
def test_a_batch_equals_a_plain_search_also_with_repeated_seeds(make, options):
    data, seeds = make(), [7, 3, 7, 29]
    given = arguments(data, seeds, options)
    loader = NeighborLoader(data, **given)
    rows, found = search(data, seeds, given["input_time"], given["num_neighbors"], options)
    for _ in range(2):  # the second batch reuses the first one's scratch memory
        nodes, edges = as_typed(first(loader))
        for kind, store in nodes.items():
            owners = store.batch if "batch" in store else 0 * store.n_id
            assert list(zip(owners.tolist(), store.n_id.tolist(), strict=True)) == rows[kind]
            assert torch.equal(store.x, as_typed(data)[0][kind].x[store.n_id])
        for name, store in edges.items():
            listed = zip(*store.edge_index.tolist(), store.e_id.tolist(), strict=True)
            assert list(listed) == found[name] != []
            assert torch.equal(store.edge_weight, as_typed(data)[1][name].edge_weight[store.e_id])


@pytest.mark.parametrize("disjoint", [False, True])
def test_per_hop_counts_describe_the_batch(disjoint):
    data = random_graph(300, 3000)
    for fanouts in [4, 3, 2], [4, 0, 3]:
        batch = first(NeighborLoader(data, fanouts, batch_size=8, disjoint=disjoint))
        degree = data.edge_index[1].bincount(minlength=300)[batch.n_id]
        ends = [0, *torch.tensor(batch.num_sampled_nodes).cumsum(0).tolist()]
        assert ends[-1] == batch.num_nodes
        for hop, (source, target) in enumerate(batch.edge_index.split(batch.num_sampled_edges, 1)):
            wanted = degree[ends[hop] : ends[hop + 1]].clamp(max=fanouts[hop])
            assert torch.equal(target, ends[hop] + torch.repeat_interleave(wanted))
            assert set(source.tolist()) >= set(range(ends[hop + 1], ends[hop + 2]))
            assert (source < ends[hop + 2]).all()


def test_bidirectional_adds_each_reverse_edge_once():
    data = random_graph()
    drawn = first(NeighborLoader(data, [-1], batch_size=5)).edge_index
    both = first(NeighborLoader(data, [-1], batch_size=5, subgraph_type="bidirectional"))
    wanted = torch.cat([drawn, drawn.flip(0)], dim=1).unique(dim=1)
    assert sorted(both.edge_index.T.tolist()) == wanted.T.tolist()


@pytest.mark.parametrize("options", MODES, ids=str)
@pytest.mark.parametrize("make", [random_graph, typed_graph])
def test_pygs_loader_gives_the_same_batch_from_our_sampler(make, options):
    data = make()
    given = arguments(data, [7, 3, 29], options)
    sampler = NeighborSampler(data, given["num_neighbors"], **options)
    theirs = pyg.NeighborLoader(data, neighbor_sampler=sampler, **given)
    assert plain(first(theirs)) == plain(first(NeighborLoader(data, **given)))


def with_stable_order(data):
    """PyG's sorts break ties at will, so leave it none."""
    for store in data.edge_stores:
        edges = store.edge_index.flip(0).unique(dim=1).flip(0).contiguous()
        store.edge_index, store.edge_weight = edges, torch.rand(edges.size(1))
        store.edge_time = torch.randperm(edges.size(1)) * 10 // edges.size(1)
    return data


needs_add_ons = pytest.mark.skipif(
    not (WITH_PYG_LIB and WITH_TORCH_SPARSE), reason="needs pyg-lib and torch-sparse"
)


@needs_add_ons
@pytest.mark.parametrize("options", [*MODES, {"subgraph_type": "bidirectional"}], ids=str)
@pytest.mark.parametrize("make", [random_graph, typed_graph])
def test_every_field_equals_that_of_pygs_own_sampler(make, options):
    data = with_stable_order(make())
    given = {**arguments(data, [7, 3, 29], options), "is_sorted": "time_attr" not in options}
    assert plain(first(NeighborLoader(data, **given))) == plain(
        first(pyg.NeighborLoader(data, **given))
    )


@needs_add_ons
@pytest.mark.parametrize("links", [None, CITES, WRITES])
@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, torch.int64), ({"disjoint": True}, torch.int32), ({"time_attr": "time"}, torch.int64)],
    ids=str,
)
def test_every_field_of_a_link_batch_equals_pygs(links, options, dtype):
    data = with_stable_order(typed_graph() if links else random_graph())
    for store in data.edge_stores:
        store.edge_index = store.edge_index.to(dtype)
    given = {"num_neighbors": [-1, -1], "edge_label_index": links, "batch_size": 4, **options}
    if "time_attr" in options:
        given["edge_label_time"] = (data[links] if links else data).edge_time
    given["is_sorted"] = "time_attr" not in options
    theirs = first(pyg.LinkNeighborLoader(data, **given))
    for store in theirs.edge_stores:  # PyG's may be int32, but only if is_sorted
        store.e_id = store.e_id.long()
    assert plain(first(LinkNeighborLoader(data, **given))) == plain(theirs)
