import copy
import datetime
import math

import numpy as np
import pytest
import torch

from pyg_sage_ext import fit, read_graph
from pyg_sage_ext.graph.encoder import Encoder
from pyg_sage_ext.graph.graph import EdgeTable, Graph, NodeTable
from pyg_sage_ext.graph.pyg import from_pyg, to_pyg
from pyg_sage_ext.graph.split import with_node_times
from pyg_sage_ext.io.cells.columns import read_columns
from pyg_sage_ext.io.cells.spelling import Spelling

pytest.importorskip("duckdb")
pandas = pytest.importorskip("pandas")

ROWS = [
    {
        "age": 20 + row / 7 if row % 5 else None,
        "paid": [True, False, None][row % 3],
        "city": ["Rome", "Oslo", None, "Bern"][row % 4],
        "bio": f"Likes tea, cake and word{row % 70}" if row % 9 else None,
        "tags": [["a", "b"], ["b"], []][row % 3],
        "seen": datetime.datetime(2023, 1, 1) + datetime.timedelta(hours=101 * row),
        "place": [row * 10.0, 0.5] if row % 6 else None,
    }
    for row in range(140)
]


def graph(rows, edges=((0, 0),), **options):
    """`rows` are a list of rows, or a dict of columns."""
    frame = pandas.DataFrame(rows).rename_axis("id")
    return read_graph(np.array([*edges] * 3), features=frame, **options)


def nodes_of(data):
    return from_pyg(data).nodes[None]


def order_column(data, name):
    return with_node_times(from_pyg(data, name), None, name).nodes[None].time


def table(cells, kinds=None, **spelling):
    columns = read_columns(cells, Spelling(**spelling), kinds)
    return NodeTable(len(next(iter(columns.values()))), columns=columns)


def learned(nodes):
    return Encoder.fit(nodes, torch.arange(nodes.count))


def fitted(data, standardize=None):
    return Encoder.fit(nodes_of(data), torch.arange(data.num_nodes), standardize)


def encoded(values, **options):
    data = graph({"v": values}, **options)
    return fitted(data).encode(nodes_of(data))


@pytest.mark.parametrize("left_out, sparse", [([], True), (["bio"], False)])
def test_python_rows_and_a_restored_encoder_give_the_tables_rows(left_out, sparse):
    rows = [{name: row[name] for name in row if name not in left_out} for row in ROWS]
    data = graph(rows)
    encoder = fitted(data)
    x = encoder.encode(nodes_of(data))
    assert (x.dtype, x.shape, encoder.sparse) == (torch.float32, (140, encoder.width), sparse)
    assert x.layout == (torch.sparse_csr if sparse else torch.strided)
    assert x.to_dense().isfinite().all()
    if sparse:
        parts = x.crow_indices(), x.col_indices(), x.values()
        torch.sparse_csr_tensor(*parts, x.shape, check_invariants=True)
    restored = Encoder.from_state(copy.deepcopy(encoder.state()))
    assert restored.encode(nodes_of(data)).to_dense().equal(x.to_dense())
    assert restored.encode_rows(rows).to_dense().equal(x.to_dense())
    assert restored.encode_rows([]).shape == (0, encoder.width)


def test_a_few_rows_get_the_same_values_whatever_kinds_they_seem_to_have():
    rows = [{"zip": z, "ok": ok} for z in ("007", "A1", "B2") for ok in ("yes", "no", "maybe")]
    encoder = fitted(graph(rows))
    few = graph(rows[:2])
    assert few.summary["columns"] == {"zip": "number", "ok": "yes/no"}
    assert encoder.encode(nodes_of(few)).equal(encoder.encode(nodes_of(graph(rows)))[:2])


def test_columns_are_found_by_name():
    encoder = fitted(graph({"Home town": ["a", "b"], "age": [30, 40]}))
    expected = encoder.encode_rows([{"Home town": "b", "age": 30}])
    other = graph([{"age": 30, "new": 1, "home_town": "b"}])
    assert encoder.encode(nodes_of(other)).equal(expected)
    with pytest.raises(ValueError, match="lacks 1 of the model's 2 features, such as 'age'"):
        encoder.encode(nodes_of(graph({"Home town": ["a"]})))
    with pytest.raises(ValueError, match=r"no column 'aeg'. Its columns are 'Home town', 'age'"):
        encoder.encode_rows([{"aeg": 30}])


def test_a_bare_matrix_is_read_by_position():
    data = graph({"p": [10, 20], "q": [5, 0]})
    encoder = fitted(data)
    assert encoder.encode(NodeTable(len(data.x), x=data.x)).equal(encoder.encode(nodes_of(data)))
    with pytest.raises(ValueError, match="has 1 feature, but the model was trained on 2"):
        encoder.encode(NodeTable(len(data.x), x=data.x[:, :1]))


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"age": "old"}, "'age' holds 'old', but must be a finite number"),
        ({"age": math.inf}, "'age' holds 'inf', but must be a finite number"),
        ({"age": "3 kg"}, "'age' is in 'kg', but the model learned it without a unit"),
        ({"seen": "soon"}, "'seen' holds 'soon', but must be a date"),
        ({"place": [1, 2, 3]}, "'place': its vectors have 3 values, not 2"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused(row, cause):
    with pytest.raises(ValueError, match=cause):
        fitted(graph(ROWS)).encode_rows([row])


def test_only_the_given_rows_shape_the_encoder():
    other = {"age": 1e6, "city": "Kyiv", "bio": "new words in this one", "tags": ["z"]}
    data = graph(ROWS + [ROWS[1] | other | {"place": [1e5, 1e5]}] * 5)
    x = Encoder.fit(nodes_of(data), torch.arange(140)).encode(nodes_of(data)).to_dense()
    assert x[:140].equal(fitted(graph(ROWS)).encode(nodes_of(graph(ROWS))).to_dense())


def test_unseen_categories_and_words_add_nothing():
    encoder = fitted(graph({"c": ["x", "y"], "t": ["red sky", "blue sky"]}, text="t"))
    assert not encoder.encode_rows([{"c": "t", "t": "green sea"}]).any()
    same = encoder.encode_rows([{"c": "x", "t": "red sky"}, {"c": "X", "t": "Red, unheard SKY!"}])
    assert same[0].equal(same[1])


def test_words_are_weighted_by_rarity_in_a_row_of_unit_length():
    rare = 1 + math.log(2)
    expected = torch.tensor([[1, 0, rare], [1, rare, 0]]) / math.hypot(1, rare)
    torch.testing.assert_close(encoded(["red sky", "blue sky"], text="v"), expected)


def test_the_vocabulary_is_bounded_and_keeps_the_commonest():
    nodes = table({"v": [f"c{row // 2}" for row in range(400)] + ["z"] * 3})
    x = Encoder.fit(nodes, torch.arange(403), most_tokens=70).encode(nodes)
    assert (x.shape[1], x.layout, len(x.values())) == (70, torch.sparse_csr, 69 * 2 + 3)


@pytest.mark.parametrize("groups", [64, 65, 100, 101, 10_000, 30_000])
def test_no_number_of_categories_loses_the_column(groups):
    nodes = table({"v": [f"c{row % groups}" for row in range(3 * groups)]})
    rows, inputs = learned(nodes).encode(nodes).to_sparse_coo().indices()
    assert len(rows) >= 0.95 * nodes.count
    assert len(inputs.unique()) == len((rows % groups).unique()) == len(rows) // 3


def test_a_column_of_unique_codes_is_not_learned():
    assert encoded([f"code{row}" for row in range(200)]).equal(torch.zeros(200, 1))


@pytest.mark.parametrize("repeated", [0, 500, 20_000])
def test_cells_that_occur_once_are_read_by_their_words_however_many_others_repeat(repeated):
    cells = [f"{'good' if row % 2 else 'bad'} item{row}" for row in range(300)] + ["ok"] * repeated
    assert {"good", "bad"} <= set(learned(table({"v": cells})).parts[0].vocabulary)


def test_a_matrix_of_tags_holds_only_the_tags_given():
    draws = np.random.default_rng(0).integers(0, 500, (5000, 3)) + np.array([0, 500, 1000])
    nodes = table({"v": ["|".join(f"t{tag}" for tag in row) for row in draws]})
    x = learned(nodes).encode(nodes)
    assert x.layout == torch.sparse_csr and 14_990 <= len(x.values()) <= 15_000


@pytest.mark.parametrize("unit, offset", [(1e-6, 0), (1e6, 0), (10, 1.7e9)])
def test_each_column_of_numbers_is_scaled_alone(unit, offset):
    rate = np.random.default_rng(0).random(100)
    flag = np.arange(100) % 2
    plain, other = (table({"rate": v, "flag": flag}) for v in (rate, rate * unit + offset))
    x = learned(plain).encode(plain)
    torch.testing.assert_close(learned(other).encode(other), x)
    assert x[:, 0].std() > 0.5 and x[:, 1].tolist() == flag.tolist()


# The cells of training, their spelling, and the rows of them that a new table holds.
SPELT = {
    "versions": (["1.1", "1.10", "p", "q", "r"], {}, [1, 0]),
    "halves": (["1.5", "1.50", "p", "q", "r"], {}, [1, 0]),
    "leading zeros": (["7", "07", "p", "q", "r"], {}, [1, 0]),
    "flags": (["yes", "true", "maybe"], {}, [1, 0]),
    "dates among words": (["2024-01-31", "31.01.2024", *"pqrsuvwx"], {}, [1, 0]),
    "lists of one length": (["[1, 2]", "[2, 3]", "[1]"], {}, [1, 0]),
    "short texts": (["12", "a b c d e f", "g h i j k l"], {}, [0]),
    "a given decimal comma": (["1.234", "3", "2.000"], {"decimal": ","}, [0, 1]),
    "a shown decimal comma": (["1.234", "3,5", "2.000,5"], {}, [0]),
    "a decimal comma": (["1.234", "3,5", "2.000,5"], {}, [1]),
    "a number for missing": (["-999", "3", "4"], {"missing": ("-999",)}, [0, 1]),
    "a word for missing": (["Unknown", "3", "4"], {"missing": ("Unknown",)}, [0]),
    "a category for missing": (["Unknown", "a", "b"], {"missing": ("Unknown",)}, [0, 1]),
    "a unit": (["1.5 kg", "3 kg", "n/a"], {}, [1, 2]),
    "the day first": (["01/02/2024", "31/01/2024", "01/03/2024"], {}, [0]),
    "no vector": (["[0.5, 1]", "[2, 3]", ""], {}, [2]),
}


@pytest.mark.parametrize("cells, spelling, rows", SPELT.values(), ids=SPELT)
def test_a_cell_gives_one_row_wherever_it_comes_from(cells, spelling, rows):
    def through_pyg(nodes):
        return nodes_of(to_pyg(Graph({None: nodes}, {None: EdgeTable(torch.zeros(2, 0).long())})))

    nodes = through_pyg(table({"v": cells}, **spelling))
    encoder = Encoder.from_state(copy.deepcopy(learned(nodes).state()))
    expected = encoder.encode(nodes)[rows]
    assert len(encoder.encode(nodes).unique(dim=0)) == len(cells)
    few = {"v": [cells[row] for row in rows]}
    assert encoder.encode(through_pyg(table(few))).equal(expected)
    assert encoder.encode(table(few, encoder.kinds, **spelling)).equal(expected)
    assert encoder.encode_rows([{"v": cell} for cell in few["v"]]).equal(expected)


def test_a_python_number_needs_no_decimal_mark():
    nodes = table({"v": ["1,234", "1.234", "0"]}, decimal=",")
    encoder = learned(nodes)
    rows = [{"v": 1.234}, {"v": torch.tensor(1234.0)}, {"v": "0,0"}]
    assert encoder.encode_rows(rows).equal(encoder.encode(nodes))
    assert encoder.encode(table({"v": np.array([1.234, 1234, 0])})).equal(encoder.encode(nodes))
    assert encoder.encode(table({"v": ["1.234", "1234.0", "0"]})).equal(encoder.encode(nodes))


def test_a_number_in_another_unit_is_refused():
    encoder = learned(table({"v": ["1 kg", "2 kg", "3 kg"]}))
    assert encoder.encode_rows([{"v": 2}]).equal(encoder.encode_rows([{"v": "2kg"}]))
    with pytest.raises(ValueError, match="'v' is in 'g', but the model learned it in 'kg'"):
        encoder.encode(table({"v": ["900 g"]}))


@pytest.mark.parametrize("first", [20240101, 10**15])
def test_large_numbers_that_lie_close_together_are_told_apart(first):
    x = encoded([first, first + 1, first + 2, first + 3])
    torch.testing.assert_close(x, encoded([100, 101, 102, 103]))
    assert (x.diff(dim=0) > 0.3).all()


def test_a_heavy_tail_neither_swamps_the_other_values_nor_changes_their_order():
    values = np.sort(np.exp(4 * np.random.default_rng(0).standard_normal(2000)))
    values[-1] = 1e30
    x = encoded(values)[:, 0]
    assert x.abs().max() < 5 and (x.diff() >= 0).all()
    assert x[900] - x[100] > 0.5


def test_a_number_beyond_those_of_training_counts_as_the_nearest():
    x = fitted(graph({"v": [10, 20, 30]})).encode_rows([{"v": 30}, {"v": 1e20}])
    assert x[0].equal(x[1])


def test_nodes_that_are_filled_in_are_missing_and_not_zero():
    columns = {"year": [2016, 2017, 2018], "size": [5, 6, 9]}
    data = graph(columns, edges=[(0, 3)], fill_features=True)
    x = fitted(data).encode(nodes_of(data))
    assert x[:3, :2].equal(fitted(graph(columns)).encode(nodes_of(graph(columns))))
    torch.testing.assert_close(x[3, :2], x[:3, :2].mean(0))
    assert x[:, 2:].tolist() == [[0], [0], [0], [1]]


@pytest.mark.parametrize("values, standardize", [([0.1, 0.0, 0.7], False), ([5, 900, 7], False)])
def test_numbers_stay_as_they_are_if_asked(values, standardize):
    data = graph({"v": values})
    assert fitted(data, standardize).encode(nodes_of(data)).equal(data.x)
    assert not fitted(data, True).encode(nodes_of(data)).equal(data.x)


def test_a_date_gives_its_moment_and_its_place_in_the_week():
    x = encoded([f"2024-01-{day:02}" for day in range(1, 23)])
    assert x.shape == (22, 3) and (x[:, 0].diff() > 0).all()
    torch.testing.assert_close(x[7:, 1:], x[:-7, 1:])
    assert (x[1, 1:] - x[0, 1:]).norm() > 0.8


def test_the_order_of_day_and_month_is_remembered_and_never_guessed():
    encoder = fitted(graph({"v": ["31/01/2024", "01/03/2024"]}))
    x = encoder.encode_rows([{"v": "01/02/2024"}, {"v": datetime.date(2024, 2, 1)}])
    assert x[0].equal(x[1])
    with pytest.raises(ValueError, match="'01/02/2024', which may start with the day or with the"):
        encoded(["01/02/2024", "01/03/2024"])


def test_a_matrix_that_the_user_has_changed_is_the_one_that_counts():
    data = graph({"v": [10.1, 20.1, 30.1]})
    encoder = fitted(data)
    expected = encoder.encode(nodes_of(data)).flip(0)
    data.x = data.x.flip(0)
    torch.testing.assert_close(encoder.encode(nodes_of(data)), expected)
    data.x, data.feature_names = torch.ones(3, 2), None
    assert not nodes_of(data).columns


def test_a_feature_or_a_tensor_orders_the_nodes():
    data = graph({"day": ["1970-01-03", None], "city": ["a", "b"]})
    assert order_column(data, "Day").nan_to_num(-1).tolist() == [2 * 86_400, -1]
    data.rank = torch.tensor([2, 1])
    assert order_column(data, "rank").tolist() == [2, 1]
    with pytest.raises(ValueError, match="no numbers or dates of that name, only 'day'"):
        order_column(data, "city")


def test_a_standing_graph_reads_ids_as_a_file_does():
    rows = {"v": np.arange(30.0), "label": ["a", "b"] * 15}
    frame = pandas.DataFrame(rows).rename_axis("id")
    labels = {"labels": frame, "label_column": "label"}
    data = read_graph(np.array([[0, 1]] * 3), features=frame, missing="guest", **labels)
    trained = fit(data, epochs=1, progress=False)
    plain, spelt = trained.bind(data), trained.bind(data)
    plain.add([("7", "26"), ("8", "31")], {"31": {"v": 1}})
    spelt.add([("7", "26 "), ("8.0", "31.0")], {" 31": {"v": 1}})
    assert spelt.embed(["26 ", "8", "31"]).equal(plain.embed(["26", "8", "31"]))
    for mark in ("\\N", "guest"):
        with pytest.raises(TypeError, match="must be an id"):
            spelt.add([("7", mark)])
