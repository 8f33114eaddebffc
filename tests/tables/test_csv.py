import pytest

from jaggraph import Source
from jaggraph._sources.csv import CsvReader

CLEAN = [(7, [0.5, 1200.25], ["é", "NA"]), (8, [None], ["a"])]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("id,t,s\n7,0.5,é\n7,1200.25,NA\n8,,a\n", {}),
        ("\tid\tt\ts\n0\t7\t0.5\té\n1\t7\t1200.25\tNA\n2\t8\tNaN\ta\n", {}),
        ("id;t;s\r\n7;0,5;é\r\n7;1200,25;NA\r\n;;\r\n8;;a", {}),
        ("\ufeffsep=;\nid;t;s\n7;0.5;é\n7;1200.25;NA\n8;;a\n", {}),
        ("sep=:\n\nid:t:s\n7:0.5:é\n7:1200.25:NA\n8::a\n", {}),
        ("id;t;s\n7;0,5;é\n7;1.200,25;NA\n8;;a\n", {"thousands": "."}),
        ('id,t,s\n7,0.5,é\n7,"1,200.25",NA\n8,,a\n', {"thousands": ","}),
        ('id,t,s\n7,"0,5",é\n7,"1200,25",NA\n8,,a\n', {"decimal_point": ","}),
        (
            '"Run 5\nid,t,s\n-,ns,-\n7,0.5,é\n7,1200.25,NA\n8,?,a\n',
            {"skip_rows": 1, "skip_rows_after_names": 1, "null_values": ["?"]},
        ),
        (
            "7 0.5 'é'\n7 1200.25 NA\n8 nan a\n",
            {"column_names": ["id", "t", "s"], "delimiter": " ", "quote_char": "'"},
        ),
        ("id,t,s\n7,0.5,é\n7,1200.25,NA\n8,,a\n".encode("utf-16"), {"encoding": "utf-16"}),
        ("id,t,s\n7.0,0.5,é\n7.0,1200.25,NA\n8.0,,a\n", {"column_types": {"id": "int64"}}),
    ],
)
def test_a_file_as_people_save_it_equals_the_clean_one(text, options, write, read):
    assert read(Source(write("a.csv", text), group_by="id", csv=options), "id", "t", "s") == CLEAN


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id;t\n1;1,234\n", "decimal_point or thousands"),
        ("id;t;u\n1;1.234;0.5\n2;1,5;1\n", "'1,5' is not one"),
        ('id,t\n1,"1,2"\n', "decimal_point or thousands"),
        ("A title\nid,t\n1,2\n", "skip_rows"),
        ("id,t\n1,2\n3,4,5\n", "Expected 2 columns"),
        ("id,t\n1,é\n".encode("latin-1"), "encoding"),
        ("id,t,n\n" + "".join(f"{n},0.5,{chr(34) * (n == 2)}bad\n" for n in range(10_000)), "line 4 of"),
    ],
    ids=range(7),
)
def test_a_doubtful_file_is_refused_with_the_cause(text, cause, write, refused):
    message = refused(write("a.csv", text), "t")
    assert cause in message and "a.csv" in message


def test_a_doubtful_column_stops_only_those_who_name_it(write, read):
    write("a.csv", "t,u\n1,1\n2,2\n3,3O\n")
    assert read("a.csv", "t") == [(1,), (2,), (3,)]
    assert read(Source("a.csv", csv={"column_types": {"u": "string"}}), "u") == [("1",), ("2",), ("3O",)]


def test_the_types_are_found_once_for_each_version_of_a_file(write, read, monkeypatch):
    assert read(write("a.csv", "t\n1\n"), "t") == [(1,)]
    with monkeypatch.context() as patch:
        patch.setattr(CsvReader, "_survey", None)
        assert read("a.csv", "t") == [(1,)]
    assert read(write("a.csv", "t\nx\n"), "t") == [("x",)]
