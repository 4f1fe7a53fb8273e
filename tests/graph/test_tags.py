import pandas as pd
import pytest
import torch

from pyg_sage_ext import fit, read_graph
from pyg_sage_ext.cli.main import main
from pyg_sage_ext.graph import tags
from tests.train.helpers import same_weights

QUICK = {"epochs": 2, "hidden_channels": 8, "progress": False}


def tables(nodes, classes):
    """Each node has three tags, but every tenth has none given."""
    ids = torch.arange(nodes).tolist()
    edges = pd.DataFrame({"source": ids, "target": [(node + 7) % nodes for node in ids]})
    cells = ["|".join(f"t{(node + k) % classes}" for k in (0, 1, 5)) for node in ids]
    cells[9::10] = [""] * len(cells[9::10])
    return {"edges": edges, "labels": pd.DataFrame({"id": ids, "label": cells})}


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(tags, "_DENSE_CELLS", 0)


def test_memory_follows_the_tags_given():
    data = read_graph(**tables(5000, 2000))
    assert data.y.shape == (5000, 2000) and len(data.y.values()) == 3 * 4500 + 500
    y = tags.dense(tags.take(data.y, torch.tensor([9, 2])))
    assert (y[0] == -1).all() and y[1].sum() == 3
    assert {data.class_names[c] for c in y[1].nonzero()} == {"t2", "t3", "t7"}


@pytest.mark.parametrize("more", [{}, {"class_weight": "balanced"}, {"unsupervised": True}])
def test_sparse_labels_train_as_dense_ones_do(more, request):
    dense = read_graph(**tables(300, 120))
    request.getfixturevalue("any_size")
    sparse = read_graph(**tables(300, 120))
    assert sparse.y.is_sparse_csr and torch.equal(tags.dense(sparse.y), dense.y)
    sparse.y = sparse.y.to_sparse_coo().float()
    first, second = (fit(data, **QUICK, **more) for data in (dense, sparse))
    assert same_weights(first, second)
    for key in "scores", "baseline_scores", "nodes":
        assert first.report[key] == second.report[key]


def test_the_command_trains_and_resumes_on_sparse_labels(any_size, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, table in tables(300, 120).items():
        table.to_csv(f"{name}.csv", index=False)
    train = "train --edges edges.csv --labels labels.csv --checkpoint run --resume --epochs"
    for epochs in 1, 2:
        assert main(f"{train} {epochs}".split()) == 0
    assert "270 labelled nodes, 120 classes" in capsys.readouterr().err


def test_a_sparse_y_of_other_values_is_refused(any_size):
    data = read_graph(**tables(300, 120))
    data.y = data.y * 2
    with pytest.raises(ValueError, match="sparse y holds 1 for each label"):
        fit(data, **QUICK)
