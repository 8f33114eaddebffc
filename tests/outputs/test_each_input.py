"""An output for each input, in Parquet, ROOT and HDF5."""

import math
from pathlib import Path

import awkward as ak
import fsspec
import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import uproot

from jaggraph import DataError, EventDataModule, PredictionWriter
from jaggraph._formats.parquet import ParquetReader
from jaggraph._outputs import alignment
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.reference import random_events, sized_module, write_events, write_sized

every_format = pytest.mark.parametrize("suffix", [".parquet", ".root", ".h5"])


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


def predict(data, function, path, seed=0, **arguments):
    class Model(Recorder):
        def predict_step(self, batch, index, dataloader_idx=0):
            return function(batch)

    torch.manual_seed(seed)
    quiet_trainer(callbacks=[PredictionWriter(path, **arguments)]).predict(
        Model(), data, return_predictions=False
    )


def read(path):
    """Each column as a list, by the format's own library."""
    if str(path).endswith(".parquet"):
        return pq.read_table(path).to_pydict()
    if str(path).endswith(".root"):
        with uproot.open(path) as file:
            branches = {each.name: each for each in file["Events"].branches}
            names = [name for name in branches if name[0] != "n" or name[1:] not in branches]
            return {name: branches[name].array().to_list() for name in names}

    def rows(dataset):
        if h5py.check_string_dtype(dataset.dtype):
            return dataset.asstr()[:].tolist()
        if h5py.check_vlen_dtype(dataset.dtype):
            return [row.reshape(-1, *dataset.attrs.get("item_shape", ())).tolist() for row in dataset[:]]
        return dataset[:].tolist()

    with h5py.File(path) as file:
        return {name: rows(dataset) for name, dataset in file.items()}


@every_format
@pytest.mark.parametrize("size", [{"batch_size": 7}, {"node_budget": 9, "separate_groups": True, "pad": {}}])
def test_each_output_is_row_for_row_with_its_input(suffix, size, monkeypatch):
    monkeypatch.setattr(alignment, "_GROUP_BYTES", 300)
    events = random_events(np.random.default_rng(0), 50)
    files = {"a": events[:20], "cut": events[20:25], "none": [], "b": events[25:26], "c": events[26:]}
    groups = {name: write_events(f"in/{name}.parquet", own, 6) for name, own in files.items()}
    nodes, cut = {"x": ["e", "u"], "cut": "kind != 1", "sort_by": "-e"}, "mass > 9 and not 20 <= id < 25"
    data = EventDataModule(
        predict=groups, nodes=nodes, event={"pair": ["id", "mass"], "y": "label"}, cut=cut, **size
    )
    outputs = lambda b: {"pair": b["pair"], "y": b["y"], "odd": b["y"] == 1, "x": b["x"]}  # noqa: E731
    predict(data, outputs, f"out/{{stem}}_scores{suffix}", per_node=["x"], columns=["id", "kind"])
    assert sorted(path.name for path in Path("out").iterdir()) == sorted(
        f"{name}_scores{suffix}" for name in files
    )
    flat = suffix != ".parquet"
    nan, absent = ([math.nan] * 2, -1) if flat else (None, None)
    for name, own in files.items():
        expected = {key: [] for key in ("entry", "passed", "pair", "y", "odd", "x", "id", "kind")}
        for row, event in enumerate(own):
            x = [
                [e, u] if kind != 1 else nan
                for e, u, kind in zip(event["e"], event["u"], event["kind"], strict=True)
            ]
            odd = int(event["label"] == 1) if flat else event["label"] == 1
            made = [[float(event["id"]), event["mass"]], event["label"], odd, x]
            passed = event["mass"] > 9 and name != "cut"
            values = [row, passed, *(made if passed else [nan, absent, absent, [] if flat else None])]
            for column, value in zip(expected.values(), [*values, event["id"], event["kind"]], strict=True):
                column.append(value)
        if suffix == ".root":
            x = expected.pop("x")
            expected |= {f"x_{n}": [[node[n] for node in nodes] for nodes in x] for n in range(2)}
        found = read(f"out/{name}_scores{suffix}")
        assert repr(sorted(found.items())) == repr(
            sorted((k, v) for k, v in expected.items() if flat or k != "passed")
        )


@pytest.mark.parametrize("suffix", [".root", ".h5"])
def test_one_file_may_be_root_or_hdf5_on_any_store_with_text_and_structs(suffix, tmp_path):
    table = {
        "id": pa.array([2**64 - 1, 3], pa.uint64()),
        "s": ["é", None],
        "j": [[{"pt": 1.0}], [{"pt": None}]],
    }
    pq.write_table(pa.table(table), "in/a.parquet")
    url = f"memory://{tmp_path.name}/p{suffix}"
    predict(
        EventDataModule(predict="in", event={"y": "entry()"}), lambda b: b["y"], url, columns=["id", "s", "j"]
    )
    fsspec.filesystem("memory").get_file(url, f"p{suffix}")
    found = read(f"p{suffix}")
    assert repr(found.pop("j_pt" if suffix == ".root" else "j.pt")) == "[[1.0], [nan]]"
    assert found == {
        "entry": [0, 1],
        "passed": [True] * 2,
        "prediction": [0, 1],
        "id": [2**64 - 1, 3],
        "s": ["é", ""],
    }


def test_what_a_format_cannot_hold_is_refused_at_the_first_batch():
    pq.write_table(pa.table({"e": [[[1.0]]] * 4}), "in/a.parquet")
    data, steps = EventDataModule(predict="in", explode="e", nodes={"x": "e"}, batch_size=1), []
    with pytest.raises(ValueError, match='ROOT cannot hold "x": it has lists within lists'):
        predict(data, lambda b: steps.append(1) or {"x": b.x}, "{stem}.root", per_node=["x"])
    with pytest.raises(ValueError, match='"passed" says which'):
        predict(data, lambda b: steps.append(1) or {"passed": b.entry}, "{stem}.h5")
    assert len(steps) == 2 and [path.name for path in Path().iterdir()] == ["in"]


def test_root_gets_branches_that_it_can_draw():
    pq.write_table(
        pa.table({"e": [[1.0, -1], [2]], "q": pa.array([[1, -1], [0]], pa.list_(pa.int8()))}), "in/a.parquet"
    )
    data = EventDataModule(predict="in", nodes={"x": "e"})

    def outputs(batch):
        tensor = batch.x[:, None, None] * torch.arange(4).reshape(2, 2)
        return {"tagged": batch.x > 0, "tensor": tensor, "first": batch.entry == 0}

    predict(data, outputs, "p.root", per_node=["tagged", "tensor"], columns=["q"])
    with uproot.open("p.root") as file:
        types = file["Events"].typenames()
        assert str(file["jaggraph_predictions"]) == "2"
    assert (types["tagged"], types["q"], types["first"]) == ("int32_t[]", "int32_t[]", "int32_t")
    assert types["tensor_1_0"] == "float[]" and "tensor" not in types
    found = read("p.root")
    assert (found["tagged"], found["tensor_1_0"]) == ([[1, 0], [1]], [[2, -2], [4]])


@pytest.mark.parametrize("suffix", [".root", ".h5"])
@pytest.mark.parametrize(
    "columns",
    [
        {"o": [1], "/o": [2]},
        {"/o": [2]},
        {"dE": [1], "dE/dx": [2]},
        {"a//b": [1]},
        {"entry/x": [1]},
        {"raw": [b"\xff\xfe"]},
        {"raw": [b"a\0b"]},
        {"raw": [b"text", b"\xff"]},
    ],
)
def test_a_column_that_the_format_would_change_is_named(suffix, columns):
    pq.write_table(pa.table(columns), "in/a.parquet")
    data, name = EventDataModule(predict="in", event={"y": "entry()"}), list(columns)[-1]
    with pytest.raises(ValueError, match=f'cannot hold "{name}"'):
        predict(data, lambda b: b["y"], f"p{suffix}", columns=list(columns))
    assert not Path(f"p{suffix}").exists()
    predict(data, lambda b: b["y"], "p.parquet", columns=list(columns))
    assert read("p.parquet")[name] == columns[name]


@pytest.mark.parametrize("name", ["...parquet", "..parquet", ".parquet"])
def test_a_stem_never_leads_out_of_the_folder(name):
    with pytest.raises(DataError, match="another folder"):
        predict(
            sized_module(predict=write_sized(f"in/{name}", [1])), lambda b: b.entry, "out/{stem}/p.parquet"
        )
    assert not list(Path().rglob("p.parquet"))


def test_inputs_with_one_stem_keep_the_folders_that_tell_them_apart():
    for name in ("in/x/qcd/1", "in/x/top/a/1", "in/x/top/2"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_sized(f"{name}.parquet", [1] * len(name))
    predict(sized_module(predict="in"), lambda b: b.entry, "out/p_{stem}.parquet")
    found = {path.as_posix(): len(read(path)["entry"]) for path in Path("out").rglob("*.parquet")}
    assert found == {"out/qcd/p_1.parquet": 10, "out/top/a/p_1.parquet": 12, "out/p_2.parquet": 10}
    write_sized("in/x/top/2.pq", [1])
    with pytest.raises(DataError, match="no folder tells them apart"):
        predict(sized_module(predict="in"), lambda b: b.entry, "other/{stem}.parquet")


@pytest.mark.parametrize(
    ("source", "path", "cause"),
    [
        ("in", "in/{stem}.root", "input files next time"),
        (["in/a.parquet"], "in/{stem}.parquet", "is one of the input files"),
        (ak.Array({"id": [1], "label": [1], "e": [[1]]}), "{stem}.root", "ak.Array has none"),
    ],
)
def test_an_output_never_replaces_or_becomes_an_input(source, path, cause):
    write_sized("in/a.parquet", [1])
    with pytest.raises(DataError, match=cause):
        predict(sized_module(predict=source), lambda b: 1 / 0, path, overwrite=True)


@every_format
def test_a_job_carries_on_without_reading_what_is_done(suffix, monkeypatch):
    for n in range(4):
        write_sized(f"in/{n}.parquet", [1] * 5, first=5 * n)

    def module(**more):
        return sized_module(predict="in", cut="entry() % 2", batch_size=2, **more)

    path, opened, original = f"out/{{stem}}{suffix}", set(), ParquetReader.read
    with pytest.raises(ZeroDivisionError):
        predict(module(), lambda b: b.entry if b.entry[0] < 12 else 1 / 0, path)
    assert sorted(each.stem for each in Path("out").iterdir()) == ["0", "1"]
    with pytest.raises(DataError, match="Set skip_existing or overwrite"):
        predict(module(), lambda b: b.entry, path)
    monkeypatch.setenv("JAGGRAPH_CACHE", "empty")
    monkeypatch.setattr(
        ParquetReader, "read", lambda self, *more: opened.add(self.name[-9]) or original(self, *more)
    )
    predict(data := module(), lambda b: b.entry, path, skip_existing=True)
    assert len(opened - {"2", "3"}) == 1  # whose first batch is computed again
    scores = [score for n in range(4) for score in read(f"out/{n}{suffix}")["prediction"]]
    assert [score for score in scores if score not in (None, -1)] == list(range(1, 20, 2)) and len(
        scores
    ) == 20
    steps = []
    predict(module(), lambda b: steps.append(1) or b.entry, path, skip_existing=True)
    assert len(steps) == 1
    assert len(data.predict_dataloader()) == 5
    for settings in ({"seed": 1}, {"columns": ["id"]}):
        with pytest.raises(DataError, match=f"0{suffix} was not made by this model"):
            predict(module(), lambda b: 1 / 0, path, skip_existing=True, **settings)
    with pytest.raises(DataError, match="was not made by this model with these settings"):
        predict(module(define={"e": "1.02 * e"}), lambda b: 1 / 0, path, skip_existing=True)
    write_sized("in/1.parquet", [1] * 5, first=99)
    with pytest.raises(DataError, match=f"1{suffix} was not made from the input"):
        predict(module(), lambda b: 1 / 0, path, skip_existing=True)


@pytest.mark.parametrize("settings", [{"path": "a.root"}, {"path": "{stem}.root", "overwrite": True}])
def test_skip_existing_needs_a_stem_and_no_overwrite(settings):
    with pytest.raises(ValueError, match="skip_existing needs"):
        PredictionWriter(skip_existing=True, **settings)


def test_open_files_and_drafts_do_not_grow_with_the_inputs():
    for n in range(60):
        write_sized(f"in/{n:02}.parquet", [1] * 3)
    seen = []

    def step(batch):
        seen.append((psutil.Process().num_fds(), len(list(Path("out").glob(".*/*.arrows")))))
        return batch.entry

    predict(sized_module(predict="in", batch_size=2, num_workers=0), step, "out/{stem}.parquet")
    files, drafts = zip(*seen, strict=True)
    assert max(files) - min(files) <= 3 and max(drafts) == 1 and len(list(Path("out").iterdir())) == 60


@pytest.mark.parametrize("pad", [{}, {"length": 4, "side": "left"}])
def test_pairs_of_nodes_come_back_in_the_file_s_order_or_are_refused(pad):
    events = random_events(np.random.default_rng(1), 30)
    nodes = {"x": "e", "cut": "kind != 1", "sort_by": "u", "limit": 4}
    data = EventDataModule(
        predict=write_events("in/a.parquet", events), nodes=nodes, pad=pad, cut="mass > 5", batch_size=3
    )
    pairs = lambda b: {"pairs": 10 * b["x"][:, :, None] + b["x"][:, None, :]}  # noqa: E731
    predict(data, pairs, "p.parquet", per_pair=["pairs"])
    for found, event in zip(read("p.parquet")["pairs"], events, strict=True):
        kept = sorted((i for i, kind in enumerate(event["kind"]) if kind != 1), key=event["u"].__getitem__)[
            :4
        ]
        e = [value if i in kept else None for i, value in enumerate(event["e"])]
        assert found == ([a and [b and 10 * a + b for b in e] for a in e] if event["mass"] > 5 else None)
    # With a `length`, the axis has a fixed size, which an output for each node may have.
    told = pytest.warns if pad else pytest.raises
    with told(
        UserWarning if pad else ValueError, match=r'axis 2 of the output "pairs" .* name it in per_pair'
    ):
        predict(data, pairs, "q.parquet", per_node=["pairs"])
    with pytest.raises(ValueError, match=r'"rows" is .*list.*give it as one tensor'):
        predict(data, lambda b: {"rows": list(b["x"])}, "r.parquet")
