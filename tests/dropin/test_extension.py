"""Hooks, subclasses, patches and wrapped weights: all that users attach to PyG's layer."""

import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn.utils import parametrizations, prune
from torch_geometric.data import Data
from torch_geometric.utils import to_torch_csr_tensor

import pyg_sage_ext as ext
from tests.dropin.common import (
    FUSED,
    PROPAGATE,
    assert_as_pyg,
    each_variant,
    from_both,
    layers,
    models,
    simple_graph,
    slow,
    takes,
)
from tests.nn.common import assert_same, layer


def doubled(module, inputs, output):
    return 2 * output


def doubled_sources(module, inputs):
    """For any of PyG's pre-hooks, whose last input is a dict of arguments."""
    *others, named = inputs
    changed = {
        name: (2 * value[0], value[1]) if name == "x" else 2 * value
        for name, value in named.items()
        if name in ("x", "x_j")
    }
    changed |= {"index": named["index"].flip(0)} if "index" in named else {}
    return *others, named | changed


@pytest.mark.parametrize("step", ["propagate", "message", "aggregate", "message_and_aggregate"])
@pytest.mark.parametrize(("when", "hook"), [("", doubled), ("pre_", doubled_sources)])
def test_hooks_on_pygs_steps_act_until_removed(step, when, hook):
    (x, edges), pair = simple_graph(), models(5, 6, 2)
    if step == "message_and_aggregate":
        edges = to_torch_csr_tensor(edges.flip(0), size=(12, 12)).double()
    before = pair[0](x, edges)
    handles = [getattr(n.convs[1], f"register_{step}_forward_{when}hook")(hook) for n in pair]
    assert_as_pyg(pair, PROPAGATE, x, edges, inputs=[x])
    assert not torch.allclose(pair[0](x, edges), before)
    handles[0].remove()
    with takes(FUSED):
        assert torch.equal(pair[0](x, edges), before)


@pytest.mark.parametrize(
    "name",
    ["convs.0", "convs.0.lin", "convs.0.lin_l", "convs.1.lin_r", "norms.0", "act", "dropout"],
)
def test_hooks_on_modules_see_pygs_tensors_and_stay_fused(name):
    (x, edge_index), pair = simple_graph(), models(5, 3, 2, project=True)
    seen = [], []
    for net, log in zip(pair, seen, strict=True):
        module = net.get_submodule(name)
        module.register_forward_pre_hook(lambda _, inputs, log=log: log.append(inputs[0].clone()))
        module.register_forward_hook(doubled)
        module.register_full_backward_hook(lambda _, __, grads, log=log: log.append(grads[0]))
    assert_as_pyg(pair, FUSED, x, edge_index, inputs=[x])
    assert len(seen[0]) == 2
    torch.testing.assert_close(*seen)


def test_hook_on_the_aggregation_module_acts():
    (x, edge_index), pair = simple_graph(), layers(5, 4, "add")
    for conv in pair:
        conv.aggr_module.register_forward_hook(doubled)
    assert_as_pyg(pair, PROPAGATE, x, edge_index, inputs=[x])
    matrix = to_torch_csr_tensor(edge_index.flip(0), size=(12, 12)).double()
    assert_as_pyg(pair, PROPAGATE, x, matrix, inputs=[x])


def test_global_hook_sees_the_modules_that_pygs_model_calls():
    (x, edge_index), calls = simple_graph(), []
    for net in models(5, 6, 2):
        calls.append([])
        with torch.nn.modules.module.register_module_forward_hook(
            lambda module, *_: calls[-1].append(type(module).__name__)
        ):
            net(x, edge_index)
    assert calls[0] == calls[1]


def test_hooks_act_in_forward_batch_and_inference():
    (x, edge_index), net = simple_graph(), models(5, 6, 2)[0].eval()
    net.convs[0].register_forward_hook(doubled)
    net.convs[1].register_message_forward_hook(doubled)
    data, expected = Data(x.detach(), edge_index), net(x, edge_index)
    batch = next(iter(ext.NeighborLoader(data, [-1, -1], batch_size=3)))
    torch.testing.assert_close(net.forward_batch(batch), expected[:3])
    torch.testing.assert_close(net.inference(ext.NeighborLoader(data, [-1])), expected)


class Differences:
    def message(self, x_i, x_j):
        return x_j - 0.5 * x_i


class Summed:
    def aggregate(self, inputs, index, dim_size):
        return pyg.SumAggregation()(inputs, index, dim_size=dim_size)


class Squashed:
    def update(self, inputs):
        return inputs.tanh()


def squares(self, x_j):
    return x_j.square()


@pytest.mark.parametrize("step", [Differences, Summed, Squashed])
def test_subclass_that_overrides_a_step_gives_pygs_numbers(step):
    def build(library):
        class Mine(step, library.SAGEConv):
            pass

        Mine.__name__ += step.__name__ + library.__name__[:3]  # PyG keeps its code by this name
        return Mine(5, 4)

    layers(5, 4)  # PyG has now generated propagate for both parents
    x, edge_index = simple_graph()
    assert_as_pyg(from_both(build), PROPAGATE, x, edge_index, inputs=[x])


class WithEdgeFeatures:
    def forward(self, x, edge_index, edge_attr):
        # propagate_type: (x: Tensor, edge_attr: Tensor)
        return self.lin_l(self.propagate(edge_index, x=x, edge_attr=edge_attr))

    def message(self, x_j, edge_attr):
        return x_j + edge_attr


class OursWithEdgeFeatures(WithEdgeFeatures, ext.SAGEConv):
    pass


class TheirsWithEdgeFeatures(WithEdgeFeatures, pyg.SAGEConv):
    pass


def test_subclass_may_propagate_its_own_arguments():
    kinds = {ext: OursWithEdgeFeatures, pyg: TheirsWithEdgeFeatures}
    x, edge_index = simple_graph()
    edge_attr = torch.randn(edge_index.size(1), 5, dtype=x.dtype)
    assert_as_pyg(from_both(lambda nn: kinds[nn](5, 4)), PROPAGATE, x, edge_index, edge_attr)


def test_subclass_keeps_its_own_act_and_lin_and_stays_fused():
    def build(library):
        class Block(library.SAGEConv):
            def __init__(self):
                super().__init__(5, 4)
                self.act, self.lin = torch.nn.Sigmoid(), torch.nn.Sequential(pyg.Linear(-1, 2))
                self.reset_parameters()

            def forward(self, x, edge_index):
                return self.lin(self.act(super().forward(x, edge_index)))

        return Block()

    assert_as_pyg(from_both(build), FUSED, *simple_graph())


@pytest.mark.parametrize("where", ["instance", "class", "PyG's class"])
def test_message_patched_after_first_use_acts(where, monkeypatch):
    (x, edge_index), pair = simple_graph(), models(5, 6, 2)
    assert_as_pyg(pair, FUSED, x, edge_index)
    for conv in (net.convs[0] for net in pair):
        if where == "instance":
            conv.message = types.MethodType(squares, conv)
        else:
            monkeypatch.setattr(
                type(conv) if where == "class" else pyg.SAGEConv, "message", squares
            )
    assert_as_pyg(pair, PROPAGATE, x, edge_index, inputs=[x])


@pytest.mark.parametrize("name", ["propagate", "forward"])
def test_wrapped_method_is_called(name):
    (x, edge_index), pair = simple_graph(), models(5, 6, 2)
    for conv in (net.convs[0] for net in pair):
        method = getattr(conv, name)
        setattr(conv, name, lambda *args, method=method, **named: 2 * method(*args, **named))
    assert_as_pyg(pair, PROPAGATE if name == "propagate" else FUSED, x, edge_index, inputs=[x])


class Adapted(torch.nn.Module):
    """A low-rank adapter that exposes its base's weight, as such libraries do."""

    def __init__(self, base):
        super().__init__()
        self.base, (rows, columns) = base, base.weight.shape
        self.down, self.up = torch.nn.Linear(columns, 2), torch.nn.Linear(2, rows)

    weight = property(lambda self: self.base.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


WRAPPERS = {
    "pruned": lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
    "pruned bias": lambda linear: linear if linear.bias is None else prune.identity(linear, "bias"),
    "parametrised": parametrizations.weight_norm,
    "adapted": Adapted,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ["lin", "lin_l", "lin_r"])
def test_wrapped_linear_trains_as_in_pyg_and_stays_fused(wrapper, name):
    def build(library):
        conv = library.SAGEConv(5, 2, project=True, normalize=True)
        setattr(conv, name, WRAPPERS[wrapper](getattr(conv, name)))
        return conv

    (x, edge_index), pair = simple_graph(), from_both(build)
    for conv in pair:
        conv(x, edge_index)[:, 0].sum().backward()
        torch.optim.SGD(conv.parameters(), lr=0.5).step()
    assert_as_pyg(pair, FUSED, x, edge_index, inputs=[x])


@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize("tied", [False, True])
def test_bias_of_a_replaced_or_tied_root_weight_counts(aggr, tied):
    def build(library):
        net = library.GraphSAGE(5, 8, 2, 2, aggr=aggr).eval()
        for conv in net.convs:
            conv.lin_r = conv.lin_l if tied else pyg.Linear(conv.in_channels, conv.out_channels)
        return net

    (x, edge_index), pair = simple_graph(), from_both(build)
    assert_as_pyg(pair, FUSED, x, edge_index, inputs=[x])
    data, expected = Data(x, edge_index, batch_size=3), pair[1](x, edge_index)
    torch.testing.assert_close(pair[0].forward_batch(data), expected[:3])
    torch.testing.assert_close(pair[0].inference(ext.NeighborLoader(data, [-1])), expected)


@each_variant
def test_pruning_reaches_forward_batch(variant):
    (x, edge_index), net = simple_graph(), ext.GraphSAGE(5, 6, 2, variant=variant).double().eval()
    for module in net.modules():
        if isinstance(module, pyg.Linear):
            prune.l1_unstructured(module, "weight", 0.5)
            module.weight_orig.data *= 3  # `weight` is stale until the module is called
    batch = Data(x, edge_index, batch_size=3)
    with takes(FUSED):
        got = net.forward_batch(batch)
    assert_same(got, net(x, edge_index)[:3], net.parameters())


@each_variant
def test_activation_may_have_parameters(variant):
    (x, edge_index), act = simple_graph(), torch.nn.PReLU(init=0.3)
    conv, plain = layer(variant, 5, 4, act=act).eval(), layer(variant, 5, 4).eval()
    plain.load_state_dict(conv.state_dict(), strict=False)
    assert any(parameter is act.weight for parameter in conv.parameters())
    assert_same(conv(x, edge_index), act(plain(x, edge_index)), [x, act.weight])


@pytest.mark.parametrize(
    "order", ["pyg ours accelerated", "ours pyg", slow("accelerated ours pyg")]
)
def test_first_layer_built_in_a_process_does_not_decide_for_the_others(order):
    command = [sys.executable, "-m", "tests.dropin.first_layer", *order.split()]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
