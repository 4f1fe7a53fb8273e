"""The training loop: for any task, in one process or many."""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from pyg_sage_ext.graph.randomness import subkey
from pyg_sage_ext.train.average import Average
from pyg_sage_ext.train.checkpoint import Checkpoint
from pyg_sage_ext.train.progress import Progress
from pyg_sage_ext.train.replay import make_steps
from pyg_sage_ext.train.run import Run
from pyg_sage_ext.train.state import State

OnEpoch = Callable[[dict[str, Any]], Any]


def train(
    run: Run, checkpoint: Checkpoint | None, stop: threading.Event, on_epoch: OnEpoch | None = None
) -> tuple[State, bool]:
    """Trains the network and leaves its best epoch in it. Also returns whether `stop` ended it."""
    network, settings, ranks, task = run.network, run.settings, run.ranks, run.task
    interrupted = enough = False
    with (
        make_steps(run) as steps,
        closing(Progress(settings.epochs, run.steps, run.quiet)) as shown,
    ):
        average = Average(steps.weights() if settings.average else [])
        state = State(network, steps.optimizer, average, settings, task.metric)
        state.chance_loss = task.chance_loss() if settings.min_gain else None
        if checkpoint:
            checkpoint.start(state, run)
        outputs = run.validation()

        def after_step() -> None:
            average.update()
            shown.advance()

        while not (state.finished or interrupted or enough):
            epoch = len(state.history) + 1
            shown.begin(epoch)
            started = time.perf_counter()
            key = subkey(settings.seed, "epoch", epoch)
            loss, broken_off = steps.epoch(epoch, key, stop, after_step)
            seconds = time.perf_counter() - started
            network.eval()
            with average.applied():
                state.record(loss, task.validate(outputs), seconds)
            shown.end(state.history[-1])
            if checkpoint and not broken_off:  # A resumed run does that epoch again.
                checkpoint.save(state)
            answer = on_epoch(dict(state.history[-1])) if on_epoch else None
            # Only True stops, since a callback that writes a log may well return a count.
            wishes = ranks.mean(stop.is_set(), answer is True or answer is np.True_)
            interrupted, enough = (wish > 0 for wish in wishes)
    if state.best_weights:
        network.load_state_dict(state.best_weights)
    else:
        average.swap()
    network.eval().zero_grad()
    return state, interrupted
