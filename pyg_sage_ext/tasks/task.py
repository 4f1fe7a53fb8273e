"""What a task is: a `Task` for the run that trains it, and a `Head` that stays with the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.ops.blocks import EdgeType, NodeType
from pyg_sage_ext.sampling.topology import Topology

ByType = dict[NodeType, Tensor]
Report = dict[str, Any]
# From the rows of the whole job's batch to this process's rows, and the weight of their loss.
Share = Callable[[Tensor], tuple[Tensor, float]]


@dataclass(frozen=True)
class TaskSettings:
    """The settings of `fit` that tasks read."""

    seed: int
    split_seed: int | None
    split_by: str | None
    metric: str | None
    class_weight: str | None
    patience: int
    inductive: bool
    unsupervised: bool
    hidden_channels: int
    sampled_scores: bool
    walk_length: int
    walks_per_node: int
    negatives: int
    repeats: bool
    recipe: str
    variant: str
    num_layers: int

    @property
    def seed_of_split(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed


class Metric(NamedTuple):
    name: str
    higher_is_better: bool = True


class Seeds(NamedTuple):
    """One step's work for one process, before its neighbours are sampled."""

    nodes: ByType
    truth: Tensor | None = None  # what the loss compares the seeds' outputs with
    share: float = 1.0  # the weight of the mean loss
    hidden: dict[EdgeType, Tensor] | None = None  # links [2, L] that must carry no message
    total: int = 0  # the seeds of all processes, which a task with `fixed_shapes` must give
    time: Tensor | None = None  # the latest that each seed may see, over all types in order


class Outputs(Protocol):
    """The network as a task sees it. `graph` is one of the task's own graphs."""

    def __call__(self, graph: Graph, nodes: ByType, exact: bool = False) -> ByType:
        """The outputs of `nodes`, on the CPU. They are exact unless the run has sampled scores."""

    def features(self, graph: Graph, node_type: NodeType) -> Features:
        """A type's own inputs, as the first layer reads them."""


class TimedOutputs(Outputs, Protocol):
    """What a task with `timed_seeds` gets."""

    def as_of(self, graph: Graph, node_type: NodeType, nodes: Tensor, time: Tensor) -> Tensor:
        """Each node's output from samples of the edges that are no later than its `time`."""


class Head(torch.nn.Module):
    """What a task leaves in the model. This plain one belongs to a model that only embeds."""

    kind: ClassVar[str] = "embedding"  # its name in the model file
    out_channels: int | None = None  # of the last layer; None if that gives embeddings
    linear = False  # whether no activation stands between the layers

    def __init__(self, node_type: NodeType = None) -> None:
        super().__init__()
        self.node_type = node_type  # the type that `predict` and `embed` are about

    @property
    def seed_types(self) -> list[NodeType]:
        """The types whose outputs the task reads. No weights are made for the others'."""
        return [self.node_type]

    def first_outputs(self) -> Tensor | None:
        """What an untrained model's outputs should lie around, if not zero."""
        return None

    def arranged(self, graph: Graph, relations: Collection[EdgeType]) -> Graph:
        """A user's graph, with those of the model's `relations` that the task made from others."""
        return graph

    def arguments(self) -> dict[str, Any]:
        """The JSON values that build this head again. Its tensors are in the state dict."""
        return {"node_type": self.node_type}


class Task(ABC):
    """One run's data, batches, loss and scores.

    Attributes:
        graph: All edges.
        examples: The nodes or the links to predict.
        seen: The edges that training may know of: fewer than `graph`'s if it is inductive, is
            split by time, or holds out the links that it predicts.
        train_graph: The edges that batches are sampled from.
        metric: What `validate` returns, and so what picks the best epoch.
    """

    head: Head
    examples: Examples
    metric: Metric
    as_of = False  # whether each example reads a `History`, and seeds are rows of `examples`
    fixed_shapes = False  # whether steps with equally many seeds compute the same shapes in `loss`
    timed_seeds = False  # whether each of `seeds` has a time, and sees no later edge
    refits_anew = False  # whether `refit` starts from new weights
    updates_rows = False  # whether a step may leave alone the unread rows of a large node table

    def __init__(self, graph: Graph, examples: Examples | None, settings: TaskSettings) -> None:
        self.settings = settings
        self.graph = self.seen = self.train_graph = graph

    def seen_nodes(self, node_type: NodeType) -> Tensor:
        """The nodes from which feature statistics and vocabularies may come."""
        return torch.arange(self.graph.num_nodes[node_type])

    def featureless(self, node_type: NodeType) -> str:
        """The inputs of a type without features: "table", "degree" or "constant"."""
        # Another type's degrees would mostly name its nodes. It gets them if they are relevant.
        return "degree" if node_type == self.head.node_type else "constant"

    def keeps_rows(self, node_type: NodeType) -> bool:
        """Whether a type with features also gets a learned row for each node."""
        return False

    def fingerprint(self) -> list[Tensor]:
        """What a checkpoint must find unchanged, besides the edges and the features."""
        return []

    @abstractmethod
    def steps(self, batch_size: int) -> int:
        """The most that `seeds` yields."""

    @abstractmethod
    def seeds(self, topology: Topology, batch_size: int, key: int, share: Share) -> Iterator[Seeds]:
        """One epoch, equally long in every process, and a function of `key` alone. `topology` is
        that of `train_graph`, and `batch_size` that of all processes together."""

    @abstractmethod
    def loss(self, out: ByType, truth: Tensor | None) -> Tensor:
        """The mean loss of the seeds' outputs. It never waits for the device."""

    @abstractmethod
    def validate(self, outputs: Outputs) -> tuple[float, float] | None:
        """The validation score and loss, or None if there is nothing to validate on."""

    @abstractmethod
    def scores(self, outputs: Outputs) -> Report:
        """Completes the head, and gives the report's metric, val, test and whatever else."""

    @abstractmethod
    def baselines(self, outputs: Outputs, untrained: Outputs | None) -> Report:
        """The report's baselines. Only an unsupervised run keeps its `untrained` network."""

    def chance_loss(self) -> float | None:
        """The validation loss of a model that has learned nothing, if the task can tell."""
        return None

    def refit(self) -> "Task | None":
        """The task on which the scored model goes on training before it is saved."""
        return None


def chosen_metric(wanted: str | None, offered: list[Metric], what: str) -> Metric:
    """The metric of that name, or by default the first."""
    for metric in offered:
        if wanted in (None, metric.name):
            return metric
    names = ", ".join(metric.name for metric in offered)
    raise ValueError(f"`metric` is {wanted!r}, which does not fit {what}. Choose from: {names}.")
