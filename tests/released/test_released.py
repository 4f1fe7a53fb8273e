"""What worked with release 0.1.0 still works. `record.py` made the fixtures with that release."""

import json
import zipfile
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch

import pyg_sage_ext as ext
from pyg_sage_ext.cli.arguments import parser
from tests.released import cases

HERE = Path(__file__).parent
SIGNATURES = json.loads((HERE / "signatures.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(HERE / "saved.zip") as archive:
        archive.extractall(path)
    return path


@pytest.fixture(scope="module")
def load(folder):
    return lambda name: torch.load(folder / f"{name}.pt", weights_only=False)


@pytest.fixture(scope="module")
def assert_recorded(folder):
    with np.load(folder / "outputs.npz") as file:
        arrays = dict(file)

    def check(name, outputs):
        expected = [torch.tensor(v) for key, v in arrays.items() if key.split(".")[0] == name]
        assert expected
        torch.testing.assert_close(outputs, expected, rtol=1e-4, atol=1e-5)

    return check


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_only_gains_optional_arguments(name):
    before, now = SIGNATURES[name], cases.parameters(reduce(getattr, name.split("."), ext))
    positional = [entry[:2] for entry in before if entry[1].startswith("POSITIONAL")]
    assert [entry[:2] for entry in now[: len(positional)]] == positional
    defaults = {name: default for name, _, default in now}
    for argument, kind, default in before:
        if kind.startswith("VAR"):
            assert kind in [entry[1] for entry in now]
        else:  # A required argument may become optional.
            assert default in (None, defaults[argument]), argument
    was_required = [argument for argument, _, default in before if default is None]
    required = [n for n, kind, default in now if default is None and not kind.startswith("VAR")]
    assert set(required) <= set(was_required)


def test_every_flag_accepts_what_it_did():
    now, before = cases.flags(parser()), json.loads((HERE / "flags.json").read_text())
    for entry, old in before.items():
        command, flag = entry.split(" ")
        new = now[command][flag]
        assert new["nargs"] == old["nargs"], entry
        assert new["choices"] is None or set(old["choices"]) <= set(new["choices"]), entry
    for command in {entry.split(" ")[0] for entry in before}:
        for flag, new in now[command].items():
            assert not new["required"] or before[f"{command} {flag}"]["required"], flag


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_model_file_predicts_the_same_and_can_be_saved_again(
    name, folder, assert_recorded, tmp_path
):
    trained = ext.TrainedModel.load(folder / f"{name}.sage")
    assert_recorded(f"trained_{name}", cases.use_trained(name, trained))
    trained.save(tmp_path / "again.sage")
    again = ext.TrainedModel.load(tmp_path / "again.sage")
    assert_recorded(f"trained_{name}", cases.use_trained(name, again))


@pytest.mark.parametrize("name", cases.PICKLED_RUNS)
def test_a_pickled_trained_model_predicts_the_same(name, load, assert_recorded, tmp_path):
    trained = load(f"trained_{name}")
    assert_recorded(f"trained_{name}", cases.use_trained(name, trained))
    trained.save(tmp_path / "model.sage")
    assert ext.TrainedModel.load(tmp_path / "model.sage").report == trained.report


@pytest.mark.parametrize("name", cases.RESUMED)
def test_a_checkpoint_resumes_to_the_same_result(name, folder, assert_recorded):
    assert_recorded(f"resumed_{name}", cases.resume(name, folder / f"checkpoint_{name}"))


@pytest.mark.parametrize("name", [name for name in cases.MODULES if not name.startswith("lazy")])
def test_a_state_dict_loads_strictly(name, load, assert_recorded):
    module = cases.MODULES[name]()
    module.load_state_dict(load(f"state_{name}"))
    assert_recorded(f"module_{name}", cases.use_module(name, module))


@pytest.mark.parametrize("name", cases.MODULES)
def test_a_pickled_module_computes_the_same(name, load, assert_recorded):
    assert_recorded(f"module_{name}", cases.use_module(name, load(f"module_{name}")))


@pytest.mark.parametrize("name", cases.LOADERS)
def test_a_pickled_loader_draws_the_same(name, load, assert_recorded):
    assert_recorded(f"loader_{name}", cases.use_loader(load(f"loader_{name}")))


def test_a_pickled_sampler_draws_the_same(load, assert_recorded):
    assert_recorded("sampler", cases.use_sampler(load("sampler")))


@pytest.mark.parametrize("name", cases.BATCHES)
def test_a_saved_batch_gives_the_same_outputs(name, load, assert_recorded):
    outputs = cases.use_batch(load(f"batch_{name}"), load("module_pyg_mean"))
    assert_recorded(f"batch_{name}", outputs)
