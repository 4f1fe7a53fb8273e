"""`read_graph`: a user's files or data frames as one PyG graph."""

import inspect
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch_geometric.data import Data

from pyg_sage_ext.io.columns import applicable, end_columns, id_column
from pyg_sage_ext.io.database import Database, database
from pyg_sage_ext.io.edges import add_edges
from pyg_sage_ext.io.features import add_features
from pyg_sage_ext.io.formats import is_array, is_path, load_table, origin_of
from pyg_sage_ext.io.header import find_headers
from pyg_sage_ext.io.ids import ids_of, read_ids
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.labels import LabelReader
from pyg_sage_ext.io.matrix import read_matrix
from pyg_sage_ext.io.options import NEEDS, Options
from pyg_sage_ext.io.table import Table
from pyg_sage_ext.io.times import add_times


def read_graph(edges: Any = None, **options: Any) -> Data:
    """Reads a graph from files (CSV, TSV, whitespace, Parquet, JSON, .npy; gzipped or not), data
    frames or arrays. Ids are text, and are joined by value, never by the order of rows.

    Args:
        edges: source, target and an optional weight. Undirected unless ``directed``.
        features: a wide table (id, then numbers), a long one (node_id, feature_id, value), JSON
            that maps an id to a list of feature ids, or a matrix. A .npy file stays on disk.
        labels: id, label and an optional split. Labels are text or numbers, one or several.

    The other keywords are the flags of ``pyg-sage train``, described in docs/files.md. A column
    is given by its name or by its number from 1.

    Returns:
        A graph with ``edge_index``, ``node_ids``, ``directed`` and ``summary`` (what was read),
        and where the files have them ``edge_weight``, ``x``, ``feature_names``, ``y`` (-1 for no
        label), ``class_names`` and the masks of a split.

    Raises:
        ValueError: for a malformed or ambiguous file, with its name, the row and the cause.
    """
    read_graph.__signature__.bind(edges, **options)  # type: ignore[attr-defined]
    return read_files(Options(edges=edges, **options))


# help() and editors show each field of `Options` as a keyword.
_FIRST, *_KEYWORDS = inspect.signature(Options).parameters.values()
read_graph.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [_FIRST.replace(kind=_FIRST.POSITIONAL_OR_KEYWORD), *_KEYWORDS], return_annotation=Data
)


def read_files(options: Options, vocabulary: Sequence[str] | None = None) -> Data:
    """Warns of the guesses that the user should check. `vocabulary` is a model's features."""
    data = Data()
    data.summary = {}
    matrix = is_array(options.features)
    _check_matrix_options(options, matrix)
    with database() as db:
        sources = {"edges": options.edges}
        sources |= {} if matrix or options.features is None else {"features": options.features}
        sources |= {} if options.labels is None else {"labels": options.labels}
        tables = {role: load_table(db, source, role) for role, source in sources.items()}
        listed = None
        if matrix:
            data.x = read_matrix(options.features)
            nodes, listed = _matrix_rows(db, len(data.x), options)
        find_headers(tables, options, listed)
        options = applicable(options, tables)
        edges, features, labels = (tables.get(role) for role in ("edges", "features", "labels"))
        assert edges is not None
        _check_id_column([table for table in (features, labels) if table], options)
        ends = end_columns(edges, options)
        in_edges = [(edges, column) for column in ends]

        if features:
            node = id_column(features, options)
            nodes = Index.of_cells((features, node), *(in_edges if options.fill_features else ()))
        elif not matrix:
            nodes = Index.of_cells(*in_edges)
        for table in tables.values():
            nodes.check_comments(table)
        data.num_nodes = data.summary["nodes"] = nodes.count
        if nodes.ids is not None:
            data.node_ids = nodes.ids

        add_edges(data, edges, ends, nodes, options)
        if not matrix and (not features or data.summary["isolated_nodes"]):
            nodes.doubt_strays(features or edges)
        reader = LabelReader(labels, id_column(labels, options), options) if labels else None
        if features:
            answers = _answers(features, reader)
            add_features(data, features, node, nodes, options, answers, vocabulary)
        if reader:
            reader.add_to(data, nodes)
        if options.split_by:
            add_times(data, [table for table in (labels, features) if table], nodes, options)
        data.read_options = options.record() | {"weighted": "edge_weight" in data}
        if options.id_column and not (features and features.find(options.id_column) is not None):
            del data.read_options["id_column"]  # It is the labels' alone.
    data.summary["notes"] = [note for table in tables.values() for note in table.notes]
    for table in tables.values():
        for doubt in table.doubts:
            warnings.warn(doubt, stacklevel=3)
    return data


def _answers(features: Table, labels: LabelReader | None) -> list[int]:
    """The columns of `features` that hold the labels or the split, which a model must not see."""
    if labels is None:
        return []
    sources = labels.options.features, labels.options.labels
    if sources[0] is sources[1] or (
        all(map(is_path, sources)) and os.path.samefile(*map(os.path.expanduser, sources))
    ):
        return labels.used
    # Names such as 0 and 1, or JSON's "value", are in both tables by chance.
    names = [name for name in labels.names() if not name.isdecimal() and name != "value"]
    found = [column for name in names if (column := features.find(name)) is not None]
    if found:
        features.doubt(f"left out {features.titles(found)}, which the labels have too.")
    return found


def _check_matrix_options(options: Options, matrix: bool) -> None:
    for name in NEEDS["features"]:
        value = getattr(options, name)
        if (value is not None) if name == "feature_ids" else value:
            if matrix and name != "feature_ids":
                raise ValueError(f"`{name}` is for tables, but `features` is a matrix.")
            if not matrix and name == "feature_ids":
                raise ValueError("`feature_ids` is for a matrix, but `features` is a table.")


def _check_id_column(tables: list[Table], options: Options) -> None:
    name = options.id_column
    if name and not any(table.find(name) is not None for table in tables):
        if not tables:
            raise ValueError("`id_column` has no effect without a table of features or labels.")
        tables[-1].require(name, "id_column")


def _matrix_rows(
    db: Database, count: int, options: Options
) -> tuple[Index, tuple[Table, int] | None]:
    """The nodes of a matrix of `count` rows, and the column that lists their ids, if any."""
    if options.feature_ids is None:
        return Index(count), None
    table, column = read_ids(db, options.feature_ids, lambda cells: len(cells) != count)
    ids = ids_of(table, column)
    if len(ids) != count:
        origin = origin_of(options.features, "features")
        raise ValueError(f"{table.origin} has {len(ids):,} ids, but {origin} has {count:,} rows.")
    if len(set(ids)) != count:
        raise ValueError(f"{table.origin} lists {Counter(ids).most_common(1)[0][0]!r} repeatedly.")
    return Index.of_list(db, ids), (table, column)
