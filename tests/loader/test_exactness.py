"""The order guarantees on random layouts, with every rank run in turn."""

from collections import Counter
from itertools import chain

import numpy as np
import pytest

from jaggraph import DataError
from tests.reference import as_rank, entries, sized_module, write_sized

pytestmark = pytest.mark.filterwarnings("ignore:.*more nodes than node_budget")
BUDGET = 100


def random_layout(folder, seed):
    """Arguments for files of unequal row groups, every event's size, and the events that pass."""
    rng = np.random.default_rng(seed)
    draw = [
        lambda n: rng.integers(0, 12, n),
        lambda n: rng.integers(1, 91, n),
        lambda n: (rng.pareto(1.0, n) * 5).astype(int).clip(0, 500),
        lambda n: rng.integers(60, 140, n),
    ][rng.integers(4)]
    files, sizes = [], []
    for number in range(rng.integers(1, 7)):
        own = draw(rng.choice([0, 3, 7, 50, 150]) if number else 20)
        files.append(write_sized(folder / f"{number}.parquet", own, rng.choice([2, 9, 1000]), len(sizes)))
        sizes += own.tolist()
    arguments = {"train": files, "val": files, "shuffle_buffer": int(rng.choice([0, 1, 30, 1000]))}
    arguments |= {"node_budget": BUDGET} if seed % 2 else {"batch_size": int(rng.choice([1, 2, 5, 16, 400]))}
    passing = list(range(len(sizes)))
    if seed % 4 > 1:
        arguments["cut"] = "id % 3 != 0 and not 20 <= id < 70"
        passing = [n for n in passing if n % 3 and not 20 <= n < 70]
    if seed % 5 == 0:
        arguments["pad"] = {"bucket": True}
    return arguments | {"num_workers": 0}, np.array(sizes), passing


def checked_entries(loader, sizes, arguments):
    batches = list(loader)
    assert len(batches) == len(loader)
    for batch in batches:
        own = batch["entry"].numpy()
        nodes = batch["x"][batch["mask"]] if "mask" in batch else batch["x"]
        assert batch["id"].tolist() == own.tolist()
        assert nodes.flatten().tolist() == own.repeat(sizes[own]).tolist()
        if "node_budget" in arguments:
            assert len(own) == 1 or 0 < np.maximum(sizes[own], 1).sum() <= BUDGET
        else:
            assert 0 < len(own) <= arguments["batch_size"] + (arguments["batch_size"] == 2)
    return entries(batches)


@pytest.mark.parametrize("seed", range(60))
def test_training_has_equal_steps_no_repeats_and_less_than_a_global_batch_left_out(tmp_path, seed):
    arguments, sizes, passing = random_layout(tmp_path, seed)
    for world in (1, 2 + seed % 3):
        loaders = [as_rank(sized_module(**arguments), r, world).train_dataloader() for r in range(world)]
        for _ in range(2):
            ranks = [checked_entries(loader, sizes, arguments) for loader in loaders]
            seen = [event for batches in ranks for batch in batches for event in batch]
            assert len({len(batches) for batches in ranks}) == 1
            assert len(seen) == len(set(seen))
            assert set(seen) <= set(passing)
            lost = sorted(set(passing) - set(seen))
            if world == 1:
                assert not lost
                assert arguments["shuffle_buffer"] or "pad" in arguments or seen == passing
            elif "node_budget" in arguments:
                assert np.clip(sizes[lost], 1, BUDGET).sum() < world * BUDGET
            else:
                assert len(lost) < world * arguments["batch_size"]


@pytest.mark.parametrize("seed", range(60))
def test_evaluation_gives_every_event_once_in_file_order(tmp_path, seed):
    arguments, sizes, passing = random_layout(tmp_path, seed)
    for world in (1, 2 + seed % 7):
        loaders = [as_rank(sized_module(**arguments), r, world).val_dataloader() for r in range(world)]
        ranks = [checked_entries(loader, sizes, arguments) for loader in loaders]
        assert all(ranks)
        assert [event for batches in ranks for batch in batches for event in batch] == passing


@pytest.mark.parametrize("seed", range(24))
def test_batches_depend_on_neither_workers_nor_where_a_run_was_stopped(tmp_path, seed):
    arguments, _, _ = random_layout(tmp_path, seed)
    if seed % 3 == 0:
        arguments["epoch_size"] = 45
    world = 1 + seed // 12

    def loader(workers):
        return as_rank(
            sized_module(**arguments | {"num_workers": workers}), world - 1, world
        ).train_dataloader()

    unbroken, whole, states = loader(0), [], []
    for _ in range(2):
        for batch in unbroken:
            whole.append(batch["entry"].tolist())
            states.append(unbroken.state_dict())
    third = entries(unbroken)
    resumed = loader(3)
    assert entries(resumed) + entries(resumed) == whole
    for step in {*range(0, len(whole), len(whole) // 6 + 1), len(unbroken) - 1, len(whole) - 1}:
        resumed = loader(step % 4)
        resumed.load_state_dict(states[step])
        rest = entries(chain(resumed, resumed))
        assert rest == (whole + third + rest[-len(third) :])[step + 1 :][: len(rest)]
        assert len(rest) == 2 * len(third) - (step + 1) % len(third)


@pytest.mark.parametrize("size", [{"batch_size": 8}, {"node_budget": 40}])
def test_each_epoch_and_seed_has_its_own_order_and_its_own_remainder(tmp_path, size):
    path = write_sized(tmp_path / "one.parquet", np.full(205, 5))

    def epochs(seed):
        modules = [
            as_rank(sized_module(train=path, seed=seed, shuffle_buffer=40, **size), r, 4) for r in range(4)
        ]
        return [tuple(chain(*(e for m in modules for e in entries(m.train_dataloader())))) for _ in range(4)]

    first = epochs(0)
    assert first == epochs(0)
    assert len({*first, *epochs(1)}) == 8
    assert len({frozenset(range(205)).difference(epoch) for epoch in first}) == 4


@pytest.mark.parametrize("count", range(2, 30))
def test_a_single_process_never_ends_on_one_event(tmp_path, count):
    path = write_sized(tmp_path / "a.parquet", np.random.default_rng(count).integers(8, 12, count))
    for size in ({"batch_size": 2}, {"batch_size": 4}, {"node_budget": 50}):
        assert len(entries(sized_module(train=path, **size).train_dataloader())[-1]) > 1


def test_an_event_over_the_budget_travels_alone_with_a_warning(tmp_path):
    path = write_sized(tmp_path / "a.parquet", [*range(1, 91), 500], 16)
    with pytest.warns(UserWarning, match="1 event.* more nodes than node_budget=100, such as in .*a.parquet"):
        loaders = [
            as_rank(sized_module(train=path, node_budget=100), r, 2).train_dataloader() for r in range(2)
        ]
        for _ in range(5):
            assert [90] in entries(chain(*loaders))


@pytest.mark.parametrize("row_group_size", [3, 5000])
def test_a_budget_is_well_filled_and_its_batches_are_mixed(tmp_path, row_group_size):
    sizes = np.random.default_rng(0).gamma(9, 6, 3000).astype(int)
    path = write_sized(tmp_path / "a.parquet", sizes, row_group_size)
    batches = entries(sized_module(train=path, node_budget=2000).train_dataloader())
    assert sizes.sum() / (2000 * len(batches)) > 0.93
    assert min(np.ptp(batch) for batch in batches) > 1500


def test_a_budget_counts_the_nodes_that_are_kept_in_all_collections(tmp_path):
    path = write_sized(tmp_path / "a.parquet", np.full(40, 50))
    nodes = {"a": {"x": "e", "limit": 3}, "b": {"x": "e", "cut": "e >= 0", "limit": 2}}
    assert [len(b) for b in sized_module(val=path, nodes=nodes, node_budget=50).val_dataloader()] == [10] * 4


def test_buckets_cut_the_padding_and_come_in_no_order(tmp_path):
    path = write_sized(tmp_path / "a.parquet", np.random.default_rng(0).integers(1, 100, 2000))
    batches = list(sized_module(train=path, pad={"bucket": True}, batch_size=50).train_dataloader())
    lengths = [batch["mask"].shape[1] for batch in batches]
    assert sum(int(b["mask"].sum()) for b in batches) / (50 * sum(lengths)) > 0.95
    assert abs(np.corrcoef(lengths, range(40))[0, 1]) < 0.5


@pytest.mark.parametrize("split", ["train", "val"])
def test_fewer_events_than_ranks_is_an_error_on_every_rank(tmp_path, split):
    path = write_sized(tmp_path / "a.parquet", [1] * 9)
    for rank in range(3):
        data = as_rank(sized_module(**{split: path}, cut="id < 2"), rank, 3)
        with pytest.raises(
            DataError, match=f'{split} has 2 event.* pass cut "id < 2", fewer than the 3 ranks'
        ):
            data.setup()


@pytest.mark.parametrize("cut", [None, "id % 2"])
def test_fractions_part_train_whatever_the_seed_cut_and_world(tmp_path, cut):
    files = [write_sized(tmp_path / f"{n}.parquet", [2] * 100, 30, 100 * n, n) for n in range(3)]
    base = sized_module(train=files, val=0.1, test=0.2)
    val, test = (sum(entries(loader), []) for loader in (base.val_dataloader(), base.test_dataloader()))  # noqa: RUF017
    assert (Counter(n // 100 for n in val), len(test)) == ({0: 8, 1: 14, 2: 17}, 69)
    modules = [
        as_rank(sized_module(train=files, val=0.1, test=0.2, seed=5, cut=cut, batch_size=1), r, 2)
        for r in (0, 1)
    ]
    assert [n for m in modules for (n,) in entries(m.val_dataloader())] == [
        n for n in val if n % 2 or not cut
    ]
    train = chain(*entries(as_rank(modules[0], 0, 1).train_dataloader()))
    assert sorted(train) == [n for n in range(300) if n not in val + test and (n % 2 or not cut)]


@pytest.mark.parametrize("seed", range(12))
def test_evaluating_ranks_take_equally_many_steps_where_their_events_allow_it(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 40, 150)
    sizes[: rng.choice([0, 4, 100])] = BUDGET
    path, world = write_sized(tmp_path / "a.parquet", sizes, rng.choice([3, 1000])), 2 + seed % 4
    arguments = {"val": path, "node_budget": BUDGET, "shuffle_buffer": int(rng.choice([8, 1000]))}
    loaders = [as_rank(sized_module(**arguments), r, world).val_dataloader() for r in range(world)]
    ranks = [checked_entries(loader, sizes, arguments) for loader in loaders]
    assert list(chain(*chain(*ranks))) == list(range(150))
    most = max(map(len, ranks))
    assert all(len(own) == most or {len(batch) for batch in own} == {1} for own in ranks)


@pytest.mark.parametrize("size", [{"batch_size": 4}, {"node_budget": 2}])
@pytest.mark.parametrize(("rows", "passing"), [(0, 0), (9, 0), (9, 1), (9, 3)])
def test_predicting_on_fewer_events_than_ranks_leaves_some_ranks_no_batch(tmp_path, rows, passing, size):
    path = write_sized(tmp_path / "a.parquet", np.ones(rows, int))
    modules = [as_rank(sized_module(predict=path, cut=f"id < {passing}", **size), r, 4) for r in range(4)]
    loaders = [data.predict_dataloader() for data in modules]
    assert [entries(loader) for loader in loaders] == [[[r]] * (r < passing) for r in range(4)]
    assert [len(loader) for loader in loaders] == [r < passing for r in range(4)]
