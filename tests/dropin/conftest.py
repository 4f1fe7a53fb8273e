import pytest

from pyg_sage_ext.ops import dense, edge_list


@pytest.fixture(
    autouse=True, params=["large", pytest.param("small", marks=pytest.mark.small_graphs)]
)
def _size_of_outputs(request, monkeypatch):
    """These graphs are tiny. They take their own path, and also the kernels of large graphs."""
    if request.param == "large":
        monkeypatch.setattr(dense, "_FEW", 0)


@pytest.fixture(params=["unsorted", "sorted"])
def both_kernels(request, monkeypatch):
    """Small unweighted inputs skip the sort, which large ones cannot."""
    if request.param == "sorted":
        monkeypatch.setattr(edge_list, "_FEW", -1)
    return request.param
