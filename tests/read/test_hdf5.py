import h5py
import numpy as np
import pytest

from jaggraph import DataError, EventDataModule
from jaggraph._read import row_groups
from tests.read.reference import events, nodes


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
        ("virtual", "its values lie in other files"),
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
