"""What surrounds each call of the user's functions: their random numbers, and a note on their errors."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from jaggraph._offsets import Array

# Each argument's functions have random numbers of their own.
AUGMENT, GRAPH_TRANSFORM, BATCH_TRANSFORM = range(3)

_MOST_SHOWN = 4  # of a batch's entries

# The global generators belong to the whole process, so only one thread at a time may borrow them.
_borrowing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_borrowing._at_fork_reinit)  # type: ignore[attr-defined]


@contextmanager
def seeded(seed: int, step: int) -> Iterator[None]:
    """Seeds the global generators of `random`, NumPy and torch, and afterwards puts them back as they were.

    Args:
        seed: The batch's.
        step: `AUGMENT`, `GRAPH_TRANSFORM` or `BATCH_TRANSFORM`.
    """
    # All three are Mersenne Twisters, which would give related numbers for one seed.
    words = np.random.SeedSequence(seed, spawn_key=(step,)).generate_state(5)
    with _borrowing, _tensors_on_cpu():
        python_state = random.getstate()
        numpy_state = np.random.get_state(legacy=False)
        torch_state = torch.default_generator.get_state()
        try:
            random.seed(words[:2].tobytes())
            np.random.seed(words[2:4])
            torch.default_generator.manual_seed(int(words[4]))
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.default_generator.set_state(torch_state)


def _tensors_on_cpu() -> AbstractContextManager[Any]:
    """Overrides `torch.set_default_device`, since batches are built on the CPU."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def batch_name(entries: Array) -> str:
    """What errors call a batch. `preview(split, entries)` gives its events again."""
    shown = ", ".join(map(str, entries[:_MOST_SHOWN].tolist()))
    more = f" and {len(entries) - _MOST_SHOWN} more" if len(entries) > _MOST_SHOWN else ""
    return f"the batch of the entries {shown}{more}" if len(entries) else "a batch of no events"


@contextmanager
def noting(argument: str, entries: Array) -> Iterator[None]:
    """An error keeps its type and its traceback, and gets a note that says where it happened."""
    try:
        yield
    except Exception as error:
        error.add_note(f"{argument} failed on {batch_name(entries)}.")
        raise
