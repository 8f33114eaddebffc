"""The loader in a worker process, which hands batches over through a ring of shared memory.

The process and the ring outlive an epoch, so neither starting up nor fresh memory is held against them.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch_geometric.data import Batch

from benchmarks import jets
from benchmarks.processes import CONTEXT

_SLOTS = 16
_SLOT_BYTES = jets.BATCH * jets.MOST_PARTICLES * 48  # a particle takes 44 bytes


class Ring:
    """A batch's tensors are views of the ring, and hold only until the next batch is asked for."""

    def __init__(self, paths: list[Path]) -> None:
        memory = CONTEXT.RawArray("B", _SLOTS * _SLOT_BYTES)
        self._slots, self._free = _slots(memory), CONTEXT.Semaphore(_SLOTS)
        self._pipe, far = CONTEXT.Pipe()
        arguments = (paths, memory, self._free, far, os.sched_getaffinity(0))
        self._process = CONTEXT.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._process.terminate()
        self._process.join()

    def epoch(self) -> Iterator[Any]:
        self._pipe.send("start")
        while message := self._pipe.recv():
            slot, layout = message
            arrays = {
                name: np.ndarray(shape, kind, self._slots[slot], at) for name, shape, kind, at in layout
            }
            yield Batch(**{name: torch.from_numpy(array) for name, array in arrays.items()})
            self._free.release()


def _slots(memory: Any) -> Any:
    return np.frombuffer(memory, np.uint8).reshape(_SLOTS, _SLOT_BYTES)


def _serve(paths: list[Path], memory: Any, free: Any, pipe: Any, cores: set[int]) -> None:
    os.sched_setaffinity(0, cores)
    os.nice(5)  # as jaggraph's threads do
    torch.set_num_threads(1)
    slots = _slots(memory)
    while pipe.recv():
        # One thread for each stage, because the training loop needs the other core.
        for number, batch in enumerate(jets.module(paths, num_workers=1).train_dataloader()):
            free.acquire()
            slot, layout, at = number % _SLOTS, [], 0
            for name, tensor in batch.to_dict().items():
                array = tensor.numpy()
                np.ndarray(array.shape, array.dtype, slots[slot], at)[...] = array
                layout.append((name, array.shape, array.dtype.str, at))
                at += array.nbytes + -array.nbytes % 64
            pipe.send((slot, layout))
        pipe.send(None)
