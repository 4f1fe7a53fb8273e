"""The CUDA branches, on a card or on the pretend device. With neither, nothing is collected."""

import pytest
import torch

pytest.register_assert_rewrite("tests.cuda.helpers")

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture
def cuda_by_default():
    torch.set_default_device("cuda")
    yield
    torch.set_default_device(None)


@pytest.fixture
def free_bytes(monkeypatch):
    """A function that sets how much memory the device seems to have left."""

    def set_to(size):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (size, size))
        monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)

    return set_to
