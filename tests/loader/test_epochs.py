"""A seed fixes the batches, whoever makes them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch_geometric.loader as pyg

from pyg_sage_ext import LinkNeighborLoader, NeighborLoader, NeighborSampler
from pyg_sage_ext.loader.epochs import Ticket
from tests.loader.graphs import WRITES, plain, random_graph, typed_graph

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def epochs(loader, count=2):
    """Also what a model would draw in between, which must not depend on the workers either."""
    torch.manual_seed(1)
    seen = []
    for _ in range(count):
        batches = iter(loader)
        seen.append([torch.rand(1).item(), *((plain(b), torch.rand(1).item()) for b in batches)])
    return seen


def nodes(data, **options):
    return NeighborLoader(data, [3, 2], batch_size=8, shuffle=True, **options)


def links(data, **options):
    options = {"neg_sampling": "binary", "batch_size": 16, "shuffle": True, **options}
    return LinkNeighborLoader(data, [3, 2], WRITES, **options)


@pytest.mark.parametrize(
    "workers",
    [
        {"num_workers": 1},
        {"num_workers": 3, "filter_per_worker": False},
        {"num_workers": 2, "persistent_workers": True},
    ],
    ids=str,
)
@pytest.mark.parametrize(("loader", "make"), [(nodes, random_graph), (links, typed_graph)])
def test_forked_workers_give_the_main_processs_batches(loader, make, workers):
    data = make()
    alone = epochs(loader(data))
    assert alone[0] != alone[1]
    assert epochs(loader(data, multiprocessing_context="fork", **workers)) == alone


@pytest.mark.parametrize("mapped", [False, True])
def test_a_spawned_worker_gives_them_too_and_copies_no_mapped_features(tmp_path, mapped):
    data = random_graph()
    if mapped:
        np.save(tmp_path / "x.npy", data.x.numpy())
        data.x = torch.from_numpy(np.load(tmp_path / "x.npy", mmap_mode="c"))
    address, alone = data.x.data_ptr(), epochs(nodes(data))
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    assert epochs(nodes(data, **options)) == alone
    assert (data.x.data_ptr() == address) == mapped


def test_resampled_blocks_come_back_from_a_worker():
    data, blocks = random_graph(), []
    for workers in 0, 1:
        torch.manual_seed(1)
        batches = nodes(data, resample=True, num_workers=workers)
        blocks.append([k.edge_index().tolist() for b in batches for k in b._sample.blocks])
    assert blocks[0] == blocks[1]


def test_the_number_of_threads_changes_nothing():
    data, before, seen = random_graph(2000, 300_000), torch.get_num_threads(), []
    try:
        for threads in 1, 4:
            torch.set_num_threads(threads)
            seen.append(epochs(nodes(data, input_nodes=torch.arange(24)), count=1))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert seen[0] == seen[1]


def test_a_generator_of_its_own_leaves_torchs_untouched():
    data, seen = typed_graph(), []
    for seed in 1, 2:
        state = torch.manual_seed(seed).get_state()
        seen.append([plain(b) for b in links(data, generator=torch.Generator().manual_seed(7))])
        assert torch.equal(state, torch.get_rng_state())
    assert seen[0] == seen[1]


def test_threads_that_share_a_loader_do_not_disturb_each_other():
    loader = NeighborLoader(random_graph(5000, 100_000), [10, 10])

    def draw(key):
        return loader(Ticket(range(256), key)).edge_index

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(draw, range(40))), map(draw, range(40))))


def test_the_bare_sampler_repeats_in_workers_and_they_differ_from_each_other():
    data = random_graph()
    sampler = NeighborSampler(data, [2, 2], share_memory=True)
    loader = pyg.NodeLoader(data, sampler, torch.arange(8).repeat(2), batch_size=8, num_workers=2)
    once, again = epochs(loader, count=1), epochs(loader, count=1)
    assert once == again
    one, other = (batch[0]["e_id"] for batch, _ in once[0][1:])
    assert one != other
