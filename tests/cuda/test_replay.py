"""`fit` with each step as one replay of a CUDA graph."""

import signal

import pytest
import torch

from pyg_sage_ext import use_backend
from pyg_sage_ext.cli.report import score_lines
from pyg_sage_ext.tasks.nodes import NodeTask
from pyg_sage_ext.train import replay
from pyg_sage_ext.train.step import Steps
from tests.cuda.helpers import (
    PRETENDING,
    assert_follows_the_cpu,
    assert_same_weights,
    interpreted,
    labelled_graph,
    logged,
    losses,
    of_kind,
    pretend_only,
    trained,
    waits_per_epoch,
)
from tests.kernels.triton.waits import recorded_waits

CASES = {
    "mean": {"clip": 0.05},
    "gcn": {"variant": "gcn", "inductive": True},
    "meanpool": {"variant": "meanpool", "layer_norm": True},
    "maxpool": {"variant": "maxpool", "resample": True},
    "authors": {"recipe": "authors", "neighbor_table": 4},
}


def weighted_graph():
    return labelled_graph(edge_weight=torch.linspace(0.5, 2, 300))


@pytest.mark.parametrize("name", CASES)
def test_replays_give_the_eager_weights_and_the_cpus_losses(name):
    replayed = assert_follows_the_cpu(weighted_graph(), **CASES[name])
    eager = trained(weighted_graph(), cuda_graph=False, **CASES[name])
    assert (replayed.report["steps"], eager.report["steps"]) == ("replayed", "eager")
    assert eager.report["eager_because"] == "`cuda_graph` is off"
    assert losses(replayed) == losses(eager)
    assert_same_weights(replayed, eager)


def test_replays_of_the_kernels_themselves_follow_the_cpu():
    with interpreted():
        options = {"batch_size": 13, "steps_per_epoch": 2, "hidden_channels": 8}
        assert assert_follows_the_cpu(labelled_graph(), **options).report["steps"] == "replayed"


def test_replays_under_autocast_give_the_eager_weights():
    runs = [trained(labelled_graph(), precision="bf16", cuda_graph=on) for on in (True, False)]
    assert_same_weights(*runs)


@pytest.fixture
def watch_steps(monkeypatch):
    """A function that wraps each step of fixed shapes in a context manager of its choice."""

    def watch(context):
        results, step = [], replay.PaddedSteps._step

        def watched(*args):
            with context() as found:
                step(*args)
            results.append(found)

        monkeypatch.setattr(replay.PaddedSteps, "_step", watched)
        return results

    return watch


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_epoch_waits_only_at_its_end_for_the_loss(monkeypatch, home):
    counts = waits_per_epoch(monkeypatch)
    trained(labelled_graph().to(home), batch_size=4, class_weight="balanced")
    assert counts == [1, 1]


@pretend_only
def test_step_is_one_copy_and_one_replay(watch_steps):
    logs = watch_steps(logged)
    trained(labelled_graph(), epochs=3)
    assert not any(of_kind(log, "wait") for log in logs)
    assert [[entry.kind for entry in log] for log in logs[6:]] == [["copy", "replay"]] * 3


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"variant": "lstm", "dropout": 0.0}, "LSTM"),
        ({"x": labelled_graph().x.relu().to_sparse_csr()}, {}, "sparse"),
        ({"x": None}, {"node_table": 8}, "learned"),
        ({}, {"unsupervised": True, "steps_per_epoch": 2}, "vary in shape"),
    ],
    ids=["lstm", "sparse", "table", "unsupervised"],
)
def test_what_cannot_be_captured_runs_eagerly_and_says_why(changes, options, cause):
    data = labelled_graph()
    data.x = changes.get("x", data.x)
    run = trained if cause == "LSTM" else assert_follows_the_cpu  # its orders are drawn there
    report = run(data, **options).report
    assert report["steps"] == "eager"
    assert cause in report["eager_because"]
    assert report["eager_because"] in "".join(score_lines(report))


def test_scatter_backend_and_huge_fan_outs_run_eagerly(monkeypatch):
    with use_backend("scatter"):
        assert "not Triton" in trained(labelled_graph(), epochs=1).report["eager_because"]
    monkeypatch.setattr("pyg_sage_ext.sampling.device._ROOM", 50)
    assert "too large" in assert_follows_the_cpu(labelled_graph()).report["eager_because"]


@pytest.mark.parametrize("fault", ["a wait", "a stream's wait", "an error"])
def test_failed_capture_warns_once_and_changes_no_weight(monkeypatch, fault):
    expected, loss = trained(labelled_graph()), NodeTask.loss
    before, handles, new_pool = open_pools(), [], torch.cuda.graph_pool_handle
    monkeypatch.setattr(
        torch.cuda, "graph_pool_handle", lambda: handles.append(new_pool()) or handles[-1]
    )

    def faulty(self, out, truth):
        if fault == "a wait":
            truth.tolist()
        elif fault == "a stream's wait":  # which CUDA itself refuses, and not torch before it
            torch.cuda.current_stream().synchronize()
        elif torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("no room")
        return loss(self, out, truth)

    monkeypatch.setattr(NodeTask, "loss", faulty)
    with pytest.warns(UserWarning, match="without a CUDA graph") as caught:
        found = trained(labelled_graph())
    assert len([each for each in caught if "without a CUDA graph" in str(each.message)]) == 1
    assert found.report["steps"] == "eager"
    assert "capture failed" in found.report["eager_because"]
    assert_same_weights(found, expected)
    assert torch.rand(1, device="cuda").isfinite()  # the generator still works
    assert not open_pools() - before


def open_pools():
    """Those that the allocator cannot free."""
    if not PRETENDING:
        torch.cuda.empty_cache()
        return {tuple(each["segment_pool_id"]) for each in torch.cuda.memory_snapshot()} - {(0, 0)}
    from tests.pretend_cuda import work

    return {pool for pool in work.pools if pool.holders or pool.is_recording}


@pretend_only
def test_repeated_fits_share_their_streams_and_free_the_cache_for_each_capture(monkeypatch):
    trained(labelled_graph(), epochs=1)
    monkeypatch.setattr(torch.cuda, "Stream", None)  # so that making one fails
    with logged() as log:
        trained(labelled_graph())
    kinds = [entry.kind for entry in of_kind(log, "empty_cache", "capture")]
    assert kinds == ["empty_cache", "capture"] * 2


def test_loss_that_is_not_finite_stops_the_epoch_and_names_its_step(watch_steps):
    data, messages = labelled_graph(), []
    data.x[7, 2] = torch.nan
    # Until the device has caught up, the host cannot see the loss.
    steps = watch_steps(lambda: torch.cuda.synchronize() or recorded_waits())
    for device in ("cpu", "cuda"):
        with pytest.raises(FloatingPointError, match=r"step \d+ .* x\[7, 2\] is nan") as error:
            trained(data, device, batch_size=1, standardize=False)
        messages.append(str(error.value))
    assert messages[0] == messages[1]
    assert len(steps) < 38


def test_ctrl_c_stops_after_the_step(watch_steps, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupting():
        if len(steps) == 4:
            signal.raise_signal(signal.SIGINT)
        return recorded_waits()

    steps = watch_steps(interrupting)
    report = trained(labelled_graph(), epochs=5).report
    assert (report["interrupted"], report["epochs"], len(steps)) == (True, 2, 5)


def test_resumed_run_gives_the_weights_of_an_unbroken_one(tmp_path):
    pytest.importorskip("safetensors")
    trained(labelled_graph(), checkpoint=tmp_path, epochs=1)
    resumed = trained(labelled_graph(), checkpoint=tmp_path, resume=True)
    assert_same_weights(resumed, trained(labelled_graph()))


def test_tf32_holds_for_the_steps_alone(monkeypatch):
    matmul, in_steps, between = torch.backends.cuda.matmul, [], []
    name = "fp32_precision" if hasattr(matmul, "fp32_precision") else "allow_tf32"
    before, update = getattr(matmul, name), Steps.update
    monkeypatch.setattr(
        Steps, "update", lambda self: in_steps.append(getattr(matmul, name)) or update(self)
    )
    trained(
        labelled_graph(), precision="tf32", on_epoch=lambda _: between.append(getattr(matmul, name))
    )
    assert set(in_steps) in ({"tf32"}, {True})
    assert {*between, getattr(matmul, name)} == {before}
