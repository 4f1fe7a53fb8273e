"""`read_graph` on a list of edges with text ids, beside the one DuckDB query at its core."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np

from benchmarks.results import OURS, Row
from benchmarks.run import Run
from pyg_sage_ext import read_graph
from pyg_sage_ext.io.sources.database import literal

QUERY = "one DuckDB query"
_CASE = "5,000,000 edges, text ids"
_EDGES, _EDGES_PER_NODE = 5_000_000, 10


def write_edges(path: Path, count: int) -> None:
    source, target = np.random.default_rng(0).integers(count // _EDGES_PER_NODE, size=(2, count))
    with duckdb.connect() as connection:
        connection.register("ends", {"source": source, "target": target})
        named = "SELECT 'user_' || source AS source, 'user_' || target AS target FROM ends"
        connection.execute(f"COPY ({named}) TO {literal(path)}")


def bare_query(path: Path) -> dict[str, np.ndarray]:
    """Parses the file, joins its ids to numbers and drops repeated edges. Unlike `read_graph`, it
    checks nothing, sorts nothing, returns no ids, and gives each edge in one direction."""
    with duckdb.connect() as connection:
        return connection.execute(
            f"WITH edges AS MATERIALIZED (FROM read_csv({literal(path)}, header = true)), "
            "nodes AS MATERIALIZED (SELECT id, row_number() OVER () AS position FROM "
            "(SELECT source AS id FROM edges UNION SELECT target FROM edges)) "
            "SELECT DISTINCT least(s.position, t.position) AS source, "
            "greatest(s.position, t.position) AS target "
            "FROM edges JOIN nodes s ON s.id = source JOIN nodes t ON t.id = target"
        ).fetchnumpy()


def measure(run: Run) -> Iterator[list[Row]]:
    if not run.wants(_CASE):
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "edges.csv"
        write_edges(path, 1000 if run.quick else _EDGES)
        # These calls also warm both contenders up.
        if read_graph(path).summary["edges"] != len(bare_query(path)["source"]):
            raise AssertionError("read_graph and the query found different numbers of edges.")
        contenders = {OURS: lambda: read_graph(path), QUERY: lambda: bare_query(path)}
        yield run.time(_CASE, contenders, 10, {QUERY: 1 / 2}, warm_up=False)
