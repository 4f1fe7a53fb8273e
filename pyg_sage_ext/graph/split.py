"""Which examples train, which choose the epoch and which give the final score, and what each of
these parts may see of the graph."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyg_sage_ext.graph.column import DATE, NUMBER
from pyg_sage_ext.graph.encoder import read_as
from pyg_sage_ext.graph.examples import PARTS, Examples
from pyg_sage_ext.graph.graph import Graph, NodeTable, of_type
from pyg_sage_ext.graph.pyg_columns import matrix_columns
from pyg_sage_ext.graph.randomness import shuffled, subkey
from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.ops.blocks import NodeType


@dataclass(frozen=True)
class Split:
    """The rows of each part that have a target.

    Attributes:
        held_out: A mask of all validation and test nodes, labelled or not. It is empty for
            examples that are edges or have times.
        starts: With times, those at which the validation and the test part start.
    """

    train: Tensor
    val: Tensor
    test: Tensor
    held_out: Tensor
    starts: tuple[float, float] | None = None

    def visible(self, graph: Graph, node_type: NodeType, inductive: bool) -> dict[str, Graph]:
        """The graph from which each part's examples receive their messages."""
        seen = dict.fromkeys(PARTS, graph)
        if self.starts is not None:
            seen["train"], seen["val"] = map(graph.before, self.starts)
        if inductive:
            seen["train"] = seen["train"].without_nodes({node_type: self.held_out})
        return seen


def make_split(examples: Examples, graph: Graph, seed: int, validates: bool) -> Split:
    """By the nodes' times for `split_by`. Otherwise as the examples say, and where they do not, the
    latest are the test, or a random fifth is. If the run `validates` and the examples name no such
    part, training gives up a fifth."""
    nodes, labelled, starts = graph.nodes[examples.node_type], examples.known(), None
    is_static = examples.time is None and examples.nodes.dim() == 1
    if is_static and nodes.time is not None and "split_by" in graph.read_options:
        time = nodes.time[examples.nodes]
        starts = _starts(time[labelled])
        train, test = time < starts[0], time >= starts[1]
        val, held_out = (time >= starts[0]) & ~test, nodes.time >= starts[0]
    else:
        given = examples.split
        val, test = (given.get(part, torch.zeros_like(labelled)).clone() for part in PARTS[1:])
        train = given.get("train", ~(val | test)) & labelled
        rows = shuffled(_rows(train), subkey(seed, "split"))
        fifth = len(rows) // 5
        if not given:
            test = _latest(train, examples.time, fifth, 1 + validates, rows[fifth : 2 * fifth])
        if not given or ("val" not in given and validates):
            rows = rows[~test[rows]]
            val = _latest(train & ~test, examples.time, fifth, 1, rows[:fifth])
        held_out = examples.by_node(val | test, nodes.count) if is_static else val[:0]
    if is_static:
        _check_times(graph, starts)
    train, val, test = (_rows(mask & labelled) for mask in (train & ~(val | test), val, test))
    return Split(train, val, test, held_out, starts)


def _latest(
    among: Tensor, time: Tensor | None, count: int, spare: int, otherwise: Tensor
) -> Tensor:
    """A mask of about `count` of the latest rows, with those of one time together, which leaves
    `spare` times if it can. Where there is only one time, it is of the rows `otherwise`."""
    if time is not None:
        values, counts = time[among].unique(return_counts=True)
        if len(values) > 1:
            first, later = min(spare, len(values) - 1), counts.flip(0).cumsum(0).flip(0)
            return among & (time >= values[first + int((later[first:] - count).abs().argmin())])
    return torch.zeros_like(among).index_fill_(0, otherwise, True)


def check_existing(examples: Examples, graph: Graph) -> None:
    """Refuses times in another unit, and to predict a node as of a time before its own."""
    if examples.time is not None:
        graph.check_unit(examples.time, "The time to predict at")
    nodes = graph.nodes[examples.node_type]
    if examples.time is None or nodes.time is None or examples.nodes.dim() == 2:
        return
    if len(early := (nodes.time[examples.nodes] > examples.time).nonzero()):
        node, time = int(examples.nodes[early[0]]), float(examples.time[early[0]])
        raise ValueError(
            f"{nodes.called(node)}{of_type(examples.node_type)} is to be predicted as of "
            f"{time:.10g}, but exists only from {float(nodes.time[node]):.10g} on."
        )


def with_node_times(graph: Graph, node_type: NodeType, split_by: str | None) -> Graph:
    """`graph`, with the feature `split_by` as that type's times, unless it has those."""
    nodes = graph.nodes[node_type]
    if split_by is None:
        return graph
    named = (each.get("split_by") for each in (nodes.summary, graph.read_options))
    if nodes.time is None or split_by not in named:
        nodes = replace(nodes, time=_feature_times(nodes, split_by))
    options = graph.read_options | {"split_by": split_by}
    return replace(graph, nodes=graph.nodes | {node_type: nodes}, read_options=options)


def _feature_times(nodes: NodeTable, name: str) -> Tensor:
    columns = nodes.columns
    if nodes.x is not None and nodes.feature_names is not None:
        columns = matrix_columns(nodes.x, nodes.feature_names)
    usable = {key: column for key, column in columns.items() if column.kind in (NUMBER, DATE)}
    column = usable.get(name) or {fold(key): usable[key] for key in usable}.get(fold(name))
    if column is None:
        raise ValueError(
            f"`split_by` is {name!r}, but the graph has no numbers or dates of that name"
            + (f", only {quoted([*usable])}" if usable else "")
            + ". For a column that is no feature, give `split_by` to read_graph."
        )
    return torch.from_numpy(read_as(column, column.kind, column.spelling, name).values).double()


def _starts(time: Tensor) -> tuple[float, float]:
    """About 60% of the times come before the first, and 80% before the second."""
    values, counts = time[~time.isnan()].unique(return_counts=True)
    if len(values) < 3:
        raise ValueError(
            "`split_by` needs three different values among the labelled nodes, one for each part, "
            f"but its column has {len(values)}. Choose another column."
        )
    before = (counts.cumsum(0) - counts) / counts.sum()
    val = 1 + int((before[1:-1] - 0.6).abs().argmin())
    test = val + 1 + int((before[val + 1 :] - 0.8).abs().argmin())
    return float(values[val]), float(values[test])


def _check_times(graph: Graph, starts: tuple[float, float] | None) -> None:
    if starts is None and graph.has_times:
        raise ValueError(
            "The graph has times, but the labels have none, so a node would read what came after "
            "its label. Give `label_time`: a column of the labels, one date for all, or latest. To "
            "learn without labels, drop `time_column`. In a Data, the times are label_time, "
            "node_time and edge_time."
        )
    for name, edges in graph.edges.items():
        if starts is None or edges.time is None or not len(edges.time):
            continue
        if (first := float(edges.time.min())) >= starts[0]:
            raise ValueError(
                f"The first edge{of_type(name)} has the time {first:g}, but by `split_by` training "
                f"ends at {starts[0]:g}, so it would see none. Give both in one unit, or as dates."
            )


def _rows(mask: Tensor) -> Tensor:
    return mask.nonzero().view(-1)
