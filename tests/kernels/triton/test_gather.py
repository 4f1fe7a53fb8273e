import pytest
import torch

from pyg_sage_ext.kernels.triton import gather
from tests.kernels.triton.graphs import DEVICE


def on_host(*shape):
    return torch.randn(shape, pin_memory=DEVICE.type == "cuda")


@pytest.mark.parametrize("width", [1, 12, 47, 128])
def test_rows_are_copied_by_programs_that_take_several_tiles(monkeypatch, width):
    monkeypatch.setattr(gather, "_PROGRAMS", 2)
    x, rows = on_host(9, 2 * width)[:, :width], torch.randint(9, (99,))
    out = gather.gather_rows(torch.empty(99, width, device=DEVICE), x, rows.to(DEVICE))
    assert torch.equal(out.cpu(), x[rows])


def test_rows_beyond_the_count_are_zero_and_not_read():
    x, out = on_host(5, 8), torch.ones(3, 8, dtype=torch.float64, device=DEVICE)
    rows, count = torch.tensor([4, 1, 2**40], device=DEVICE), torch.tensor(2, device=DEVICE)
    gather.gather_rows(out, x, rows, count)
    assert torch.equal(out.cpu(), torch.cat([x[[4, 1]], torch.zeros(1, 8)]).double())
