"""A Parquet file, or a folder of its parts, with the index that pandas saved."""

import json
from pathlib import Path
from urllib.parse import unquote

from pyg_sage_ext.io.sources.database import Database, identifier, literal
from pyg_sage_ext.io.sources.paths import plain_name, start_of
from pyg_sage_ext.io.sources.stores import Relation, check_width
from pyg_sage_ext.io.sources.table import Table

_OPEN_FILES = 32  # A query keeps all its files open.


def read_parquet(db: Database, path: Path, role: str) -> Table:
    selects: list[str] = []
    for part in _parts(path) if path.is_dir() else [path]:
        with db.reading(str(part)):
            select, index = _select(db, part, part.relative_to(path).parts[:-1])
        selects.append(select)
    with db.reading(str(path)):
        while len(selects) > 1:
            groups = [selects[i : i + _OPEN_FILES] for i in range(0, len(selects), _OPEN_FILES)]
            selects = [_joined(db, group) for group in groups]
    store, names = Relation.described(db, str(path), f"({selects[0]})")
    table = Table(str(path), role, store, names)
    # An index with a name holds the ids, as a data frame's does, though Parquet stores it last.
    first = [column for column, name in enumerate(names) if name in index]
    if role != "edges" or len(first) > 1 or len(table.columns) == 2:
        table.columns = first + [column for column in table.columns if column not in first]
    unnamed = [c for c, name in enumerate(names) if name == "__index_level_0__"]
    table.saved_index = first or [c for c in unnamed if store.types[c] == "VARCHAR"]
    return table


def _joined(db: Database, selects: list[str]) -> str:
    db.rows(f"CREATE TABLE {(name := db.new_name())} AS {' UNION ALL BY NAME '.join(selects)}")
    return f"FROM {name}"


def _select(db: Database, part: Path, folders: tuple[str, ...]) -> tuple[str, list[str]]:
    """SQL for the columns of `part`, and the names of its pandas index."""
    file = literal(plain_name(db, part))
    source = f"read_parquet({file}, hive_partitioning = false)"
    names = [row[0] for row in db.rows(f"DESCRIBE FROM {source}")]
    check_width(str(part), len(names))
    cells = [f"c{column} AS {identifier(name)}" for column, name in enumerate(names)]
    columns = ", ".join(f"c{column}" for column in range(len(names)))

    index = []
    saved = db.rows(f"SELECT value FROM parquet_kv_metadata({file}) WHERE key = 'pandas'")
    for level in json.loads(saved[0][0]).get("index_columns", ()) if saved else ():
        if isinstance(level, str):
            index += [] if level.startswith("__index_level_") else [level]
        elif level["name"] is not None and str(level["name"]) not in names:  # A stored range.
            index.append(str(level["name"]))
            number = f"{int(level['start'])} + {int(level['step'])} * file_row_number"
            cells.append(f"{number} AS {identifier(index[-1])}")
    for folder in folders:  # Spark and Arrow keep a column in the folders' names: split=train.
        name, equals, value = map(unquote, folder.partition("="))
        if equals and name not in names:
            cell = f"nullif({literal(value)}, '__HIVE_DEFAULT_PARTITION__')"
            cells.append(f"{cell} AS {identifier(name)}")
    return f"SELECT {', '.join(cells)} FROM {source} AS part({columns})", index


def _parts(folder: Path) -> list[Path]:
    """Without _SUCCESS, checksums, and the like."""
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    parts = [f for f in files if not any(name[0] in "._" for name in f.relative_to(folder).parts)]
    if not parts or not all(start_of(part).startswith(b"PAR1") for part in parts):
        raise ValueError(
            f"{folder} is a folder, and a folder is read only if all its files are the Parquet "
            "parts of one table. Give a file."
        )
    return parts
