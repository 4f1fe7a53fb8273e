"""The GraphSAGE model that some settings, a schema and a task's head call for."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.model.weighted import WeightedGraphSAGE
from pyg_sage_ext.nn.model import GraphSAGE
from pyg_sage_ext.nn.typed_model import TypedGraphSAGE
from pyg_sage_ext.ops.blocks import ends
from pyg_sage_ext.tasks.task import Head

Model = GraphSAGE | TypedGraphSAGE

_INNER_WIDTHS = {"meanpool": "pool_channels", "maxpool": "pool_channels", "lstm": "lstm_channels"}


@dataclass(frozen=True)
class Architecture:
    """The settings of `fit` that shape the model."""

    variant: str
    recipe: str
    hidden_channels: int
    num_layers: int
    layer_norm: bool
    dropout: float
    linear_head: bool

    def count_weights(self, schema: Schema, head: Head) -> int:
        """Of the model and the node tables, without taking memory for any."""
        with torch.device("meta"):
            model = self.build(schema, head)
        tables = sum(
            node.table_rows * node.width + node.row_width * node.num_features
            for node in schema.nodes.values()
        )
        return tables + sum(weight.numel() for weight in model.parameters())

    def build(self, schema: Schema, head: Head) -> Model:
        options: dict[str, Any] = {"dropout": self.dropout, "variant": self.variant}
        if self.variant in _INNER_WIDTHS and self.recipe != "authors":
            # By default these are as wide as the input, which may be a whole vocabulary.
            options[_INNER_WIDTHS[self.variant]] = self.hidden_channels
        build = (
            self._for_one_type
            if list(schema.relations) == [None] and not schema.timing
            else self._for_several_types
        )
        model = build(schema, head, options)
        if head.linear:
            model.act = torch.nn.Identity()
        if (start := head.first_outputs()) is not None and not schema.timing:
            with torch.no_grad():
                _output_bias(model).add_(start)
        return model

    def _for_one_type(self, schema: Schema, head: Head, options: dict[str, Any]) -> GraphSAGE:
        if self.layer_norm:
            options |= {"norm": "layer_norm", "norm_kwargs": {"mode": "node"}}
        if self.linear_head:
            options["jk"] = "last"  # PyG's name for it
        if width := schema.edge_width(None):
            options["edge_dim"] = width
        sizes = (schema.nodes[None].width, self.hidden_channels, self.num_layers)
        outputs = None if self.recipe == "paper" else head.out_channels
        unit = schema.relations[None] or 1
        make = GraphSAGE if unit == 1 else partial(WeightedGraphSAGE, unit)
        model = make(*sizes, outputs, recipe=self.recipe, **options)
        if self.recipe == "paper" and head.out_channels:
            model.classifier = torch.nn.Linear(self.hidden_channels, head.out_channels)
        return model

    def _for_several_types(
        self, schema: Schema, head: Head, options: dict[str, Any]
    ) -> TypedGraphSAGE:
        if self.recipe != "pyg":
            raise ValueError(f"The recipe {self.recipe!r} is for one node type. Drop `recipe`.")
        if self.linear_head:
            raise ValueError("`linear_head` is for one node type. Drop it.")
        if self.variant == "gcn" and len(schema.nodes) > 1:
            raise ValueError(
                "The variant 'gcn' averages a node with its neighbours, so it is for one node "
                "type. Choose another `variant`, such as mean."
            )
        widths = {kind: node.width for kind, node in schema.nodes.items()}
        edge_widths = {name: schema.edge_width(name) for name in schema.relations}
        outputs, seed_types = head.out_channels, head.seed_types
        if timing := schema.timing:  # A `Readout` follows.
            widths = {kind: width + timing.node_width(kind) for kind, width in widths.items()}
            edge_widths, outputs = (
                {name: timing.edge_width(name) for name in timing.relations},
                None,
            )
            seed_types = list(ends(timing.pairs.relation)) if timing.pairs else seed_types
        return TypedGraphSAGE(
            widths,
            list(edge_widths),
            self.hidden_channels,
            self.num_layers,
            outputs,
            edge_dims={name: width for name, width in edge_widths.items() if width},
            layer_norm=self.layer_norm,
            seed_types=seed_types,
            weight_units=schema.relations,
            **options,
        )


def _output_bias(model: Any) -> torch.Tensor:
    if isinstance(model, TypedGraphSAGE):
        last: Any = model.convs[-1] or model.linears[-1]
        layer = next(iter(last.values()))
    else:
        layer = model.classifier or getattr(model, "lin", None) or model.convs[-1]
    return getattr(layer, "lin_l", layer).bias
