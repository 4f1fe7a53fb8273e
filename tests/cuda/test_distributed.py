"""Replayed steps in two processes."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.cuda.helpers import (
    PRETENDING,
    assert_same_weights,
    labelled_graph,
    losses,
    trained,
    waits_per_epoch,
)
from tests.train.helpers import exit_codes


def validation(model):
    return [epoch["val_loss"] for epoch in model.report["history"]]


def _rank(folder, rank, pretending):
    if pretending:
        import tests.pretend_cuda  # noqa: F401
    from pyg_sage_ext.tasks.nodes import NodeTask
    from pyg_sage_ext.train import replay
    from pyg_sage_ext.train.ranks import leave

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    device = f"cuda:{0 if pretending else rank}"
    dist.init_process_group("nccl", (folder / "store").as_uri(), rank=rank, world_size=2)

    counts = waits_per_epoch(pytest.MonkeyPatch())
    # The first rank's steps have 7, 7 and 6 seeds, and the second's all have 6.
    options = {"batch_size": 7, "clip": 0.05, "epochs": 3}
    replayed = trained(labelled_graph(), device, **options)
    assert (replayed.report["steps"], counts[-1]) == ("replayed", 1)
    assert sum(counts) == 3 + 2 * 4  # the losses, and agreeing on each rehearsal and each capture

    loss = NodeTask.loss

    def failing_on_one_rank(*args):
        if rank and torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("no room")
        return loss(*args)

    with mock.patch.object(NodeTask, "loss", failing_on_one_rank):
        failed = trained(labelled_graph(), device, **options)
    assert ("no room" if rank else "another rank") in failed.report["eager_because"]
    assert_same_weights(replayed, failed)  # whose every step ran eagerly

    replay._needs_true_shapes = lambda *_: "a test asks for it" if rank else None
    wrapped = trained(labelled_graph(), device, **options)  # in DistributedDataParallel
    assert wrapped.report["steps"] == "eager"
    assert losses(replayed) == pytest.approx(losses(wrapped), rel=2e-3)

    # The ranks' cards differ, so that they put the edges, features and buffers in other places.
    free = [2**30, 1000][rank]
    for data in labelled_graph(), labelled_graph(x=labelled_graph().x * 40 + 9):
        with mock.patch.object(torch.cuda, "mem_get_info", lambda _: (free, free)):
            sharded = trained(data, device, shard_features=True, baselines=True, **options)
        whole = trained(data, device, **options)
        assert sharded.report["placement"]["features"] == ["device", "host"][rank]
        assert losses(sharded) == pytest.approx(losses(whole), rel=2e-3)
        assert validation(sharded) == pytest.approx(validation(whole), rel=2e-3)
    torch.save(replayed.model.cpu().state_dict(), folder / f"{rank}.pt")
    leave()


@pytest.mark.skipif(not PRETENDING and torch.cuda.device_count() < 2, reason="needs two devices")
def test_ranks_replay_with_no_wait_and_agree_with_each_other_and_with_ddp(tmp_path):
    assert exit_codes(_rank, *([tmp_path, rank, PRETENDING] for rank in range(2))) == [0, 0]
    weights = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
