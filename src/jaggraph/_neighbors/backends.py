"""Which backend serves which device."""

from torch import Tensor

from jaggraph._neighbors import cpu, portable
from jaggraph._neighbors.metric import Integers
from jaggraph._neighbors.search import Search


def find(search: Search) -> tuple[Tensor, Integers]:
    """The edges `[2, E]` on the positions' device, and their offsets per event, `[B + 1]` on the host."""
    if search.pos.is_cpu:
        return cpu.find(search)
    return portable.find(search)
