"""Telling classes apart: one for each node or, if multi-label, any number."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from pyg_sage_ext.graph import tags
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.labels import as_classes
from pyg_sage_ext.io.write import Destination, write_predictions
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.tasks import metrics, regression
from pyg_sage_ext.tasks.nodes import NodeHead, NodeTask, Scores
from pyg_sage_ext.tasks.task import Metric, Outputs, Report, TaskSettings, chosen_metric

# Well below a half, so that chance does not swap two classes of about the same size.
_RARE_SHARE = 0.4


@dataclass(frozen=True, eq=False)
class Prediction:
    """What `TrainedModel.predict` returns for a classifier. `labels` has each node's class.

    Attributes:
        ids: The nodes, in the order asked.
        probabilities: ``[nodes, classes]``, on the CPU.
        classes: The class of each column of `probabilities`.
        multilabel: Whether a node gets every class whose probability is above `threshold`.
        positive: With two classes, the column of the rarer one. A node gets that class if its
            probability is above `threshold`.
        threshold: 0.5, unless training chose another.
        class_weights: If training weighed the classes, and there are more than two or several to
            a node, `labels` are chosen with each class's odds multiplied by its weight.

    Example:
        >>> from torch_geometric.datasets import KarateClub
        >>> from pyg_sage_ext import fit
        >>> data = KarateClub()[0]
        >>> prediction = fit(data, epochs=2, progress=False).predict(data, [33])
        >>> prediction.labels == [prediction.classes[prediction.probabilities.argmax()]]
        True
    """

    ids: Sequence[Any] = field(repr=False)
    probabilities: Tensor
    classes: list[Any]
    multilabel: bool
    positive: int | None = None
    threshold: float = 0.5
    class_weights: list[float] | None = field(default=None, repr=False)

    @property
    def labels(self) -> list[Any]:
        """Each node's class or, if multi-label, its list of classes."""
        chosen = self._chosen()
        if not self.multilabel:
            return [self.classes[column] for column in chosen.tolist()]
        return [[self.classes[column] for column in row.nonzero()[0]] for row in chosen.numpy()]

    def _chosen(self) -> Tensor:
        if self.positive is None:
            weighed = _weighed(self.probabilities, self.class_weights, self.multilabel)
            return weighed > self.threshold if self.multilabel else weighed.argmax(1)
        above = self.probabilities[:, self.positive] > self.threshold
        return torch.where(above, self.positive, 1 - self.positive)


def _weighed(probabilities: Tensor, weights: list[float] | None, multilabel: bool) -> Tensor:
    """What decides between classes: their probabilities, with the odds multiplied by `weights`."""
    if weights is None:
        return probabilities
    odds = probabilities * probabilities.new_tensor(weights)
    return odds / (odds + 1 - probabilities) if multilabel else odds


class Classifier(NodeHead):
    kind = "classification"
    class_weights: list[float] | None = None
    weight: Tensor | None  # of each class in the loss; it is here to follow the network's device

    def __init__(
        self,
        node_type: NodeType,
        names: list[Any],
        probe_width: int = 0,
        multilabel: bool = False,
        positive: int | None = None,
        threshold: float = 0.5,
        class_weights: list[float] | None = None,
    ) -> None:
        super().__init__(node_type, names, probe_width)
        self.multilabel, self.positive, self.threshold = multilabel, positive, threshold
        self.class_weights = class_weights
        self.register_buffer("weight", None, persistent=False)

    def arguments(self) -> dict[str, Any]:
        own = ("multilabel", "positive", "threshold", "class_weights")
        return super().arguments() | {name: getattr(self, name) for name in own}

    def first_outputs(self) -> Tensor | None:
        """The classes' shares, at which the weighted loss finds them all equally likely."""
        if self.class_weights is None or self.probe_width:
            return None
        return -torch.tensor(self.class_weights).log()

    def results(self, out: Tensor) -> Tensor:
        return out.sigmoid() if self.multilabel else out.softmax(1)

    def prediction(self, ids: Sequence[Any], results: Tensor) -> Prediction:
        rule = (self.multilabel, self.positive, self.threshold, self.class_weights)
        return Prediction(ids, results, list(self.names), *rule)

    def write(
        self, path: Destination, ids: Sequence[Any], results: Iterable[Tensor], probabilities: bool
    ) -> None:
        runs = ((rows, self.prediction((), rows)._chosen()) for rows in results)
        write_predictions(path, ids, runs, self.names, self.multilabel, every_class=probabilities)


class Classification(NodeTask):
    """Of two classes, the second is the positive one, unless the first is rare in training."""

    head: Classifier
    constant_name = "majority"

    def __init__(self, graph: Graph, examples: Examples | None, settings: TaskSettings) -> None:
        super().__init__(graph, examples, settings)
        self.truth = self.y
        y, multilabel = tags.take(self.truth, self.split.train), self.truth.dim() == 2
        count = y.size(1) if multilabel else int(self.truth.max()) + 1
        names: list[Any] = self.examples.class_names or list(range(count))
        if not multilabel and len(y) > 1 and (y == y[0]).all():
            raise ValueError(
                f"All {len(y):,} training nodes have the class {names[y[0]]!r}, so the model could "
                "learn no other. Check the labels, or split them another way."
            )
        if multilabel:
            counts, self.answers = tags.counts(y)
        else:
            counts = torch.bincount(y, minlength=len(names))
        two = len(names) == 2 and not multilabel
        positive = int(counts[0] >= _RARE_SHARE * len(y)) if two else None
        self.head = Classifier(self.node_type, names, self.probe_width, multilabel, positive)
        self.counts = counts

        offered = ["micro_f1", "macro_f1"] if multilabel else ["accuracy", "macro_f1", "micro_f1"]
        offered += ["auc", "ap"] if multilabel or positive is not None else []
        wanted = settings.metric
        if settings.class_weight:
            # Accuracy would pick the epoch that has heeded the weights least.
            wanted = wanted or "macro_f1"
            share = self.answers - counts if multilabel else len(y) / (counts > 0).sum()
            self.head.weight = share.clamp(min=1) / counts.clamp(min=1)
            self.head.class_weights = self.head.weight.tolist()
            if positive is not None:
                weight = self.head.weight
                # Without a validation set to choose it, it is where both classes weigh alike.
                self.head.threshold = float(weight[1 - positive] / weight.sum())
        what = "multi-label targets" if multilabel else f"{len(names):,} classes"
        if any(metric.name == wanted for metric in regression.METRICS):
            raise ValueError(
                f"`metric` is {wanted!r}, which is for amounts. Give `task='regression'`, or for "
                f"{what} choose from: {', '.join(offered)}."
            )
        self.metric = chosen_metric(wanted, [Metric(name) for name in offered], what)

    def checked(self, examples: Examples) -> Examples:
        return as_classes(examples)

    def label_loss(self, out: Tensor, truth: Tensor) -> Tensor:
        """Cross-entropy per node. A multi-label row sums its cells, so that weight decay weighs
        the same whatever their number; a missing cell adds nothing."""
        out, weight = out.float(), self.head.weight
        weight = None if weight is None else weight.to(out.device)
        if weight is not None and self.head.class_weights is not None:
            # Weights multiply the odds that minimise the loss. With that factor put in here, the
            # outputs themselves learn the true odds.
            out = out + weight.log()
        if truth.dim() == 2:
            cells, known = (truth == 1).float(), (truth >= 0).float()
            mean = binary_cross_entropy_with_logits(out, cells, known, pos_weight=weight)
            return mean * truth.size(1)
        if weight is None:
            return cross_entropy(out, truth)
        # Torch's weighted mean would give a batch's share of the loss another weight.
        return cross_entropy(out, truth, weight, reduction="sum") / len(truth)

    def constant(self) -> Tensor:
        shift = torch.tensor(self.head.class_weights or 1.0).log()  # which `guesses` adds again
        if not self.head.multilabel:
            return (self.counts + 0.5).log() - shift * (self.head.positive is None)
        counts, order = self.counts.sort(descending=True, stable=True)
        predicted = self.answers[order].cumsum(0)
        last = (counts.cumsum(0) / (predicted + counts.sum()).clamp(min=1)).argmax()
        return torch.where(order.argsort() <= last, 1.0, -1.0) - shift

    def guesses(self, out: Tensor) -> Tensor:
        """The positive class's probability, each label's after weighing, or else the class."""
        head = self.head
        if head.positive is not None:
            return out.softmax(1)[:, head.positive]
        if head.class_weights is not None:
            out = out + out.new_tensor(head.class_weights).log()
        return out.sigmoid() if head.multilabel else out.argmax(1)

    def choose(self, guesses: Tensor) -> dict[str, float]:
        """A run that asks for no more than accuracy keeps the likelier class."""
        name = self.metric.name
        plain = name in ("accuracy", "micro_f1") and not self.settings.class_weight
        if self.head.positive is None or plain:
            return {}
        truth = self.truth[self.split.val] == self.head.positive
        return {"threshold": metrics.best_threshold(guesses, truth, name, self.head.threshold)}

    def measure(self, guesses: Tensor, rows: Tensor, **choices: float) -> Scores:
        truth, threshold = self.truth_of(rows), choices.get("threshold", self.head.threshold)
        if self.head.multilabel:
            return metrics.of_labels(guesses > threshold, truth) | metrics.of_ranks(guesses, truth)
        if self.head.positive is None:
            return metrics.of_classes(guesses, truth)
        truth = (truth == self.head.positive).long()
        decided = metrics.of_classes((guesses > threshold).long(), truth)
        return decided | metrics.of_ranks(guesses[:, None], truth[:, None])

    def score(self, guesses: Tensor, rows: Tensor) -> float | None:
        if self.head.multilabel and self.metric.name.endswith("_f1"):  # Spares a sort per label.
            return metrics.of_labels(guesses > 0.5, self.truth_of(rows))[self.metric.name]
        return super().score(guesses, rows)

    def scores(self, outputs: Outputs) -> Report:
        report, head = super().scores(outputs), self.head
        if head.positive is not None:
            report |= {"positive_class": head.names[head.positive], "threshold": head.threshold}
        return report | ({"class_weights": head.class_weights} if head.class_weights else {})
