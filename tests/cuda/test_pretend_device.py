"""The pretend device's own rules. test_planted_faults.py plants faults in the package itself."""

import pytest
import torch

from pyg_sage_ext.kernels.triton.adjacency import owners
from tests.cuda.helpers import logged, of_kind, pretend_only

pytestmark = pretend_only


def captured(function, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        out = function()
    return graph, out


def test_results_lie_where_their_inputs_do():
    x = torch.ones(3, device="cuda", requires_grad=True)
    (x * torch.tensor(2.0))[1:].sum().backward()
    assert x.grad.is_cuda and x.new_zeros(2).is_cuda and x.detach()[:1].device.type == "cuda"
    assert x.cpu().is_cpu and torch.ones(3).is_cpu and x.grad.tolist() == [0, 2, 2]


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.arange(3),
        lambda x: torch.cat([x, torch.arange(3)]),
        lambda x: torch.ones(3)[x],
        lambda x: x.index_select(0, torch.arange(3)),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: x.numpy(),
        lambda x: torch.rand(2, device="cuda", generator=torch.Generator()),
        lambda x: owners(x, torch.arange(2)),
    ],
)
def test_mixing_devices_raises(mix):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=r"device|cpu"):
        mix(torch.arange(3, device="cuda"))


WAITS = [
    lambda x: x.sum().item(),
    lambda x: x.tolist(),
    lambda x: x.cpu(),
    lambda x: x.nonzero(),
    lambda x: x[x > 0],
    lambda x: x[torch.tensor([1])],
    lambda x: x.copy_(torch.arange(3), non_blocking=True),
    lambda x: torch.tensor([1], device="cuda"),
    lambda x: torch.cuda.synchronize(),
    lambda x: x.new_empty(1, 3).__setitem__((0, x), 0),
]


@pytest.mark.parametrize("wait", WAITS)
def test_each_wait_is_counted_and_spoils_a_capture(wait):
    x = torch.arange(3, device="cuda")
    with logged() as log:
        wait(x)
        x.copy_(torch.arange(3).pin_memory(), non_blocking=True)
    assert len(of_kind(log, "wait")) == 1
    with pytest.raises(RuntimeError, match="during capture"):
        captured(lambda: wait(x))
    with pytest.raises(RuntimeError, match="outside graph capture"):
        torch.rand(1, device="cuda")
    captured(x.clone)
    assert torch.rand(1, device="cuda").is_cuda


def test_capture_runs_nothing_and_a_replay_runs_only_the_record():
    x, factors, calls = torch.ones(2, device="cuda"), [2.0], []

    def step():
        calls.append(1)
        return x.add_(torch.tensor(factors[0])) * factors[0]

    graph, out = captured(step)
    assert x.tolist() == [1, 1] and out.isnan().all()
    factors[0] = 100.0
    graph.replay(), graph.replay()
    assert (x.tolist(), out.tolist(), calls) == ([5, 5], [10, 10], [1])


def test_replay_launches_kernels_on_the_buffers_new_contents():
    rowptr, col = torch.tensor([0, 1, 3], device="cuda"), torch.arange(3, device="cuda")
    graph, out = captured(lambda: owners(rowptr, col))
    rowptr[1] = 2
    graph.replay()
    assert out.tolist() == [0, 0, 1]


def test_replay_draws_what_eager_calls_would():
    x = torch.ones(20, device="cuda")
    torch.manual_seed(1)
    expected = [torch.nn.functional.dropout(x).tolist() for _ in range(2)]
    torch.manual_seed(1)
    graph, out = captured(lambda: torch.nn.functional.dropout(x))
    assert [graph.replay() or out.tolist() for _ in range(2)] == expected
    assert expected[0] != expected[1]


def test_replay_of_a_freed_buffer_raises():
    held = [torch.ones(2, device="cuda")]
    graph, _ = captured(lambda: held[0] + 1)
    held.clear()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_optimizer_that_is_not_capturable_is_refused():
    weight = torch.ones(2, device="cuda", requires_grad=True)
    with pytest.raises(RuntimeError, match="capturable"):
        captured(torch.optim.Adam([weight], fused=True).step)


def test_streams_that_share_a_buffer_must_be_ordered():
    x, side = torch.ones(2, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match="race"):
        x + 1
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x + 1
    with pytest.raises(RuntimeError, match="race"):
        x.zero_()
    torch.cuda.current_stream().wait_event(side.record_event())
    assert x.zero_().tolist() == [0, 0]


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy, torch.sum, float])
def test_host_must_wait_for_a_copy_that_does_not_block(read):
    x = torch.ones(1, device="cuda")
    for copy in x.to("cpu", non_blocking=True), torch.empty(1).pin_memory().copy_(x, True):
        with pytest.raises(RuntimeError, match="host reads"):
            read(copy)
    torch.cuda.current_stream().record_event().synchronize()
    assert copy.item() == torch.empty(1).pin_memory().copy_(x).item() == 1


def test_replay_overwrites_the_results_of_later_graphs_in_its_pool():
    x, pool = torch.ones(2, device="cuda"), torch.cuda.graph_pool_handle()
    (first, early), (second, late) = (captured(lambda: x + 1, pool) for _ in range(2))
    first.replay(), second.replay()
    assert early.tolist() == late.tolist() == [2, 2]
    first.replay()
    assert late.isnan().all()
