import re
from dataclasses import fields
from pathlib import Path

import pytest

from pyg_sage_ext import __version__
from pyg_sage_ext.cli.arguments import parser, with_flags
from pyg_sage_ext.cli.flags import flag, given
from pyg_sage_ext.io.options import SHARED, Options
from pyg_sage_ext.train.settings import Settings
from tests.cli.helpers import GRAPH, python, write_graph

DOCS = Path(__file__).parents[2] / "docs"


def test_help_and_bad_flags_import_no_heavy_library():
    script = """
import contextlib, sys
from pyg_sage_ext.cli.main import main
for line in ("--help", "train --help", "predict -h", "train --variant x", "train --epochs 0"):
    with contextlib.suppress(SystemExit):
        main(line.split())
assert not {"torch", "numpy", "numba", "duckdb", "matplotlib"} & set(sys.modules)
"""
    assert "examples:" in python("-c", script).stdout


def test_every_keyword_of_fit_and_read_graph_is_a_flag_and_only_given_ones_are_passed(run):
    words = run("train --help").out.replace(",", " ").split()
    names = {spec.name for spec in (*fields(Settings), *fields(Options))} - set(SHARED)
    assert set(map(flag, names)) <= set(words)
    assert given(parser().parse_args(["train"]), Settings) == {}
    line = "train --num-neighbors -1 5 --no-standardize --lr 1e-3 --unsupervised"
    expected = {"num_neighbors": [-1, 5], "standardize": False, "lr": 0.001, "unsupervised": True}
    assert given(parser().parse_args(line.split()), Settings) == expected


def test_the_examples_in_the_help_parse(run):
    examples = re.findall(r"^  pyg-sage ([^#\n]*)", run("--help").out, re.MULTILINE)
    commands = {parser().parse_args(example.split()).command for example in examples}
    assert commands == {"train", "predict", "embed", "recommend", "info"}
    assert run("--version").out == f"pyg-sage {__version__}\n"


def test_the_manual_describes_every_flag_of_the_reader():
    text = (DOCS / "files.md").read_text(encoding="utf-8")
    assert [spec.name for spec in fields(Options) if f"`{flag(spec.name)}" not in text] == []


def test_messages_spell_keywords_as_flags():
    message = "Give `header=False`, `header=True` or `label_column`, not `other`."
    assert with_flags(message) == "Give --no-header, --header or --label-column, not `other`."


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("", 2, "required: COMMAND"),
        ("train --variant best", 2, "invalid choice: 'best'"),
        ("train --epoch 3", 2, "unrecognized arguments: --epoch"),
        ("train --dropout 2", 1, "--dropout is 2.0"),
        ("train --num-layers 3 --num-neighbors 5 5", 1, "--num-layers is 3, but --num-neighbors"),
        ("train --dataset Kora", 1, "Unknown data set 'Kora'"),
        ("train --resume", 1, "--resume needs --checkpoint"),
        ("train --node-table 4", 1, "--node-table is for graphs without features"),
        ("train --dataset=", 2, "--dataset: it is empty"),
        ("train --out models/", 2, "--out: models/ is a folder"),
        ("train --checkpoint edges.csv", 1, "--checkpoint needs a folder"),
        ("train --checkpoint run --out run", 1, "it is a folder"),
        ("train --device gpu", 1, "Unknown device 'gpu'"),
        ("train --root data", 1, "--root needs --dataset"),
        (f"train --dataset generated {GRAPH}", 1, "--dataset cannot go with --edges"),
        ("train --labels labels.csv", 1, "--labels needs --edges"),
        (f"train {GRAPH}", 1, "Give --labels or --edge-label, or --unsupervised"),
        ("train --edges gone.csv --unsupervised", 1, "gone.csv: No such file"),
        ("train --edges . --unsupervised", 1, ". is a folder"),
        (f"train {GRAPH} --labels features.csv", 1, "Name it with --label-column"),
        ("train --graphsage-prefix gone", 1, "gone-G.json: No such file"),
        ("predict model.sage", 1, "Give the graph"),
        (f"predict edges.csv {GRAPH}", 1, "edges.csv is damaged, or is not a pyg-sage model"),
        ("info gone.sage", 1, "gone.sage: No such file"),
    ],
)
def test_bad_input_is_one_line_and_a_failing_status(run, line, status, message):
    write_graph()
    result = run(line, status)
    errors = [text for text in result.err.splitlines() if text.startswith("pyg-sage: error: ")]
    assert errors == result.err.splitlines()[-1:]
    assert message in errors[0]
    assert result.out == ""
