import pickle

import pytest
import torch
from torch_geometric.sampler import NodeSamplerInput

from pyg_sage_ext import GraphSAGE, NeighborLoader
from pyg_sage_ext.nn.plans import run_minibatch
from pyg_sage_ext.sampling.hidden import reverses
from pyg_sage_ext.sampling.keys import keyed, next_key
from pyg_sage_ext.sampling.sampler import Sampler
from pyg_sage_ext.sampling.topology import Topology
from tests.loader.graphs import CITES, WRITES, WRITTEN, random_graph, typed_graph

SEEDS = torch.tensor([3, 0, 19, 3, 17])


def listed(batch):
    def lists(block):
        weight = None if block.weight is None else block.weight.tolist()
        return block.rowptr.tolist(), block.col.tolist(), block.num_sources, weight

    rows = {kind: nodes.tolist() for kind, nodes in batch.rows.items()}
    return rows, batch.sizes, [{k: lists(b) for k, b in each.items()} for each in batch.blocks]


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("resample", [False, True])
def test_a_minibatch_gives_what_the_loaders_batch_of_the_same_key_gives(replace, resample):
    data, model = random_graph(), GraphSAGE(3, 4, 3)
    loader = NeighborLoader(data, [3, 2, 2], replace=replace, resample=resample)
    with keyed(7):
        out = loader.node_sampler.sample_from_nodes(NodeSamplerInput(SEEDS, SEEDS))
    with keyed(7):
        key = next_key()
    sampler = Sampler(Topology.of(data), [3, 2, 2], replace=replace, resample=resample)
    batch = sampler.sample({None: SEEDS}, key)
    assert torch.equal(batch.rows[None], out.node)
    expected = model.forward_batch(loader.filter_fn(out))
    torch.testing.assert_close(run_minibatch(model, batch, {None: data.x})[None], expected)


@pytest.mark.parametrize("resample", [False, True])
def test_typed_blocks_hold_every_edge_of_their_targets_with_its_weight(resample):
    data = typed_graph()
    batch = Sampler(Topology.of(data), [-1] * 3, resample=resample).sample({"author": SEEDS}, 0)
    for layer, blocks in enumerate(batch.blocks):
        for name, block in blocks.items():
            assert block.num_sources == batch.sizes[layer][name[0]]
            assert block.num_targets == batch.sizes[layer + 1][name[2]]
            for row, node in enumerate(batch.rows[name[2]][: block.num_targets]):
                own = slice(*block.rowptr[row : row + 2])
                wanted = data[name].edge_index[1] == node
                sources = batch.rows[name[0]][block.col[own]]
                assert torch.equal(sources, data[name].edge_index[0, wanted])
                assert torch.equal(block.weight[own], data[name].edge_weight[wanted])


@pytest.mark.parametrize("seeds", [SEEDS, SEEDS[:0]])
def test_the_schema_alone_says_which_types_and_relations_reach_a_seed(seeds):
    data = typed_graph()
    data["venue"].num_nodes = 2
    data["paper", "in", "venue"].edge_index = torch.tensor([[0], [1]])
    batch = Sampler(Topology.of(data), [2, 2]).sample({"author": seeds}, 0)
    assert [set(each) for each in batch.blocks] == [{CITES, WRITES, WRITTEN}, {WRITTEN}]
    assert [set(each) for each in batch.sizes] == [{"author", "paper"}] * 2 + [{"author"}]
    assert set(batch.rows) == {"author", "paper"}


@pytest.mark.parametrize("fanouts", [[2, 2], [-1, 1]], ids=str)
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("name", [None, CITES, WRITES, WRITTEN], ids=str)
def test_hidden_links_give_the_batch_of_a_graph_without_them(name, replace, fanouts):
    data = typed_graph() if name else random_graph(20, 200)
    links = (data[name] if name else data).edge_index[:, :25]
    flipped_in = {None: None, CITES: CITES, WRITES: WRITTEN, WRITTEN: WRITES}[name]
    rest = data.clone()
    for relation, pairs in (name, links), (flipped_in, links.flip(0)):
        store = rest[relation] if relation else rest
        kept = ~(store.edge_index[:, :, None] == pairs[:, None]).all(0).any(1)
        store.edge_index, store.edge_weight = store.edge_index[:, kept], store.edge_weight[kept]
    seeds = {name[0]: links[0], name[2]: links[1]} if name else {None: links.flatten()}
    found = Sampler(Topology.of(data), fanouts, replace=replace).sample(seeds, 5, {name: links})
    expected = Sampler(Topology.of(rest), fanouts, replace=replace).sample(seeds, 5)
    assert listed(found) == listed(expected)


def test_a_reverse_is_found_by_its_name_or_else_by_its_types():
    buys, views = ("user", "buys", "item"), ("user", "views", "item")
    bought, viewed = ("item", "bought_by", "user"), ("item", "rev_views", "user")
    relations = [buys, views, bought, viewed]
    assert [reverses(name, relations) for name in relations] == [
        [bought],
        [viewed],
        [buys],
        [views],
    ]


def test_a_topology_shares_its_edges_and_keeps_no_permutation():
    data = random_graph()
    topology = Topology.from_edges({None: data.edge_index}, {None: 40}, {None: data.edge_weight})
    relation, order = topology.relations[None], data.edge_index[1].argsort(stable=True)
    assert relation.edge_id is None
    assert topology.adjacency().col is relation.col
    for each in topology, pickle.loads(pickle.dumps(topology)):
        assert torch.equal(each.adjacency().edge_index(), data.edge_index[:, order])
        assert torch.equal(each.adjacency().weight, data.edge_weight[order])
