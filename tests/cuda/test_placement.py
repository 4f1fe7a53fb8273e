"""Where `fit` puts the edges, the features and the buffers of inference."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pyg_sage_ext.cli.report import score_lines
from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.mapped import Mapped
from pyg_sage_ext.graph.pinned import pinning
from pyg_sage_ext.model.network import View
from pyg_sage_ext.model.placement import Placement
from pyg_sage_ext.train.batches import Batches
from tests.cuda.helpers import (
    assert_follows_the_cpu,
    assert_same_weights,
    graph,
    labelled_graph,
    losses,
    trained,
    waits_per_epoch,
)

# Bytes that are free, for a graph whose edges take 2 kB, its features 60 kB and inference 24 kB.
ALL, NOT_FEATURES, EDGES_ALONE, NOTHING = 2**30, 100_000, 20_000, 1000
CUDA = torch.device("cuda", 0)


def wide_graph():
    return labelled_graph(x=graph(width=256).x)


def places(model):
    return tuple(model.report["placement"][part] for part in ("edges", "features", "inference"))


@pytest.mark.parametrize(
    ("free", "expected", "steps"),
    [
        (ALL, ("device", "device", "device"), "replayed"),
        (NOT_FEATURES, ("device", "pinned", "device"), "replayed"),
        (EDGES_ALONE, ("device", "pinned", "host"), "replayed"),
        (NOTHING, ("host", "host", "host"), "eager"),
    ],
)
def test_each_part_goes_to_the_device_if_it_fits(free_bytes, free, expected, steps):
    free_bytes(free)
    data = wide_graph()
    model = assert_follows_the_cpu(data)
    assert (places(model), model.report["steps"]) == (expected, steps)
    assert f"features: {expected[1]}" in "".join(score_lines(model.report))
    assert data.x.is_cpu and not data.x.is_pinned()

    some = torch.tensor([7, 2])
    there = model.predict(data).probabilities, model.embed(data, some)
    model._network.cpu()
    here = model.predict(data).probabilities, model.embed(data, some)
    torch.testing.assert_close(there, here, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("card", "buffers"), [(24, True), (8, False)])
def test_graph_the_size_of_ogbn_products_trains_on_the_device(free_bytes, card, buffers):
    nodes, meta = 2_449_029, {"device": "meta"}
    rowptr = torch.empty(nodes + 1, dtype=torch.int64, **meta)
    col = torch.empty(123_718_280, dtype=torch.int32, **meta)
    relation = SimpleNamespace(rowptr=rowptr, col=col, message_weight=None)
    topology = SimpleNamespace(relations={None: relation}, num_nodes={None: nodes})
    view = View(topology, {None: Features(torch.empty(nodes, 100, **meta))})
    sizes = SimpleNamespace(hidden_channels=256, out_channels=47)
    network = SimpleNamespace(device=CUDA, architecture=sizes, head=sizes)
    free_bytes((card - 1) * 2**30)
    assert Placement.of(view, network, False, 1024 * 16 * 11) == Placement(
        CUDA, True, {None}, buffers
    )


def test_blocks_that_torch_has_cached_count_as_free(free_bytes, monkeypatch):
    free_bytes(NOTHING)
    monkeypatch.setattr(
        torch.cuda, "memory_reserved", lambda _: torch.cuda.memory_allocated() + ALL
    )
    assert places(trained(wide_graph(), epochs=1)) == ("device", "device", "device")


def test_pinned_features_are_gathered_ahead_with_no_wait(monkeypatch, free_bytes):
    counts = waits_per_epoch(monkeypatch)
    free_bytes(NOT_FEATURES)
    options = {"batch_size": 8, "standardize": True}
    replayed = assert_follows_the_cpu(wide_graph(), **options)
    assert (places(replayed)[1], counts) == ("pinned", [1, 1])
    assert_same_weights(replayed, trained(wide_graph(), cuda_graph=False, **options))


def test_eager_steps_gather_pinned_features_too(free_bytes):
    free_bytes(NOT_FEATURES)
    model = assert_follows_the_cpu(wide_graph(), unsupervised=True, steps_per_epoch=3)
    assert (places(model)[1], model.report["steps"]) == ("pinned", "eager")


def test_mapped_file_is_gathered_by_the_host_and_never_pinned(free_bytes, tmp_path):
    data = wide_graph()
    np.save(tmp_path / "x.npy", data.x.numpy())
    data.x = torch.from_numpy(np.load(tmp_path / "x.npy", mmap_mode="c"))
    free_bytes(NOT_FEATURES)
    model = assert_follows_the_cpu(data, scratch=tmp_path)
    assert places(model) == ("device", "host", "scratch")
    assert Features(data.x).rows(torch.tensor([3]), pinned=True).is_pinned()


def test_matrix_is_pinned_in_place_and_released_after_an_error():
    features = Features(graph(width=256).x.bfloat16())
    with pytest.raises(KeyError), pinning(features, CUDA) as pinned:
        assert features.x.is_pinned()
        assert torch.equal(
            pinned.rows(torch.tensor([5, 0]).cuda()).cpu(), features.x[[5, 0]].float()
        )
        with pinning(replace(features, x=features.x[1:]), CUDA):
            pass
        assert features.x.is_pinned()
        raise KeyError
    assert not features.x.is_pinned()


def test_matrix_that_torch_has_pinned_is_read_in_place(monkeypatch):
    as_cuda_lists_it = Mapped("/dev/zero (deleted)", 0, True)
    monkeypatch.setattr("pyg_sage_ext.graph.pinned.mapped_at", lambda _: as_cuda_lists_it)
    features = Features(graph().x.pin_memory())
    with pinning(features, CUDA) as pinned:
        assert torch.equal(pinned.rows(torch.tensor([5, 0]).cuda()).cpu(), features.x[[5, 0]])


def test_features_that_cannot_be_pinned_are_gathered_by_the_host(free_bytes, monkeypatch):
    refusing = SimpleNamespace(cudaHostRegister=lambda *_: 2)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: refusing)
    free_bytes(NOT_FEATURES)
    assert places(assert_follows_the_cpu(wide_graph()))[:2] == ("device", "host")


@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["bfloat16", "scaled", "float64", "by column"])
def test_features_are_read_in_place(monkeypatch, kind, home):
    x, made, build = graph().x, [], Batches.__init__
    x = {"bfloat16": x.bfloat16(), "scaled": 50 * x + 9, "float64": x.double()}.get(kind)
    x = graph().x.T.contiguous().T if x is None else x
    monkeypatch.setattr(
        Batches, "__init__", lambda self, *args: made.append(self) or build(self, *args)
    )
    data = labelled_graph(x=x).to(home)
    before = data.x.clone()
    assert assert_follows_the_cpu(data).report["steps"] == "replayed"
    assert made[0].in_place[None].is_cuda
    assert made[0].in_place[None].dtype == (x.dtype if kind == "bfloat16" else torch.float32)
    assert torch.equal(data.x, before)


def test_default_device_may_be_cuda(request):
    data = labelled_graph()
    expected = trained(data, baselines=True)
    request.getfixturevalue("cuda_by_default")
    found = trained(data, baselines=True)
    assert losses(found) == losses(expected)
    assert torch.equal(found.predict(data).probabilities, expected.predict(data).probabilities)


def test_standing_graph_ignores_the_default_device(request):
    data = labelled_graph()
    classifier, linker = trained(data), trained(data, task="link")

    def answers():
        nodes, links = classifier.bind(data), linker.bind(data)
        for live in nodes, links:
            live.add([(60, 0), (0, 60)], features={60: [1.0] * 8})
        return nodes.predict().probabilities, nodes.embed(), links.recommend(k=3).targets

    expected = answers()
    request.getfixturevalue("cuda_by_default")
    found = answers()
    torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=0)
    assert found[2] == expected[2]
