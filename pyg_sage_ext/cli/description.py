"""A saved model in words and in JSON, for `pyg-sage info`."""

import textwrap
from typing import Any

from pyg_sage_ext.cli.flags import spelt
from pyg_sage_ext.graph.schema import NodeSchema
from pyg_sage_ext.io.messages import counted, quoted
from pyg_sage_ext.model.trained import TrainedModel
from pyg_sage_ext.train.settings import Settings

_NO_JSON = ("encoder", "offset", "structure", "projected")


def model_lines(trained: TrainedModel) -> list[str]:
    network, settings = trained._network, trained.report["settings"]
    schema, head = network.schema, network.head.arguments()
    size = sum(parameter.numel() for parameter in network.parameters())
    facts = [
        (
            "Model",
            f"GraphSAGE ({settings['variant']}), {counted(settings['num_layers'], 'layer')} "
            f"of width {settings['hidden_channels']}, {counted(size, 'parameter')}",
        )
    ]
    for kind, node in schema.nodes.items():
        facts.append(("Inputs", ("" if kind is None else f"{kind}: ") + _inputs(node)))
    for name, unit in schema.relations.items():
        edges = {None: "as given", True: "directed", False: "undirected"}[schema.directed]
        edges = edges if name is None else " -> ".join(name)
        facts.append(("Edges", edges + ("" if unit is None else ", weighted")))
    if timing := schema.timing:
        what = " -> ".join(timing.pairs.relation or ["edges"]) if timing.pairs else "nodes"
        facts.append(("Predicts", what + ", each as of its time" * timing.has_times))
    for name, encoder in (schema.edge_encoders or {}).items():
        facts.append(("Inputs", f"{' -> '.join(name or ['edges'])}: {quoted([*encoder.kinds])}"))
    if "names" in head:
        names = quoted(head["names"], 20) + ", any number to a node" * head.get("multilabel", 0)
        facts.append(("Classes" if "multilabel" in head else "Targets", names))
    elif "relation" in head:
        facts.append(("Predicts", " -> ".join(head["relation"] or ["links"])))
    elif network.head.kind == "embedding":
        facts.append(("Classes", "none, so it only embeds"))
    if flags := {k: v for k, v in schema.read_options.items() if k != "tables"}:
        facts.append(("Read with", spelt(flags)))
    facts.append(("Settings", spelt({k: v for k, v in settings.items() if not _is_unset(k, v)})))
    return [
        textwrap.fill(
            text,
            100,
            initial_indent=f"{name:<10}",
            subsequent_indent=" " * 10,
            break_on_hyphens=False,
        )
        for name, text in facts
    ]


def schema_json(trained: TrainedModel) -> dict[str, Any]:
    """One node type's keys stand at the top, and several types' under "nodes"."""
    schema, head = trained._network.schema, trained._network.head.arguments()
    node_type = trained._network.head.node_type
    nodes = {
        kind: {key: value for key, value in vars(node).items() if key not in _NO_JSON}
        | ({"columns": node.encoder.kinds} if node.encoder else {})
        | {"feature_names": _names(node)}
        for kind, node in schema.nodes.items()
    }
    typed = {"nodes": nodes, "relations": list(schema.relations), "node_type": node_type}
    return nodes.get(None, typed) | {
        "classes": head["names"] if "multilabel" in head else None,
        "multilabel": head.get("multilabel", False),
        "targets": None if "multilabel" in head else head.get("names"),
        "directed": schema.directed,
        "weighted": any(unit is not None for unit in schema.relations.values()),
        "read_options": schema.read_options,
    }


def _names(node: NodeSchema) -> list[str] | None:
    return list(node.encoder.kinds) if node.encoder else node.feature_names


def _inputs(node: NodeSchema) -> str:
    if names := _names(node):
        text = f"{counted(len(names), 'feature')}: {quoted(names)}"
    else:
        text = {
            "degree": "no features (it uses degrees)",
            "constant": "no features (it uses the neighbours')",
            "table": f"no features (it has a row for each of {node.table_rows:,} known nodes)",
        }.get(node.inputs, counted(node.num_features, "feature"))
    text += "; standardized" if node.standardized else ""
    if structure := node.structure:
        text += "; its numbers of edges" if structure.counted else ""
        text += f"; the ids of {counted(len(structure.nodes), 'node')}" * bool(len(structure.nodes))
    return text


def _is_unset(name: str, value: Any) -> bool:
    """A switch that is off by default has no flag that turns it off."""
    return value is None or value is getattr(Settings, name, None) is False
