"""Working out, backwards from what is wanted, which rows each node needs, and computing those."""

from collections import Counter
from typing import Any

import torch

from pyg_sage_ext.nn.deferred.errors import untraceable
from pyg_sage_ext.nn.deferred.nodes import Node
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.ops.rows import Rows


def evaluate(
    waiting: list[Node], wanted: dict[Node, int], seeds: dict[NodeType, int] | None = None
) -> dict[Node, int]:
    """Compute the first rows of the `wanted` nodes. Returns how many each node computed.

    `waiting` is in the order of the model's operations. A node that leads to a wanted one is
    computed even if none of its rows does, so that the same weights get a gradient in every step.

    The model may still ask for any rows of a node that it holds. Such a node is computed in full,
    or, if the `seeds` are given, only as far as is needed now and again later if need be. A node
    that will not be computed again is left without inputs.
    """
    counts = dict(wanted)
    later: set[Node] = set()  # the model can still ask for any rows of these
    readers: dict[Node, list[Node]] = {}
    written: set[int] = set()
    for node in reversed(waiting):
        if node.is_held() or (node.writes and not node.was_computed and node not in wanted):
            later.add(node)
        if not node.was_computed and not written.isdisjoint(map(id, node.writes)):
            counts.setdefault(node, node.count)  # statistics are updated in the model's order
        if node in counts and node.rows is not None and counts[node] <= node.rows.count:
            del counts[node]
        if node in counts and node in later and (seeds is not None or _is_visible(node)):
            counts[node] = _with_reserve(node, counts[node], seeds)
        if node in later and counts.get(node, -1) < node.count:
            later.update(node.inputs)
        if node not in counts:
            continue
        written.update(map(id, node.writes))
        with node.mode.restored():  # type: ignore[union-attr]
            needs = node.needs(counts[node])
        for each, count in zip(node.inputs, needs, strict=True):
            counts[each] = max(count, counts.get(each, 0))
            readers.setdefault(each, []).append(node)

    computed = {node: counts[node] for node in waiting if node in counts}
    kept = {
        node
        for node, count in computed.items()
        if node in wanted or (node in later and (count == node.count or _is_visible(node)))
    }
    # What is random, or updates statistics, must give the same first rows when it is extended.
    stored = kept | {node for node in computed if node in later and not node.is_repeatable}
    unread = Counter({node: len(readers.get(node, ())) for node in computed if node not in stored})
    open_: dict[Node, Pending] = {}
    for node, count in computed.items():
        check_unchanged(node)
        inputs: list[Any] = [open_.pop(each, each.rows) for each in node.inputs]
        reader = readers[node][0] if unread[node] == 1 else None
        with node.mode.restored():  # type: ignore[union-attr]
            if node.was_computed and not node.is_repeatable:
                node.rows = _extended(node, count, inputs)
            elif reader is not None and reader.joins(reader in kept) and reader.mode == node.mode:
                open_[node], node.rows = node.compute(count, inputs), None
            else:
                node.rows = Rows(node.compute(count, inputs).value())
        node.was_computed = True
        for each in node.inputs:
            if each in unread:
                unread[each] -= 1
                each.rows = each.rows if unread[each] else None
        if node not in later or count == node.count:
            node.inputs, node.read = [], []
        del inputs
    return computed


def check_unchanged(node: Node) -> None:
    """For a write that the trace could not see coming."""
    if not node.is_unchanged():
        raise untraceable(
            "changes a tensor, in scripted or compiled code, after an operation has read it, and "
            "that operation is only computed later"
        )


def _is_visible(node: Node) -> bool:
    return node.is_held() or node.is_aliased


def _with_reserve(node: Node, count: int, seeds: dict[NodeType, int] | None) -> int:
    """How many rows to compute of a node of which more may be asked for, so that few are redone."""
    if seeds is None:
        return node.count
    if node.is_held() and node.origin is not None and node.origin.is_nodes:
        count = max(count, seeds.get(node.origin.node_type, 0))
    if node.is_held() and node.rows is not None:
        count = max(count, 2 * node.rows.count)
    return node.count if 2 * count > node.count else count


def _extended(node: Node, count: int, inputs: list[Any]) -> Rows:
    """More rows of a node whose first ones, and whose update of statistics, must stand."""
    assert node.rows is not None
    statistics = [each.clone() for each in node.writes]
    more = node.compute(count, inputs).value()[node.rows.count :]
    for each, before in zip(node.writes, statistics, strict=True):
        each.data.copy_(before)
    return Rows(torch.cat([node.rows.matrix, more]))
