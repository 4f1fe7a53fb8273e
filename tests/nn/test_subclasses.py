"""What a subclass may name and override, and what `forward_batch` says when it loses something."""

import warnings

import pytest
import torch
import torch_geometric.loader
import torch_geometric.nn as pyg
from torch_geometric.data import Data

import pyg_sage_ext as ext
from pyg_sage_ext.nn.recipes import VARIANTS
from tests.nn.deferred.common import SEEDS, batch_of, graph
from tests.nn.deferred.common import WIDTH as W


def test_our_classes_take_no_name_but_documented_and_prefixed_ones():
    documented = {"forward_batch", "variant", "recipe", "classifier", "lin", "lstm"}
    pairs = [(kind(4, 4, act="relu"), pyg.SAGEConv(4, 4)) for kind in VARIANTS.values()]
    for ours, theirs in [*pairs, (ext.GraphSAGE(4, 4, 2), pyg.GraphSAGE(4, 4, 2))]:
        added = set(dir(ours)) - set(dir(theirs)) - documented
        assert not {name for name in added if not name.startswith(("_sage_", "__"))}


@pytest.mark.parametrize("name", ["_embedding", "_head", "_act", "_weight", "classifier", "recipe"])
def test_subclasses_own_modules_are_run(name):
    def with_own(base, *arguments):
        class Own(base):
            def __init__(self):
                super().__init__(*arguments)
                setattr(self, name, torch.nn.Linear(W, W))

            def forward(self, x, edge_index):
                return super().forward(getattr(self, name)(x), edge_index)

        torch.manual_seed(0)
        return Own().double()

    data = graph()
    for kind, arguments in ("GraphSAGE", (W, W, 2)), ("SAGEConv", (W, W)):
        ours, theirs = (with_own(getattr(library, kind), *arguments) for library in (ext, pyg))
        ours.load_state_dict(theirs.state_dict())
        torch.testing.assert_close(ours(data.x, data.edge_index), theirs(data.x, data.edge_index))


def said_in_two_steps(model, batch):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            model.double().forward_batch(batch)
    return [(str(each.message), each.filename) for each in said]


@pytest.mark.filterwarnings("error::UserWarning")
def test_forward_batch_runs_a_subclasses_forward_and_the_hooks():
    class Classifier(ext.GraphSAGE):
        def forward(self, x, edge_index):
            return super().forward(x, edge_index).log_softmax(-1)

    hooked = ext.GraphSAGE(W, 8, 2)
    hooked.register_forward_hook(lambda _, inputs, out: out.tanh())
    data = graph()
    batch = batch_of(data, fetch_features=False)
    for model in Classifier(W, 8, 2).double(), hooked.double():
        expected = model(data.x[batch.n_id], batch.edge_index)[:SEEDS]
        torch.testing.assert_close(model.forward_batch(batch, data.x), expected)
        with pytest.raises(ValueError, match=r"cannot run .* own forward or hooks"):
            model.forward_batch(batch_of(data, resample=True))


def test_a_subclasses_forward_batch_adds_its_own_head_once():
    class Doubled(ext.GraphSAGE):
        def forward(self, x, edge_index):
            return 2 * super().forward(x, edge_index)

        def forward_batch(self, batch):
            return 2 * super().forward_batch(batch)

    batch, model = batch_of(graph()), Doubled(W, 8, 2).double()
    torch.testing.assert_close(model.forward_batch(batch), model(batch.x, batch.edge_index)[:SEEDS])


@pytest.mark.filterwarnings("ignore:forward_batch loses")
@pytest.mark.parametrize("name", ["act", "dropout", "lin"])
def test_forward_batch_gives_all_rows_to_a_step_that_mixes_them(name):
    batch, model = batch_of(graph()), ext.GraphSAGE(W, 8, 2, jk="last").double()
    setattr(model, name, torch.nn.Softmax(0))
    torch.testing.assert_close(model.forward_batch(batch), model(batch.x, batch.edge_index)[:SEEDS])


@pytest.mark.filterwarnings("error::UserWarning")
def test_forward_that_calls_forward_batch_is_not_warned():
    class Sampled(ext.GraphSAGE):
        def forward(self, batch):
            return self.forward_batch(batch).log_softmax(-1)

    model, batch = Sampled(W, 8, 2).double(), batch_of(graph())
    expected = ext.GraphSAGE.forward(model, batch.x, batch.edge_index)[:SEEDS].log_softmax(-1)
    for call in model, model.forward_batch, ext.to_minibatch(model):
        torch.testing.assert_close(call(batch), expected)


def test_forward_batch_says_once_that_a_norm_needs_all_rows():
    model = ext.GraphSAGE(W, 8, 2, norm="graph_norm")
    ((message, filename),) = said_in_two_steps(model, batch_of(graph()))
    assert "every row" in message and "GraphNorm" in message and filename == __file__


@pytest.mark.parametrize("options", [{}, {"resample": True}])
def test_sampling_weights_need_not_scale_the_messages(options):
    data, model = graph(), ext.GraphSAGE(W, 8, 2).double()
    data.edge_weight = torch.rand(data.num_edges)
    batch = batch_of(data, weight_attr="edge_weight", **options)
    weighted, plain = model.forward_batch(batch), model.forward_batch(batch, use_edge_weight=False)
    del batch.edge_weight
    assert torch.equal(plain, model.forward_batch(batch)) and not torch.equal(plain, weighted)


@pytest.mark.parametrize("norm", [None, "batch_norm"])  # which needs all rows
@pytest.mark.filterwarnings("ignore:forward_batch loses")
def test_a_matrixs_values_stay_weights_without_edge_weight(norm):
    x, model = graph().x, ext.GraphSAGE(W, 8, 2, norm=norm).double()
    adj_t = torch.rand(300, 300, dtype=x.dtype).sub(0.98).relu().mul(100).to_sparse_csr()
    found = model.forward_batch(Data(x, adj_t=adj_t, batch_size=SEEDS), use_edge_weight=False)
    torch.testing.assert_close(found, model(x, adj_t)[:SEEDS])


def test_inference_names_missing_features():
    loader = ext.NeighborLoader(Data(edge_index=graph().edge_index, num_nodes=300), [-1])
    with pytest.raises(ValueError, match=r"has no features \(x\)"):
        ext.GraphSAGE(W, 8, 2).eval().inference(loader)


@pytest.mark.parametrize("library", [ext, pyg])
@pytest.mark.parametrize("is_exact", [False, True])
def test_inference_gives_the_input_nodes_order_whatever_the_loaders(library, is_exact):
    data, model, nodes = graph(), ext.GraphSAGE(W, 8, 2).double().eval(), torch.randperm(300)
    fanouts = [-1 if is_exact else 1000]
    if library is pyg:
        options = {"neighbor_sampler": ext.NeighborSampler(data, fanouts)}
        library = torch_geometric.loader
    else:
        options = {}
    options |= {"batch_size": 64, "shuffle": True, "drop_last": True}
    loader = library.NeighborLoader(data, fanouts, nodes, **options)
    torch.testing.assert_close(model.inference(loader), model(data.x, data.edge_index)[nodes])
