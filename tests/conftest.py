import importlib.util
import os
from pathlib import Path

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or idle threads spin on the other's core

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import

from torch_geometric.nn import SAGEConv as StockSAGEConv

from pyg_sage_ext import use_backend

# PyG generates a class's propagate from its first instance. After one with aggr="lstm", say, no
# stock layer in the process would take a sparse matrix, and results would follow the tests' order.
StockSAGEConv(1, 1)

BACKENDS = [
    name
    for name in ("scatter", "torch_scatter", "numba", "triton")
    if name == "scatter" or importlib.util.find_spec(name)
]


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared_data" in item.fixturenames:
            item.add_marker("real_data")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request):
    with use_backend(request.param):
        yield request.param


@pytest.fixture
def device(backend):
    """Where the tensors for `backend` belong."""
    return torch.device("cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real graphs. They are not ours to distribute, so it may be absent."""
    folder = Path(os.environ.get("PYG_SAGE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real graphs are not here; set PYG_SAGE_DATA to their folder")
    return folder
