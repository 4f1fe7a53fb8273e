"""The state of training between two epochs, which is all that a checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.model.network import Network
from pyg_sage_ext.tasks.task import Metric
from pyg_sage_ext.train.average import Average
from pyg_sage_ext.train.settings import Settings

# A model may take long to find what decides the label, and shows no gain until it has. So while its
# loss is not clearly below a constant's, it gets several times the patience.
_CLEARLY_BELOW, _PATIENCE_AT_CHANCE = 0.95, 4


@dataclass
class State:
    """`history` has one record for each epoch so far: epoch, loss, val, val_loss and seconds."""

    network: Network
    optimizer: torch.optim.Optimizer
    average: Average
    settings: Settings
    metric: Metric
    chance_loss: float | None = None  # on validation, of a constant prediction
    history: list[dict[str, Any]] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def _selecting(self) -> bool:
        patient = self.settings.patience > 0
        return patient and bool(self.history) and self.history[0]["val"] is not None

    @property
    def best_epoch(self) -> int:
        """The first epoch with the best score, or with the lower loss among equals; the last epoch
        where validation does not choose."""
        if not self._selecting:
            return len(self.history)
        return max(self.history, key=self._merit)["epoch"]

    def _merit(self, record: dict[str, Any]) -> tuple[float, float]:
        return (1 if self.metric.higher_is_better else -1) * record["val"], -record["val_loss"]

    @property
    def finished(self) -> bool:
        return len(self.history) >= self.settings.epochs or (self._selecting and self._on_plateau())

    def _on_plateau(self) -> bool:
        """Whether the last `patience` epochs gained no more than `min_gain` on those before."""
        patience, share = self.settings.patience, self.settings.min_gain
        losses = [record["val_loss"] for record in self.history]
        if self.chance_loss is not None and min(losses) > _CLEARLY_BELOW * self.chance_loss:
            patience *= _PATIENCE_AT_CHANCE
        if len(losses) <= patience:
            return False
        score, tie = max(map(self._merit, self.history[:-patience]))
        scored = max(map(self._merit, self.history[-patience:])) > (score + share * abs(score), tie)
        # A falling loss is a gain too: a score can sit at the majority class for many short epochs.
        # It is measured against the loss at chance, or a model with little left to learn would go
        # on for ever smaller gains.
        before = min(losses[:-patience])
        gain = before - min(losses[-patience:])
        return not scored and gain <= share * (self.chance_loss or before)

    def record(self, loss: float, validation: tuple[float, float] | None, seconds: float) -> None:
        val, val_loss = validation or (None, None)
        # One wild target can overflow the loss, and the model file's JSON has no infinity.
        val_loss = val_loss and min(val_loss, torch.finfo(torch.float32).max)
        epoch = len(self.history) + 1
        self.history.append(
            {"epoch": epoch, "loss": loss, "val": val, "val_loss": val_loss, "seconds": seconds}
        )
        if self._selecting and self.best_epoch == epoch:
            self.best_weights = {k: v.clone() for k, v in self.network.state_dict().items()}

    def tensors(self) -> dict[str, Tensor]:
        groups = {"network": self.network.state_dict(), "best": self.best_weights}
        groups["average"] = self.average.tensors()
        groups |= {str(i): moments for i, moments in self.optimizer.state_dict()["state"].items()}
        return {f"{g}/{name}": v for g, group in groups.items() for name, v in group.items()}

    def restore(self, history: list[dict[str, Any]], tensors: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            group, name = key.split("/")
            groups.setdefault(group, {})[name] = value
        self.history, self.best_weights = history, groups.pop("best", {})
        self.network.load_state_dict(groups.pop("network"))
        self.average.restore(groups.pop("average", {}))
        moments = {int(index): group for index, group in groups.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
