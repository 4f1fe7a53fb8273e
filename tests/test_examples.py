import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(capsys):
    def printed_lines(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return printed_lines


def test_every_example_is_run_here():
    assert all(
        f'run("{path.name}")' in Path(__file__).read_text() for path in EXAMPLES.glob("*.py")
    )


def test_swapped_import_finds_the_communities(run):
    assert float(run("swap_import.py")[-1].removeprefix("test accuracy: ")) > 0.9


def test_heterogeneous_model_ranks_held_out_links_first(run):
    assert float(run("hetero_links.py")[-1].removeprefix("test AUC: ")) > 0.85


def test_explanation_ranks_the_deciding_edge_first(run):
    first, *others = run("explain.py")
    assert "flagged" in first and len(others) == 4 and not any("flagged" in line for line in others)


def test_tuning_ends_with_a_good_model(run):
    pytest.importorskip("optuna")
    assert float(run("tune.py")[-1].removeprefix("test accuracy: ")) > 0.85


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_model_of_a_table_gives_predicts_probabilities_in_onnx(run):
    pytest.importorskip("onnxruntime")
    assert float(run("export_onnx.py")[-1].removeprefix("largest difference from predict: ")) < 1e-5


def test_heterogeneous_model_classifies_papers_through_their_authors(run):
    assert float(run("hetero_minibatch.py")[-1].removeprefix("test accuracy: ")) > 0.9


def test_lightning_module_finds_the_communities(run):
    pytest.importorskip("lightning")
    assert float(run("lightning_module.py")[-1].removeprefix("test accuracy: ")) > 0.9
