"""What a step reads of the node tables, and updates that touch only those rows of a large one."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.optim.adam import adam

from pyg_sage_ext.graph.rows_and_features import RowsAndFeatures
from pyg_sage_ext.ops.blocks import MiniBatch
from pyg_sage_ext.ops.features import take_rows
from pyg_sage_ext.ops.generators import generator_for
from pyg_sage_ext.tasks.task import ByType
from pyg_sage_ext.train.run import Run

_LARGE = 1 << 15  # rows; a step touches so much of a smaller table that Adam on all is as fast
_WITHOUT_ROW = 0.1  # how often a node with features trains as a new one, which has those alone


class RowUpdates:
    """Adam for the rows that a step has read. The others, and their moments, stay as they are.

    The table itself gets no gradient, so `optimizer` passes over it. But it keeps the moments, and
    so a checkpoint does.
    """

    def __init__(self, run: Run, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, self._clip = optimizer, run.settings.clip
        # Ranks read different rows, and DistributedDataParallel averages only whole gradients.
        wanted = run.task.updates_rows and run.ranks.size == 1
        self._tables = {
            kind: run.network.tensor("table", kind)
            for kind, node in run.network.schema.nodes.items()
            if wanted and node.table_rows > _LARGE
        }
        features = run.view(run.task.train_graph).features
        self._described = {k: f for k, f in features.items() if isinstance(f, RowsAndFeatures)}
        self._read: list[tuple[Tensor, Tensor, Tensor]] = []  # a table, some nodes, and their rows

    def covers(self, weight: Tensor) -> bool:
        return any(weight is table for table in self._tables.values())

    def narrowed(self, minibatch: MiniBatch, x: ByType) -> tuple[MiniBatch, ByType]:
        """The same batch, reading a copy of its own rows in place of each table that is large or
        that features add to."""
        self._read = []
        for kind in (k for k in minibatch.rows if k in self._tables or k in self._described):
            nodes, places = minibatch.rows[kind].unique(return_inverse=True)
            if (table := self._tables.get(kind)) is not None:
                rows = table.detach().index_select(0, nodes).requires_grad_()
                self._read.append((table, nodes, rows))
            else:
                rows = take_rows(self._described[kind].x, nodes)
            if kind in self._described:
                draws, device = generator_for(rows.device.type), rows.device
                kept = torch.rand(len(nodes), 1, generator=draws, device=device) >= _WITHOUT_ROW
                rows = rows * kept + self._described[kind].projected(nodes)
            minibatch = replace(minibatch, rows=minibatch.rows | {kind: places})
            x = x | {kind: rows}
        return minibatch, x

    @torch.no_grad()
    def step(self) -> None:
        group = self._optimizer.param_groups[0]
        options = {
            name: group[name] for name in ("lr", "weight_decay", "eps", "maximize", "amsgrad")
        }
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "fused": True}
        for table, nodes, rows in self._read:
            if rows.grad is None:
                continue
            if not (state := self._optimizer.state[table]):
                state["step"] = table.new_zeros(())
                state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(table) for _ in range(2))
            moments = state["exp_avg"], state["exp_avg_sq"]
            first, second = (each.index_select(0, nodes) for each in moments)
            grad = rows.grad.clamp(-self._clip, self._clip) if self._clip else rows.grad
            adam([rows], [grad.contiguous()], [first], [second], [], [state["step"]], **options)
            for whole, part in zip((table, *moments), (rows, first, second), strict=True):
                whole.index_copy_(0, nodes, part)
