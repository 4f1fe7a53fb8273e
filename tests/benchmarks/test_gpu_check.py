import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import results
from benchmarks.gpu import checks, runner, sweep
from benchmarks.gpu.runner import Check
from benchmarks.gpu.trial import Trial
from benchmarks.results import OURS, Row
from benchmarks.timing import Mismatch
from pyg_sage_ext.kernels.triton.tiles import TILES

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"


def check(folder, *arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def passing(trial):
    yield [Row("check", "last", OURS, 1)]


def failing(trial):
    yield [Row("check", "before an error", OURS, 1)]
    raise RuntimeError("out of memory")


def crashing(trial):
    yield [Row("check", "before a crash", OURS, 1)]
    os._exit(7)


def hanging(trial):
    time.sleep(3600)


def test_an_error_a_crash_and_a_hang_each_cost_one_row(tmp_path, capsys):
    path, parts = tmp_path / "gpu.csv", {failing: 60, crashing: 60, hanging: 0.1, passing: 60}
    plan = [Check(part.__name__, part, seconds) for part, seconds in parts.items()]
    assert runner.run(plan, True, time.monotonic(), path) == 1
    rows = {row.case: row for row in results.read(path)}
    assert [case for case, row in rows.items() if row.value is not None] == [
        "before an error",
        "before a crash",
        "last",
        "passing",
    ]
    assert rows["failing"].note == "RuntimeError: out of memory"
    assert "status 7" in rows["crashing"].note
    assert "FAILED hanging: out of time" in capsys.readouterr().out

    assert runner.run([Check("hanging", passing, 60)], True, time.monotonic(), path, True) == 0
    again = {row.case: row for row in results.read(path)}
    assert (list(again), again["hanging"].note) == (list(rows), "")


def test_what_does_not_start_in_time_counts_as_failed(capsys):
    assert runner.run([Check("late", passing, 60)], True, time.monotonic() - 3600, None) == 1
    assert "out of time" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("second", "error"), [("FAILED", r"1 failed.* tests/a.py::b\[x y\]"), ("PASSED", "out of time")]
)
def test_late_shard_keeps_the_tests_that_it_finished(monkeypatch, second, error):
    def run(command, timeout, **options):
        lines = ["tests/a.py::a PASSED [ 33%]", f"tests/a.py::b[x y] {second}", "tests/a.py::c "]
        raise subprocess.TimeoutExpired(command, timeout, "\n".join(lines).encode())

    monkeypatch.setattr(subprocess, "run", run)
    found = checks.kernels(Trial(True, torch.device("cpu"), 0), "kernels", [])
    assert sum(row.value for row in next(found)) == 2
    with pytest.raises((Mismatch, TimeoutError), match=error):
        next(found)


def test_a_mismatch_or_a_failing_peer_costs_only_its_own_row():
    def verify(name):
        if name in errors:
            raise errors[name]

    trial = Trial(True, torch.device("cpu"), 0)
    errors = {"wrong": Mismatch("differs"), "broken": ImportError("not here")}
    with trial.going_on("first"):
        raise Mismatch("differs")
    rows = trial.compared("step", "second", dict.fromkeys([OURS, *errors, "peer"], int), verify)
    assert [row.contender for row in rows if row.value is not None] == [OURS, "peer"]
    assert trial.failures == ["first: Mismatch: differs", "second, wrong: Mismatch: differs"]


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
        (
            [],
            "gpu-smoke.csv",
            {"fit", "check", "machine", "kernel", "layer", "step", "inference", "aggregation"},
        ),
        (["--sweep"], "gpu-sweep-smoke.csv", {"sweep"}),
    ],
)
def test_smoke_run_fills_every_section_and_names_no_card(tmp_path, options, name, sections):
    done = check(tmp_path, "--smoke", "--out", "results", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = results.read(tmp_path / "results" / name)
    assert {row.section for row in rows} == sections | {"run"}
    assert all("interpreter" in row.hardware for row in rows)
