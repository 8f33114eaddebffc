"""The CUDA backend: lays the work out on the host and launches the kernel. Importing it needs Triton."""

import numpy as np
import torch
from torch import Tensor

from jaggraph._neighbors import triton_kernel
from jaggraph._neighbors.metric import Integers, folded, precision
from jaggraph._neighbors.search import Search, offsets
from jaggraph._neighbors.transfer import upload

TILE = 32  # centres per program: one warp
BLOCK = 8  # candidates measured for each load of a centre's coordinate
SLOTS = (8, 16, 32)  # the lengths of neighbour list that are compiled; a higher degree takes several rounds
# A fused multiply-add rounds differently from the CPU's two steps.
OPTIONS = {"num_warps": 1, "num_stages": 1, "enable_fp_fusion": False}


def find(search: Search) -> tuple[Tensor, Integers]:
    """The edges `[2, E]` and their offsets per event, `[B + 1]`. Only a radius makes the host wait."""
    device, sizes = search.pos.device, search.ptr[1:] - search.ptr[:-1]
    edge_ptr = offsets(sizes * (search.degree + search.loop))
    if edge_ptr[-1] == 0:
        return torch.empty((2, 0), dtype=torch.int64, device=device), edge_ptr

    # Everything that the kernel needs to know about the events goes over in one copy.
    tiles = (sizes + (TILE - 1)) // TILE
    tile_events = np.arange(len(sizes)).repeat(tiles)
    limit = np.array([search.limit or 0], precision(search.pos)).view(f"i{search.pos.element_size()}")
    rows = [search.ptr, search.source_ptr, edge_ptr, offsets(tiles), search.degree, limit, tile_events]
    table = upload(np.concatenate(rows), device)
    period = upload(search.period, device) if search.periodic else None
    pos, source = _laid_out(search, period)

    def launch(counts: Tensor | None, ends: Tensor | None, index: Tensor | None, slots: int) -> None:
        tensors = pos, source, period, table, counts, ends, index
        numbers = (
            len(sizes),
            int(edge_ptr[-1]),
            pos.shape[1],
            *pos.stride(),
            int(search.same),
            int(search.loop),
        )
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device_of(pos):
            triton_kernel.search[(len(tile_events),)](*tensors, *numbers, slots, TILE, BLOCK, **OPTIONS)

    counts = ends = None
    most = int(search.degree.max())
    if search.limit is not None:
        counts = table.new_empty(len(pos))
        launch(counts, None, None, 0)
        ends = counts.cumsum(0)
        starts = torch.nn.functional.pad(ends, (1, 0))
        edge_ptr = starts[table[: len(search.ptr)]].cpu().numpy()
    index = table.new_empty((2, int(edge_ptr[-1])))
    if edge_ptr[-1]:
        launch(counts, ends, index, next((slots for slots in SLOTS if slots >= most), SLOTS[-1]))
    return index, edge_ptr


def _laid_out(search: Search, period: Tensor | None) -> tuple[Tensor, Tensor]:
    """The centres and the candidates, folded, with the same strides."""
    both = search.pos if search.same else torch.cat([search.pos, search.source])
    both = both if period is None else folded(both, period)
    # A warp reads one column of 32 centres at a time, which wide rows would scatter over 32 cache lines.
    both = both.T.contiguous().T if both.shape[1] > 8 else both
    return (both, both) if search.same else (both[: len(search.pos)], both[len(search.pos) :])
