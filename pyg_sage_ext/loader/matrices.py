"""A torch sparse `adj_t`, as `ToSparseTensor` leaves it. PyG's filter knows only torch-sparse's."""

import torch
from torch import Tensor

from pyg_sage_ext.sampling.containers import matrix_entries


class Matrix:
    """The entries of a whole graph's matrix of targets by sources, ready to be looked up."""

    def __init__(self, whole: Tensor) -> None:
        entries = matrix_entries(whole)
        target, source = entries.indices()
        self.whole = whole
        self._keys, self._values = self._key(target, source), entries.values()

    def placeholder(self) -> Tensor:
        """An `edge_index` of the right shape, which takes no memory."""
        return self._keys.new_zeros(1, 1).expand(2, len(self._keys))

    def part(self, edge_index: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        """The batch's matrix, in the same layout. `sources` and `targets` are its rows' nodes.

        A matrix holds a pair once, however often it was drawn. An edge that is not in the whole
        matrix, such as a reverse in a bidirectional batch, has the value 1.
        """
        device, width = self._keys.device, max(len(sources), 1)
        source, target = edge_index.to(device, torch.int64)
        pairs = (target * width + source).unique()
        target, source = pairs // width, pairs % width
        keys = self._key(targets.to(device).long()[target], sources.to(device).long()[source])
        values = self._values.new_ones(len(keys), *self._values.shape[1:])
        if len(self._keys):
            places = torch.searchsorted(self._keys, keys).clamp_(max=len(self._keys) - 1)
            found = self._keys[places] == keys
            values[found] = self._values[places[found]]
        shape = (len(targets), len(sources), *values.shape[1:])
        part = torch.sparse_coo_tensor(
            torch.stack([target, source]), values, shape, is_coalesced=True, check_invariants=False
        )
        return part if self.whole.is_sparse else part.to_sparse(layout=self.whole.layout)

    def _key(self, target: Tensor, source: Tensor) -> Tensor:
        return target * self.whole.size(1) + source
