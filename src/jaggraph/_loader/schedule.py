"""Sizes the lanes, windows and batches of one loader on one rank."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaggraph._batch.fixed import FixedShapes
from jaggraph._dataset.reader import files_behind
from jaggraph._errors import DataError
from jaggraph._hashing import digest
from jaggraph._jit import row_bytes
from jaggraph._offsets import Array, ceil_div
from jaggraph._order.draws import by_weight, with_draws
from jaggraph._order.lanes import EventIndex, Lane, cut_lanes, whole_lane
from jaggraph._order.plans import PassPlan, Plan
from jaggraph._order.settings import OrderSettings
from jaggraph._order.stream import StreamPlan
from jaggraph._prepare.nodes import random_collections
from jaggraph._settings.options import Options
from jaggraph._splits.counting import node_count_key
from jaggraph._splits.split import Split

BUFFER_EVENTS = 100_000
BUFFER_BYTES = 256 << 20
_HELD_BYTES = 220 << 20  # for the open row groups and the two windows, counted as decoded columns
_OPEN_BYTES = 3 << 19  # about what an open row group holds of each list column: a page, and its buffers
_TASK_EVENTS = 4096
_GROWN_TASK_EVENTS = 1024  # where padding or edges make a batch larger than its events
_EACH_GRAPH_TASK_EVENTS = 128  # where the user's functions run on each graph
_TASK_PAIRS = 1 << 22  # where batches have an `adjacency`
_TASK_BATCHES = 32
_SHARE_UNITS = 2**40  # into which the shares of `mix` are rounded


@dataclass(frozen=True)
class Schedule:
    """All that is decided before a batch is read.

    Attributes:
        weights: If events are drawn by weight, each row group's total.
        plan_of: Makes the plan of any rank.
        chunk_rows: For each row group, the rows of a chunk.
        retained: For each row group, whether it stays in memory once it is prepared.
        task_batches: The batches that a builder makes in one go.
    """

    split: Split
    index: EventIndex
    weights: Array | None
    order: OrderSettings
    lanes: list[Lane]
    plan: Plan
    plan_of: Callable[[int], Plan]
    shapes: FixedShapes | None
    chunk_rows: Array
    retained: Array
    task_batches: int


def make_schedule(
    split: Split,
    index: EventIndex,
    weights: Array | None,
    options: Options,
    group: str | None,
    rank: int,
    run: OrderSettings,
    runs_on_each_graph: bool = False,
) -> Schedule:
    """The schedule of a split, or of one named `group` of it.

    `run` has the settings that are no `options`: the world size, the seed, the order version and `cut_short`.
    """
    dataset = split.dataset
    row_groups = np.arange(len(dataset))
    if group is not None:
        row_groups = row_groups[dataset.group == dataset.names.index(group)]
    num_events = int(index.events[row_groups].sum())
    num_units = int(index.units[row_groups].sum())
    is_emptied_group = not num_events and index.events.any()
    # A job that predicts must not stop because one file has no event that passes.
    if split.name != "predict" and not is_emptied_group:
        _check_enough(split, split.name if group is None else f"{split.name}.{group}", num_events, run.world)

    # 1. The lanes.
    fitting_events = _events_in_buffer_bytes(split, index, row_groups)
    default_buffer = max(min(BUFFER_EVENTS, fitting_events), 1)
    buffer = default_buffer if options.shuffle_buffer is None else options.shuffle_buffer
    order = _order_settings(run, split, options, weights, num_events, buffer)
    _check_full_batch(order)
    lanes = _lanes(split, index if weights is None else by_weight(weights), row_groups, order)

    # 2. The window. By default it makes room for the open row groups, down to half its size.
    if order.shuffles and options.shuffle_buffer is None and num_events > buffer:
        beside_lanes = fitting_events * _bytes_beside(lanes, split) // BUFFER_BYTES
        order = replace(order, shuffle_buffer=int(np.clip(beside_lanes, ceil_div(buffer, 2), buffer)))
    window_events = order.shuffle_buffer
    if not order.shuffles:  # Nothing is gained by a large one.
        window_events = min(default_buffer // 8 + 1, buffer or default_buffer)
    order = replace(order, window_units=window_events * num_units // max(num_events, 1))

    # 3. The plan.
    if order.training and (order.mix or order.epoch_size):
        lanes, row_groups_of_groups, plan_of = _stream(split, index, weights, lanes, order)
    else:
        if weights is not None:
            lanes = with_draws(lanes, weights, num_events)
        row_groups_of_groups = [row_groups]
        plan_of = partial(PassPlan, [lane.units for lane in lanes], order, num_events=num_events)

    batches_grow = split.recipe.pads or split.recipe.relations
    task_events = min(_GROWN_TASK_EVENTS if batches_grow else _TASK_EVENTS, window_events // 16)
    if runs_on_each_graph:
        task_events = min(task_events, _EACH_GRAPH_TASK_EVENTS)
    if pairs := _pairs_per_event(split):
        task_events = min(task_events, _TASK_PAIRS // pairs)
    task_batches = task_events * num_units // (order.batch_units * max(num_events, 1))
    return Schedule(
        split=split,
        index=index,
        weights=weights,
        order=order,
        lanes=lanes,
        plan=plan_of(rank),
        plan_of=plan_of,
        shapes=_fixed_shapes(index, order),
        chunk_rows=split.chunk_rows(split.program.paths),
        retained=_retained(split, index, row_groups_of_groups, buffer),
        task_batches=max(min(task_batches, _TASK_BATCHES), 1),
    )


def _order_settings(
    run: OrderSettings, split: Split, options: Options, weights: Array | None, num_events: int, buffer: int
) -> OrderSettings:
    recipe = split.recipe
    training = split.name == "train"
    batch_size = options.batch_size_of(split.name)
    bucketed = [name for name, pad in recipe.pads.items() if pad.bucket and training]
    sizes_matter = options.node_budget or bucketed
    return replace(
        run,
        training=training,
        batch_size=batch_size,
        batch_units=batch_size or 1,
        shuffle_buffer=buffer,
        drop_last=options.drop_last and training,
        files=split.description,
        text_checksum=_checksum_of_texts(split),
        node_budget=options.node_budget,
        fixed_shapes=options.fixed_shapes,
        mix=options.mix,
        epoch_size=options.epoch_size,
        cut=recipe.cut.text if recipe.cut else None,
        explode=list(recipe.explode),
        num_events=num_events,
        fractions=split.fractions,
        drawn_by=None if weights is None else digest(f"{weight:.9g}" for weight in weights)[:8],
        bucketed=bucketed,
        node_selection=digest(node_count_key(split))[:8] if sizes_matter else None,
    )


def _events_in_buffer_bytes(split: Split, index: EventIndex, row_groups: Array) -> int:
    """About how many events take `BUFFER_BYTES`."""
    num_events = int(index.events[row_groups].sum())
    if not num_events:
        return 1
    # With `explode`, the decoded bytes may hold more events than rows.
    holders = max(int(split.dataset.first[-1]), int(index.events.sum()))
    fitting = BUFFER_BYTES * holders // int(split.sizes(split.program.paths).sum())
    if split.recipe.explode:
        prepared = int(_prepared_bytes(split, index)[row_groups].sum())
        fitting = min(fitting, BUFFER_BYTES * num_events // prepared)
    return fitting


def _pairs_per_event(split: Split) -> int:
    """About how many pairs of nodes an event has in the `adjacency` tensors of a dense batch."""
    recipe = split.recipe

    def length(name: str) -> float:
        paths = split.reader.stored(split.program.node_lists[name].columns)
        in_row = max(map(split.dataset.values_per_row, paths), default=1)
        return recipe.pads[name].length or min(in_row, recipe.nodes[name].limit or in_row)

    dense = [relation for relation in recipe.relations if recipe.pads and relation.dense_name == "adjacency"]
    return int(sum(length(relation.source) * length(relation.target) for relation in dense))


def _lanes(split: Split, index: EventIndex, row_groups: Array, order: OrderSettings) -> list[Lane]:
    """Without a shuffle, there is one lane in file order, or with `mix` one for each named group."""
    if order.shuffles:
        return cut_lanes(index, split.dataset.strata(), order)
    parts = [row_groups]
    if order.training and order.mix:
        parts = np.split(row_groups, np.flatnonzero(np.diff(split.dataset.group)) + 1)
    lanes = [whole_lane(index, part) for part in parts]
    return [lane for lane in lanes if lane.units]


def _fixed_shapes(index: EventIndex, order: OrderSettings) -> FixedShapes | None:
    if not order.fixed_shapes or not order.node_budget:
        return None
    # Events in file order fill two units at most. Shuffled ones that would not fit are packed otherwise.
    most_events = min(2 * int(index.fullest.max(initial=1)), order.node_budget)
    return FixedShapes(most_events, order.node_budget, longest_event=int(index.longest.max(initial=1)))


def _checksum_of_texts(split: Split) -> str | None:
    """CSV and XYZ files are read whole anyway, so a change anywhere in them is seen."""
    checksums = [reader.checksum for reader in files_behind(split.dataset.readers) if reader.checksum]
    return digest(checksums)[:8] if checksums else None


def _bytes_beside(lanes: list[Lane], split: Split) -> int:
    """The bytes that a window may take while each lane has a row group open."""
    dataset = split.dataset
    paths = split.reader.stored(split.program.paths)
    leaves = [dataset.locate(dataset.reader(0), path) for path in paths]
    num_lists = sum(1 for leaf in leaves if leaf is not None and leaf.shape)
    open_bytes = np.minimum(2 * dataset.sizes(paths), num_lists * _OPEN_BYTES)
    in_lanes = sum(int(open_bytes[lane.row_groups].max()) for lane in lanes)
    return (_HELD_BYTES - in_lanes) // 2  # The next window is read while this one is used.


def _prepared_bytes(split: Split, index: EventIndex) -> Array:
    """About the bytes of each row group's events, with the nodes that `explode` copies from their rows."""
    per_event = sum(map(row_bytes, split.empty.event.values()))
    of_collections = [sum(map(row_bytes, nodes.arrays.values())) for nodes in split.empty.nodes.values()]
    per_node = max(of_collections, default=0) + 8  # with a graph's `batch`
    return index.events * per_event + index.copies * per_node


def _check_enough(split: Split, name: str, num_events: int, world: int) -> None:
    """Raises unless every rank gets an event."""
    if num_events >= world:
        return
    num_rows = int(split.rows.sum())
    if split.share and split.name != "train" and num_rows < world:
        raise DataError(
            f"{name}={getattr(split.share, split.name):g} holds out {num_rows} of the "
            f"{split.dataset.first[-1]} rows of train, and needs one for each rank. Raise the fraction, "
            f"or give {split.name} files of its own."
        )
    passing = f" that pass {split.recipe.cut}" if split.recipe.cut else ""
    if not num_events:
        suspects = "its files and the cut" if split.recipe.cut else "its files"
        raise DataError(f"{name} has no events{passing}. Check {suspects}.")
    raise DataError(
        f"{name} has {num_events} event(s){passing}, fewer than the {world} ranks, and each rank needs one. "
        "Add events, or use fewer devices."
    )


def _check_full_batch(order: OrderSettings) -> None:
    """Raises if `drop_last` would leave an epoch with no batch."""
    num_events = min(order.num_events, order.epoch_size or order.num_events)
    if order.drop_last and num_events < order.batch_units * order.world:
        raise DataError(
            f"drop_last leaves no batch: an epoch of train has {num_events} event(s), and a full batch on "
            f"{order.world} rank(s) takes {order.batch_units * order.world}. Lower batch_size, or unset "
            "drop_last."
        )


def _stream(
    split: Split, index: EventIndex, weights: Array | None, lanes: list[Lane], order: OrderSettings
) -> tuple[list[Lane], list[Array], Callable[[int], Plan]]:
    """Under `mix` or `epoch_size`: the lanes in use, each group's row groups, and each rank's plan."""
    groups, shares = _mixed_groups(split, lanes, order.mix) if order.mix else ([lanes], np.ones(1))
    row_groups = [np.concatenate([lane.row_groups for lane in group]) for group in groups]
    events = np.array([index.events[numbers].sum() for numbers in row_groups])
    units = np.array([index.units[numbers].sum() for numbers in row_groups])
    if weights is not None:
        # A pass has as many draws as the group has events, and heavier groups are drawn from more often.
        groups = [with_draws(group, weights, int(count)) for group, count in zip(groups, events, strict=True)]
        shares = np.array([weights[numbers].sum() for numbers in row_groups]) / events * shares

    # Shares are of events, and under a budget a group of small events needs fewer units for its share.
    units_per_event = shares / sum(shares.tolist()) * (units / events)
    unit_shares = [
        max(round(share * _SHARE_UNITS), 1) for share in (units_per_event / units_per_event.sum()).tolist()
    ]
    epoch_units = int((order.epoch_size or events.sum()) * units_per_event.sum() + 1e-6)

    # Every batch is full, so it can be no larger than a rank's part of the data or of an epoch.
    batch_units = min(order.batch_units, int(units.sum()) // order.world)
    if order.epoch_size:
        batch_units = min(batch_units, order.epoch_size // order.world)
    order = replace(order, batch_units=max(batch_units, 1))
    steps = max(epoch_units // (order.batch_units * order.world), 1)

    lane_sizes = [[lane.units for lane in group] for group in groups]
    plan_of = partial(StreamPlan, lane_sizes, unit_shares, order, steps=steps)
    return [lane for group in groups for lane in group], row_groups, plan_of


def _mixed_groups(
    split: Split, lanes: list[Lane], mix: Mapping[str, float]
) -> tuple[list[list[Lane]], Array]:
    """The lanes of each named group that has a share, and those shares."""
    groups = []
    shares = []
    for number, name in enumerate(split.dataset.names):
        if mix[str(name)]:
            group = [lane for lane in lanes if split.dataset.group[lane.row_groups[0]] == number]
            if not group:
                raise DataError(f'mix: the group "{name}" has no events left. Give it the share 0.')
            groups.append(group)
            shares.append(mix[str(name)])
    return groups, np.array(shares)


def _retained(split: Split, index: EventIndex, row_groups_of_groups: list[Array], buffer: int) -> Array:
    """Which row groups stay in memory: those of the smallest groups, as long as they fit the buffer."""
    retained = np.zeros(len(index.events), bool)
    nodes_vary = split.name == "train" and random_collections(split.recipe)
    if split.name in ("train", "val") and not nodes_vary:
        total = 0
        for row_groups in sorted(row_groups_of_groups, key=lambda numbers: int(index.events[numbers].sum())):
            total += int(index.events[row_groups].sum())
            retained[row_groups] = total <= buffer
    return retained
