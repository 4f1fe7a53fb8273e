import pytest
import torch

from pyg_sage_ext.kernels.private_names import check_names


def test_a_torch_without_one_of_our_names_is_refused_with_the_release_to_install(monkeypatch):
    check_names("torch")
    monkeypatch.delattr(torch._C, "_is_fwd_grad_enabled")
    with pytest.raises(ImportError, match=r"_is_fwd_grad_enabled, which torch 2.*torch==2.13"):
        check_names("torch")
