"""PyG's layers that `nn.stock` restates, as nodes of a trace."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from pyg_sage_ext.nn import stock_attention  # noqa: F401  (its layers register on import)
from pyg_sage_ext.nn.deferred.layers import MODULE_RULES, Conv, LazyBlocks, defer_layer, read_call
from pyg_sage_ext.nn.deferred.nodes import Node
from pyg_sage_ext.nn.stock import KINDS, Stock, restated
from pyg_sage_ext.ops.blocks import Block
from pyg_sage_ext.ops.edges import is_matrix
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.ops.rows import Rows

if TYPE_CHECKING:
    from pyg_sage_ext.nn.deferred.trace import Trace


class ChangedBlocks(LazyBlocks):
    """The `plain` edges with a layer's loops or weights."""

    def __init__(self, plain: LazyBlocks, whole: Block) -> None:
        super().__init__(plain.given, plain.sizes, plain.flipped)
        self.plain, self._whole = plain, whole


class StockConv(Conv):
    def __init__(self, layer: Stock, inputs: list[Node], edges: LazyBlocks, alone: bool) -> None:
        super().__init__(layer.conv, inputs, edges, None, alone)
        self.layer, self.rest, self.is_repeatable = layer, layer.rest(), not layer.dropout

    def weighted(self, block: Block) -> Block:
        return block  # the layer picks its edges' values itself

    def on_block(self, block: Block, inputs: list[Rows]) -> Pending:
        target = inputs[1] if len(inputs) > 1 else None
        return self.layer.on_block(inputs[0], target, block, self.alone)


@functools.cache
def _signature(forward: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(forward)


def _deferred(trace: "Trace", conv: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """None for a call that is out of the ordinary, which is left to the layer to run or refuse."""
    if (layer := restated(conv)) is None:
        return None
    given = _signature(type(conv).forward).bind(conv, *args, **kwargs).arguments
    x, values = given["x"], given.get("edge_weight", given.get("edge_attr"))
    if given.get("return_attention_weights") is not None:
        return None
    if not (layer.takes_pairs or isinstance(x, Tensor)):
        return None
    if (call := read_call(trace, conv, x, given["edge_index"], given.get("size"), values)) is None:
        return None
    inputs, plain, values = call
    if is_matrix(plain.given) or (plain.flipped and not layer.is_symmetric):
        return None
    if not layer.takes_sparse and any(node.is_sparse() for node in inputs):
        return None
    if not (
        _has_a_row_each(values, plain.given) and layer.takes(values, plain.sizes, len(inputs) > 1)
    ):
        return None

    layer.prepare(plain.block(plain.sizes[1]), values)
    inputs = inputs if layer.reads_targets else inputs[:1]
    node = StockConv(layer, inputs, _edges(trace, layer, plain, values), not trace.is_typed)
    out = defer_layer(trace, node, [plain.given, values, *conv._buffers.values()])
    layer.conv = node.conv
    return out


def _has_a_row_each(values: Any, edge_index: Tensor) -> bool:
    if values is None:
        return True
    is_beside = isinstance(values, Tensor) and values.device == edge_index.device
    return is_beside and not is_matrix(values) and values.shape[:1] == edge_index.shape[1:]


def _edges(trace: "Trace", layer: Stock, plain: LazyBlocks, values: Tensor | None) -> LazyBlocks:
    """What the layer aggregates over. Layers with the same options share it."""
    if (options := layer.changes_edges()) is None:
        return plain
    whole = plain.block(plain.sizes[1])
    if values is not None and layer.weighs_edges:
        return ChangedBlocks(plain, layer.edges(whole, values))
    if (plain, options) not in trace.edges:
        trace.edges[plain, options] = ChangedBlocks(plain, layer.edges(whole, None))
    return trace.edges[plain, options]


MODULE_RULES.update(dict.fromkeys(KINDS, _deferred))
