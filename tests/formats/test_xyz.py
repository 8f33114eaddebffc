"""Extended XYZ, and the files that broke other tools."""

import awkward as ak
import fsspec
import pytest
from ase.data import chemical_symbols

from jaggraph import DataError, EventDataModule, to_graphs
from jaggraph._apps.main import main
from jaggraph._files import formats
from jaggraph._formats import xyz

ATOM = "H 0 0 0\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *names):
        (tmp_path / "a.xyz").write_bytes(text.encode())
        data = EventDataModule(
            test=tmp_path / "a.xyz", define={f"v{n}": name for n, name in enumerate(names)}
        )
        return [
            [row[f"v{n}"] for n in range(len(names))]
            for chunk in data.events("test")
            for row in chunk.to_list()
        ]

    return read


def test_keys_keep_their_names_and_are_null_where_a_frame_lacks_them(read):
    text = f"1\nenergy=-1.5 REF_energy=-2\n{ATOM}1\nenergy=0\n{ATOM}"
    text += "1\nProperties=species:S:1:pos:R:3:force:R:3:move_mask:L:1:charge:R:1 charge=2\n"
    text += "Fe 1 2 3 0.1 0 0 F -1\n"
    assert read(
        text, "energy", "REF_energy", "numbers", "positions", "force", "move_mask", "charge", "info.charge"
    ) == [
        [-1.5, -2, [1], [[0, 0, 0]], None, None, None, None],
        [0, None, [1], [[0, 0, 0]], None, None, None, None],
        [None, None, [26], [[1, 2, 3]], [[0.1, 0, 0]], [False], [-1], 2],
    ]
    with pytest.raises(DataError, match=r'no column "forces".* Did you mean "force"'):
        read(text, "forces")


def test_stress_is_a_matrix_and_never_stands_for_the_virial(read):
    text = f'1\nstress="1 6 5 6 2 4 5 4 3" six="1 2 3 4 5 6"\n{ATOM}1\nvirial="-0.27 0 0 0 0 0 0 0 0"\n{ATOM}'
    assert read(text, "stress", "six", "virial[0, 0]", "isnull(stress[0, 0])") == [
        [[[1, 6, 5], [6, 2, 4], [5, 4, 3]], [1, 2, 3, 4, 5, 6], None, False],
        [None, None, -0.27, True],
    ]


def test_the_cell_and_its_defaults(read):
    text = f'1\nLattice="4 0 0 11 1 0 0 0 9"\n{ATOM}1\nwater, relaxed\n{ATOM}1\n\n{ATOM}VEC1 2 0 0\n'
    assert read(text, "cell[1]", "cell[0, 0]", "pbc", "comment") == [
        [[11, 1, 0], 4, [True] * 3, None],
        [[0, 0, 0], 0, [False] * 3, "water, relaxed"],
        [[0, 0, 0], 2, [True, False, False], ""],
    ]


def test_quotes_numbers_and_lists(read):
    text = f'1\nname="a \\"b\\" c=1" e = 1.5e-3 v=[1, 2.5] one="7"\n{ATOM}1\nv=3 name=4\n{ATOM}'
    assert read(text, "name", "e", "v", "one") == [['a "b" c=1', 0.0015, [1, 2.5], 7], ["4", None, [3], None]]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_frames_follow_each_other_across_row_groups_and_empty_lines(read, newline, monkeypatch):
    monkeypatch.setattr(xyz, "GROUP_BYTES", 50)
    text = "\ufeff" + "".join(f"{n % 3}\nn={n}\n{ATOM * (n % 3)}" + "\n" * (n % 4 == 0) for n in range(20))
    assert read(text.replace("\n", newline), "n", "count(numbers)") == [[n, n % 3] for n in range(20)]


@pytest.mark.parametrize(
    "bad",
    [f"2\n\n{ATOM}", "1\n\nH 0 0\n", "1\n\nQq 0 0 0\n", ATOM, "-1\n\n"],
)
def test_a_frame_that_cannot_be_read_is_named(read, bad):
    with pytest.raises(DataError, match=r"a\.xyz: the frame at line 4 cannot be read"):
        read(f"1\n\n{ATOM}{bad}", "numbers")


@pytest.mark.parametrize("case", [str.lower, str.upper, str.title])
def test_the_keys_of_the_structure_ignore_case(read, case):
    keys = f'{case("lattice")}="4 0 0 0 5 0 0 0 6" {case("pbc")}="T T F" Energy=-1 '
    keys += f"{case('properties')}=species:S:1:force:R:3:pos:R:3"
    assert read(f"1\n{keys}\nH 7 8 9 1 2 3\n", "cell[1]", "pbc", "positions", "force", "Energy") == [
        [[0, 5, 0], [True, True, False], [[1, 2, 3]], [[7, 8, 9]], -1]
    ]


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ('name= pbc="F F F"', ""),
        ('name="" pbc="F F F"', ""),
        ("name='' pbc='F F F'", ""),
        ('name=2\'-x pbc="F F F"', "2'-x"),
        ("name=3',5'-cyclic pbc=\"F F F\"", "3',5'-cyclic"),
        ('name=a[1 pbc="F F F"', "a[1"),
        ('name=x pbc="f f f"', "x"),
        ('name=x pbc="0 0 0"', "x"),
        ("name=x pbc=F", "x"),
        ("name=x pbc=[false, False, F]", "x"),
    ],
)
def test_no_value_hides_the_next_key(read, keys, name):
    text = f'1\nLattice="4 0 0 0 4 0 0 0 4" {keys} energy=2\n{ATOM}'
    assert read(text, "name", "pbc", "energy") == [[name, [False] * 3, 2]]


def test_a_logical_column_has_several_spellings(read):
    atoms = "".join(f"H 0 0 0 {word}\n" for word in ("true", "T", "TRUE", "1", "false", "F", "0"))
    assert read(f"7\nProperties=species:S:1:pos:R:3:fixed:L:1\n{atoms}", "fixed") == [
        [[True] * 4 + [False] * 3]
    ]


@pytest.mark.parametrize(
    "frame",
    [
        "Properties=species:S:1:force:R:3\nH 1 2 3",
        "Properties=pos:R:3\n1 2 3",
        "Properties=species:S:1:pos:R:3\nH 1 2 3 4 5 6",
        "Properties=species:S:1:pos:R:3:fixed:L:1\nH 1 2 3 maybe",
        'pbc="T maybe F"\nH 1 2 3',
        'pbc="T T"\nH 1 2 3',
        'Lattice="1 2 3 4"\nH 1 2 3',
        'name="open pbc="F F F"\nH 1 2 3',
    ],
)
def test_a_frame_never_gets_defaults_for_what_it_says_badly(read, frame):
    with pytest.raises(DataError, match=r"a\.xyz: the frame at line 4 cannot be read"):
        read(f"1\n\n{ATOM}1\n{frame}\n", "numbers")


@pytest.mark.parametrize("values", [["007", "F", "InF", "CH4"], ["007", "12"], ["F", "7"], ["InF", "NaN"]])
@pytest.mark.parametrize("one_file", [True, False])
def test_a_key_of_text_keeps_the_text_of_every_frame(tmp_path, values, one_file):
    for number, value in enumerate(values):
        with (tmp_path / f"{0 if one_file else number}.xyz").open("a") as file:
            file.write(f"1\nname={value}\n{ATOM}")
    data = EventDataModule(test=tmp_path, define={"own": "name"})
    assert [name for chunk in data.events("test") for name in chunk.own.to_list()] == values


def test_a_stress_of_six_numbers_is_read_as_it_is(read):
    text = f'1\nstress="1 2 3 4 5 6" energy=1\n{ATOM}'
    assert read(text, "energy", "stress") == [[1, [1, 2, 3, 4, 5, 6]]]
    assert read(text + f'1\nstress="1 0 0 0 1 0 0 0 1" energy=2\n{ATOM}', "energy") == [[1], [2]]


def test_forces_that_a_frame_lacks_are_a_null_for_each_atom(tmp_path):
    text = f"1\nProperties=species:S:1:pos:R:3:forces:R:3\nH 0 0 0 1 2 3\n2\n\n{ATOM * 2}"
    (tmp_path / "a.xyz").write_text(text)
    nodes = {"x": "numbers", "extra": {"forces": "forces"}}
    batch = EventDataModule(test=tmp_path, nodes=nodes, missing={"forces": -1}).preview("test")
    assert batch.forces.tolist() == [[1, 2, 3], [-1] * 3, [-1] * 3]


def test_a_frame_of_more_atoms_than_the_file_could_hold_is_refused_at_once(read):
    with pytest.raises(DataError, match="1,000,000,000,000 atoms, and the rest of the file sets a limit"):
        read(f"{10**12}\n\n{ATOM}", "numbers")


def test_a_key_that_is_no_array_stops_only_those_who_name_it(read):
    text = f'1\nn=1 more="_JSON {{\\"a\\": 1}}"\n{ATOM}'
    assert read(text, "n") == [[1]]
    with pytest.raises(DataError, match=r'"more" .* line 1'):
        read(text, "more")


def test_a_remote_file_is_converted(tmp_path):
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a.extxyz", f"1\nenergy=-1\n{ATOM}".encode())
    assert main(["convert", f"memory://{tmp_path.name}", "-o", str(tmp_path)]) == 0
    cell = {"cell": [[0] * 3] * 3, "pbc": [False] * 3}
    assert ak.from_parquet(tmp_path / "a.parquet").to_list() == [
        {"numbers": [1], "positions": [[0] * 3], **cell, "energy": -1}
    ]


def test_the_missing_extra_is_named(read, monkeypatch):
    monkeypatch.setattr(formats, "find_spec", lambda name: None)
    with pytest.raises(DataError, match='"xyz" extra'):
        read(f"1\n\n{ATOM}", "numbers")


def test_atomic_numbers_are_those_of_ase():
    events = ak.Array([{"symbols": [*chemical_symbols[1:], "X", "fe", None]}])
    batch = to_graphs(events, {"x": "fill(atomic_number(symbols), -1)"}, event={"y": "atomic_number('Fe')"})
    assert batch.x.tolist() == [*range(1, 119), -1, -1, -1] and batch.y.tolist() == [26]
