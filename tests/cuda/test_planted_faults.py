"""Faults planted in the package, each of which the other tests here must notice."""

import contextlib

import pytest
import torch

from pyg_sage_ext.kernels.triton import sampling
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.transfer import key_tensor
from pyg_sage_ext.sampling.device import DeviceSampler
from pyg_sage_ext.train import replay
from tests.cuda import test_placement, test_replay
from tests.cuda.helpers import pretend_only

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
