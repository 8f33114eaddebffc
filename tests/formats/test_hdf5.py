import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest

from jaggraph import DataError, EventDataModule
from jaggraph._dataset import row_groups
from jaggraph._dataset.reader import open_file
from jaggraph._files.finding import find_files
from tests.formats.reference import events, nodes


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        yield file


def closed(file):
    path = file.filename
    file.close()
    return path


@pytest.mark.parametrize("seed", range(6))
def test_datasets_with_any_chunks_give_their_rows(file, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(row_groups, "GROUP_ROWS", int(rng.integers(1, 30)))
    monkeypatch.setattr(row_groups, "READ_BYTES", int(rng.integers(1, 300)))
    arrays = {"a/b/x": rng.integers(99, size=(50, 4, 3)).astype(">f4"), "y": rng.integers(99, size=50)}
    for name, values in arrays.items():
        chunks = tuple(int(rng.integers(1, size + 1)) for size in values.shape) if seed else None
        file.create_dataset(name, data=values, chunks=chunks, compression="gzip" if seed % 2 else None)
    assert nodes(closed(file), "a.b.x + y") == (arrays["a/b/x"] + arrays["y"][:, None, None]).tolist()


def test_the_fields_of_a_padded_compound_dataset_are_nodes_under_their_mask(file):
    kind = [("d0", "f2"), ("valid", "?"), ("hit", [("xy", ">i2", (2,))]), ("z", "c8")]
    tracks = np.zeros((3, 4), kind)
    tracks["d0"], tracks["valid"] = np.arange(12).reshape(3, 4), np.arange(4) < np.array([[2], [0], [1]])
    tracks["hit"]["xy"] = np.arange(24).reshape(3, 4, 2)
    file["tracks"] = tracks
    settings = {"x": ["tracks.d0", "tracks.hit.xy"], "cut": "tracks.valid"}
    batch = EventDataModule(test=(path := closed(file)), nodes=settings).preview("test")
    assert batch.ptr.tolist() == [0, 2, 2, 3]
    assert batch.x.tolist() == [[0, 0, 1], [1, 2, 3], [8, 16, 17]]
    with pytest.raises(DataError, match=r"its type \(complex64\) does not fit"):
        nodes(path, "tracks.z")


def test_text_and_lists_of_any_length_are_read(file):
    file["name"], file["code"] = np.array(["é", "b"], h5py.string_dtype()), np.array([b"xy", b"z"])
    file.create_dataset("hits", (2,), h5py.vlen_dtype(np.int16))[0] = [4, 5, 6]
    file["link"] = h5py.SoftLink("/hits")
    file["inner/loop"] = file["/"]
    path = closed(file)
    assert events(path, ['name == "é"', 'code == "z"']) == [[1, 0], [0, 1]]
    assert nodes(path, "hits + link") == [[8, 10, 12], []]


def test_the_named_columns_say_how_many_rows_there_are(file):
    file["train/x"], file["train/y"], file["test/x"] = [1, 2, 3], [4, 5, 6], [7]
    path = closed(file)
    assert events(path, "test.x") == [7]
    with pytest.raises(DataError, match=r'"test.x" .* it has 1 rows where the other columns have 3'):
        events(path, "train.x + train.y + test.x")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("single", "it is a single value"),
        ("virtual", "it is virtual, and its source absent.h5 is missing"),
        ("external", "its values lie in other files"),
        ("dangling", "it links to /absent"),
        ("packed", "it is compressed with filter 399"),
    ],
)
def test_a_dataset_that_cannot_be_read_is_an_error_only_when_it_is_asked_for(file, name, cause):
    layout = h5py.VirtualLayout((2,), int)
    layout[:] = h5py.VirtualSource("absent.h5", "x", (2,))
    file.create_virtual_dataset("virtual", layout)
    file.create_dataset("packed", (2,), int, compression=399, allow_unknown_filter=True)
    file["x"], file["single"] = [1, 2], 3
    file["external"], file["dangling"] = h5py.ExternalLink("absent.h5", "x"), h5py.SoftLink("/absent")
    path = closed(file)
    assert events(path, "x") == [1, 2]
    with pytest.raises(DataError, match=f'"{name}" of .*a.h5 cannot be read: {cause}'):
        events(path, f"x + {name}")


def test_spanets_padded_arrays_equal_h5pys(real):
    path = real / "physics/spanet_ttbar.h5"
    with h5py.File(path) as file:
        pt, mask, b = (file[name][:] for name in ("INPUTS/Source/pt", "INPUTS/Source/MASK", "TARGETS/t1/b"))
    settings = {"x": "INPUTS.Source.pt", "cut": "INPUTS.Source.MASK"}
    data = EventDataModule(test=path, nodes=settings, event={"b": "TARGETS.t1.b"}, batch_size=len(b))
    (batch,) = data.test_dataloader()
    assert batch.x.tolist() == pt[mask].tolist()
    assert batch.ptr.diff().tolist() == mask.sum(1).tolist()
    assert batch.b.tolist() == b.tolist()


def write(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)
    return path


@pytest.mark.parametrize("beside", [{}, {"log": np.zeros(0)}])
@pytest.mark.parametrize("kind", ["filter", "link", "virtual", "complex"])
def test_a_file_whose_rows_cannot_be_counted_is_not_taken_for_empty(tmp_path, kind, beside):
    write(tmp_path / "a.h5", x=[1, 2])
    with h5py.File(write(tmp_path / "b.h5", **beside), "a") as file:
        if kind == "filter":
            file.create_dataset("x", (2,), int, compression=399, allow_unknown_filter=True)
        elif kind == "virtual":
            layout = h5py.VirtualLayout((2,), int)
            layout[:] = h5py.VirtualSource("absent.h5", "x", (2,))
            file.create_virtual_dataset("x", layout)
        else:
            file["x"] = h5py.ExternalLink("absent.h5", "x") if kind == "link" else [1j]
    with pytest.raises(DataError, match=r'"x" of .*b.h5 cannot be read'):
        events(tmp_path, "x")


def test_a_file_is_empty_only_if_all_the_named_columns_are(tmp_path):
    write(tmp_path / "a.h5", x=[1, 2], y=[0, 0], z=[0, 0])
    write(tmp_path / "b.h5", x=np.zeros(0), y=np.zeros(0), z=[5], version=3)
    write(tmp_path / "c.h5")
    assert events(tmp_path, "x + y") == [1, 2]
    with pytest.raises(DataError, match=r'"z" of .*b.h5 cannot be read: it has 1 rows'):
        events(tmp_path, "x + y + z")


def test_a_link_through_another_file_does_not_give_this_files_values(tmp_path):
    links = {"other": h5py.ExternalLink("b.h5", "/"), "y": h5py.SoftLink("/other/x")}
    write(tmp_path / "b.h5", x=[3, 4])
    # Older HDF5 libraries fail to follow the link.
    with pytest.raises(DataError, match=r"its values lie in other files|it links to /other/x"):
        events(write(tmp_path / "a.h5", x=[1, 2], **links), "y")


@pytest.mark.parametrize("kind", [">f4", ">i2", ">f8"])
def test_big_endian_lists_are_refused(file, kind):
    file.create_dataset("hits", (1,), h5py.vlen_dtype(np.dtype(kind)))[0] = np.array([1, 2], kind)
    table = file.create_dataset("table", (1,), [("n", kind), ("hits", h5py.vlen_dtype(np.dtype(kind)))])
    table[0] = (2, np.array([1, 2], kind))
    path = closed(file)
    assert events(path, "table.n") == [2]
    for name in ("hits", "table.hits"):
        with pytest.raises(DataError, match=f'"{name}" of .* big-endian'):
            nodes(path, name)


def test_a_refused_dataset_still_counts_towards_the_size_of_row_groups(file, monkeypatch):
    monkeypatch.setattr(row_groups, "GROUP_BYTES", 100)
    file["x"], file["wide"] = np.zeros(20, "i1"), np.zeros((20, 9), "i1")
    file["wide"].attrs["scale_factor"] = "two"
    reader = open_file(find_files([closed(file)], "source")[0], ["x"])
    assert (reader.rows.tolist(), list(reader.schema.unreadable)) == ([10, 10], ["wide"])


@pytest.mark.parametrize(
    ("libver", "userblock", "swmr"), [("earliest", 0, False), ("v108", 512, False), ("latest", 0, True)]
)
def test_a_file_is_refused_until_its_writer_has_closed_it(tmp_path, libver, userblock, swmr):
    with h5py.File(tmp_path / "a.h5", "w", libver=(libver, "latest"), userblock_size=userblock) as file:
        file.create_dataset("x", (2,), int)[0] = 1
        if swmr:
            file.swmr_mode = True
        file.flush()
        with pytest.raises(DataError, match=r"a\.h5 is still open for writing"):
            events(tmp_path, "x")
        file["x"][1] = 2
    assert events(tmp_path, "x") == [1, 2]


def test_the_flags_that_old_libraries_left_in_every_file_are_no_writer(tmp_path):
    path = write(tmp_path / "a.h5", x=[1, 2])
    data = path.read_bytes()
    path.write_bytes(data[:20] + b"\3" + data[21:])
    assert events(path, "x") == [1, 2]


@pytest.mark.parametrize(
    ("kind", "attributes", "expected"),
    [
        ("i2", {"scale_factor": 0.5, "add_offset": 10}, [10.5, 11, 9.5]),
        (">i2", {"scale_factor": np.float32([0.5]), "_FillValue": np.int16([-1])}, [0.5, 1, None]),
        ("i1", {"add_offset": 200, "missing_value": [1, 2]}, [None, None, 199]),
        ("i1", {"scale_factor": 2, "_Unsigned": np.bytes_("true")}, [2, 4, 510]),
        ("f4", {"_FillValue": -1}, [1, 2, None]),
        ("f4", {"_FillValue": np.nan, "scale_factor": 1}, [1, 2, -1]),
    ],
)
def test_packed_numbers_are_unpacked(file, kind, attributes, expected):
    file.create_dataset("x", data=np.array([[1, 2, -1]], kind)).attrs.update(attributes)
    assert nodes(closed(file), "x", missing="keep") == [expected]


@pytest.mark.parametrize(("data", "scale"), [([1], [2, 3]), ([1], "2"), (np.ones(1, [("a", int)]), 2)])
def test_packing_that_is_not_clear_is_refused(file, data, scale):
    file.create_dataset("x", data=data).attrs["scale_factor"] = scale
    with pytest.raises(DataError, match="scale_factor"):
        events(closed(file), "x")


def test_the_blocks_of_a_pandas_frame_are_refused_but_its_data_columns_are_read(tmp_path):
    pytest.importorskip("tables")
    frame, path = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]}), tmp_path / "a.h5"
    frame.to_hdf(path, key="fixed")
    frame.to_hdf(path, key="df", format="table", data_columns=["a"])
    assert events(path, "df.table.a") == [1, 2]
    for name in ("fixed.block0_values", "df.table.values_block_0"):
        with pytest.raises(DataError, match=r"pandas\.read_hdf"):
            nodes(path, name)


def test_plugin_filters_are_read_without_an_import_by_the_user(tmp_path):
    plugin = pytest.importorskip("hdf5plugin")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(999), **plugin.Blosc())
    # Only a new process has not imported hdf5plugin.
    code = "from jaggraph._apps.main import main; main()"
    run = subprocess.run([sys.executable, "-c", code, "inspect", tmp_path], capture_output=True, text=True)
    assert "0 to 998" in run.stdout, run.stderr
