"""An LSTM run over each target's messages, all targets in step and without padding."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import accumulator
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.backend import (
    backend_name,
    is_mapped,
    kernels,
    needs_plain_torch,
    use_backend,
)
from pyg_sage_ext.ops.generators import generator_for
from pyg_sage_ext.ops.reduce import reduce_rows


class Schedule(NamedTuple):
    """The edges in the order in which they are read, as in torch's ``PackedSequence``.

    Step ``k`` reads one edge of each of the first ``sizes[k]`` of `targets`.
    """

    edges: Adjacency  # one edge to a row
    sizes: list[int]  # never empty: without edges, one step of none keeps the weights in the graph
    targets: Tensor  # by falling degree

    def messages(self, x: Tensor) -> Tensor:
        """Each edge's weighted row of `x`."""
        if not needs_plain_torch(x):  # unlike index_select's, this gradient needs no atomics
            return reduce_rows(x, self.edges, "sum")
        rows, weight = x.index_select(-2, self.edges.col), self.edges.weight
        return rows if weight is None else rows * weight.to(rows.dtype).unsqueeze(1)

    def by_target(self, rows: Tensor) -> Tensor:
        """Rows for the targets that have edges, in their order here, as rows for all targets."""
        out = rows.new_zeros(*rows.shape[:-2], len(self.targets), rows.size(-1))
        return out.index_copy(-2, self.targets[: self.sizes[0]], rows)


def schedule(adjacency: Adjacency, shuffle: bool) -> Schedule:
    """Waits for the device twice: for the number of steps, and for their sizes."""
    rowptr, col, count = adjacency.rowptr, adjacency.col, adjacency.num_edges
    minus_degree, targets = (-rowptr.diff()).sort(stable=True)
    steps = torch.arange(-int(minus_degree[0]) if count else 1, device=col.device)
    sizes = torch.searchsorted(minus_degree, -steps)
    starts = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    step, numbers = scatter.owners(starts, count), torch.arange(count + 1, device=col.device)
    rank = numbers[:-1] - starts.index_select(0, step)
    places = rowptr.index_select(0, targets).index_select(0, rank) + step
    if shuffle:
        places = _shuffled_places(adjacency).index_select(0, places)
    weight = None if adjacency.weight is None else adjacency.weight.index_select(0, places)
    edges = Adjacency(numbers, col.index_select(0, places), adjacency.num_sources, weight)
    # Under torch.func, older versions of torch have no tolist.
    listed = list(map(int, sizes)) if needs_plain_torch(sizes) else sizes.tolist()
    return Schedule(edges, listed, targets)


def _shuffled_places(adjacency: Adjacency) -> Tensor:
    """All edges in a random order, then sorted stably by target."""
    col, count = adjacency.col, adjacency.num_edges
    places = torch.randperm(count, device=col.device, generator=generator_for(col.device.type))
    owners = scatter.owners(adjacency.rowptr, count).index_select(0, places)
    launchers = scatter if needs_plain_torch(col) else kernels(backend_name(col.device))
    return launchers.compress(places, owners, adjacency.num_targets, col.dtype, False, False)[1]


def last_states(projected: Tensor, plan: Schedule, weight_hh: Tensor, bias: Tensor) -> Tensor:
    """Each target's last hidden state; 0 without edges. States are kept in 32 bits or more.

    `projected` is ``[..., sources, 4 * hidden]``: the sources times the LSTM's input weights.
    """
    dtype = accumulator(projected.dtype)
    tensors = [tensor.to(dtype) for tensor in (projected, weight_hh, bias)]
    weight = None if plan.edges.weight is None else plan.edges.weight.to(dtype)
    gates = (4 * weight_hh.size(1),)  # any other shape is left to torch to broadcast or refuse
    fits = projected.shape[1:] == weight_hh.shape[:1] == bias.shape == gates
    fuses = fits and not any(map(needs_plain_torch, tensors))
    with torch.autocast(projected.device.type, enabled=False):
        if fuses and kernels(backend := backend_name(projected.device)).offers.lstm:
            out = _Fused.apply(plan, backend, torch.is_grad_enabled(), *tensors, weight)
        else:
            out = _unrolled(plan, *tensors)
    return out.to(projected.dtype)


def _unrolled(plan: Schedule, projected: Tensor, weight_hh: Tensor, bias: Tensor) -> Tensor:
    """By torch's own operations, so on any device and with derivatives of any kind."""
    # One split, not a slice per step: each slice's gradient would be as large as all the edges.
    inputs = (plan.messages(projected) + bias).split(plan.sizes, dim=-2)
    hidden = cell = torch.zeros_like(inputs[0][..., : weight_hh.size(1)])
    finished = []
    for gates, going_on in zip(inputs, [*plan.sizes[1:], 0], strict=True):
        gates = gates + hidden @ weight_hh.t()
        admit, keep, candidate, show = gates.chunk(4, dim=-1)
        cell = torch.addcmul(keep.sigmoid() * cell, admit.sigmoid(), candidate.tanh())
        hidden = show.sigmoid() * cell.tanh()
        if going_on < hidden.size(-2) or going_on == 0:
            hidden, done = hidden.split([going_on, hidden.size(-2) - going_on], dim=-2)
            cell = cell[..., :going_on, :]
            finished.append(done)
    return plan.by_target(torch.cat(finished[::-1], dim=-2))


class _Fused(torch.autograd.Function):
    """`_unrolled` on a backend's kernels, which gather each message as they need it."""

    @staticmethod
    def forward(ctx: Any, plan: Schedule, backend: str, learns: bool, *inputs: Any) -> Tensor:
        projected, weight_hh, bias, weight = inputs
        steps = (plan.edges.col, weight, plan.sizes, plan.targets)
        keep = learns and any(ctx.needs_input_grad)
        out, states = kernels(backend).lstm_forward(projected, *steps, weight_hh, bias, keep)
        ctx.plan, ctx.backend = plan, backend
        ctx.save_for_backward(*inputs, *states)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        projected, weight_hh, bias, weight, gates, cell, hidden = ctx.saved_tensors
        (edges, sizes, targets), needs = ctx.plan, ctx.needs_input_grad[3:]
        inputs = [projected, weight_hh, bias, weight]
        with torch.autocast("cpu", enabled=False):
            if torch.is_grad_enabled() or is_mapped(grad):
                with use_backend(ctx.backend):
                    return None, None, None, *_again(ctx.plan, grad, inputs, needs)
            launchers = kernels(ctx.backend)
            # The gates are the largest tensor, so their gradient takes their place unless the
            # graph is retained.
            is_retained = torch._C._autograd._get_current_graph_task_keep_graph()
            gates = (gates.clone() if is_retained else gates).contiguous()
            launchers.lstm_backward(grad, gates, cell, sizes, targets, weight_hh)
            grad = gates
            grads: list[Tensor | None] = [None] * 4
            if needs[0]:
                by_source = edges.transposed(ctx.backend)
                grads[0] = launchers.spread_rows(grad, edges.rowptr, by_source, weight, False, None)
            if needs[1]:
                grads[1] = launchers.matmul(grad[sizes[0] :].t(), hidden, None)  # all steps at once
            if needs[2]:
                grads[2] = grad.sum(0)
            if needs[3]:
                grads[3] = launchers.edge_dots(
                    projected, grad, edges.rowptr, edges.col, False, None
                )
        return None, None, None, *grads


def _again(plan: Schedule, grad: Tensor, inputs: list[Any], needs: tuple[bool, ...]) -> list[Any]:
    """The gradients of `_Fused` by way of `_unrolled`, which can be differentiated or mapped."""
    with torch.enable_grad():
        # Through views, so that each derivative stays partial where one input came from another.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        edges = Adjacency(plan.edges.rowptr, plan.edges.col, plan.edges.num_sources, inputs[3])
        out = _unrolled(plan._replace(edges=edges), *inputs[:3])
    wanted = list(itertools.compress(inputs, needs))
    found = iter(torch.autograd.grad(out, wanted, grad, create_graph=torch.is_grad_enabled()))
    return [next(found) if need else None for need in needs]
