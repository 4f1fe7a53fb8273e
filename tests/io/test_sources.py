"""The graphs that are not tables: the built-in one, PyG's data sets, and the paper's format."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from pyg_sage_ext.io.datasets import load_dataset
from pyg_sage_ext.io.graphsage import read_graphsage
from tests.io.files import edges_of, features_of, labels_of

FILES = {
    "G": {
        "nodes": [
            {"id": "b", "val": False, "test": False},
            {"id": "c", "val": False, "test": True},
            {"id": "a", "val": True, "test": False},
        ],
        "links": [{"source": 0, "target": 1}],
    },
    "id_map": {"a": 0, "b": 1, "c": 2},
    "class_map": {"a": [1, 0], "b": [1, 1]},
}


def graphsage(link_ends=None, **changes):
    for part, content in (FILES | changes).items():
        Path(f"g-{part}.json").write_text(json.dumps(content))
    np.save("g-feats.npy", np.array([[1.0], [2.0], [3.0]]))
    return read_graphsage("g", link_ends)


def test_the_generated_graph_repeats_and_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    first, second = load_dataset("generated", "data"), load_dataset("Generated", "data")
    assert first.validate() and first.is_undirected()
    assert first.x.equal(second.x) and first.edge_index.equal(second.edge_index)
    assert torch.get_rng_state().equal(state)
    assert not Path("data").exists()


def test_an_unknown_data_set_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'Kora'.*Cora, CiteSeer"):
        load_dataset("Kora", "data")


def test_a_data_set_comes_from_pygs_root_with_its_split(shared_data, capsys):
    shutil.copytree(shared_data / "Cora" / "raw", "root/Cora/raw")
    data = load_dataset("cora", "root")
    assert (data.num_nodes, int(data.train_mask.sum())) == (2708, 140)
    assert capsys.readouterr().out == ""


def test_the_papers_format_joins_by_id_and_leaves_absent_nodes_unlabelled():
    data = graphsage()
    assert edges_of(data) == [("b", "c"), ("c", "b")]
    assert features_of(data) == {"a": [1], "b": [2], "c": [3]}
    assert labels_of(data) == {"a": {"0"}, "b": {"0", "1"}}
    masks = [data[f"{part}_mask"].tolist() for part in ("val", "train", "test")]
    assert masks == torch.eye(3, dtype=torch.bool).tolist()
    assert labels_of(graphsage(class_map={"c": 7, "a": 2})) == {"a": "2", "c": "7"}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"G": {"nodes": []}}, 'must hold "nodes"'),
        ({"G": FILES["G"] | {"links": [{"source": 0, "target": 3}]}}, "a link ends at 3"),
        ({"id_map": {"a": 0, "b": 1}}, "give node 'c' a row number"),
        ({"id_map": {"a": 0, "b": 0, "c": 1}}, "gives row 0 to both"),
        ({"id_map": {"a": 0, "b": 1, "c": 5}}, "6 rows or more"),
        ({"class_map": {"a": [1, 0], "b": [1]}}, "node 'b' a list of 2 zeros and ones"),
    ],
)
def test_bad_files_of_the_papers_format_are_refused_with_their_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        graphsage(**changes)


def test_links_that_may_hold_positions_or_ids_are_read_as_the_flag_says():
    nodes, pairs = [{"id": node} for node in (2, 0, 1)], [(2, 0), (0, 1)]
    links = [{"source": source, "target": target} for source, target in pairs]
    graph = {"directed": True, "nodes": nodes, "links": links}
    files = {"G": graph, "id_map": {"0": 0, "1": 1, "2": 2}, "class_map": {"0": 1}}
    by_id, by_position = [("0", "1"), ("2", "0")], [("1", "2"), ("2", "0")]
    with pytest.raises(ValueError, match="--link-ends positions or --link-ends ids"):
        graphsage(**files)
    assert edges_of(graphsage("positions", **files)) == by_position
    assert edges_of(graphsage("ids", **files)) == by_id
    graph["edges"] = graph.pop("links")
    assert edges_of(graphsage(**files)) == by_id
    named = FILES["G"] | {"links": [{"source": "a", "target": "b"}]}
    assert edges_of(graphsage(G=named)) == [("a", "b"), ("b", "a")]


def test_a_damaged_matrix_of_the_papers_format_is_named():
    graphsage()
    Path("g-feats.npy").write_text("1\n2\n3\n")
    with pytest.raises(ValueError, match=r"g-feats\.npy is not a whole"):
        read_graphsage("g")


def test_toy_ppi_is_read_whole(shared_data):
    with tarfile.open(shared_data / "toy-ppi.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            Path(Path(member.name).name).write_bytes(archive.extractfile(member).read())
    data = read_graphsage("toy-ppi")
    assert (data.x.shape, data.y.shape) == ((14755, 50), (14755, 121))
    assert int((data.edge_index[0] <= data.edge_index[1]).sum()) == 228_431
