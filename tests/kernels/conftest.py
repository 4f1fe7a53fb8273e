import numba
import pytest
import torch

from pyg_sage_ext.kernels.numba.threads import _torch_team


@pytest.fixture
def threads(monkeypatch):
    """Sets the number of threads, which may exceed this machine's."""
    before = torch.get_num_threads()
    if _torch_team():  # Numba's own pool cannot grow
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 64)
    yield torch.set_num_threads
    torch.set_num_threads(before)
