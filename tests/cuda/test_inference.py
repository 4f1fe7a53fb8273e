"""Layer-wise inference with the model on the device, wherever the graph lies."""

import copy

import pytest
import torch

from pyg_sage_ext import GraphSAGE, NeighborLoader
from pyg_sage_ext.nn.inference import infer
from tests.cuda.helpers import graph, logged, of_kind, pretend_only
from tests.kernels.triton.waits import recorded_waits

VARIANTS = [
    {},
    {"variant": "gcn"},
    {"variant": "maxpool"},
    {"variant": "lstm"},
    {"aggr": ["mean", "max"], "jk": "cat"},
]
WIDTH = 32
MATRIX = 60 * WIDTH * 4  # bytes
ROOMS = {"whole": 2**30, "in slices": MATRIX}


def prepared(**options):
    return graph(width=WIDTH), GraphSAGE(WIDTH, WIDTH, 2, **options).eval()


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@pytest.mark.parametrize("home", ["device", *ROOMS])
def test_outputs_are_the_cpus(free_bytes, options, home):
    data, model = prepared(**options)
    weight = None if "lstm" in options.values() else torch.rand(300)
    there = copy.deepcopy(model).cuda()
    free_bytes(ROOMS.get(home, 2**30))
    for nodes in (None, torch.tensor([7, 59, 2])):
        expected = infer(model, data.x, data.edge_index, edge_weight=weight, nodes=nodes)
        device = "cuda" if home == "device" else "cpu"
        x, edges = data.x.to(device), data.edge_index.to(device)
        on_device = None if weight is None else weight.to(device)
        found = infer(there, x, edges, edge_weight=on_device, nodes=nodes, batch_size=25)
        assert found.device.type == device
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("variant", ["mean", "gcn", "maxpool"])
def test_waits_do_not_grow_with_the_number_of_chunks(variant):
    data, model = prepared(variant=variant)
    data, model, counts = data.cuda(), model.cuda(), []
    read = data.x.__getitem__
    for batch_size in (60, 10):
        with recorded_waits() as seen:
            infer(model, data.x, data.edge_index, batch_size=batch_size)
            infer(model, data.x, data.edge_index, batch_size=batch_size, read_rows=read)
        counts.append(len(seen))
    assert counts[0] == counts[1]


@pretend_only
@pytest.mark.parametrize(("home", "times"), [("whole", 1), ("in slices", 3)])
def test_host_features_cross_the_bus_a_fixed_number_of_times(free_bytes, home, times):
    """In slices, the aggregates and the targets' own rows follow the input."""
    data, model = prepared()
    free_bytes(ROOMS[home])
    model.cuda()
    with logged() as log:
        infer(model, data.x, data.edge_index, depth=1, batch_size=5)
    sent = [e.tensor for e in of_kind(log, "copy") if e.tensor.is_cpu]
    assert sum(rows.nbytes for rows in sent if rows.is_floating_point()) == times * MATRIX


def test_inference_takes_a_sampling_loader_on_the_device():
    data, model = prepared()
    torch.manual_seed(1)
    expected = model.inference(NeighborLoader(data, [3], batch_size=30), "cpu")
    torch.manual_seed(1)
    found = model.cuda().inference(NeighborLoader(data.cuda(), [3], batch_size=30), "cuda")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
