"""Faults planted in the package, each of which the other tests here must notice."""

import contextlib

import pytest
import torch

from pyg_sage_ext.kernels.triton import sampling
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.transfer import key_tensor
from pyg_sage_ext.sampling.device import DeviceSampler
from pyg_sage_ext.train import capture, replay
from tests.cuda import test_placement, test_replay
from tests.cuda.helpers import labelled_graph, pretend_only, trained

pytestmark = pretend_only


def test_missing_device_argument_is_noticed(monkeypatch):
    arange = torch.arange
    monkeypatch.setattr(torch, "arange", lambda *args, device=None, **kw: arange(*args, **kw))
    with pytest.raises(RuntimeError, match="same device"):
        test_replay.test_replays_give_the_eager_weights_and_the_cpus_losses("mean")


@pytest.mark.filterwarnings("ignore:Training goes on without a CUDA graph")
def test_wait_is_noticed(monkeypatch):
    monkeypatch.setattr(Adjacency, "num_edges", property(lambda self: int(self.rowptr[-1])))
    with pytest.raises(AssertionError, match="'replayed'"):
        test_replay.test_replays_give_the_eager_weights_and_the_cpus_losses("mean")
    with pytest.raises(AssertionError):
        test_replay.test_epoch_waits_only_at_its_end_for_the_loss(monkeypatch, "cpu")


def test_dropout_key_kept_on_the_host_is_noticed(monkeypatch):
    """Eager steps would still be right, but every replay repeats one mask."""
    monkeypatch.setattr(replay, "keys_from", lambda supply: contextlib.nullcontext())
    with pytest.raises(AssertionError, match="approx"):
        test_replay.test_replays_give_the_eager_weights_and_the_cpus_losses("mean")


def test_sampler_key_kept_on_the_host_is_noticed(monkeypatch):
    step, padded, keys = replay.PaddedSteps._step, DeviceSampler.padded, []

    def remembering(self, examples, key, number):
        keys.append(int(key_tensor([key])))
        step(self, examples, key, number)

    def with_host_key(self, seeds, key, distinct):
        return padded(self, seeds, torch.full_like(key, keys[-1]), distinct)

    monkeypatch.setattr(replay.PaddedSteps, "_step", remembering)
    monkeypatch.setattr(DeviceSampler, "padded", with_host_key)
    with pytest.raises(AssertionError, match="approx"):
        test_replay.test_replays_give_the_eager_weights_and_the_cpus_losses("mean")


def test_host_pointer_in_a_launch_is_noticed(monkeypatch):
    begin = sampling.begin
    monkeypatch.setattr(sampling, "begin", lambda rowptr, *rest: begin(rowptr.cpu(), *rest))
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        test_replay.test_replays_give_the_eager_weights_and_the_cpus_losses("mean")


def test_batch_that_overwrites_the_one_in_training_is_noticed(monkeypatch, free_bytes):
    monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda self, event: None)
    with pytest.raises(RuntimeError, match="race"):
        test_placement.test_pinned_features_are_gathered_ahead_with_no_wait(monkeypatch, free_bytes)


def test_pinned_buffer_that_is_rewritten_too_soon_is_noticed(monkeypatch):
    def send(self, values):
        fresh = torch.empty(len(self._bytes), dtype=torch.uint8, pin_memory=True)
        pinned = vars(self).setdefault("kept", fresh)
        for view, value in zip(self._views(pinned), values, strict=True):
            view.copy_(value)
        self._bytes.copy_(pinned, non_blocking=True)

    monkeypatch.setattr(capture.Staged, "send", send)
    with pytest.raises(RuntimeError, match="host writes pinned memory"):
        trained(labelled_graph())


def test_graphs_that_overlap_in_one_pool_are_noticed(monkeypatch, free_bytes):
    run = capture.Graphs.run
    monkeypatch.setattr(capture.Graphs, "run", lambda *args, pool: run(*args, pool="one"))
    with pytest.raises(RuntimeError, match="race for a memory pool"):
        test_placement.test_pinned_features_are_gathered_ahead_with_no_wait(monkeypatch, free_bytes)


def test_copy_that_is_read_before_it_arrives_is_noticed(monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "query", lambda self: True)
    with pytest.raises(RuntimeError, match="host reads pinned memory"):
        trained(labelled_graph(), batch_size=4)


def test_host_scalar_in_a_capture_is_noticed(monkeypatch):
    padded = DeviceSampler.padded

    def with_scalar(self, seeds, key, distinct):
        seeds.new_empty(1, 60)[0, seeds] = 0
        return padded(self, seeds, key, distinct)

    monkeypatch.setattr(DeviceSampler, "padded", with_scalar)
    with pytest.warns(UserWarning, match="copy of a host scalar"):
        assert trained(labelled_graph()).report["steps"] == "eager"


def test_unpinning_under_a_gather_is_noticed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: None)
    features = test_placement.Features(torch.ones(60, 8))
    with (
        pytest.raises(RuntimeError, match="host unpins"),
        test_placement.pinning(features, test_placement.CUDA) as pinned,
    ):
        pinned.rows(torch.arange(3, device="cuda"))
    monkeypatch.undo()
    torch.cuda.synchronize()
    assert torch.cuda.cudart().cudaHostUnregister(features.x.data_ptr()) == 0
