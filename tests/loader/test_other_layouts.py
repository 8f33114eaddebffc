"""Resuming on another world size or batch size, with every rank run in turn."""

from collections import Counter
from itertools import chain, islice, repeat

import numpy as np
import pytest

from tests.reference import as_rank, entries, sized_module, write_sized

SIZES = np.random.default_rng(0).integers(0, 12, 685)
MIX = {"a": 1, "b": 2}


@pytest.fixture(scope="module")
def groups(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    return {
        "a": write_sized(folder / "a.parquet", SIZES[:85], 1000),
        "b": write_sized(folder / "b.parquet", SIZES[85:], 70, 85),
    }


def loaders(settings, world, batch, state=None):
    size = {} if "node_budget" in settings else {"batch_size": batch}
    made = [as_rank(sized_module(**settings, **size), r, world).train_dataloader() for r in range(world)]
    for loader in made if state else ():
        loader.load_state_dict(state)
    return made


def events_of(batches):
    for batch in batches:
        own = batch["entry"].numpy()
        nodes = batch["x"][batch["mask"]] if "mask" in batch else batch["x"]
        assert nodes.flatten().tolist() == own.repeat(SIZES[own]).tolist()
        yield from own.tolist()


@pytest.mark.parametrize(
    "layouts", [[(3, 8), (2, 8)], [(2, 5), (5, 3), (1, 40)], [(4, 9), (1, 7), (4, 9)], [(1, 6), (3, 30)]]
)
@pytest.mark.parametrize(
    "settings",
    [
        {"shuffle_buffer": 25, "num_workers": 2},
        {"shuffle_buffer": 0, "cut": "id % 5"},
        {"pad": {"bucket": True}},
        {"mix": MIX, "shuffle_buffer": 60},
        {"epoch_size": 400, "shuffle_buffer": 90},
        {"node_budget": 50, "shuffle_buffer": 40},
        {"node_budget": 50, "mix": MIX, "epoch_size": 500, "pad": {"bucket": True}},
    ],
    ids=range(7),
)
def test_the_rest_of_the_epoch_is_the_events_not_yet_trained_on(groups, settings, layouts):
    settings = {"train": groups, "num_workers": 0} | settings
    whole = Counter(n for n in range(685) if n % 5 or "cut" not in settings)
    if settings.keys() & {"mix", "epoch_size"}:
        whole = Counter(events_of(chain(*loaders(settings, *layouts[0]))))
    seen, state = Counter(), None
    for layout in layouts[:-1]:
        for loader in loaders(settings, *layout, state):
            seen.update(events_of(islice(loader, 4)))
        state = loader.state_dict()
    last = loaders(settings, *layouts[-1], state)
    rests = [list(loader) for loader in last]
    seen.update(events_of(chain(*rests)))
    (world, batch), lost = layouts[-1], list((whole - seen).elements())
    assert len(set(map(len, rests))) == 1
    assert not seen - whole
    if "node_budget" in settings:
        assert np.maximum(SIZES[lost], 1).sum() <= (world - 1) * 50
        assert max(np.maximum(SIZES[each], 1).sum() for each in entries(chain(*rests))) <= 50
    else:
        assert len(lost) < world * batch
        assert {len(each) for rest in rests for each in entries(rest)[:-2]} <= {batch}

    # A resume on the same layout carries on with the same batches, and the next epoch is a whole one.
    again, same, fresh = (loaders(settings, world, batch, each)[-1] for each in (state, None, None))
    next(iter(again))
    same.load_state_dict(again.state_dict())
    assert len(rests[-1]) == 1 or entries(same) == entries(rests[-1][1:])
    fresh.set_epoch(1)
    following = entries(last[-1])
    assert following == entries(same) and len(following) == len(fresh)
    assert settings.keys() & {"mix", "epoch_size"} or following == entries(fresh)


@pytest.mark.parametrize("steps", [0, 3, 7, 20])
@pytest.mark.parametrize("worlds", [(2, 3), (3, 1, 2), (2, 2, 4)])
@pytest.mark.parametrize(
    "settings",
    [{}, {"shuffle_buffer": 40}, {"mix": MIX}, {"mix": MIX, "shuffle_buffer": 70}, {"node_budget": 30}],
    ids=range(5),
)
def test_a_pass_that_spans_epochs_and_ranks_has_each_event_once(groups, settings, worlds, steps):
    def take(ranks, count):
        """The next steps of all ranks, through the ends of epochs."""
        streams = [chain.from_iterable(repeat(loader)) for loader in ranks]
        return list(events_of(chain(*islice(zip(*streams, strict=True), count))))

    settings, seen, state = {"train": groups, "num_workers": 0, "epoch_size": 150} | settings, [], None
    for number, world in enumerate(worlds[:-1]):
        ranks = loaders(settings, world, 5 + number, state)
        seen += take(ranks, steps or len(ranks[0]))
        state = ranks[0].state_dict()
    seen += take(loaders(settings, worlds[-1], 4, state), 1000 // (4 * worlds[-1]))
    size = 600 if "mix" in settings else 685
    own = [number for number in seen if number >= 685 - size]
    # The ranks reach the end of a pass a few batches apart.
    assert len(set(own[: size - 40])) == size - 40
    assert len(set(own[: size + 40])) == size


def test_too_few_events_for_the_new_ranks_end_the_epoch(groups):
    (loader,) = loaders({"train": groups}, 1, 340)
    list(islice(loader, 2))
    resumed = loaders({"train": groups}, 3, 10, loader.state_dict())[0]
    assert (resumed.state_dict()["epoch"], len(list(resumed))) == (1, 22)
