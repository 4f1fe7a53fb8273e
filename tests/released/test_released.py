"""What each release saved opens whole and computes as it did. `record.py` made the fixtures."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import pyg_sage_ext as ext
from tests.released import cases, tables

VERSIONS = (1, 2)


class Recording:
    def __init__(self, version, folder):
        self.folder = folder
        with zipfile.ZipFile(Path(__file__).with_name(f"version{version}.zip")) as archive:
            archive.extractall(folder)
        with np.load(folder / "outputs.npz") as file:
            self.arrays = dict(file)

    def load(self, name):
        return torch.load(self.folder / f"{name}.pt", weights_only=False)

    def check(self, name, outputs):
        found = [torch.tensor(v) for key, v in self.arrays.items() if key.split(".")[0] == name]
        assert found
        torch.testing.assert_close(outputs, found, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("files"))
        tables.write_files()
        yield {each: Recording(each, tmp_path_factory.mktemp("released")) for each in VERSIONS}


@pytest.fixture
def saved(version, recordings):
    return recordings[version]


def each_run(names):
    """Over the runs in the lists called `names`. Format 1 had no runs on tables."""
    listed = [(version, cases) for version in VERSIONS] + [(2, tables)]
    found = [
        pytest.param(version, runs, name, id=f"{version}-{name}")
        for version, runs in listed
        for name in getattr(runs, names)
    ]
    return pytest.mark.parametrize("version, runs, name", found)


each_version = pytest.mark.parametrize("version", VERSIONS)


@each_run("RUNS")
def test_a_model_file_predicts_the_same_and_can_be_saved_again(saved, runs, name, tmp_path):
    trained = ext.TrainedModel.load(saved.folder / f"{name}.sage")
    saved.check(f"trained_{name}", runs.use_trained(name, trained))
    trained.save(tmp_path / "again.sage")
    again = ext.TrainedModel.load(tmp_path / "again.sage")
    saved.check(f"trained_{name}", runs.use_trained(name, again))


@pytest.mark.parametrize("name", tables.RUNS)
def test_the_command_reads_files_as_a_saved_model_remembers(recordings, name):
    saved = recordings[2]
    saved.check(f"command_{name}", tables.use_command(name, saved.folder / f"{name}.sage"))


def test_a_saved_link_model_still_counts_a_repeated_link_once(recordings, tmp_path):
    saved, options = recordings[2], tables.RUNS["typed_links"][0]
    rows = Path("views.csv").read_text().splitlines()
    again = [row.rpartition(",")[0] + ",50" for row in rows[1::3]]
    (tmp_path / "views.csv").write_text("\n".join(rows + again))
    trained = ext.TrainedModel.load(saved.folder / "typed_links.sage")
    repeated = ext.read_graph(**options | {"edges": tmp_path / "views.csv"})
    torch.testing.assert_close(trained.embed(repeated), trained.embed(ext.read_graph(**options)))


@each_run("PICKLED_RUNS")
def test_a_pickled_trained_model_predicts_the_same(saved, runs, name, tmp_path):
    trained = saved.load(f"trained_{name}")
    saved.check(f"trained_{name}", runs.use_trained(name, trained))
    trained.save(tmp_path / "model.sage")
    assert ext.TrainedModel.load(tmp_path / "model.sage").report == trained.report


@each_run("RESUMED")
def test_a_checkpoint_resumes_to_the_same_result(saved, runs, name):
    folder = saved.folder / f"checkpoint_{name}"
    runs.train(name, checkpoint=folder, resume=True, epochs=3)  # which saves today's format
    saved.check(f"resumed_{name}", runs.resume(name, folder))


@each_version
@pytest.mark.parametrize("name", [name for name in cases.MODULES if not name.startswith("lazy")])
def test_a_state_dict_loads_strictly(saved, name):
    module = cases.MODULES[name]()
    module.load_state_dict(saved.load(f"state_{name}"))
    saved.check(f"module_{name}", cases.use_module(name, module))


@each_version
@pytest.mark.parametrize("name", cases.MODULES)
def test_a_pickled_module_computes_the_same(saved, name):
    saved.check(f"module_{name}", cases.use_module(name, saved.load(f"module_{name}")))


def test_a_pickled_wrapper_computes_the_same(recordings):
    recordings[2].check("wrapped", cases.use_wrapped(recordings[2].load("wrapped")))


@each_version
@pytest.mark.parametrize("name", cases.BATCHES)
def test_a_saved_batch_gives_the_same_outputs(saved, name):
    outputs = cases.use_batch(saved.load(f"batch_{name}"), saved.load("module_pyg_mean"))
    saved.check(f"batch_{name}", outputs)
