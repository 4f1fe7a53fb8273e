import pytest
import torch

from pyg_sage_ext import LinkNeighborLoader, NeighborSampler
from pyg_sage_ext.sampling import topology
from tests.loader.graphs import CITES, WRITES, WRITTEN, first, random_graph, typed_graph

TIMES = {"time_attr": "edge_time", "edge_label_time": torch.full((12,), 7)}
MODES = [
    {},
    {"replace": True},
    {"disjoint": True},
    {"weight_attr": "edge_weight"},
    {"subgraph_type": "induced"},
    {"subgraph_type": "bidirectional"},
    {"neg_sampling": "binary"},
    TIMES,
    {**TIMES, "temporal_strategy": "last"},
    {**TIMES, "weight_attr": "edge_weight"},
]


def drop(store, pairs):
    kept = ~(store.edge_index[:, :, None] == pairs[:, None]).all(0).any(1)
    store.edge_index = store.edge_index[:, kept]
    store.edge_weight, store.edge_time = store.edge_weight[kept], store.edge_time[kept]


def drawn(data, links, **options):
    torch.manual_seed(1)
    batch = first(LinkNeighborLoader(data, [3, 2], links, batch_size=12, **options))
    nodes = [store.n_id.tolist() for store in batch.node_stores]
    return nodes, [store.edge_index.tolist() for store in batch.edge_stores]


@pytest.mark.parametrize("options", MODES, ids=lambda options: "+".join(options))
def test_a_batch_is_that_of_the_graph_without_its_links(options):
    data = random_graph(15, 150)
    links, rest = data.edge_index[:, :12], data.clone()
    drop(rest, torch.cat([links, links.flip(0)], dim=1))
    expected = drawn(rest, links, **options)
    assert drawn(data, links, exclude_links=True, **options) == expected
    assert drawn(data, links, **options) != expected


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("name", "reverse"), [(CITES, CITES), (WRITES, WRITTEN), (WRITTEN, WRITES)]
)
def test_links_leave_their_edge_type_and_its_reverse(name, reverse, direction):
    data = typed_graph()
    links, rest = data[name].edge_index[:, :12], data.clone()
    drop(rest[name], links)
    drop(rest[reverse], links.flip(0))

    def batch(graph, **options):
        sampler = NeighborSampler(graph, [3, 2], sample_direction=direction)
        return drawn(graph, (name, links), neighbor_sampler=sampler, **options)

    assert batch(data, exclude_links=True) == batch(rest)


def test_each_batch_loses_only_its_own_links_in_a_worker_too():
    data = random_graph(15, 60)
    options = {"batch_size": 20, "num_workers": 1, "exclude_links": True}
    for batch in LinkNeighborLoader(data, [-1], **options):
        links, rest = batch.n_id[batch.edge_label_index], data.clone()
        drop(rest, torch.cat([links, links.flip(0)], dim=1))
        expected = rest.edge_weight[torch.isin(rest.edge_index[1], links)]
        assert sorted(batch.edge_weight.tolist()) == sorted(expected.tolist())


@pytest.mark.parametrize("typed", [False, True])
def test_workers_inherit_the_index_of_links(monkeypatch, typed):
    data, links = (typed_graph(), WRITES) if typed else (random_graph(15, 60), None)
    options = {"batch_size": 20, "num_workers": 1, "multiprocessing_context": "fork"}
    loader = LinkNeighborLoader(data, [2], links, exclude_links=True, **options)
    monkeypatch.setattr(topology, "transpose", lambda *_: 1 / 0)
    assert len(list(loader)) == len(loader)
