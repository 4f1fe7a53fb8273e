"""Steps of fixed shapes on a GPU: the host never waits for them, and each is one CUDA graph."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from pyg_sage_ext.ops.dense import draw_key, keys_from
from pyg_sage_ext.ops.transfer import key_tensor, side_stream
from pyg_sage_ext.tasks.task import ByType, Seeds
from pyg_sage_ext.train.batches import Batch, Batches
from pyg_sage_ext.train.capture import CaptureError, Graphs, Staged
from pyg_sage_ext.train.run import Run
from pyg_sage_ext.train.step import Steps

_LOOK_EVERY = 8  # steps, for a loss that is not finite


@contextmanager
def make_steps(run: Run) -> Iterator[Steps]:
    """The fastest way to take the run's steps. On a GPU, it leaves its account in `run.notes`."""
    if run.ranks.device.type != "cuda":
        yield Steps(run)
        return
    batches = run.batches(run.task.train_graph)
    with batches.pinning():
        run.notes["placement"] = run.placed(batches)
        reason = _needs_true_shapes(run, batches)
        # The two kinds of step call different collectives, and the ranks' cards may differ.
        if run.ranks.any(reason is not None):
            run.notes |= {"steps": "eager", "eager_because": reason or "another rank needs it"}
            yield Steps(run)
        else:
            with closing(PaddedSteps(run)) as steps:
                yield steps


def _needs_true_shapes(run: Run, batches: Batches) -> str | None:
    """Why the steps cannot have fixed shapes."""
    features, sampler = batches.view.features.get(None), batches.sampler.on_device
    if features is None:
        return "the graph has several node types"
    if not run.task.fixed_shapes:
        return "the task's batches vary in shape"
    if run.settings.variant == "lstm":
        return "the LSTM groups its rows by length"
    if batches.sharded:
        return "the features are sharded"
    if features.sparse or features.learned:
        return f"the features are {'sparse' if features.sparse else 'learned'}"
    if sampler is None:
        return "the backend is not Triton" if run.placement.edges else "the edges are on the host"
    if features.x.device != run.ranks.device and None not in batches.pinned:
        return "the features are neither on the device nor pinned"
    if not sampler.can_pad(run.settings.batch_size):
        return "the fan-outs allow batches too large to reserve room for"
    return None


@dataclass
class _Slot:
    """The tensors of the steps that share a graph."""

    inputs: Staged  # seeds, the sampler's key, dropout's keys, the loss's weight, and any truth
    batch: Batch | None = None
    used: torch.cuda.Event = field(default_factory=lambda: torch.cuda.Event())


class _Watch:
    """Shows the host a number on the device, late but without a wait."""

    def __init__(self, number: Tensor) -> None:
        self._number, self._latest = number, 0.0
        self._copy = torch.zeros((), dtype=number.dtype, device="cpu", pin_memory=True)
        self._arrived: torch.cuda.Event | None = None

    def ask(self) -> None:
        if self._arrived is None:
            self._copy.copy_(self._number, non_blocking=True)
            self._arrived = torch.cuda.current_stream(self._number.device).record_event()

    def latest(self) -> float:
        if self._arrived is not None and self._arrived.query():
            self._latest, self._arrived = self._copy.item(), None
        return self._latest


class PaddedSteps(Steps):
    """Pads each batch to what its number of seeds allows, and keeps a graph for each such number.

    Eager steps of this class do the very same work, so a replay changes no bit of the weights.
    Pinned features take a second graph, which samples and gathers in a stream of its own while the
    step before it trains.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._device, reason = run.ranks.device, None
        if not run.settings.cuda_graph:
            reason = "`cuda_graph` is off"
        elif run.ranks.size > 1 and "nccl" not in dist.get_backend():
            reason = "only NCCL's collectives can be captured"
        elif 0 < run.ranks.mean(bool(self.batches.pinned))[0] < 1:
            reason = "only some ranks have room for the features"
        self._graphs = Graphs(reason is None, run.ranks)
        run.notes |= {"steps": "eager", "eager_because": reason or "no step came up twice"}
        self._stream = side_stream(self._device, urgent=False)
        self._ahead = side_stream(self._device, urgent=True) if self.batches.pinned else None
        self._slots: dict[tuple[int, int], _Slot] = {}
        self._masks: int | None = None  # how many keys dropout takes in a step
        self._totals = torch.zeros(2, dtype=torch.float64, device=self._device)

    def close(self) -> None:
        torch.cuda.synchronize(self._device)
        self.optimizer.zero_grad()  # the gradients lie in a graph's pool, and would keep it
        self._graphs.close()

    def epoch(
        self, number: int, key: int, stop: threading.Event, advance: Callable[[], object]
    ) -> tuple[float, bool]:
        """One process ends the epoch early for `stop`, or once it sees a loss that is not finite.
        Several could not agree on a step without waiting, so they finish the epoch first."""
        alone, step, stopped = self.run.ranks.size == 1, 0, False
        watch = _Watch(self._totals[0])
        self._totals.zero_()
        for stream in filter(None, (self._stream, self._ahead)):
            stream.wait_stream(torch.cuda.current_stream(self._device))
        with self.training(key), torch.cuda.stream(self._stream):
            for step, (examples, sample_key) in enumerate(self.run.seeds(key), 1):
                self._step(examples, sample_key, step)
                advance()
                if alone and step % _LOOK_EVERY == 0:
                    watch.ask()
                stopped = alone and stop.is_set()
                if stopped or not math.isfinite(watch.latest()):
                    break
            total, finite_steps = self._totals.tolist()
        if self._graphs.enabled and self._graphs.replays:
            self.run.notes["steps"] = "replayed"
            self.run.notes.pop("eager_because", None)
        if not math.isfinite(total):
            raise self.not_finite(number, int(finite_steps) + 1)
        return total / max(step, 1), stopped

    def _step(self, examples: Seeds, key: int, step: int) -> None:
        masks = [draw_key() for _ in range(self._masks or 0)]
        masks += [0] * (self.run.settings.num_layers - len(masks))
        seeds, share = examples.nodes[None], torch.tensor(examples.share, dtype=torch.float32)
        values = [seeds, key_tensor([key]), key_tensor(masks), share]
        values += [] if examples.truth is None else [examples.truth]
        # All ranks must give a step the same name, though their shares differ. A batch that is
        # made ahead must not overwrite the one that is still training.
        name = examples.total, step % 2 if self._ahead else 0
        with torch.cuda.stream(self._ahead or self._stream):
            if name not in self._slots:
                self._slots[name] = _Slot(Staged(values, self._device))
            slot = self._slots[name]
            if self._ahead:
                self._ahead.wait_event(slot.used)
            slot.inputs.send(values)
        try:
            self._launch(name, slot)
        except CaptureError as error:
            reason = f"the capture failed with {error}"
            self.run.notes |= {"steps": "eager", "eager_because": reason}
            warnings.warn(
                f"Training goes on without a CUDA graph, more slowly, because {reason}. The "
                "result is the same. Set `cuda_graph` to false to skip the attempt.",
                stacklevel=2,
            )
            self._launch(name, slot)

    def _launch(self, name: tuple[int, int], slot: _Slot) -> None:
        if self._ahead is None:
            self._graphs.run(name, partial(self._draw_and_learn, slot), pool="learn")
            return
        with torch.cuda.stream(self._ahead):
            self._graphs.run(("draw", name), partial(self._draw_for_later, slot), pool=name)
        self._stream.wait_stream(self._ahead)
        self._graphs.run(name, lambda: self._learn(slot, slot.batch), pool="learn")
        slot.used.record(self._stream)

    def _draw_and_learn(self, slot: _Slot) -> None:
        self._learn(slot, self._draw(slot))

    def _draw_for_later(self, slot: _Slot) -> None:
        slot.batch = self._draw(slot)

    def _draw(self, slot: _Slot) -> Batch:
        seeds, key, _, share, *truth = slot.inputs.tensors
        batches, pinned = self.batches, self.batches.pinned.get(None)
        assert batches.sampler.on_device is not None
        minibatch, count = batches.sampler.on_device.padded(seeds, key, distinct=pinned is not None)
        x: ByType = {}
        if None not in batches.in_place:
            nodes, features = minibatch.rows[None], batches.view.features[None]
            x = {None: features.rows(nodes) if pinned is None else pinned.rows(nodes, count)}
            minibatch = replace(minibatch, rows={})
        return Batch(minibatch, x, truth[0] if truth else None, share)

    def _learn(self, slot: _Slot, batch: Batch | None) -> None:
        assert batch is not None
        unused = list(slot.inputs.tensors[2].split(1))

        def next_key() -> Tensor:
            # Only the first step finds out how many keys to send.
            return unused.pop(0).fill_(draw_key()) if self._masks is None else unused.pop(0)

        with keys_from(next_key):
            loss = self.backward(self.run.network, batch).detach()
        self._masks = self.run.settings.num_layers - len(unused)
        self._totals[0].add_(loss if self.run.ranks.size == 1 else self._averaged(loss))
        self._totals[1].add_(self._totals[0].isfinite())
        for group in self.optimizer.param_groups:  # fused Adam only checks this, and warns
            group["capturable"] = torch.cuda.is_current_stream_capturing()
        self.update()

    def _averaged(self, loss: Tensor) -> Tensor:
        """Averages the gradients and `loss` over the ranks, in one collective."""
        weights = [weight for weight in self.run.network.parameters() if weight.grad is not None]
        parts = [weight.grad.reshape(-1) for weight in weights] + [loss.reshape(1)]  # type: ignore[union-attr]
        flat = torch.cat(parts).div_(self.run.ranks.size)
        self._graphs.all_reduce(flat)
        *gradients, mean = flat.split([len(part) for part in parts])
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.view_as(weight)
        return mean[0]
