"""A run beside other things: callbacks, threads, limits, and data in other units or layouts."""

import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch_geometric.nn import GraphSAGE

from benchmarks.scale import private_memory
from pyg_sage_ext import NeighborLoader, TrainedModel, read_graph, to_minibatch
from tests.train.helpers import changed, quick_fit, same_weights, small_graph, weights


def test_on_epoch_gets_each_record_and_only_true_stops():
    records = []
    whole = quick_fit(small_graph(), on_epoch=lambda record: records.append(record) or 17)
    assert records == whole.report["history"] and len(records) == 3
    stopped = quick_fit(small_graph(), epochs=9, on_epoch=lambda record: record["epoch"] == 3)
    assert same_weights(stopped, whole) and not stopped.report["interrupted"]


@pytest.mark.parametrize("variant", ["mean", "gcn", "maxpool"])
def test_the_unit_of_edge_weights_does_not_matter(variant):
    data = small_graph()
    data.edge_weight = torch.rand(data.num_edges)
    other = changed(data, edge_weight=data.edge_weight * 2.0**30)
    first, second = (quick_fit(graph, variant=variant) for graph in (data, other))
    assert same_weights(first, second)
    assert torch.equal(first.predict(data).probabilities, second.predict(other).probabilities)
    model, batch = second.model, next(iter(NeighborLoader(other, [-1, -1], batch_size=240)))
    for out in (
        model(other.x, other.edge_index, other.edge_weight),
        model.forward_batch(batch),
        model.forward_batch(batch),  # so the first call has left the batch as it was
        to_minibatch(model)(batch),
        model.inference(NeighborLoader(other, [-1], batch_size=64), edge_weight=other.edge_weight),
    ):
        torch.testing.assert_close(out.softmax(1), second.predict(other).probabilities)


def test_features_stored_by_column_train_alike_and_are_never_copied_whole():
    data = small_graph()
    by_column = data.x.T.contiguous().T

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            copies = func.__name__ in ("contiguous", "index_select", "clone")
            assert not (copies and args[0].stride() == by_column.stride())
            return func(*args, **kwargs or {})

    other = changed(data, x=by_column)
    with Watch():
        trained = quick_fit(other, standardize=False)
        trained.predict(other)
    torch.testing.assert_close(weights(trained), weights(quick_fit(data, standardize=False)))


@pytest.mark.parametrize("options", [{}, {"variant": "lstm"}, {"layer_norm": True}], ids=str)
def test_fits_and_loads_in_threads_are_as_alone_and_leave_the_generator(options, tmp_path):
    pytest.importorskip("safetensors")
    data, options = small_graph(), options | {"batch_size": 24, "num_neighbors": [3, 3]}
    alone = quick_fit(data, **options)
    alone.save(tmp_path / "model.sage")
    torch.manual_seed(1)
    drawn = []
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=[1]) as pool:
        jobs = [pool.submit(quick_fit, data, **options) for _ in range(2)]
        jobs += [pool.submit(TrainedModel.load, tmp_path / "model.sage") for _ in range(4)]
        while len(drawn) < 2000 and not all(job.done() for job in jobs):
            drawn.append(torch.rand(1))
    assert all(same_weights(job.result(), alone) for job in jobs)
    drawn.append(torch.rand(1))
    torch.manual_seed(1)
    assert drawn == [torch.rand(1) for _ in drawn]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of memory")
@pytest.mark.parametrize(
    ("options", "needs"),
    [  # 2, 4 and 13 square matrices, at 24 bytes a weight
        ({"num_layers": 3}, "3.0"),
        ({"variant": "maxpool", "linear_head": True}, "6.0"),
        ({"variant": "lstm"}, "19.5"),
    ],
    ids=str,
)
def test_a_model_too_large_for_the_processs_limit_is_refused_at_once(monkeypatch, options, needs):
    data, limits = small_graph(), {resource.RLIMIT_DATA: (private_memory() + 2**30,) * 2}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind, (-1, -1)))
    with pytest.raises(MemoryError, match=rf"needs {needs} GiB .* can have 1\.0. Lower `hidden"):
        quick_fit(data, hidden_channels=8192, **options)


def test_only_a_long_table_gets_the_defaults_that_fit_more_closely():
    pytest.importorskip("duckdb")
    pandas = pytest.importorskip("pandas")
    plain = small_graph(1700)
    nodes = pandas.DataFrame({"id": range(1700), "size": plain.x[:, 0], "kind": plain.y})
    edges = pandas.DataFrame(plain.edge_index.T.numpy(), columns=["source", "target"])
    data = read_graph(edges, features=nodes, labels=nodes, label_column="kind")

    def settings(graph, **options):
        found = quick_fit(graph, epochs=1, **options).report["settings"]
        return [found[name] for name in ("linear_head", "dropout", "weight_decay")]

    assert settings(data) == [True, 0.2, 0]
    assert settings(data, linear_head=False, dropout=0.1) == [False, 0.1, 0]
    short = changed(data, train_mask=torch.arange(1700) < 900)
    assert settings(plain) == settings(short) == [False, 0.5, 5e-4]


def test_a_linear_head_reads_the_embedding_and_loads_into_pygs_model():
    data = small_graph()
    trained, stock = quick_fit(data, linear_head=True), GraphSAGE(8, 16, 2, 3, jk="last")
    stock.load_state_dict(trained.model.state_dict())
    for out in (stock(trained.features(data), data.edge_index), stock.lin(trained.embed(data))):
        torch.testing.assert_close(out.softmax(1), trained.predict(data).probabilities)
