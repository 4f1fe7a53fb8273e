"""Estimating one amount for each node, or several."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.labels import as_amounts
from pyg_sage_ext.io.write import Destination, write_values
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.tasks import metrics
from pyg_sage_ext.tasks.nodes import NodeHead, NodeTask, Scores
from pyg_sage_ext.tasks.task import Metric, Outputs, Report, TaskSettings, chosen_metric

METRICS = [Metric("r2"), Metric("rmse", False), Metric("mae", False)]


@dataclass(frozen=True, eq=False)
class Estimate:
    """What `TrainedModel.predict` returns for a regression.

    Attributes:
        ids: The nodes, in the order asked.
        values: The estimates in the targets' own units, as float64 on the CPU: ``[nodes]`` for one
            target, and ``[nodes, targets]`` for several.
        targets: The name of each target.

    Example:
        >>> from torch_geometric.datasets import KarateClub
        >>> from pyg_sage_ext import fit
        >>> data = KarateClub()[0]
        >>> data.y = 1000.0 * data.edge_index[0].bincount()
        >>> trained = fit(data, task="regression", epochs=2, progress=False)
        >>> trained.predict(data, [0, 33]).values.shape
        torch.Size([2])
    """

    ids: Sequence[Any] = field(repr=False)
    values: Tensor
    targets: list[Any]


class Regressor(NodeHead):
    """The network's outputs stand for ``(target - mean) / scale``."""

    kind = "regression"
    dtype = torch.float64  # Float32 cannot tell large amounts, such as times, apart.

    def __init__(
        self,
        node_type: NodeType,
        names: list[Any],
        probe_width: int,
        mean: list[float],
        scale: list[float],
    ) -> None:
        super().__init__(node_type, names, probe_width)
        self.mean, self.scale = mean, scale

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"mean": self.mean, "scale": self.scale}

    def results(self, out: Tensor) -> Tensor:
        out = out.double()
        return out * out.new_tensor(self.scale) + out.new_tensor(self.mean)

    def prediction(self, ids: Sequence[Any], results: Tensor) -> Estimate:
        return Estimate(ids, results.squeeze(1), list(self.names))

    def write(
        self, path: Destination, ids: Sequence[Any], results: Iterable[Tensor], probabilities: bool
    ) -> None:
        if probabilities:
            raise ValueError("--probabilities needs classes, but the model is a regression.")
        write_values(path, ids, results, self.names)


class Regression(NodeTask):
    """Least squares on standardized targets, so that each counts alike whatever its unit."""

    head: Regressor
    constant_name = "mean"

    def __init__(self, graph: Graph, examples: Examples | None, settings: TaskSettings) -> None:
        self.metric = chosen_metric(settings.metric, METRICS, "a regression")
        super().__init__(graph, examples, settings)
        y = self.y[self.split.train]
        names: list[Any] = self.examples.target_names or list(range(y.size(1)))
        mean = y.nanmean(0)
        if mean.isnan().any():
            name = names[int(mean.isnan().nonzero()[0])]
            raise ValueError(f"No training node has a value for the target {name!r}. Leave it out.")
        scale = (y - mean).square().nanmean(0).sqrt()
        self.truth = ((self.y - mean) / torch.where(scale > 0, scale, 1)).float()
        self.head = Regressor(
            self.node_type, names, self.probe_width, mean.tolist(), scale.tolist()
        )

    def checked(self, examples: Examples) -> Examples:
        return as_amounts(examples, self.graph.nodes[examples.node_type])

    def label_loss(self, out: Tensor, truth: Tensor) -> Tensor:
        """A row sums its targets' squared errors. A missing one adds nothing."""
        error = (out.float() - truth.nan_to_num()) * ~truth.isnan()
        return error.square().sum(1).mean()

    def constant(self) -> Tensor:
        return torch.zeros(len(self.head.names))

    def measure(self, guesses: Tensor, rows: Tensor, **choices: float) -> Scores:
        """Several targets give the mean of their scores, and each one's as ``r2/NAME``."""
        each = list(map(metrics.of_amounts, guesses.T, self.y[rows].T))
        scores = {name: metrics.mean_of(one[name] for one in each) for name, _ in METRICS}
        if len(each) > 1:
            for target, one in zip(self.head.names, each, strict=True):
                scores |= {f"{name}/{target}": value for name, value in one.items()}
        return scores

    def scores(self, outputs: Outputs) -> Report:
        units = {"target_mean": self.head.mean, "target_scale": self.head.scale}
        return super().scores(outputs) | units
