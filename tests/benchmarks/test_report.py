import pytest

from benchmarks import report, results, sections, tables
from benchmarks.results import FLOOR, OURS, PRODUCTS_ALONE, Row

X = tables.TIMES


def rows_of(section, case, values, targets=None):
    return results.timed_rows(section, case, {k: [v] for k, v in values.items()}, targets)


def test_rows_survive_the_file(tmp_path):
    rows = results.timed_rows("step", "a, b", {OURS: [3, 1, 8], "stock": [9]}, {"stock": 2.5})
    rows.append(Row("step", "a, b", "expert", None, runs=0, note='said "no"'))
    results.write(tmp_path / "r.csv", rows)
    assert results.read(tmp_path / "r.csv") == rows
    assert (rows[0].value, rows[0].runs, rows[0].low, rows[0].high) == (3, 3, 1, 8)


@pytest.mark.parametrize("whole", [True, False])
def test_a_rerun_replaces_only_its_own_rows(tmp_path, whole):
    path = tmp_path / "r.csv"
    other, sibling = rows_of("layer", "a", {OURS: 1}), rows_of("step", "b", {OURS: 2})
    results.write(path, other + rows_of("step", "a", {OURS: 3, "stock": 4}) + sibling)
    new = rows_of("step", "a", {OURS: 5})
    results.update(path, new, whole_sections=whole)
    assert results.read(path) == other + new + ([] if whole else sibling)


def test_losses_are_published_and_targets_stay_in_the_terminal():
    values = {OURS: 10, "stock": 9, "trimmed": 50, "expert": 20, PRODUCTS_ALONE: 5, FLOOR: 2}
    targets = {"trimmed": 5, "expert": 3, PRODUCTS_ALONE: 1 / 1.5}
    case = rows_of("step", "a", values, targets)
    assert [tables.cell(row, case) for row in case] == [
        "10.0",
        f"9.00 (0.90{X}, **lost**)",
        f"50.0 (5.00{X})",
        f"20.0 (2.00{X})",
        f"5.00 (ours is 2.00{X} this)",
        f"2.00 (ours is 5.00{X} this)",
    ]
    assert "**lost**" in tables.section_table(case) and FLOOR not in tables.section_table(case)
    for verdict in (f"5{X} met", f"3{X} missed", f"1.5{X} missed"):
        assert f"target {verdict}" in tables.line(case)


def test_aggregation_is_judged_by_its_fastest_peer():
    values = {OURS: 10, "PyG": 90, "embedding_bag": 8, "sparse.mm": 30, FLOOR: 1}
    table = tables.section_table(rows_of("aggregation", "a", values))
    assert f"8.00 (0.80{X}, **lost**) embedding_bag" in table
    assert "sparse.mm" not in table


def test_headline_names_the_best_peer():
    values = {OURS: 10, "stock: 1 worker": 300, "layer swapped": 200, "expert": 50, "DGL": 40}
    rows = rows_of("step", "reddit, mean", values) + rows_of("step", "products, gcn", values)
    assert tables.headline_table(rows).split("\n\n")[0].splitlines()[2:] == [
        f"| `GraphSAGE` on `reddit` | 10.0 ms | 4.0{X} (DGL) | 30.0{X} | 1.5{X} |"
    ]


def test_a_table_says_which_processor_gave_which_case():
    rows = [Row("step", case, OURS, 1, hardware=where) for case, where in ("ax", "by", "cx")]
    assert tables.section_table(rows).endswith("Measured on x: a; c. Measured on y: b.")


def test_a_peer_keeps_its_fastest_number_of_workers():
    row = results.fastest_row("step", "a", "DGL", {0: [9, 9], 1: [1, 8, 8], 2: [7]})
    assert (row.contender, row.column, row.value) == ("DGL: 2 workers", "DGL", 7)


def test_parts_are_summed_up_by_their_lead_over_each_best_peer():
    cases = {"a": {"PyG": 5, "x": 90}, "b": {"PyG": 20, FLOOR: 1}, "c": {"PyG": 70}}
    rows = [row for k, v in cases.items() for row in rows_of("layer", k, {OURS: 10} | v)]
    assert f"| One `SAGEConv` | 3 | 1 | 0.50{X} | 2.00{X} | 7.00{X} |" in tables.parts_table(rows)


def test_only_the_text_between_markers_is_rewritten():
    page = "before\n<!-- results: step -->\nstale\n<!-- end -->\nafter\n"
    assert report.render(page, []) == page.replace("stale", "Not measured.")
    with pytest.raises(ValueError, match="no table 'stop'"):
        report.render(page.replace("step", "stop"), [])


def test_the_page_has_a_place_for_every_section():
    page = report.PAGES[0].read_text("utf-8")
    absent = {name for name in sections.NAMES if f"<!-- results: {name} -->" not in page}
    assert absent == set(tables.PARTS)


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_published_figures_are_those_of_the_published_csv(page):
    rows = results.read(report.PUBLISHED) if report.PUBLISHED.exists() else []
    text = page.read_text("utf-8")
    assert report.render(text, rows) == text, "run `python -m benchmarks.report`"
