"""`read_graph`: a user's files or data frames as one graph.

One file of edges is the case of one relation, and of one or two types, of a description.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.pyg import to_pyg
from pyg_sage_ext.io.cells.columns import read_times
from pyg_sage_ext.io.cells.spelling import Spelling
from pyg_sage_ext.io.description import Description, describe, in_yaml
from pyg_sage_ext.io.edges import EdgeReader
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.keywords import keywords_of
from pyg_sage_ext.io.names import usual
from pyg_sage_ext.io.nodes import NodeReader
from pyg_sage_ext.io.options import Options, Remembered
from pyg_sage_ext.io.references import ReferenceReader
from pyg_sage_ext.io.roles.columns import find, type_names
from pyg_sage_ext.io.roles.header import find_headers
from pyg_sage_ext.io.roles.ids import described_type, probable_id_column
from pyg_sage_ext.io.sources.database import Database, database
from pyg_sage_ext.io.sources.table import Table, refusing


@keywords_of(Options)
def read_graph(edges: Any = None, **options: Any) -> Data | HeteroData:
    """Read a graph from files, data frames or arrays.

    A file may be CSV, TSV, whitespace-separated, Parquet, JSON or .npy, and may be gzipped. Ids are
    text, and are joined by value, never by the order of rows.

    Args:
        edges: A table of source, target and an optional weight. Edges are undirected unless
            ``directed`` is set.
        **options: The keywords listed below, which are also flags of ``pyg-sage train``. A column
            is given by its name or by its number from 1. These are the main ones:

            - ``features``: a table with a row for each node (an id, then numbers, categories, yes
              and no, text, lists or dates, with empty cells in any), a table of entries (node_id,
              feature_id, value), JSON that maps an id to a list of feature ids, or a matrix. A .npy
              file stays on disk.
            - ``categorical``, ``text``, ``date``: columns of the features to read as that kind.
            - ``labels``: a table of id, label and an optional split.
            - ``source_type``, ``target_type``: the node types of the two ends of ``edges``.
            - ``time_column``: the column of ``edges`` that holds numbers or dates.
            - ``label_time``: when each label holds, so that its node reads nothing later.
            - ``edge_features``, ``edge_label``: columns of ``edges`` to learn from, or to predict.
            - ``graph``: in place of ``edges``, a YAML file that lists the tables of each node
              type under ``nodes``, and those of each relation under ``edges``.

    Returns:
        A ``Data`` with ``edge_index``, ``node_ids``, ``directed`` and ``summary`` (what was
        read), and where the files have them ``edge_weight``, ``edge_time``, ``y`` (-1 for no
        label), ``class_names`` and the masks of a split. Features that are all numbers are ``x``,
        with ``feature_names``. Other features stay raw until `fit` encodes them. With node types,
        the result is a ``HeteroData`` that has these attributes for each type and relation.

    Raises:
        ValueError: For a malformed file, with its name, the row and the cause. For a file that can
            be read in several ways, with the keywords for each.

    Example:
        >>> from pathlib import Path
        >>> from pyg_sage_ext import read_graph
        >>> _ = Path("ratings.csv").write_text("user,movie\\n1,1\\n1,2\\n2,2\\n")
        >>> data = read_graph("ratings.csv", source_type="user", target_type="movie")
        >>> data.edge_types
        [('user', 'to', 'movie'), ('movie', 'rev_to', 'user')]
    """
    read_graph.__signature__.bind(edges, **options)  # type: ignore[attr-defined]
    return to_pyg(*read_tables(Options(edges=edges, **options)))


def read_tables(
    options: Options, vocabulary: Any = None, remembered: Mapping[str, Any] | None = None
) -> tuple[Graph, Examples | None]:
    """`vocabulary` is what a model knows of its features: a `Vocabulary`, or one for each node
    type. `remembered` are that model's `read_options`."""
    description = describe(options)
    if vocabulary is not None or remembered is not None:
        description.recall((remembered or {}).get("tables", {}))
    with database(*description.files()) as db:
        reader = _Reader(db, description, options)
        with refusing([table for table, _ in reader.tables], in_yaml if options.graph else str):
            graph, examples = reader.read(vocabulary)
    return _in_time(graph, examples, options.until)


def _in_time(
    graph: Graph, examples: Examples | None, until: str | None
) -> tuple[Graph, Examples | None]:
    if until is not None:
        graph = graph.ending_at(float(read_times([until], Spelling(), "until")[0]))
    if examples is not None and examples.time is not None:
        examples = replace(examples, time=examples.time.nan_to_num(posinf=graph.latest_time))
    return graph, examples


class _Reader:
    def __init__(self, db: Database, description: Description, options: Options) -> None:
        self.description, self.options = description, options
        self.edges = {name: EdgeReader(db, entry) for name, entry in description.edges.items()}
        self.nodes = {name: NodeReader(db, entry) for name, entry in description.nodes.items()}
        self.tables = [(each.table, each.options) for each in self.edges.values()]
        self.tables += [(t, n.options) for n in self.nodes.values() for t in n.tables.values()]
        mark, used = options.delimiter, [table.delimiter for table, _ in self.tables]
        if mark and mark not in used and not isinstance(mark, Remembered):
            raise ValueError(f"No text table is split evenly at the `delimiter` {mark!r}.")

    def read(self, vocabulary: Any) -> tuple[Graph, Examples | None]:
        edges, nodes, options = self.edges.values(), self.nodes, self.options
        find_headers(self.tables, [each.listed for each in nodes.values() if each.listed])
        self.references = {
            name: ReferenceReader(self._features(name[0]), name)
            for name in self.description.references
        }
        for each in edges:
            each.find_ends(self._listed)
        if "" in nodes:
            described = self._described_type(*edges)
            nodes[described] = nodes.pop("")
        for name, reader in nodes.items():
            keys = [each.column for each in self.references.values() if each.relation[0] == name]
            reader.find_ids(self._words(name), cache(partial(self._in_edges, name)), keys)
        listed = {name: reader.listed for name, reader in nodes.items() if reader.listed}
        for each in edges:
            each.drop_rows_without_an_end(listed)
        indices = {name: self._numbered(name) for name in self.description.types()}
        origins = {name: reader.origin for name, reader in nodes.items()}
        # When nodes are predicted, a split of the edges has no meaning.
        labelled = any(each.options.labels is not None for each in nodes.values())
        with_split = options.task == "link" or not labelled
        relations = {
            name: each.read(indices, origins, with_split) for name, each in self.edges.items()
        }
        relations |= {name: each.read(indices, origins) for name, each in self.references.items()}
        known = {None: vocabulary} if None in nodes else vocabulary or {}
        read = {name: nodes[name].read(name, indices[name], known.get(name)) for name in indices}

        record = options.record() | self.description.found()
        if options.graph is None:
            record["weighted"] = relations[self.description.predict].weight is not None
            features = (table for table, _ in self.tables if table.role == "features")
            if all(find(table, options.id_column) is None for table in features):
                record.pop("id_column", None)  # It is the labels' alone.
        notes = [note for table, _ in self.tables for note in table.notes]
        graph = Graph(
            {name: table for name, (table, _) in read.items()},
            relations,
            self.description.predict,
            all(each.options.directed for each in edges) and not self.references,
            record,
            {"notes": notes},
        )
        graph = graph.with_reverses().with_reverses([k for k in self.references if k[0] == k[2]])
        return graph, next((e for _, e in read.values() if e is not None), None)

    def _listed(self, name: str | None) -> Index | None:
        """The ids of a type, if its features have them all."""
        reader = self.nodes[name]
        complete = reader.options.features is not None and not reader.options.fill_features
        return reader.probable_ids(type_names(name)) if complete else None

    def _in_edges(self, name: str | None) -> Index:
        readers: list[Any] = [*self.edges.values(), *self.references.values()]
        return Index.of(ids for each in readers for ids in each.ids(name))

    def _features(self, name: str) -> Table:
        if (table := self.nodes[name].tables.get("features")) is None:
            raise ValueError(
                f"`references` needs a table, but the features of {name!r} are a matrix."
            )
        return table

    def _numbered(self, name: str | None) -> Index:
        """The nodes of a type are those that its features list, or else the ids in its edges."""
        listed = self.nodes[name].listed
        if listed and not self.nodes[name].options.fill_features:
            return listed
        nodes = listed.joined(self._in_edges(name)) if listed else self._in_edges(name)
        origins = [each.table.origin for each in self.edges.values() if name in each.types]
        nodes.check_lookalikes(" or ".join(origins))
        for each in self.edges.values():
            each.check_words(name, nodes, listed)
        return nodes

    def _words(self, name: str | None) -> list[str]:
        """The folded names that a column of a type's ids may have beside the usual ones."""
        keys = [usual(key) for source, key, target in self.references if source != target == name]
        titles = [title for each in self.edges.values() for title in each.titles(name)]
        return type_names(name) + keys + titles

    def _described_type(self, edges: EdgeReader) -> Any:
        """Which end the features and labels beside one file of edges are about."""
        reader, types = self.nodes[""], list(dict.fromkeys(map(str, edges.types)))
        entry, words = reader.entry, {name: self._words(name) for name in types}
        if len(types) == 1 or not (reader.tables or reader.listed):
            return types[0]
        found: dict[Any, Table] = {}
        for table in reader.tables.values():
            # In user,age,movie, the earlier of the two columns holds the ids.
            present = [word for word in chain(*words.values()) if table.header.usual(word)]
            column = probable_id_column(table, entry, sorted(present, key=table.header.usual))
            found |= {name: table for name in types if column in table.header.usual(*words[name])}
        if len(found) > 1:
            sides = " and ".join(f"{found[name].origin} describes {name!r}" for name in types)
            raise ValueError(f"{sides}. List the tables of several types in a `graph` file.")
        if (name := next(iter(found), entry.remembered.get("type", ""))) not in types:
            whole = reader.options.features is not None
            origin = reader.origin if whole else reader.tables["labels"].origin
            ids = {name: self._in_edges(name) for name in types}
            own = reader.probable_ids([]) or Index(0)
            name = entry.found["type"] = described_type(origin, own, whole, ids)
        return name
