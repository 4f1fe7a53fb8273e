import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn
from torch.nn.utils import prune
from torch_geometric import EdgeIndex
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor

import pyg_sage_ext as ext
from tests.nn.common import F64, assert_same, random_graph


def lstm_layer(*arguments, path="fused", **options):
    """In evaluation mode. A hook leads through propagate, and one on the LSTM through torch's."""
    conv = ext.LSTMSAGEConv(*arguments, **options).double().eval()
    if path == "propagate":
        conv.register_message_forward_hook(lambda *_: None)
    if path == "module":
        conv.lstm.register_forward_hook(lambda *_: None)
    return conv


each_path = pytest.mark.parametrize("path", ["fused", "propagate", "module"])


def node_by_node(conv, x, edge_index, weight=None):
    """torch's LSTM on each target's own messages."""
    source, target = x if isinstance(x, tuple) else (x, x)
    messages = source[edge_index[0]] * (1 if weight is None else weight[:, None])
    states = []
    for node in range(len(target)):
        own = messages[edge_index[1] == node]
        with torch.backends.cudnn.flags(enabled=False):  # which has no backward in evaluation
            states.append(
                conv.lstm(own)[0][-1] if len(own) else x[0].new_zeros(conv.lstm.hidden_size)
            )
    out = conv.lin_l(torch.stack(states))
    out = out + conv.lin_r(target) if conv.root_weight else out
    out = out if conv._sage_act is None else conv._sage_act(out)
    return F.normalize(out) if conv.normalize else out


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("hidden", [None, 19])
def test_layer_equals_torchs_lstm_run_node_by_node(backend, device, weighted, hidden):
    x, edge_index = (part.to(device) for part in random_graph())
    weight = torch.randn(40, dtype=F64, device=device, requires_grad=True) if weighted else None
    conv = lstm_layer(5, 4, lstm_channels=hidden, act="relu", normalize=True).to(device)
    inputs = [x.requires_grad_(), *conv.parameters(), *[weight] * weighted]
    expected = node_by_node(conv, x, edge_index, weight)
    assert_same(conv(x, edge_index, None, weight), expected, inputs)
    with torch.no_grad():
        torch.testing.assert_close(conv(x, edge_index.int(), None, weight), expected)


@each_path
@pytest.mark.parametrize("root_weight", [False, True])
def test_sources_and_targets_may_differ(path, root_weight):
    x = tuple(torch.randn(*shape, dtype=F64, requires_grad=True) for shape in [(9, 5), (4, 2)])
    edge_index = torch.stack([torch.randint(9, (20,)), torch.randint(3, (20,))])
    weight = torch.randn(20, dtype=F64, requires_grad=True)
    conv = lstm_layer((5, 2), 3, path=path, root_weight=root_weight)
    expected = node_by_node(conv, x, edge_index, weight)
    assert_same(conv(x, edge_index, None, weight), expected, [*x, weight, *conv.parameters()])
    if not root_weight:
        torch.testing.assert_close(conv((x[0], None), edge_index, (9, 4), weight), expected)


def test_unsorted_edges_are_read_as_after_a_stable_sort_by_target():
    x, conv = torch.randn(3, 4, dtype=F64), lstm_layer(4, 4)
    out = conv(x, torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]]))
    assert torch.equal(out, conv(x, torch.tensor([[1, 0, 2, 1], [0, 1, 1, 2]])))
    assert not torch.allclose(out[1], conv(x, torch.tensor([[1, 2, 0, 1], [0, 1, 1, 2]]))[1])


def test_a_hub_elsewhere_changes_no_other_node():
    (x, edge_index), conv = random_graph(), lstm_layer(5, 4)
    hub = torch.stack([torch.randint(12, (100,)), torch.full((100,), 11)])
    with_hub = conv(x, torch.cat([hub, edge_index], dim=1))
    torch.testing.assert_close(with_hub[:11], conv(x, edge_index)[:11])


def test_layer_agrees_with_pygs_where_that_pads_nothing():
    x, theirs = torch.randn(6, 5, dtype=F64), torch_geometric.nn.SAGEConv(5, 3, "lstm").double()
    edge_index = torch.stack([torch.randint(6, (18,)), torch.arange(18) // 3])
    ours, state = lstm_layer(5, 3), theirs.state_dict()
    ours.load_state_dict({name.removeprefix("aggr_module."): state[name] for name in state})
    torch.testing.assert_close(ours(x, edge_index), theirs(x, edge_index))


@each_path
@pytest.mark.parametrize("nodes", [0, 3])
@pytest.mark.parametrize("training", [False, True])
def test_without_edges_the_state_is_zero_and_so_is_every_gradient(
    backend, device, path, nodes, training
):
    conv = lstm_layer(2, 3, path=path, root_weight=False, bias=False).to(device).train(training)
    x = torch.randn(nodes, 2, dtype=F64, device=device)
    out = conv(x, torch.zeros(2, 0, dtype=torch.long, device=device))
    out.sum().backward()
    assert out.shape == (nodes, 3) and not out.any()
    assert not any(parameter.grad.any() for parameter in conv.parameters())


def test_training_draws_every_order_of_each_targets_own_edges_equally_often(backend, device):
    conv = lstm_layer(2, 1, root_weight=False).to(device)
    x = torch.randn(6, 2, dtype=F64, device=device)
    weight = torch.rand(6, dtype=F64, device=device) + 1

    def states(sources):  # three edges to each target
        edge_index = torch.stack([sources, torch.arange(len(sources), device=device) // 3])
        return conv((x, None), edge_index, (6, len(sources) // 3), weight[sources])

    orders = torch.tensor(list(itertools.permutations(range(3))), device=device).view(-1)
    possible = states(torch.cat([orders, orders + 3]))
    conv.train()
    distance, order = (states(torch.arange(1800, device=device) % 6) - possible.T).abs().min(1)
    assert distance.max() < 1e-12 and torch.equal(order.cpu() // 6, torch.arange(600) % 2)
    assert (order.bincount(minlength=12) - 50).abs().max() < 26  # four standard deviations


def test_shuffling_follows_the_seed_on_every_path():
    x, edge_index = random_graph()

    def run(path, seed):
        torch.manual_seed(0)
        conv = lstm_layer(5, 4, path=path).train()
        torch.manual_seed(seed)
        out = conv(x, edge_index)
        return out, *torch.autograd.grad(out.square().sum(), list(conv.parameters()))

    first = run("fused", 1)
    torch.testing.assert_close(run("fused", 1), first, rtol=0, atol=0)
    assert not torch.allclose(run("fused", 2)[0], first[0])
    for path in ("propagate", "module"):
        torch.testing.assert_close(run(path, 1), first)


@each_path
def test_batched_features_give_each_items_result(path):
    (_, edge_index), conv = random_graph(), lstm_layer(5, 4, path=path)
    x, weight = torch.randn(2, 3, 12, 5, dtype=F64, requires_grad=True), torch.rand(40, dtype=F64)
    items = [node_by_node(conv, item, edge_index, weight) for item in x.flatten(0, 1)]
    expected = torch.stack(items).unflatten(0, (2, 3))
    assert_same(conv(x, edge_index, None, weight), expected, [x, *conv.parameters()])


@each_path
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_sparse_features_give_what_their_dense_copy_gives(path, layout):
    (x, edge_index), conv = random_graph(), lstm_layer(5, 4, path=path)
    x = x.relu()
    got = conv(x.to_sparse(layout=layout), edge_index)
    assert_same(got, node_by_node(conv, x, edge_index), conv.parameters())


@each_path
def test_sparse_adjacency_is_read_by_rising_source(path):
    matrix = torch.randn(4, 9, dtype=F64).relu()
    x, conv = torch.randn(9, 5, dtype=F64), lstm_layer(5, 4, path=path, root_weight=False)
    edge_index, pair = matrix.nonzero().T.flip(0), (x, x[:4])
    expected = node_by_node(conv, pair, edge_index, matrix[matrix > 0])
    for layout in (torch.sparse_csr, torch.sparse_coo, torch.sparse_csc):
        torch.testing.assert_close(conv((x, None), matrix.to_sparse(layout=layout)), expected)
    unweighted = [EdgeIndex(edge_index.contiguous(), sparse_size=(9, 4), sort_order="col")]
    for edges in unweighted + ([SparseTensor.from_dense(matrix)] if WITH_TORCH_SPARSE else []):
        torch.testing.assert_close(conv((x, None), edges), node_by_node(conv, pair, edge_index))


def test_explainers_edge_mask_acts_as_a_weight():
    (x, edge_index), conv = random_graph(), lstm_layer(5, 4)
    mask = torch.rand(40, dtype=F64, requires_grad=True)
    set_masks(conv, mask, edge_index, apply_sigmoid=False)
    assert_same(conv(x, edge_index), node_by_node(conv, x, edge_index, mask), [mask])
    clear_masks(conv)
    torch.testing.assert_close(conv(x, edge_index), node_by_node(conv, x, edge_index))


def test_pruned_or_replaced_lstm_is_honoured():
    (x, edge_index), pruned, stacked = random_graph(), lstm_layer(5, 4), lstm_layer(5, 4)
    prune.l1_unstructured(pruned.lstm, "weight_hh_l0", 0.5)
    with torch.no_grad():
        pruned.lstm.weight_hh_l0_orig.mul_(2)  # as an optimiser would
    stacked.lstm = torch.nn.LSTM(5, 5, num_layers=2, bias=False).double()
    for conv in (pruned, stacked):
        assert_same(conv(x, edge_index), node_by_node(conv, x, edge_index), conv.parameters())


@pytest.mark.parametrize("path", ["fused", "propagate"])
@pytest.mark.parametrize("hidden", [None, 7])
def test_lazy_layer_takes_its_width_from_input_or_state(path, hidden):
    (x, edge_index), conv = random_graph(), lstm_layer(-1, 3, path=path, lstm_channels=hidden)
    other, held = copy.deepcopy(conv), list(conv.parameters())
    copy.deepcopy(conv).load_state_dict(conv.state_dict())
    out = conv(x, edge_index)
    assert type(conv.lstm) is torch.nn.LSTM and conv.lstm.hidden_size == (hidden or 5)
    assert_same(out, node_by_node(conv, x, edge_index), held)
    for loaded in (other, lstm_layer(5, 3, lstm_channels=hidden)):
        loaded.load_state_dict(conv.state_dict())
        torch.testing.assert_close(loaded(x, edge_index), out)
        torch.testing.assert_close(node_by_node(loaded, x, edge_index), out)


def test_second_derivatives_are_right():
    (x, edge_index), conv = random_graph(5, 9, 2), lstm_layer(2, 2)
    names = [name for name, _ in conv.named_parameters()]

    def run(x, weight, *values):
        state = dict(zip(names, values, strict=True))
        return torch.func.functional_call(conv, state, (x, edge_index, None, weight))

    inputs = [x, torch.rand(9, dtype=F64), *conv.parameters()]
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)
    grads = [
        torch.autograd.grad(run(*inputs).sum(), inputs, create_graph=on) for on in (True, False)
    ]
    torch.testing.assert_close(*grads)


def test_function_transforms_give_eagers_values():
    (x, edge_index), conv = random_graph(), lstm_layer(5, 4)
    (expected,) = torch.autograd.grad(conv(x.requires_grad_(), edge_index).sum(), x)
    torch.testing.assert_close(torch.func.grad(lambda x: conv(x, edge_index).sum())(x), expected)
    both = torch.stack([x, -x])
    torch.testing.assert_close(
        torch.vmap(lambda x: conv(x, edge_index))(both), conv(both, edge_index)
    )


def test_function_transforms_shuffle_as_eager_mode_does():
    (x, edge_index), conv = random_graph(), lstm_layer(5, 4).train()
    torch.manual_seed(1)
    out, _ = torch.func.vjp(lambda x: conv(x, edge_index), x)
    torch.manual_seed(1)
    torch.testing.assert_close(out, conv(x, edge_index))


@pytest.mark.parametrize("path", ["fused", "propagate"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_narrow_floats_keep_their_type_and_stay_close(path, dtype, autocast):
    (x, edge_index), exact = random_graph(), lstm_layer(5, 4, path=path)
    conv = copy.deepcopy(exact).to(torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        out = conv(x.to(conv.lin_l.weight.dtype), edge_index)
        out.sum().backward()
    expected = exact(x, edge_index)
    expected.sum().backward()
    assert out.dtype == dtype
    grads = [(a.grad, b.grad) for a, b in zip(conv.parameters(), exact.parameters(), strict=True)]
    for got, wanted in [(out, expected), *grads]:
        assert (got - wanted).norm() < 2 * torch.finfo(dtype).eps * wanted.norm()


def test_compiled_layer_gives_eagers_values_on_graphs_of_any_size():
    conv = lstm_layer(5, 4)
    compiled = torch.compile(conv, backend="aot_eager", dynamic=True)
    for nodes, edges in [(12, 40), (20, 33)]:
        x, edge_index = random_graph(nodes, edges)
        assert_same(compiled(x, edge_index), conv(x, edge_index), conv.parameters())
    torch.compiler.reset()  # all layers share one forward, and this one breaks its graph


@pytest.mark.parametrize(
    "record",
    [
        lambda module, _: torch.jit.script(module),
        torch.jit.trace,
        functools.partial(torch.export.export, strict=False),
    ],
)
def test_recording_the_layer_is_refused_with_the_reason(record):
    for module in (lstm_layer(5, 4), ext.GraphSAGE(5, 4, 2, variant="lstm").double()):
        with pytest.raises(NotImplementedError, match="number of steps depends on the graph"):
            record(module, random_graph())


@pytest.mark.parametrize("path", ["fused", "propagate"])
def test_bad_arguments_are_named(path):
    x, edge_index = random_graph()
    with pytest.raises(ValueError, match="5 columns, but the layer takes 4"):
        lstm_layer(4, 2, path=path)(x, edge_index)
    with pytest.raises(IndexError, match="but x has 3 rows"):
        lstm_layer(5, 2, path=path)(x[:3], edge_index)
    with pytest.raises(ValueError, match="lstm_channels must be at least 1"):
        lstm_layer(5, 2, lstm_channels=0)


@pytest.mark.parametrize(
    "names", [["weight_ih_l0"], ["weight_hh_l0"], ["bias_ih_l0", "bias_hh_l0"]]
)
def test_weights_of_the_wrong_shape_never_reach_a_kernel(names):
    conv = lstm_layer(5, 2)
    for name in names:
        getattr(conv.lstm, name).data = getattr(conv.lstm, name).data[:8]
    with pytest.raises(RuntimeError, match="must match"):
        conv(*random_graph())
