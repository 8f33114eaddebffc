"""Lends the global random generators to the user's functions, so that what those draw can be repeated."""

import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

# The generators belong to the whole process, so only one thread at a time may borrow them.
_borrowing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_borrowing._at_fork_reinit)  # type: ignore[attr-defined]


@contextmanager
def seeded(seed: int, step: int = 0) -> Iterator[None]:
    """Seeds the generators of `random`, NumPy and torch, and afterwards puts them back as they were.

    Each `step` gives other numbers for the same seed.
    """
    # All three are Mersenne Twisters, which would give related numbers for one seed.
    words = np.random.SeedSequence(seed, spawn_key=(step,)).generate_state(5)
    with _borrowing, ExitStack() as afterwards:
        afterwards.callback(random.setstate, random.getstate())
        random.seed(words[:2].tobytes())
        afterwards.callback(np.random.set_state, np.random.get_state(legacy=False))
        np.random.seed(words[2:4])
        if torch := sys.modules.get("torch"):  # The commands that only read files do not wait for it.
            afterwards.callback(torch.default_generator.set_state, torch.default_generator.get_state())
            torch.default_generator.manual_seed(int(words[4]))
        yield
