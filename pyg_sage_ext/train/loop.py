"""The training loop: supervised or not, in one process or many."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice

import torch
from tqdm import tqdm

from pyg_sage_ext.data.randomness import seeded, subkey
from pyg_sage_ext.model.network import Network, not_finite
from pyg_sage_ext.tasks.task import Objective
from pyg_sage_ext.train.checkpoint import Checkpoint
from pyg_sage_ext.train.prefetch import prefetch
from pyg_sage_ext.train.state import State


def train(
    network: Network, objective: Objective, checkpoint: Checkpoint | None, stop: threading.Event
) -> tuple[State, bool]:
    """Trains `network` and leaves its best epoch in it. Also returns whether `stop` ended it."""
    settings, ranks = objective.settings, objective.ranks
    optimizer = torch.optim.Adam(
        network.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True
    )
    state = State(network, optimizer)
    if checkpoint:
        checkpoint.start(state)
    steps = min(objective.steps, settings.steps_per_epoch or objective.steps)
    quiet = not settings.progress or ranks.rank > 0
    interrupted = False
    with tqdm(total=steps, unit="step", disable=quiet) as bar:
        while not (state.finished or interrupted):
            bar.set_description(f"epoch {len(state.history) + 1}/{settings.epochs}", refresh=False)
            bar.n = bar.last_print_n = 0
            started = time.perf_counter()
            loss, broken_off = _epoch(state, objective, stop, bar)
            seconds = time.perf_counter() - started
            state.record(loss, objective.validate(network.eval()), seconds)
            shown = {k: v for k in ("loss", "val") if (v := state.history[-1][k]) is not None}
            bar.set_postfix(shown, refresh=False)
            if checkpoint and not broken_off:  # A resumed run does that epoch again.
                checkpoint.save(state)
            interrupted = ranks.any(stop.is_set())
    if state.best_weights:
        network.load_state_dict(state.best_weights)
    network.eval().zero_grad()
    return state, interrupted


def _epoch(
    state: State, objective: Objective, stop: threading.Event, bar: tqdm
) -> tuple[float, bool]:
    """Takes one epoch's steps. Returns their mean loss, and whether any rank was told to stop."""
    settings, ranks = objective.settings, objective.ranks
    epoch = len(state.history) + 1
    key = subkey(settings.seed, "epoch", epoch)
    batches = prefetch(islice(objective.batches(key), settings.steps_per_epoch), ranks.device)
    # DDP sums its first step in another order than the later ones. With a wrapper per epoch, the
    # first epoch of a resumed run is no exception.
    module = ranks.synchronised(state.network.train())
    total, step, stopped = 0.0, 0, 0.0
    with seeded(subkey(key, "dropout", ranks.rank), ranks.device), closing(batches):
        for step, batch in enumerate(batches, 1):
            state.optimizer.zero_grad()
            with torch.autocast(ranks.device.type, torch.bfloat16, settings.precision == "bf16"):
                out = module(batch, objective.x)
            loss = objective.loss(out, batch) * batch.share
            loss.backward()
            # The ranks decide together: one that left alone would leave the others waiting.
            value, stopped = ranks.mean(loss.item(), stop.is_set())
            if not math.isfinite(value):
                raise not_finite(f"The loss at epoch {epoch}, step {step}", objective.view)
            if settings.clip:
                torch.nn.utils.clip_grad_value_(module.parameters(), settings.clip)
            state.optimizer.step()
            total += value
            bar.update()
            if stopped:
                break
    return total / max(step, 1), bool(stopped)


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C into an event, so that it never lands inside a step or a write."""
    stop = threading.Event()
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield stop
        return

    def defer(*_: object) -> None:
        stop.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
