"""The stage loop's plans for a whole graph and for a mini-batch. `inference` has the third."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from pyg_sage_ext.nn.calls import run_on_block
from pyg_sage_ext.nn.fused import fused
from pyg_sage_ext.nn.linear import applied
from pyg_sage_ext.nn.stages import Finish, Inputs, Stage, Staged, run
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.blocks import MiniBatch, NodeType, ends
from pyg_sage_ext.ops.rows import Rows


class WholeGraph:
    """Every node of one type, by layers that are all direct. Dropout is torch's, as in PyG."""

    has_own_masks = False

    def __init__(self, adjacency: Adjacency, norm_arguments: tuple[Any, ...]) -> None:
        self.adjacency, self.norm_arguments = adjacency, norm_arguments

    def types(self, index: int) -> Iterable[NodeType]:
        return [None]

    def compute(
        self, index: int, stage: Stage, kind: NodeType, x: Inputs, finish: Finish
    ) -> Tensor:
        nodes = x[kind].matrix
        return finish([fused(stage.convs[None]).run(nodes, nodes, self.adjacency)], slice(None))

    def narrowed(self, index: int, kind: NodeType, out: Tensor) -> Tensor:
        return out


class Blocks:
    """The rows of a mini-batch that lead to its seeds."""

    has_own_masks = True
    norm_arguments: tuple[Any, ...] = ()

    def __init__(self, batch: MiniBatch) -> None:
        self.batch = batch

    def types(self, index: int) -> Iterable[NodeType]:
        return self.batch.sizes[index + 1]

    def compute(
        self, index: int, stage: Stage, kind: NodeType, x: Inputs, finish: Finish
    ) -> Tensor:
        blocks, convs = self.batch.blocks[index], stage.into(kind)
        parts = [
            run_on_block(conv, x[ends(name)[0]], x[kind], blocks[name], len(convs) == 1)
            for name, conv in convs.items()
        ]
        if kind in stage.linears:
            rows = x[kind].first(self.batch.sizes[index + 1][kind])
            parts.append(applied(stage.linears[kind], rows))
        return finish(parts, slice(None))

    def narrowed(self, index: int, kind: NodeType, out: Tensor) -> Tensor:
        return out[: self.batch.sizes[index + 1][kind]]


def run_minibatch(
    model: Staged, batch: MiniBatch, x: dict[NodeType, Tensor]
) -> dict[NodeType, Tensor]:
    """The seeds' outputs, with nothing checked.

    ``x[type]`` is the whole graph's matrix if ``batch.rows`` has the type, else the batch's own.
    """
    features = {kind: Rows(matrix, batch.rows.get(kind)) for kind, matrix in x.items()}
    return run(model._sage_stack(), features, Blocks(batch))
