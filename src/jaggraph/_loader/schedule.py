"""Sizes the lanes, windows and batches of one loader on one rank."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaggraph._batch.fixed import FixedShapes
from jaggraph._dataset.reader import files_behind
from jaggraph._errors import DataError
from jaggraph._hashing import digest
from jaggraph._jit import row_bytes
from jaggraph._offsets import Array
from jaggraph._order.draws import by_weight, with_draws
from jaggraph._order.lanes import Index, Lane, cut_lanes, whole_lane
from jaggraph._order.mixing import Mixer
from jaggraph._order.plans import Pace, PassPlan, Plan, Rules
from jaggraph._order.stream import StreamPlan
from jaggraph._prepare.nodes import random_collections
from jaggraph._settings.options import DEFAULT_BATCH, Options
from jaggraph._splits.counting import weighing
from jaggraph._splits.split import Split
from jaggraph._state import ORDER_VERSION, SPREAD_TERM

BUFFER_EVENTS = 100_000
BUFFER_BYTES = 256 << 20
_HELD_BYTES = 350 << 20  # for the open row groups and the two windows, counted as decoded columns
_OPEN_BYTES = 3 << 19  # about what an open row group holds of each list column: a page, and its buffers
_JOB_EVENTS, _JOB_BATCHES = 2048, 32


@dataclass(frozen=True)
class Schedule:
    """All that is decided before a batch is read.

    Attributes:
        weights: If events are drawn by weight, each row group's total.
        plan_of: Makes the plan of any rank.
        chunk_rows: For each row group, the most rows to decode at a time.
        retained: For each row group, whether it stays in memory once it is prepared.
        job_batches: The batches that a worker builds in one go.
        spread: The row groups that are sorted, and so are not read from front to back.
        terms: What the order depends on, by the names that a user knows.
    """

    split: Split
    index: Index
    weights: Array | None
    rank: int
    lanes: list[Lane]
    plan: Plan
    plan_of: Callable[[int], Plan]
    mixer: Mixer
    shapes: FixedShapes | None
    bucketed: list[str]
    chunk_rows: Array
    retained: Array
    job_batches: int
    terms: dict[str, Any]
    spread: frozenset[int] = frozenset()


def make_schedule(
    split: Split,
    index: Index,
    options: Options,
    group: str | None,
    rank: int,
    world: int,
    rules: Rules,
    weights: Array | None,
) -> Schedule:
    """The schedule of a split, or of one named `group` of it."""
    dataset, training, paths = split.dataset, split.name == "train", split.program.paths
    own = (
        np.arange(len(dataset))
        if group is None
        else np.flatnonzero(dataset.group == dataset.names.index(group))
    )
    events, units = int(index.events[own].sum()), int(index.units[own].sum())
    is_emptied_group = not events and index.events.any()
    # A job that predicts must not stop because one file has no event that passes.
    if split.name != "predict" and not is_emptied_group:
        _check_enough(split, split.name if group is None else f"{split.name}.{group}", events, world)
    divisor = max(events, 1)
    fitting = int(BUFFER_BYTES * dataset.first[-1] // split.sizes(paths).sum()) if events else 1
    if split.recipe.explode and events:
        fitting = min(fitting, BUFFER_BYTES * events // int(_prepared_bytes(split, index)[own].sum()))
    roomy = max(min(BUFFER_EVENTS, fitting), 1)
    shuffle, mix = training and options.shuffle_buffer != 0, options.mix if training else None
    measure = index if weights is None else by_weight(weights)
    if shuffle:
        lanes = cut_lanes(measure, dataset.strata(), world, rules.lane_per_file)
    else:
        groups = np.split(own, np.flatnonzero(np.diff(dataset.group)) + 1) if mix else [own]
        lanes = [lane for each in groups if (lane := whole_lane(measure, each)).units]
    room = buffer = roomy if options.shuffle_buffer is None else options.shuffle_buffer
    if shuffle and options.shuffle_buffer is None and events > roomy:
        buffer = int(np.clip(fitting * _left_by(lanes, split) // BUFFER_BYTES, (roomy + 1) // 2, roomy))
    window = buffer if shuffle else min(roomy // 8 + 1, buffer or roomy)
    batch = 1 if options.node_budget else options.batch_size or DEFAULT_BATCH
    rotate, shift = shuffle and rules.rotate, shuffle and rules.cut_short
    pace = Pace(batch, window * units // divisor, rank, world, rotate, shift, rules.window_type)
    if mix or (training and options.epoch_size):
        lanes, members, plan_of = _stream(split, index, weights, lanes, options, pace)
    else:
        lanes = lanes if weights is None else with_draws(lanes, weights, events)
        members, sizes = [own], [lane.units for lane in lanes]

        def plan_of(rank: int) -> Plan:
            return PassPlan(sizes, replace(pace, rank=rank), rules.seed, training, events)

    bucketed = [name for name, pad in split.recipe.pads.items() if pad.bucket and training]
    shapes = None
    if options.fixed_shapes and options.node_budget:
        # Events in file order fill two units at most. Shuffled ones that would not fit are packed otherwise.
        shapes = FixedShapes(
            min(2 * int(index.fullest.max(initial=1)), options.node_budget), options.node_budget
        )
    return Schedule(
        split=split,
        index=index,
        weights=weights,
        rank=rank,
        lanes=lanes,
        plan=plan_of(rank),
        plan_of=plan_of,
        mixer=Mixer(rules.seed, shuffle, options.node_budget, shapes and shapes.events),
        shapes=shapes,
        bucketed=bucketed,
        chunk_rows=split.chunk_rows(paths),
        retained=_retained(split, index, members, room),
        job_batches=max(min(min(_JOB_EVENTS, window // 16) * units // (batch * divisor), _JOB_BATCHES), 1),
        terms={
            "the files": split.describe(),
            "the text of the files": _checksum_of_texts(split),
            "the world size": world,
            "the order version": ORDER_VERSION,
            SPREAD_TERM: [],
            "cut short": rules.cut_short,
            "seed": rules.seed,
            **options.model_dump(include={"node_budget", "fixed_shapes", "mix", "epoch_size"}),
            "batch_size": None if options.node_budget else batch,
            "shuffle_buffer": buffer,
            "cut": split.recipe.cut and split.recipe.cut.text,
            "explode": list(split.recipe.explode),
            "the events that pass": events,
            "the val and test fractions": split.share and [split.share.val, split.share.test],
            "the weights drawn by": None if weights is None else digest(f"{w:.9g}" for w in weights)[:8],
            "pad.bucket": bucketed,
            "the nodes kept": digest(weighing(split))[:8] if options.node_budget or bucketed else None,
        },
    )


def _checksum_of_texts(split: Split) -> str | None:
    """CSV and XYZ files are read whole anyway, so a change anywhere in them is seen."""
    checksums = [reader.checksum for reader in files_behind(split.dataset.readers) if reader.checksum]
    return digest(checksums)[:8] if checksums else None


def _left_by(lanes: list[Lane], split: Split) -> int:
    """The bytes that a window may take while each lane has a row group open."""
    paths = split.reader.stored(split.program.paths)
    leaves = (split.dataset.locate(split.dataset.reader(0), path) for path in paths)
    lists = sum(bool(leaf and leaf.shape) for leaf in leaves)
    held = np.minimum(2 * split.dataset.sizes(paths), lists * _OPEN_BYTES)
    return (_HELD_BYTES - sum(int(held[lane.row_groups].max()) for lane in lanes)) // 2


def _prepared_bytes(split: Split, index: Index) -> Array:
    """About the bytes of each row group's events, with the nodes that `explode` copies from their rows."""
    per_event = sum(map(row_bytes, split.blank.event.values()))
    per_node = max(
        (sum(map(row_bytes, own.arrays.values())) for own in split.blank.nodes.values()), default=0
    )
    return index.events * per_event + index.copies * (per_node + 8)  # A graph's `batch` takes 8 for a node.


def _check_enough(split: Split, name: str, events: int, world: int) -> None:
    if events < world:
        if split.share and split.name != "train" and (rows := int(split.rows.sum())) < world:
            raise DataError(
                f"{name}={getattr(split.share, split.name):g} holds out {rows} of the "
                f"{split.dataset.first[-1]} rows of train, and needs one for each rank. Raise the fraction, "
                f"or give {split.name} files of its own."
            )
        cut = f" that pass {split.recipe.cut}" if split.recipe.cut else ""
        if not events:
            raise DataError(f"{name} has no events{cut}. Check its files{' and the cut' * bool(cut)}.")
        raise DataError(
            f"{name} has {events} event(s){cut}, fewer than the {world} ranks, and each rank needs one. "
            "Add events, or use fewer devices."
        )


def _stream(
    split: Split, index: Index, weights: Array | None, lanes: list[Lane], options: Options, pace: Pace
) -> tuple[list[Lane], list[Array], Callable[[int], Plan]]:
    """Under `mix` or `epoch_size`: the lanes in use, each group's row groups, and each rank's plan."""
    dataset, groups, shares = split.dataset, [lanes], [1.0]
    if options.mix:
        used = {number: name for number, name in enumerate(dataset.names) if options.mix[str(name)]}
        groups = [[lane for lane in lanes if dataset.group[lane.row_groups[0]] == number] for number in used]
        shares = [options.mix[str(name)] for name in used.values()]
        if empty := [name for name, own in zip(used.values(), groups, strict=True) if not own]:
            raise DataError(f'mix: the group "{empty[0]}" has no events left. Give it the share 0.')
    members = [np.concatenate([lane.row_groups for lane in own]) for own in groups]
    events, units = (np.array([table[own].sum() for own in members]) for table in (index.events, index.units))
    if weights is not None:
        # A pass has as many draws as the group has events, and heavier groups are drawn from more often.
        groups = [with_draws(own, weights, int(count)) for own, count in zip(groups, events, strict=True)]
        shares = (np.array([weights[own].sum() for own in members]) / events * shares).tolist()
    # Shares are of events, and under a budget a group of small events needs fewer units for its share.
    rates = np.array(shares) / sum(shares) * (units / events)
    batch = max(
        min(pace.batch, int(units.sum()) // pace.world, (options.epoch_size or 2**62) // pace.world), 1
    )
    steps = int((options.epoch_size or events.sum()) * rates.sum() + 1e-6) // (batch * pace.world)
    sizes = [[lane.units for lane in own] for own in groups]
    integers = [max(round(rate * 2**40), 1) for rate in (rates / rates.sum()).tolist()]

    def plan_of(rank: int) -> Plan:
        return StreamPlan(sizes, integers, replace(pace, batch=batch, rank=rank), max(steps, 1))

    return [lane for own in groups for lane in own], members, plan_of


def _retained(split: Split, index: Index, members: list[Array], buffer: int) -> Array:
    """Which row groups stay in memory: those of the smallest groups, as long as they fit the buffer."""
    retained = np.zeros(len(index.events), bool)
    varies = split.name == "train" and random_collections(split.recipe)
    if split.name in ("train", "val") and not varies:
        for row_groups in sorted(members, key=lambda each: int(index.events[each].sum())):
            buffer -= int(index.events[row_groups].sum())
            retained[row_groups] = buffer >= 0
    return retained
