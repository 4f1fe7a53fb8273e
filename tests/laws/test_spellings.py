"""One answer: however a graph is spelt and laid out, it is read as that graph, or refused.

The spellings of `ORDINARY` must be read, with no flag but those that name the labels and types.
"""

import csv
import gzip
import json
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from pyg_sage_ext import read_graph
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.roles import header

pytest.importorskip("duckdb")
pd = pytest.importorskip("pandas")

ORDINARY = {
    "ids": ["numbers", "words", "padded numbers"],
    "format": ["csv", "tsv", "semicolons", "bars", "gzip", "parquet", "frame", "indexed frame"],
    "names": ["usual"],
    "columns": ["in order", "shuffled"],
    "extra": [None, "date", "amount", "row numbers"],
    "text": [None, "quoted", "Windows", "title", "comments", "blank lines", "padded"],
    "labels": ["own table", "with the features", "JSON"],
    "guests": [None, "", "\\N"],
    "features": ["columns", "entries", "vectors", "matrix"],
    "description": ["flags", "yaml"],
}
UNUSUAL = {
    "names": ["unusual", "none", "pandas"],
    "columns": ["in order"],  # Without names, nothing else tells a source from a target.
    "extra": [None, "key", "date", "row numbers"],
    "ids": ["numbers", "words"],
}
NAMES = {
    "usual": {"source": "source", "target": "target", "id": "id"},
    "unusual": {"source": "payer", "target": "payee", "id": "account"},
}


@dataclass
class Truth:
    """By id. With two types, the features and labels are those of the targets."""

    typed: bool
    edges: set[tuple[str, str]]
    features: dict[str, list[float]]
    labels: dict[str, str]


def random_graph(draw, typed, ids):
    spell = {"numbers": str, "words": "n{}".format, "padded numbers": "{:05}".format}[ids]
    first = draw.choice([0, 1, 700])
    targets = [spell(first + node) for node in range(draw.randint(25, 40))]
    sources = [spell(first + node) for node in range(15)] if typed else targets
    edges = {(draw.choice(sources), target) for target in targets for _ in range(3)}
    features = {node: [draw.randint(1, 99) / 4 for _ in range(3)] for node in targets}
    labels = {node: draw.choice(["red", "green", "blue"]) for node in targets[3:]}
    return Truth(typed, edges, features, labels)


def saved(draw, style, name, columns, rows):
    """A table as a path or a data frame. Its first column holds ids."""
    rows = draw.sample(rows, len(rows))
    frame = pd.DataFrame(rows, columns=columns, dtype=object).infer_objects()
    if style["columns"] == "shuffled":
        frame = frame[draw.sample(columns, len(columns))]
    if style["extra"] == "row numbers":
        frame.insert(0, "Unnamed: 0", range(len(frame)))
    if style["names"] in ("none", "pandas"):
        frame.columns = range(frame.shape[1])
    form = style["format"]
    if "frame" in form and style["description"] == "flags":
        indexed = form == "indexed frame" and name != "edges" and columns[0] in frame
        return frame.set_index(columns[0]) if indexed else frame
    if form == "parquet":
        pytest.importorskip("pyarrow")
        frame.rename(columns=str).to_parquet(f"{name}.parquet")
        return f"{name}.parquet"
    mark, quirk = {"tsv": "\t", "semicolons": ";", "bars": "|"}.get(form, ","), style["text"]
    text = frame.to_csv(
        sep=mark,
        index=False,
        header=style["names"] != "none",
        decimal="," if mark == ";" else ".",
        quoting=csv.QUOTE_ALL if quirk == "quoted" else csv.QUOTE_MINIMAL,
        lineterminator="\n",
    )
    text = {
        "Windows": "\ufeff" + text.replace("\n", "\r\n"),
        "title": "Export\n\n" + text,
        "comments": f"# made in May\n{text}# the end\n",
        "blank lines": text.replace("\n", "\n\n", 5),
        "padded": text.replace(mark, f" {mark} "),
    }.get(quirk, text)
    path = Path(f"{name}.csv.gz" if form == "gzip" else f"{name}.csv")
    path.write_bytes(gzip.compress(text.encode()) if form == "gzip" else text.encode())
    return str(path)


def spelt(draw, truth, style):
    """The keywords of `read_graph` for the `truth` in one `style`."""
    names = NAMES.get(style["names"], NAMES["usual"])
    if truth.typed and style["names"] == "usual":
        names = {"source": "user_id", "target": "itemId", "id": "item"}
    columns, rows = [names["source"], names["target"]], [[*edge] for edge in sorted(truth.edges)]
    rows += rows[:2] + [[style["guests"], rows[0][1]]] * (style["guests"] is not None)
    extras = {"key": "{}", "date": "2024-02-1{0:.1}", "amount": "{}.5"}
    if cell := extras.get(style["extra"]):
        columns = [style["extra"], *columns]
        rows = [[cell.format(str(number + 1)), *row] for number, row in enumerate(rows)]
    edges = {"edges": saved(draw, style, "edges", columns, rows), "directed": True}
    edges |= {"source_type": "user", "target_type": "item"} if truth.typed else {}

    node, layout, items = names["id"], style["features"], truth.features.items()
    columns, rows, nodes = [node, "f0", "f1", "f2"], [[k, *x] for k, x in items], {}
    together = layout == "columns" and style["labels"] == "with the features"
    if together:
        columns, rows = [*columns, "team"], [[*row, truth.labels.get(row[0])] for row in rows]
    if layout == "entries":
        columns = [node, "feature_id", "value"]
        rows = [[k, f"f{i}", value] for k, x in items for i, value in enumerate(x)]
    if layout == "vectors":
        Path("x.json").write_text(json.dumps(truth.features))
        nodes["features"] = "x.json"
    elif layout == "matrix":
        np.save("x.npy", np.array([x for _, x in items]))
        Path("ids.txt").write_text("\n".join(truth.features))
        nodes |= {"features": "x.npy", "feature_ids": "ids.txt"}
    else:
        nodes["features"] = saved(draw, style, "nodes", columns, rows)
    if together:
        nodes["labels"] = nodes["features"]
        nodes["label_column"] = "team" if style["names"] in NAMES else -1
    elif style["labels"] == "JSON":
        Path("y.json").write_text(json.dumps(truth.labels))
        nodes["labels"] = "y.json"
    else:
        nodes["labels"] = saved(draw, style, "labels", [node, "team"], [*truth.labels.items()])
    if style["description"] == "flags" or not truth.typed:
        return edges | nodes
    pytest.importorskip("yaml")
    Path("graph.yaml").write_text(json.dumps({"nodes": {"item": nodes}, "edges": [edges]}))
    return {"graph": "graph.yaml"}


def as_read(data, typed):
    sources, targets = (data["user"], data["item"]) if typed else (data, data)
    index = (data["user", "to", "item"] if typed else data).edge_index
    x = targets.x.to_dense()
    if (names := getattr(targets, "feature_names", None)) is not None:
        x = x[:, np.argsort(names)]
    labels = zip(targets.node_ids, targets.y.tolist(), strict=True)
    return Truth(
        typed,
        {(sources.node_ids[s], targets.node_ids[t]) for s, t in index.T.tolist()},
        dict(zip(targets.node_ids, x.tolist(), strict=True)),
        {node: targets.class_names[y] for node, y in labels if y >= 0},
    )


def check(seed, typed, choices):
    draw = random.Random(seed)
    style = {key: draw.choice(values) for key, values in (ORDINARY | choices).items()}
    truth = random_graph(draw, typed, style["ids"])
    options = spelt(draw, truth, style)
    try:
        data = read_graph(**options)
    except ValueError:
        if choices:
            return
        raise
    assert as_read(data, typed) == truth, style


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_an_ordinary_spelling_is_read_as_the_graph(seed, typed):
    check(seed, typed, {})


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_any_other_spelling_is_read_as_the_graph_or_refused(seed, typed):
    check(seed, typed, UNUSUAL)


def test_the_law_notices_labels_that_are_joined_by_row(monkeypatch):
    def by_row(self, table, *columns):
        found = positions(self, table, *columns)
        return [np.sort(found[0])] if table.role == "labels" else found

    positions = Index.positions
    monkeypatch.setattr(Index, "positions", by_row)
    with pytest.raises(AssertionError):
        for seed in range(20):
            check(seed, False, {})


def test_the_law_notices_a_first_row_that_is_taken_for_a_header(monkeypatch):
    monkeypatch.setattr(header._Head, "first_row", lambda *_: (0, True))
    with pytest.raises(AssertionError):
        for seed in range(20):
            check(seed, False, {"names": ["none"], "columns": ["in order"], "features": ["matrix"]})
