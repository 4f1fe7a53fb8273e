"""Which tables hold each node type and relation, by flags or by graph.yaml. Imports no torch."""

import difflib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from pyg_sage_ext.io.messages import respelt
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.io.options import FILES, KINDS, NEEDS, SHARED, Options, Remembered
from pyg_sage_ext.io.sources.paths import is_path, same_source

Relation = tuple[str, str, str]

DEFAULT_NAME = "to"
_FORMAT = ("header", "skip_rows", "delimiter", "encoding", "missing", "decimal")
EDGE_KEYS = (
    *("edges", "source_type", "target_type", "directed", "weighted"),
    *("source_column", "target_column", "weight_column", "time_column", *_FORMAT),
    *("edge_features", "edge_label", "multilabel", "split_column", *KINDS, *SHARED),
)
NODE_KEYS = (
    *("features", "labels", "id_column", "row_ids", *SHARED),
    *(*NEEDS["features"], *NEEDS["labels"], *_FORMAT),
)
_TYPES: dict[str, Mapping[str, Any]] = {spec.name: spec.metadata for spec in fields(Options)} | {
    "name": {"type": str},
    "predict": {"type": bool},
}
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# A HeteroData keeps its own attributes under the same keys as its node types.
_RESERVED = ("summary", "directed", "predict", "read_options", "until")


@dataclass
class Entry:
    """The tables of one node type or relation. `found` is what a model must know of them beside the
    flags: the entry's own keys, and whatever no usual name has shown. `remembered` is the same of
    the tables that a model was trained on."""

    options: Options = field(default_factory=Options)
    found: dict[str, Any] = field(default_factory=dict)
    remembered: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(shared: dict[str, Any], own: dict[str, Any]) -> "Entry":
        options = Options(**shared | own)
        keys = [key for key in own if key not in ("source_type", "target_type", *FILES)]
        return Entry(options, {key: getattr(options, key) for key in keys})

    def recall(self, remembered: Mapping[str, Any]) -> None:
        """A model needs no labels, but those that stand among the features are still left out."""
        options, self.remembered = self.options, remembered
        given = options.record() | self.found | {name: getattr(options, name) for name in FILES}
        unused = {"labels", "split_by", *NEEDS["labels"]}
        if "edge_label" in {*given, *remembered}:  # Those labels are inputs.
            unused.remove("multilabel")
        if options.features is None:
            unused.add("id_column")
        self.options = Options.replay(remembered, given | dict.fromkeys(unused))
        if options.labels is not None and same_source(options.features, options.labels):
            answers = map(Remembered, filter(None, (*options.label_column, options.split_column)))
            self.options = replace(
                self.options, ignore_columns=[*self.options.ignore_columns, *answers]
            )


@dataclass
class Description:
    """A homogeneous graph has the one key None. The entry of the type "" belongs to one of two
    types, and its ids will show to which."""

    nodes: dict[str | None, Entry] = field(default_factory=dict)
    edges: dict[Relation | None, Entry] = field(default_factory=dict)
    predict: Relation | None = None
    references: list[Relation] = field(default_factory=list)  # each named after its key

    def types(self) -> list[Any]:
        names = [*self.edges, *self.references]
        return list(dict.fromkeys(end for name in names for end in (name or [None])[::2]))

    def entries(self) -> dict[str, Entry]:
        """By the keys under which a model stores them."""
        edges = {" ".join(name or ["edges"]): entry for name, entry in self.edges.items()}
        return edges | {name or "nodes": entry for name, entry in self.nodes.items()}

    def files(self) -> list[Any]:
        files = (getattr(entry.options, key) for entry in self.entries().values() for key in FILES)
        return [file for file in files if file is not None]

    def recall(self, memory: Mapping[str, Any]) -> None:
        for key, entry in self.entries().items():
            entry.recall(memory.get(key, {}))

    def found(self) -> dict[str, Any]:
        found = {key: entry.found for key, entry in self.entries().items() if entry.found}
        return {"tables": found} if found else {}

    def add_relation(self, entry: Entry, name: str = DEFAULT_NAME) -> Relation:
        options = entry.options
        for key in ("edges", "source_type", "target_type"):
            value = getattr(options, key)
            if value is None or (key != "edges" and not value):
                raise ValueError(
                    f"`{key}` is missing. Give `edges`, `source_type` and `target_type`."
                )
        relation = str(options.source_type), name, str(options.target_type)
        self._add(relation, options)
        self.edges[relation] = entry
        return relation

    def add_reference(self, relation: Relation) -> None:
        self._add(relation, Options())
        self.references.append(relation)

    def _add(self, relation: Relation, options: Options) -> None:
        seen: dict[str, str] = {}
        for end in map(str, (*self.types(), *relation[::2])):
            if end in _RESERVED:
                raise ValueError(f"a type cannot be {end!r}. Give the type another name.")
            if (first := seen.setdefault(fold(end), end)) != end:
                raise ValueError(f"{first!r} and {end!r} may be one type. Give one name or two.")
        taken = [_stored_as(other, each.options) for other, each in self.edges.items() if other]
        if clash := _stored_as(relation, options) & set().union(*taken):
            raise ValueError(
                f"another entry already gives the relation {min(clash)}. Give each its own `name`."
            )
        self.nodes |= {end: Entry() for end in relation[::2] if end not in self.nodes}


def _stored_as(relation: Relation, options: Options) -> set[Relation]:
    """The relation, and its reverse if it needs one. Within one type, it is its own reverse."""
    source, name, target = relation
    alone = options.directed or source == target
    return {relation} if alone else {relation, (target, f"rev_{name}", source)}


def _for_edges(options: Options) -> dict[str, Any]:
    return {key: getattr(options, key) for key in EDGE_KEYS} | options.of_edges()


def _for_nodes(options: Options) -> dict[str, Any]:
    """Without what is about the edges."""
    values = {key: getattr(options, key) for key in NODE_KEYS}
    for key, taken in options.of_edges().items():
        if key in KINDS:
            values[key] = [name for name in values[key] if name not in taken]
        elif taken is not None:
            values[key] = None
    return values


def describe(options: Options) -> Description:
    if options.graph is not None:
        return _File(options).read()
    if options.edges is None:
        raise TypeError(
            "`edges` must be a path, a data frame or an array, unless `graph` is given."
        )
    edges, nodes = Entry.of(_for_edges(options), {}), Entry.of(_for_nodes(options), {})
    if not (options.source_type or options.target_type):
        return Description({None: nodes}, {None: edges})
    description = Description({"": nodes})
    description.predict = description.add_relation(edges)
    return description


def in_yaml(message: str) -> str:
    """`message` with its keywords as the keys of an entry."""

    def spell(values: dict[str, Any]) -> str | None:
        pairs = (f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
        return None if set(values) & set(SHARED) else f"`{', '.join(pairs)}` in its entry"

    return respelt(message, spell)


class _File:
    """The file `options.graph`. The other `options` hold for the entries that do not set them.

    Reads YAML's tree of text, and not its values: a tree knows its lines and its repeated keys, and
    keeps a column called `no` or `007` as it is."""

    def __init__(self, options: Options) -> None:
        if options.source_type or options.target_type:
            raise ValueError(
                "`graph` names the node types itself. Drop `source_type` and `target_type`."
            )
        if not is_path(options.graph):
            raise TypeError(f"`graph` must be a path, not {type(options.graph).__name__}.")
        self.options, self.path = options, Path(options.graph).expanduser()
        self.description = Description()

    def read(self) -> Description:
        options, description = self.options, self.description
        top = self.mapping(self.root(), "the file", ("nodes", "edges"))
        types, listed = self.mapping(top.get("nodes"), "`nodes`"), top.get("edges")
        for entry in listed.value if listed and listed.id == "sequence" else ():
            self.add_relation(entry)
        for name, entry in types.items():
            self.add_references(name, entry)
        if not description.types() or (listed and listed.value and not description.edges):
            raise self.error(
                listed,
                "`edges` must list the relations, each like "
                "`- {edges: wrote.csv, source_type: author, target_type: paper}`.",
            )
        for name, entry in types.items():
            self.add_type(name, entry)
        if options.split_by and not any(e.options.split_by for e in description.entries().values()):
            raise self.error(None, "`split_by` needs a node type with labels.")
        for relation, each in description.edges.items() if options.time_column else ():
            if description.predict not in (None, relation) and "time_column" not in each.found:
                each.options = replace(each.options, time_column=Remembered(options.time_column))
        return description

    def root(self) -> Any:
        try:
            import yaml
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "`graph` needs PyYAML, which comes with the extra cli: "
                "pip install 'pyg_sage_ext[cli]'."
            ) from error
        try:
            with open(self.path, "rb") as file:
                return yaml.compose(file, yaml.SafeLoader)
        except yaml.YAMLError as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"{self.path} is not valid YAML: {cause}.") from error

    def error(self, node: Any, message: str) -> ValueError:
        line = "" if node is None else f", line {node.start_mark.line + 1}"
        return ValueError(f"{self.path}{line}: {message}")

    def mapping(self, node: Any, what: str, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
        if node is None or _is_null(node):
            return {}
        if node.id != "mapping":
            raise self.error(node, f"{what} must hold keys with values, as in `key: value`.")
        found = {}
        for key, value in node.value:
            name = key.value if key.id == "scalar" else "?"
            if keys is not None and name not in keys:
                advice = _did_you_mean(name, keys) or f" Its keys are {', '.join(keys)}."
                raise self.error(key, f"{what} cannot have the key {name!r}.{advice}")
            if name in found:
                raise self.error(key, f"{what} has the key {name!r} twice. Keep one.")
            found[name] = value
        return found

    def add_relation(self, entry: Any) -> None:
        description, shared = self.description, _for_edges(self.options)
        own = self._values(entry, "an entry of `edges`", (*EDGE_KEYS, "name", "predict"))
        name, predict = own.pop("name", DEFAULT_NAME), own.pop("predict", False)
        if predict and description.predict:
            raise self.error(entry, f"{description.predict} has `predict: true` too. Keep one.")
        if "edge_label" in own:
            shared["split_by"] = self.options.split_by
        with self._at(entry):
            relation = description.add_relation(Entry.of(shared, own), name)
        if predict:
            description.predict = relation

    def add_references(self, name: str, entry: Any) -> None:
        keys = self.mapping(entry, f"the type {name!r}")
        for column, node in self.mapping(keys.get("references"), "`references`").items():
            with self._at(node):
                if "features" not in keys or node.id != "scalar" or _is_null(node):
                    raise ValueError("`references` maps columns of the type's `features` to types.")
                self.description.add_reference((name, column, node.value))

    def add_type(self, name: str, entry: Any) -> None:
        nodes, types = self.description.nodes, self.description.types()
        own = self._values(entry, f"the type {name!r}", (*NODE_KEYS, "time_column", "references"))
        labelled = [other for other, given in nodes.items() if given.options.labels]
        with self._at(entry):
            if name not in types:
                raise ValueError(
                    f"no relation has the type {name!r} as `source_type` or `target_type`. The "
                    f"types are {', '.join(types)}.{_did_you_mean(name, types)}"
                )
            if "labels" in own and labelled:
                raise ValueError(
                    f"both {labelled[0]!r} and {name!r} have `labels`, but a model predicts one "
                    "type. Keep the labels of one."
                )
            shared = _for_nodes(self.options)
            if "labels" not in own:
                shared["split_by"] = None
            if own:
                nodes[name] = Entry.of(shared, own)

    @contextmanager
    def _at(self, node: Any) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self.error(node, str(error)) from None

    def _values(self, entry: Any, what: str, keys: tuple[str, ...]) -> dict[str, Any]:
        given = self.mapping(entry, what, tuple(key for key in keys if key not in SHARED)).items()
        return {k: self._value(k, node) for k, node in given if not _is_null(node) and k in _TYPES}

    def _value(self, key: str, node: Any) -> Any:
        many = "nargs" in _TYPES[key]
        if many and node.id == "sequence" and all(item.id == "scalar" for item in node.value):
            return [item.value for item in node.value]
        if node.id != "scalar":
            raise self.error(node, f"`{key}` takes one value{', or a list' if many else ''}.")
        if _TYPES[key]["type"] is bool:
            if node.value.lower() not in _TRUTHS:
                raise self.error(node, f"`{key}` is {node.value!r}, but must be true or false.")
            return _TRUTHS[node.value.lower()]
        if key not in FILES:
            return node.value
        path = self.path.parent / os.path.expanduser(node.value)
        if not path.exists():
            raise self.error(
                node,
                f"`{key}` names {path}, which does not exist. Paths are relative to this file.",
            )
        return path


def _is_null(node: Any) -> bool:
    return node.tag.endswith(":null")


def _did_you_mean(name: str, names: Any) -> str:
    near = difflib.get_close_matches(name, names, 1)
    return f" Is {near[0]!r} meant?" if near else ""
