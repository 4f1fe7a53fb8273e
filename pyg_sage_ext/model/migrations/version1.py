"""Format 1 in today's terms: its model files, checkpoints and pickles."""

from typing import Any

from torch import Tensor

_OF_NODES = ("inputs", "num_features", "feature_names", "standardized", "table_rows", "table_ids")


def header(settings: dict[str, Any], schema: dict[str, Any], report: dict[str, Any]) -> Any:
    """A model file's header. Edge weights were used as they came, which is a unit of 1."""
    head: dict[str, Any] = {"kind": "embedding", "node_type": None}
    if schema["classes"] is not None:
        head |= {
            "kind": "classification",
            "names": schema["classes"],
            "probe_width": settings["hidden_channels"] if settings["unsupervised"] else 0,
            "multilabel": schema["multilabel"],
        }
    state = {
        "nodes": [{"type": None, **{name: schema[name] for name in _OF_NODES}}],
        "relations": [{"type": None, "weight_unit": 1.0 if schema["weighted"] else None}],
        "directed": schema["directed"],
        "read_options": report.get("edge_columns", {}),
    }
    architecture = settings | {"linear_head": False}
    return {"architecture": architecture, "schema": state, "head": head, "report": report}


def unpickled(network: Any, report: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    """The header and the tensors of a pickled network, which `modules` opened as a plain module."""
    described = header(vars(network.settings), vars(network.schema), report)
    return described, renamed(network.state_dict())


def renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The probe now belongs to the head. In a checkpoint, names start with a group and a slash."""
    return {
        name.replace("probe", "head.probe") if name.split("/")[-1] == "probe" else name: value
        for name, value in tensors.items()
    }
