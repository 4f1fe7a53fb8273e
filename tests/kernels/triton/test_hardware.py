"""What only a GPU can show: races, streams, devices and sizes that the interpreter cannot reach."""

import pytest
import torch
from torch_geometric.data import Data

from pyg_sage_ext import GraphSAGE, NeighborLoader, aggregate, use_backend
from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels import triton as kernels
from pyg_sage_ext.kernels.interface import KeyedTail
from pyg_sage_ext.ops.features import take_rows
from tests.kernels.triton.graphs import (
    DEVICE,
    adjacency,
    assert_like_oracle,
    check_aggregation,
    needs_cuda,
    whole_numbers,
)

# Without a GPU, the tests that can run do so at a size that only keeps their code alive.
NODES = 20_000 if DEVICE.type == "cuda" else 10


def hub_edges():
    return (torch.rand(2, 12 * NODES, device=DEVICE) ** 4 * NODES).long()


@pytest.mark.parametrize(("width", "reduce"), [(128, "sum"), (128, "max"), (47, "max"), (1, "sum")])
def test_many_programs_at_once_match_the_oracle(width, reduce):
    rowptr, col, _ = scatter.compress(*hub_edges(), NODES, torch.int32, False, False)
    check_aggregation(whole_numbers(NODES, width), rowptr, col, reduce)


@pytest.mark.parametrize("width", [3, 256])
def test_finishing_in_place_matches_the_oracle(width):
    h, tail = whole_numbers(NODES, width), KeyedTail(act="relu", normalize=True)
    bias, expected = h[0].clone(), h.clone()
    kernels.finish(h, bias, tail)
    scatter.finish(expected, bias, tail)
    torch.testing.assert_close(h, expected)
    assert_like_oracle(
        "finish_backward", whole_numbers(NODES, width), h, None, KeyedTail(act="relu")
    )


def test_runs_repeat_bit_for_bit():
    x, edges = torch.randn(NODES, 32, device=DEVICE, requires_grad=True), hub_edges()
    weight = torch.rand(edges.size(1), device=DEVICE, requires_grad=True)

    def run():
        with use_backend("triton"):
            out = aggregate(x, edges, edge_weight=weight)
        return out, *torch.autograd.grad(out.square().sum(), (x, weight))

    torch.testing.assert_close(run(), run(), rtol=0, atol=0)


def test_bad_index_leaves_the_device_usable():
    x = torch.ones(3, 32, device=DEVICE)
    with use_backend("triton"):
        for bad in ([[0], [2**40]], [[-(2**40)], [0]]):
            with pytest.raises(IndexError, match=str(2**40)):
                aggregate(x, torch.tensor(bad, device=DEVICE))
        assert aggregate(x, torch.tensor([[0], [1]], device=DEVICE)).sum().item() == 32


@pytest.mark.parametrize("variant", ["mean", "maxpool"])
def test_step_under_autocast_is_close_to_float32(variant):
    data = Data(torch.randn(NODES, 16, device=DEVICE), hub_edges())
    model = GraphSAGE(16, 16, 2, variant=variant).to(DEVICE)
    with use_backend("triton"):
        batch = next(iter(NeighborLoader(data, [3, 3], batch_size=4, fetch_features=False)))
        expected = model.forward_batch(batch, data.x)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = model.forward_batch(batch, data.x)
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert torch.dist(out.float(), expected) < 0.03 * expected.norm()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@needs_cuda
def test_gradient_of_repeated_rows_repeats_bit_for_bit():
    table = torch.randn(5, 64, device=DEVICE, requires_grad=True)
    rows, grad = torch.randint(5, (9999,), device=DEVICE), torch.randn(9999, 64, device=DEVICE)
    first, second = (torch.autograd.grad(take_rows(table, rows), table, grad) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@needs_cuda
def test_kernels_follow_the_current_stream():
    x, (rowptr, col) = whole_numbers(9, 128), adjacency([300, 2], 9)
    arguments = (x, rowptr, col, None, "sum", x.dtype, False)
    expected = 2 * kernels.reduce_rows(*arguments)[0]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel in another stream would overtake the doubling
        x *= 2
        assert torch.equal(kernels.reduce_rows(*arguments)[0], expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_kernels_run_on_the_tensors_device_and_not_the_current_one():
    x, rowptr, col = (t.to("cuda:1") for t in (whole_numbers(9, 128), *adjacency([300, 2], 9)))
    check_aggregation(x, rowptr, col, "max", grad=x[:2])
    assert torch.cuda.current_device() == 0


@needs_cuda
def test_more_than_2_to_the_31_elements_are_written():
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GiB on the device")
    rows = 2**24 + 8
    x = whole_numbers(3, 128, dtype=torch.float16)
    rowptr = torch.arange(rows + 1, device=DEVICE)
    col = (rowptr[:-1] % 3).int()
    out, _ = kernels.reduce_rows(x, rowptr, col, None, "sum", x.dtype, False)
    assert torch.equal(out[-16:], x[col[-16:]])
    kernels.finish(out, None, KeyedTail(act="relu"))
    assert torch.equal(out[-16:], x[col[-16:]].relu())
    grad, _ = kernels.finish_backward(out, out, None, KeyedTail(act="relu"))
    assert torch.equal(grad[-16:], out[-16:])


@needs_cuda
def test_no_tensor_of_edges_by_features_is_made():
    x = torch.randn(1000, 512, device=DEVICE, requires_grad=True)
    edges = torch.randint(1000, (2, 200_000), device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    aggregate(x, edges, "max").sum().backward()
    assert torch.cuda.max_memory_allocated() - before < edges.size(1) * x[0].nbytes / 10
