"""How a model's variant and recipe decide its layers."""

from typing import Any

from pyg_sage_ext.nn.gcn_conv import GCNSAGEConv
from pyg_sage_ext.nn.layer import Channels, Layer
from pyg_sage_ext.nn.lstm_conv import LSTMSAGEConv
from pyg_sage_ext.nn.pool_conv import MaxPoolSAGEConv, MeanPoolSAGEConv
from pyg_sage_ext.nn.sage_conv import SAGEConv

VARIANTS: dict[str, type[Layer]] = {
    "mean": SAGEConv,
    "gcn": GCNSAGEConv,
    "meanpool": MeanPoolSAGEConv,
    "maxpool": MaxPoolSAGEConv,
    "lstm": LSTMSAGEConv,
}
# The layer arguments that each recipe sets, and that a user therefore cannot.
RECIPES = {"pyg": (), "paper": ("normalize",), "authors": ("normalize", "bias", "root_weight")}
_AUTHORS_WIDTHS = {
    "meanpool": {"pool_channels": 512},
    "maxpool": {"pool_channels": 512},
    "lstm": {"lstm_channels": 128},
}


def check_choices(variant: str, recipe: str, options: dict[str, Any]) -> None:
    if variant not in VARIANTS:
        raise ValueError(f"Unknown variant {variant!r}. Choose one of: {', '.join(VARIANTS)}.")
    if recipe not in RECIPES:
        raise ValueError(f"Unknown recipe {recipe!r}. Choose one of: {', '.join(RECIPES)}.")
    if variant != "mean" and "aggr" in options:
        raise ValueError(f"aggr goes with variant='mean' only: {variant!r} has its own.")
    for name in RECIPES[recipe]:
        if name in options:
            raise ValueError(f"recipe={recipe!r} decides {name}, so it cannot be given too.")


def build_layer(
    variant: str, recipe: str, in_channels: Channels, out_channels: int, options: dict[str, Any]
) -> Layer:
    kind = VARIANTS[variant]
    if recipe == "pyg":
        return kind(in_channels, out_channels, **options)
    if recipe == "paper":
        return kind(in_channels, out_channels, normalize=True, **options)
    halves = variant != "gcn"
    if halves and out_channels % 2:
        raise ValueError(
            f"recipe='authors' joins two halves, so hidden_channels cannot be {out_channels}."
        )
    options = {**_AUTHORS_WIDTHS.get(variant, {}), **options}
    layer = kind(in_channels, out_channels // 2 if halves else out_channels, bias=False, **options)
    layer._sage_halves, layer.out_channels = halves, out_channels
    for linear in layer.children():
        use_glorot(linear)
    return layer


def use_glorot(linear: Any) -> None:
    if hasattr(linear, "weight_initializer"):
        linear.weight_initializer, linear.bias_initializer = "glorot", "zeros"
        linear.reset_parameters()
