from pathlib import Path

import pytest
from torch_geometric.data import HeteroData

from pyg_sage_ext.io.description import describe
from pyg_sage_ext.io.options import Options
from tests.io.files import cases, features_of, labels_of, read, read_for_model, saved

RATINGS = "userId,movieId,timestamp\n1,2,30\n2,1,20\n1,1,10\n3,2,40\n1,2,5\n"
TYPES = {"source_type": "user", "target_type": "movie"}
WROTE = "{edges: wrote.csv, source_type: author, target_type: paper, name: wrote}"
PAPER = "paper: {features: papers.csv, labels: papers.csv, label_column: area}"


def links(data, relation):
    sources, targets = data[relation[0]].node_ids, data[relation[2]].node_ids
    return [(sources[s], targets[t]) for s, t in data[relation].edge_index.T.tolist()]


def described(nodes=(PAPER,), edges=(WROTE,), more=""):
    pytest.importorskip("yaml")
    saved("data/papers.csv", "id,year,area\n1,2020,ml\n2,2021,db\n3,2022,\n")
    saved("data/wrote.csv", "author,paper\n1,2\n7,1\n7,2\n")
    saved("data/cites.csv", "source,target,weight\n2,1,0.5\n")
    lines = ["nodes:", *(f"  {n}" for n in nodes), "edges:", *(f"  - {e}" for e in edges), more]
    return saved("data/graph.yaml", "\n".join(lines))


def test_each_type_has_its_own_ids_and_each_relation_its_reverse():
    data = read(RATINGS, **TYPES, time_column="timestamp")
    assert isinstance(data, HeteroData) and data.validate()
    assert (data["user"].node_ids, data["movie"].node_ids) == (["1", "2", "3"], ["1", "2"])
    forward, reverse = ("user", "to", "movie"), ("movie", "rev_to", "user")
    assert (data.edge_types, data.predict) == ([forward, reverse], forward)
    assert links(data, forward) == [("1", "1"), ("1", "2"), ("1", "2"), ("2", "1"), ("3", "2")]
    assert links(data, reverse) == [pair[::-1] for pair in links(data, forward)]
    assert (
        data[forward].edge_time.tolist() == data[reverse].edge_time.tolist() == [10, 5, 30, 20, 40]
    )


def test_a_directed_relation_has_no_reverse():
    assert read(RATINGS, **TYPES, directed=True).edge_types == [("user", "to", "movie")]


@cases(
    {
        "swapped": "movie_id,stars,user_id\n9,5,1\n",
        "words": "movie,user\n9,1\n",
        "other names": "who,what\n1,9\n",
        "no header": "1,9\n",
    }
)
def test_a_column_named_after_a_type_holds_that_type(text):
    assert links(read(text, **TYPES), ("user", "to", "movie")) == [("1", "9")]


def test_the_short_forms_features_go_to_the_type_that_their_ids_name():
    movies = "{},year\n1,1995\n2,1996\n3,1997\n"
    data = read(RATINGS, **TYPES, features=movies.format("movieId"))
    assert "x" in data["movie"] and "x" not in data["user"]
    with pytest.raises(ValueError, match="may describe either of 'user', 'movie'"):
        read("1,2\n2,1\n3,3\n", **TYPES, features=movies.format("id"))
    data = read("1,2\n7,1\n9,3\n", **TYPES, features=movies.format("id"))
    assert "x" in data["movie"] and "x" not in data["user"]
    with pytest.raises(ValueError, match=r"describes 'user' and .* 'movie'.*`graph`"):
        read(RATINGS, **TYPES, features=movies.format("movieId"), labels="user,label\n1,a\n")


def test_one_type_alone_is_refused():
    with pytest.raises(ValueError, match="`target_type` is missing"):
        read(RATINGS, source_type="user")


def test_a_graph_file_joins_tables_relative_to_itself():
    cites = "{edges: cites.csv, source_type: paper, target_type: paper, name: cites, predict: true}"
    path = described(edges=(WROTE, cites))
    data = read(None, graph=path)
    assert data.validate() and data.predict == ("paper", "cites", "paper")
    assert features_of(data["paper"]) == {"1": [2020], "2": [2021], "3": [2022]}
    assert labels_of(data["paper"]) == {"1": "ml", "2": "db"}
    assert data["author"].node_ids == ["1", "7"]
    assert links(data, ("paper", "rev_wrote", "author")) == [("2", "1"), ("1", "7"), ("2", "7")]
    assert links(data, data.predict) == [("1", "2"), ("2", "1")]
    assert data[data.predict].edge_weight.tolist() == [0.5, 0.5]
    assert len(data.edge_types) == 3
    assert {file.name for file in describe(Options(graph=path)).files()} == {
        "papers.csv",
        "wrote.csv",
        "cites.csv",
    }


def test_a_type_without_a_table_has_the_ids_of_all_its_relations():
    saved("data/knows.csv", "source,target\n7,8\n")
    knows = "{edges: knows.csv, source_type: author, target_type: author, directed: yes}"
    data = read(None, graph=described(edges=(WROTE, knows)))
    assert data["author"].node_ids == ["1", "7", "8"]
    assert links(data, ("author", "to", "author")) == [("7", "8")]


def test_an_option_beside_the_file_holds_where_an_entry_does_not_set_it():
    cites = "{edges: cites.csv, source_type: paper, target_type: author, directed: false}"
    data = read(None, graph=described(edges=(WROTE, cites)), directed=True)
    assert [name for _, name, _ in data.edge_types] == ["wrote", "to", "rev_to"]


def test_a_columns_name_stays_text():
    path = described(nodes=["paper: {features: p.csv, categorical: [no, 007]}"])
    saved("data/p.csv", "id,no,007\n1,1,2\n2,1,2\n")
    assert set(read(None, graph=path)["paper"].summary["columns"].values()) == {"category"}


@pytest.mark.parametrize("papers", ["id,year\n1,1\n2,2\n", "id,area,year\n1,3,1\n2,x,2\n"])
def test_a_model_reads_a_graph_file_without_its_labels(papers):
    path = described()
    saved("data/papers.csv", papers)
    paper = read_for_model(Options(graph=path), {"paper": {"year": "number"}})["paper"]
    assert "y" not in paper and features_of(paper) == {"1": [1], "2": [2]}


@cases(
    {
        "unknown type": (
            {"nodes": ["papers: {features: papers.csv}"]},
            "line 2: no relation has the type 'papers'.*Is 'paper' meant",
        ),
        "top key": ({"more": "labels: x"}, "line 5: the file cannot have the key 'labels'"),
        "node key": ({"nodes": ["paper: {feature: x}"]}, "line 2: .*'feature'. Is 'features'"),
        "edge key": ({"edges": [WROTE[:-1] + ", labels: x}"]}, "line 4: .* the key 'labels'"),
        "repeated key": ({"nodes": [PAPER, PAPER]}, "line 3: `nodes` has the key 'paper' twice"),
        "two labelled types": (
            {"nodes": [PAPER, "author: {labels: papers.csv}"]},
            "line 3: both 'paper' and 'author' have `labels`",
        ),
        "no type": ({"edges": ["{edges: wrote.csv, source_type: a}"]}, "`target_type` is missing"),
        "same relation": ({"edges": [WROTE, WROTE]}, "line 5: .*Give each its own `name`"),
        "two to predict": (
            {"edges": [WROTE.replace("wrote}", f"{name}, predict: true}}") for name in "ab"]},
            "line 5: .*has `predict: true` too",
        ),
        "no truth": ({"edges": [WROTE[:-1] + ", directed: 2}"]}, "must be true or false"),
        "no file": ({"nodes": ["paper: {features: p.csv}"]}, "line 2: `features` names .*p.csv"),
        "needless key": ({"nodes": ["paper: {text: t}"]}, "line 2: `text` has no effect"),
        "no edges": ({"edges": []}, "`edges` must list the relations"),
        "no mapping": ({"nodes": ["paper: papers.csv"]}, "line 2: the type 'paper' must hold keys"),
        "broken": ({"more": "a: [b"}, " is not valid YAML: .*line 5"),
    }
)
def test_a_fault_in_a_graph_file_is_named_with_its_line(text, expected):
    with pytest.raises(ValueError, match=rf"^data/graph\.yaml.*{expected}"):
        read(None, graph=described(**text))


def test_an_id_that_its_types_table_lacks_is_refused_with_its_row():
    path = described()
    saved("data/wrote.csv", "author,paper\n1,2\n1,9\n")
    with pytest.raises(ValueError, match=r"wrote\.csv, row 3: paper '9' .* not in data/papers"):
        read(None, graph=path)
    path.write_text(path.read_text().replace("area}", "area, fill_features: true}"))
    assert read(None, graph=path)["paper"].node_ids == ["1", "2", "3", "9"]

    path = described(nodes=["paper: {features: papers.csv, labels: labels.csv}"])
    Path("data/labels.csv").write_text("id,label\n1,a\n8,b\n")
    with pytest.raises(ValueError, match=r"labels\.csv, row 3: paper '8' is not in data/papers"):
        read(None, graph=path)


def test_a_question_about_an_entry_offers_its_keys():
    path = described()
    saved("data/papers.csv", "id,year,area\n1,2020,ml\n2,2021,NA\n")
    with pytest.raises(ValueError, match=r'give `missing: \["NA"\]` in its entry'):
        read(None, graph=path)


def test_types_that_differ_only_in_letter_case_are_refused():
    cites = "{edges: cites.csv, source_type: Paper, target_type: Paper}"
    with pytest.raises(ValueError, match=r"line 5: .*'paper' and 'Paper'"):
        read(None, graph=described(edges=(WROTE, cites)))


def test_a_model_remembers_the_keys_of_an_entry():
    path = described(nodes=["paper: {features: papers.csv, id_column: key}"])
    saved("data/papers.csv", "id,key\n2,1\n1,2\n")
    record = read(None, graph=path).read_options
    path.write_text(path.read_text().replace(", id_column: key", ""))
    assert features_of(read_for_model(Options(graph=path), {}, record)["paper"])["1"] == [2]
    saved("data/papers.csv", "id,new_key\n2,1\n1,2\n")
    with pytest.raises(ValueError, match=r"no column 'key' for `id_column`. The model was trained"):
        read_for_model(Options(graph=path), {}, record)
