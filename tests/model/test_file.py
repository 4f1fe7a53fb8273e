import json
import pickle
import resource
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data

from pyg_sage_ext import TrainedModel
from pyg_sage_ext.model import archive
from tests.train.helpers import exit_codes, quick_fit, same_weights, small_graph

safetensors = pytest.importorskip("safetensors.torch")

VERSION_1 = Path(__file__).with_name("version1.sage")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.sage"
    path.write_bytes(VERSION_1.read_bytes())
    return path


@pytest.mark.parametrize(
    ("change", "options"),
    [
        ({"class_names": ["é", "b", "=c"]}, {"layer_norm": True}),
        ({}, {"recipe": "paper", "variant": "maxpool"}),
        ({}, {"recipe": "authors", "variant": "lstm"}),
        ({}, {"unsupervised": True, "standardize": True}),
        ({"x": None}, {"variant": "gcn"}),
        ({"x": None}, {"node_table": 4}),
    ],
    ids=str,
)
def test_a_loaded_model_is_the_saved_one(path, change, options):
    data = small_graph(**change)
    trained = quick_fit(data, epochs=1, num_neighbors=[3, 3], **options)
    trained.save(path)
    state = torch.get_rng_state()
    loaded = TrainedModel.load(path)
    assert torch.equal(torch.get_rng_state(), state)
    assert same_weights(loaded, trained) and loaded.report == trained.report
    assert torch.equal(loaded.predict(data).probabilities, trained.predict(data).probabilities)
    assert loaded.predict(data).labels == trained.predict(data).labels


def test_a_version_1_file_gives_what_its_tensors_say():
    """The expected values are worked out in plain PyTorch. Never write this file anew."""
    tensors = safetensors.load_file(VERSION_1)
    x = torch.tensor([[30.0, 1], [50, -2], [80, 0.5]])
    neighbours = torch.tensor([[0, 1, 0], [0.5, 0, 0.5], [0, 1, 0]])
    h = (x - tensors["mean"]) / tensors["scale"]
    for layer in range(2):
        left, bias, right = (
            tensors[f"model.convs.{layer}.{name}"]
            for name in ("lin_l.weight", "lin_l.bias", "lin_r.weight")
        )
        h = h.relu() if layer else h
        h = neighbours @ h @ left.T + bias + h @ right.T
    data = Data(x.flip(1), neighbours.nonzero().T, feature_names=["score", "age"], directed=False)
    prediction = TrainedModel.load(VERSION_1).predict(data)
    torch.testing.assert_close(prediction.probabilities, h.softmax(1))
    assert prediction.classes == ["red", "green", "blue"]


def test_the_file_is_safetensors_with_a_json_header_that_lists_no_names(path):
    ids = [f"node {node}" for node in range(240)]
    data = small_graph(x=None, node_ids=ids, class_names=["red", "green", "blue"])
    quick_fit(data, node_table=4).save(path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert (metadata["format"], metadata["version"]) == ("pyg-sage model", "3")
    assert json.loads(metadata["header"]).keys() == {"architecture", "schema", "head", "report"}
    assert ids[7] not in metadata["header"] and "green" not in metadata["header"]
    assert TrainedModel.load(path).predict(data, ids[7:8]).classes == data.class_names


@pytest.mark.slow
def test_ids_beyond_the_size_limit_of_a_header_are_saved_and_loaded(path):
    ids = [f"{node:0500}" for node in range(210_000)]  # 105 MB
    y = torch.where(torch.arange(len(ids)) < 20, torch.arange(len(ids)) % 2, -1)
    data = Data(edge_index=torch.tensor([[0], [1]]), y=y, node_ids=ids)
    trained = quick_fit(data, node_table=1, epochs=1)
    trained.save(path)
    assert torch.equal(TrainedModel.load(path).embed(data, ids[-1:]), trained.embed(data, ids[-1:]))


def test_no_path_of_the_training_machine_is_saved(path, tmp_path):
    quick_fit(small_graph(), checkpoint=tmp_path / "run", scratch=tmp_path).save(path)
    assert tmp_path.name.encode() not in path.read_bytes()


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:100],
        lambda content: content[:-1],
        lambda content: content + b"\0",
        lambda content: content[:-3] + bytes([content[-3] ^ 1]) + content[-2:],
        lambda content: content.replace(b"green", b"greed"),
        lambda content: pickle.dumps({"a": 1}),
    ],
)
def test_a_damaged_file_is_refused(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"model\.sage is damaged"):
        TrainedModel.load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    path.write_bytes(path.read_bytes().replace(b'"version":"1"', b'"version":"4"'))
    with pytest.raises(ValueError, match=r"version '4'.*upgrade"):
        TrainedModel.load(path)


def test_another_kind_of_file_is_named(path):
    safetensors.save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="safetensors file from elsewhere"):
        TrainedModel.load(path)
    archive.write_archive(path, "checkpoint", {}, {"weight": torch.ones(1)})
    with pytest.raises(ValueError, match="but a pyg-sage checkpoint"):
        TrainedModel.load(path)
    with pytest.raises(FileNotFoundError, match=r"absent\.sage"):
        TrainedModel.load(path.with_name("absent.sage"))


@pytest.mark.parametrize(
    "change",
    [
        lambda header, tensors: tensors.pop("mean"),
        lambda header, tensors: header["architecture"].update(hidden_channels=5),
        lambda header, tensors: header["schema"].update(unknown=5),
        lambda header, tensors: header.pop("schema"),
    ],
)
def test_weights_that_do_not_match_the_header_are_refused(path, change):
    TrainedModel.load(path).save(path)
    _, header, tensors = archive.read_archive(path, "model")
    change(header, tensors)
    archive.write_archive(path, "model", header, tensors)
    with pytest.raises(ValueError, match="does not match the model it describes"):
        TrainedModel.load(path)


def test_a_file_too_large_for_memory_is_refused_before_it_is_read(path, monkeypatch):
    monkeypatch.setattr("pyg_sage_ext.graph.memory.physical_memory", lambda: 1000)
    with pytest.raises(MemoryError, match=r"Loading .*model\.sage needs"):
        TrainedModel.load(path)


def _save_on_a_full_disk(path):
    trained = TrainedModel.load(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))  # Writes fail part way, as when full.
    with pytest.raises(OSError, match=r"model\.sage"):
        trained.save(path)


def test_a_full_disk_leaves_the_earlier_file_whole(path):
    assert exit_codes(_save_on_a_full_disk, [path]) == [0]
    assert path.read_bytes() == VERSION_1.read_bytes()
    assert list(path.parent.iterdir()) == [path]
