"""Packing a value for the other processes of a host. Here one process plays both parts."""

import gc
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from pyg_sage_ext.graph.mapped import mapped_at
from pyg_sage_ext.train.shared_memory import Address, memory_file, pack, parts_of, unpack

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shares through /proc")


@dataclass
class Table:
    index: torch.Tensor
    names: list


def handed_over(value, known=None, own=None, writable=False):
    with memory_file() as file:
        packed = pack(value, list(parts_of(known)), file)
        return unpack(packed, list(parts_of(own)), writable), file.tell()


def memory_files():
    """Those of the package that this process has open or mapped."""
    gc.collect()
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    names = [*map(os.readlink, links), *Path("/proc/self/maps").read_text().splitlines()]
    return [name for name in names if "memfd:pyg-sage" in name]


@pytest.mark.parametrize("rows", [0, 1, 3, 30_000])
def test_arrays_of_any_form_arrive_equal(rows):
    x = torch.randn(rows, 6)
    tensors = [x, x.T, x[:, ::2], x.bfloat16(), x > 0, x.sum(), x[:, :1].expand(-1, 3)]
    tensors += [x.relu().to_sparse_csr(), torch.nn.Parameter(x), x.double()[:, 0]]
    arrays = [x.numpy().T, x.numpy()[::-1], np.arange(rows).astype("M8[s]"), np.full(rows, "text")]
    arrays += [np.array([None] * rows), np.ma.masked_less(x.numpy(), 0)]
    (found, found_arrays), _ = handed_over((tensors, arrays))
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    for one, other in zip(found_arrays, arrays, strict=True):
        assert (type(one), one.dtype, one.tolist()) == (type(other), other.dtype, other.tolist())


def test_large_array_is_stored_once_and_freed_with_its_last_tensor():
    index = torch.arange(100_000)
    (first, second), size = handed_over((index, index))
    assert first is second and size < 1.01 * index.nbytes
    assert not mapped_at(first.data_ptr()).on_disk
    again, size = handed_over(first[500:])
    assert torch.equal(again, index[500:]) and size < 1000
    del first, second, again
    assert not memory_files()


def test_known_objects_and_their_views_become_the_receivers_own():
    theirs, ours = (Table(torch.arange(8).view(2, 4) + at, [at]) for at in (0, 100))
    (table, names, row), _ = handed_over((theirs, theirs.names, theirs.index[1]), theirs, ours)
    assert table is ours and names is ours.names
    assert (row.data_ptr(), row.tolist()) == (ours.index[1].data_ptr(), [104, 105, 106, 107])


def test_mapped_file_is_not_copied_unless_the_map_may_differ_from_it(tmp_path):
    path = tmp_path / "two words.npy"
    np.save(path, np.arange(200_000).reshape(-1, 4))
    shared, private = (np.load(path, mmap_mode=mode) for mode in ("r+", "c"))
    private[1000] = -1
    for array, is_copied in (shared, False), (private, True):
        value = torch.from_numpy(array)[1000:, 1:]
        found, size = handed_over(value)
        assert torch.equal(found, value) and (size > 1000) == is_copied


def test_writing_to_a_writable_array_changes_no_other_process_copy():
    with memory_file() as file:
        packed = pack(torch.zeros(100_000), [], file)
        first, second = (unpack(packed, [], writable=True) for _ in range(2))
    assert (first.add_(1).sum(), second.sum()) == (100_000, 0)


def test_address_of_another_host_is_out_of_reach():
    with memory_file() as file, memory_file() as other:
        here = Address.of(file.fileno())
        assert here.is_in_reach() and not here._replace(descriptor=other.fileno()).is_in_reach()
    assert not here.is_in_reach()
