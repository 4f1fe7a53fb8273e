"""A Parquet file, or a folder of its parts, with the index that pandas saved."""

import json
from pathlib import Path
from urllib.parse import unquote

from pyg_sage_ext.io.sources.database import Database, identifier, literal
from pyg_sage_ext.io.sources.paths import plain_name, start_of
from pyg_sage_ext.io.sources.table import Table, reading, typed_table

_NUMBER = '" row number "'


def read_parquet(db: Database, path: Path, role: str) -> Table:
    parts = _parts(path) if path.is_dir() else [path]
    selects = []
    index: list[str] = []
    for part in parts:
        with reading(db, str(part)):
            select, index = _select(db, part, part.relative_to(path).parts[:-1])
        selects.append(select)
    relation = f"({' UNION ALL BY NAME '.join(selects)})"
    if len(parts) > 1:  # Each part's row numbers start anew.
        numbered = f"SELECT * REPLACE (row_number() OVER () AS {_NUMBER}) FROM {relation}"
        with reading(db, str(path)):
            db.rows(f"CREATE TABLE {(relation := db.new_name())} AS {numbered}")
    table = typed_table(db, str(path), relation)
    # An index with a name holds the ids, as a data frame's does, though Parquet stores it last.
    first = [column for column, name in enumerate(table.names or ()) if name in index]
    if role != "edges" or len(first) > 1 or len(table.columns) == 2:
        table.columns = first + [column for column in table.columns if column not in first]
    return table


def _select(db: Database, part: Path, folders: tuple[str, ...]) -> tuple[str, list[str]]:
    """SQL for the row numbers and columns of `part`, and the names of its pandas index."""
    file = literal(plain_name(db, part))
    source = f"read_parquet({file}, hive_partitioning = false)"
    names = [row[0] for row in db.rows(f"DESCRIBE FROM {source}")]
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
    cells.insert(0, f"file_row_number + 1 AS {_NUMBER}")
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
