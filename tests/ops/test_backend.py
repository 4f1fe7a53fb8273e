import contextlib
import functools
import importlib.util
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch_geometric.data import Data

from pyg_sage_ext import NeighborLoader, SAGEConv, aggregate, use_backend
from pyg_sage_ext.kernels.numba import launchers
from pyg_sage_ext.ops import backend as choice
from pyg_sage_ext.ops import dense
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.backend import backend_name

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
EDGES = torch.tensor([[0, 1], [2, 2]])


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Describes a machine with a GPU."""

    def describe(has_triton=True, capability=(7, 0), compiler="exit 0"):
        monkeypatch.setattr(choice, "_HAS_TRITON", has_triton)
        monkeypatch.setattr(
            choice, "_choose_once", functools.cache(choice._choose_once.__wrapped__)
        )
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        if compiler:
            (tmp_path / "cc").write_text(f"#!/bin/sh\n{compiler}\n")
            (tmp_path / "cc").chmod(0o700)
        monkeypatch.setenv("CC", str(tmp_path / "cc"))

    return describe


@pytest.mark.filterwarnings("error")
def test_auto_follows_the_device(machine):
    machine()
    names = [backend_name(device) for device in (CPU, CUDA, torch.device("meta"))]
    assert names == ["numba", "triton", "scatter"]


@pytest.mark.parametrize(
    ("lack", "device", "cause"),
    [
        ({"has_triton": False}, CUDA, "not installed"),
        ({"capability": (6, 1)}, CUDA, "this GPU has 6.1"),
        ({"compiler": None}, CUDA, "C compiler"),
        ({"compiler": "! grep -q Python.h"}, CUDA, "needs Python.h"),
        ({}, torch.device("mps"), "no kernels"),
    ],
)
def test_auto_says_once_why_it_takes_the_slower_backend(machine, lack, device, cause):
    machine(**lack)
    with pytest.warns(UserWarning, match=cause) as said:
        assert [backend_name(device), backend_name(device)] == ["scatter"] * 2
    assert len(said) == 1


def test_choice_nests_and_ends_with_its_block():
    with use_backend("scatter"):
        with contextlib.suppress(KeyError), use_backend("auto"):
            assert backend_name(CPU) == "numba"
            raise KeyError
        assert backend_name(CPU) == "scatter"
    assert backend_name(CPU) == "numba"


def test_choice_belongs_to_its_thread():
    with use_backend("scatter"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(backend_name, CPU).result() == "numba"


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("forward", "backward"), [("numba", "scatter"), ("scatter", "numba")])
def test_backward_uses_the_backend_of_forward(monkeypatch, forward, backward, is_compiled):
    torch.compiler.reset()
    monkeypatch.setattr(dense, "_FEW", 0)
    x, weight = torch.randn(3, 2, requires_grad=True), torch.rand(2, requires_grad=True)
    conv, names = SAGEConv(2, 4, act="relu"), ["spread_rows", "edge_dots"]
    names += [] if is_compiled else ["finish_backward"]
    with use_backend(forward):
        call = torch.compile(conv, backend="aot_eager", fullgraph=True) if is_compiled else conv
        out = call(x, EDGES, edge_weight=weight)
    spies = {name: mock.Mock(wraps=getattr(launchers, name)) for name in names}
    with use_backend(backward), mock.patch.multiple(launchers, **spies):
        out.sum().backward()
    assert {spy.called for spy in spies.values()} == {forward == "numba"}


def test_failing_kernel_is_an_error_not_a_switch_of_backend(monkeypatch):
    for name in ("reduce_rows", "reduce_edges"):
        monkeypatch.setattr(launchers, name, mock.Mock(side_effect=RuntimeError("broken")))
    for call in (aggregate, SAGEConv(2, 2)):
        with pytest.raises(RuntimeError, match="broken"):
            call(torch.ones(3, 2), EDGES)


def test_unknown_backend_is_refused_at_once():
    with pytest.raises(ValueError, match=r"Unknown backend 'cuda'.*auto, scatter"):
        use_backend("cuda")


@pytest.mark.parametrize(("name", "package"), [("triton",) * 2, ("torch_scatter", "torch-scatter")])
def test_missing_library_is_named(monkeypatch, name, package):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ImportError, match=f"needs {package}"):
        use_backend(name)


def test_backend_on_the_wrong_device_is_named(monkeypatch):
    with use_backend("numba"), pytest.raises(ValueError, match="runs on the CPU"):
        backend_name(CUDA)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with use_backend("triton"), pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        aggregate(torch.ones(3, 2), EDGES)


def test_a_graph_may_stay_on_the_host_under_triton(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    edges = torch.tensor([[1, 2, 0], [0, 0, 2]])
    with use_backend("triton"):
        batch = next(iter(NeighborLoader(Data(edge_index=edges, num_nodes=3), [-1])))
        adjacency = Adjacency.from_edge_index(edges, 3, 3).with_self(None, apart=False)
    assert batch.n_id.tolist() == [0, 1, 2]
    assert adjacency.col.tolist() == [0, 1, 2, 1, 2, 0]
