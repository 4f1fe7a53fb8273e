import os
import resource
import signal
import time

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.train.helpers import (
    DEADLINE,
    exit_codes,
    quick_fit,
    running,
    same_weights,
    small_graph,
    typed_graph,
)

pytest.importorskip("safetensors")

FILE = "checkpoint.safetensors"
RUN = {"batch_size": 48, "epochs": 8, "patience": 8}  # Three steps an epoch.


def _scores(trained):
    return [(record["loss"], record["val"]) for record in trained.report["history"]]


def _signal_at(step, number):
    """Sends this process a signal after that step of any optimizer."""
    steps = iter(range(1, 10**9))
    return register_optimizer_step_post_hook(
        lambda *_: signal.raise_signal(number) if next(steps) == step else None
    )


@pytest.mark.parametrize(
    ("change", "options"),
    [
        ({}, {}),
        ({}, {"recipe": "authors", "variant": "lstm", "num_neighbors": [3, 3]}),
        ({}, {"unsupervised": True, "steps_per_epoch": 2}),
        ({}, {"task": "regression", "metric": "mae"}),
        ({}, {"class_weight": "balanced"}),
        ({"x": None}, {"node_table": 4, "precision": "bf16"}),
    ],
    ids=str,
)
def test_a_run_in_two_parts_equals_the_run_in_one(tmp_path, change, options):
    data, options = small_graph(**change), RUN | options | {"epochs": 4}
    quick_fit(data, checkpoint=tmp_path, **options | {"epochs": 2})
    resumed = quick_fit(data, checkpoint=tmp_path, resume=True, **options)
    whole = quick_fit(data, **options)
    assert same_weights(resumed, whole) and _scores(resumed) == _scores(whole)


def test_a_run_on_several_node_types_resumes(tmp_path):
    quick_fit(typed_graph(), checkpoint=tmp_path, epochs=1)
    resumed = quick_fit(typed_graph(), checkpoint=tmp_path, resume=True)
    assert same_weights(resumed, quick_fit(typed_graph()))


def _killed(folder, moment):
    if moment == "in a step":
        _signal_at(5, signal.SIGKILL)
    else:
        os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)  # Written, but not yet renamed.
    quick_fit(small_graph(), checkpoint=folder, resume=True, **RUN)


def test_kill_9_in_a_step_or_a_write_loses_only_that_epoch(tmp_path):
    for moment in ("in a write", "in a step", "in a write", "in a step"):
        assert exit_codes(_killed, [tmp_path, moment]) == [-signal.SIGKILL]
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        resumed = quick_fit(small_graph(), checkpoint=tmp_path, resume=True, **RUN)
    assert len(steps) == (8 - 2) * 3
    assert same_weights(resumed, quick_fit(small_graph(), **RUN))
    assert os.listdir(tmp_path) == [FILE]


def _endless(folder):
    quick_fit(small_graph(), checkpoint=folder, epochs=10**9, patience=0, batch_size=48)


def test_kill_9_from_outside_resumes_to_the_same_weights(tmp_path):
    with running(_endless, [tmp_path]) as (process,):
        deadline = time.monotonic() + DEADLINE
        while not (tmp_path / FILE).exists():
            assert process.is_alive() and time.monotonic() < deadline
            time.sleep(0.05)
    options = {"patience": 0, "batch_size": 48}
    saved = quick_fit(small_graph(), checkpoint=tmp_path, resume=True, epochs=1, **options)
    options["epochs"] = saved.report["epochs"] + 3
    resumed = quick_fit(small_graph(), checkpoint=tmp_path, resume=True, **options)
    assert same_weights(resumed, quick_fit(small_graph(), **options))


@pytest.fixture
def ctrl_c():
    """Python's own handler, which a shell's background jobs lack."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_returns_the_best_model_and_the_run_can_go_on(tmp_path, ctrl_c):
    with _signal_at(7, signal.SIGINT):
        report = quick_fit(small_graph(), checkpoint=tmp_path, **RUN).report
    assert report["interrupted"] and report["epochs"] == 3
    assert report["val"] == max(record["val"] for record in report["history"])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resumed = quick_fit(small_graph(), checkpoint=tmp_path, resume=True, **RUN)
    assert same_weights(resumed, quick_fit(small_graph(), **RUN))
    assert not resumed.report["interrupted"]


def test_a_second_ctrl_c_stops_at_once(ctrl_c):
    twice = _signal_at(1, signal.SIGINT), _signal_at(1, signal.SIGINT)
    with twice[0], twice[1], pytest.raises(KeyboardInterrupt):
        quick_fit(small_graph())


def _on_a_full_disk(folder):
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    with pytest.raises(OSError, match=FILE):
        quick_fit(small_graph(), checkpoint=folder, resume=True, **RUN)


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    quick_fit(small_graph(), checkpoint=tmp_path, **RUN | {"epochs": 2})
    before = (tmp_path / FILE).read_bytes()
    assert exit_codes(_on_a_full_disk, [tmp_path]) == [0]
    assert (tmp_path / FILE).read_bytes() == before


@pytest.mark.parametrize(
    ("change", "options", "error", "words"),
    [
        ({}, {"resume": False}, FileExistsError, "Add `resume`"),
        ({}, {"lr": 0.5}, ValueError, r"lr 0\.01, not 0\.5"),
        ({"x": torch.ones(240, 8)}, {}, ValueError, "other data"),
        ({"y": torch.arange(1, 241) % 3}, {}, ValueError, "other data"),
        ({"edge_index": torch.tensor([[0], [1]])}, {}, ValueError, "other data"),
    ],
)
def test_another_run_never_takes_over_a_checkpoint(tmp_path, change, options, error, words):
    quick_fit(small_graph(), checkpoint=tmp_path, epochs=1)
    with pytest.raises(error, match=words):
        quick_fit(small_graph(**change), checkpoint=tmp_path, **{"resume": True} | options)
