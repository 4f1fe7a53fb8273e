import pytest

from tests.io.files import TRIANGLE, cases, edges_of, read, weights_of


def test_edges_are_undirected_unless_asked():
    assert edges_of(read("source,target\nb,a\n")) == [("a", "b"), ("b", "a")]
    assert edges_of(read("source,target\nb,a\n", directed=True)) == [("b", "a")]


def test_repeats_and_self_loops_are_kept_once_and_counted():
    data = read("source,target\na,b\nb,a\na,b\nc,c\n")
    assert edges_of(data) == [("a", "b"), ("b", "a"), ("c", "c")]
    counts = [data.summary[key] for key in ("edges", "repeated_edges", "self_loops")]
    assert counts == [2, 2, 1]
    assert data.summary["isolated_nodes"] == 1


def test_nodes_are_ordered_by_value_whatever_the_order_of_rows():
    rows = ["10,b", "9,a", "-1,10"]
    forward, backward = read("\n".join(rows)), read("\n".join(reversed(rows)))
    assert forward.node_ids == backward.node_ids == ["-1", "9", "10", "a", "b"]
    assert forward.edge_index.equal(backward.edge_index)


@cases(
    {
        "named": ("weight,from,to,year\n2.5,b,a,1999\n4,b,c,2001\n", {}),
        "unnamed": ("b a 2.5\nb c 4\n", {}),
        "unnamed, decimal commas": ("b;a;2,5\nb;c;4,0\n", {}),
        "by name": ("from,to,year,km\nb,a,1999,2.5\nb,c,2001,4\n", {"weight_column": "KM"}),
        "asked for": ("from,to,km\nb,a,2.5\nb,c,4\n", {"weighted": True}),
        "by number": (
            "2.5,a,b\n4,c,b\n",
            {"source_column": 3, "target_column": 2, "weight_column": 1},
        ),
    }
)
def test_a_weight_follows_its_edge_both_ways(text, expected):
    weights = {("a", "b"): 2.5, ("b", "a"): 2.5, ("b", "c"): 4, ("c", "b"): 4}
    assert weights_of(read(text, **expected)) == weights


def test_a_third_column_of_another_name_is_left_out_and_said_to_be():
    data = read("source,target,time\na,b,1700000000\n")
    assert data.edge_weight is None
    assert "left out 'time'" in data.summary["notes"][0]
    assert read("1 2 1700000000\n", weighted=False).edge_weight is None


def test_an_edge_with_two_weights_is_refused_unless_they_are_its_two_directions():
    text = "source,target,weight\na,b,1\nb,a,2\n"
    with pytest.raises(ValueError, match=r"row 3: the edge from 'b' to 'a'.*`directed`"):
        read(text)
    assert weights_of(read(text, directed=True)) == {("a", "b"): 1, ("b", "a"): 2}


def test_an_edge_to_a_node_without_features_is_refused_or_filled():
    features = "id,f\na,1\nB,2\nc,3\n"
    with pytest.raises(ValueError, match=r"edges\.csv, row 3: node 'b' has no features.*is 'B'"):
        read(features=features)
    data = read(features="id,f\na,1\nc,3\n", fill_features=True)
    assert data.x.tolist() == [[1], [0], [3]]
    assert "features.csv: gave empty cells to 1 node that it lacks" in data.summary["notes"]


def test_a_first_column_named_id_that_repeats_holds_nodes():
    data = read("id,friend,since\na,b,2001\na,c,2002\n", directed=True)
    assert edges_of(data) == [("a", "b"), ("a", "c")]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"source_column": "start"}, "no column 'start'.*columns are 'source', 'target'"),
        ({"source_column": 1, "target_column": 1}, "one column of sources and another"),
        ({"weighted": True}, "must have weights"),
        ({"weighted": False, "weight_column": "w"}, "conflicts"),
        ({"label_column": "y"}, "no effect without `labels`"),
        ({"id_column": "id"}, "no effect without"),
        ({"decimal": ";"}, "`decimal` is ';'"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        read(TRIANGLE, **options)


@cases(
    {
        "numbers": "when,from,to\n90,a,b\n120,b,c\n60,b,a\n",
        "written dates": "u,v,when\na,b,1 Jan 1970 0:01:30\nb,c,1.1.1970 0:02\nb,a,1.1.1970 0:01\n",
        "first column": "when,who,whom\n90,a,b\n120,b,c\n60,b,a\n",
        "dates": "u,v,when\na,b,1970-01-01 00:01:30\nb,c,1970-01-01 00:02\nb,a,1970-01-01 00:01\n",
    }
)
def test_an_edge_has_the_earliest_of_its_times(text):
    data = read(text, time_column="when")
    assert edges_of(data) == [("a", "b"), ("b", "a"), ("b", "c"), ("c", "b")]
    assert data.edge_time.tolist() == [60, 60, 120, 120] and data.edge_weight is None


@pytest.mark.parametrize("first, second", [("1", ""), ("2024-01-02", "soon"), ("1/2/2024", "")])
def test_a_cell_that_is_no_time_is_refused(first, second):
    with pytest.raises(ValueError, match=r"column 't'.* 2024-01-31"):
        read(f"source,target,t\na,b,{first}\nb,c,{second}\n", time_column="t")
