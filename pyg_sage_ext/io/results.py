"""Predictions and embeddings to files, a run of rows at a time and atomically."""

import csv
import gzip
import io
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from pyg_sage_ext.io.atomic import replacing
from pyg_sage_ext.io.database import brief, database, literal
from pyg_sage_ext.io.formats import ending

Destination = str | os.PathLike[str] | None  # None is CSV on stdout.
Columns = list[np.ndarray]  # Of str objects, or of float32 where NaN is an empty cell.

_VALUES_AT_ONCE = 1 << 19
_FORMULA = re.compile(r"\s*[-=+@]|[\t\r]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")


def result_files(path: str | os.PathLike[str], *, embeddings: bool) -> list[Path]:
    """The files that a result written to `path` takes. Refuses an ending that names no format."""
    path = Path(path)
    endings = [".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", *([".npy"] * embeddings)]
    if path.suffix and not path.name.lower().endswith(tuple(endings)):
        raise ValueError(f"Cannot write {path}: end its name in one of {', '.join(endings)}.")
    return [path, path.with_suffix(".ids.txt")] if ending(path) == ".npy" else [path]


def write_predictions(
    path: Destination,
    ids: Sequence[Any],
    probabilities: Tensor,
    classes: Sequence[Any],
    multilabel: bool,
) -> None:
    """A row for each node; if multi-label, for each of its labels, or one without a label."""
    names = _texts([*classes, ""])

    def runs() -> Iterator[Columns]:
        for nodes, rows in _runs(ids, probabilities):
            if multilabel:
                chosen = rows > 0.5
                row, column = np.column_stack([chosen, ~chosen.any(1)]).nonzero()
                rows = np.pad(rows, ((0, 0), (0, 1)), constant_values=np.nan)
            else:
                row, column = np.arange(len(rows)), rows.argmax(1)
            yield [nodes[row], names[column], rows[row, column]]

    _write_table(path, ["id", "label", "probability"], runs())


def write_embeddings(path: Destination, ids: Sequence[Any], embeddings: Tensor) -> None:
    """A wide table, or a .npy matrix beside a list of its rows' ids."""
    if path is None or ending(path) != ".npy":
        names = ["id", *(f"z{column}" for column in range(embeddings.size(1)))]
        _write_table(path, names, ([nodes, *rows.T] for nodes, rows in _runs(ids, embeddings)))
        return
    matrix, listed = result_files(path, embeddings=True)
    with replacing(matrix) as new_matrix, replacing(listed) as new_list:
        with open(new_matrix, "wb") as file:
            np.save(file, embeddings.numpy())
        with open(new_list, "w", encoding="utf-8", newline="") as lines:
            lines.writelines(_line(str(node)) for node in ids)


def _line(node: str) -> str:
    """Quoted only where it would be read back as a comment, or without its own quotes."""
    return '"' + node.replace('"', '""') + '"\n' if node[:1] in '"#%' else f"{node}\n"


def _texts(values: Iterable[Any]) -> np.ndarray:
    return np.array([str(value) for value in values], dtype=object)


def _runs(ids: Sequence[Any], matrix: Tensor) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    step = max(_VALUES_AT_ONCE // (matrix.size(1) + 8), 1)
    for start in range(0, len(matrix), step):
        yield _texts(ids[start : start + step]), matrix[start : start + step].numpy()


def _write_table(path: Destination, names: list[str], runs: Iterable[Columns]) -> None:
    if path is None:
        # Under `python -u`, sys.stdout.buffer may write a part of its bytes and not raise.
        with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
            _write_text(stdout, ",", names, runs)
        return
    with replacing(path) as temporary, ExitStack() as stack:
        file: Any = stack.enter_context(open(temporary, "wb"))
        if Path(path).suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        if ending(path) == ".parquet":
            _write_parquet(file, names, runs)
        else:
            _write_text(file, "\t" if ending(path) == ".tsv" else ",", names, runs)


def _write_text(file: IO[bytes], delimiter: str, names: list[str], runs: Iterable[Columns]) -> None:
    file.write(f"{delimiter.join(names)}\n".encode())
    for columns in runs:
        text = io.StringIO()
        like_comments = any(node.startswith(("#", "%")) for node in columns[0])
        quoting: Any = csv.QUOTE_ALL if like_comments else csv.QUOTE_MINIMAL
        writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=quoting)
        writer.writerows(zip(*map(_cells, columns), strict=True))
        file.write(text.getvalue().encode())


def _cells(column: np.ndarray) -> list[str]:
    if column.dtype != object:
        return np.where(np.isnan(column), "", column.astype(str)).tolist()
    # A spreadsheet takes a cell that starts with an apostrophe for text.
    return [f"'{c}" if _FORMULA.match(c) and not _NUMBER.fullmatch(c) else c for c in column]


def _write_parquet(file: IO[bytes], names: list[str], runs: Iterable[Columns]) -> None:
    """Through one small file for each run, since a DuckDB table would be held in memory."""
    with database() as db:
        whole, parts = db.new_file(), []
        try:
            for columns in runs:
                run = db.register(dict(zip(names, map(np.ascontiguousarray, columns), strict=True)))
                cells = ", ".join(
                    f"nullif({name}, {literal('' if column.dtype == object else 'nan')}) AS {name}"
                    for name, column in zip(names, columns, strict=True)
                )
                parts.append(literal(db.new_file()))
                db.rows(f"COPY (SELECT {cells} FROM {run}) TO {parts[-1]} (FORMAT parquet)")
                db.connection.unregister(run)
            db.rows(
                f"COPY (FROM read_parquet([{', '.join(parts)}], hive_partitioning = false)) "
                f"TO {literal(whole)} (FORMAT parquet, ROW_GROUP_SIZE 32768)"
            )
        except db.Error as error:
            raise OSError(f"Cannot write Parquet in {db.folder}: {brief(error)}") from error
        with open(whole, "rb") as finished:
            shutil.copyfileobj(finished, file)
