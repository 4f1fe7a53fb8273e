import pytest

from pyg_sage_ext.ops import dense


@pytest.fixture(autouse=True)
def _fuse_small_outputs(monkeypatch):
    monkeypatch.setattr(dense, "_FEW", 0)
