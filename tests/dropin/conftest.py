import pytest

from pyg_sage_ext.ops import dense, edge_list


@pytest.fixture(autouse=True)
def _fuse_small_outputs(monkeypatch):
    """These graphs are tiny, but must meet the kernels that large ones meet."""
    monkeypatch.setattr(dense, "_FEW", 0)


@pytest.fixture(params=["unsorted", "sorted"])
def both_kernels(request, monkeypatch):
    """Small unweighted inputs skip the sort, which large ones cannot."""
    if request.param == "sorted":
        monkeypatch.setattr(edge_list, "_FEW", -1)
    return request.param
