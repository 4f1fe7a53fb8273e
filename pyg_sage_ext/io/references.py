"""A foreign key in a table of nodes into one relation."""

import numpy as np
import torch

from pyg_sage_ext.graph.graph import EdgeTable
from pyg_sage_ext.io.cells.spelling import text_of
from pyg_sage_ext.io.description import Relation
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.roles.columns import require
from pyg_sage_ext.io.sources.table import Ids, Table
from pyg_sage_ext.ops.distinct import distinct


class ReferenceReader:
    """Each row leads to the node that its key names, and an empty key is no edge."""

    def __init__(self, table: Table, relation: Relation) -> None:
        self.table, self.relation = table, relation
        self.column = require(table, relation[1], "references")
        table.take([self.column])

    def ids(self, node_type: str | None) -> list[Ids]:
        if node_type != self.relation[2]:
            return []
        [ids] = self.table.ids(self.column)
        marks = self.table.spelling.missing
        return [ids._replace(names=["" if name in marks else name for name in ids.names])]

    def read(self, nodes: dict[str | None, Index], origins: dict[str | None, str]) -> EdgeTable:
        table, (source, key, target) = self.table, self.relation
        [rows] = nodes[source].positions(table, table.id_column)
        [found], [ids] = nodes[target].positions(table, self.column), self.ids(target)
        filled = np.array([bool(name) for name in ids.names])[ids.places]
        if len(unknown := np.flatnonzero(filled & (found < 0))):
            name = text_of(table.cells(self.column)[unknown[0]])
            raise table.error(
                unknown[0],
                f"{table.title(self.column)} names the {target} {name!r}, which is not in "
                f"{origins[target]}.{nodes[target].hint(name)} Add it there, empty the cell, or "
                f"give {target} `fill_features`.",
            )
        count = len(nodes[target])
        keys = distinct((rows * count + found)[found >= 0])
        table.note(f"edges to {target} in {table.title(self.column)}")
        index = torch.from_numpy(np.stack(np.divmod(keys, max(count, 1))))
        summary = {"edges": len(keys), "foreign_key": key}
        return EdgeTable(index, directed=source == target, summary=summary)
