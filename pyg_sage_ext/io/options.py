"""The one list of reading options. Imports no torch.

Each field of `Options` is a keyword of `read_graph`, a flag of the command, and an entry of what
a model remembers about its files.
"""

# ruff: noqa: RUF009 (the calls make fields, not defaults)

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import permutations
from typing import Any

ROLES = ("edges", "features", "labels")
KINDS = ("categorical", "text", "date", "vector")


def _option(kind: type, text: str, default: Any = None, **metadata: Any) -> Any:
    """A field whose metadata is that of a training setting. `needs` names the file without which
    it has no effect, and `shared` marks one whose flag is that of a training setting."""
    return field(default=default, metadata={"type": kind, "help": text, **metadata})


def _file(text: str, **metadata: Any) -> Any:
    return _option(str, text, metavar="FILE", **metadata)


def _column(roles: str, text: str, **metadata: Any) -> Any:
    return _option(str, f"{roles}: {text}", metavar="COLUMN", roles=roles, **metadata)


def _feature_columns(text: str) -> Any:
    return _column("features", f"columns {text}", nargs="+", needs="features")


def _by_table(text: str, metavar: str) -> Any:
    return _option(str, text, metavar=metavar, nargs="+")


class Remembered(str):
    """A value that comes from a model and not from the user, so it may not fit a file."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Which files hold a graph, and how to read them. None leaves a choice to the reader."""

    edges: Any = _file("table of source, target and optional weight")
    features: Any = _file(
        "table of an id and further columns, table of entries (node_id, feature_id, value), JSON "
        "that maps an id to a list of feature ids, or .npy matrix (default: features from degrees)"
    )
    labels: Any = _file("table of id, label and optional split")
    feature_ids: Any = _file(
        "the id of each row of a .npy matrix (default: its row number)", needs="features"
    )
    graph: Any = _file("YAML file that lists the tables of a graph with several node types")
    directed: bool = _option(bool, "pass messages from source to target only", False)
    weighted: bool | None = _option(
        bool, "read a third edge column as weights (default: if it is named weight, or unnamed)"
    )
    source_type: str | None = _option(str, "the node type of the edges' sources", metavar="TYPE")
    target_type: str | None = _option(str, "the node type of the edges' targets", metavar="TYPE")
    multilabel: bool | None = _option(
        bool,
        "a node has several labels, in several rows or split by | ; or , (default: detect)",
        needs="labels",
    )
    fill_features: bool = _option(
        bool, "accept nodes that the features lack", False, needs="features"
    )
    row_ids: bool = _option(
        bool, "features and labels have no column of ids: row i is node i, from 0", False
    )
    header: bool | None = _option(bool, "text tables start with column names (default: detect)")
    skip_rows: int | Sequence[str] | Mapping[str, int] | None = _by_table(
        "skip the first N lines of the text tables, or of one table, as in labels=2", "N"
    )
    delimiter: str | None = _option(
        str, "what separates the cells of text tables (default: detect)", metavar="MARK"
    )
    encoding: str | Sequence[str] | Mapping[str, str] | None = _by_table(
        "encoding of the text tables, or of one, as in labels=cp1252 (default: UTF-8)", "NAME"
    )
    missing: Any = _by_table(
        "further marks of an empty cell, in any table, or in one, as in labels=-1", "TEXT"
    )
    decimal: str | None = _option(
        str, "decimal mark, . or , (default: detect)", choices=(".", ","), metavar="MARK"
    )
    source_column: str | None = _column("edges", "where an edge starts")
    target_column: str | None = _column("edges", "where an edge ends")
    weight_column: str | None = _column("edges", "its weight")
    time_column: str | None = _column("edges", "its time, as a number or a date")
    edge_features: Sequence[str] = _column("edges", "its features", nargs="+")
    edge_label: str | None = _column("edges", "its class or amount, which is then what to predict")
    id_column: str | None = _column("features and labels", "the node's id")
    feature_id_column: str | None = _column(
        "features", "which feature a row holds, in a table of entries", needs="features"
    )
    ignore_columns: Sequence[str] = _feature_columns("to leave out")
    categorical: Sequence[str] = _feature_columns("of categories")
    text: Sequence[str] = _feature_columns("of free text")
    date: Sequence[str] = _feature_columns("of dates")
    vector: Sequence[str] = _feature_columns("of vectors")
    label_column: Sequence[str] = _column(
        "labels", "the label or target, or several", nargs="+", needs="labels"
    )
    split_column: str | None = _column(
        "labels", "train, val or test (default: one named split)", needs="labels"
    )
    label_time: str | None = _column(
        "labels", "when each label holds; or one date for all, or latest", needs="labels"
    )
    until: str | None = _option(
        str, "leave out all that is later than this date or number, but the labels", metavar="DATE"
    )
    task: str | None = _option(
        str,
        "what the labels are for",
        choices=("classification", "regression", "link"),
        shared=True,
    )
    split_by: str | None = _column("labels or features", "each node's or link's time", shared=True)

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, choices = getattr(self, spec.name), spec.metadata.get("choices")
            if "nargs" in spec.metadata:
                if isinstance(value, Mapping):
                    value = [f"{role}={item}" for role, item in value.items()]
                many = [value] if isinstance(value, str | int | float) else value
                value = [] if many is None else [_text(item) for item in many]
            elif value is None or spec.name in FILES:
                continue
            elif spec.metadata["type"] is str:
                value = _text(value)
            elif not isinstance(value, bool):
                raise TypeError(f"`{spec.name}` must be True or False, not {value!r}.")
            if choices and value not in choices:
                raise ValueError(f"`{spec.name}` is {value!r}, but must be one of {choices}.")
            object.__setattr__(self, spec.name, value)
        if self.delimiter == r"\t":  # As it is typed in a shell.
            object.__setattr__(self, "delimiter", "\t")
        if self.task == "link" and self.split_by and not self.time_column:
            object.__setattr__(self, "time_column", self.split_by)
        self._check_formats()
        self._check_conflicts()

    def _check_conflicts(self) -> None:
        of_edges = self.of_edges()
        for file, names in NEEDS.items():
            for name in names if getattr(self, file) is None else ():
                if self._has(name) and not of_edges.get(name):
                    raise ValueError(f"`{name}` has no effect without `{file}`.")
        for first, second in _CONFLICTS:
            if self._has(first) and self._has(second):
                raise ValueError(f"`{first}` conflicts with `{second}`. Drop one of them.")
        if len(self.label_column) > 1 and self.multilabel is False and self.task != "regression":
            raise ValueError("Several `label_column` names conflict with `multilabel=False`.")

    def of_edges(self) -> dict[str, Any]:
        """The options that may be about nodes or about edges, as far as they are about edges."""
        unlabelled = self.edges is not None and self.labels is None
        splits = self.edge_label or self.task == "link" or (unlabelled and self.features is None)
        return {
            **{kind: [n for n in getattr(self, kind) if n in self.edge_features] for kind in KINDS},
            "multilabel": self.multilabel if self.edge_label else None,
            "split_column": self.split_column if unlabelled else None,
            "split_by": self.split_by if splits else None,
        }

    def _has(self, choice: str) -> bool:
        name, _, value = choice.partition("=")
        return str(getattr(self, name)) == value if value else _is_given(getattr(self, name))

    def _check_formats(self) -> None:
        for count in (n for role in ("", *ROLES) for n in self.for_table("skip_rows", role)):
            if not count.isdecimal():
                raise ValueError(
                    f"`skip_rows` is {count!r}, but must be a number of lines, or one for a table, "
                    "as in edges=2, features=2 or labels=2."
                )
        for names in (self.for_table("encoding", role) for role in ("", *ROLES)):
            try:
                "".encode(" and ".join(names) or "utf-8")
            except LookupError:
                raise ValueError(f"`encoding` must name one encoding, not {names}.") from None
        mark = self.delimiter
        if mark is not None and (not 0 < len(mark.encode()) <= 4 or set(mark) & set('"\r\n')):
            raise ValueError(f"`delimiter` is {mark!r}, but must be 1 to 4 bytes, and no quote.")

    def for_table(self, option: str, *roles: str) -> list[str]:
        """The values of `option` for the first of `roles` that has any. The role "" has those that
        name no table."""
        found: dict[str, list[str]] = {}
        for entry in getattr(self, option):
            role, equals, value = entry.partition("=")
            role, value = (role, value) if equals and role in ROLES else ("", entry)
            found.setdefault(role, []).append(value)
        return next((found[role] for role in roles if role in found), [])

    def marks(self, role: str) -> tuple[str, ...]:
        """Those of `missing` that hold in the table of `role`."""
        return *self.for_table("missing", ""), *self.for_table("missing", role)

    def column_names(self, role: str) -> list[str]:
        """Those that the options give or suggest for the table of `role`."""
        given = [getattr(self, f.name) for f in fields(self) if role in f.metadata.get("roles", "")]
        for node_type in (self.source_type, self.target_type) if role == "edges" else ():
            given += [node_type, f"{node_type}_id"] if node_type else []
        return [n for v in given for n in (v if isinstance(v, list) else [v]) if n is not None]

    def record(self) -> dict[str, Any]:
        """The options that were given, as JSON values and without the files."""
        values = {spec: getattr(self, spec.name) for spec in fields(self) if spec.name not in FILES}
        return {spec.name: v for spec, v in values.items() if v not in (spec.default, [])}

    @staticmethod
    def replay(record: Mapping[str, Any], given: Mapping[str, Any]) -> "Options":
        """The `given` options, and those of `record` that apply to the given files and that no
        given option contradicts."""
        options = Options(**given)
        dropped = {*SHARED, *NEEDS["labels"], "until"}
        # A matrix has no columns, and options about them would be refused.
        if options.features is None or str(options.features).endswith(".npy"):
            dropped |= {*NEEDS["features"], "id_column", "row_ids"}
        if record.get("edge_features"):
            dropped -= set(KINDS)
        if record.get("edge_label"):
            dropped.remove("multilabel")
        for pair in _CONFLICTS:
            dropped |= {b.partition("=")[0] for a, b in permutations(pair) if options._has(a)}
        kept = {}
        for spec in fields(Options):
            if (value := record.get(spec.name)) is None or spec.name in dropped:
                continue
            if spec.name in (*COLUMNS, "skip_rows", "delimiter"):
                value = Remembered(value) if isinstance(value, str) else [*map(Remembered, value)]
            kept[spec.name] = value
        return Options(**{**kept, **given})


def _text(value: Any) -> str:
    return value if isinstance(value, Remembered) else str(value)


def _is_given(value: Any) -> bool:
    return not (value is None or value is False or (isinstance(value, list) and not value))


def _with(key: str, value: Any) -> tuple[str, ...]:
    return tuple(spec.name for spec in fields(Options) if spec.metadata.get(key) == value)


FILES = _with("metavar", "FILE")
COLUMNS = _with("metavar", "COLUMN")
SHARED = _with("shared", True)
NEEDS = {file: _with("needs", file) for file in ("features", "labels")}
_CONFLICTS = (
    ("weight_column", "weighted=False"),
    ("row_ids", "id_column"),
    ("edge_label", "labels"),
    ("task=regression", "multilabel=True"),
    *(("graph", role) for role in ROLES),
)
