"""`read_graph`: a user's files or data frames as one PyG graph."""

import warnings
from typing import Any

from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.io.description import graph_files
from pyg_sage_ext.io.edges import add_edges
from pyg_sage_ext.io.keywords import keywords_of
from pyg_sage_ext.io.nodes import NodeReader
from pyg_sage_ext.io.options import FILES, Options
from pyg_sage_ext.io.roles.columns import applicable, end_columns
from pyg_sage_ext.io.roles.header import find_headers
from pyg_sage_ext.io.sources.database import Database, database
from pyg_sage_ext.io.sources.formats import load_table
from pyg_sage_ext.io.sources.table import Table
from pyg_sage_ext.io.typed import read_typed
from pyg_sage_ext.io.wide import Vocabulary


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

            - ``features``: a wide table (an id, then numbers, categories, yes and no, text, lists
              or dates, with empty cells in any), a long table (node_id, feature_id, value), JSON
              that maps an id to a list of feature ids, or a matrix. A .npy file stays on disk.
            - ``categorical``, ``text``, ``date``: columns of the features to read as that kind.
            - ``labels``: a table of id, label and an optional split.
            - ``source_type``, ``target_type``: the node types of the two ends of ``edges``.
            - ``time_column``: the column of ``edges`` that holds numbers or dates.
            - ``graph``: in place of ``edges``, a YAML file that lists the tables of each node
              type under ``nodes``, and those of each relation under ``edges``.

    Returns:
        A ``Data`` with ``edge_index``, ``node_ids``, ``directed`` and ``summary`` (what was
        read), and where the files have them ``edge_weight``, ``edge_time``, ``y`` (-1 for no
        label), ``class_names`` and the masks of a split. Features that are all numbers are ``x``,
        with ``feature_names``. Other features stay raw until `fit` encodes them. With node types,
        the result is a ``HeteroData`` that has these attributes for each type and relation.

    Raises:
        ValueError: For a malformed or ambiguous file, with its name, the row and the cause.

    Example:
        >>> from pathlib import Path
        >>> from pyg_sage_ext import read_graph
        >>> _ = Path("ratings.csv").write_text("user,movie\\n1,1\\n1,2\\n2,2\\n")
        >>> data = read_graph("ratings.csv", source_type="user", target_type="movie")
        >>> data.edge_types
        [('user', 'to', 'movie'), ('movie', 'rev_to', 'user')]
    """
    read_graph.__signature__.bind(edges, **options)  # type: ignore[attr-defined]
    return read_files(Options(edges=edges, **options))


def read_files(options: Options, vocabulary: Any = None) -> Data | HeteroData:
    """Warns of the guesses that the user should check. `vocabulary` is what a model knows of its
    features: a `Vocabulary`, or one for each node type."""
    if options.edges is None and options.graph is None:
        raise TypeError(
            "`edges` must be a path, a data frame or an array, unless `graph` is given."
        )
    typed = options.graph is not None or options.source_type or options.target_type
    files = [getattr(options, name) for name in FILES]
    with database(*files, *(graph_files(options.graph) if options.graph else ())) as db:
        data, tables = (read_typed if typed else _read_one_type)(db, options, vocabulary)
    data.summary["notes"] = [note for table in tables for note in table.notes]
    for doubt in dict.fromkeys(doubt for table in tables for doubt in table.doubts):
        warnings.warn(doubt, stacklevel=3)
    return data


def _read_one_type(
    db: Database, options: Options, vocabulary: Vocabulary
) -> tuple[Data, list[Table]]:
    data = Data()
    data.summary = {}
    edges, reader = load_table(db, options.edges, "edges", options), NodeReader(db, options)
    tables = {"edges": edges} | reader.tables
    find_headers(tables, options, reader.listed)
    options = reader.options = applicable(options, tables)
    ends, features = end_columns(edges, options), reader.features
    with reader.blaming_absent_ids():
        nodes = reader.number([(edges, column) for column in ends])
        add_edges(data, edges, ends, nodes, options)
        unconfirmed = not features or options.fill_features or data.summary["isolated_nodes"]
        if reader.x is None and unconfirmed:
            nodes.doubt_strays(features or edges)
        reader.add_to(data, vocabulary)
    data.read_options = options.record() | {"weighted": "edge_weight" in data}
    if options.id_column and not (features and features.find(options.id_column) is not None):
        del data.read_options["id_column"]  # It is the labels' alone.
    return data, list(tables.values())
