"""The seed of a data module that was given none: rank 0's `seed_everything` value, or else 0."""

import os
from collections import Counter

import torch.distributed as distributed

# All ranks begin training on some files equally often, so this numbers those runs alike.
_RUNS: Counter[str] = Counter()


def own_seed(otherwise: int) -> int:
    """What `seed_everything` was last given in this process."""
    return int(os.environ.get("PL_GLOBAL_SEED", otherwise))


def of_rank_zero(seed: int, files: str) -> int:
    """Ranks are often seeded apart, but must agree on the order.

    It goes through the process group's store and not a broadcast, so that rank 0 waits for no other.
    """
    if distributed.get_backend() == "fake":  # torch's dry run, which has no other ranks
        return seed
    _RUNS[files] += 1
    store, key = distributed.distributed_c10d._get_default_store(), f"jaggraph/seed/{files}/{_RUNS[files]}"
    if distributed.get_rank() == 0:
        store.set(key, str(seed))
    return int(store.get(key))
