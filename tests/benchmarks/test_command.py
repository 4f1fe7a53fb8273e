import os

import pytest

from benchmarks import ROOT, compare, report, results, sections
from benchmarks.__main__ import main


def test_only_runs_the_matching_cases_and_records_the_machine(tmp_path):
    main(["layer", "--quick", "--only", "^30 nodes, 16 to 16, mean", "--out", str(tmp_path)])
    rows = results.read(tmp_path / "quick.csv")
    assert [row.contender for row in rows] == ["ours", "PyG", "floor"] * 2
    assert all("threads" in row.hardware and "torch 2" in row.versions for row in rows)
    assert not (tmp_path / "results.csv").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["steps"], "no section 'steps'"),
        (["--data", "nowhere"], "no folder nowhere"),
        (["--only", "("], "not a regular expression"),
        (["--effort", "0"], "must be above 0"),
        (["--dgl", "nowhere"], "no program nowhere"),
        (["--workers", "0"], "from 1 up"),
    ],
)
def test_bad_arguments_are_named(capsys, arguments, cause):
    with pytest.raises(SystemExit):
        main(arguments)
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_quick_run_fills_every_table_and_draws_the_chart(tmp_path):
    main(["--quick", "--out", str(tmp_path)])
    rows = results.read(tmp_path / "quick.csv")
    assert {row.section for row in rows} == set(sections.NAMES)

    page = tmp_path / "page.md"
    page.write_bytes(report.PAGES[0].read_bytes())
    report.main([str(page), "--csv", str(tmp_path / "quick.csv")])
    assert "Not measured." not in page.read_text("utf-8")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_two_checkouts_are_timed_in_turns(capsys):
    compare.main([str(ROOT), "--quick", "--only", "^(reddit|30 nodes, 16 to 16), mean\\b"])
    assert len(capsys.readouterr().out.splitlines()) == 1 + 3


@pytest.mark.slow
@pytest.mark.skipif("DGL_PYTHON" not in os.environ, reason="set DGL_PYTHON to a Python with DGL")
def test_dgl_gives_our_scores_with_both_loaders_and_on_several_types(tmp_path):
    options = ["--dgl", os.environ["DGL_PYTHON"], "--workers", "1", "--out", str(tmp_path)]
    main(["step", "models", "--quick", "--only", "products, mean|mag", *options])
    found = {(row.case, row.column) for row in results.read(tmp_path / "quick.csv")}
    assert {("products, mean", "DGL GraphBolt"), ("products, mean", "DGL"), ("mag", "DGL")} < found
