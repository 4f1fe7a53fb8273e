"""The nodes of one type in a standing graph: their ids, and what the first layer reads for them."""

import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.graph.features import Features, from_degrees
from pyg_sage_ext.graph.graph import Graph, NodeTable, of_type
from pyg_sage_ext.graph.nodes import Nodes, positions
from pyg_sage_ext.graph.structure import End
from pyg_sage_ext.io.cells.columns import read_numbers
from pyg_sage_ext.io.cells.ids import read_ids
from pyg_sage_ext.io.cells.spelling import Spelling
from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.model.network import Network
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.ops.features import csr, to_csr

Name = str | int  # an id or, in a graph without ids, a position


def remembered_spelling(read_options: dict[str, Any]) -> Spelling:
    marks = Options(missing=read_options.get("missing", ())).marks("edges")
    return Spelling(read_options.get("decimal"), marks)


def name_of(
    node: Any, ids: Sequence[str] | None, kind: NodeType, missing: tuple[str, ...] = ()
) -> Name:
    """An id is read as a file's cell is."""
    is_number = isinstance(node, numbers.Integral) and not isinstance(node, bool)
    if ids is not None and (is_number or isinstance(node, str)):
        # As in a file, the other ids decide whether 2.0 is 2, and whether NA is an id.
        others = [other for other in ids[-20:] if other.isprintable()]
        if name := read_ids([str(node), *others], Spelling(missing=missing), "id")[0]:
            return name
    elif is_number and node >= 0:
        return int(node)
    wanted = "a position, since the graph has no node_ids" if ids is None else "an id"
    raise TypeError(f"Node {node!r}{of_type(kind)} must be {wanted}.")


class GrowingNodes:
    """The features of the nodes that were there at first are read in place."""

    def __init__(self, network: Network, kind: NodeType, graph: Graph) -> None:
        self._network, self._kind = network, kind
        self._features, nodes = network.own_features(graph, kind), graph.nodes[kind]
        self._schema = schema = network.schema.nodes[kind]
        self.size = self._first_new = nodes.count
        self._ids = None if nodes.ids is None else list(nodes.ids)
        self._places = {name: place for place, name in enumerate(nodes.ids or ())}
        self._spelling = remembered_spelling(network.schema.read_options)
        self._later: list[Tensor] = []  # a row for each new node
        self._given_names = list(nodes.columns) or nodes.feature_names
        self._columns = {name: place for place, name in enumerate(schema.feature_names or ())}
        self._sparse = self._features.rows(torch.arange(0)).layout != torch.strided

        self.follows_edges = schema.follows_edges
        # For each end of a relation that has this type: the first numbers of edges, and the gains.
        self._counts: dict[End, tuple[NDArray, Counter[int]]] = {
            (name, end): (graph.count_edges(name, end).cpu().numpy(), Counter())
            for name in graph.edges
            for end in (0, 1)
            if self.follows_edges and ends(name)[end] == kind
        }
        if schema.has_table:
            self._new_row = network.new_row(kind).detach().cpu()
            trained = enumerate(schema.table_ids or ())
            self._absent = {name: row for row, name in trained if name not in self._places}

    @property
    def ids(self) -> Sequence[Any]:
        return range(self.size) if self._ids is None else self._ids

    @property
    def has_ids(self) -> bool:
        return self._ids is not None

    def positions(self, nodes: Nodes) -> Tensor:
        """As `TrainedModel` reads its `nodes`, but without a pass over all ids."""
        if isinstance(nodes, Iterable) and not isinstance(nodes, Tensor | str | bytes):
            nodes = list(nodes)  # type: ignore[assignment]
            if self._ids is not None and all(isinstance(node, str) for node in nodes):
                nodes = [self.name(node) for node in nodes]  # type: ignore[assignment]
                if missing := [node for node in nodes if node not in self._places]:
                    raise ValueError(f"{self._called(missing[0])} is not in the graph.")
                return torch.tensor([self._places[node] for node in nodes], dtype=torch.int64)  # type: ignore[index]
        return positions(nodes, NodeTable(self.size, self._ids))

    def name(self, node: Any) -> Name:
        """`node` as this graph names it."""
        is_known = isinstance(node, str) and node in self._places
        return node if is_known else name_of(node, self._ids, self._kind, self._spelling.missing)

    def place(self, name: Name) -> int | None:
        if isinstance(name, str):
            return self._places.get(name)
        return name if name < self.size else None

    def places_for(self, names: Iterable[Name]) -> dict[Name, int]:
        """Where these new nodes would go, in that order."""
        if self._ids is not None:
            return {name: place for place, name in enumerate(names, self.size)}
        places = {name: place for place, name in enumerate(sorted(names), self.size)}
        if wrong := [name for name, place in places.items() if name != place]:
            raise ValueError(
                f"{self._called(wrong[0])} would leave a gap: the next new node's position is "
                f"{places[wrong[0]]}."
            )
        return places

    def encoded(self, name: Name, place: int, values: Any) -> Tensor:
        """A new node's row, [1, width]. Nothing is changed."""
        schema = self._schema
        if schema.inputs not in ("features", "columns"):
            if values is not None and len(values):
                raise ValueError(f"The model was trained without features{of_type(self._kind)}.")
            if schema.inputs == "table":
                return self._table_row(name, place)
            return torch.zeros(1, schema.num_features)  # Degrees are looked up in `features`.
        if values is None and schema.projected is not None and name in self._absent:
            return self._table_row(name, place) + schema.projected[self._absent[str(name)]]
        if values is None:
            raise ValueError(f"{self._called(name)} is new, so it needs an entry in `features`.")
        try:
            row = self._network.scaled(self._raw(values), self._kind).rows(torch.arange(1))
            row = row.to_dense()
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self._called(name)}: {error}") from None
        if not row.isfinite().all():
            raise ValueError(f"{self._called(name)} has a feature that is NaN or infinite.")
        if schema.row_width:
            projection = self._network.tensor("projection", self._kind).detach().cpu()
            return self._table_row(name, place) + row @ projection.T
        return to_csr(row.to_sparse()) if self._sparse else row

    def append(self, name: Name, row: Tensor) -> None:
        if self._ids is not None:
            self._ids.append(str(name))
            self._places[str(name)] = self.size
        self._later.append(row)
        self.size += 1

    def count_edge(self, name: EdgeType, end: int, node: int) -> None:
        if self.follows_edges:
            self._counts[name, end][1][node] += 1

    def features(self, nodes: NDArray) -> Features:
        """What the first layer reads for the sorted `nodes`, on the host."""
        old, new = np.split(nodes, [np.searchsorted(nodes, self._first_new)])

        def count(name: EdgeType, end: int) -> Tensor:
            first, gained = self._counts[name, end]
            gains = np.array([gained[node] for node in nodes.tolist()], np.int64)
            return torch.from_numpy(np.pad(first[old], (0, len(new))) + gains)

        if self._schema.inputs == "degree":
            degrees = torch.zeros(2, len(nodes), dtype=torch.int64)
            for name, end in self._counts:
                degrees[end] += count(name, end)
            own = self._network.scaled(from_degrees(degrees[1], degrees[0]), self._kind)
        else:
            parts = [self._features.rows(torch.from_numpy(old)).cpu()]
            parts += [self._later[node - self._first_new] for node in new.tolist()]
            own = Features(_stacked(parts) if self._sparse else torch.cat(parts))
        if (structure := self._schema.structure) is None:
            return own
        return structure.joined(own, count, torch.from_numpy(nodes), self._ids)

    def _called(self, node: Any) -> str:
        return f"Node {node!r}{of_type(self._kind)}"

    def _raw(self, values: Any) -> Features:
        """One node's values by name, or in the order of the graph's `x`, in the model's order."""
        schema = self._schema
        if not isinstance(values, Mapping):
            x = torch.as_tensor(values, dtype=torch.float64, device="cpu").to_dense().reshape(1, -1)
            names = self._given_names
            if names is not None and x.size(1) != len(names):
                raise ValueError(f"it has {x.size(1)} features, but the graph has {len(names)}.")
            graph = Graph({self._kind: NodeTable(1, x=x, feature_names=names)}, {})
            return schema.features(graph, self._kind)
        if schema.encoder is not None:
            return Features(schema.encoder.encode_rows([values]))
        if not self._columns:
            raise ValueError(f"the features have no names, so give {schema.num_features} numbers.")
        given = {str(name): value for name, value in values.items()}
        # A sparse row lists only what occurs, which may be a word that training never met.
        if (
            not (self._features.given or self._features).sparse
            and given.keys() != self._columns.keys()
        ):
            raise ValueError(
                f"its features are {quoted([*given])}, but the model's are "
                f"{quoted([*self._columns])}."
            )
        row = np.zeros((1, schema.num_features))
        for name in given.keys() & self._columns.keys():
            value = given[name]
            if isinstance(value, str):
                [value] = read_numbers([value], self._spelling, name)
            row[0, self._columns[name]] = float(value)
        return Features(torch.from_numpy(row))

    def _table_row(self, name: Name, place: int) -> Tensor:
        schema = self._schema
        by_id = self._ids is not None and schema.table_ids is not None
        row = self._absent.get(str(name), schema.table_rows) if by_id else place
        if row < schema.table_rows:
            return self._network.tensor("table", self._kind)[row : row + 1].detach().cpu()
        if not schema.takes_new_nodes:
            raise ValueError(
                f"{self._called(name)} is new to the model. A node table covers only the nodes it "
                "was trained on; train again without it."
            )
        return self._new_row


def _stacked(parts: list[Tensor]) -> Tensor:
    """`torch.cat` for CSR matrices."""
    counts = torch.cat(
        [torch.zeros(1, dtype=torch.int64), *(p.crow_indices().diff() for p in parts)]
    )
    columns = torch.cat([part.col_indices().long() for part in parts])
    values, shape = (
        torch.cat([part.values() for part in parts]),
        (len(counts) - 1, parts[0].size(1)),
    )
    return csr(counts.cumsum(0), columns, values, shape)
