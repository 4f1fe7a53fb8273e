"""From a file or a data frame to a table. A file's format is the ending of its name."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pyg_sage_ext.io.cells.spelling import Spelling
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.sources.database import Database
from pyg_sage_ext.io.sources.matrix import is_array, load_array
from pyg_sage_ext.io.sources.parquet import read_parquet
from pyg_sage_ext.io.sources.paths import ending, is_path, local, opened, origin_of, start_of
from pyg_sage_ext.io.sources.stores import Relation, Store, check_width
from pyg_sage_ext.io.sources.table import Table
from pyg_sage_ext.io.sources.text import read_text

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
    "an adjacency list": (".adjlist .metis", None),
}
# Types of pandas that DuckDB lacks, or would hand on as text.
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "float16": lambda column: column.astype("float32"),
    "interval": lambda column: column.astype("string").astype("category"),
    "period": lambda column: column.dt.start_time,
    "timedelta64": lambda column: column.dt.total_seconds(),
    "Sparse": lambda column: column.sparse.to_dense(),
}


def load_table(db: Database, source: Any, role: str, options: Options) -> Table:
    table = _load(db, source, role, options)
    table.spelling = Spelling(options.decimal, options.marks(role), table.delimiter == ";")
    return table


def _load(db: Database, source: Any, role: str, options: Options) -> Table:
    origin = origin_of(source, role)
    if role == "ids" and isinstance(source, list | tuple):
        source = np.array([str(node) for node in source])
    if hasattr(source, "isna") and not hasattr(source, "index"):  # The `values` of a Series.
        source = np.ma.array(source.to_numpy(object), mask=source.isna())
    if is_array(source):
        return _array(load_array(source), origin, role)
    if not is_path(source):
        return _frame(db, source, origin, role, options)
    path, suffix = local(source), ending(source)
    # df.parquet.gzip names the compression inside the file.
    packed = ending(path.stem) == ".parquet" and start_of(path).startswith(b"PAR1")
    if path.is_dir() or suffix in (".parquet", ".pq") or packed:
        return read_parquet(db, path, role)
    if suffix == ".json":
        return _json(path, role)
    if suffix == ".mtx":
        return _matrix_market(path, role, options)
    for name, (endings, start) in _UNREAD.items():
        if suffix in endings.split() or (start and re.match(start, start_of(path))):
            raise ValueError(
                f"{path} is {name}, a format that is not read. For a table of {role}, save it as "
                "CSV or Parquet."
            )
    return read_text(db, path, role, options)


def _frame(db: Database, frame: Any, origin: str, role: str, options: Options) -> Table:
    names, index = None, None
    if hasattr(frame, "reset_index"):  # pandas, whose index DuckDB leaves out.
        frame = frame.to_frame() if frame.ndim == 1 else frame
        check_width(origin, frame.shape[1])
        if options.row_ids and role != "edges":
            frame = frame.reset_index(drop=True)
        # Unnamed integers may be ids, or what filtering has left of the rows' numbers.
        numbers = not any(frame.index.names) and frame.index.dtype.kind in "iu"
        if numbers and (role != "edges" or frame.shape[1] > 1):
            index = frame.index.to_numpy()
        else:
            frame = frame.reset_index(allow_duplicates=True)
        names = [str(name) for name in frame.columns]
        frame = frame.set_axis([f"c{column}" for column in range(len(names))], axis=1)
        for name, dtype in frame.dtypes.items():
            kind = str(dtype.categories.dtype if dtype == "category" else dtype)
            if plain := _CONVERSIONS.get(re.split(r"\W", kind)[0]):
                frame[name] = plain(frame[name])
    try:
        registered = db.register(frame)
    except (db.Error, TypeError) as error:
        if names:
            raise ValueError(f"Cannot read {origin}: {error}") from error
        raise TypeError(
            f"`{role}` must be a path, a data frame or an array, not {type(frame).__name__}."
        ) from error
    store, stored_names = Relation.described(db, origin, registered)
    table = Table(origin, role, store, names or stored_names, index=index)
    table.lacks_ids = index is not None and len(table.columns) == 1
    table.saved_index = [0] if names and index is None else []
    return table


def _array(array: np.ndarray, origin: str, role: str) -> Table:
    """Edges are [2, E] or [E, 2 or 3]; labels are [N] or [N, C], and have no column of ids."""
    if array.dtype.kind not in "biufUSO" or array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"{origin} holds {array.dtype} of shape {array.shape}, which is no table.")
    if array.dtype.kind == "S":
        array = np.ma.array(np.char.decode(array, "utf-8"), mask=np.ma.getmask(array))
    rows_are_columns = role == "edges" and array.ndim == 2 and len(array) == 2
    columns = array if rows_are_columns else array.reshape(len(array), -1).T
    if role == "edges" and len(columns) not in (2, 3):
        raise ValueError(
            f"{origin} has shape {array.shape}, but edges are [2, edges], [edges, 2] or, with "
            "weights, [edges, 3]."
        )
    return Table(origin, role, Store(list(columns)), lacks_ids=role == "labels")


def _matrix_market(path: Path, role: str, options: Options) -> Table:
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
        return _array(matrix.toarray(), str(path), role)
    matrix.eliminate_zeros()
    columns = {"source": matrix.row, "target": matrix.col}
    if role == "features":  # A zero lists a node that has no entry.
        empty = np.setdiff1d(np.arange(matrix.shape[0]), matrix.row)
        columns = {
            "node_id": np.append(matrix.row, empty),
            "feature_id": np.append(matrix.col, np.zeros_like(empty)),
            "value": np.append(matrix.data, np.zeros_like(empty)),
        }
    elif (matrix.data != 1).any() or options.weighted:
        columns["weight"] = matrix.data
    table = Table(str(path), role, Store(list(columns.values())), list(columns))
    table.two_types = "the matrix is not square" if len(set(matrix.shape)) > 1 else None
    table.note("its row and column 1 have the id 0")
    return table


def _json(path: Path, role: str) -> Table:
    """An object from an id to a value, to a list, or to an object from feature id to value."""
    with opened(path, "rt") as file:
        try:  # An object becomes a tuple of pairs, which keeps its repeated keys.
            pairs = json.load(file, object_pairs_hook=tuple)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if role == "edges":
        raise ValueError(
            f"{path} is a graph in JSON, a format that is not read. Save the edges as CSV or "
            "Parquet, one in each row."
        )
    if role == "ids" or not isinstance(pairs, tuple) or not pairs:
        raise ValueError(
            f"Cannot read {path} as {role}. JSON must map ids to lists of feature ids, as "
            '{"a": [3, 7]} does, or ids to labels. Save other tables as CSV or Parquet.'
        )
    shape = next((type(value) for _, value in pairs if isinstance(value, list | tuple)), None)
    for node, value in pairs:
        if value is None and role == "labels":
            continue
        items = [item for _, item in value] if type(value) is tuple else value
        if shape and (type(value) is not shape or {list, tuple} & {*map(type, items)}):
            raise ValueError(f"{path}: the value of {node!r} is nested, or unlike the others.")
    try:
        json.dumps(pairs, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"Cannot read {path}: it holds half of a character.") from error
    names = ["id", "label" if role == "labels" else "value"]
    if shape is tuple:
        names = ["id", "feature_id", "value"]
        pairs = [(node, *entry) for node, value in pairs for entry in value or [(None, None)]]
    columns = [np.fromiter(cells, object, len(pairs)) for cells in zip(*pairs, strict=True)]
    return Table(str(path), role, Store(columns), names)
