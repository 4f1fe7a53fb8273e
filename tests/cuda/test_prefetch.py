import contextlib
import threading

import pytest
import torch

from pyg_sage_ext import use_backend
from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.model.network import View
from pyg_sage_ext.ops.backend import backend_name
from pyg_sage_ext.sampling.topology import Topology
from pyg_sage_ext.tasks.task import Seeds
from pyg_sage_ext.train import prefetch as module
from pyg_sage_ext.train.batches import Batches
from pyg_sage_ext.train.prefetch import prefetch
from pyg_sage_ext.train.settings import Settings

CUDA = torch.device("cuda")  # with no index, so that no matrix is read in place


def batches(device="cpu", sparse=False, count=5, **options):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(30, 4, generator=generator).relu()
    edge_index = torch.randint(30, (2, 200), generator=generator)
    edges, weights = {None: edge_index.to(device)}, {None: torch.arange(200.0, device=device)}
    features = Features((x.to_sparse_csr() if sparse else x).to(device))
    view = View(Topology.from_edges(edges, {None: 30}, weights), {None: features})
    made = Batches(view, Settings(num_neighbors=[3, 2], **options).resolved(), CUDA)
    seeds = (torch.arange(4) + step for step in range(count))
    return (made.draw(Seeds({None: some}, some), key) for key, some in enumerate(seeds))


def tensors(batch):
    blocks = [block for layer in batch.minibatch.blocks for block in layer.values()]
    parts = [tensor for block in blocks for tensor in (block.rowptr, block.col, block.weight)]
    return [*batch.x.values(), batch.truth, *batch.minibatch.rows.values(), *parts]


def assert_same(found, expected):
    torch.testing.assert_close(tensors(found), tensors(expected), check_device=False)


def prefetching():
    return [thread for thread in threading.enumerate() if thread.name.startswith("prefetch")]


def test_cpu_batches_pass_through_in_order():
    for found, expected in zip(prefetch(batches(), torch.device("cpu")), batches(), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("options", [{}, {"resample": True}, {"sparse": True}], ids=str)
def test_training_holds_all_the_memory_of_each_batch(monkeypatch, options):
    held = []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, _: held.append(t.data_ptr()))
    for batch in prefetch(batches(**options), CUDA):
        memory = [t if t.layout == torch.strided else t.values() for t in tensors(batch)]
        assert {tensor.data_ptr() for tensor in memory} <= set(held)
        held.clear()


def test_no_batches_give_none():
    assert list(prefetch([], CUDA)) == []


def test_host_batches_are_made_ahead_by_a_thread_that_ends_with_the_loop():
    made = []

    def counted():
        for batch in batches(count=20):
            made.append(threading.current_thread())
            yield batch

    with contextlib.closing(prefetch(counted(), CUDA)) as found:
        next(found), next(found)
        assert made[1] in prefetching()
    assert not prefetching()
    assert len(made) <= 2 + module._DEPTH


def test_thread_keeps_off_triton_if_the_caller_does():
    def noted():
        for batch in batches():
            yield batch._replace(share=backend_name(CUDA))

    with use_backend("scatter"):
        assert [batch.share for batch in prefetch(noted(), CUDA)] == ["scatter"] * 5


def test_samplers_error_arrives_after_the_batches_before_it():
    def failing():
        yield from batches(count=3)
        raise IndexError("seed 99")

    found = []
    with pytest.raises(IndexError, match="seed 99"):
        found.extend(prefetch(failing(), CUDA))
    assert len(found) == 3
    assert not prefetching()


@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize("options", [{}, {"resample": True}, {"sparse": True}], ids=str)
def test_batches_stay_whole_while_the_gpu_lags_behind(home, options):
    copies = []
    for batch in prefetch(batches(home, count=6, **options), CUDA):
        torch.cuda._sleep(20_000_000)  # so that later batches are made before this one is read
        assert all(tensor.is_cuda for tensor in tensors(batch))
        copies.append([tensor.clone() for tensor in tensors(batch)])
    expected = [tensors(batch) for batch in batches(count=6, **options)]
    torch.testing.assert_close(copies, expected, check_device=False, check_dtype=False)


def test_thread_takes_the_runs_device_before_its_first_batch(monkeypatch):
    chosen, set_device = {}, torch.cuda.set_device

    def noting(device):
        chosen[threading.current_thread()] = device
        set_device(device)

    def noted():
        for batch in batches():
            yield batch._replace(share=chosen.get(threading.current_thread()))

    monkeypatch.setattr(torch.cuda, "set_device", noting)
    assert [batch.share for batch in prefetch(noted(), CUDA)][1:] == [torch.device("cuda", 0)] * 4
