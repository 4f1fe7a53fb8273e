"""Working out, backwards from what is wanted, which rows each node needs, and computing those."""

from collections import Counter
from typing import Any

from pyg_sage_ext.nn.deferred.errors import untraceable
from pyg_sage_ext.nn.deferred.nodes import Node
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.ops.rows import Rows


def evaluate(waiting: list[Node], wanted: dict[Node, int]) -> dict[Node, int]:
    """Compute the first rows of the `wanted` nodes. Returns how many each node computed.

    `waiting` is in the order of the model's operations. A node that leads to a wanted one is
    computed even if none of its rows does, so that the same weights get a gradient in every step.
    """
    counts, kept = dict(wanted), set(wanted)
    later: set[Node] = set()  # the model can still ask for these, and for any of their rows
    readers: dict[Node, list[Node]] = {}
    for node in reversed(waiting):
        if node.is_held():
            later.add(node)
        if node not in counts:
            if node in later:
                later.update(node.inputs)
            continue
        if node in later:
            counts[node] = node.count
            kept.add(node)
        with node.mode.restored():  # type: ignore[union-attr]
            needs = node.needs(counts[node])
        for each, count in zip(node.inputs, needs, strict=True):
            counts[each] = max(count, counts.get(each, 0))
            readers.setdefault(each, []).append(node)

    computed = {node: counts[node] for node in waiting if node in counts}
    unread = Counter({node: len(readers.get(node, ())) for node in computed if node not in kept})
    open_: dict[Node, Pending] = {}
    for node, count in computed.items():
        if not node.is_unchanged():
            raise untraceable(
                "changes a tensor or a layer after an operation has read it, and that operation "
                "is only computed later"
            )
        inputs: list[Any] = [open_.pop(each, each.rows) for each in node.inputs]
        with node.mode.restored():  # type: ignore[union-attr]
            result = node.compute(count, inputs)
            reader = readers[node][0] if unread[node] == 1 else None
            if reader is not None and reader.joins(reader in kept) and reader.mode == node.mode:
                open_[node] = result
            else:
                node.rows = Rows(result.value())
        for each in node.inputs:
            if each in unread:
                unread[each] -= 1
                each.rows = each.rows if unread[each] else None
        node.inputs, node.read = [], []
        del inputs, result
    return computed
