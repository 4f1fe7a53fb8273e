"""The command's threads, and what it says and does about compiling."""

import math
import os
import subprocess
import sys

import numba
import pytest

from pyg_sage_ext.cli import process, warm_up
from pyg_sage_ext.kernels import compiling

SPIN = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "1"}


@pytest.mark.parametrize(
    ("given", "quota", "wanted"),
    [
        ({}, math.inf, SPIN),
        ({}, 8, SPIN),
        ({}, 1.5, SPIN | {"OMP_NUM_THREADS": "2"}),
        ({"OMP_NUM_THREADS": "6"}, 1.5, SPIN),
        ({"OMP_WAIT_POLICY": "ACTIVE"}, 0.2, {"OMP_NUM_THREADS": "1"}),
        ({"GOMP_SPINCOUNT": "INFINITE"}, math.inf, {}),
    ],
)
def test_threads_are_bounded_unless_the_user_has_chosen(given, quota, wanted):
    assert process.thread_variables(given, 8, quota) == wanted


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
    ],
)
def test_the_quota_of_either_version_of_cgroups_is_read(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert process.cpu_quota(tmp_path) == cores


def test_the_command_sets_them_before_torch_loads_and_a_program_keeps_its_own(monkeypatch):
    for name in (*SPIN, "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    script = (
        "import os, sys; from pyg_sage_ext.cli.main import main; main(['train', '--root', 'x']);"
        "print('torch' in sys.modules, os.environ['GOMP_SPINCOUNT'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"3000"]
    process.tune_process()
    assert "GOMP_SPINCOUNT" not in os.environ


def test_compiling_is_announced_once_and_only_for_our_kernels(monkeypatch, capsys):
    def compile_in(module):
        function = lambda: 1  # noqa: E731
        function.__module__ = module
        numba.njit(function)()
        return capsys.readouterr().err

    monkeypatch.setattr(compiling._Notice, "is_given", False)
    with compiling.compiling_announced(False):
        assert compile_in(compiling.__name__) == ""
    with compiling.compiling_announced():
        said = [compile_in(name) for name in (__name__, compiling.__name__, compiling.__name__)]
    assert said == ["", compiling.NOTICE + "\n", ""]


def test_kernels_compile_beside_the_reading_of_large_files_only(tmp_path, monkeypatch):
    done, work, path = [], warm_up.sort_and_sample, tmp_path / "edges.csv"
    monkeypatch.setattr(warm_up, "sort_and_sample", lambda: done.append(work()))
    path.touch()
    for size, count in ((100, 0), (1 << 24, 1)):
        os.truncate(path, size)
        with warm_up.compiling_meanwhile([path, tmp_path / "absent"]):
            pass
        assert len(done) == count
