"""Each public name, method and returned class has a docstring with an example, and that runs."""

import doctest
import inspect
import re
from dataclasses import fields

import pytest

import pyg_sage_ext
from pyg_sage_ext import GraphSAGE, SAGEConv, TrainedModel, fit, read_graph
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.model.recommend import Recommendation
from pyg_sage_ext.model.standing import StandingGraph
from pyg_sage_ext.ops.blocks import Block
from pyg_sage_ext.tasks.classification import Prediction
from pyg_sage_ext.tasks.regression import Estimate
from pyg_sage_ext.train.settings import Settings

NAMES = [getattr(pyg_sage_ext, name) for name in pyg_sage_ext.__all__]
RETURNED = [Block, Estimate, Prediction, Recommendation, StandingGraph]
METHODS = [SAGEConv.forward, GraphSAGE.forward, GraphSAGE.forward_batch, GraphSAGE.inference] + [
    method
    for owner in (TrainedModel, StandingGraph)
    for name, method in inspect.getmembers(owner, inspect.isroutine)
    if not name.startswith("_")
]


def named(value):
    return value.__qualname__


@pytest.mark.parametrize("value", NAMES + RETURNED + METHODS, ids=named)
def test_there_is_an_example_and_it_runs(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(value.__doc__, {}, named(value), None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(test)
    assert attempted and not failed


@pytest.mark.parametrize("value", [v for v in NAMES + METHODS if v is not TrainedModel], ids=named)
def test_each_argument_is_described(value):
    arguments = set(inspect.signature(value).parameters) - {"self"}
    assert arguments <= set(re.findall(r"^ +\**(\w+): ", value.__doc__, re.MULTILINE))


@pytest.mark.parametrize(("function", "owner"), [(fit, Settings), (read_graph, Options)])
def test_help_shows_each_option_as_a_keyword(function, owner):
    assert {spec.name for spec in fields(owner)} <= set(inspect.signature(function).parameters)
