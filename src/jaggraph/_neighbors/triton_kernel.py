# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, var-annotated, assignment"
# Triton reads annotations as its own types, and compiles tuples but neither lists nor starred items.
"""Brute force on the GPU: a warp takes a tile of one event's centres, a thread each.

A thread meets its candidates in index order and keeps the nearest in a sorted list in its registers, so
ties go to the lower index and threads exchange nothing. A candidate's *key* is the bits of its squared
distance. Keys have the same order as distances, and leave room for a value above infinity. Its *number*
counts from the start of its event.

Most values are vectors `[TILE]`, with an entry for each centre. A list of them is a tuple, built with `+=`.
"""

import triton
import triton.language as tl


@triton.jit
def _block_keys(centre_rows, source, first, last, layout, period, BLOCK: tl.constexpr):
    """The keys of BLOCK candidates from row `first` of `source` on. Rows after `last` repeat that row."""
    width, row_stride, column_stride = layout
    totals = ()
    candidate_rows = ()
    for step in tl.static_range(BLOCK):
        totals += (tl.zeros(centre_rows.shape, source.dtype.element_ty),)
        candidate_rows += (source + tl.minimum(first + step, last) * row_stride,)

    for column in range(width):
        column_offset = tl.cast(column, tl.int64) * column_stride
        centre = tl.load(centre_rows + column_offset)
        new_totals = ()
        for step in tl.static_range(BLOCK):
            gap = tl.load(candidate_rows[step] + column_offset) - centre
            if period is not None:
                gap = tl.minimum(tl.abs(gap), tl.load(period + column) - tl.abs(gap))
            new_totals += (totals[step] + gap * gap,)
        totals = new_totals

    key_type: tl.constexpr = tl.int64 if source.dtype.element_ty == tl.float64 else tl.int32
    keys = ()
    for step in tl.static_range(BLOCK):
        square = tl.where(totals[step] < float("inf"), totals[step], float("inf"))  # NaN counts as infinity.
        keys += (square.to(key_type, bitcast=True),)
    return keys


@triton.jit
def _insert(keys, numbers, key, number, SLOTS: tl.constexpr):
    """The sorted lists with a candidate put in after its equals, and the last entry dropped."""
    new_keys = ()
    new_numbers = ()
    # From the candidate's slot on, each slot takes the carried entry and hands its own on.
    carried_key = key
    carried_number = number
    for slot in tl.static_range(SLOTS):
        moves = key < keys[slot]
        new_keys += (tl.where(moves, carried_key, keys[slot]),)
        new_numbers += (tl.where(moves, carried_number, numbers[slot]),)
        carried_key = tl.where(moves, keys[slot], carried_key)
        carried_number = tl.where(moves, numbers[slot], carried_number)
    return new_keys, new_numbers


# Triton would otherwise compile again whenever one of these happens to be 1 or a multiple of 16.
@triton.jit(
    do_not_specialize=[
        "event_count",
        "edge_count",
        "width",
        "row_stride",
        "column_stride",
        "same_nodes",
        "loop",
    ]
)
def search(
    pos,  # [N, D]
    source,  # [M, D], with the same strides
    period,  # [D], or None
    table,  # the work, as `cuda._work_table` lays it out
    counts,  # [N] edges of each centre, or None if they are its event's degree
    ends,  # [N] their cumulative sum, or None
    index,  # [2, E], or None to fill `counts` instead
    event_count,
    edge_count,
    width,
    row_stride,
    column_stride,
    same_nodes,
    loop,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write the edges of one tile of centres to `index`, or count those within the radius."""
    key_type: tl.constexpr = tl.int64 if source.dtype.element_ty == tl.float64 else tl.int32
    no_candidate: tl.constexpr = 0x7FFFFFFFFFFFFFFF if key_type == tl.int64 else 0x7FFFFFFF

    # This tile's event. Its entry in row `r` of the table is at `event_entry + r * row`.
    tile = tl.program_id(0)
    row = event_count + 1
    event_entry = table + tl.load(table + 5 * row + tile)
    centres_start = tl.load(event_entry)
    centres_stop = tl.load(event_entry + 1)
    first_candidate = tl.load(event_entry + row)
    candidate_count = (tl.load(event_entry + row + 1) - first_candidate).to(tl.int32)
    degree = tl.load(event_entry + 4 * row).to(tl.int32) + tl.zeros([TILE], tl.int32)

    # This tile's centres. Threads beyond the event's end repeat its last centre, and store nothing.
    tile_in_event = (tile - tl.load(event_entry + 3 * row)).to(tl.int32)
    centre_in_event = tile_in_event * TILE + tl.arange(0, TILE)
    has_centre = centres_start + centre_in_event < centres_stop
    centre = tl.minimum(centres_start + centre_in_event, centres_stop - 1)
    itself = tl.where(same_nodes != 0, centre_in_event, -1)
    centre_rows = pos + centre * row_stride
    last_candidate = first_candidate + candidate_count - 1
    layout = (width, row_stride, column_stride)

    if index is None:
        radius_key = tl.load(table + 5 * row - 1).to(key_type)
        within_radius = tl.zeros([TILE], tl.int32)
        for block in range(0, candidate_count, BLOCK):
            block_keys = _block_keys(
                centre_rows, source, first_candidate + block, last_candidate, layout, period, BLOCK
            )
            for step in tl.static_range(BLOCK):
                number = block + step
                is_near = block_keys[step] <= radius_key
                within_radius += tl.where(is_near & (number < candidate_count) & (number != itself), 1, 0)
        tl.store(counts + centre, tl.minimum(within_radius, degree) + loop, mask=has_centre)
    else:
        if counts is None:
            first_edge = tl.load(event_entry + 2 * row) + centre_in_event.to(tl.int64) * (degree + loop)
        else:
            degree = tl.load(counts + centre).to(tl.int32) - loop
            first_edge = tl.load(ends + centre) - degree - loop
        if loop != 0:
            tl.store(index + first_edge, centre, mask=has_centre)
            tl.store(index + edge_count + first_edge, centre, mask=has_centre)
        first_edge += loop

        # Each round finds the next SLOTS neighbours after the last one written.
        last_key = tl.full([TILE], -1, key_type)
        last_number = tl.zeros([TILE], tl.int32)
        for written in range(0, tl.max(degree, 0), SLOTS):
            keys = ()
            numbers = ()
            for _ in tl.static_range(SLOTS):
                keys += (tl.full([TILE], no_candidate, key_type),)
                numbers += (tl.zeros([TILE], tl.int32),)

            for block in range(0, candidate_count, BLOCK):
                block_keys = _block_keys(
                    centre_rows, source, first_candidate + block, last_candidate, layout, period, BLOCK
                )
                offers = ()
                best_key = keys[SLOTS - 1]
                for step in tl.static_range(BLOCK):
                    number = block + step
                    key = block_keys[step]
                    is_unwritten = (key > last_key) | ((key == last_key) & (number > last_number))
                    is_eligible = is_unwritten & (number < candidate_count) & (number != itself)
                    offers += (tl.where(is_eligible, key, no_candidate),)
                    best_key = tl.minimum(best_key, offers[step])
                # In a large event, most blocks improve no list.
                if tl.max((best_key < keys[SLOTS - 1]).to(tl.int32), 0) != 0:
                    for step in tl.static_range(BLOCK):
                        keys, numbers = _insert(keys, numbers, offers[step], block + step, SLOTS)

            for slot in tl.static_range(SLOTS):
                wanted = has_centre & (written + slot < degree)
                tl.store(index + first_edge + written + slot, first_candidate + numbers[slot], mask=wanted)
                tl.store(index + edge_count + first_edge + written + slot, centre, mask=wanted)
            last_key = keys[SLOTS - 1]
            last_number = numbers[SLOTS - 1]
