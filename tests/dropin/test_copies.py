"""Copying, saving and accelerating models."""

import copy
import io
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import pyg_sage_ext as ext
from tests.dropin.common import (
    FUSED,
    PROPAGATE,
    assert_as_pyg,
    each_variant,
    joined,
    layers,
    models,
    simple_graph,
    takes,
)
from tests.dropin.test_containers import BUILDERS, METADATA, hetero_graph
from tests.nn.common import F64


def through_a_file(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def pickled(module):
    return pickle.loads(pickle.dumps(module))


each_copier = pytest.mark.parametrize("copier", [copy.deepcopy, pickled, through_a_file])


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_package_that_names_only_pygs_modules_takes_our_model():
    file, (ours, theirs) = io.BytesIO(), models(5, 6, 2)
    with torch.package.PackageExporter(file) as exporter:
        exporter.extern(["torch_geometric.**", "_operator"])
        exporter.save_pickle("models", "model", ours)
    loaded = torch.package.PackageImporter(io.BytesIO(file.getvalue())).load_pickle(
        "models", "model"
    )
    assert_as_pyg((loaded, theirs), FUSED, *simple_graph())


@each_copier
@each_variant
@pytest.mark.parametrize("recipe", ["pyg", "paper", "authors"])
def test_copy_of_a_used_model_is_fused_equal_and_its_own(copier, variant, recipe):
    x, edge_index = simple_graph()
    net = ext.GraphSAGE(5, 6, 2, 3, variant=variant, recipe=recipe).double().eval()
    set_masks(net, torch.ones(edge_index.size(1)), edge_index)
    clear_masks(net)
    expected, other = net(x, edge_index), copier(net)
    net.reset_parameters()
    with takes(FUSED):
        assert torch.equal(other(x, edge_index), expected)


@each_copier
@each_variant
def test_copy_of_a_lazy_model_takes_its_own_width(copier, variant):
    net = ext.GraphSAGE(-1, 6, 2, variant=variant)
    for module, width in [(copier(net), 3), (net, 7)]:
        assert module.double()(*simple_graph(width=width)).shape == (12, 6)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("is_hetero", [False, True])
def test_accelerate_keeps_modules_parameters_and_numbers(name, is_hetero):
    net, inputs = BUILDERS[name](pyg), hetero_graph() if is_hetero else simple_graph()
    net = (pyg.to_hetero(net, METADATA) if is_hetero else net).double().eval()
    expected, parts = joined(net(*inputs)), [*net.modules(), *net.parameters()]
    assert ext.accelerate(net) is net
    assert list(map(id, parts)) == list(map(id, [*net.modules(), *net.parameters()]))
    with takes(FUSED):
        torch.testing.assert_close(joined(net(*inputs)), expected)


def test_accelerate_keeps_ties_hooks_and_a_running_optimiser_valid():
    (x, edge_index), nets = simple_graph(), [models(5, 5, 3)[1] for _ in range(2)]
    for net in nets:
        net.convs[2] = net.convs[1]
        net.convs[0].lin_r.weight = net.convs[1].lin_l.weight
        net.convs[0].lin_l.bias.requires_grad_(False)
        net.convs[0].register_forward_hook(lambda module, inputs, out: 2 * out)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
        for step in range(4):
            if step == 2 and net is nets[0]:
                ext.accelerate(net)
            optimizer.zero_grad()
            net(x, edge_index).square().sum().backward()
            optimizer.step()
    assert [type(net.convs[2]) for net in nets] == [ext.SAGEConv, pyg.SAGEConv]
    torch.testing.assert_close(*(net.state_dict() for net in nets))


def test_accelerate_keeps_a_message_hook_and_its_handle():
    (x, edge_index), pair = simple_graph(), [layers(5, 4)[1] for _ in range(2)]
    handles = [conv.register_message_forward_hook(lambda *given: given[2].sin()) for conv in pair]
    ext.accelerate(pair[0])
    assert_as_pyg(pair, PROPAGATE, x, edge_index)
    for handle in handles:
        handle.remove()
    assert_as_pyg(pair, FUSED, x, edge_index)


def test_accelerate_may_come_during_or_after_an_explanation():
    (x, edge_index), pair = simple_graph(), [layers(5, 4)[1] for _ in range(2)]
    mask, after = torch.rand(edge_index.size(1), dtype=F64), layers(5, 4)[1]
    for conv in (*pair, after):
        set_masks(conv, mask, edge_index)
    ext.accelerate(pair[0])
    assert_as_pyg(pair, PROPAGATE, x, edge_index)
    for conv in (*pair, after):
        clear_masks(conv)
    assert_as_pyg(pair, FUSED, x, edge_index)
    assert_as_pyg((ext.accelerate(after), pair[1]), FUSED, x, edge_index)


@each_copier
def test_accelerated_lazy_model_can_be_copied_and_accelerated_again(copier):
    ours = ext.accelerate(copier(ext.accelerate(models(-1, 6, 2)[1]))).double()
    theirs = models(-1, 6, 2)[1]
    assert_as_pyg((ours, theirs), FUSED, *simple_graph())


def test_accelerate_leaves_subclasses_and_users_attributes_alone():
    class Mine(pyg.SAGEConv):
        pass

    pair = [layers(5, 4)[1] for _ in range(2)]
    pair[0].act = torch.nn.Sigmoid()
    modules = ext.accelerate(torch.nn.ModuleList([pair[0], Mine(5, 4), pyg.GraphConv(5, 4)]))
    assert list(map(type, modules)) == [ext.SAGEConv, Mine, pyg.GraphConv]
    assert_as_pyg(pair, FUSED, *simple_graph())


def test_accelerate_takes_only_a_module():
    with pytest.raises(TypeError, match="not a OrderedDict"):
        ext.accelerate(pyg.SAGEConv(2, 2).state_dict())
