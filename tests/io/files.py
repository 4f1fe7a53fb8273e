"""Reading a graph from the text of its files, and looking at it by id."""

import warnings
from pathlib import Path

import pytest

from pyg_sage_ext import read_graph
from pyg_sage_ext.graph.pyg import to_pyg
from pyg_sage_ext.io.messages import respelt
from pyg_sage_ext.io.read import read_tables

TRIANGLE = "source,target\na,b\nb,c\nc,a\n"
TRIANGLE_EDGES = {("a", "b"), ("b", "c"), ("c", "a")}


def saved(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(edges=TRIANGLE, **options):
    """Text stands for a file that holds it. A warning fails the test."""
    options["edges"] = edges
    for role in ("edges", "features", "labels"):
        content = options.get(role)
        if isinstance(content, str | bytes):
            options[role] = saved(f"{role}.{'json' if content[:1] == '{' else 'csv'}", content)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "Sparse")
        return read_graph(**options)


def readings(edges=TRIANGLE, *, match, **options):
    """The keywords that a refusal offers, each ready to paste."""
    with pytest.raises(ValueError, match=match) as refusal:
        read(edges, **options)
    found = []
    respelt(str(refusal.value), found.append)
    return found


def read_for_model(options, vocabulary=None, remembered=None):
    return to_pyg(*read_tables(options, vocabulary, remembered))


def edges_of(data):
    return [(data.node_ids[s], data.node_ids[t]) for s, t in data.edge_index.T.tolist()]


def weights_of(data):
    return dict(zip(edges_of(data), data.edge_weight.tolist(), strict=True))


def features_of(data):
    return dict(zip(data.node_ids, data.x.to_dense().tolist(), strict=True))


def labels_of(data):
    """A node's class, or its set of classes. Nodes without a label are left out."""
    names, labels = data.class_names, {}
    for node, y in zip(data.node_ids, data.y.tolist(), strict=True):
        if isinstance(y, list) and max(y) >= 0:
            labels[node] = {name for name, flag in zip(names, y, strict=True) if flag == 1}
        elif isinstance(y, int) and y >= 0:
            labels[node] = names[y]
    return labels


def cases(named):
    """Parametrises `text`, or `text` and `expected`, by a dict from each case's name."""
    names = "text, expected" if isinstance(next(iter(named.values())), tuple) else "text"
    return pytest.mark.parametrize(names, named.values(), ids=named.keys())
