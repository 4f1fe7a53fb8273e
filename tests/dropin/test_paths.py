"""`takes` stands behind every claim about a path, so it must be able to fail."""

import pytest
import torch

from pyg_sage_ext import use_backend
from tests.dropin.common import FUSED, PROPAGATE, each_variant, hooked, layers, simple_graph, takes
from tests.nn.common import layer


@each_variant
@pytest.mark.usefixtures("both_kernels")
def test_each_kernel_is_seen_and_so_is_propagate(variant):
    graph, conv = simple_graph(), layer(variant, 5, 4)
    for module, path, other in (conv, FUSED, PROPAGATE), (hooked(conv), PROPAGATE, FUSED):
        with pytest.raises(AssertionError, match=f"took {path}"), takes(other):
            module(*graph)


def test_one_call_through_propagate_spoils_a_fused_run():
    graph, conv = simple_graph(), layer("mean", 5, 4)
    with pytest.raises(AssertionError, match="took propagate"), takes(FUSED):
        torch.add(conv(*graph), hooked(conv)(*graph))


@pytest.mark.parametrize("path", [FUSED, PROPAGATE])
def test_pygs_layer_and_the_oracle_count_as_neither_path(path):
    graph, pair = simple_graph(), layers(5, 4)
    for conv, backend in zip(pair, ["scatter", "auto"], strict=True):
        with pytest.raises(AssertionError, match="neither"), takes(path), use_backend(backend):
            conv(*graph)
