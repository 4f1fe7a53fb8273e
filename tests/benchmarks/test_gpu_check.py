import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytest.importorskip("triton")

from benchmarks import results
from benchmarks.gpu import checks, sweep
from benchmarks.gpu.trial import Trial
from benchmarks.results import OURS, Row
from pyg_sage_ext.kernels.triton.tiles import TILES

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"


def check(folder, *arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def passing(trial):
    yield [Row("check", "later", OURS, 1)]


def test_a_failing_part_sets_the_status_and_loses_no_rows(tmp_path, capsys):
    def failing(trial):
        yield [Row("check", "earlier", OURS, 1)]
        raise RuntimeError("out of memory")

    assert Trial(True, time.monotonic()).run([failing, passing], tmp_path / "gpu.csv") == 1
    assert [row.case for row in results.read(tmp_path / "gpu.csv")] == ["earlier", "later"]
    assert "failing: RuntimeError: out of memory" in capsys.readouterr().out


def test_what_does_not_start_in_time_counts_as_failed(capsys):
    assert Trial(True, time.monotonic() - 480).run([passing], None) == 1
    assert "out of time" in capsys.readouterr().out


def test_failures_of_every_shard_are_named_even_if_another_is_late(monkeypatch):
    def run(command, timeout, **options):
        if command[-1] == "late":
            raise subprocess.TimeoutExpired(command, timeout)
        return subprocess.CompletedProcess(command, 1, f"FAILED {command[-1]}")

    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(AssertionError, match=r"2 failed\. FAILED one FAILED two"):
        checks._pytest([["late"], ["one"], ["two"]])
    with pytest.raises(TimeoutError, match=r"^out of time"):
        checks._pytest([["late"]])


def test_table_and_sweep_keep_fewer_rows_than_threads():
    for (_, columns), tile in TILES.items():
        tiles = [tile, *sweep.neighbours(tile, columns)]
        assert len(tiles) > 4
        assert all(0 < tile.rows < 32 * tile.warps for tile in tiles)


def test_without_a_gpu_the_check_says_so_and_writes_nothing(tmp_path):
    done = check(tmp_path, "--out", "results")
    assert done.returncode == 2
    assert "no CUDA device" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "name", "sections"),
    [
        ([], "gpu-smoke.csv", {"check", "machine", "kernel", "step", "aggregation"}),
        (["--sweep"], "gpu-sweep-smoke.csv", {"sweep"}),
    ],
)
def test_smoke_run_fills_every_section_and_names_no_card(tmp_path, options, name, sections):
    done = check(tmp_path, "--smoke", "--out", "results", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = results.read(tmp_path / "results" / name)
    assert {row.section for row in rows} == sections
    assert all("interpreter" in row.hardware for row in rows)
