"""All that training learns, as one module: the model, and what stands before and after it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.data.features import Features, degree_features
from pyg_sage_ext.data.graph import Graph, check_fits
from pyg_sage_ext.data.schema import Schema
from pyg_sage_ext.nn.model import GraphSAGE
from pyg_sage_ext.tasks.probe import probe_logits
from pyg_sage_ext.train.settings import Settings

_BYTES_PER_WEIGHT = 16  # itself, its gradient and Adam's two moments
_INNER_WIDTHS = {"meanpool": "pool_channels", "maxpool": "pool_channels", "lstm": "lstm_channels"}


@dataclass(frozen=True)
class View:
    """A graph as a network sees it."""

    graph: Graph
    features: Features


class Network(torch.nn.Module):
    """The names in its state dict are those of the model file."""

    mean: Tensor | None
    scale: Tensor | None
    probe: Tensor | None

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__()
        self.settings, self.schema = settings, schema
        width, classes = schema.num_features, len(schema.classes or ())
        hidden, depth = settings.hidden_channels, settings.num_layers
        least = (width + classes + hidden * max(depth - 2, 0)) * hidden + schema.table_rows * width
        check_fits(
            least * _BYTES_PER_WEIGHT,
            f"Training {least:,} weights or more",
            "Lower `hidden_channels`, `num_layers` or `node_table`.",
        )
        self.model = _model(settings, schema)
        self.register_buffer("mean", torch.zeros(width) if schema.standardized else None)
        self.register_buffer("scale", torch.ones(width) if schema.standardized else None)
        probe = torch.zeros(settings.hidden_channels + 1, classes)
        self.register_buffer("probe", probe if settings.unsupervised and classes else None)
        table = torch.randn(schema.table_rows, width) / width**0.5
        self.table = torch.nn.Parameter(table) if schema.inputs == "table" else None
        self.float()

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def embedding_depth(self) -> int:
        """How many layers give the embedding. In PyG's model the last layer is the classifier."""
        classifies = self.settings.recipe == "pyg" and not self.settings.unsupervised
        return max(self.settings.num_layers - classifies, 1)

    def view(self, data: Data, graph: Graph, like: View | None = None) -> View:
        """`graph`, which is `data`'s or a part of it, with the features to read on it. `like`, an
        earlier view of `data`, lends its features unless they depend on the edges."""
        if like is not None and (like.graph is graph or self.schema.inputs != "degree"):
            return View(graph, like.features)
        if self.table is not None:
            order = self.schema.table_order(data, graph.num_nodes)
            return View(graph, Features(self.table if order is None else self.table[order]))
        features = raw_features(self.schema, data, graph)
        if self.mean is not None and self.scale is not None:
            features = features.scaled(self.mean, self.scale)
        return View(graph, features)

    def logits(self, out: Tensor) -> Tensor:
        """Class scores from the model's outputs, which are embeddings if there is a probe."""
        return out if self.probe is None else probe_logits(self.probe.to(out.device), out)

    def forward(self, batch: Data, x: Tensor | None) -> Tensor:
        return self.model.forward_batch(batch, x)


def raw_features(schema: Schema, data: Data, graph: Graph) -> Features:
    """The features before any scaling."""
    if schema.inputs == "degree":
        return degree_features(graph)
    return schema.features(data, graph.num_nodes)


def finite(out: Tensor, view: View) -> Tensor:
    if out.numel() and not torch.stack(out.aminmax()).isfinite().all():
        raise not_finite("The model's output", view)
    return out


def not_finite(what: str, view: View) -> FloatingPointError:
    """The error for a NaN or infinite `what`, with its cause."""
    if not view.features.learned and (cell := view.features.first_not_finite()):
        return FloatingPointError(f"{what} is not finite, because {cell}. Fill in that feature.")
    return FloatingPointError(
        f"{what} is not finite, though every input is: the numbers overflowed. Train with a "
        "lower `lr`, with `standardize`, or with smaller edge weights."
    )


def _model(settings: Settings, schema: Schema) -> GraphSAGE:
    classes = None if settings.unsupervised else len(schema.classes or ())
    options: dict[str, Any] = {}
    if settings.layer_norm:
        options |= {"norm": "layer_norm", "norm_kwargs": {"mode": "node"}}
    if settings.variant in _INNER_WIDTHS and settings.recipe != "authors":
        # By default these are as wide as the input, which may be a whole vocabulary.
        options[_INNER_WIDTHS[settings.variant]] = settings.hidden_channels
    model = GraphSAGE(
        schema.num_features,
        settings.hidden_channels,
        settings.num_layers,
        None if settings.recipe == "paper" else classes,
        dropout=settings.dropout,
        variant=settings.variant,
        recipe=settings.recipe,
        **options,
    )
    if settings.recipe == "paper" and classes:
        model.classifier = torch.nn.Linear(settings.hidden_channels, classes)
    return model
