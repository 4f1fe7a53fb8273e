import pytest
import torch

from pyg_sage_ext.kernels import triton as kernels
from pyg_sage_ext.kernels.interface import accumulator
from pyg_sage_ext.kernels.triton import tiles
from tests.kernels.triton.graphs import (
    DEVICE,
    FLOATS,
    adjacency,
    assert_like_oracle,
    check_aggregation,
    whole_numbers,
)

CHUNK = 4
# Rows that end before, on and after a cut, and hubs with more pieces than one turn merges.
DEGREES = [0, 4, 5, 0, 0, 3, 8, 9, 1, 41, 7, 12, 0]


@pytest.fixture
def short_chunks(monkeypatch):
    """Make hubs of rows that the interpreter gets through quickly."""
    for key, tile in tiles.TILES.items():
        monkeypatch.setitem(tiles.TILES, key, tile._replace(unroll=2, chunk=CHUNK))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("weighted", [False, True])
def test_split_rows_match_the_oracle_both_ways(short_chunks, reduce, weighted):
    rowptr, col = adjacency(DEGREES, 5)
    weight = whole_numbers(len(col)) if weighted else None
    check_aggregation(whole_numbers(5, 6), rowptr, col, reduce, weight)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_pieces_merge_in_every_dtype(short_chunks, dtype):
    rowptr, col = adjacency([3, 14, 0, 9], 3, torch.int64)
    weight = whole_numbers(len(col), dtype=accumulator(dtype))
    for reduce in ("sum", "min"):
        check_aggregation(whole_numbers(3, 8, dtype=dtype), rowptr, col, reduce, weight)


def test_hub_is_split_at_the_length_in_the_table():
    chunk = tiles.TILES["32-bit", 128].chunk
    rowptr, col = adjacency([3, 2 * chunk + 1], 100)
    assert_like_oracle(
        "reduce_rows", whole_numbers(100, 128), rowptr, col, None, "mean", torch.float32, False
    )


def test_hub_wider_than_one_program_is_merged_band_by_band(short_chunks):
    check_aggregation(whole_numbers(3, 130), *adjacency([2, 11], 3), "max")


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_first_nan_or_first_best_wins_across_pieces(short_chunks, reduce):
    sign = 1 if reduce == "max" else -1
    x = torch.zeros(14, 4, device=DEVICE)
    x[[5, 9, 13], 0] = sign
    x[[6, 12], 1], x[[1, 13], 1] = torch.nan, sign * torch.inf
    x[:, 2] = -sign * torch.inf
    x[13, 3] = sign
    rowptr, col = torch.tensor([0, 14], device=DEVICE), torch.arange(14, device=DEVICE)
    _, winner = assert_like_oracle("reduce_rows", x, rowptr, col, None, reduce, x.dtype, True)
    assert winner.tolist() == [[5, 6, 0, 13]]


def test_a_rows_bits_do_not_depend_on_the_rows_before_it(short_chunks):
    x = torch.randn(30, 8, device=DEVICE)
    hub = torch.randint(30, (23,), device=DEVICE)
    results = []
    for before in range(CHUNK + 1):
        rowptr = torch.tensor([0, before, before + len(hub)], device=DEVICE)
        col = torch.cat([hub[:before], hub])
        results.append(kernels.reduce_rows(x, rowptr, col, None, "sum", x.dtype, False)[0][1])
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("width", [1, 47, 100, 602, 4096])
def test_any_width_matches_the_oracle(width):
    rowptr, col = adjacency([2, 0, 3], 4)
    check_aggregation(whole_numbers(4, width), rowptr, col, "max", whole_numbers(len(col)))


LAYOUTS = {
    "some columns": lambda rows: whole_numbers(rows, 19)[:, 3:11],
    "every other row": lambda rows: whole_numbers(2 * rows, 8)[::2],
    "every other column": lambda rows: whole_numbers(rows, 16)[:, ::2],
    "transposed": lambda rows: whole_numbers(8, rows).t(),
    "one row repeated": lambda rows: whole_numbers(1, 8).expand(rows, 8),
    "one value repeated": lambda rows: whole_numbers(1, 1).expand(rows, 8),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("num_sources", [3, 20], ids=["copied", "read in place"])
def test_any_strides_match_the_oracle(layout, num_sources):
    rowptr, col = adjacency([2, 0, 4], num_sources)
    x, grad = LAYOUTS[layout](num_sources), LAYOUTS[layout](3)
    check_aggregation(x, rowptr, col, "mean", whole_numbers(len(col)), grad)


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)], ids=["far rows", "far columns"])
def test_elements_beyond_2_to_the_31_are_reached(strides):
    # Only the pages that are written take host memory.
    x = torch.empty_strided((3, 3), strides, dtype=torch.float16, device=DEVICE)
    x.copy_(torch.arange(9).view(3, 3))
    rowptr, col = torch.tensor([0, 2], device=DEVICE), torch.tensor([2, 1], device=DEVICE).int()
    out, _ = kernels.reduce_rows(x, rowptr, col, None, "sum", x.dtype, False)
    assert out.tolist() == [[9, 11, 13]]
    assert kernels.edge_dots(x, torch.ones_like(out), rowptr, col, False, None).tolist() == [21, 12]


@pytest.mark.parametrize(
    ("degrees", "num_sources", "width"), [([], 0, 3), ([0, 0], 0, 3), ([9], 2, 0)]
)
def test_empty_inputs_match_the_oracle(short_chunks, degrees, num_sources, width):
    rowptr, col = adjacency(degrees, max(num_sources, 1))
    x = whole_numbers(num_sources, width)
    check_aggregation(x, rowptr, col, "max", whole_numbers(len(col)))
