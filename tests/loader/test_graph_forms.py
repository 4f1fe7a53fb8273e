"""Graphs as PyG's transforms, batching and Lightning module leave them."""

import re
from pathlib import Path

import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Batch, Data
from torch_geometric.utils import coalesce

from pyg_sage_ext import GraphSAGE, NeighborLoader, NeighborSampler
from tests.loader.graphs import WRITES, first, random_graph, typed_graph


def shuffled(batch):
    """Keeps the seeds first."""
    rest = batch.batch_size + torch.randperm(batch.num_nodes - batch.batch_size)
    return batch.subgraph(torch.cat([torch.arange(batch.batch_size), rest]))


def with_x(change):
    def transform(batch):
        batch.x = change(batch.x)
        return batch

    return transform


@pytest.mark.parametrize(
    "transform",
    [
        T.NormalizeFeatures(),
        T.Compose([T.AddSelfLoops(), T.Constant()]),
        with_x(lambda x: x[:, :2]),
        with_x(lambda x: x.to(torch.half)),
        with_x(lambda x: x[torch.arange(len(x)).flip(0)]),
    ],
)
def test_a_transform_of_features_that_are_not_fetched_is_refused(transform):
    loader = NeighborLoader(
        random_graph(), [2], batch_size=3, transform=transform, fetch_features=False
    )
    with pytest.raises(ValueError, match="reads or changes x"):
        first(loader)


@pytest.mark.parametrize("has_own_ids", [False, True])
@pytest.mark.parametrize("transform", [shuffled, T.ToDevice("cpu"), T.AddSelfLoops()])
def test_a_transform_of_the_structure_needs_no_features(transform, has_own_ids):
    data, model, outs = random_graph(), GraphSAGE(3, 4, 2), []
    if has_own_ids:
        data.n_id = 1000 - 3 * torch.arange(data.num_nodes)
    for fetch in True, False:
        torch.manual_seed(1)
        batch = first(
            NeighborLoader(data, [3, 3], batch_size=3, transform=transform, fetch_features=fetch)
        )
        assert ("x" in batch) == fetch
        outs.append(model.forward_batch(batch, None if fetch else data.x))
    torch.testing.assert_close(*outs)
    batch.n_id = batch.n_id + 5000
    with pytest.raises(ValueError, match="nodes changed after sampling"):
        model.forward_batch(batch, data.x)


def test_a_transform_of_resampled_edges_is_refused():
    loader = NeighborLoader(random_graph(), [2], transform=T.AddSelfLoops(), resample=True)
    with pytest.raises(ValueError, match="changes the edges"):
        first(loader)


def test_batches_of_several_joined_graphs_count_their_seeds():
    data, model = Batch.from_data_list([random_graph() for _ in range(3)]), GraphSAGE(3, 4, 2)
    batch = first(NeighborLoader(data, [-1, -1], input_nodes=torch.arange(36, 44), batch_size=8))
    assert (batch.batch_size, data.batch_size) == (8, 3)
    expected = model(data.x, data.edge_index, data.edge_weight)[36:44]
    torch.testing.assert_close(model.forward_batch(batch), expected)

    typed = Batch.from_data_list([typed_graph(), typed_graph()])
    batch = first(NeighborLoader(typed, [2], input_nodes="paper", batch_size=8))
    assert batch["paper"].batch_size == 8


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo], ids=str)
@pytest.mark.parametrize("remove", [True, False])
def test_a_torch_sparse_adjacency_comes_back_with_its_values(remove, layout):
    edge_index = coalesce(torch.randint(30, (2, 120)))
    values = torch.rand(edge_index.size(1))
    data = Data(x=torch.randn(30, 3), edge_index=edge_index, edge_weight=values, tag=values + 1)
    data = T.ToSparseTensor(remove_edge_index=remove, layout=layout)(data)
    batch = first(NeighborLoader(data, [-1, -1], batch_size=5))
    assert batch.adj_t.layout == layout and ("edge_index" in batch) != remove
    whole = data.adj_t.to_dense()
    assert torch.equal(batch.adj_t.to_dense()[:5], whole[:5, batch.n_id])
    torch.testing.assert_close(batch.tag.sum() - len(batch.tag), batch.adj_t.to_dense().sum())
    model = GraphSAGE(3, 4, 2)
    torch.testing.assert_close(model.forward_batch(batch), model(data.x, data.adj_t)[:5])


@pytest.mark.parametrize("remove", [True, False])
def test_each_edge_type_gets_its_part_of_a_torch_sparse_adjacency(remove):
    data = typed_graph()
    for store in data.edge_stores:
        del store.edge_time  # the matrix merges repeated edges, which this would not follow
    data = T.ToSparseTensor(remove_edge_index=remove, layout=torch.sparse_csr)(data)
    batch = first(NeighborLoader(data, [-1], input_nodes="paper", batch_size=6))
    expected = data[WRITES].adj_t.to_dense()[:6, batch["author"].n_id]
    assert torch.equal(batch[WRITES].adj_t.to_dense()[:6], expected)


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_on_our_sampler_and_validates_with_its_own_fan_outs():
    lightning = pytest.importorskip("lightning")
    from torch_geometric.data.lightning import LightningNodeData

    data, seen = random_graph(), []
    data.train_mask, data.val_mask = torch.arange(40) < 32, torch.arange(40) >= 32

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = GraphSAGE(3, 4, 2)

        def training_step(self, batch, _):
            return self.model.forward_batch(batch).square().mean()

        def validation_step(self, batch, _):
            seen.append(self.model.forward_batch(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    options = {"eval_loader_kwargs": {"num_neighbors": [-1, -1]}, "batch_size": 8}
    module, batches = (
        Module(),
        LightningNodeData(data, node_sampler=NeighborSampler(data, [1, 1]), **options),
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
    trainer.fit(module, datamodule=batches)
    assert trainer.global_step == 4
    expected = module.model(data.x, data.edge_index, data.edge_weight)[32:]
    torch.testing.assert_close(seen[-1], expected)


def test_the_manuals_lightning_recipe_runs():
    pytest.importorskip("lightning")  # hence the fence "py", which the test of all pages skips
    page = (Path(__file__).parents[2] / "docs" / "sampling.md").read_text("utf-8")
    (recipe,) = re.findall(r"^```py\n(.*?)^```", page, re.S | re.M)
    given = {"torch": torch, "NeighborSampler": NeighborSampler, "data": random_graph(100)}
    exec(recipe, {**given, "model": GraphSAGE(3, 4, 2)})
