"""The scores that default settings reach on real graphs."""

import shutil

import pytest

from pyg_sage_ext import fit
from pyg_sage_ext.io.datasets import load_dataset

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "options", "least"),
    [
        ("Cora", {}, 0.78),
        *(
            pytest.param("Cora", {"variant": variant}, 0.74, marks=slow)
            for variant in ("gcn", "meanpool", "maxpool", "lstm")
        ),
        pytest.param("Cora", {"unsupervised": True}, 0.78, marks=slow),
        pytest.param("PubMed", {}, 0.75, marks=slow),
        pytest.param("Photo", {}, 0.93, marks=slow),
    ],
    ids=str,
)
def test_default_settings_reach_the_mark(shared_data, tmp_path, name, options, least):
    # PyG writes beside the raw files, and the shared folder is read-only.
    shutil.copytree(shared_data / name / "raw", tmp_path / name / "raw")
    report = fit(load_dataset(name, tmp_path), progress=False, **options).report
    assert report["test"] >= least
    assert report["test"] > max(report["baselines"].values())
