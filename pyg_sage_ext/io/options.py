"""The keywords of `read_graph`, which are also the command's flags. Imports no torch."""

# ruff: noqa: RUF009 (the calls make fields, not defaults)

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any


def _option(kind: type, text: str, default: Any = None, **metadata: Any) -> Any:
    """A field whose metadata is that of a training setting."""
    return field(default=default, metadata={"type": kind, "help": text, **metadata})


def _file(text: str) -> Any:
    return _option(str, text, metavar="FILE")


def _column(text: str, **metadata: Any) -> Any:
    return _option(str, text, metavar="COLUMN", **metadata)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Which files hold a graph, and how to read them. None leaves a choice to the reader."""

    edges: Any = _file("table of source, target and optional weight")
    features: Any = _file(
        "wide table (id, then numbers), long table (node_id, feature_id, value), JSON that maps "
        "an id to a list of feature ids, or .npy matrix (default: features from degrees)"
    )
    labels: Any = _file("table of id, label and optional split")
    feature_ids: Any = _file("the id of each row of a .npy matrix (default: its row number)")
    directed: bool = _option(bool, "pass messages from source to target only", False)
    weighted: bool | None = _option(
        bool, "read a third edge column as weights (default: if it is named weight, or unnamed)"
    )
    multilabel: bool | None = _option(
        bool, "a node has several labels, in several rows or split by | ; or , (default: detect)"
    )
    missing_label: str | None = _option(
        str,
        "the label that means no label (default: NA, NaN, null, ? and the like)",
        metavar="TEXT",
    )
    fill_features: bool = _option(bool, "give zeros to nodes that have no features", False)
    header: bool | None = _option(bool, "text tables start with column names (default: detect)")
    decimal: str | None = _option(
        str, "decimal mark, . or , (default: detect)", choices=(".", ","), metavar="MARK"
    )
    source_column: str | None = _column("edges: where an edge starts")
    target_column: str | None = _column("edges: where an edge ends")
    weight_column: str | None = _column("edges: its weight")
    id_column: str | None = _column("features and labels: the node's id")
    feature_id_column: str | None = _column("features: which feature a row of a long table holds")
    ignore_columns: Sequence[str] = _column("features: columns to leave out", nargs="+")
    label_column: Sequence[str] = _column("labels: the label, or several of 0 and 1", nargs="+")
    split_column: str | None = _column("labels: train, val or test (default: one named split)")

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, choices = getattr(self, spec.name), spec.metadata.get("choices")
            if "nargs" in spec.metadata:
                many = [value] if isinstance(value, str | int) else () if value is None else value
                value = [str(item) for item in many]
            elif value is None or spec.metadata.get("metavar") == "FILE":
                continue
            elif spec.metadata["type"] is str:
                value = str(value)
            elif not isinstance(value, bool):
                raise TypeError(f"`{spec.name}` must be True or False, not {value!r}.")
            if choices and value not in choices:
                raise ValueError(f"`{spec.name}` is {value!r}, but must be one of {choices}.")
            object.__setattr__(self, spec.name, value)
        self._check_conflicts()

    def _check_conflicts(self) -> None:
        for file, names in NEEDS.items():
            for name in names:
                if getattr(self, file) is None and getattr(self, name) not in (None, False, []):
                    raise ValueError(f"`{name}` has no effect without `{file}`.")
        if self.weight_column and self.weighted is False:
            raise ValueError("`weight_column` conflicts with `weighted=False`. Drop one of them.")
        if len(self.label_column) > 1 and self.multilabel is False:
            raise ValueError("Several `label_column` names conflict with `multilabel=False`.")


# The options that concern one file only.
NEEDS = {
    "features": ("feature_ids", "fill_features", "feature_id_column", "ignore_columns"),
    "labels": ("multilabel", "missing_label", "label_column", "split_column"),
}
