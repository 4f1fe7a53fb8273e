import tracemalloc

import pytest
import torch

from pyg_sage_ext.sampling.topology import Topology
from pyg_sage_ext.sampling.walks import RandomWalks
from tests.loader.graphs import fits, random_graph

# Node 0 can step to 1, 2 or, by a repeated edge, 3. Node 2 is a dead end, and 4 is isolated.
EDGES = torch.tensor([[1, 2, 3, 3, 0, 3, 1], [0, 0, 0, 0, 1, 1, 3]])


def walks_on(edges, num_nodes, **options):
    return RandomWalks(Topology.from_edges({None: edges}, {None: num_nodes}), **options)


def epoch(walks, batch_size=1000, key=0):
    return torch.cat([torch.stack(pair) for pair in walks.pairs(batch_size, key)], dim=1)


@pytest.mark.parametrize("length", [2, 3, 5])
def test_pairs_occur_as_often_as_powers_of_the_transition_matrix_say(length):
    step = torch.zeros(5, 5, dtype=torch.float64)
    step.index_put_(tuple(EDGES.flip(0)), step.new_ones(7), accumulate=True)
    step /= step.sum(1, keepdim=True).clamp(min=1)
    visits = sum(step.matrix_power(k) for k in range(1, length)).fill_diagonal_(0)

    copies = torch.cat([EDGES + 5 * copy for copy in range(1000)], dim=1)
    pairs = epoch(walks_on(copies, 5000, length=length, walks_per_node=8))
    assert torch.equal(*(pairs // 5))
    counts = torch.bincount(5 * (pairs[0] % 5) + pairs[1] % 5, minlength=25).view(5, 5)
    # A walk visits a node at most twice, so a mean of 8,000 has a deviation below 0.012.
    assert torch.allclose(counts.double() / 8000, visits, atol=0.04, rtol=0)
    assert torch.equal(counts > 0, visits > 0)


def test_a_step_is_uniform_over_incoming_edges():
    start, visited = epoch(walks_on(EDGES, 5, length=2, walks_per_node=2000))
    assert fits(visited[start == 0].tolist(), {1: 0.25, 2: 0.25, 3: 0.5})


def test_a_key_fixes_the_epoch_at_any_batch_size():
    walks = walks_on(random_graph().edge_index, 40, length=5, walks_per_node=3)
    assert torch.equal(epoch(walks, 7), epoch(walks, 1000))
    assert epoch(walks, key=0).tolist() != epoch(walks, key=1).tolist()
    sizes = [len(start) for start, _ in walks.pairs(64, 0)]
    assert set(sizes[:-1]) == {64} and 0 < sizes[-1] <= 64


def test_walks_are_streamed_and_a_batch_mixes_many_starts():
    nodes = torch.arange(200_000)
    walks = walks_on(torch.stack([nodes.roll(1), nodes]), 200_000, length=5, walks_per_node=10**9)
    next(walks.pairs(512, 0))
    tracemalloc.start()
    start, _ = next(walks.pairs(512, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20
    assert len(start.unique()) > 490


@pytest.mark.parametrize(
    ("edges", "length", "message"),
    [
        (EDGES[:, :0], 5, "no edge"),
        (torch.tensor([[1], [1]]), 5, "no edge between two different nodes"),
        (EDGES + 2, 5, r"edge_index\[0, 2\] is 5"),
        (EDGES, 1, "2 nodes"),
        (EDGES, 10**12, "walk"),
    ],
)
def test_what_cannot_be_walked_is_refused(edges, length, message):
    with pytest.raises((ValueError, IndexError), match=message):
        walks_on(edges, 5, length=length, walks_per_node=1)
