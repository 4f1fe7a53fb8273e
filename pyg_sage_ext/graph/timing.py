"""What a model remembers that predicts each example from the graph as it was at that time."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.edge_examples import LabelledEdges
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends

MOST_AVERAGED = 16  # inputs of a relation whose means over all earlier edges a node gets
_MOST_CODES = 16


@dataclass(frozen=True, eq=False)
class Squash:
    """Brings counts and ages to unit size, whatever their unit: linear near zero, logarithmic
    beyond, and flat outside the range of training. A missing value becomes the mean."""

    numbers: Tensor  # for each column: its unit, mean, deviation, lowest and highest result

    @staticmethod
    def fit(values: Tensor) -> "Squash":
        columns = []
        for column in values.T.numpy():
            column = column[np.isfinite(column)]
            sizes = np.abs(column[column != 0])
            if not len(sizes):
                columns.append([1, 0, 1, 0, 0])
                continue
            unit = np.quantile(sizes, 0.1)
            column = np.arcsinh(column / unit)
            mean, deviation = column.mean(), column.std() if np.ptp(column) else 1
            limits = (np.array([column.min(), column.max()]) - mean) / deviation
            columns.append([unit, mean, deviation, *limits.clip(-6, 6)])
        return Squash(torch.tensor(columns, dtype=torch.float32).view(-1, 5).T.contiguous())

    def __call__(self, values: Tensor) -> Tensor:
        unit, mean, deviation, low, high = self.numbers
        values = values.float().div_(unit)
        # The same as asinh, which is several times slower.
        size = values.abs().clamp_(max=1e18)
        values = size.square().add_(1).sqrt_().add_(size).log_().copysign_(values)
        return values.sub_(mean).div_(deviation).clamp_(low, high).nan_to_num_(0)


@dataclass(frozen=True)
class LabelInputs:
    """How the labels of other edges are read: classes by `names`, or amounts by `mean` and `scale`.
    The last input is 1 where an edge has a label."""

    names: list[Any]
    mean: list[float] | None = None
    scale: list[float] | None = None

    @property
    def width(self) -> int:
        return min(len(self.names), _MOST_CODES) + 1

    def encode(self, labels: Examples) -> Tensor:
        """`labels` are checked, and their classes or targets may be named in another order."""
        y, given = labels.target, labels.class_names or labels.target_names
        assert y is not None
        size = len(self.names)
        # Many classes share random directions.
        basis = np.eye(size) if size <= _MOST_CODES else np.random.RandomState(0).randn(size, 16)
        codes = torch.tensor(basis, dtype=torch.float32)
        places = {str(name): place for place, name in enumerate(self.names)}
        count = y.size(1) if y.dim() == 2 else int(y.max()) + 1 if len(y) else 0
        if self.mean is not None and count == size == 1:
            given = self.names
        order = torch.tensor([places.get(str(name), -1) for name in given or range(count)]).long()
        codes = torch.cat([codes, torch.zeros_like(codes[:1])])  # for what training never saw
        known = labels.known()
        if y.dim() == 1:
            place = torch.cat([order, order.new_full((1,), -1)])[y]
            values, known = codes[place], place >= 0
        elif self.mean is None or self.scale is None:
            values = (y == 1).float() @ codes[order]
        else:
            mean, scale = (y.new_tensor(each)[order] for each in (self.mean, self.scale))
            values = ((y - mean) / scale.masked_fill(scale == 0, 1)).nan_to_num(0)
            values = values.clamp(-6, 6).float() @ codes[order]
        return torch.cat([values, known[:, None]], 1)


@dataclass(frozen=True, eq=False)
class Timing:
    """Saved in the model file.

    Attributes:
        fanouts: How many of its latest edges a node reads, in each relation and at each hop.
        relations: Those that carry messages. For labels on edges, each has a reverse.
        timed_nodes, timed_edges: The types whose own times give their ages.
        dates: For each type, the columns that are read as ages, and whether their day comes first.
        counted: The relations of which a node gets the number of its earlier edges, the ages of
            the first and of the last, and the means of their inputs.
        edge_widths: Of each relation's inputs that do not depend on the time.
        pairs, labels: For labels on edges.
        pairs_repeat: Whether one pair had several edges in training.
        has_times: False for labels on edges of a graph without times.
        squashes: For the counts and ages of each node type, and the ages of each relation.
    """

    fanouts: list[int]
    relations: list[EdgeType]
    timed_nodes: list[NodeType]
    timed_edges: list[EdgeType]
    dates: dict[NodeType, dict[str, bool | None]]
    counted: list[EdgeType]
    edge_widths: dict[EdgeType, int]
    pairs: LabelledEdges | None = None
    labels: LabelInputs | None = None
    pairs_repeat: bool = False
    has_times: bool = True
    node_squashes: dict[NodeType, Squash] = field(default_factory=dict)
    edge_squashes: dict[EdgeType, Squash] = field(default_factory=dict)

    def counted_into(self, node_type: NodeType) -> list[EdgeType]:
        return [name for name in self.counted if ends(name)[1] == node_type]

    def averaged(self, name: EdgeType) -> int:
        return min(self.edge_widths[name], MOST_AVERAGED)

    def node_width(self, node_type: NodeType) -> int:
        """Of the inputs that follow a type's own. For a pair, one marks its other end."""
        ages = (node_type in self.timed_nodes) + len(self.dates[node_type])
        edges = sum(1 + 2 * self.has_times + self.averaged(k) for k in self.counted_into(node_type))
        return ages + edges + self.pairs_repeat

    def edge_width(self, name: EdgeType) -> int:
        return self.edge_widths[name] + (name in self.timed_edges)

    def state(self) -> dict[str, Any]:
        """JSON values and tensors. A dict by type becomes a list of its items."""
        listed = {
            "dates": [[key, dates] for key, dates in self.dates.items()],
            "edge_widths": [*map(list, self.edge_widths.items())],
            "node_squashes": [[key, each.numbers] for key, each in self.node_squashes.items()],
            "edge_squashes": [[key, each.numbers] for key, each in self.edge_squashes.items()],
        }
        parts = {
            "pairs": self.pairs and vars(self.pairs),
            "labels": self.labels and vars(self.labels),
        }
        return vars(self) | listed | parts

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Timing":
        def typed(name: Any) -> Any:
            return tuple(name) if isinstance(name, list) else name

        found = {key: [*map(typed, state[key])] for key in ("relations", "timed_edges", "counted")}
        by_type = {key: {typed(k): v for k, v in state[key]} for key in ("dates", "edge_widths")}
        for key in ("node_squashes", "edge_squashes"):
            by_type[key] = {typed(name): Squash(numbers) for name, numbers in state[key]}
        pairs, labels = state["pairs"], state["labels"]
        parts: dict[str, Any] = {
            "pairs": pairs and LabelledEdges(typed(pairs["relation"]), pairs["undirected"]),
            "labels": labels and LabelInputs(**labels),
        }
        arguments: dict[str, Any] = {**state, **found, **by_type, **parts}
        return Timing(**arguments)
