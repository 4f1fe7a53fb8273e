import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.sampler import NodeSamplerInput

pytest.importorskip("triton")

from pyg_sage_ext import NeighborLoader, use_backend
from pyg_sage_ext.kernels.triton.launch import BLOCK
from pyg_sage_ext.sampling import device
from pyg_sage_ext.sampling.keys import keyed
from tests.kernels.triton.graphs import DEVICE, needs_cuda
from tests.kernels.triton.waits import recorded_waits

SEEDS = torch.tensor([3, 0, 39, 3, 17])  # one repeats, and 39 has no edges


def graph(num_nodes=40, num_edges=300):
    """Degrees from 0 to about 50, with repeated edges and self-loops."""
    ends = torch.rand(2, num_edges, generator=torch.Generator().manual_seed(1))
    return Data(edge_index=(ends.square() * (num_nodes - 1)).long(), num_nodes=num_nodes)


def draw(data, fanouts, seeds, key, **options):
    sampler = NeighborLoader(data, fanouts, **options).node_sampler
    with keyed(key):
        return sampler, sampler.sample_from_nodes(NodeSamplerInput(None, seeds))


def assert_same_draw(data, fanouts, seeds=SEEDS, key=7, **options):
    _, expected = draw(data, fanouts, seeds, key, **options)
    with use_backend("triton"):
        sampler, found = draw(data.clone().to(DEVICE), fanouts, seeds, key, **options)
    assert "_device_sampler" in vars(sampler._sampler)
    for name in ("node", "row", "col", "edge"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name).to(DEVICE))
    assert found.num_sampled_nodes == expected.num_sampled_nodes
    assert found.num_sampled_edges == expected.num_sampled_edges


@pytest.mark.parametrize("fanouts", [[3, 2, 2], [-1, 1], [2, -1], [2, 0, 2], []], ids=str)
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("resample", [False, True])
def test_device_draws_what_the_cpu_draws(fanouts, replace, resample):
    assert_same_draw(graph(), fanouts, replace=replace, resample=resample)


@pytest.mark.parametrize("key", range(4))
def test_every_key_gives_the_cpus_draw(key):
    assert_same_draw(graph(), [3], key=key)


@pytest.mark.parametrize("spare", [1, 2, 5])
def test_draw_of_nearly_all_edges_follows_chains_of_collisions(spare):
    star = Data(edge_index=torch.stack([torch.arange(14), torch.zeros(14).long()]), num_nodes=14)
    assert_same_draw(star, [14 - spare], seeds=torch.zeros(40).long())


def test_numbering_is_right_across_programs():
    seeds = torch.randint(2000, (BLOCK + 30,))
    assert_same_draw(graph(2000, 9000), [2, 1], seeds=seeds)


@pytest.mark.parametrize("replace", [False, True])
def test_hops_sized_exactly_give_the_same_batch(monkeypatch, replace):
    monkeypatch.setattr(device, "_ROOM", 0)
    assert_same_draw(graph(), [3, -1], replace=replace)


def test_no_seeds_and_no_edges_give_an_empty_batch():
    assert_same_draw(graph(), [2, 2], seeds=SEEDS[:0])
    assert_same_draw(graph(), [2, 2], seeds=torch.tensor([39]))


def test_fan_out_far_above_every_degree_costs_nothing():
    assert_same_draw(graph(), [2**31 + 5])


def test_batch_too_large_for_32_bit_rows_is_refused_before_it_is_drawn():
    with use_backend("triton"), pytest.raises(ValueError, match="would hold 2147483648 edges"):
        draw(graph().to(DEVICE), [2**24], torch.zeros(128).long(), 0, replace=True)


def test_same_seed_gives_the_same_batches_through_the_loader():
    data = graph()
    data.x, data.edge_weight = torch.randn(40, 3), torch.rand(300)

    def batches(data):
        torch.manual_seed(5)
        return list(NeighborLoader(data, [3, 2], batch_size=16, shuffle=True))

    expected = batches(data)
    with use_backend("triton"):
        found = batches(data.clone().to(DEVICE))
    for ours, theirs in zip(found, expected, strict=True):
        for name in ("n_id", "e_id", "edge_index", "x", "edge_weight"):
            torch.testing.assert_close(ours[name], theirs[name].to(DEVICE))


@pytest.mark.parametrize(("room", "expected"), [(device._ROOM, 1), (0, 3)])
def test_host_waits_once_per_batch_and_never_more_than_once_per_hop(monkeypatch, room, expected):
    monkeypatch.setattr(device, "_ROOM", room)
    rowptr, col = torch.arange(41, device=DEVICE) * 5, torch.randint(40, (200,), device=DEVICE)
    sampler = device.DeviceSampler(rowptr, col)
    sampler.sample(SEEDS, [2], 0, replace=False, resample=False)
    with recorded_waits() as waits:
        sampler.sample(SEEDS, [2, -1, 2], 0, replace=False, resample=False)
    on_host = [wait for wait in waits if "degree" in str(wait)]  # the seeds' degrees are there
    assert len(waits) - len(on_host) == expected, waits


@needs_cuda
@pytest.mark.parametrize("fanouts", [[15, 10, 5], [-1, 200]], ids=str)
def test_large_batch_with_contended_hubs_is_the_cpus(fanouts):
    data = graph(100_000, 3_000_000)
    for key in range(3):
        assert_same_draw(data, fanouts, seeds=torch.randint(100_000, (1024,)), key=key)
