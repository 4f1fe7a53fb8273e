"""The file format of the GraphSAGE authors' code."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, to_undirected

from pyg_sage_ext.io.sources.matrix import read_matrix


def graphsage_files(prefix: str | os.PathLike[str]) -> list[Path]:
    parts = ("G.json", "id_map.json", "class_map.json", "feats.npy")
    return [Path(f"{os.fspath(prefix)}-{part}") for part in parts]


def read_graphsage(prefix: str | os.PathLike[str], link_ends: str | None = None) -> Data:
    """Reads ``prefix`` + ``-G.json``, ``-id_map.json``, ``-class_map.json`` and ``-feats.npy``.

    The last two are optional. Nodes take the order of the id map's rows. Those absent from the
    class map are unlabelled, and those without ``val`` and ``test`` flags are in no split.
    `link_ends` says whether a link names its nodes by their "positions" or by their "ids".
    """
    graph_file, id_file, class_file, feature_file = graphsage_files(prefix)
    graph, id_map = _read_object(graph_file), _read_object(id_file)
    try:
        ids = [str(node["id"]) for node in graph["nodes"]]
        links = graph["links" if "links" in graph else "edges"]  # As NetworkX 3.6 calls them.
        ends = [[link[end] for link in links] for end in ("source", "target")]
    except (KeyError, TypeError) as error:
        raise ValueError(
            f'{graph_file} must hold "nodes", each with an "id", and "links", each with a '
            f'"source" and a "target" ({error!r}).'
        ) from error

    rows = _feature_rows(ids, id_map, id_file)
    order = np.argsort(rows)
    position = torch.from_numpy(np.argsort(order))
    data = Data(num_nodes=len(ids))
    data.node_ids = [ids[index] for index in order]
    data.directed = bool(graph.get("directed", False))
    tidy = coalesce if data.directed else to_undirected
    reading = link_ends or (None if "links" in graph else "ids")
    data.edge_index = tidy(position[_link_ends(ends, ids, reading, graph_file)], num_nodes=len(ids))
    data.read_options = {"link_ends": link_ends} if link_ends else {}

    flags = [(node.get("val"), node.get("test")) for node in (graph["nodes"][i] for i in order)]
    if any(val or test for val, test in flags):
        data.train_mask = torch.tensor([None not in pair and not any(pair) for pair in flags])
        data.val_mask = torch.tensor([bool(val) and not test for val, test in flags])
        data.test_mask = torch.tensor([bool(test) for _, test in flags])
    if feature_file.exists():
        data.x = _features(feature_file, rows[order])
    if class_file.exists():
        data.y, data.class_names = _labels(class_file, data.node_ids)
    return data


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def _feature_rows(ids: list[str], id_map: dict[str, Any], path: Path) -> np.ndarray:
    owners: dict[int, str] = {}
    for node in ids:
        row = id_map.get(node)
        if not isinstance(row, int) or not 0 <= row < 2**63:
            raise ValueError(f"{path} must give node {node!r} a row number, but gives {row!r}.")
        if row in owners:
            raise ValueError(f"{path} gives row {row} to both {owners[row]!r} and {node!r}.")
        owners[row] = node
    return np.array(list(owners), dtype=np.int64)


def _link_ends(ends: list[list[Any]], ids: list[str], reading: str | None, path: Path) -> Tensor:
    """NetworkX 1 wrote an end as a position in the list of nodes, and later versions as an id."""
    flat, places = ends[0] + ends[1], {node: place for place, node in enumerate(ids)}
    readings = {
        "positions": [end if isinstance(end, int) and 0 <= end < len(ids) else -1 for end in flat],
        "ids": [places.get(str(end), -1) for end in flat],
    }
    possible = [name for name, found in readings.items() if -1 not in found]
    if reading is None and len(possible) == 2 and readings["positions"] != readings["ids"]:
        raise ValueError(
            f"{path}: the ends of links may be positions in the list of nodes, as NetworkX 1 wrote "
            "them, or ids, as later versions do, and the two give different graphs. Say which with "
            "--link-ends positions or --link-ends ids."
        )
    reading = reading or (possible or ["positions"])[0]
    if reading not in possible:
        valid = f"positions in the list of nodes (0 to {len(ids) - 1})"
        raise ValueError(
            f"{path}: a link ends at {flat[readings[reading].index(-1)]!r}, but the ends must all "
            f"be {valid} or all be ids of nodes, as --link-ends says."
        )
    return torch.tensor(readings[reading], dtype=torch.int64).view(2, -1)


def _features(path: Path, rows: np.ndarray) -> Tensor:
    matrix = read_matrix(path)
    if len(matrix) <= rows.max(initial=-1):
        raise ValueError(
            f"{path} has shape {tuple(matrix.shape)}, but the id map needs a matrix of "
            f"{rows.max(initial=-1) + 1} rows or more."
        )
    return matrix[torch.from_numpy(rows)].float()


def _labels(path: Path, ids: list[str]) -> tuple[Tensor, list[str]]:
    classes = _read_object(path)
    known = {row: classes[node] for row, node in enumerate(ids) if classes.get(node) is not None}
    if not known:
        raise ValueError(f"{path} gives a class to none of the graph's nodes.")
    first = next(iter(known.values()))
    many = isinstance(first, list)
    for row, label in known.items():
        if many:
            valid = isinstance(label, list) and len(label) == len(first)
            valid = valid and label.count(0) + label.count(1) == len(label)
        else:
            valid = isinstance(label, int) and label >= 0
        if not valid:
            expected = f"a list of {len(first)} zeros and ones" if many else "a class number"
            raise ValueError(f"{path} must give node {ids[row]!r} {expected}, but gives {label!r}.")

    if many:
        y = torch.full((len(ids), len(first)), -1)
        y[list(known)] = torch.tensor(list(known.values()), dtype=torch.int64)
        return y, [str(column) for column in range(len(first))]
    numbers = {label: number for number, label in enumerate(sorted(set(known.values())))}
    y = torch.full((len(ids),), -1)
    y[list(known)] = torch.tensor([numbers[label] for label in known.values()])
    return y, [str(label) for label in numbers]
