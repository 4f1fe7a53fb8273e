"""From a file or a data frame to a table. A file's format is the ending of its name."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.sources.database import Database, brief
from pyg_sage_ext.io.sources.parquet import read_parquet
from pyg_sage_ext.io.sources.paths import opened, start_of
from pyg_sage_ext.io.sources.table import Table, typed_table
from pyg_sage_ext.io.sources.text import MATRIX_MARKET, read_text

# Formats that are not read: their endings, and a pattern for their first bytes.
_UNREAD = {
    "a spreadsheet": (".xlsx .xls .ods", rb"\xd0\xcf\x11\xe0"),
    "an archive or a PyTorch file": (".npz .pt .tar .tgz", rb"PK\x03\x04|7z\xbc\xaf"),
    "packed with bzip2, xz or zstd": ("", rb"BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd"),
    "a file of R, Stata or SQLite": (".rds .rda .rdata .dta", rb"SQLite format 3"),
    "a pickle": (".pkl .gpickle", rb"\x80[\x02-\x05]"),
    "a MATLAB or HDF5 file": (".mat .h5", rb"MATLAB \d.*MAT-file|\x89HDF"),
    "an Arrow, Avro or ORC file": (".arrow .feather .orc", rb"ARROW1|Obj\x01"),
    "JSON Lines": (".jsonl .ndjson", None),
    "GraphML, GEXF or other XML": (".graphml .gexf", rb"\s*<(\?xml|graphml|gexf)"),
    "GML": (".gml", rb'(Creator ".*\s+)?(Version .*\s+)?graph\s+\[\s'),
    "Pajek": (".paj", rb"(?i:\*(vertices +\d|network ))"),
    "Graphviz DOT": (".gv .dot", rb"(strict )?(di)?graph[^\n,;]*\{\s"),
    "DIMACS": ("", rb"(c( .*)?\r?\n)*p (edge|col|sp|max) \d+ \d"),
    "GDF, TGF, LEDA or UCINET": (".gdf .tgf .leda", rb"nodedef>|LEDA\.GRAPH|(?i:dl\s+n ?=)"),
    "graph6 or sparse6": (".g6 .s6", rb">>(graph|sparse)6<<"),
}


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def ending(path: str | os.PathLike[str]) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def is_array(source: Any) -> bool:
    return isinstance(source, np.ndarray | Tensor) or (is_path(source) and ending(source) == ".npy")


def origin_of(source: Any, role: str) -> str:
    """What messages call `source`."""
    return os.fspath(source) if is_path(source) else f"the {role} {type(source).__name__}"


def load_array(source: Any) -> np.ndarray:
    """An array as it is, or a read-only memory map of a .npy file."""
    if not is_path(source):
        return source.numpy(force=True) if isinstance(source, Tensor) else source
    try:
        return np.lib.format.open_memmap(_local(source), mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{source} is not a whole, unpacked .npy file of numbers or strings: {error}."
        ) from error


def load_table(db: Database, source: Any, role: str, options: Options | None = None) -> Table:
    """`role` is "edges", "features", "labels" or "ids"."""
    origin, options = origin_of(source, role), options or Options()
    if role == "ids" and isinstance(source, list | tuple):
        source = np.array([str(node) for node in source])
    if is_array(source):
        return _array(db, load_array(source), origin, role)
    if not is_path(source):
        return _frame(db, source, origin, role, options)
    path, kind = _local(source), ending(source)
    # df.parquet.gzip names the compression inside the file.
    packed = ending(path.stem) == ".parquet" and start_of(path).startswith(b"PAR1")
    if path.is_dir() or kind in (".parquet", ".pq") or packed:
        return read_parquet(db, path, role)
    if kind == ".json":
        return _json(db, path, role)
    if kind == ".mtx":
        return _matrix_market(db, path, role, options)
    for name, (endings, start) in _UNREAD.items():
        if kind in endings.split() or (start and re.match(start, start_of(path))):
            raise ValueError(
                f"{path} is {name}, a format that is not read. For a table of {role}, save it as "
                "CSV or Parquet."
            )
    table = read_text(db, path, role, options)
    if table.comments and table.comments[0][1].startswith("%%MatrixMarket"):
        table.doubt(f"read it as a plain table. {MATRIX_MARKET}")
    if role == "edges" and kind in (".adjlist", ".adj", ".metis", ".graph"):
        table.doubt("read each row as one edge. An adjacency list is a format that is not read.")
    return table


def _local(source: Any) -> Path:
    if re.match(r"\w\w+://", os.fspath(source)):
        raise ValueError(f"{source} is a URL, and only local files are read. Download it first.")
    return Path(source).expanduser()


def _typed(db: Database, origin: str, relation: str, *, named: bool = True) -> Table:
    numbered = f'(SELECT row_number() OVER () AS " ", * FROM {relation})'
    return typed_table(db, origin, numbered, named=named)


def _matrix_market(db: Database, path: Path, role: str, options: Options) -> Table:
    """Ids count from 0, as SciPy's indices and the rows of a .npy file do."""
    from scipy import io, sparse

    with opened(path, "rb") as file:
        try:
            matrix = sparse.coo_array(io.mmread(file))
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{path} is not a whole Matrix Market file: {error}") from error
    if matrix.dtype.kind == "c":
        raise ValueError(f"{path} holds complex numbers. Save real ones.")
    if role not in ("edges", "features"):
        return _array(db, matrix.toarray(), str(path), role)
    matrix.eliminate_zeros()
    columns = {"source": matrix.row, "target": matrix.col}
    if role == "features":  # A zero in every row lists the nodes that have no entry.
        empty = np.setdiff1d(np.arange(matrix.shape[0]), matrix.row)
        columns = {
            "node_id": np.append(matrix.row, empty),
            "feature_id": np.append(matrix.col, np.zeros_like(empty)),
            "value": np.append(matrix.data, np.zeros_like(empty)),
        }
    elif (matrix.data != 1).any() or options.weighted:
        columns["weight"] = matrix.data
    table = _typed(db, str(path), db.register(columns))
    table.note("its row and column 1 have the id 0")
    if role == "edges" and len(set(matrix.shape)) > 1 and not options.source_type:
        table.doubt(
            "the matrix is not square, yet row i and column i are one node. If they are two kinds, "
            "give `source_type` and `target_type`."
        )
    return table


def _frame(db: Database, frame: Any, origin: str, role: str, options: Options) -> Table:
    names, guessed = None, False
    if hasattr(frame, "reset_index"):  # pandas, whose index DuckDB leaves out.
        frame = frame.to_frame() if frame.ndim == 1 else frame
        # Unnamed integers are what filtering leaves, unless there are no other ids.
        holds_ids = any(frame.index.names) or frame.index.dtype.kind not in "iu"
        guessed = not holds_ids and frame.shape[1] == 1 and role != "ids"
        if options.row_ids and role != "edges":
            holds_ids = guessed = False
        if holds_ids or guessed:
            frame = frame.reset_index(allow_duplicates=True)
        names = [str(name) for name in frame.columns]
        frame = frame.set_axis([f"c{column}" for column in range(len(names))], axis=1)
        frame = frame.astype(
            {c: "float32" for c, kind in frame.dtypes.items() if kind == "float16"}
        )
    try:
        table = _typed(db, origin, db.register(frame))
    except (db.Error, TypeError) as error:
        raise TypeError(
            f"`{role}` must be a path, a data frame or an array, not {type(frame).__name__}."
        ) from error
    table.names = names or table.names
    if guessed:
        table.doubt("took its unnamed index for the ids. Add a column of ids, or name the index.")
    return table


def _array(db: Database, array: np.ndarray, origin: str, role: str) -> Table:
    """Edges are [2, E] or [E, 2 or 3]; labels are [N] or [N, C], and a row's id is its number."""
    if array.dtype.kind not in "biufUSO" or array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"{origin} holds {array.dtype} of shape {array.shape}, which is no table.")
    rows_are_columns = role == "edges" and array.ndim == 2 and len(array) == 2
    columns = list(array if rows_are_columns else array.reshape(len(array), -1).T)
    if role == "edges" and len(columns) not in (2, 3):
        raise ValueError(
            f"{origin} has shape {array.shape}, but edges are [2, edges], [edges, 2] or, with "
            "weights, [edges, 3]."
        )
    if role == "labels":
        columns.insert(0, np.arange(len(array)))
    frame = {f"c{number}": _native(column) for number, column in enumerate(columns)}
    return _typed(db, origin, db.register(frame), named=False)


def _native(column: np.ndarray) -> np.ndarray:
    """A column as DuckDB takes it. A masked entry becomes an empty cell."""
    if column.dtype.kind == "f":
        return np.ma.filled(
            column.astype(np.float64 if column.itemsize > 4 else np.float32), np.nan
        )
    if column.dtype.kind == "S":
        column = np.ma.array(np.char.decode(column, "utf-8"), mask=np.ma.getmask(column))
    if np.ma.is_masked(column):
        column = np.ma.filled(column.astype(str), "")
    return np.asarray(
        column, object if column.dtype.kind == "U" else column.dtype.newbyteorder("=")
    )


class _Pairs(list[tuple[str, Any]]):
    """A JSON object, with its repeated keys."""


class _Fraction(str):
    """A JSON number that has a fraction, as it was typed."""


class _Whole(int):
    """A JSON number such as 2.0."""


def _json(db: Database, path: Path, role: str) -> Table:
    """An object from an id to a value, to a list, or to an object from feature id to value."""
    with opened(path, "rt") as file:
        try:
            pairs = json.load(
                file, object_pairs_hook=_Pairs, parse_float=_fraction, parse_constant=_Fraction
            )
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if role == "edges":
        raise ValueError(
            f"{path} is a graph in JSON, a format that is not read. Save the edges as CSV or "
            "Parquet, one in each row."
        )
    if role not in ("features", "labels") or not isinstance(pairs, _Pairs) or not pairs:
        raise ValueError(
            f"Cannot read {path} as {role}. JSON must map ids to lists of feature ids, as "
            '{"a": [3, 7]} does, or ids to labels. Save other tables as CSV or Parquet.'
        )
    kinds = {type(value) for _, value in pairs if value is not None}
    shape = list if list in kinds else _Pairs if _Pairs in kinds else None
    items: list[Any] = []
    for node, value in pairs:
        inner = [v for _, v in value] if type(value) is _Pairs else value if shape else [value]
        if value is None and role == "labels":
            continue
        if (shape and type(value) is not shape) or any(isinstance(v, list) for v in inner):
            raise ValueError(f"{path}: the value of {node!r} is nested, or unlike the others.")
        items += inner

    structure: dict[str, Any] = {"id": "VARCHAR", "value": "VARCHAR"}
    records = [{"id": node, "value": value} for node, value in pairs]
    if shape is list:
        # 2.0 may be an id that went through pandas, but not in lists that all have one length.
        even = role == "features" and len({len(value) for _, value in pairs}) == 1
        fractions = any(
            type(item) is _Fraction or (even and type(item) is _Whole) for item in items
        )
        numbers = not any(type(item) is str for item in items)
        structure["value"] = ["DOUBLE" if fractions and numbers else "VARCHAR"]
    elif shape:
        structure = {"id": "VARCHAR", "feature_id": "VARCHAR", "value": "VARCHAR"}
        records = [
            {"id": node, "feature_id": feature, "value": number}
            for node, value in pairs
            for feature, number in value or [(None, None)]
        ]
    try:
        return _typed(db, str(path), db.records(records, structure))
    except db.Error as error:
        raise ValueError(f"Cannot read {path}: {brief(error)}") from error


def _fraction(text: str) -> _Whole | _Fraction:
    return _Whole(text[:-2]) if text.endswith(".0") else _Fraction(text)
