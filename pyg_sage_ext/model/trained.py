"""A trained model: predictions and embeddings for any graph, and the model file."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.data.graph import Graph
from pyg_sage_ext.data.randomness import seeded
from pyg_sage_ext.data.schema import Schema, positions_of
from pyg_sage_ext.model.archive import read_archive, write_archive
from pyg_sage_ext.model.inference import Scorer
from pyg_sage_ext.model.network import Network
from pyg_sage_ext.nn.model import GraphSAGE
from pyg_sage_ext.ops.features import check_range
from pyg_sage_ext.train.ranks import Ranks
from pyg_sage_ext.train.settings import Settings

Nodes = Tensor | Sequence[str] | Sequence[int] | None
Folder = str | os.PathLike[str] | None

_CHUNK_ROWS = 1 << 14


@dataclass(frozen=True, eq=False)
class Prediction:
    """One row of `probabilities` for each of `ids`, and one column for each of `classes`."""

    ids: Sequence[Any] = field(repr=False)
    probabilities: Tensor
    classes: list[Any]
    multilabel: bool

    @property
    def labels(self) -> list[Any]:
        """Each node's likeliest class or, if multi-label, its list of classes above 0.5."""
        if not self.multilabel:
            return [self.classes[column] for column in self.probabilities.argmax(1).tolist()]
        chosen = (self.probabilities > 0.5).numpy()
        return [[self.classes[column] for column in row.nonzero()[0]] for row in chosen]


class TrainedModel:
    """What `fit` returns and `TrainedModel.load` reads.

    Attributes:
        model: The `GraphSAGE` module. Move it to predict on another device.
        report: The scores, baselines, history and settings of training, as plain JSON values.
    """

    def __init__(self, network: Network, report: dict[str, Any], writes: bool = True) -> None:
        self._network, self._schema, self._writes = network, network.schema, writes
        self.report = report

    @property
    def model(self) -> GraphSAGE:
        return self._network.model

    def predict(self, data: Data, nodes: Nodes = None, *, scratch: Folder = None) -> Prediction:
        """Classify nodes, old or new, from all their neighbours.

        Args:
            data: The training graph or any other with the same features. Labels are not read.
            nodes: Ids from ``data.node_ids``, or a tensor of positions, or a mask. Only their
                neighbourhoods are computed. By default, all nodes.
            scratch: A folder in which activations and the result live, in place of memory.

        Returns:
            An object with ``ids``, ``labels``, ``probabilities`` (``[nodes, classes]``, on the
            CPU) and ``classes``, in the order asked.
        """
        classes, multilabel = self._schema.classes, self._schema.multilabel
        if classes is None:
            raise ValueError("The model was trained without labels, so it can only embed.")
        scorer, probe = self._scorer(scratch), self._network.probe
        out, positions = self._infer(data, nodes, scorer, embed=probe is not None)
        probabilities = out if probe is None else scorer.matrix(len(out), len(classes), out.dtype)
        for rows, into in zip(
            out.split(_CHUNK_ROWS), probabilities.split(_CHUNK_ROWS), strict=True
        ):
            logits = self._network.logits(rows)
            into.copy_(logits.sigmoid() if multilabel else logits.softmax(1))
        ids = data.node_ids if "node_ids" in data else range(len(out))
        if positions is not None:
            ids = [ids[p] for p in positions.tolist()] if "node_ids" in data else positions.tolist()
        return Prediction(ids, probabilities, list(classes), multilabel)

    def embed(self, data: Data, nodes: Nodes = None, *, scratch: Folder = None) -> Tensor:
        """Embeddings ``[nodes, hidden_channels]`` on the CPU. The arguments are `predict`'s.

        A supervised model's embedding is what its last, classifying layer reads.
        """
        return self._infer(data, nodes, self._scorer(scratch), embed=True)[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file, atomically. Of the ranks that trained it, only the first writes."""
        if self._writes:
            header = {
                "settings": self._network.settings.of_model(),
                "schema": asdict(self._schema),
                "report": self.report,
            }
            write_archive(path, "model", header, self._network.state_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "TrainedModel":
        """Read a model file onto the CPU. Nothing in the file is ever run as code."""
        header, tensors = read_archive(path, "model")
        try:
            with seeded(0):  # Building draws weights, which must not move the caller's generator.
                network = Network(Settings(**header["settings"]), Schema(**header["schema"]))
            network.load_state_dict(tensors)
            return cls(network.eval(), header["report"])
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"{path} does not match the model it describes: {cause}") from error

    def __repr__(self) -> str:
        metric, test = self.report["metric"], self.report["test"]
        score = "" if test is None else f", test {metric} {test:.3f}"
        return f"TrainedModel({self._network.settings.variant}{score})"

    def _scorer(self, scratch: Folder) -> Scorer:
        return Scorer(Ranks(self._network.device), scratch)

    def _infer(
        self, data: Data, nodes: Nodes, scorer: Scorer, embed: bool
    ) -> tuple[Tensor, Tensor | None]:
        graph = Graph.of(data)
        self._schema.check(data)
        positions = None if nodes is None else _positions(nodes, data, graph.num_nodes)
        view = self._network.view(data, graph)
        return scorer(self._network, view, positions, embed=embed), positions


def _positions(nodes: Any, data: Data, num_nodes: int) -> Tensor:
    """The checked int64 positions of a user's `nodes`."""
    ids = data.node_ids if "node_ids" in data else None
    if isinstance(nodes, Tensor):
        return _checked(nodes.cpu(), num_nodes)
    if isinstance(nodes, str | bytes) or not hasattr(nodes, "__iter__"):
        raise TypeError(f"nodes must be a list or a tensor, not {nodes!r}.")
    nodes = list(nodes)
    if all(isinstance(node, str) for node in nodes):
        if ids is None and nodes:
            raise ValueError("The graph has no node_ids, so give nodes as positions, not as text.")
        return positions_of(nodes, () if ids is None else ids, "is not in the graph.")
    numbers = np.array(nodes)
    if numbers.dtype.kind not in "bi":
        raise TypeError(f"nodes must be all ids (text) or all positions, not {nodes[:3]}.")
    if ids is not None and numbers.dtype.kind == "i":
        # Where a number could be an id as well as a position, a guess might score the wrong node.
        for node in numbers.ravel().tolist():
            if not 0 <= node < num_nodes or str(ids[node]) != str(node):
                raise ValueError(
                    f"Node {node} could be an id or a position. Give ids as text, such as "
                    f"'{node}', or positions as a tensor."
                )
    return _checked(torch.from_numpy(numbers), num_nodes)


def _checked(nodes: Tensor, num_nodes: int) -> Tensor:
    if nodes.dtype == torch.bool and nodes.shape == (num_nodes,):
        return nodes.nonzero().view(-1)
    if nodes.dim() != 1 or nodes.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            f"nodes must be a list of positions or a mask of {num_nodes} nodes, but is "
            f"{nodes.dtype} of shape {list(nodes.shape)}."
        )
    check_range("nodes[{}]", nodes, num_nodes, "the graph")
    return nodes.long()
