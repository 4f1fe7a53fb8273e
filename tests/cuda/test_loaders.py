"""The loaders on a graph that lies on the device."""

import pytest
import torch
from torch_geometric.sampler import NegativeSampling

from pyg_sage_ext import GraphSAGE, LinkNeighborLoader, NeighborLoader
from tests.cuda.helpers import graph, typed_graph
from tests.kernels.triton.waits import recorded_waits

MODES = [
    {},
    {"replace": True, "resample": True},
    {"subgraph_type": "bidirectional"},
    {"subgraph_type": "induced"},
    {"disjoint": True},
    {"weight_attr": "edge_weight"},
    {"transform_sampler_output": lambda out: out},
]


def weighted_graph():
    data = graph()
    data.edge_weight = torch.linspace(1, 2, 300, device="cpu")
    return data


def assert_same_batches(make, data):
    """`make` builds a loader of a graph. Indices into the whole graph stay on the host."""
    torch.manual_seed(1)
    expected = next(iter(make(data)))
    torch.manual_seed(1)
    found = next(iter(make(data.clone().cuda())))
    for ours, theirs in zip(found.stores, expected.stores, strict=True):
        assert list(ours) == list(theirs)
        for name, value in ours.items():
            torch.testing.assert_close(value, theirs[name], check_device=False)
            if name in ("n_id", "e_id", "x", "edge_index"):
                assert value.is_cuda == (name in ("x", "edge_index")), name


@pytest.mark.parametrize("options", MODES, ids=lambda options: " ".join(options))
def test_node_batches_are_the_cpus(options):
    assert_same_batches(
        lambda data: NeighborLoader(data, [3, 2], batch_size=7, shuffle=True, **options),
        weighted_graph(),
    )


def test_32_bit_edges_give_the_cpus_batches():
    data = graph()
    data.edge_index = data.edge_index.int()
    assert_same_batches(lambda data: NeighborLoader(data, [3, 2], batch_size=7), data)


@pytest.mark.parametrize("options", [{}, {"exclude_links": True}], ids=str)
@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_link_batches_are_the_cpus(mode, options):
    options = options | {"batch_size": 5, "neg_sampling": NegativeSampling(mode)}
    assert_same_batches(lambda data: LinkNeighborLoader(data, [3, 2], **options), graph())


def test_batches_of_several_node_types_are_the_cpus():
    data = typed_graph()
    assert_same_batches(lambda d: NeighborLoader(d, [3, 2], input_nodes="a", batch_size=7), data)


def test_drawing_a_batch_waits_once_and_its_ids_index_host_tensors():
    data = weighted_graph()
    batches = iter(NeighborLoader(data.clone().cuda(), [3, 2], batch_size=7))
    next(batches)
    with recorded_waits() as seen:
        batch = next(batches)
    assert len(seen) == 1
    assert torch.equal(data.x[batch.n_id], batch.x.cpu())
    assert torch.equal(data.edge_weight[batch.e_id], batch.edge_weight.cpu())


def test_merged_edges_get_their_ids_on_the_host():
    sampler = NeighborLoader(graph().cuda(), [3], subgraph_type="bidirectional").node_sampler
    assert sampler._sample(torch.arange(5)).edge.is_cpu


def test_fan_outs_and_seeds_may_lie_on_the_device():
    fanouts, seeds = torch.tensor([3, 2]), torch.tensor([5, 1, 9])

    def loader(data):
        device = data.x.device
        return NeighborLoader(data, fanouts.to(device), input_nodes=seeds.to(device), batch_size=2)

    assert_same_batches(loader, graph())


@pytest.mark.parametrize("loader", [NeighborLoader, LinkNeighborLoader])
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_default_device_may_be_cuda(cuda_by_default, loader, home):
    data = graph().to(home)
    batch = next(iter(loader(data, [3, 2], batch_size=7, shuffle=True)))
    GraphSAGE(8, 8, 2, dropout=0.5).forward_batch(batch.cuda()).sum().backward()
    assert torch.equal(data.x[batch.n_id.to(home)].cuda(), batch.x)
