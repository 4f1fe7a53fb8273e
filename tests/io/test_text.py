"""Text tables as people save them give the clean file's result, or a message with the cause."""

import gzip
import os

import numpy as np
import pytest

from pyg_sage_ext.io.sources import text as reader
from pyg_sage_ext.io.sources.stores import Relation
from tests.io.files import (
    TRIANGLE,
    TRIANGLE_EDGES,
    cases,
    edges_of,
    features_of,
    labels_of,
    read,
    readings,
    saved,
)


@cases(
    {
        "semicolons": TRIANGLE.replace(",", ";"),
        "tabs": TRIANGLE.replace(",", "\t"),
        "bars": TRIANGLE.replace(",", "|"),
        "spaces": TRIANGLE.replace(",", " "),
        "aligned": "  a    b\n  b\tc \n  c a\n",
        "byte-order mark": "\ufeff" + TRIANGLE,
        "byte-order mark, no header": "\ufeffa,b\nb,c\nc,a\n",
        "CRLF": TRIANGLE.replace("\n", "\r\n"),
        "CR": TRIANGLE.replace("\n", "\r"),
        "mixed line ends": "source,target\r\na,b\nb,c\r\nc,a\n",
        "no last line end": TRIANGLE.strip(),
        "all quoted": '"source","target"\n"a","b"\n"b","c"\n"c","a"\n',
        "padded": "source , target\na,\tb \n b, c\nc,\u00a0a\n",
        "blank lines": "\n\nsource,target\n\na,b\n   \nb,c\n,\nc,a\n\n\n",
        "comments": '# made, by, "me"\nsource,target\na,b\n# half, way, there, now\nb,c\nc,a\n#\n',
        "title": "Friends\n\n" + TRIANGLE,
        "title with commas": "Friends, May, 2024\n" + TRIANGLE.replace(",", ";"),
        "title in a spreadsheet": "Friends,\n,\n" + TRIANGLE,
        "title above words": "My three friends\na b\nb c\nc a\n",
        "title, no header": "Friends\na,b\nb,c\nc,a\n",
        "metadata": "Exported,2024-05-01\nSource,CRM\n" + TRIANGLE,
        "metadata with a number": "Year,2024\n" + TRIANGLE,
        "sep line": "sep=;\n" + TRIANGLE.replace(",", ";"),
        "no header": "a,b\nb,c\nc,a\n",
        "other case": TRIANGLE.replace("source,target", "SOURCE,Target"),
        "other order": "target,source\nb,a\nc,b\na,c\n",
        "trailing separator": TRIANGLE.replace("\n", ",\n"),
        "trailing separator, no header": "a,b,\nb,c,\nc,a,\n",
        "pandas index": ",source,target\n0,a,b\n1,b,c\n2,c,a\n",
        "pandas defaults": ",0,1\n0,a,b\n1,b,c\n2,c,a\n",
        "pandas defaults, no index": "0,1\na,b\nb,c\nc,a\n",
        "edge ids": "edge_id,who,whom\n1,a,b\n2,b,c\n3,c,a\n",
        "joined files": "\ufeffsource,target\na,b\n\ufeffsource,target\nb,c\nc,a\n",
        "text in another column": 'source,target,note\na,b,"x, y"\nb,c,"1\n# 2"\nc,a,5" disc\n',
        "long texts": 'source,target,note\na,b,x\nb,c,x\nc,a,"' + "a; b c\n" * 9 + '"\n',
        "NetworkX": "a b {}\nb c {}\nc a {}\n",
    }
)
def test_a_saved_edge_list_reads_as_the_clean_one(text):
    data = read(text, directed=True)
    assert set(edges_of(data)) == TRIANGLE_EDGES
    assert data.node_ids == ["a", "b", "c"]
    assert data.edge_weight is None


@cases(
    {
        "SNAP": "# Directed graph: a.txt\n# Nodes: 3\n# FromNodeId\tToNodeId\n1\t2\n2\t3\n3\t1\n",
        "KONECT": "% asym unweighted\n% 3 3 3\n1 2 \n2 3 \n3 1 \n",
        "comments without a space": "#Nodes: 3\n#Edges: 3\n1 2\n2 3\n3 1\n",
        "header in a comment": "#target,source\n2,1\n3,2\n1,3\n",
        "unusual names": "paper,cites\n1,2\n2,3\n3,1\n",
    }
)
def test_a_published_edge_list_reads_as_the_clean_one(text):
    assert edges_of(read(text, directed=True)) == [("1", "2"), ("2", "3"), ("3", "1")]


@cases(
    {
        "leading zeros and long numbers": ("007,145647315578475123\n", "007 145647315578475123"),
        "hash inside": ("source,target\nC#,F#\n", "C# F#"),
        "hashtags": ("#ai,#ml\n#ml,#nlp\n", "#ai #ml #nlp"),
        "hashtag among names": ("#ai,bob\nbob,eve\neve,zoe\n", "#ai bob eve zoe"),
        "apostrophes": ("source,target\n'tis,b\nc',d\n", "'tis b c' d"),
        "missing-value words": ("source,target\nNA,null\nDE,true\n", "DE NA null true"),
        "dates": ("source,target\n2024-1-2,01/02/03\n", "01/02/03 2024-1-2"),
        "column names": ("source,water\nwater,id\nid,source\n", "id source water"),
        "like column names": ("node1,node2\nnode2,node3\n", "node1 node2 node3"),
        "letters": ("x,u\nu,v\nv,w\n", "u v w x"),
        "other scripts": ("source,target\n北京,Zoë\n", "Zoë 北京"),
    }
)
def test_ids_come_back_as_typed(text, expected):
    data = read(text)
    assert data.node_ids == expected.split()
    assert data.summary["edges"] == text.count("\n") - text.startswith("source,target")


def test_tabs_or_a_header_outrank_marks_inside_the_ids():
    assert read("Lee, A\tWu, B\nWu, B\tLee, A\n").node_ids == ["Lee, A", "Wu, B"]
    assert read("source target\ngi|1|x gi|2|x\n").node_ids == ["gi|1|x", "gi|2|x"]
    assert read("source,target\na;1;2,b;1;2\n").node_ids == ["a;1;2", "b;1;2"]


def test_quotes_protect_delimiters():
    assert read('source,target\n"Lee, Ann","a ""b"""\n').node_ids == ["Lee, Ann", 'a "b"']
    assert read('"from" "to"\n"New  York"  "Rome"\n').node_ids == ["New  York", "Rome"]


@cases(
    {
        "short row": ("source,target\na,b\n\nc\nb,c\n", "edges.csv, row 4: it has 1 cell"),
        "long rows": ("source,target\na,b\nb,c,1\nc,a,2\na,c,3\n", "row 3: it has 3 cells"),
        "long row far down": (TRIANGLE + "a,b\n" * 300 + "a,b,c,d,e\n", "Line: 305"),
        "unclosed quote": ('source,target\na,b\n"b,c\nc,a\n', "row 3: a quote opens|Line: 3"),
        "stray quotes": ('source,target\n"a,b\nb",c\n', "row 2.*several lines"),
        "changing delimiter": (TRIANGLE + "a,c\nb;a\n", "row 6: it has 1 cell"),
        "first row of another kind": ("1;2\n2,3\n3,1\n1,4\n", "row 1: it has 1 cell"),
        "header of another kind": ("target;source\n2,3\n3,1\n1,4\n", "row 1: it has 1 cell"),
        "rounded id": ("1,2\n1.45647E+17,2\n", "row 2.*rounded number"),
        "commented-out row": ("1,2\n#2,3\n3,1\n4,1\n", "row 2: '#2,3' may be a comment or data"),
        "commented-out first row": ("#77,3\n1,2\n3,1\n4,1\n", "row 1: '#77,3' may be a comment"),
        "another delimiter": ("1::10::5\n2::10::4\n", "one column.*`delimiter`"),
        "comment or node": ("a,#\n# ,a\na,b\n", "row 2: this may be a comment"),
        "header or edge": ("ann,bob\nc,d\nd,e\n", "row 1: 'ann', 'bob' may be column names"),
        "one column": ("a\nb\n", "edges.csv has one column"),
        "empty": ("\n# nothing\n", "edges.csv has no rows"),
        "header only": ("source,target\n", "edges.csv has no rows of data"),
        "Latin-1": ("source,target\nZoë,b\n".encode("latin-1"), "not UTF-8.*`encoding="),
        "UTF-16": (TRIANGLE.encode("utf-16"), "edges.csv is not UTF-8"),
        "UTF-16 without a mark": (TRIANGLE.encode("utf-16-le"), "edges.csv is not UTF-8"),
    }
)
def test_a_malformed_or_ambiguous_file_is_refused_with_its_cause(text, expected):
    with pytest.raises(ValueError, match=expected):
        read(text)


def test_header_option_or_another_file_settles_an_ambiguous_first_row():
    text = "ann,bob\nc,d\n"
    assert read(text, header=True).node_ids == ["c", "d"]
    assert read(text, header=False).node_ids == ["ann", "bob", "c", "d"]
    assert read(text, source_column="ann").node_ids == ["c", "d"]
    assert read(text, features="id,f\nc,1\nd,2\n").summary["edges"] == 1
    assert read(text, labels="id,label\nann,x\n").summary["edges"] == 2


def test_a_first_edge_between_nodes_that_no_table_repeats_is_not_dropped():
    text, ids = "ann,bob\nc,d\n", ["ann", "bob", "c", "d"]
    assert read(text, features=np.eye(4), feature_ids=ids).summary["edges"] == 2
    assert read("who,whom\nc,d\n", features=np.eye(4), feature_ids=ids).summary["edges"] == 1
    with pytest.raises(ValueError, match="may be column names or an edge"):
        read(text, features="id,f\nc,1\nd,2\n", fill_features=True)


@pytest.mark.parametrize("mark", ["::", "~", "\t", "\u00a6"])
def test_a_given_delimiter_holds_for_each_table_that_it_fits(mark):
    edges, features = TRIANGLE.replace(",", mark), "id,p\na,1\nb,2\nc,3\n"
    data = read(edges, features=features, delimiter=mark.replace("\t", r"\t"), directed=True)
    assert set(edges_of(data)) == TRIANGLE_EDGES and data.x.tolist() == [[1], [2], [3]]
    with pytest.raises(ValueError, match="No text table is split evenly at the `delimiter`"):
        read(delimiter=mark)


def test_two_marks_that_split_every_row_evenly_are_asked_about():
    text = "Lee, A|Wu, B\nWu, B|Kim, C\n"
    bar, comma = readings(text, match="splits all rows evenly")[:2]
    assert (bar, comma) == ({"delimiter": "|"}, {"delimiter": ","})
    assert read(text, **bar).node_ids == ["Kim, C", "Lee, A", "Wu, B"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "mac_roman"])
def test_an_encoding_holds_for_all_text_tables_or_for_one(encoding):
    edges, labels = "source,target\r\nZoë,€\r\n", "id,y\nZoë,é\n"
    both = read(edges.encode(encoding), labels=labels.encode(encoding), encoding=encoding)
    one = read(edges, labels=labels.encode(encoding), encoding={"labels": encoding})
    assert both.node_ids == one.node_ids == ["Zoë", "€"]
    assert labels_of(both) == labels_of(one) == {"Zoë": "é"}
    with pytest.raises(ValueError, match="`encoding` must name one encoding"):
        read(encoding="rot13")


def test_between_tabs_a_quote_may_be_text():
    data = read('source\ttarget\n"Tall Tom" Example\tb\n"open\tb\n')
    assert data.node_ids == ['"Tall Tom" Example', '"open', "b"]


def test_pandas_names_for_columns_are_told_from_a_first_edge():
    header, data = readings("0,1\n57,13\n13,99\n", match="pandas' names")
    assert read("0,1\n57,13\n13,99\n", **header).node_ids == ["13", "57", "99"]
    assert read("0,1\n57,13\n13,99\n", **data).num_nodes == 5
    assert read("0,1\n0,57\n13,99\n").num_nodes == 5


def test_one_refusal_holds_every_open_question():
    edges = "userId,movieId\n1,2\n2,1\n3,1\n"
    nodes = saved("nodes.csv", "id,age,seen,y\n1,30,1,1\n2,Unknown,2,2\n3,9,soon,tbd\n")
    with pytest.raises(ValueError) as refusal:
        read(edges, features=nodes, labels=nodes, label_column="y")
    lines = str(refusal.value).splitlines()
    assert len(lines) == 4
    assert all(any(w in line for line in lines) for w in ("source_type", "Unknown", "soon", "tbd"))


def test_the_queries_do_not_grow_with_the_columns(monkeypatch):
    queries, query = [], Relation.query
    monkeypatch.setattr(Relation, "query", lambda *given: queries.append(1) or query(*given))
    counts = []
    for width in (5, 300):
        names = [f"c{column}" for column in range(width)]
        rows = (f"{node},{','.join([node] * width)},x\n" for node in "abc")
        path = saved("nodes.csv", f"who,{','.join(names)},y\n{''.join(rows)}")
        data = read(features=path, labels=path, label_column="y", categorical=names)
        assert len(data.columns) == width
        counts.append(len(queries))
    assert counts[1] == 2 * counts[0]


def test_a_table_past_the_limit_on_columns_is_refused():
    with pytest.raises(ValueError, match=r"has 20,001 columns, and a table may have 20,000"):
        read(features="a" + ",1" * 20_000 + "\n")


def test_a_header_of_numbers_takes_no_edge_with_it():
    assert edges_of(read("0,1\n2,0\n0,1\n", header=True, directed=True)) == [("0", "1"), ("2", "0")]


def test_skipped_rows_are_in_the_summary():
    notes = read("Friends\n# May\n" + TRIANGLE + "source,target\n").summary["notes"]
    assert notes[:3] == [
        "edges.csv: skipped 1 title row: 'Friends'",
        "edges.csv: skipped 1 comment, such as '# May'",
        "edges.csv: skipped 1 repeated header",
    ]


def test_no_row_is_lost_or_miscounted_between_chunks(monkeypatch):
    monkeypatch.setattr("pyg_sage_ext.io.sources.text._CHUNK", 50)
    text = "".join(f"{i}  {i + 1}\n\n# note {i}\n" for i in range(100))
    assert edges_of(read(text, directed=True)) == [(str(i), str(i + 1)) for i in range(100)]
    with pytest.raises(ValueError, match="row 301"):
        read(text + "7\n")


def test_gzip_is_unpacked_and_a_cut_one_refused():
    packed = gzip.compress(TRIANGLE.encode())
    assert set(edges_of(read(saved("e.CSV.GZ", packed), directed=True))) == TRIANGLE_EDGES
    with pytest.raises(ValueError, match=r"e\.csv\.gz is cut short"):
        read(saved("e.csv.gz", packed[:-9]))


@cases(
    {
        "clean": "id,p,q\na,1.5,-2\nb,0.25,1000\nc,3,0\n",
        "decimal commas": "id;p;q\na;1,5;-2\nb;0,25;1000\nc;3;0\n",
        "decimal commas, no header": "a;1,5;-2,0\nb;0,25;1000,0\nc;3,0;0,0\n",
        "decimal commas and tabs": "a\t1,5\t-2,0\nb\t0,25\t1000,0\nc\t3,0\t0,0\n",
        "quoted decimal commas": 'id,p,q\na,"1,5",-2\nb,"0,25",1000\nc,3,0\n',
        "semicolons and points": "id;p;q\na;1.5;-2\nb;0.25;1000\nc;3;0\n",
        "thousands commas": 'id,p,q\na,1.5,-2\nb,0.25,"1,000.00"\nc,3,0\n',
        "thousands points": "id;p;q\na;1,5;-2\nb;0,25;1.000,0\nc;3;0\n",
        "thousands spaces": "id;p;q\na;1,5;-2\nb;0,25;1\u00a0000\nc;3;0\n",
        "other spellings": "id,p,q\na,+1.50,\u22122\nb,.25,1E3\nc,3.,FALSE\n",
    }
)
def test_numbers_read_alike_however_they_are_spelt(text):
    assert features_of(read(features=text)) == {"a": [1.5, -2], "b": [0.25, 1000], "c": [3, 0]}


@pytest.mark.parametrize("cell", ["inf", "1e39", "12 kg", "(3)", "1.2.3"])
def test_a_cell_that_is_no_finite_number_is_named(cell):
    with pytest.raises(ValueError, match=r"features\.csv, row 3: column 'q' .* finite number"):
        read(features=f"id,p,q\na,1,2\nb,3,{cell}\nc,5,6\n")


@pytest.mark.parametrize("cell, point, comma", [("1,234", 1234, 1.234), ("1.234", 1.234, 1234)])
def test_a_mark_that_may_separate_thousands_needs_the_decimal_option(cell, point, comma):
    text = f"id;p\na;{cell}\nb;2\nc;3\n"
    with pytest.raises(ValueError, match=r"row 2.*thousands separator.*`decimal='.'`"):
        read(features=text)
    assert read(features=text, decimal=".").x[0].item() == pytest.approx(point)
    assert read(features=text, decimal=",").x[0].item() == pytest.approx(comma)


def test_two_decimal_marks_in_one_file_are_refused():
    with pytest.raises(ValueError, match=r"row 3: .*'2,5', with a decimal comma.*'1\.5'"):
        read(features="id;p\na;1.5\nb;2,5\nc;3\n")


@cases(
    {
        "plain": TRIANGLE,
        "Windows": "\ufeff" + TRIANGLE.replace("\n", "\r\n") + "\r\n",
        "comments on top": "\n# Friends\n\n% May\na\tb\nb\tc\nc\ta",
        "spaces": TRIANGLE.replace(",", " "),
        "marks in cells": 'source,target,note\na,b,"5%, #1"\nb,c,"x\ny"\nc,a,z\n',
    }
)
def test_a_clean_file_is_read_where_it_lies(text, monkeypatch):
    monkeypatch.setattr(reader, "_load_untidy", None)
    if os.name == "posix":  # Windows may refuse a link, and then gets a copy.
        monkeypatch.setattr("shutil.copyfileobj", None)
    assert set(edges_of(read(text, directed=True))) == TRIANGLE_EDGES


@pytest.mark.parametrize("top", ["", "\n# one\n\n", '# "two"\n', "Title\n"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("middle", ["", "\n", "# a,b\n"])
def test_a_row_has_its_true_number_on_either_path(top, end, middle):
    text = f"{top}source,target\na,b\n{middle}b,c\nc,1.4E+17\n"
    with pytest.raises(ValueError, match=f"row {text.count(chr(10))}: column 'target' holds '1.4"):
        read(text.replace("\n", end))


def test_rows_keep_their_numbers_when_parsed_in_parallel():
    rows = "source,target,note\n" + f"a,b,{'x' * 100}\n" * 100_000
    with pytest.raises(ValueError, match=r"row 100002: column 'target' holds '1.4"):
        read(rows + "c,1.4E+17,\n" + rows)


@cases(
    {
        "counts": "3,3\n2024,5\na,b\nb,c\nc,a\n",
        "nodes in the title": "a,c\nb,a\n" + TRIANGLE,
        "open quote": 'Our 5" list; from|to\n"May\n' + TRIANGLE,
        "blank line": "c b\n\n" + TRIANGLE,
    }
)
def test_skip_rows_skips_titles_that_no_rule_sees_through(text):
    data = read(text, skip_rows=2, directed=True)
    assert set(edges_of(data)) == TRIANGLE_EDGES
    assert "skipped 2 title rows" in data.summary["notes"][0]
    with pytest.raises(ValueError, match=f"row {text.count(chr(10)) + 1}: it has 1 cell"):
        read(text + "a\n", skip_rows=2)


def test_a_refusal_below_titles_names_skip_rows():
    with pytest.raises(ValueError, match=r"row 3: it has 3 cells.*`skip_rows`"):
        read("3,3\n2024,5\na,b,1\nb,c,1\nc,a,1\n")


def test_skip_rows_takes_no_data_from_another_table_silently():
    edges, rows = "1,2\n3,4\n" + TRIANGLE, "a,x\nb,y\nc,x\n"
    assert len(labels_of(read(edges, labels="id,team\n" + rows, skip_rows=2))) == 3
    _, data = readings(edges, labels=rows, skip_rows=2, match="'a,x', 'b,y' may be data")
    assert len(labels_of(read(edges, labels=rows, **data))) == 3
    for skip in ({"edges": 2}, "edges=2", [2, "labels=0"]):
        assert len(labels_of(read(edges, labels=rows, skip_rows=skip))) == 3
    with pytest.raises(ValueError, match="`skip_rows` is '-1'"):
        read(skip_rows=-1)


@cases(
    {
        "no headers": ("1,2,3\n4,5,6\n7,8,9\n", "x\ny\nx\n"),
        "headers": ("p,q,r\n1,2,3\n4,5,6\n7,8,9\n", "team\nx\ny\nx\n"),
        "comments": ("# OGB\n1 2 3\n4 5 6\n7 8 9\n", "# teams\nx\ny\nx\n"),
    }
)
def test_row_ids_make_row_i_node_i(text, expected):
    data = read("0,1\n1,2\n", features=text, labels=expected, row_ids=True)
    assert features_of(data) == {"0": [1, 2, 3], "1": [4, 5, 6], "2": [7, 8, 9]}
    assert labels_of(data) == {"0": "x", "1": "y", "2": "x"}


def test_row_ids_do_not_override_the_ids_that_one_table_has():
    options = {"edges": "0,1\n1,2\n", "features": "1,2\n4,5\n7,8\n", "row_ids": True}
    data = read(labels="id,label\n2,x\n0,y\n1,y\n", **options)
    assert labels_of(data) == {"0": "y", "1": "y", "2": "x"}
    options["features"] = "id,p\n0,5\n1,6\n2,7\n"
    assert features_of(read(**options)) == {"0": [5], "1": [6], "2": [7]}
    options["features"] = "id,p\n2,5\n1,6\n0,7\n"
    assert features_of(read(ignore_columns="id", **options)) == {"0": [5], "1": [6], "2": [7]}


@pytest.mark.parametrize("text, nodes", [("5\n\n7\n", "02"), ('""\n5\n7\n', "12")])
def test_an_empty_row_shifts_no_row_id(text, nodes):
    data = read("0,1\n1,2\n", labels=text, row_ids=True)
    assert labels_of(data) == dict(zip(nodes, "57", strict=True))
    with pytest.raises(ValueError, match=r"one column.*`row_ids`"):
        read("0,1\n1,2\n", labels=text)


def test_an_empty_line_among_rows_of_several_cells_is_not_counted_as_a_node():
    with pytest.raises(ValueError, match=r"row 3: the line above holds no data"):
        read("0,1\n", features="5,6\n\n7,8\n", row_ids=True)


@pytest.mark.parametrize("cell", ["1_2", "1_000.5"])
def test_an_underscore_is_not_dropped_from_a_number(cell):
    with pytest.raises(ValueError, match=f"row 2: .*'{cell}'"):
        read(f"source,target,weight\na,b,{cell}\n")
    with pytest.raises(ValueError, match=cell):
        read(features=f"id,p\na,1\nb,{cell}\nc,3\n")
