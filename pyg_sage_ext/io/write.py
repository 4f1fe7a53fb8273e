"""Predictions, embeddings and links to files, a run of rows at a time and atomically."""

import gzip
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from pyg_sage_ext.io.atomic import replacing
from pyg_sage_ext.io.sources.database import brief, database, identifier, literal
from pyg_sage_ext.io.sources.paths import ending

Destination = str | os.PathLike[str] | None  # None is CSV on stdout.
Columns = list[np.ndarray]  # Of str objects, or of numbers where NaN is an empty cell.
Matrix = Tensor | Iterable[Any]  # A matrix with a row for each node, whole or in chunks of rows.

LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # Where `str.splitlines` splits.
_VALUES_AT_ONCE = 1 << 19
_FORMULA = re.compile(r"\s*[-=+@]|[\t\r]")
# What a reader may take for a comment, or for the end of a cell or a row, whatever our delimiter.
_SPECIAL = re.compile(f'^[#%]|[",;\t{LINE_BREAKS}]')
_NUMBER = re.compile(r"-\d+(\.\d+)?")


@dataclass(frozen=True)
class Keys(Sequence[Any]):
    """In place of ids, where several columns say which example a row is about."""

    columns: dict[str, Sequence[Any]]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, rows: Any) -> Any:
        return np.stack([_texts(column[rows]) for column in self.columns.values()], 1)


def _key_names(ids: Sequence[Any]) -> list[str]:
    return list(ids.columns) if isinstance(ids, Keys) else ["id"]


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
    probabilities: Matrix,
    classes: Sequence[Any],
    multilabel: bool,
    every_class: bool = False,
) -> None:
    """A row for each node; if multi-label, for each of its labels, or one without a label.

    With `every_class`, a node has one row, with its labels joined by | and a column for each class.
    A chunk may be a pair of probabilities and the classes chosen, by position or as flags.
    """
    names = _texts([*classes, ""])

    def runs() -> Iterator[Columns]:
        for nodes, rows, *given in _runs(ids, probabilities):
            chosen = given[0] if given else rows > 0.5 if multilabel else rows.argmax(1)
            if every_class and multilabel:
                yield [nodes, _texts("|".join(names[:-1][row > 0]) for row in chosen), *rows.T]
            elif every_class:
                yield [nodes, names[chosen], *rows.T]
            elif multilabel:
                row, column = np.column_stack([chosen, ~chosen.any(1)]).nonzero()
                rows = np.pad(rows, ((0, 0), (0, 1)), constant_values=np.nan)
                yield [nodes[row], names[column], rows[row, column]]
            else:
                yield [nodes, names[chosen], rows[np.arange(len(rows)), chosen]]

    last = [f"p_{name}" for name in classes] if every_class else ["probability"]
    _write_table(path, [*_key_names(ids), "label", *last], runs())


def write_values(
    path: Destination, ids: Sequence[Any], values: Matrix, names: Sequence[Any]
) -> None:
    """The columns id and value or, for several `names` of targets, value_NAME for each."""
    columns = [f"value_{name}" for name in names] if len(names) > 1 else ["value"]
    runs = ([nodes, *rows.reshape(len(rows), -1).T] for nodes, rows in _runs(ids, values))
    _write_table(path, [*_key_names(ids), *columns], runs)


def write_embeddings(path: Destination, ids: Sequence[Any], embeddings: Matrix) -> None:
    """A wide table, or a .npy matrix beside a list of its rows' ids."""
    runs = _runs(ids, embeddings)
    first = next(runs)
    runs, (_, width) = itertools.chain([first], runs), first[1].shape
    if path is None or ending(path) != ".npy":
        names = [*_key_names(ids), *(f"z{column}" for column in range(width))]
        _write_table(path, names, ([nodes, *rows.T] for nodes, rows in runs))
        return
    header = {"descr": first[1].dtype.str, "fortran_order": False, "shape": (len(ids), width)}
    matrix, listed = result_files(path, embeddings=True)
    with replacing(matrix) as new_matrix, replacing(listed) as new_list:
        with open(new_matrix, "wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(rows.tobytes() for _, rows in runs)
        with open(new_list, "w", encoding="utf-8", newline="") as lines:
            lines.writelines(_line(str(node)) for node in ids)


def write_scores(
    path: Destination, chunks: Iterable[tuple[Sequence[Any], Sequence[Any], Tensor]]
) -> None:
    """A chunk is the ids of sources, the ids of as many targets, and a score for each pair."""
    runs = ([_texts(one), _texts(other), scores.numpy(force=True)] for one, other, scores in chunks)
    _write_table(path, ["source", "target", "score"], runs)


def write_recommendations(
    path: Destination,
    chunks: Iterable[tuple[Sequence[Any], Tensor, Tensor]],
    target_ids: Sequence[Any],
) -> None:
    """A chunk is the ids of sources, and for each a row of targets, best first, and of their
    scores. A target is a position in `target_ids`, or -1 where a source has no more."""

    def runs() -> Iterator[Columns]:
        for sources, targets, scores in chunks:
            positions = targets.numpy(force=True)
            row, rank = (positions >= 0).nonzero()
            named = _texts(target_ids[target] for target in positions[row, rank].tolist())
            yield [_texts(sources)[row], rank + 1, named, scores.numpy(force=True)[row, rank]]

    _write_table(path, ["source", "rank", "target", "score"], runs())


def _line(node: str) -> str:
    """Quoted only where it would be read back as a comment, or without its own quotes."""
    if node.splitlines() != [node]:
        raise ValueError(f"The id {node!r} does not fit on one line. Write CSV or Parquet instead.")
    return _quoted(node) + "\n" if node[0] in '"#%' else f"{node}\n"


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _texts(values: Iterable[Any]) -> np.ndarray:
    return np.array([str(value) for value in values], dtype=object)


def _runs(ids: Sequence[Any], matrix: Matrix) -> Iterator[tuple[np.ndarray, ...]]:
    """The ids of a bounded run of rows, and those rows of each tensor in their chunk."""
    done = 0
    for chunk in [matrix] if isinstance(matrix, Tensor) else matrix:
        tensors = [chunk] if isinstance(chunk, Tensor) else chunk
        step = max(_VALUES_AT_ONCE // (tensors[0].shape[1:].numel() + 8), 1)
        for run in zip(*(tensor.split(step) for tensor in tensors), strict=True):
            start, done = done, done + len(run[0])
            keys = ids[start:done] if isinstance(ids, Keys) else _texts(ids[start:done])
            yield keys, *(rows.numpy(force=True) for rows in run)
    if done != len(ids):
        raise ValueError(f"The result has {done:,} rows for {len(ids):,} nodes.")


def _write_table(path: Destination, names: list[str], runs: Iterable[Columns]) -> None:
    runs = ([*np.atleast_2d(first.T), *rest] for first, *rest in runs)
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
    file.write(f"{delimiter.join(_cells(_texts(names)))}\n".encode())
    for columns in runs:
        rows = zip(*map(_cells, columns), strict=True)
        file.write("".join(f"{delimiter.join(row)}\n" for row in rows).encode())


def _cells(column: np.ndarray) -> list[str]:
    if column.dtype != object:
        return np.where(np.isnan(column), "", column.astype(str)).tolist()
    # A spreadsheet takes a cell that starts with an apostrophe for text.
    cells = (f"'{c}" if _FORMULA.match(c) and not _NUMBER.fullmatch(c) else c for c in column)
    return [_quoted(cell) if _SPECIAL.search(cell) else cell for cell in cells]


def _write_parquet(file: IO[bytes], names: list[str], runs: Iterable[Columns]) -> None:
    """Through one small file for each run, since a DuckDB table would be held in memory."""
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(name.lower(), name)) != name:
            raise ValueError(
                f"The columns {first!r} and {name!r} differ only in letter case, so DuckDB cannot "
                "write them to Parquet. Write CSV instead."
            )
    with database() as db:
        whole, parts = db.new_file(), []
        try:
            for columns in runs:
                run = db.register({f"c{i}": np.ascontiguousarray(c) for i, c in enumerate(columns)})
                cells = ", ".join(
                    f"nullif(c{place}::VARCHAR, '')" if column.dtype == object else f"c{place}"
                    for place, column in enumerate(columns)
                )
                named = f"(SELECT {cells} FROM {run}) AS run({', '.join(map(identifier, names))})"
                parts.append(literal(db.new_file()))
                db.rows(f"COPY (FROM {named}) TO {parts[-1]} (FORMAT parquet)")
                db.connection.unregister(run)
            db.rows(
                f"COPY (FROM read_parquet([{', '.join(parts)}], hive_partitioning = false)) "
                f"TO {literal(whole)} (FORMAT parquet, ROW_GROUP_SIZE 32768)"
            )
        except db.Error as error:
            raise OSError(f"Cannot write Parquet in {db.folder}: {brief(error)}") from error
        with open(whole, "rb") as finished:
            shutil.copyfileobj(finished, file)
