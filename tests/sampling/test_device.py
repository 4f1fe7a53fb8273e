import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.sampler import NodeSamplerInput

pytest.importorskip("triton")

from pyg_sage_ext import NeighborLoader, use_backend
from pyg_sage_ext.kernels.triton.launch import BLOCK
from pyg_sage_ext.ops.transfer import key_tensor
from pyg_sage_ext.sampling import device
from pyg_sage_ext.sampling.keys import keyed
from pyg_sage_ext.sampling.sampler import Sampler
from pyg_sage_ext.sampling.topology import Topology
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


@pytest.mark.parametrize(("room", "mode"), [(0, "replace"), (0, "resample"), (50, "directed")])
def test_hops_sized_exactly_give_the_same_batch(monkeypatch, room, mode):
    monkeypatch.setattr(device, "_ROOM", room)
    assert_same_draw(graph(), [3, -1, 1], **{mode: True})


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
            torch.testing.assert_close(ours[name], theirs[name].to(ours[name].device))


def samplers(fanouts, **modes):
    """One graph's samplers on the host and on the device."""
    data = graph()
    data.edge_weight = torch.rand(300)
    topology = Topology.of(data)
    with use_backend("triton"):
        on_device = Sampler(topology.to(DEVICE), fanouts, **modes).on_device
    return Sampler(topology, fanouts, **modes), on_device


def assert_starts_with(found, expected):
    """Each of `found`'s blocks has the edges of `expected`'s, by node, and no others."""
    rows = found.rows[None].cpu(), expected.rows[None]
    for ours, theirs in zip(found.blocks, expected.blocks, strict=True):
        ours, theirs = ours[None], theirs[None]
        size, rowptr = theirs.num_edges, ours.rowptr.cpu()
        assert torch.equal(rowptr[: theirs.num_targets + 1], theirs.rowptr)
        assert (rowptr[theirs.num_targets :] == size).all()
        assert torch.equal(rows[0][ours.col[:size].cpu()], rows[1][theirs.col])
        assert torch.equal(rows[0][: theirs.num_targets], rows[1][: theirs.num_targets])
        assert torch.equal(ours.weight[:size].cpu(), theirs.weight)
        assert (ours.col[size:] == ours.num_sources - 1).all()
        assert ours.longest >= rowptr.diff().max()


@pytest.mark.parametrize("modes", [{}, {"replace": True, "resample": True}], ids=str)
def test_blocks_are_those_of_the_cpu(modes):
    host, on_device = samplers([3, 0, 2], **modes)
    found, expected = on_device.sample(SEEDS, 2**64 - 5), host.sample({None: SEEDS}, 2**64 - 5)
    assert found.sizes == expected.sizes
    assert_starts_with(found, expected)


@pytest.mark.parametrize("modes", [{}, {"resample": True}], ids=str)
@pytest.mark.parametrize(
    ("fanouts", "distinct"), [([2, 1], False), ([2, 1], True), ([4, 3], False)]
)
def test_padded_batch_has_fixed_shapes_and_the_cpus_edges(modes, fanouts, distinct):
    host, on_device = samplers(fanouts, **modes)
    seeds, key = SEEDS.to(DEVICE), key_tensor([2**63 + 9]).to(DEVICE)
    with recorded_waits() as waits:
        found, count = on_device.padded(seeds, key, distinct)
    expected = host.sample({None: SEEDS}, 2**63 + 9)
    assert not waits
    assert [size[None] for size in found.sizes[::-1]] == on_device.capacity(len(SEEDS)).rows
    assert_starts_with(found, expected)
    assert (found.rows[None][count:] == SEEDS[0]).all()
    assert not distinct or count == expected.sizes[0][None]


@pytest.mark.parametrize(("room", "expected"), [(device._ROOM, 1), (0, 3)])
def test_host_waits_once_per_batch_and_never_more_than_once_per_hop(monkeypatch, room, expected):
    monkeypatch.setattr(device, "_ROOM", room)
    _, sampler = samplers([2, -1, 2])
    with recorded_waits() as waits:
        sampler.sample(SEEDS, 0)
    on_host = [wait for wait in waits if "degree" in str(wait)]  # the seeds' degrees are there
    assert len(waits) - len(on_host) == expected, waits


@needs_cuda
@pytest.mark.parametrize("fanouts", [[15, 10, 5], [-1, 200]], ids=str)
def test_large_batch_with_contended_hubs_is_the_cpus(fanouts):
    data = graph(100_000, 3_000_000)
    for key in range(3):
        assert_same_draw(data, fanouts, seeds=torch.randint(100_000, (1024,)), key=key)
