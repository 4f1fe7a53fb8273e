"""The kernels in processes that are read-only, threaded, forked or started together."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pyg_sage_ext

PACKAGE = Path(pyg_sage_ext.__file__).parent
# Large enough to wake a second thread.
PRELUDE = """
import torch
from pyg_sage_ext import aggregate, use_backend
torch.manual_seed(0)
x, edges = torch.randn(2000, 64), torch.randint(2000, (2, 20000))
with use_backend("scatter"):
    expected = aggregate(x, edges)
def is_right():
    return abs(aggregate(x, edges).numpy() - expected.numpy()).max() < 1e-5
"""


def start(script, folder=PACKAGE.parent, **variables):
    settings = {"NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "2", "PYTHONPATH": str(folder)}
    command, environment = [sys.executable, "-c", PRELUDE + script], os.environ | settings
    return subprocess.Popen(
        command, cwd=folder, env=environment | variables, stdout=subprocess.PIPE, text=True
    )


def output(process):
    try:
        text, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0
    return text


def test_install_with_no_writable_folder_works(tmp_path):
    copy = tmp_path / PACKAGE.name
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__"))
    # Files in the way stop even root from making these folders.
    for path in [tmp_path / "home", *(p.parent / "__pycache__" for p in copy.rglob("__init__.py"))]:
        path.touch()
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    assert output(start("print(is_right())", tmp_path, **folders)) == "True\n"
    assert not list(tmp_path.rglob("*.nbi"))


def test_two_processes_may_compile_at_once_and_a_third_compiles_nothing(tmp_path):
    both = [start("print(is_right())", NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [output(process) for process in both] == ["True\n"] * 2
    script = """
from numba.core import event
with event.install_recorder("numba:run_pass") as passes:
    print(is_right(), len(passes.buffer))
"""
    assert output(start(script, NUMBA_CACHE_DIR=str(tmp_path))) == "True 0\n"


@pytest.mark.parametrize("layer", ["workqueue", "omp", "tbb"])
def test_threads_and_forks_work_and_torchs_thread_count_stays(layer):
    if layer != "workqueue":
        pytest.importorskip(f"numba.np.ufunc.{layer}pool", exc_type=ImportError)
    script = """
import concurrent.futures, os, numba
torch.set_num_threads(3)
assert is_right() and torch.get_num_threads() == 3
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    assert all(pool.map(lambda _: is_right(), range(40)))
if hasattr(os, "fork"):
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)  # as a DataLoader's worker does
        os._exit(not is_right())
    assert os.waitpid(child, 0)[1] == 0
torch.set_num_threads(1)
print(is_right(), torch.get_num_threads(), numba.threading_layer())
"""
    # Numba's TBB layer may print a notice first, if a thread is still exiting at the fork.
    lines = output(start(script, NUMBA_THREADING_LAYER=layer)).splitlines()
    assert lines[-1] == f"True 1 {layer}"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch's threads may be out of reach")
def test_torchs_threads_serve_by_default_so_a_fork_may_still_use_numbas():
    script = """
import concurrent.futures, os, numba
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    assert is_right() and all(pool.map(lambda _: is_right(), range(40)))
if (child := os.fork()) == 0:
    torch.set_num_threads(1)
    numba.set_num_threads(1)
    doubled = numba.njit(parallel=True)(lambda a: a + a)(x.numpy())
    os._exit(not (is_right() and (doubled == 2 * x.numpy()).all()))
print(os.waitpid(child, 0)[1])
"""
    assert output(start(script, NUMBA_THREADING_LAYER="default")) == "0\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_before_the_first_kernel_does_not_wait_for_torchs_threads():
    script = """
import os, signal
torch.ones(10**6).exp()  # starts them
if (child := os.fork()) == 0:
    signal.alarm(300)
    os._exit(not is_right())
print(os.waitpid(child, 0)[1])
"""
    assert output(start(script)) == "0\n"
