import h5py
import numpy as np
import pytest

from jaggraph import DataError, EventDataModule
from jaggraph._apps.main import main
from jaggraph._dataset import row_groups
from tests.formats.formats import serving
from tests.formats.reference import events, nodes

ALL = slice(None)


def write(path, x, **attributes):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x).attrs.update(attributes)


def write_virtual(path, shape, *parts, dtype=int):
    """Each part is a place in `x`, a source file, the shape of its `x` and a place in that."""
    layout = h5py.VirtualLayout(shape, dtype)
    for target, name, source_shape, taken in parts:
        source = h5py.VirtualSource(name, "x", source_shape)
        layout[target] = source if taken is None else source[taken]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    return path


@pytest.fixture
def joined(tmp_path):
    write(tmp_path / "parts/a.h5", [1, 2])
    write(tmp_path / "parts/b.h5", [3, 4])
    parts = [(np.s_[:2], "parts/a.h5", (2,), None), (np.s_[2:], "parts/b.h5", (2,), None)]
    return write_virtual(tmp_path / "all.h5", (4,), *parts)


@pytest.mark.parametrize(
    ("shape", "a", "b"),
    [
        ((12, 4), (np.s_[:6], None), (np.s_[6:], None)),
        ((12, 4), (np.s_[::2], None), (np.s_[1::2], None)),
        ((6, 8), (np.s_[:, :4], None), (np.s_[:, 4:], None)),
        ((2, 6, 4), (0, None), (1, None)),
        ((6, 2, 4), (np.s_[:, 0], None), (np.s_[:, 1], None)),
        ((7, 2), (np.s_[:3], np.s_[1::2, ::2]), (np.s_[3:], np.s_[2:, 1:3])),
        ((4, 2), (np.s_[:, 0], 5), (np.s_[:, 1], np.s_[:4, 2])),
    ],
)
def test_a_virtual_dataset_equals_h5pys(tmp_path, monkeypatch, shape, a, b):
    monkeypatch.setattr(row_groups, "GROUP_ROWS", 3)
    write(tmp_path / "a.h5", np.arange(24, dtype=">i2").reshape(6, 4))
    write(tmp_path / "b.h5", np.arange(24).reshape(6, 4) + 50.5)
    parts = [(a[0], "a.h5", (6, 4), a[1]), (b[0], tmp_path / "b.h5", (6, 4), b[1])]
    with h5py.File(path := write_virtual(tmp_path / "all.h5", shape, *parts)) as file:
        expected = file["x"][:].tolist()
    assert nodes(path, "x") == expected


def test_sources_may_be_empty_virtual_or_in_the_same_file(joined):
    write(joined.parent / "none.h5", np.zeros(0, int))
    parts = [(np.s_[:0], "none.h5", (0,), None), (ALL, "all.h5", (4,), np.s_[1:])]
    path = write_virtual(joined.parent / "outer.h5", (3,), *parts)
    assert events(path, "x") == [2, 3, 4]
    with h5py.File(path, "a") as file:
        layout = h5py.VirtualLayout((3,), int)
        layout[:] = h5py.VirtualSource(".", "x", (3,))
        file.create_virtual_dataset("y", layout)
    assert events(path, "y") == [2, 3, 4]


def test_sources_may_hold_lists(tmp_path):
    kind = h5py.vlen_dtype(np.int64)
    write(tmp_path / "a.h5", np.array([np.arange(2), np.arange(1)], kind))
    path = write_virtual(tmp_path / "all.h5", (2,), (ALL, "a.h5", (2,), None), dtype=kind)
    assert nodes(path, "x") == [[0, 1], [0]]


def test_sources_are_found_beside_a_remote_file(joined):
    with serving(joined.parent) as server:
        assert events(server.url(joined), "x") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "parts/b.h5 is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "b.h5 cannot be read"),
        (lambda path: h5py.File(path, "w").close(), "there is no such dataset"),
        (lambda path: write(path, [3]), r"has the shape \(1,\)"),
        (lambda path: write(path, [3, 4], scale_factor=2), "scale_factor"),
        (lambda path: write(path, [b"a", b"b"]), "its type is"),
        (lambda path: write_virtual(path, (2,), (ALL, "b.h5", (2,), None)), "lead back to it"),
        (lambda path: write_virtual(path, (2,), (np.s_[:1], "a.h5", (2,), np.s_[:1])), "has no source"),
    ],
)
def test_no_value_is_filled_in_for_a_source_that_fails(joined, spoil, cause):
    spoil(joined.parent / "parts/b.h5")
    with pytest.raises(DataError, match=f'"x" of .*all.h5 cannot be read: it is virtual, .*{cause}'):
        events(joined, "x")


def test_sources_that_overlap_do_not_hide_a_gap(joined):
    parts = [(np.s_[:2], "parts/a.h5", (2,), None), (np.s_[1:3], "parts/b.h5", (2,), None)]
    with pytest.raises(DataError, match="part of it has no source"):
        events(write_virtual(joined, (4,), *parts), "x")


def test_a_source_that_is_still_being_written_is_refused(joined):
    with h5py.File(joined.parent / "parts/b.h5", "a") as file:
        file.flush()
        with pytest.raises(DataError, match=r"b\.h5 is still open for writing"):
            events(joined, "x")


def test_a_virtual_dataset_that_grows_with_its_sources_is_refused(joined):
    layout = h5py.VirtualLayout((2,), int, maxshape=(None,))
    source = h5py.VirtualSource("parts/a.h5", "x", (2,), maxshape=(None,))
    layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
    with h5py.File(joined, "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(DataError, match="not made of fixed slices"):
        events(joined, "x")


def test_the_cache_follows_the_sources(joined):
    assert events(joined, "x", cache=joined.parent / "cache") == [1, 2, 3, 4]
    write(joined.parent / "parts/b.h5", [5, 6])
    assert events(joined, "x", cache=joined.parent / "cache") == [1, 2, 5, 6]


def test_a_source_that_changes_after_it_was_opened_is_an_error(joined):
    data = EventDataModule(predict=joined, event={"x": "x"}, num_workers=0)
    data.setup("predict")
    write(joined.parent / "parts/b.h5", [5, 6])
    with pytest.raises(DataError, match=r"b\.h5, a source of .*all\.h5, has changed"):
        list(data.predict_dataloader())


def test_a_virtual_file_is_not_read_beside_its_sources(joined, tmp_path_factory, capsys):
    with pytest.raises(DataError, match=r"all\.h5 takes its values from .*a\.h5"):
        events(joined.parent, "x")
    assert main(["convert", str(joined.parent), "-o", str(tmp_path_factory.mktemp("out"))]) == 1
    assert "takes its values from" in capsys.readouterr().err
