"""Finishing a batch that was drawn on the device, with no further wait for it."""

from typing import Any

from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.loader.neighbor_sampler import NeighborSampler
from pyg_sage_ext.loader.outputs import Output
from pyg_sage_ext.ops.trusted import trust, trusted


def extras_of(sampler: Any, out: Output) -> Any:
    """The device sampler's `Extras` for `out`, unless a subclass may have changed it."""
    return trusted(out.edge) if type(sampler) is NeighborSampler else None


def hand_over(batch: Any, sampler: Any, out: Output, extras: Any) -> None:
    """Put `n_id` and `e_id` on the host, where PyG has them, and mark the rest as trusted."""
    if not isinstance(batch, Data):
        return
    known = (None, None) if extras is None else (extras.nodes_on_host, extras.edge_ids_on_host)
    for name, drawn, on_host in zip(("n_id", "e_id"), (out.node, out.edge), known, strict=True):
        if isinstance(drawn, Tensor) and drawn.is_cuda and batch.get(name) is drawn:
            batch[name] = drawn.cpu() if on_host is None else on_host.to(drawn.dtype)
    if extras is not None:
        trust(batch._sample.rows, sampler.num_nodes)
        if extras.whole is not None and sampler.sample_direction == "forward":
            trust(batch.get("edge_index"), extras.whole)
