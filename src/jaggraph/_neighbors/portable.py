"""The backend in plain torch operations, for any device, with bounded memory."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from jaggraph._neighbors.limit import check_count
from jaggraph._neighbors.metric import Integers, folded
from jaggraph._neighbors.search import Search
from jaggraph._neighbors.transfer import upload
from jaggraph._offsets import offsets_of

# Distances held at a time. With the sort's buffers each takes some 50 bytes.
PAIRS = 1 << 22


def find(search: Search) -> tuple[Tensor, Integers]:
    """The edges `[2, E]` and their offsets per event, `[B + 1]`. Only a radius makes the host wait."""
    device, sizes = search.pos.device, np.diff(search.ptr)
    degree = upload(search.degree.repeat(sizes), device)
    edge_ptr = offsets_of(sizes * (search.degree + search.loop))
    if search.limit is not None:
        for centres, _, distances, _ in _distances(search):
            degree[centres] = degree[centres].minimum((distances <= search.limit).sum(1))
    starts = torch.nn.functional.pad((degree + search.loop).cumsum(0), (1, 0))
    if search.limit is not None:
        edge_ptr = starts[upload(search.ptr, device)].cpu().numpy()

    total = int(edge_ptr[-1])
    check_count(total)
    owners = torch.repeat_interleave(degree + search.loop, output_size=total)
    # Loops are right from the start. The spare slot takes the surplus, as masking it out would synchronise.
    neighbors = torch.nn.functional.pad(owners, (0, 1))
    for centres, candidates, distances, most in _distances(search):
        nearest = distances.argsort(dim=1, stable=True)[:, :most]
        rank = torch.arange(most, device=device)
        slots = starts[centres, None] + search.loop + rank
        neighbors[slots.where(rank < degree[centres, None], total)] = candidates.gather(1, nearest)
    return torch.stack([neighbors[:total], owners]), edge_ptr


def _distances(search: Search) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
    """Pieces of centres `[n]`, their candidates and squared distances `[n, m]`, and their highest degree.

    Rows end in padding whose distance is NaN, which sorts after infinity and is within no radius.
    """
    pos, source, device = search.pos, search.source, search.pos.device
    if search.periodic:
        period = upload(search.period, device)
        pos, source = folded(pos, period), folded(source, period)
    events = np.arange(len(search.degree)).repeat(np.diff(search.ptr))
    choices = np.diff(search.source_ptr) - search.same
    # Events within a factor of two in size go together, so padding at most doubles the work.
    classes = np.where(search.degree > 0, np.frexp(choices)[1], 0)[events]
    for size_class in np.unique(classes[classes > 0]):
        members = np.flatnonzero(classes == size_class)
        step = max(PAIRS >> int(size_class), 1)
        for start in range(0, len(members), step):
            rows = members[start : start + step]
            event = events[rows]
            centres, first, count = upload(np.stack([rows, search.source_ptr[event], choices[event]]), device)
            number = torch.arange(int(choices[event].max()), device=device)
            candidates = first[:, None] + number
            if search.same:
                candidates += candidates >= centres[:, None]
            candidates.clamp_(max=len(source) - 1)
            total = pos.new_zeros(candidates.shape)
            for column, turn in enumerate(search.period.tolist()):
                gap = source[:, column][candidates] - pos[:, column][centres, None]
                if turn < np.inf:
                    gap = torch.minimum(gap.abs(), turn - gap.abs())
                total += gap * gap
            total = total.nan_to_num(np.inf, np.inf).masked_fill(number >= count[:, None], np.nan)
            yield centres, candidates, total, int(search.degree[event].max())
