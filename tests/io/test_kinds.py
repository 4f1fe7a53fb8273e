"""The parser of cells, without a file."""

import datetime
import pickle
import random
from decimal import Decimal

import numpy as np
import pytest

from pyg_sage_ext.io.cells.columns import read_columns, read_numbers, read_times
from pyg_sage_ext.io.cells.ids import read_ids
from pyg_sage_ext.io.cells.spelling import CellError, Spelling

PLAIN = Spelling()


def column(cells, kind=None, **spelling):
    return read_columns({"v": cells}, Spelling(**spelling), {"v": kind})["v"]


def listed(values):
    return [None if value != value else value for value in values.tolist()]


def many(form, count=60):
    return [form.format(row + 1) for row in range(count)]


def draws(draw):
    rng = random.Random(0)
    return [draw(rng) for _ in range(1000)]


KINDS = {
    "numbers with an empty cell": (["1.5", "", "NA"], "number"),
    "nothing at all": (["", None, " "], "number"),
    "yes and no": (["Yes", "no", ""], "yes/no"),
    "yes, no and maybe": (["yes", "no", "maybe"], "category"),
    "letters that are codes": (["f", "n", "t"], "category"),
    "NA alone": (["NA", "NA", ""], "category"),
    "names": (["Rome", "New York", "New York"], "category"),
    "ranges": (["18-25", "18-25", "26-35", "26-35", "65"], "category"),
    "a few names that start with a digit": (["4G", "5G", "WiFi", "720p"], "category"),
    "codes": (many("P{}"), "category"),
    "phone numbers": (many("555-01{:02}") * 2, "category"),
    "addresses": ([f"{row} {chr(65 + row % 3)}ton Road" for row in range(60)], "text"),
    "sentences": (["It rained all day long", "It rained all day long", ""], "text"),
    "short titles": (["Blue sky", "Red sea", "Old town"], "text"),
    "Chinese": (["今天下雨了", "明天是晴天", ""], "text"),
    "bars": (["a|b", "b", ""], "list"),
    "Python lists": (["['a', 'b']", "[]", "['c']"], "list"),
    "Python sets": (["{'a', 'b'}", "{'b'}", ""], "list"),
    "pairs of ids": (["3|7", "1|7", "2|5"], "list"),
    "lists of sizes": (["7.5|8|9", "8.5|9.5", "7|8"], "list"),
    "lists of ids": (["[1, 5]", "[2]", "[]"], "list"),
    "three ids each": (draws(lambda rng: str(rng.sample(range(50), 3))), "list"),
    "three counts each": (draws(lambda rng: str(rng.choices(range(50), k=3))), "vector"),
    "three ranges": (draws(lambda rng: [rng.randrange(n, 2 * n) for n in (1, 9, 99)]), "vector"),
    "a bar in a sentence": (["Home of the best tea | and of very good cake", "", ""], "text"),
    "dates": (["2024-01-31", "May 3rd, 2021", "1 Feb 2024"], "date"),
    "vectors": (["[0.1, 0.2]", "", "[1, 2]"], "vector"),
    "typed integers": (np.ma.array([1, 2, 3], mask=[0, 1, 0]), "number"),
    "typed booleans": (np.array([True, False]), "yes/no"),
    "typed moments": (np.array(["2024-01-31", "NaT"], "datetime64[ns]"), "date"),
    "typed matrix": (np.eye(2), "vector"),
    "durations": ([datetime.timedelta(days=2), datetime.timedelta(hours=1)], "number"),
    "decimals": ([Decimal("1.50"), None], "number"),
    "date objects": ([datetime.date(2024, 1, 31), None], "date"),
    "list objects": ([["a", "b"], None, []], "list"),
    "list objects of ids": ([[1, 2], None, [3]], "list"),
    "arrays": ([np.array([0.5, 1]), None, np.array([1.0, 2])], "vector"),
}


@pytest.mark.parametrize("cells, kind", KINDS.values(), ids=KINDS)
def test_a_columns_kind_follows_from_its_cells_and_survives_their_text(cells, kind):
    found = column(cells)
    assert (found.kind, len(found)) == (kind, len(cells))
    assert column(cells[::-1]).kind == kind
    again = column(found.as_written(), kind)
    assert again.empty().tolist() == found.empty().tolist()
    if found.cells is None:
        np.testing.assert_array_equal(again.values, found.values)


NUMBERS = {
    "money": (["$1,200.50", "-$3", "7 €", "$-4", "1,200"], [1200.5, -3, 7, -4, 1200]),
    "currency codes": (["USD 12.50", "USD 1,000.00"], [12.5, 1000]),
    "Swiss": (["1'200", "2\u2019300.5", "7"], [1200, 2300.5, 7]),
    "French": (["1\u202f200,5", "\u22123"], [1200.5, -3]),
    "percentages": (["50%", "12.5 %", "0.25"], [0.5, 0.125, 0.25]),
    "decimal commas": (["0,5", "NA", "1.234,5", "1.234"], [0.5, None, 1234.5, 1234]),
    "flags": (["TRUE", "n", "null"], [1, 0, None]),
    "marks": (["1", "?", "-", "#DIV/0!", " 3 "], [1, None, None, None, 3]),
    "a unit": (["87.34 kg", "5kg", "n/a"], [87.34, 5, None]),
    "a unit with a plural": (["1 year", "2 years"], [1, 2]),
    "a spreadsheet's text": (["'12", "'-3", "4"], [12, -3, 4]),
    "times of day": (["9:30", "10:05"], [570, 605]),
    "half days": (["12:05 AM", "1:00 pm"], [5, 780]),
    "Indian": (["Rs. 1,23,456.5", "Rs. 7"], [123456.5, 7]),
    "accounts": (["(1,200.50)", "3.25"], [-1200.5, 3.25]),
    "areas": (["80 m2", "95.5 m2"], [80, 95.5]),
    "ratings": (["7.5/10", "8/10"], [7.5, 8]),
    "exponents": (["1e3", "2.5E-1"], [1000, 0.25]),
}


@pytest.mark.parametrize("cells, expected", NUMBERS.values(), ids=NUMBERS)
def test_numbers_are_read_as_people_write_them(cells, expected):
    assert listed(column(cells).values) == expected
    assert listed(read_numbers(cells, PLAIN)) == expected
    assert column(cells).as_written().tolist() == [cell.strip() for cell in cells]


@pytest.mark.parametrize("cell", ["F", "yes", "1$2", "inf", "1e39", "12 kg", "(3)", "1.2.3", "1_2"])
def test_a_word_among_numbers_is_refused(cell):
    with pytest.raises(CellError, match=r"must be a finite number.*`missing=.*`categorical='v'`"):
        column(["3", "5", cell, "6"])


@pytest.mark.parametrize(
    "cells",
    [
        many("{}.5 kg") + many("{} g"),
        many("{}K") + many("{}"),
        many("1:{:02}", 50) + many("1:{:02}:00", 50),
        many("{}.5") + ["Unknown"] * 500,
        many("{}-01-31", 2024)[-60:] + ["never"] * 500,
    ],
)
def test_many_amounts_never_become_categories_because_of_the_other_cells(cells):
    with pytest.raises(CellError, match="but must be a"):
        column(cells)


def test_missing_names_further_marks_in_any_kind_of_column():
    table = {
        "count": ["3", "Unknown", "-999.00"],
        "typed": np.array([3, -999, -999]),
        "city": ["Rome", "Unknown", "-999"],
        "day": ["2024-01-31", "Unknown", "-999.0"],
    }
    found = read_columns(table, Spelling(missing=("Unknown", "-999"))).values()
    assert [each.kind for each in found] == ["number", "number", "category", "date"]
    assert all(each.empty().tolist() == [False, True, True] for each in found)


def test_one_error_holds_every_doubtful_column():
    table = {
        "p": ["1", "2", "x"],
        "fine": ["a", "b", "c"],
        "day": ["2024-01-01", "soon", "2024-01-03"],
        "size": ["[0.5, 1]", "[1, 2]", "[1, 2, 3]"],
        "rate": np.array([np.inf, 1, 2]),
        "sum": ["1", "1,234", "2"],
    }
    with pytest.raises(CellError) as caught:
        read_columns(table, PLAIN)
    faults = pickle.loads(pickle.dumps(caught.value)).faults
    rows = {fault.column: fault.index for fault in faults}
    assert rows == {"p": 2, "day": 1, "size": 2, "rate": 0, "sum": 1}
    assert faults[1].readings["an empty cell"] == {"missing": ["soon"]}


@pytest.mark.parametrize("cell, point, comma", [("1,234", 1234, 1.234), ("1.234", 1.234, 1234)])
def test_a_mark_that_may_separate_thousands_is_shown_or_given(cell, point, comma):
    with pytest.raises(CellError, match=r"thousands separator.*`decimal='\.'`.*`decimal=','`"):
        column([cell, "2"], comma_locale=True)
    for mark, other, expected in (".", "1,000.5", point), (",", "1.000,5", comma):
        assert column([cell], decimal=mark).values[0] == expected
        found = read_columns({"v": [cell], "w": [other]}, Spelling(comma_locale=True))["v"]
        assert (found.values[0], found.spelling.decimal) == (expected, mark)


def test_a_table_has_one_decimal_mark():
    assert column(["1.234", "2"]).values[0] == column(["1,234", "0,5"]).values[0] == 1.234
    with pytest.raises(CellError, match="thousands separator"):
        column(["1.234", "0,5"])
    with pytest.raises(CellError, match=r"'q' holds '2,5'.*'p' holds '1\.5'"):
        read_columns({"p": ["1.5"], "q": ["2,5"]}, PLAIN)


@pytest.mark.parametrize(
    "form", ["{},{}", "[{}, {}]", "{}|{}", "{{{},{}}}", "tensor([{}, {}])", "[{}\n {}]", "{}; {}"]
)
def test_a_vector_is_read_however_it_is_written(form):
    found = column([form.format(0.5, -1), form.format("2e0", "3.")])
    assert found.values.tolist() == [[0.5, -1], [2, 3]]


@pytest.mark.parametrize("cell", ["error", "[0.5, nan]", "[0.5 ... 0.7]", "0,5;1,5", "[1, 2, 3]"])
def test_a_wrong_cell_does_not_turn_vectors_into_words(cell):
    with pytest.raises(CellError, match="must be a vector of 2") as caught:
        column(["[0.5, 1]", cell, "[1.5, 2]"])
    assert caught.value.faults[0].index == 1


@pytest.mark.parametrize("row", [[0.5], [0.5, np.nan], [0.5, np.inf]])
def test_a_wrong_list_among_vectors_is_refused(row):
    with pytest.raises(CellError, match="must be a vector of 2"):
        column([[0.5, 1], row, [1.5, 2]])


def test_the_written_cells_follow_their_rows():
    found = column(["1.10", "1.1", "007"]).placed(np.array([3, 0, 1]), 4).take(np.array([3, 2, 1]))
    assert found.as_written().tolist() == ["1.10", "", "007"]
    assert column(np.array([2**60 + 1, 5])).as_written().tolist() == [str(2**60 + 1), "5"]


def test_times_are_numbers_or_dates():
    assert listed(read_times(["20240131", "NA", "1.5"], PLAIN)) == [20240131, None, 1.5]
    assert listed(read_times([None] * 20_000 + ["1970-01-02"], PLAIN)[-2:]) == [None, 86_400]
    assert listed(read_times(np.array(["1970-01-02", "NaT"], "M8[D]"), PLAIN)) == [86_400, None]
    with pytest.raises(CellError, match=r"'soon', but must be a date[^`]*`missing=\['soon'\]`.$"):
        read_times(["soon", "1970-01-02"], PLAIN)


IDS = {
    "spaces": ([" 7", "007\t", None], ["7", "007", ""]),
    "floats": (["101.0", "1.020000000000000000e+02", "103", "nan"], ["101", "102", "103", ""]),
    "long decimals": ([Decimal("12345678901234567890.00")], ["12345678901234567890"]),
    "versions": (["1.0", "1.1"], ["1.0", "1.1"]),
    "typed floats": (np.array([101, np.nan, 1e15]), ["101", "", "1000000000000000"]),
    "marks": (["u1", "\\N", "NULL", "NA", "#N/A", "-"], ["u1", "", "", "", "", ""]),
    "countries": (["DE", "NA", "\\N"], ["DE", "NA", ""]),
    "words": (["zero", "null", "NULL"], ["zero", "null", ""]),
}


@pytest.mark.parametrize("cells, expected", IDS.values(), ids=IDS)
def test_ids_are_what_they_were_before_they_were_saved(cells, expected):
    assert read_ids(cells, PLAIN) == expected


@pytest.mark.parametrize(
    "cells", [["7", "1.45647E+17"], np.array([7, 2**24], np.float32), ["7", "a\nb"]]
)
def test_an_id_that_cannot_be_restored_is_refused(cells):
    with pytest.raises(CellError, match=r"rounded|several lines") as caught:
        read_ids(cells, PLAIN)
    assert caught.value.faults[0].index == 1


@pytest.mark.parametrize(
    "piece", ["0", "0.", "1,", "1 ", " ", "[", "'", '"a', "1e", "0:", "a|", "$"]
)
def test_a_very_long_cell_is_read_or_refused(piece):
    """A pattern that backtracks would not end on these."""
    for cell in (f"1{piece * 100_000}x", f"[{piece * 100_000}x]"):
        assert read_ids([cell], PLAIN) == [cell]
        for kind in (None, "number", "date", "vector"):
            try:
                assert len(column([cell], kind)) == 1
            except CellError as error:
                assert len(str(error)) < 400
