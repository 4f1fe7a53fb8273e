import inspect
import subprocess
import sys

import pyg_sage_ext

PUBLIC = """GCNSAGEConv GraphSAGE LSTMSAGEConv LinkNeighborLoader MaxPoolSAGEConv MeanPoolSAGEConv
NeighborLoader NeighborSampler SAGEConv TrainedModel accelerate aggregate fit read_graph
to_blocks to_minibatch unsupervised_loss use_backend"""


def test_public_names_are_these_and_are_documented():
    assert sorted(pyg_sage_ext.__all__) == PUBLIC.split()
    for name in PUBLIC.split():
        assert inspect.cleandoc(getattr(pyg_sage_ext, name).__doc__)


def test_importing_a_layer_loads_no_compiler_and_no_file_library():
    script = """
import sys, torch_geometric.nn
before = set(sys.modules)
from pyg_sage_ext import GraphSAGE, SAGEConv
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "pyg_sage_ext" in loaded
    assert not {"duckdb", "matplotlib", "safetensors", "numba", "triton"} & set(loaded)
