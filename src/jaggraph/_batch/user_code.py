"""What surrounds a call of the user's functions of a batch: their random numbers, and a note on any error."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from jaggraph._offsets import Array
from jaggraph._seeding import seeded

_ARGUMENTS = ("augment", "graph_transform", "batch_transform")  # Each has random numbers of its own.
_MOST_SHOWN = 4  # of a batch's entries


@contextmanager
def running(argument: str, entries: Array, seed: int) -> Iterator[None]:
    """For the functions of one argument, on the batch that has those entries and that seed.

    An error keeps its type and its traceback, and gets a note that says where it happened.
    """
    # Batches are built on the CPU, whatever `torch.set_default_device` says.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    try:
        with seeded(seed, _ARGUMENTS.index(argument)), on_cpu:
            yield
    except Exception as error:
        error.add_note(f"{argument} failed on {batch_name(entries)}.")
        raise


def batch_name(entries: Array) -> str:
    """What errors call a batch. `preview(split, entries)` gives its events again."""
    shown = ", ".join(map(str, entries[:_MOST_SHOWN].tolist()))
    more = f" and {len(entries) - _MOST_SHOWN} more" if len(entries) > _MOST_SHOWN else ""
    return f"the batch of the entries {shown}{more}" if len(entries) else "a batch of no events"
