import pytest
import torch
import torch_geometric.nn as pyg

import pyg_sage_ext as ext
from pyg_sage_ext.nn.inference import infer_typed
from pyg_sage_ext.nn.plans import run_minibatch
from pyg_sage_ext.nn.recipes import VARIANTS
from pyg_sage_ext.nn.typed_model import TypedGraphSAGE
from pyg_sage_ext.sampling.sampler import Sampler
from pyg_sage_ext.sampling.topology import Topology
from tests.nn.common import F64, assert_same, layer
from tests.nn.deferred.common import (
    CITES,
    SEEDS,
    WORKS,
    WRITES,
    WRITTEN,
    batch_of,
    graph,
    typed_graph,
)
from tests.nn.deferred.common import WIDTH as W

each_variant = pytest.mark.parametrize("variant", VARIANTS)


def through(convs, x, edges, **options):
    for conv, each in zip(convs, edges, strict=True):
        out = conv(x, each, **options)
        x = x[: len(out)] + out.relu()
    return x


@each_variant
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("subgraph_type", ["directional", "induced", "bidirectional"])
def test_blocks_give_the_seeds_with_the_batchs_weights(variant, hooked, subgraph_type):
    batch = batch_of(graph(), subgraph_type=subgraph_type)
    convs = torch.nn.ModuleList(layer(variant, W, W) for _ in range(2)).eval()
    for conv in convs if hooked else ():
        conv.register_message_forward_hook(lambda *_: None)
    x, weight = batch.x.requires_grad_(), torch.rand(batch.num_edges, dtype=F64).requires_grad_()
    got = through(convs, x, ext.to_blocks(batch), edge_weight=weight)
    expected = through(convs, x, [batch.edge_index] * 2, edge_weight=weight)[:SEEDS]
    assert_same(got, expected, [x, weight, *convs.parameters()])


def test_blocks_end_where_the_hops_do():
    batch = batch_of(graph(), [3, 2, 2])
    ends = torch.tensor(batch.num_sampled_nodes).cumsum(0).tolist()
    blocks = ext.to_blocks(batch)
    assert [block.num_targets for block in blocks] == ends[2::-1]
    assert [block.num_sources for block in blocks] == ends[:0:-1]
    assert [block.num_targets for block in ext.to_blocks(batch, 5)] == [ends[3]] * 2 + ends[2::-1]


def test_resampled_blocks_are_each_layers_own_draw():
    data = graph()
    data.edge_weight = torch.rand(data.num_edges, dtype=F64)
    batch, model = batch_of(data, resample=True), ext.GraphSAGE(W, W, 2, act=None).double()
    x = batch.x
    for conv, block in zip(model.convs, ext.to_blocks(batch), strict=True):
        x = conv(x, block, edge_weight=batch.edge_weight)
    torch.testing.assert_close(x, model.forward_batch(batch))


@each_variant
@pytest.mark.parametrize("seeds", ["nodes", "binary", "triplet"])
def test_hetero_conv_takes_a_dict_of_blocks(variant, seeds):
    data = typed_graph()
    if seeds == "nodes":
        batch, wanted = batch_of(data), {"paper": SEEDS}
    else:
        data[CITES].edge_label_index = data[CITES].edge_index  # as a split leaves it
        options = {"batch_size": 3, "neg_sampling": {"mode": seeds, "amount": 2}}
        batch = next(iter(ext.LinkNeighborLoader(data, [2, 2], WRITES, **options)))
        wanted = {kind: batch[kind].num_sampled_nodes[0] for kind in ("author", "paper")}
    convs = [{name: layer(variant, W, W).eval() for name in data.edge_types} for _ in range(2)]
    got = expected = batch.x_dict
    for conv, blocks in zip(map(pyg.HeteroConv, convs), ext.to_blocks(batch), strict=True):
        got, expected = conv(got, blocks), conv(expected, batch.edge_index_dict)
    torch.testing.assert_close(got, {kind: expected[kind][:n] for kind, n in wanted.items()})


def test_bad_use_of_blocks_is_named():
    batch, conv = batch_of(graph()), layer("mean", W, W)
    first, last = ext.to_blocks(batch)
    with pytest.raises(ValueError, match=f"x has {SEEDS} rows, but the block reads"):
        conv(conv(batch.x, last), first)
    with pytest.raises(ValueError, match=f"edge_index has {batch.num_edges} edges"):
        conv(batch.x, last, edge_weight=torch.ones(3))
    with pytest.raises(ValueError, match="needs that flow"):
        layer("mean", W, W, flow="target_to_source")(batch.x, first)
    with pytest.raises(ValueError, match="no batch_size"):
        ext.to_blocks(graph())
    batch.edge_index[0, 0] = batch.num_nodes
    with pytest.raises(IndexError, match=r"edge_index\[0, 0\]"):
        ext.to_blocks(batch)


@each_variant
@pytest.mark.filterwarnings("ignore:There exist node")
def test_typed_model_gives_its_formula_on_batches_and_layer_by_layer(variant):
    data = typed_graph([WRITES, WRITTEN, CITES, WORKS])  # nothing leads into a school
    widths, options = dict.fromkeys(data.node_types, W), {"variant": variant, "layer_norm": True}
    model = TypedGraphSAGE(widths, data.edge_types, 8, 3, 2, **options).double().eval()
    x = data.x_dict
    for stage in model._sage_stack().stages:
        out = pyg.HeteroConv(stage.convs)(x, data.edge_index_dict)
        x = out | {kind: linear(x[kind]) for kind, linear in stage.linears.items()}
        x |= {kind: after.norm(x[kind]).relu() for kind, after in stage.after.items()}
    seeds = {"paper": torch.tensor([7, 3, 150]), "school": torch.tensor([4])}
    expected = {kind: x[kind][nodes] for kind, nodes in seeds.items()}
    topology = Topology.of(data)
    batch = Sampler(topology, [-1] * 3).sample(seeds, 0)
    torch.testing.assert_close(run_minibatch(model, batch, data.x_dict), expected)
    got = infer_typed(model, data.x_dict, topology.adjacencies(), seeds, batch_size=16)
    torch.testing.assert_close(got, expected)
    everything = infer_typed(model, data.x_dict, topology.adjacencies(), dict.fromkeys(x))
    torch.testing.assert_close(everything, x)
