"""GraphSAGE for several node types, as `fit` trains it."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import ModuleDict, ModuleList

from pyg_sage_ext.nn.recipes import build_layer, check_choices
from pyg_sage_ext.nn.stages import Stack, Stage, TailModules
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends


class TypedGraphSAGE(torch.nn.Module):
    """A layer per relation and depth, summed for each node type, with ReLU and dropout between.

    Training runs it through `run_minibatch` and `infer_typed`. Modules are named by their type's
    position in `in_channels` or `edge_types`, since users' names may hold any character.

    Args:
        in_channels: The width of each node type's features.
        seed_types: The types whose outputs are read. Layers that cannot reach them are not built.
        weight_units: What `forward` divides each weighted relation's weights by.
        edge_dims: The width of each relation's edge features. A relation without an entry has none.
        options: Arguments of each layer.
    """

    weight_units: Mapping[EdgeType, float | None] = MappingProxyType({})
    edge_dims: Mapping[EdgeType, int] = MappingProxyType({})

    def __init__(
        self,
        in_channels: dict[NodeType, int],
        edge_types: Iterable[EdgeType],
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        dropout: float = 0.0,
        variant: str = "mean",
        layer_norm: bool = False,
        seed_types: Iterable[NodeType] | None = None,
        weight_units: Mapping[EdgeType, float | None] | None = None,
        edge_dims: Mapping[EdgeType, int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        check_choices(variant, "pyg", options)
        self.node_types, self.edge_types = list(in_channels), list(edge_types)
        self.num_layers, self.out_channels = num_layers, out_channels or hidden_channels
        self.weight_units = dict(weight_units or {})
        self.edge_dims = {name: width for name, width in (edge_dims or {}).items() if width}
        self.act, self.dropout = torch.nn.ReLU(), torch.nn.Dropout(dropout)
        self.convs, self.linears, self.norms = ModuleList(), ModuleList(), ModuleList()

        computed = [set(self.node_types if seed_types is None else seed_types)]
        while len(computed) < num_layers:
            read = {ends(name)[0] for name in self.edge_types if ends(name)[1] in computed[0]}
            computed.insert(0, computed[0] | read)
        reached, widths = {ends(name)[1] for name in self.edge_types}, dict(in_channels)
        for index, kinds in enumerate(computed):
            is_last = index == num_layers - 1
            width = self.out_channels if is_last else hidden_channels
            convs, linears, norms = ModuleDict(), ModuleDict(), ModuleDict()
            for place, name in enumerate(self.edge_types):
                source, target = ends(name)
                if target in kinds:
                    pair = widths[source], widths[target]
                    own = {"edge_dim": self.edge_dims[name]} if name in self.edge_dims else {}
                    convs[str(place)] = build_layer(variant, "pyg", pair, width, options | own)
            for place, kind in enumerate(self.node_types):
                if kind in kinds - reached:
                    linears[str(place)] = torch.nn.Linear(widths[kind], width)
                if kind in kinds and not is_last:
                    norm = torch.nn.LayerNorm(width) if layer_norm else torch.nn.Identity()
                    norms[str(place)] = norm
            self.convs.append(convs)
            self.linears.append(linears)
            self.norms.append(norms)
            widths = dict.fromkeys(kinds, width)

    def forward(
        self,
        x_dict: Mapping[NodeType, Tensor],
        edge_index_dict: Mapping[EdgeType, Tensor],
        edge_weight_dict: Mapping[EdgeType, Tensor] | None = None,
        edge_attr_dict: Mapping[EdgeType, Tensor] | None = None,
    ) -> dict[NodeType, Tensor]:
        """The outputs of the seed types, from all edges. A relation ``rev_NAME`` that is not given
        has the edges of ``NAME`` turned round, and its features too unless it has its own.
        Weights are the graph's own."""
        x = dict(x_dict)
        given = edge_index_dict, edge_weight_dict or {}, edge_attr_dict or {}
        edges = {name: self._edges(name, *given) for name in self.edge_types}
        for stage in self._sage_stack().stages:
            out = {kind: linear(x[kind]) for kind, linear in stage.linears.items()}
            for name, conv in stage.convs.items():
                (source, target), (index, weight, edge_attr) = ends(name), edges[name]
                part = conv((x[source], x[target]), index, edge_weight=weight, edge_attr=edge_attr)
                out[target] = out[target] + part if target in out else part
            for kind, after in stage.after.items():
                out[kind] = self.dropout(self.act(after.norm(out[kind])))
            x = out
        return x

    def _edges(
        self,
        name: Any,
        indices: Mapping[EdgeType, Tensor],
        weights: Mapping[EdgeType, Tensor],
        features: Mapping[EdgeType, Tensor],
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        given = name if name in indices else (name[2], name[1].removeprefix("rev_"), name[0])
        if name not in indices and not (name[1].startswith("rev_") and given in indices):
            raise ValueError(f"edge_index_dict lacks the relation {name}.")
        index = indices[given] if given == name else indices[given].flip(0)
        edge_attr = features.get(name, features.get(given)) if name in self.edge_dims else None
        if edge_attr is None and name in self.edge_dims:
            raise ValueError(f"The model was trained with features for {given}. Give them too.")
        if (unit := self.weight_units.get(name)) is None:
            return index, weights.get(given), edge_attr
        if given not in weights:
            raise ValueError(f"The model was trained with weights for {given}. Give them too.")
        return index, weights[given] / unit, edge_attr

    def _sage_stack(self) -> Stack:
        def named(modules: Any, names: list[Any]) -> dict[Any, Any]:
            return {names[int(place)]: module for place, module in modules.items()}

        stages = []
        for convs, linears, norms in zip(self.convs, self.linears, self.norms, strict=True):
            by_type = named(norms, self.node_types)
            after = {
                kind: TailModules(norm, self.act, self.dropout) for kind, norm in by_type.items()
            }
            stages.append(
                Stage(named(convs, self.edge_types), after, named(linears, self.node_types))
            )
        return Stack(stages, _last, _last, jumps=False)


def _last(out: Tensor, *_: Any) -> Tensor:
    return out
