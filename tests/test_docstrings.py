"""The examples in the docstrings of the public names run."""

import doctest
import inspect

import pytest

import pyg_sage_ext


def examples(name):
    """Those of the name itself, and of the methods that a class defines."""
    value = getattr(pyg_sage_ext, name)
    methods = vars(value).items() if inspect.isclass(value) else ()
    owners = {name: value} | {
        f"{name}.{method}": getattr(value, method)
        for method, _ in methods
        if not method.startswith("_")
    }
    parse = doctest.DocTestParser().get_doctest
    found = [parse(owner.__doc__ or "", {}, label, None, 0) for label, owner in owners.items()]
    return [test for test in found if test.examples]


@pytest.mark.parametrize("name", [name for name in pyg_sage_ext.__all__ if examples(name)])
def test_a_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tests = examples(name)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not sum(runner.run(test).failed for test in tests)
