"""Sending a key beside each batch's indices, so that any worker would draw the same batch."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from pyg_sage_ext.sampling.keys import derive, new_key


class Ticket(list):
    """A batch's indices with its key. It is a list, as a subclass's `collate_fn` expects."""

    def __init__(self, indices: Any, key: int) -> None:
        super().__init__(indices.tolist() if torch.is_tensor(indices) else indices)
        self.key = key


class Tickets:
    """Stands in for a DataLoader's sampler of indices."""

    def __init__(self, indices: Any, generator: torch.Generator | None) -> None:
        self._indices, self._generator = indices, generator
        self._latest: _Epoch | None = None

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Ticket]:
        # Nothing is drawn yet: with workers, torch makes two iterators and drops the first.
        self._latest = _Epoch(self._indices, self._generator)
        return self._latest

    def begin(self) -> None:
        """Shuffle and draw the key now, as happens anyway where workers fetch ahead."""
        epoch, self._latest = self._latest, None
        if epoch is not None:
            epoch.begun()


class _Epoch:
    def __init__(self, indices: Any, generator: torch.Generator | None) -> None:
        self._indices, self._generator = indices, generator
        self._tickets: Iterator[Ticket] | None = None

    def begun(self) -> Iterator[Ticket]:
        if self._tickets is None:
            # The shuffle draws first, so a seed orders the inputs as in PyG's loader.
            rest = iter(self._indices)
            batches = itertools.chain(list(itertools.islice(rest, 1)), rest)
            key = new_key(self._generator)
            self._tickets = (Ticket(part, derive(key, n)) for n, part in enumerate(batches))
        return self._tickets

    def __iter__(self) -> Iterator[Ticket]:
        return self

    def __next__(self) -> Ticket:
        return next(self.begun())


class Positions:
    """Stands in for the data set, `range(size)`, and lets a ticket through whole."""

    def __init__(self, size: int) -> None:
        self._range = range(size)

    def __len__(self) -> int:
        return len(self._range)

    def __getitem__(self, index: Any) -> Any:
        return index if isinstance(index, Ticket) else self._range[index]

    def __getitems__(self, indices: Any) -> Any:
        return indices
