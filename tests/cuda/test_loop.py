"""A user's own training loop, fed by our loader on the device."""

import copy
import io

import pytest
import torch
from torch.nn.functional import cross_entropy

from pyg_sage_ext import GraphSAGE, LinkNeighborLoader, NeighborLoader, SAGEConv, to_blocks
from pyg_sage_ext.ops import trimming
from tests.cuda.helpers import graph, interpreted, logged, of_kind, pretend_only
from tests.kernels.triton.waits import recorded_waits

FANOUTS = [3, 2, 2]


def first_batch(data, fanouts=FANOUTS, loader=NeighborLoader, **options):
    torch.manual_seed(1)
    return next(iter(loader(data, fanouts, batch_size=6, shuffle=True, **options)))


def gradients(model, batch, x):
    model.zero_grad()
    torch.manual_seed(2)
    out = model.forward_batch(batch, x)
    out.square().sum().backward()
    return [out.detach().cpu(), *(weight.grad.cpu() for weight in model.parameters())]


def assert_like_the_cpu(model, change=lambda batch: None, weighted=False, **options):
    """Returns how often the device's forward and backward passes waited."""
    data = graph()
    data.edge_weight = torch.rand(300) if weighted else None
    there = data.clone().cuda()
    on_host, on_device = (first_batch(d, fetch_features=False, **options) for d in (data, there))
    change(on_host), change(on_device)
    expected, model = gradients(model, on_host, data.x), copy.deepcopy(model).cuda()
    torch.testing.assert_close(gradients(model, on_device, there.x), expected, rtol=1e-4, atol=1e-4)
    with recorded_waits() as seen:
        model.forward_batch(on_device, there.x).sum().backward()
    return len(seen)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("variant", ["mean", "gcn", "meanpool", "maxpool"])
def test_untouched_batch_gives_the_cpus_gradients_with_no_wait(variant, weighted):
    model = GraphSAGE(8, 16, 3, 3, dropout=0.5, variant=variant)
    assert assert_like_the_cpu(model, weighted=weighted) == 0


@pytest.mark.parametrize("options", [{"resample": True}, {"loader": LinkNeighborLoader}], ids=str)
def test_resampled_and_link_batches_need_no_wait_either(options):
    assert assert_like_the_cpu(GraphSAGE(8, 16, 3), **options) == 0


def replace_edges(batch):
    batch.edge_index = batch.edge_index[:, ::2]


def overwrite_edges(batch):
    batch.edge_index[0, :9] = 0


@pytest.mark.parametrize("change", [replace_edges, overwrite_edges])
def test_changed_edges_are_read_and_checked(change):
    assert assert_like_the_cpu(GraphSAGE(8, 16, 3), change) == 2
    assert assert_like_the_cpu(GraphSAGE(8, 16, 3), transform=lambda b: change(b) or b) == 2


def test_fewer_seeds_than_were_drawn_are_honoured():
    assert_like_the_cpu(GraphSAGE(8, 16, 3), lambda batch: setattr(batch, "batch_size", 2))


def test_bad_index_and_short_matrix_are_still_refused():
    data, model = graph().cuda(), GraphSAGE(8, 16, 3).cuda()
    batch = first_batch(data, fetch_features=False)
    with pytest.raises(IndexError, match="x has 5 rows"):
        model.forward_batch(batch, data.x[:5])
    batch.edge_index[0, 3] = 999
    with pytest.raises(IndexError, match="999"):
        model.forward_batch(batch, data.x)


def test_saved_batch_loads_and_gives_the_same_output():
    data, model, file = graph().cuda(), GraphSAGE(8, 16, 3).cuda(), io.BytesIO()
    batch = first_batch(data)
    expected = model.forward_batch(batch)
    torch.save(batch.cpu(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close(model.forward_batch(loaded.cuda()), expected)


def test_blocks_by_hand_need_no_wait_and_sizing_other_blocks_needs_one():
    batch, conv = first_batch(graph().cuda()), SAGEConv(8, 8).cuda()
    with recorded_waits() as seen:
        x = batch.x
        for block in to_blocks(batch):
            x = conv(x, block)
    assert (len(x), len(seen)) == (6, 0)
    whole = trimming.whole_block(batch.edge_index.clone(), batch.num_nodes, batch.num_nodes)
    with recorded_waits() as seen:
        trimming.trim({None: whole}, {None: 6}, 3)
    assert len(seen) == 1


def user_step(data, predict, model, fanouts=FANOUTS, batch_size=6):
    loader = NeighborLoader(data, fanouts, batch_size=batch_size, fetch_features=False)
    batches, optimizer = iter(loader), torch.optim.Adam(model.parameters(), fused=True)

    def step():
        batch = next(batches)
        optimizer.zero_grad()
        cross_entropy(predict(batch, data.x), batch.y[: batch.batch_size]).backward()
        optimizer.step()

    step()  # whatever happens only once
    return step


def test_step_waits_once():
    model = GraphSAGE(8, 16, 3, 3, dropout=0.5).cuda()
    step = user_step(graph().cuda(), model.forward_batch, model)
    with recorded_waits() as seen:
        step()
    assert len(seen) == 1


def calls_in_a_step(predict, model):
    """Labels, loss and Adam included, on enough edges that each gradient looks for hubs."""
    step = user_step(graph(3000, 30_000).cuda(), predict, model, [24, 1, 1])
    with interpreted(), logged() as log:
        step()
    calls = of_kind(log, "op", "launch")
    assert [entry.name for entry in calls].count("fold_rows") == 3 + 2 * 2
    return calls


@pretend_only
def test_step_of_three_layers_makes_at_most_60_calls():
    model = GraphSAGE(8, 8, 3, 8, dropout=0.5).cuda()
    assert len(calls := calls_in_a_step(model.forward_batch, model)) <= 60, "\n".join(
        map(str, calls)
    )
