"""Our modules beside PyG's, and a way to see which path a call takes."""

import contextlib
import copy
import sys
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.typing import WITH_TORCH_SPARSE

import pyg_sage_ext as ext
from pyg_sage_ext.kernels.numba import launchers
from pyg_sage_ext.nn.layer import Layer
from pyg_sage_ext.nn.recipes import VARIANTS
from tests.nn.common import KERNEL_VARIANTS, assert_same

FUSED, PROPAGATE = "fused", "propagate"
_AGGREGATORS = ["reduce_rows", "reduce_edges", "lstm_forward"]
each_variant = pytest.mark.parametrize("variant", VARIANTS)
each_kernel_variant = pytest.mark.parametrize("variant", KERNEL_VARIANTS)
needs_torch_sparse = pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="needs torch-sparse")


def slow(*values):
    """A case that takes seconds to compile, and adds little to its neighbours."""
    return pytest.param(*values, marks=pytest.mark.slow)


@contextlib.contextmanager
def takes(path):
    """Assert that our layers either run on kernels and never reach propagate, or do reach it."""
    first_step = pyg.MessagePassing._check_input
    spies = {name: mock.Mock(wraps=getattr(launchers, name)) for name in _AGGREGATORS}
    with (
        mock.patch.object(
            Layer, "_check_input", autospec=True, side_effect=first_step
        ) as propagated,
        mock.patch.multiple(launchers, **spies),
    ):
        yield
    taken = PROPAGATE if propagated.called else any(spy.called for spy in spies.values()) and FUSED
    assert taken == path, f"took {taken or 'neither path'}"


def from_both(build):
    """``build(library)`` for our library and for PyG, from the same seed and in float64."""
    modules = []
    for library in (ext, pyg):
        torch.manual_seed(1)
        modules.append(build(library).double())
    return modules


def layers(*arguments, **options):
    return from_both(lambda nn: nn.SAGEConv(*copy.deepcopy(arguments), **copy.deepcopy(options)))


def models(*arguments, **options):
    return from_both(lambda nn: nn.GraphSAGE(*arguments, **copy.deepcopy(options)))


def sequential(header, steps):
    """PyG generates a Sequential's forward only if it finds its caller by the bare file name."""
    sys.modules.setdefault("common", sys.modules[__name__])
    return pyg.Sequential(header, steps)


def joined(out):
    """A heterogeneous model's outputs as one tensor."""
    return torch.cat([out[key] for key in sorted(out)]) if isinstance(out, dict) else out


def assert_as_pyg(pair, path, *arguments, inputs=(), **options):
    """Ours takes `path`, and gives PyG's values and gradients."""
    ours, theirs = pair
    torch.manual_seed(2)
    with takes(path):
        got = joined(ours(*arguments, **options))
    torch.manual_seed(2)
    expected = joined(theirs(*arguments, **options))
    assert_same(got, expected, *([*inputs, *module.parameters()] for module in pair))


def simple_graph(sources=12, targets=12, width=5):
    """Sorted by target and without repeats, as a matrix would hold it. The last has no edges."""
    x = torch.randn(sources, width, dtype=torch.float64, requires_grad=True)
    return x, (torch.rand(targets - 1, sources) < 0.3).nonzero().t().flip(0)


def hooked(conv):
    """A copy that takes the propagate path."""
    conv = copy.deepcopy(conv)
    conv.register_propagate_forward_hook(lambda *_: None)
    return conv
