import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch_geometric import EdgeIndex
from torch_geometric.utils import scatter

from pyg_sage_ext import aggregate
from tests.nn.common import F64, assert_same

REDUCTIONS = ["sum", "mean", "max", "min"]
each_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)
X, EDGES = torch.tensor([[1.0], [3.0], [10.0]]), torch.tensor([[0, 1], [2, 2]])


def problem(device="cpu", lead=()):
    """Seven sources and five targets, of which the last has no edges. No two messages tie."""
    x = torch.randn(*lead, 7, 3, dtype=F64, device=device, requires_grad=True)
    edge_index = torch.stack([torch.randint(7, (16,)), torch.randint(4, (16,))]).to(device)
    return x, edge_index, torch.randn(16, dtype=F64, device=device, requires_grad=True)


def by_pyg(x, edge_index, reduce, weight):
    return scatter(x[..., edge_index[0], :] * weight[:, None], edge_index[1], -2, 5, reduce)


@each_reduction
@pytest.mark.parametrize("lead", [(), (2,), (2, 1)], ids=str)
def test_values_and_gradients_are_those_of_a_scatter(backend, device, reduce, lead):
    x, edge_index, weight = problem(device, lead)
    got = aggregate(x, edge_index, reduce, dim_size=5, edge_weight=weight)
    assert_same(got, by_pyg(x, edge_index, reduce, weight), [x, weight])


@each_reduction
def test_unweighted_values_and_gradients_are_those_of_a_scatter(backend, device, reduce):
    x, edge_index, _ = problem(device)
    got = aggregate(x, edge_index, reduce, dim_size=5)
    assert_same(got, by_pyg(x, edge_index, reduce, x.new_ones(16)), [x])


@each_reduction
def test_first_and_second_derivatives_match_differences(backend, device, reduce):
    x, edge_index, weight = problem(device)

    def function(x, weight):
        return aggregate(x, edge_index, reduce, dim_size=5, edge_weight=weight)

    is_quick = backend != "triton" or device.type == "cuda"  # Triton's interpreter is not
    options = {"fast_mode": True, "check_batched_grad": is_quick, "check_undefined_grad": is_quick}
    assert gradcheck(function, (x, weight), check_forward_ad=is_quick, **options)
    assert gradgradcheck(function, (x, weight), check_fwd_over_rev=is_quick, **options)


def test_default_is_the_mean_over_as_many_targets_as_sources(backend, device):
    x, edges = X.to(device), EDGES.to(device)
    assert aggregate(x, edges).tolist() == [[0], [0], [2]]
    for weight in (torch.tensor([1, 3]), torch.tensor([[1.0], [3.0]], dtype=F64)):
        out = aggregate(x, edges, edge_weight=weight.to(device))
        assert (out.tolist(), out.dtype) == ([[0], [0], [5]], torch.float32)


@each_reduction
@pytest.mark.parametrize("shape", [(3, 2), (0, 2), (3, 0)], ids=str)
@pytest.mark.parametrize("targets", [0, 4])
def test_without_edges_values_and_gradients_are_zero(backend, device, reduce, shape, targets):
    x = torch.randn(shape, device=device, requires_grad=True)
    out = aggregate(x, EDGES[:, :0].to(device), reduce, dim_size=targets)
    out.sum().backward()
    assert out.shape == (targets, shape[1]) and not out.any() and not x.grad.any()


@pytest.mark.parametrize(
    ("values", "value", "grad"),
    [
        ([2.0, 2.0], 2, [1, 0, 0]),
        ([0.0, -1.0], 0, [1, 0, 0]),
        ([-torch.inf, -torch.inf], -torch.inf, [1, 0, 0]),
        ([1.0, torch.nan], torch.nan, [0, 1, 0]),
    ],
)
def test_first_best_edge_or_nan_wins_on_every_path(backend, device, values, value, grad):
    x = torch.tensor([*values, 0], device=device).unsqueeze(1).requires_grad_()

    def function(x):
        return aggregate(x, EDGES.to(device), "max")[2, 0]

    eager = torch.autograd.grad(function(x), x)[0], function(x)
    for found, out in (eager, torch.func.grad_and_value(function)(x)):
        assert out.item() == pytest.approx(value, nan_ok=True) and found.view(-1).tolist() == grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_keep_their_dtype_and_are_summed_in_float32(backend, device, dtype):
    x = torch.ones(1, 2, dtype=dtype, device=device)
    edges = torch.zeros(2, 4096, dtype=torch.int32, device=device)
    for out in (
        aggregate(x, edges, "sum"),
        torch.vmap(aggregate, (0, None, None))(x[None], edges, "sum")[0],
    ):
        assert (out.dtype, out.tolist()) == (dtype, [[4096, 4096]])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_matrix_brings_its_size_and_weights(backend, device, layout):
    x = problem(device)[0]
    matrix = torch.randn(5, 7, dtype=F64, device=device).relu()
    assert_same(aggregate(x, matrix.to_sparse(layout=layout), "sum"), matrix @ x, [x])


def test_edge_index_brings_its_size():
    assert aggregate(X, EdgeIndex(EDGES, sparse_size=(3, 5))).shape == (5, 1)


@pytest.mark.parametrize("reduce", ["sum", "min"])
def test_it_compiles_whole(reduce):
    torch.compiler.reset()
    x, edge_index, weight = problem()
    compiled = torch.compile(aggregate, backend="aot_eager", fullgraph=True)
    got = compiled(x, edge_index, reduce, dim_size=5, edge_weight=weight)
    assert_same(got, by_pyg(x, edge_index, reduce, weight), [x, weight])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"reduce": "add"}, ValueError, "Unknown reduce 'add'"),
        ({"x": X.long()}, ValueError, "dense float tensor.*int64"),
        ({"x": X[:, 0]}, ValueError, r"but is .* \[3\]"),
        ({"x": X.to_sparse()}, ValueError, "sparse_coo"),
        ({"x": X.numpy()}, ValueError, "ndarray"),
        ({"edge_index": EDGES.tolist()}, ValueError, "is a list"),
        ({"edge_index": EDGES.float()}, ValueError, "integer type"),
        ({"edge_index": EDGES.bool()}, ValueError, "integer type"),
        ({"edge_index": EDGES[0]}, ValueError, r"shape \[2, edges\]"),
        ({"edge_index": EDGES + 1}, IndexError, r"edge_index\[1, 0\] is 3, but the output has 3"),
        ({"edge_index": EDGES - 1}, IndexError, r"edge_index\[0, 0\] is -1"),
        ({"edge_index": EDGES + 2**32}, IndexError, "is 4294967296"),
        ({"edge_index": EdgeIndex(EDGES, sparse_size=(4, 3))}, ValueError, "3 rows.*expects 4"),
        ({"edge_index": torch.eye(3).to_sparse(), "dim_size": 4}, ValueError, "is 4.*has 3"),
        ({"edge_index": torch.eye(3).to_sparse(), "edge_weight": X}, ValueError, "goes with"),
        ({"edge_index": torch.eye(3)[None].to_sparse()}, ValueError, "two sparse dimensions"),
        ({"edge_index": X[:, 0].to_sparse()}, ValueError, "two sparse dimensions"),
        ({"edge_index": torch.eye(3).to_sparse_bsr(1)}, ValueError, "Use CSR, CSC or COO"),
        ({"dim_size": 2}, IndexError, "is 2, but the output has 2 rows"),
        ({"dim_size": -1}, ValueError, "targets is -1"),
        ({"dim_size": 10**15}, ValueError, "targets is 1000000000000000"),
        ({"dim_size": 3.5}, TypeError, "'float'"),
        ({"edge_weight": torch.ones(3)}, ValueError, "has 2 edges"),
        ({"edge_weight": torch.ones(2, 2)}, ValueError, "one number per edge"),
        ({"edge_weight": [1.0, 2.0]}, ValueError, "is a list"),
        ({"edge_weight": torch.ones(2) * 1j}, ValueError, "must be real"),
        ({"edge_weight": torch.ones(2, device="meta")}, ValueError, "on meta"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        aggregate(**{"x": X, "edge_index": EDGES, **changes})


def test_any_edge_list_gives_its_sum_or_an_index_error(backend, device):
    x, outcomes = torch.randn(6, 2, device=device), set()
    for _ in range(40):
        edges = torch.randint(6, (2, 9), device=device)
        edges[torch.randint(2, ()), torch.randint(9, ())] = torch.randint(-3, 9, ())
        outcomes.add(is_valid := bool(edges.min() >= 0 and edges.max() < 6))
        if is_valid:
            torch.testing.assert_close(
                aggregate(x, edges, "sum"), scatter(x[edges[0]], edges[1], 0, 6)
            )
        else:
            with pytest.raises(IndexError, match="has 6 rows"):
                aggregate(x, edges)
    assert outcomes == {False, True}


def damaged(parts):
    """Pointers, indices and values, of which one has an entry changed, dropped or added."""
    parts, which, how = list(parts), int(torch.randint(3, ())), int(torch.randint(6, ()))
    part = parts[which].clone()
    part[torch.randint(len(part), ())] = [-1, 2**40, *torch.randint(9, (4,)).tolist()][how]
    parts[which] = {2: part[:-1], 3: torch.cat([part, part[-1:]])}.get(how, part)
    return parts


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_any_compressed_matrix_gives_its_product_or_an_error(layout, is_mapped):
    """Torch builds these unchecked, and kernels check nothing."""
    x, outcomes = torch.randn(6, 2), set()
    for _ in range(150):
        whole = (torch.randn(6, 6).relu() + torch.eye(6)).to_sparse_csr()
        pointers, index, values = damaged(
            [whole.crow_indices(), whole.col_indices(), whole.values()]
        )
        matrix = torch.sparse_compressed_tensor(
            pointers, index, values, (6, 6), layout=layout, check_invariants=False
        )
        rises = len(pointers) == 7 and pointers[0] == 0 and bool((pointers.diff() >= 0).all())
        fits = pointers[-1] == len(index) == len(values) and 0 <= index.min() <= index.max() < 6
        outcomes.add(is_valid := bool(rises and fits))

        def product(x, matrix=matrix):
            if not is_mapped:
                return aggregate(x, matrix, "sum")
            return torch.vmap(lambda one: aggregate(one, matrix, "sum"))(x[None])[0]

        if is_valid:
            ends = torch.repeat_interleave(pointers.diff()), index
            ends = ends if layout == torch.sparse_csr else ends[::-1]
            expected = torch.zeros(6, 6).index_put(ends, values, accumulate=True) @ x
            torch.testing.assert_close(product(x), expected)
        else:
            with pytest.raises((ValueError, IndexError), match="sparse matrix"):
                product(x)
    assert outcomes == {False, True}


@pytest.mark.parametrize("index", [[[0], [3]], [[-1], [0]]])
def test_entry_outside_a_coo_matrix_is_named(index):
    matrix = torch.sparse_coo_tensor(index, [1.0], (3, 3), check_invariants=False)
    with pytest.raises(IndexError, match="sparse matrix's index"):
        aggregate(X, matrix)
