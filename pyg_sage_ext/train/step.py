"""The optimiser's steps."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from pyg_sage_ext.graph.randomness import subkey
from pyg_sage_ext.ops.generators import seeded
from pyg_sage_ext.train.batches import Batch
from pyg_sage_ext.train.prefetch import prefetch
from pyg_sage_ext.train.run import Run
from pyg_sage_ext.train.tables import RowUpdates


class Steps:
    """Takes a run's steps eagerly, each on a batch of its true size."""

    def __init__(self, run: Run) -> None:
        self.run, self.batches = run, run.batches(run.task.train_graph)
        settings = run.settings
        self.optimizer = torch.optim.Adam(
            run.network.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True
        )
        self._rows = RowUpdates(run, self.optimizer)

    def weights(self) -> list[Tensor]:
        """Those that every step updates whole."""
        return [each for each in self.run.network.parameters() if not self._rows.covers(each)]

    def epoch(
        self, number: int, key: int, stop: threading.Event, advance: Callable[[], object]
    ) -> tuple[float, bool]:
        """Returns the mean loss of one epoch's steps, and whether any rank was told to stop."""
        run, ranks = self.run, self.run.ranks
        sampled = prefetch((self.batches.sampled(*each) for each in run.seeds(key)), ranks.device)
        batches = self.batches.fetching_ahead(sampled)
        # DDP sums its first step in another order than the later ones. With a wrapper per epoch,
        # the first epoch of a resumed run is no exception.
        module = ranks.synchronised(run.network)
        total, step, stopped = 0.0, 0, 0.0
        with self.training(key), closing(sampled), closing(batches):
            for loss in map(partial(self.backward, module), batches):  # which keeps no batch
                step += 1
                # The ranks decide together: one that left alone would leave the others waiting.
                value, stopped = ranks.mean(loss.item(), stop.is_set())
                if not math.isfinite(value):
                    raise self.not_finite(number, step)
                self.update()
                total += value
                advance()
                if stopped:
                    break
        return total / max(step, 1), bool(stopped)

    @contextmanager
    def training(self, key: int) -> Iterator[None]:
        """The mode, the randomness and the precision of the epoch with `key`."""
        ranks = self.run.ranks
        self.run.network.train()
        in_tf32 = self.run.settings.precision == "tf32" and ranks.device.type == "cuda"
        with (
            seeded(subkey(key, "dropout", ranks.rank), ranks.device),
            _tf32() if in_tf32 else nullcontext(),
        ):
            yield

    def not_finite(self, epoch: int, step: int) -> FloatingPointError:
        return self.batches.view.not_finite(f"The loss at epoch {epoch}, step {step}")

    def backward(self, module: torch.nn.Module, batch: Batch) -> Tensor:
        """Leaves one batch's gradients in the weights, and returns its loss."""
        run = self.run
        self.optimizer.zero_grad()
        # Inside a caller's own autocast, cached casts of the weights would outlive the step.
        is_narrow = run.settings.precision == "bf16"
        with torch.autocast(run.ranks.device.type, torch.bfloat16, is_narrow, cache_enabled=False):
            out = module(*self._rows.narrowed(batch.minibatch, self.batches.in_place | batch.x))
        loss = run.task.loss(out, batch.truth) * batch.share
        loss.backward()
        return loss

    def update(self) -> None:
        if clip := self.run.settings.clip:
            torch.nn.utils.clip_grad_value_(self.run.network.parameters(), clip)
        self.optimizer.step()
        self._rows.step()


@contextmanager
def _tf32() -> Iterator[None]:
    """Torch 2.9 renamed this switch, and refuses to read the old one once the new one is set."""
    matmul = torch.backends.cuda.matmul
    name, on = (
        ("fp32_precision", "tf32") if hasattr(matmul, "fp32_precision") else ("allow_tf32", True)
    )
    before = getattr(matmul, name)
    setattr(matmul, name, on)
    try:
        yield
    finally:
        setattr(matmul, name, before)
