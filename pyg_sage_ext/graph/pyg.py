"""The border with PyG: its `Data` and `HeteroData` into `Graph` and `Examples`, and back.

A `store` is what holds one type's attributes: a `Data`, or one storage of a `HeteroData`.
"""

from dataclasses import replace
from itertools import combinations
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.graph import tags
from pyg_sage_ext.graph.column import Column
from pyg_sage_ext.graph.examples import PARTS, Examples
from pyg_sage_ext.graph.graph import EdgeTable, Graph, NodeTable, of_type
from pyg_sage_ext.graph.nodes import positions
from pyg_sage_ext.graph.pyg_columns import matrix_columns, read_columns, write_columns
from pyg_sage_ext.ops.backend import index_backend
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.ops.checks import check_edge_index, check_edge_weight, check_ends
from pyg_sage_ext.ops.features import is_sparse, to_csr
from pyg_sage_ext.sampling.limits import check_num_nodes, checked_times

AnyData: TypeAlias = Data | HeteroData


def to_pyg(graph: Graph, examples: Examples | None = None) -> AnyData:
    """`from_pyg` and `examples_of` undo it."""
    data = Data() if None in graph.nodes else HeteroData()

    def put(name: NodeType | EdgeType, summary: dict[str, Any], **values: Any) -> Any:
        store = data if name is None else data[name]
        if summary:
            values["summary"] = getattr(store, "summary", {}) | summary if name is None else summary
        for key, value in values.items():
            if value is not None:
                store[key] = value
        return store

    data.summary = {}
    put(None, graph.summary, directed=graph.directed, predict=graph.predict, until=graph.until)
    data.read_options = dict(graph.read_options)
    for node_type, nodes in graph.nodes.items():
        values = {"node_ids": nodes.ids, "x": nodes.x, "feature_names": nodes.feature_names}
        store = put(node_type, nodes.summary, num_nodes=nodes.count, node_time=nodes.time, **values)
        if nodes.columns:
            write_columns(store, nodes)
    for name, edges in graph.edges.items():
        values = {"edge_index": edges.index, "edge_weight": edges.weight, "edge_time": edges.time}
        put(
            name,
            edges.summary,
            directed=edges.directed,
            edge_columns=edges.columns or None,
            **values,
        )
        if edges.labels is not None:
            put(name, {}, **_attributes(edges.labels, "edge_label"))
    if examples is not None and examples.time is not None:
        dated = {"label_index": examples.nodes, "label_time": examples.time}
        put(examples.node_type, {}, **_attributes(examples, "y"), **dated)
    elif examples is not None:
        count = graph.num_nodes[examples.node_type]
        by_node = {
            key: examples.by_node(value, count) if isinstance(value, Tensor) else value
            for key, value in _attributes(examples, "y").items()
        }
        put(examples.node_type, {}, **by_node)
    return data


def from_pyg(data: AnyData, split_by: str | None = None) -> Graph:
    """A user's graph, checked. A relation between two types gets a reverse, unless it is directed
    or has one. `split_by` names the tensor or the feature that holds the times."""
    if not isinstance(data, Data | HeteroData):
        raise TypeError(
            f"Expected one torch_geometric Data or HeteroData, not {type(data).__name__}. "
            "For a data set, pass dataset[0]; for files, what read_graph returns."
        )
    typed = isinstance(data, HeteroData)
    edges = {name: _edges(data, name, split_by) for name in (data.edge_types if typed else [None])}
    if not edges:
        raise ValueError("The graph has no edge type. Give data[source, name, target] edges.")
    types = dict.fromkeys([*(data.node_types if typed else ()), *sum(map(ends, edges), ())])
    nodes = {name: _nodes(data, name, _count_nodes(data, name, edges), split_by) for name in types}
    if not any(each.count for each in nodes.values()):
        raise ValueError("The graph has no nodes.")
    for name, table in edges.items():
        _check_ends(table.index, name, nodes)
    predict, directed = getattr(data, "predict", None), _get(data, "directed")
    graph = Graph(
        nodes,
        edges,
        tuple(predict) if isinstance(predict, list) else predict,
        None if directed is None else bool(directed),
        dict(_get(data, "read_options") or {}),
        _summary(data),
        _get(data, "until"),
    )
    linked = set(map(ends, edges))
    lone = [name for name in edges if ends(name)[::-1] not in linked]
    lone = [name for name in lone if not (directed or edges[name].directed)]
    # Added relations come last, since their order numbers a model's weights.
    return replace(graph, edges=edges | graph.with_reverses(lone).edges)


def examples_of(data: AnyData, graph: Graph) -> Examples | None:
    """The labels of the one node type that has `y`, or the split of a homogeneous graph. There is a
    row for each node, or for each of `label_index`. The values of `y` are checked by the task,
    which knows whether they are classes or amounts."""
    _check_times_read(data, graph)
    found = [name for name in graph.nodes if _get(_store(data, name), "y") is not None]
    if len(found) > 1:
        raise ValueError(
            f"Both {found[0]!r} and {found[1]!r} have labels (y), but a model predicts one node "
            "type. Keep the labels of one."
        )
    if not found and (None not in graph.nodes or graph.edges[None].labels is not None):
        return None
    node_type = found[0] if found else None
    store, count = _store(data, node_type), graph.num_nodes[node_type]
    nodes, time = _get(store, "label_index"), _get(store, "label_time")
    if nodes is not None and time is None:
        raise ValueError("label_index is for labels over time, so it needs label_time.")
    nodes = torch.arange(count) if nodes is None else positions(nodes, NodeTable(count))
    time = None if time is None else checked_times(time, len(nodes), "label_time").double()
    return replace(_examples(store, "y", node_type, nodes), time=time)


def _check_times_read(data: AnyData, graph: Graph) -> None:
    """PyG's data sets call their times `time`. Unread, they would let a label see the future."""
    dated = any("label_time" in _store(data, name) for name in graph.nodes)
    if not (dated or any(edges.has_targets for edges in graph.edges.values())):
        return
    tables: list[tuple[Any, Any]] = [*graph.nodes.items(), *graph.edges.items()]
    timed = {name for name, table in tables if table.time is not None}
    for name, _ in tables:
        if name not in timed and "time" in _store(data, name):
            raise ValueError(
                f"The attribute `time`{of_type(name)} is not read, so a label would see what came "
                "after it. Call it node_time or edge_time, or delete it."
            )


def _attributes(examples: Examples, target: str) -> dict[str, Any]:
    masks = {f"{part}_mask": mask for part, mask in examples.split.items()}
    names = {"class_names": examples.class_names, "target_names": examples.target_names}
    return {target: examples.target, **masks, **names}


def _examples(store: Any, target: str, node_type: NodeType, nodes: Tensor) -> Examples:
    """Undoes `_attributes`."""
    count = len(nodes)
    masks = {part: _mask(store, f"{part}_mask", count) for part in PARTS if f"{part}_mask" in store}
    for first, second in combinations(masks, 2):
        if len(both := (masks[first] & masks[second]).nonzero()):
            raise ValueError(
                f"{'Node' if target == 'y' else 'Edge'} {int(both[0])} is in both {first}_mask and "
                f"{second}_mask, which would inflate the score. Put it in one of them at most."
            )
    names = (_get(store, key) for key in ("class_names", "target_names"))
    classes, targets = (None if each is None else [*map(str, each)] for each in names)
    y = None if _get(store, target) is None else _target(store[target], target, count)
    return Examples(node_type, nodes, y, classes, targets, masks)


def _edge_labels(store: Any, name: EdgeType, index: Tensor) -> Examples | None:
    """In a homogeneous graph, masks are the edges' if they fit the edges and not the nodes. An
    `edge_label` beside an `edge_label_index` is not of these edges."""
    labelled = _get(store, "edge_label") is not None and "edge_label_index" not in store
    masks = [store[key] for part in PARTS if (key := f"{part}_mask") in store]
    if name is None and not labelled:
        masks = [mask for mask in masks if _fits_only_edges(mask, store, index)]
    if not (labelled or masks):
        return None
    if name is None and labelled and _get(store, "y") is not None:
        raise ValueError("The graph has both y and edge_label, but a model predicts one. Keep one.")
    return _examples(store, "edge_label" if labelled else "", ends(name)[0], index.cpu().long().T)


def _fits_only_edges(value: Any, data: Data, index: Tensor) -> bool:
    """Whether an attribute of a homogeneous graph can only have a cell for each edge."""
    labels = _get(data, "label_index")
    others = data.num_nodes, None if labels is None else len(labels)
    return _has_cells(value, index.size(1)) and index.size(1) not in others


def _has_cells(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.shape == (count,)


def _edge_columns(store: Any, count: int) -> dict[str, Column]:
    columns, matrix = _get(store, "edge_columns") or {}, _get(store, "edge_attr")
    if isinstance(matrix, Tensor):
        columns = columns | matrix_columns(
            matrix.reshape(len(matrix), matrix.shape[1:].numel()), None
        )
    if wrong := [len(column) for column in columns.values() if len(column) != count]:
        raise ValueError(
            f"There are {count:,} edges, but their features have {wrong[0]:,} rows. Give a row for "
            "each column of edge_index."
        )
    return columns


def _store(data: AnyData, name: NodeType | EdgeType) -> Any:
    """Indexing a HeteroData by a type that it lacks would add that type to the user's graph."""
    if name is None:
        return data
    return data[name] if name in (*data.node_types, *data.edge_types) else Data()


def _get(store: Any, key: str) -> Any:
    return getattr(store, key, None)


def _summary(store: Any) -> dict[str, Any]:
    return summary if isinstance(summary := _get(store, "summary"), dict) else {}


def _nodes(data: AnyData, node_type: NodeType, count: int, split_by: str | None) -> NodeTable:
    store = _store(data, node_type)
    nodes = NodeTable(count, _names(store, "node_ids", count), summary=_summary(store))
    if columns := read_columns(store, count):
        nodes = replace(nodes, columns=columns)
    elif (x := _get(store, "x")) is not None:
        if not isinstance(x, Tensor) or x.is_complex():
            raise TypeError(f"x must be a tensor of real numbers, not {type(x).__name__}.")
        if x.dim() != 2 or x.size(0) != count or x.size(1) == 0:
            raise ValueError(f"x has shape {list(x.shape)}, but must be [{count}, features].")
        nodes = replace(nodes, x=x, feature_names=_names(store, "feature_names", x.size(1)))
    read_by = (_get(data, "read_options") or {}).get("split_by")
    time = _get(store, "node_time")
    if time is not None and not _has_cells(time, count):
        raise ValueError(f"node_time{of_type(node_type)} must be a tensor of shape [{count}].")
    if split_by not in (None, read_by) and _has_cells(named := _get(store, str(split_by)), count):
        time, nodes = named, replace(nodes, summary=nodes.summary | {"split_by": split_by})
    return replace(nodes, time=time.cpu().double()) if _has_cells(time, count) else nodes


def _names(store: Any, key: str, count: int) -> list[str] | None:
    """`store[key]` as `count` distinct strings, if it is there."""
    if _get(store, key) is None:
        return None
    given = store[key]
    names = [*map(str, given.tolist() if isinstance(given, Tensor) else given)]
    if not len(names) == len(set(names)) == count:
        raise ValueError(
            f"{key} must hold {count} distinct names, but has {len(names)} "
            f"({len(set(names))} distinct)."
        )
    return names


def _edges(data: AnyData, name: EdgeType, split_by: str | None) -> EdgeTable:
    store, summary = _store(data, name), _summary(_store(data, name))
    index, weight, time = (_get(store, f"edge_{key}") for key in ("index", "weight", "time"))
    if not isinstance(index, Tensor):
        raise ValueError(
            f"The graph has no edge_index tensor{of_type(name)}. Give one of shape [2, edges]."
        )
    index = check_edge_index(index)
    if weight is not None:
        if not isinstance(weight, Tensor):
            raise TypeError(f"edge_weight must be a tensor, not {type(weight).__name__}.")
        check_edge_weight(weight, index)
        weight = weight.detach().float().reshape(-1)
        if len(bad := (~weight.isfinite()).nonzero()):
            edge = int(bad[0])
            raise ValueError(
                f"edge_weight[{edge}]{of_type(name)} is {float(weight[edge])}, but must be finite."
            )
    named = None if split_by is None else _get(store, split_by)
    is_theirs = "y" not in store or name is not None or _fits_only_edges(named, store, index)
    if is_theirs and _has_cells(named, index.size(1)):
        time, summary = named, summary | {"split_by": split_by}
    if time is not None:
        time = checked_times(time, index.size(1), f"edge_time{of_type(name)}")
    forward = name and (name[2], name[1].removeprefix("rev_"), name[0])
    is_reverse = name and name[1].startswith("rev_") and forward in data.edge_types
    directed = _get(store, "directed")
    directed = None if directed is None else bool(directed)
    table = EdgeTable(index, weight, time, directed, summary=summary)
    table = replace(table, columns=_edge_columns(store, index.size(1)))
    if is_reverse:  # PyG's ToUndirected copies the labels to it.
        return replace(table, reverse_of=forward)
    return replace(table, labels=_edge_labels(store, name, index))


def _count_nodes(data: AnyData, node_type: NodeType, edges: dict[EdgeType, EdgeTable]) -> int:
    """What the graph says, or else the rows of its attributes, or else the highest id plus one."""
    store = _store(data, node_type)
    rows = [_get(store, "x"), None if "label_index" in store else _get(store, "y")]
    sizes = [len(value) for value in rows if isinstance(value, Tensor) and value.dim()]
    sizes += [len(store["node_ids"])] if "node_ids" in store else []
    if "num_nodes" in store:
        count = int(store["num_nodes"])
    elif sizes:
        count = sizes[0]
    elif node_type is None:
        count = data.num_nodes
    else:
        sides = [edges[k].index[end] for k in edges for end in (0, 1) if ends(k)[end] == node_type]
        count = max((int(side.max()) + 1 for side in sides if len(side)), default=0)
    check_num_nodes(count)
    return count


def _check_ends(index: Tensor, name: EdgeType, nodes: dict[NodeType, NodeTable]) -> None:
    source, target = index.contiguous()
    sources, targets = (nodes[node_type].count for node_type in ends(name))
    try:
        check_ends(source, target, sources, targets, False, index_backend(index.device))
    except IndexError as error:
        if name is None:
            raise
        raise IndexError(f"In the edges{of_type(name)}: {error}") from None


def _target(y: Any, name: str, count: int) -> Tensor:
    if not isinstance(y, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(y).__name__}.")
    if y.dim() not in (1, 2) or len(y) != count or y.numel() == 0:
        raise ValueError(
            f"{name} has shape {list(y.shape)}, but must be [{count}], or [{count}, columns] "
            "for several targets. Mark a missing class with -1, and a missing amount with NaN."
        )
    y = y.detach().cpu()
    if not is_sparse(y):
        return y
    # The labels of edges are inputs too, and one column says a class or an amount.
    return to_csr(y) if name == "y" and y.shape[1:].numel() > 1 else tags.dense(to_csr(y))


def _mask(store: Any, name: str, count: int) -> Tensor:
    mask = store[name]
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} must be a boolean tensor, not {found}.")
    if mask.shape != (count,):
        raise ValueError(
            f"{name} has shape {list(mask.shape)}, but must be [{count}]. "
            "If it holds several splits, keep one column."
        )
    return mask.cpu()
