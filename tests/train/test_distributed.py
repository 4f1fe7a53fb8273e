import os
import signal
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pyg_sage_ext import TrainedModel
from pyg_sage_ext.train.ranks import Ranks
from tests.train.helpers import (
    DEADLINE,
    LOOPBACK,
    launch,
    quick_fit,
    same_weights,
    small_graph,
    task_of,
    typed_graph,
    weights,
)

pytest.importorskip("safetensors")

EXACT = {"num_neighbors": [-1, -1], "dropout": 0.0, "epochs": 1}
RUN = {"batch_size": 24, "epochs": 4}  # Three steps an epoch on two ranks.


def _gradients(data, **options):
    """The gradients of each step of Adam."""
    steps = []

    def record(optimizer, *_):
        if isinstance(optimizer, torch.optim.Adam):
            steps.append([p.grad.clone() for p in optimizer.param_groups[0]["params"]])

    with register_optimizer_step_pre_hook(record):
        quick_fit(data, lr=0.0, **EXACT, **options)
    return steps


def _cases():
    """Batches that split evenly, unevenly, and so that one rank has no seed."""
    for seeds in (144, 143, 1):
        yield small_graph(train_mask=torch.arange(240) < seeds), {}
    yield small_graph(x=None), {"node_table": 4}
    yield small_graph(y=None), {"unsupervised": True, "steps_per_epoch": 3}
    one_edge = torch.tensor([[1], [0]])  # So one rank's batch has none.
    yield small_graph(edge_index=one_edge), {"variant": "lstm"}
    yield small_graph(), {"task": "regression"}
    yield small_graph(y=(torch.arange(240) % 7 == 0).long()), {"class_weight": "balanced"}
    yield typed_graph(), {}


def _save_gradients(folder, rank):
    found = [_gradients(data, batch_size=24, **options) for data, options in _cases()]
    torch.save(found, folder / f"{rank}.pt")


def test_gradients_equal_one_process_on_the_joined_batch(tmp_path):
    assert launch(_save_gradients, tmp_path) == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    alone = [_gradients(data, batch_size=48, **options) for data, options in _cases()]
    assert [len(steps) for steps in alone] == [3, 3, 1, 3, 3, 3, 3, 3, 3]
    torch.testing.assert_close(first, alone)


def _train_and_save(folder, rank):
    with open(folder / f"{rank}.err", "w") as file, redirect_stderr(file):
        trained = quick_fit(small_graph(), progress=True, baselines=True, **RUN)
    trained.save(folder / f"{rank}.sage")
    torch.save([weights(trained), trained.report["test"]], folder / f"{rank}.pt")


def test_ranks_agree_and_only_rank_0_prints_and_writes(tmp_path):
    assert launch(_train_and_save, tmp_path) == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert "epoch" in (tmp_path / "0.err").read_text() and not (tmp_path / "1.err").read_text()
    assert not (tmp_path / "1.sage").exists()
    trained, data = TrainedModel.load(tmp_path / "0.sage"), small_graph()
    right = torch.tensor(trained.predict(data, data.test_mask).labels) == data.y[data.test_mask]
    assert trained.report["test"] == pytest.approx(right.float().mean().item())
    assert trained.report["processes"] == 2


@pytest.mark.parametrize("unsupervised", [False, True])
def test_4097_seeds_on_4_ranks_take_equal_steps_and_lose_no_seed(unsupervised):
    data = small_graph(4097, val_mask=None, test_mask=None)
    data.train_mask[:] = True
    task = task_of(data, patience=0, unsupervised=unsupervised)
    topology = task.train_graph.topology({})
    epochs = [
        list(task.seeds(topology, 4096, 1, Ranks(torch.device("cpu"), rank, 4).share))
        for rank in range(4)
    ]
    assert len({len(batches) for batches in epochs}) == 1
    if not unsupervised:
        seeds = torch.cat([b.nodes[None] for batches in epochs for b in batches])
        assert sorted(seeds.tolist()) == list(range(4097)) and len(epochs[0]) == 2


def _signal_rank_1(rank, step, number):
    steps = iter(range(1, 10**9))
    return register_optimizer_step_pre_hook(
        lambda *_: signal.raise_signal(number) if rank == 1 and next(steps) == step else None
    )


def _lose_a_rank(folder, rank):
    _signal_rank_1(rank, 2, signal.SIGKILL)
    quick_fit(small_graph(), **RUN)


def test_when_a_rank_is_killed_the_other_ends_with_an_error(tmp_path):
    assert launch(_lose_a_rank, tmp_path) == [1, -signal.SIGKILL]


def _stop_together(folder, rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with _signal_rank_1(rank, 4, signal.SIGINT):
        report = quick_fit(small_graph(), checkpoint=folder, **RUN).report
    assert report["interrupted"] and report["epochs"] == 2
    assert quick_fit(small_graph(), on_epoch=lambda _: rank == 1, **RUN).report["epochs"] == 1
    with pytest.raises(FileExistsError):
        quick_fit(small_graph(), checkpoint=folder, **RUN)
    data = small_graph(edge_index=torch.tensor([[0], [1]]))
    for node in (5, 190):  # Read by one rank only: in training, then in validation.
        data.x = torch.ones(240, 8).index_fill(0, torch.tensor(node), torch.inf)
        with pytest.raises(FloatingPointError, match=rf"x\[{node}, 0\] is inf"):
            quick_fit(data, standardize=False, **RUN)


def test_ctrl_c_or_an_error_on_one_rank_stops_all_with_the_cause(tmp_path):
    assert launch(_stop_together, tmp_path) == [0, 0]


def _resume(folder, rank):
    options = {"batch_size": 8, "hidden_channels": 64, "patience": 0}
    quick_fit(small_graph(), checkpoint=folder, epochs=1, **options)
    resumed = quick_fit(small_graph(), checkpoint=folder, resume=True, **options)
    assert same_weights(resumed, quick_fit(small_graph(), **options))


def test_three_ranks_resume_bit_for_bit_though_the_order_of_a_sum_matters(tmp_path):
    assert launch(_resume, tmp_path, size=3) == [0, 0, 0]


def _under_torchrun(folder):
    rank = int(os.environ["RANK"])
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        _signal_rank_1(rank, 8, signal.SIGKILL)
    quick_fit(small_graph(), checkpoint=folder, resume=True, **RUN).save(folder / "resumed.sage")
    quick_fit(small_graph(), **RUN).save(folder / "whole.sage")


@pytest.mark.slow
def test_torchrun_restarts_a_killed_job_to_the_same_weights(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["--max-restarts=1", "-m", __name__, str(tmp_path)]
    root = Path(__file__).parents[2]
    subprocess.run(command, env=os.environ | LOOPBACK, cwd=root, check=True, timeout=DEADLINE)
    resumed, whole = (TrainedModel.load(tmp_path / f"{name}.sage") for name in ("resumed", "whole"))
    assert same_weights(resumed, whole) and resumed.report["processes"] == 2


if __name__ == "__main__":
    _under_torchrun(Path(sys.argv[1]))
