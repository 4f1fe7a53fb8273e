"""The model file: a network, its settings and its report."""

import os
from dataclasses import fields
from typing import Any

from torch import Tensor

from pyg_sage_ext.graph.memory import check_fits
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.model.architecture import Architecture
from pyg_sage_ext.model.archive import packed, read_archive, unpacked, write_archive
from pyg_sage_ext.model.migrations import version1
from pyg_sage_ext.model.network import Network
from pyg_sage_ext.tasks.registry import HEADS

Path = str | os.PathLike[str]


def write_model(path: Path, network: Network, report: dict[str, Any]) -> None:
    tensors = dict(network.state_dict())
    header = {
        "architecture": vars(network.architecture),
        "schema": packed(network.schema.state(), "schema", tensors),
        "head": packed({"kind": network.head.kind, **network.head.arguments()}, "head", tensors),
        "report": report,
    }
    write_archive(path, "model", header, tensors)


def read_model(path: Path) -> tuple[Network, dict[str, Any], int]:
    """The network, the report and the version of the file."""
    version, header, tensors = read_archive(path, "model")
    try:
        if version == 1:
            header, tensors = version1.header(**header), version1.renamed(tensors)
        return network_of(header, tensors), header["report"], version
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} does not match the model it describes: {cause}") from error


def network_of(header: dict[str, Any], tensors: dict[str, Tensor]) -> Network:
    schema = Schema.from_state(**unpacked(header["schema"], tensors))
    arguments = unpacked(header["head"], tensors)
    head = HEADS[arguments.pop("kind")](**arguments)
    architecture = Architecture(*(header["architecture"][f.name] for f in fields(Architecture)))
    weights = architecture.count_weights(schema, head)
    check_fits(4 * weights, f"A model of {weights:,} weights", "Use a larger machine.")
    network = Network(architecture, schema, head, key=0)
    network.load_state_dict(tensors)
    return network.eval()
