"""The Numba backend gives the same results on any number of threads, and has work for them all."""

import pytest
import torch
from torch_geometric.data import Data

from pyg_sage_ext import NeighborLoader, aggregate, use_backend
from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import KeyedTail, LayerNorm
from pyg_sage_ext.kernels.numba import adjacency, aggregation, launchers, outer_sums, tail
from pyg_sage_ext.kernels.numba import threads as module
from pyg_sage_ext.ops.adjacency import Adjacency

COUNTS = (1, 3, 8, 64)
needs_torchs_team = pytest.mark.skipif(not module._torch_team(), reason="Numba's pool cannot grow")


def with_hubs(nodes, edges):
    return (torch.rand(2, edges) ** 4 * nodes).long()


def same_bits(threads, call):
    results = []
    for count in COUNTS:
        threads(count)
        results.append(call())
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)
    return results[0]


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_reduction_and_its_gradients(threads, reduce):
    x, edge_index = torch.randn(3000, 50, requires_grad=True), with_hubs(3000, 150_000)
    weight = torch.rand(150_000, requires_grad=True)

    def run():
        out = aggregate(x, edge_index, reduce, edge_weight=weight)
        return out, *torch.autograd.grad(out, (x, weight), out)

    same_bits(threads, run)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("nodes", [1, 500, 2**17, 2**17 + 1, 900_000])
def test_grouping_edges(threads, nodes, is_sorted):
    source, target = with_hubs(nodes, 300_000)
    source[0] = target[0] = nodes - 1
    target = target.clamp(min=nodes // 9).sort().values if is_sorted else target

    def run(side):
        rowptr, col, order = side.compress(source, target, nodes, torch.int32, True, is_sorted)
        unordered = side.compress(source, target, nodes + 9, torch.int32, False, is_sorted)
        transposed = side.transpose(rowptr, col, nodes)
        return side.survey(source, target), rowptr, col, order, unordered, transposed

    torch.testing.assert_close(same_bits(threads, lambda: run(launchers)), run(scatter))


@pytest.mark.parametrize("mode", ["plain", "replace", "weighted"])
def test_sampling_a_batch(threads, mode):
    data = Data(edge_index=with_hubs(20_000, 400_000), w=torch.rand(400_000), num_nodes=20_000)
    options = {"replace": mode == "replace", "weight_attr": "w" if mode == "weighted" else None}
    loader = NeighborLoader(data, [20, 20], batch_size=18_000, **options)

    def run():
        torch.manual_seed(0)
        batch = next(iter(loader))
        return batch.n_id, batch.edge_index, batch.e_id

    n_id, edge_index, e_id = same_bits(threads, run)
    assert torch.equal(n_id[edge_index], data.edge_index[:, e_id])


@pytest.mark.parametrize("apart", [False, True])
def test_adding_self_edges_over_a_larger_matrix(threads, apart):
    edges, rows = Adjacency.from_edge_index(with_hubs(900, 300_000), 900, 999), torch.randperm(2000)

    def run():
        both = edges.reading(rows[:900], 2000).with_self(rows[:999], apart)
        return both.rowptr, both.col

    got = same_bits(threads, run)
    with use_backend("scatter"):
        torch.testing.assert_close(got, run())


def test_adopting_a_users_pointers(threads):
    source, target = with_hubs(900, 300_000)
    target = target.sort().values
    expected = scatter.compress(source, target, 999, torch.int32, False, True)[:2]
    got = same_bits(threads, lambda: launchers.adopt(expected[0], source, 900, target))
    torch.testing.assert_close(got, expected)


def test_survey_sees_one_step_down_between_two_chunks(threads):
    threads(2)
    for place in range(2**16 - 2, 2**16 + 3):
        target = (torch.arange(2**17) < place).long()
        assert launchers.survey(target, target).tolist() == [0, 1, 0, 1, 1]


def test_tail_and_its_gradient(threads):
    h, (bias, *norm) = torch.randn(20_001, 47).double(), torch.randn(3, 47).double()
    steps = KeyedTail(LayerNorm(*norm, 1e-5), "relu", dropout=0.5, key=3)

    def run(side):
        side.finish(out := h.clone(), bias, steps)
        return out, *side.finish_backward(h.flip(0), h, bias, steps)

    torch.testing.assert_close(same_bits(threads, lambda: run(launchers)), run(scatter))


@needs_torchs_team
def test_every_split_of_a_large_layer_has_64_parts(threads, monkeypatch):
    """The sizes are those of a batch's first layers. Only the transposes need to run."""
    threads(64)
    seen = {}

    def watch(owner, name, items, runs=False):
        launch = getattr(owner, name)

        def watched(work, *arguments):
            seen[name] = min(work // module._WORK_PER_THREAD, items(*arguments))
            if runs:
                launch(work, *arguments)

        monkeypatch.setattr(owner, name, watched)

    watch(adjacency, "_place", lambda _keys, _shift, _values, places, *_: len(places), True)
    watch(adjacency, "_sort_buckets", lambda buckets, *_: len(buckets[0]) - 1, True)
    watch(aggregation, "_gather_wins", lambda _, edges, *__: len(edges[0]) - 1)
    watch(tail, "_finish_backward", lambda _grad, _h, _grad_h, slabs, *_: len(slabs))
    watch(outer_sums, "_outer_sums", lambda _grad, _x, sums, *_: len(sums))
    rowptr, col = torch.arange(2**17 + 1) * 16, torch.randint(2**20, (2**21,), dtype=torch.int32)
    h = torch.zeros(2**17, 64)
    launchers.spread_winners(h, rowptr, col, 2**20, None, h.view(torch.int32))
    piece = h[: launchers.piece_rows(h)]
    launchers.finish_backward(piece, piece, None, KeyedTail(act="relu"))
    launchers.matmul(piece.t(), piece, None)
    assert len(seen) == 5 and min(seen.values()) >= 64, seen
