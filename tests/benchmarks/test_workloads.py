import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.utils import is_undirected

from benchmarks import products
from benchmarks.peers import step
from benchmarks.results import OURS
from benchmarks.timing import Mismatch
from benchmarks.workloads import PRODUCTS, REAL, real_graph

TINY = PRODUCTS.scaled(0.001)


def test_a_workload_is_the_same_undirected_graph_with_hubs_every_time():
    first, second = TINY.graph(), TINY.graph()
    assert all(torch.equal(first[key], second[key]) for key in ("x", "y", "edge_index"))
    assert (first.num_nodes, first.num_edges) == (500, 25_000)
    assert is_undirected(first.edge_index)
    # The first node holds a share sqrt(1 / n) of the edge ends.
    assert first.edge_index[1].bincount().max() == pytest.approx(25_000 / 500**0.5, rel=0.1)


@pytest.mark.parametrize("name", REAL)
def test_stand_ins_have_the_sizes_of_the_real_graphs(shared_data, name):
    data, workload = real_graph(name, shared_data), REAL[name]
    assert data.x.shape == (workload.num_nodes, workload.num_features)
    assert data.num_edges == workload.num_edges


@pytest.mark.parametrize("variant", ["mean", "gcn", "meanpool", "maxpool"])
def test_listed_products_are_those_that_the_expert_computes(variant):
    batch, model = TINY.batch(TINY.graph()), step.Expert(TINY, variant)
    counts = batch.num_sampled_nodes, batch.num_sampled_edges
    model.adjacency = lambda edges, shape: edges  # keeps sparse products out of the count
    with FlopCounterMode(display=False) as counter:
        model(batch.x, batch.edge_index, *counts).sum().backward()
    listed = products.step_products(TINY, variant, batch)
    assert sum(product.flops for product in listed) == counter.get_total_flops()


def test_a_peer_with_other_scores_is_refused():
    data = TINY.graph()
    ours = step.our_step(TINY, "mean", data.x, [])
    steps = {OURS: ours, step.EXPERT: step.peer_step(step.EXPERT, TINY, "mean", ours, [])}
    step.check_steps(steps, TINY.batch(data))
    steps[step.EXPERT].model.convs[0].lin_r.weight.data.zero_()
    with pytest.raises(Mismatch, match=step.EXPERT):
        step.check_steps(steps, TINY.batch(data))
