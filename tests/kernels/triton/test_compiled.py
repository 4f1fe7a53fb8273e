"""What the interpreter cannot show, read from machine code that is compiled without a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kernels.triton.compiler import FLOATS, compiled

MATRIX = [
    pytest.param((capability, group), marks=pytest.mark.aot, id=f"sm_{capability} {group}")
    for capability in (80, 90)
    for group in (*FLOATS, "indices")
]


@pytest.fixture(scope="module")
def compiling(request):
    """Starts on all the selected groups, two at a time."""
    ours = [item for item in request.session.items if item.path == request.path]
    groups = dict.fromkeys(item.callspec.params["records"] for item in ours)
    pool = ThreadPoolExecutor(2)
    yield {group: pool.submit(compiled, *group) for group in groups}
    pool.shutdown(cancel_futures=True)


@pytest.fixture(params=[pytest.param((90, "one of each"), id="sm_90 one of each"), *MATRIX])
def records(request, compiling):
    records = compiling[request.param].result()
    assert records
    return records


def test_no_registers_spill(records):
    assert [record for record in records if record["spilled"]] == []


def test_the_only_atomic_is_an_integer_minimum(records):
    atomics = {atomic for record in records for atomic in record["atomics"]}
    assert all(atomic.endswith(".min.s32") for atomic in atomics), atomics


def test_features_are_loaded_as_wide_as_their_rows_allow(records):
    reading = [record for record in records if record["kernel"] != "find_owners"]
    assert [r for r in reading if r["widest load"] < (r["expected load"] or 0)] == []


def test_no_barrier_stands_between_the_gathered_loads(records):
    folds = [r for r in records if r["kernel"] == "fold_rows" and "strided" not in r["case"]]
    assert [record for record in folds if record["barriers in loops"]] == []


def test_batches_of_other_sizes_and_alignments_compile_nothing(records):
    assert [record for record in records if record["batch"] > 0] == []
