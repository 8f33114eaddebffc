import pytest

from jaggraph import DataError, EventDataModule, Join, Source
from jaggraph._formats.csv import CsvReader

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


@pytest.mark.parametrize(
    ("name", "text", "options", "column"),
    [
        ("clicks.txt", "id,t\n1,2\n", {}, "t"),
        ("clicks.dat", "id t\n1 2\n", {"delimiter": " "}, "t"),
        ("clicks", "id;t\n1;2\n", {}, "t"),
        ("a.tsv", "id\tE, GeV, true\n1\t2\n", None, "E, GeV, true"),
        ("a.tsv.gz", "id\tE, GeV, true\n1\t2\n", None, "E, GeV, true"),
        ("a.csv", '"E, GeV";n\n2;1\n', None, "E, GeV"),
        ("a.csv", '"a;b;c",n\n2,1\n', None, "a;b;c"),
    ],
)
@pytest.mark.parametrize("by_folder", [False, True])
def test_the_option_the_suffix_and_quotes_say_how_to_read(
    name, text, options, column, by_folder, write, read
):
    write("in/README.md", "notes")
    path = write(f"in/{name}", text)
    assert read(Source("in" if by_folder else path, csv=options), f'col("{column}")') == [(2,)]


@pytest.mark.parametrize("length", [300, 3000])
def test_a_header_may_be_long(length, write, read):
    names = [f"c{number}".ljust(length, "x") for number in range(999)]
    write("a.csv", ",".join([*names, "last"]) + "\n" + ",".join(map(str, range(1000))) + "\n")
    assert read("a.csv", "last") == [(999,)]


@pytest.mark.parametrize("first", ["0,1", "0,1,2", "1,2", "0", "0;1"])
def test_a_first_line_of_numbers_is_never_taken_for_a_header(first, write, refused):
    assert "begins with numbers" in refused(write("a.csv", f"{first}\n{first}\n"), 'col("0")')


def test_an_error_names_the_table_and_the_option(write, refused):
    write("hits.csv", "id,t\n1,1\n2,2\n3,3\n")
    source = Source("hits.csv", join={"truth": Join("truth.csv", "id")})
    write("truth.csv", "id,y\n1,0.5\n2,0.x\n3,1.5\n")
    message = refused(source, "truth.y")
    assert "truth.csv" in message and "'0.x'" in message and "hits.csv" not in message
    for title in ("Run 5", "Run 5,", "Run 5, March"):
        assert "skip_rows" in refused(write("a.csv", f"{title}\nid,t\n1,2\n"), "t")


@pytest.mark.parametrize(
    ("files", "values"),
    [
        ([["098", "099"], ["100", "101"]], ["098", "099", "100", "101"]),
        ([["100", "101"], ["098", "099"]], ["100", "101", "098", "099"]),
        ([["NA", "US"], ["NA", "NA"]], ["NA", "US", "NA", "NA"]),
        ([["1"], ["X", "Y"]], ["1", "X", "Y"]),
        ([["1", "2"], ["2.5"], ["NA"]], [1, 2, 2.5, None]),
        ([["true"], ["maybe", "no"]], ["true", "maybe", "no"]),
    ],
)
def test_a_column_has_one_type_in_all_files(files, values, write, read):
    for number, cells in enumerate(files):
        write(f"in/{number}.csv", "n,id\n" + "".join(f"0,{cell}\n" for cell in cells))
    assert read("in", "id") == [(value,) for value in values]
    groups = {f"group{number}": f"in/{number}.csv" for number in range(len(files))}
    assert read(groups, "id") == [(value,) for value in values]


def test_text_can_be_read_as_a_number(write, read):
    write("a.csv", "month\n01\n12\n")
    assert read("a.csv", "month", "int(month)", "float(month) / 2") == [("01", 1, 0.5), ("12", 12, 6)]


def test_a_hashed_column_is_text_in_every_split_or_in_none(write):
    splits = {"val": write("val.csv", "code\n3605\n0117\n"), "test": write("test.csv", "code\n3605\n117\n")}

    def hashes(split, expression, **csv):
        sources = {name: Source(path, csv=csv) for name, path in splits.items()}
        return EventDataModule(**sources, event={"h": expression}).preview(split)["h"].tolist()

    for split in splits:
        with pytest.raises(DataError, match=r"text in .*val\.csv and numbers in .*test\.csv.*column_types"):
            hashes(split, "hash(code)")
    assert hashes("val", "hash(int(code))") == hashes("test", "hash(int(code))")
    val, test = (hashes(split, "hash(code)", column_types={"code": "string"}) for split in splits)
    assert val[0] == test[0] and val[1] != test[1]


def test_a_column_that_was_text_in_training_is_text_afterwards(write):
    trained = EventDataModule(train=write("a.csv", "code\n3605\n0117\n"), event={"h": "hash(code)"})
    trained.setup()
    later = EventDataModule(test=write("b.csv", "code\n3605\n117\n"), event={"h": "hash(code)"})
    later.setup()
    later.load_state_dict(trained.state_dict())
    assert later.preview("test")["h"][0] == trained.preview(entries=[0])["h"][0]


@pytest.mark.parametrize("codes", [("117", "0117"), ("0117", "117")])
def test_a_key_of_text_does_not_join_one_of_numbers(codes, write, refused):
    write("a.csv", f"code\n3605\n{codes[0]}\n")
    write("b.csv", f"code,y\n3605,1\n{codes[1]},2\n")
    assert "column_types" in refused(Source("a.csv", join={"b": Join("b.csv", "code")}), "b.y")


def test_keys_that_are_one_number_are_two_events(write, read):
    write("a.csv", "id,t\n1.1,1\n1.10,2\n1.10,3\n1.2,4\n")
    assert read(Source("a.csv", group_by="id"), "t") == [([1],), ([2, 3],), ([4],)]


def test_a_point_beside_decimal_commas_is_never_guessed(write, read, refused):
    write("a.csv", "n;t\n950;0,5\n1.200;1,5\n")
    assert "thousands" in refused("a.csv", "n")
    assert read(Source("a.csv", csv={"thousands": "."}), "n", "t") == [(950, 0.5), (1200, 1.5)]


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-05-31", "2024-06-02"],
        ["2024-05-31 23:59:59", "2024-06-01 00:00:01"],
        ["2024-05-31T23:59:59Z", "2024-06-01T00:00:01.5Z"],
        ["2024-05-31 23:59:59+00", "2024-06-01 00:00:01+00"],
        ["2024-06-01T01:00:00+02:00", "2024-05-31T23:00:00-02:00"],
    ],
)
def test_iso_dates_are_times(cells, write, read):
    write("a.csv", "id,when\n" + "".join(f"1,{cell}\n" for cell in cells))
    assert read("a.csv", 'when >= "2024-06-01"') == [(False,), (True,)]
    assert read(Source("a.csv", group_by="id"), "when[1] - when[0] > 0") == [(True,)]


def test_other_times_have_an_order_once_their_format_is_given(write):
    write("a.csv", "id,when,n\n1,3/1/2021 10:05,2\n1,3/1/2021 9:45,1\n1,12/1/2021 8:00,3\n")

    def in_order(**csv):
        source = Source("a.csv", group_by="id", csv=csv)
        return EventDataModule(test=source, nodes={"x": "n", "sort_by": "when"}).preview("test").x.tolist()

    with pytest.raises(DataError, match="timestamp_parsers"):
        in_order()
    assert in_order(timestamp_parsers=["%m/%d/%Y %H:%M"]) == [1, 2, 3]


def test_a_name_that_comes_twice_stops_only_those_who_use_it(write, read, refused):
    write("a.csv", "id,note,t,note\n1,a,2,b\n")
    assert read("a.csv", "id", "t") == [(1, 2)]
    assert 'several columns named "note"' in refused("a.csv", "note")
