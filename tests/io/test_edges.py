import numpy as np
import pytest

from tests.io.files import TRIANGLE, cases, edges_of, labels_of, read, readings, saved, weights_of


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
    with pytest.raises(ValueError, match=r"row 3: the edge from 'b' to 'a'.*`directed=True`"):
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
def test_with_times_repeated_edges_are_events(text):
    data = read(text, time_column="when")
    assert edges_of(data) == [*[("a", "b")] * 2, *[("b", "a")] * 2, ("b", "c"), ("c", "b")]
    assert data.edge_time.tolist() == [60, 90, 60, 90, 120, 120] and data.edge_weight is None


@pytest.mark.parametrize("first, second", [("1", ""), ("2024-01-02", "soon"), ("1/2/2024", "")])
def test_a_cell_that_is_no_time_is_refused(first, second):
    with pytest.raises(ValueError, match=r"column 't'.* 2024-01-31"):
        read(f"source,target,t\na,b,{first}\nb,c,{second}\n", time_column="t")


@cases(
    {
        "seconds": "1 2 1289241912\n1 3 1289241999\n",
        "dates": "1,2,20240131\n1,3,20231201\n",
        "months": "1,2,202401\n1,3,201912\n",
        "seconds, one of them unknown": "1 2 0\n1 3 1289241999\n2 3 1289241912\n",
        "years": "1,2,1999\n1,3,2017\n",
        "seconds from the start": "".join(f"0 {i} {i * i}\n" for i in range(30)),
    }
)
def test_unnamed_weights_that_may_be_times_are_asked_about(text):
    times, weights, neither = (read(text, **each) for each in readings(text, match="no weight"))
    assert ("edge_time" in times, "edge_weight" in times) == (True, False)
    assert "edge_weight" in weights and "edge_weight" not in neither


NUMBERED = "\n1,2\n2,1\n1,1\n3,2\n"


@pytest.mark.parametrize(
    "names",
    [
        *("userId,movieId", "student,subject", "DRUG_ID,TARGET_ID", "user,city"),
        *("source_user,target_item", ":START_ID(User),:END_ID(Movie)"),
    ],
)
def test_ends_named_for_two_things_whose_ids_overlap_are_asked_about(names):
    two, one = readings(names + NUMBERED, match="different things, but the ends have 2 ids")
    assert [read(names + NUMBERED, **each).num_nodes for each in (two, one)] == [5, 3]
    assert read(names + "\n1,7\n2,7\n").num_nodes == 3


def test_a_file_that_calls_itself_bipartite_needs_two_types():
    text = "% bip unweighted\n% 4 3 2" + NUMBERED.replace(",", " ")
    assert read(text, **readings(text, match="says 'bip'")[0]).num_nodes == 5


@pytest.mark.parametrize(
    "names",
    [
        *("txId1,txId2", "user_id,friend_id", "payer,payee", "citing,cited", "i,j", "src,dst"),
        *("FromNodeId,ToNodeId", "subject,object", ":START_ID(User),:END_ID(User)"),
    ],
)
def test_ends_named_for_their_part_in_an_edge_are_not(names):
    assert read(names + NUMBERED).num_nodes == 3


@cases(
    {
        "names": "txn,payer,payee\nt1,a,b\nt2,b,c\nt3,a,c\n",
        "numbers": "txn,payer,payee,sum\n1,1,2,0.5\n2,2,1,7\n3,1,2,1\n",
        "two kinds": "order,buyer,item\no1,a,x\no2,b,y\no3,a,y\n",
    }
)
def test_a_first_column_that_never_repeats_is_asked_about(text):
    ends = readings(text, header=True, match="which columns are the ends")[1]
    assert list(ends.values()) == text.split("\n")[0].split(",")[1:3]
    assert read(text, header=True, **ends).num_nodes <= 4


PEOPLE = [(f"p{row % 20}", f"p{(row * 7 + 1) % 19}", row) for row in range(60)]
SHOP = {"source_type": "customer", "target_type": "product"}


@cases(
    {
        "a date first": ("date,payer,payee", "2024-01-01,{0},{1}"),
        "an amount between": ("payer,sum,payee", "{0},{2}.5,{1}"),
        "the edges' own ids": ("id,who,whom", "{2},{0},{1}"),
        "a year last": ("who,whom,year", "{0},{1},19{2}"),
    }
)
def test_the_only_columns_that_can_be_the_ends_are_taken(text, expected):
    data = read("\n".join([text, *(expected.format(*row) for row in PEOPLE)]), header=True)
    assert set(data.node_ids) == {f"p{number}" for number in range(20)}


def test_the_ids_of_the_features_show_which_columns_are_the_ends():
    edges = "txn,payer,payee\n" + "".join(f"t{row},{a},{b}\n" for a, b, row in PEOPLE)
    features = "id,age\n" + "".join(f"p{number},{number}\n" for number in range(20))
    assert read(edges, features=features).summary["ends"] == ["payer", "payee"]


def test_a_column_of_managers_is_an_end_and_their_salaries_are_not():
    rows = "".join(f"{row},{row // 5 or ''},{50_000 + row % 7}\n" for row in range(1, 40))
    data = read("id,manager_id,salary\n" + rows)
    assert data.summary["ends"] == ["id", "manager_id"] and data.summary["edges"] == 35


@cases(
    {
        "dates": ("Card_number,Date,productName\n7,21-07-2015,milk\n8,22-07-2015,tea\n", {}),
        "one flag": ("BillNo;Sku;Count;CustomerID\n1;milk;2;7\n2;tea;1;8\n", {"target_column": 2}),
    }
)
def test_an_end_is_found_by_its_type_beside_other_columns(text, expected):
    data = read(text, **SHOP, **expected)
    assert (data["customer"].node_ids, data["product"].node_ids) == (["7", "8"], ["milk", "tea"])


def test_ids_that_look_like_fractions_are_not_passed_over_for_numbers():
    text = "paper,author,year\n0704.0001,ann,2007\n0704.0001,bob,2007\n0812.1234,ann,2008\n"
    assert readings(text, match="which columns")[1]["source_column"] == "paper"


def test_one_usual_name_does_not_make_an_end():
    data = read("customer,item,start,end,target\n7,8,1,2,0\n7,9,1,2,1\n", **SHOP)
    assert data["product"].node_ids == ["8", "9"]


def test_two_columns_that_may_hold_a_type_are_asked_about():
    text = "BillNo;Sku;Count;BuyerID\n1;milk;2;7\n1;tea;1;7\n"
    found = readings(text, **SHOP, target_column="Sku", match="which columns")
    assert [each["source_column"] for each in found] == ["BillNo", "BuyerID"]


@pytest.mark.parametrize("names", [False, True])
@pytest.mark.parametrize("weights", [1, 0.37])
def test_an_adjacency_matrix_is_not_read_as_edges(names, weights):
    matrix = (np.random.default_rng(0).random((30, 30)) < 0.3) * weights
    rows = [f"n{i}," * names + ",".join(map(str, row)) for i, row in enumerate(matrix.tolist())]
    top = ["," + ",".join(f"n{i}" for i in range(30))] * names
    readings("\n".join(top + rows), match="adjacency matrix")


@pytest.mark.parametrize("mark", ["", "\\N", "NA", "#REF!", "NULL"])
def test_a_row_with_an_empty_end_is_no_edge_and_is_counted(mark):
    data = read(f"source,target\n1,2\n{mark},9\n2,3\n3,{mark}\n", directed=True)
    assert edges_of(data) == [("1", "2"), ("2", "3")] and data.num_nodes == 3
    assert data.summary["incomplete_edges"] == 2


def test_a_word_among_numbered_nodes_is_asked_about():
    text = "source,target\n1,2\n2,3\nguest,3\n"
    empty, node = readings(text, match="'guest' may mean no node")
    assert [read(text, **each).num_nodes for each in (empty, node)] == [3, 4]
    assert read(text, features="id,p\n1,1\n2,1\n3,1\nguest,1\n").num_nodes == 4


@pytest.mark.parametrize("options", [{}, {"time_column": "day"}])
def test_a_purchase_repeated_with_another_amount_is_another_edge(options):
    text = "from,to,weight,day\na,b,2,1\na,b,5,2\na,b,2,3\n"
    data = read(text, directed=True, **options)
    assert data.edge_weight.tolist() == ([2, 2, 5] if options else [2, 5])
    assert data.summary["repeated_edges"] == (not options)
    assert not options or data.edge_time.tolist() == [1, 3, 2]


@cases(
    {
        "a relation between": ("entity1,relation,entity2", "p{one},r{kind},p{other}"),
        "the ends last": ("kind,block,from_address,to_address", "k{kind},b{one},p{one},p{other}"),
    }
)
def test_columns_that_share_more_ids_than_the_ends_are_asked_about(text, expected):
    rows = [expected.format(kind=row % 3, one=row % 20, other=row % 19) for row in range(60)]
    text = "\n".join([text, *rows])
    ends = readings(text, header=True, match="which columns are the ends")[1]
    assert read(text, header=True, **ends).num_nodes == 20


def test_two_ratings_of_one_scale_are_not_taken_for_ends():
    rows = "".join(f"u{row % 20},i{row % 19},{row % 5},{row % 4}\n" for row in range(60))
    assert read(f"user,item,food,service\n{rows}", header=True).num_nodes == 39


@cases({"commas": "a\tb,c\nb\tc,d\nc\td\n", "brackets": 'from,to\na,"[b, c]"\nb,[c]\n'})
def test_all_of_a_nodes_neighbours_in_one_cell_are_refused(text):
    readings(text, header="from" in text, match="list of neighbours. An adjacency list")


def test_unnamed_dates_in_place_of_weights_name_the_time_column():
    with pytest.raises(ValueError, match=r"'2020-01-01'.*`time_column=3`"):
        read("1 2 2020-01-01\n2 3 2020-01-02\n")


@pytest.mark.parametrize(
    "names",
    [
        ":START_ID,since:int,:END_ID",
        "who:START_ID(Person),:TYPE,whom:END_ID(Person)",
        "head,relation,tail",
        "from_id,year,to_id",
    ],
)
def test_named_ends_need_not_come_first(names):
    data = read(f"{names}\na,2001,b\nb,2002,c\n", directed=True)
    assert edges_of(data) == [("a", "b"), ("b", "c")]


def test_neo4j_names_the_id_the_label_and_the_weight():
    edges, nodes = ":END_ID,:START_ID,weight:float\nb,a,2\n", "age:int,pid:ID(P),:LABEL\n3,a,x\n"
    data = read(edges, labels=nodes, directed=True)
    assert (weights_of(data), labels_of(data)) == ({("a", "b"): 2}, {"a": "x"})


@pytest.mark.parametrize("form", ["%.18e", "%e", "%.1f", "%f"])
def test_ids_that_were_saved_as_floats_are_whole_numbers(form):
    np.savetxt(edges := saved("e.txt", ""), [[0, 1], [1, 101]], form)
    np.savetxt(labels := saved("y.txt", ""), [[101, 2], [0, 10]], form)
    data = read(edges, labels=labels, features="id,f\n0,1\n1,2\n101,3\n", directed=True)
    assert edges_of(data) == [("0", "1"), ("1", "101")]
    assert labels_of(data) == {"101": "2", "0": "10"}


def test_an_id_that_r_wrote_with_an_exponent_is_that_number():
    data = read("source,target\n99999,1e+05\n100000,100001\n")
    assert data.node_ids == ["99999", "100000", "100001"]


def test_ids_that_only_look_like_floats_stay_as_typed():
    assert read("source,target\n1,2.0\n2,1.0\n").node_ids == ["1", "2"]
    data = read("source,target\n1.0,1.10\n2.0,1.0\n", labels="id,y\n2.0,x\n")
    assert (data.node_ids, labels_of(data)) == (["1.0", "1.10", "2.0"], {"2.0": "x"})
    with pytest.raises(ValueError, match="rounded number"):
        read("source,target\n1.234568e+08,1\n")


@pytest.mark.parametrize("other", ["ann lee", "Ann  Lee", "Ann Lee."])
def test_ids_that_differ_in_slight_marks_stay_apart_and_a_refusal_names_the_other(other):
    assert read(f"source,target\nAnn Lee,b\n{other},b\n").num_nodes == 3
    with pytest.raises(ValueError, match="is 'Ann Lee' meant"):
        read(f"source,target\n{other},b\n", features="id,p\nAnn Lee,1\nb,2\n")


@pytest.mark.parametrize("other", ["Zoë\u00a0Lee", "Zoë Lee\u200b", "Zoe\u0308 Lee"])
def test_ids_that_look_the_same_are_refused_unless_the_features_list_both(other):
    edges = f"source,target\nZoë Lee,{other}\n"
    with pytest.raises(ValueError, match="look the same"):
        read(edges)
    assert read(edges, features=f"id,p\nZoë Lee,1\n{other},2\n").num_nodes == 2


def test_a_rounded_id_in_the_first_row_is_named():
    with pytest.raises(ValueError, match=r"row 2: column 'source' .*rounded number"):
        read("source,target\n1.45647E+17,2\n")
