"""The CUDA backend: lays the work out on the host and launches the kernel. Importing it needs Triton."""

import numpy as np
import torch
from torch import Tensor

from jaggraph._jit import kernel
from jaggraph._neighbors import triton_kernel
from jaggraph._neighbors.limit import check_count
from jaggraph._neighbors.metric import Integers, folded, precision
from jaggraph._neighbors.search import Search
from jaggraph._neighbors.transfer import upload

TILE = 32  # centres per program: one warp
BLOCK = 8  # candidates measured for each load of a centre's coordinate
SLOTS = (8, 16, 32)  # the lengths of neighbour list that are compiled; a higher degree takes several rounds
# A fused multiply-add rounds differently from the CPU's two steps.
OPTIONS = {"num_warps": 1, "num_stages": 1, "enable_fp_fusion": False}


def find(search: Search) -> tuple[Tensor, Integers]:
    """The edges `[2, E]` and their offsets per event, `[B + 1]`. Only a radius makes the host wait."""
    device, events = search.pos.device, len(search.degree)
    limit = precision(search.pos)(search.limit).view(f"i{search.pos.element_size()}") if search.limit else 0
    layout, edge_ptr, tiles, most = _table(
        search.ptr, search.source_ptr, search.degree, search.loop, int(limit), TILE
    )
    if edge_ptr[-1] == 0:
        return torch.empty((2, 0), dtype=torch.int64, device=device), edge_ptr
    table = upload(layout, device)
    period = upload(search.period, device) if search.periodic else None
    pos, source = _laid_out(search, period)

    def launch(counts: Tensor | None, ends: Tensor | None, index: Tensor | None, slots: int) -> None:
        tensors = pos, source, period, table, counts, ends, index
        numbers = events, int(edge_ptr[-1]), pos.shape[1], *pos.stride(), int(search.same), int(search.loop)
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device_of(pos):
            triton_kernel.search[(tiles,)](*tensors, *numbers, slots, TILE, BLOCK, **OPTIONS)

    counts = ends = None
    if search.limit is not None:
        counts = table.new_empty(len(pos))
        launch(counts, None, None, 0)
        ends = counts.cumsum(0)
        edge_ptr = torch.nn.functional.pad(ends, (1, 0))[table[: events + 1]].cpu().numpy()
    check_count(int(edge_ptr[-1]))
    index = table.new_empty((2, int(edge_ptr[-1])))
    if edge_ptr[-1]:
        launch(counts, ends, index, next((slots for slots in SLOTS if slots >= most), SLOTS[-1]))
    return index, edge_ptr


@kernel
def _table(
    ptr: Integers, source_ptr: Integers, degree: Integers, loop: bool, limit: int, tile: int
) -> tuple[Integers, Integers, int, int]:
    """The kernel's `table`, its row of edge offsets, the number of tiles and the highest degree.

    On a batch of small events the host's time rivals the GPU's, hence one compiled pass and one copy.
    """
    row = len(ptr)
    table = np.empty(6 * row + ptr[-1] // tile, np.int64)
    edges = tiles = most = 0
    for event in range(row):
        table[event], table[row + event] = ptr[event], source_ptr[event]
        table[2 * row + event], table[3 * row + event] = edges, tiles
        table[4 * row + event] = degree[event] if event < len(degree) else limit
        if event < len(degree):
            edges += (ptr[event + 1] - ptr[event]) * (degree[event] + loop)
            most = max(most, degree[event])
            for _ in range(ptr[event], ptr[event + 1], tile):
                table[5 * row + tiles] = event
                tiles += 1
    return table[: 5 * row + tiles], table[2 * row : 3 * row], tiles, most


def _laid_out(search: Search, period: Tensor | None) -> tuple[Tensor, Tensor]:
    """The centres and the candidates, folded, with the same strides."""
    both = search.pos if search.same else torch.cat([search.pos, search.source])
    both = both if period is None else folded(both, period)
    # A warp reads one column of 32 centres at a time, which wide rows would scatter over 32 cache lines.
    both = both.T.contiguous().T if both.shape[1] > 8 else both
    return (both, both) if search.same else (both[: len(search.pos)], both[len(search.pos) :])
