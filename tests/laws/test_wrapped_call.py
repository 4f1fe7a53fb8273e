"""Law 6: the wrapped call is the plain call.

`to_minibatch` leaves the same outputs, gradients, parameters and buffers, or it refuses. The models
are drawn at random. Set RANDOM_MODELS to try more of them.
"""

import contextlib
import copy
import os
import random
import re

import pytest
import torch
from torch.utils.checkpoint import CheckpointError

import pyg_sage_ext as ext
from pyg_sage_ext.nn.deferred import chunks, dispatch, guard, memory, trace
from pyg_sage_ext.nn.deferred.errors import UntraceableError
from pyg_sage_ext.ops import dense
from tests.nn.deferred import random_models
from tests.nn.deferred.common import assert_as_plain, plain_call

pytestmark = pytest.mark.filterwarnings(
    "ignore:to_minibatch loses", "ignore:inference computes", "ignore:There exist node"
)
MODELS = int(os.environ.get("RANDOM_MODELS", 160))
GRAD_MODES = [*[contextlib.nullcontext] * 3, torch.no_grad, torch.inference_mode]


@pytest.fixture(autouse=True)
def _take_the_paths_of_large_graphs(monkeypatch):
    monkeypatch.setattr(dense, "_FEW", 0)
    monkeypatch.setattr(chunks, "BATCH_SIZE", 64)


def drawn(seed):
    """A case in which the plain call works. Every fourth has several node types."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        net, data, batch = random_models.random_case(rng, seed % 4 == 3)
        mode = rng.choice(GRAD_MODES)
        with contextlib.suppress(RuntimeError), mode():  # autograd refuses some changes in place
            out = plain_call(copy.deepcopy(net), batch)
            out = out["paper"] if isinstance(out, dict) else out
            if out.requires_grad:
                out.sum().backward()
            return rng, net, data, batch, mode


def check_training(seed):
    rng, net, data, batch, mode = drawn(seed)
    whole = [data.x_dict if seed % 4 == 3 else data.x] if rng.random() < 0.5 else []
    before = copy.deepcopy(whole)
    twin = copy.deepcopy(net)  # outside of inference mode
    with mode():
        assert_as_plain(net, batch, *whole, twin=twin)
    torch.testing.assert_close(whole, before, rtol=0, atol=0)


def check_inference(seed):
    rng, net, data, *_ = drawn(seed)
    is_typed, twin = seed % 4 == 3, copy.deepcopy(net).eval()
    nodes = rng.choice([None, torch.randint(100, (5,)), torch.randperm(200)[:150]])
    given = data.clone()
    inputs = (given.x_dict, given.edge_index_dict) if is_typed else (given.x, given.edge_index)
    torch.manual_seed(3)
    with torch.no_grad():
        expected = twin(*inputs)
    if nodes is not None:
        expected = {"paper": expected["paper"][nodes]} if is_typed else expected[nodes]
        nodes = ("paper", nodes) if is_typed else nodes
    torch.manual_seed(3)
    torch.testing.assert_close(ext.to_minibatch(net).inference(data, nodes), expected)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize("seed", range(MODELS))
def test_call_on_a_batch_is_the_plain_call(seed):
    try:
        check_training(seed)
    except UntraceableError as error:
        assert re.search("first rows have already|between its use and its gradient", str(error))
        assert "random_models.py" in str(error)


@pytest.mark.parametrize("seed", range(MODELS // 2))
def test_inference_is_the_plain_call_on_the_whole_graph(seed):
    check_inference(seed)


# What is patched, and a step that must then show the fault.
FAULTS = {
    "readers wait past a write": (guard.Guard, "_readers", lambda *_: [], "averaged_buffer"),
    "NumPy goes unseen": (memory, "exposes", lambda _: False, "changed_by_numpy"),
    "a view is taken for a copy": (dispatch, "_is_private", lambda _: True, "view_scaled_unseen"),
    "no_grad cuts the gradient": (dispatch, "_overwritten", lambda _, new: new, "clamped_unseen"),
    "a checkpoint runs again": (
        trace,
        "without_checkpoint",
        contextlib.nullcontext,
        "checkpointed",
    ),
    "stored rows are misplaced": (chunks.Stored, "places", lambda _, rows: rows * 0, "branched"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_breaks_the_law(monkeypatch, name):
    *patch, step = FAULTS[name]
    monkeypatch.setattr(*patch)
    monkeypatch.setattr(random_models, "EFFECTS", [getattr(random_models, step)])
    check = check_inference if name.startswith("stored") else check_training
    with pytest.raises((AssertionError, CheckpointError)):
        for seed in range(100):
            with contextlib.suppress(UntraceableError):
                check(seed)
