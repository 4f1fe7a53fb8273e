"""The training loop: for any task, in one process or many."""

import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from pyg_sage_ext.graph.randomness import subkey
from pyg_sage_ext.train.checkpoint import Checkpoint
from pyg_sage_ext.train.replay import make_steps
from pyg_sage_ext.train.run import Run
from pyg_sage_ext.train.state import State

OnEpoch = Callable[[dict[str, Any]], Any]


def train(
    run: Run, checkpoint: Checkpoint | None, stop: threading.Event, on_epoch: OnEpoch | None = None
) -> tuple[State, bool]:
    """Trains the network and leaves its best epoch in it. Also returns whether `stop` ended it."""
    network, settings, ranks = run.network, run.settings, run.ranks
    interrupted = enough = False
    with make_steps(run) as steps, tqdm(total=run.steps, unit="step", disable=run.quiet) as bar:
        state = State(network, steps.optimizer, settings, run.task.metric)
        if checkpoint:
            checkpoint.start(state, run)
        while not (state.finished or interrupted or enough):
            epoch = len(state.history) + 1
            bar.set_description(f"epoch {epoch}/{settings.epochs}", refresh=False)
            bar.n = bar.last_print_n = 0
            started = time.perf_counter()
            key = subkey(settings.seed, "epoch", epoch)
            loss, broken_off = steps.epoch(epoch, key, stop, bar.update)
            seconds = time.perf_counter() - started
            network.eval()
            state.record(loss, run.task.validate(run.outputs()), seconds)
            shown = {k: v for k in ("loss", "val") if (v := state.history[-1][k]) is not None}
            bar.set_postfix(shown, refresh=False)
            if checkpoint and not broken_off:  # A resumed run does that epoch again.
                checkpoint.save(state)
            answer = on_epoch(dict(state.history[-1])) if on_epoch else None
            # Only True stops, since a callback that writes a log may well return a count.
            wishes = ranks.mean(stop.is_set(), answer is True or answer is np.True_)
            interrupted, enough = (wish > 0 for wish in wishes)
    if state.best_weights:
        network.load_state_dict(state.best_weights)
    network.eval().zero_grad()
    return state, interrupted
