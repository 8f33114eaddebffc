import awkward as ak
import pytest
import torch

from jaggraph import EventDataModule
from jaggraph._dataset import dataset
from tests.batch.serving.events import SETTINGS, random_rows, write
from tests.reference import assert_same, entries, graph_batch, sized_module, write_sized


@pytest.fixture
def files(tmp_path):
    return [write_sized(tmp_path / f"{n}.parquet", [1, 0, 3] * 10, 10, 30 * n) for n in range(2)]


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("name", ["graph", "undirected", "exploded", "named"])
def test_chosen_rows_give_the_loader_s_events_in_the_order_asked(tmp_path, name, split):
    paths = [write(tmp_path / f"{seed}.parquet", random_rows(25, seed), 7) for seed in range(2)]
    data = EventDataModule(train=paths, val=0.4, **SETTINGS[name])
    graphs = [graph for batch in getattr(data, f"{split}_dataloader")() for graph in batch.to_data_list()]
    graphs.sort(key=lambda graph: (int(graph.entry), int(getattr(graph, "subentry", 0))))
    chosen = [int(graphs[place].entry) for place in (-1, 0, 5, 3, 5, 4)]
    expected = graph_batch([graph for entry in chosen for graph in graphs if graph.entry == entry])
    assert_same(data.preview(split, entries=chosen).to_dict(), expected.to_dict())


def test_only_the_rows_up_to_those_chosen_in_their_row_groups_are_decoded(files, monkeypatch):
    data, decoded, read = sized_module(test=files, pad={}), [], dataset.Dataset.read
    assert data.num_features == 1

    def counting(self, number, *args):
        for batch in read(self, number, *args):
            decoded.append(number)
            yield batch

    monkeypatch.setattr(dataset.Dataset, "read", counting)
    monkeypatch.setattr(dataset.Dataset, "chunk_rows", lambda *_: 4)
    assert data.preview("test", torch.tensor([45, 10, 40, 10]))["id"].tolist() == [45, 10, 40, 10]
    assert decoded == [1, 4, 4]


def test_chosen_rows_are_not_augmented_and_other_rows_may_be_faulty():
    events = ak.Array({"e": [[None], [2.0], [float("nan")]]})
    data = EventDataModule(train=events, nodes={"x": "e"}, augment=lambda batch, _: batch.apply(torch.neg))
    assert data.preview(entries=range(1, 2)).x.tolist() == [2]


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ([0, 60], "no entry 60. The files of test have 60 rows"),
        ([-1], "no entry -1"),
        ([2**70], "no entry 1180"),
        ([0, 5], 'entry 5 does not pass cut "id != 5"'),
        ([0, 31], "entry 31 has no event, as its lists of explode are empty"),
        *((wrong, "must be a list of one or more integers") for wrong in ([], [1.0], [True], 3, "12", [[1]])),
    ],
)
def test_an_entry_that_gives_no_event_is_refused(files, chosen, message):
    data = EventDataModule(test=files, explode="e", event={"e": "e"}, cut="id != 5")
    with pytest.raises(ValueError, match=message):
        data.preview("test", chosen)


def test_an_entry_of_another_split_is_refused_with_that_split_s_name(files):
    data = sized_module(train=files, val=0.2, test=0.2)
    held = {name: entries([data.preview(name)])[0][0] for name in ("train", "val", "test")}
    for asked in held:
        for owner in held.keys() - {asked}:
            with pytest.raises(ValueError, match=f"entry {held[owner]} belongs to {owner}, not to {asked}"):
                data.preview(asked, [held[asked], held[owner]])
