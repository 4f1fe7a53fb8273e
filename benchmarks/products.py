"""The matrix products of a training step, and how long they take with nothing else to do."""

from typing import NamedTuple

import torch
from torch_geometric.data import Data

from benchmarks.timing import Call, measure
from benchmarks.workloads import Workload


class Product(NamedTuple):
    """``[rows, inner] @ [inner, columns]``."""

    rows: int
    inner: int
    columns: int

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.inner * self.columns


def linear(rows: int, inputs: int, outputs: int, differentiated: int) -> list[Product]:
    """A linear map, its weight's gradient, and that of `differentiated` input columns."""
    products = [Product(rows, inputs, outputs), Product(outputs, rows, inputs)]
    return products + [Product(rows, outputs, differentiated)] * (differentiated > 0)


def step_products(workload: Workload, variant: str, batch: Data) -> list[Product]:
    """The dense products of a step that computes only the rows that the next layer reads."""
    depth, products = len(workload.fan_out), []
    for layer, (inputs, outputs) in enumerate(workload.layer_widths()):
        targets = sum(batch.num_sampled_nodes[: depth - layer])
        sources = sum(batch.num_sampled_nodes[: depth - layer + 1])
        hidden = inputs if layer else 0  # the features need no gradient
        if variant == "gcn":
            products += linear(targets, inputs, outputs, hidden)
            continue
        learnt = hidden if variant == "mean" else inputs
        products += linear(targets, 2 * inputs, outputs, hidden + learnt)
        if variant in ("meanpool", "maxpool"):
            products += linear(sources, inputs, inputs, hidden)
        if variant == "lstm":
            later_edges = sum(batch.num_sampled_edges[: depth - layer]) - targets
            products += linear(sources, inputs, 4 * inputs, hidden)
            products += linear(later_edges, inputs, 4 * inputs, inputs)
    return products


def engines(product: Product) -> dict[str, Call]:
    """Each way that torch has of computing `product`, on operands that are laid out for it."""
    left = torch.full((product.rows, product.inner), 0.5)
    right = torch.full((product.columns, product.inner), 0.5)
    out = torch.empty(product.rows, product.columns)
    calls: dict[str, Call] = {"torch.mm": lambda: torch.mm(left, right.T, out=out)}
    if torch.backends.mkldnn.is_available():
        operands = left.to_mkldnn(), right.to_mkldnn()
        calls["oneDNN"] = lambda: torch.nn.functional.linear(*operands)
    return calls


def alone(products: list[Product]) -> Call:
    """A call that computes `products`, each with the engine that is quickest at it."""
    calls = []
    for product in products:
        choices = engines(product)
        times = measure(choices, 0.01)
        calls.append(choices[min(times, key=lambda engine: min(times[engine]))])

    def call() -> None:
        for each in calls:
            each()

    return call
