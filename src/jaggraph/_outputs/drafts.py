"""A rank's predictions, kept in the hidden folder until their output can be written."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import pyarrow as pa

from jaggraph._outputs.destination import Destination


class Draft(NamedTuple):
    """The predictions of one loader and replica for one output. Drafts sort in the order of their events."""

    target: int
    loader: int
    replica: int

    def __str__(self) -> str:
        return f"{self.target}-{self.loader}-{self.replica}.arrows"


class Drafts:
    """Events come in order, so only one draft is open at a time.

    Attributes:
        schema: That of all predictions, once there are any.
        written: The drafts that have yet to be taken.
    """

    def __init__(self, destination: Destination) -> None:
        self._destination, self._file = destination, ExitStack()
        self._open: tuple[Draft, Any] | None = None
        self.schema: Any = None
        self.written: list[Draft] = []

    def write(self, draft: Draft, rows: Any) -> None:
        self.schema = rows.schema if self.schema is None else self.schema
        if rows.schema != self.schema:
            raise ValueError("predict_step must give the same outputs, of the same types, for every batch.")
        if self._open is None or self._open[0] != draft:
            self.close()
            if draft in self.written:
                raise ValueError(
                    "PredictionWriter needs the batches in the loader's order, with entry unchanged."
                )
            file = self._file.enter_context(self._destination.open(str(draft), "wb"))
            self._open = draft, pa.ipc.new_stream(file, self.schema)
            self.written.append(draft)
        self._open[1].write_batch(rows)

    def close(self, targets: Collection[int] | None = None) -> None:
        """Closes the open draft; with `targets`, only if it is for one of those."""
        if targets is None or (self._open and self._open[0].target in targets):
            self._open = None
            self._file.close()

    def take(self, target: int) -> Iterator[Any]:
        """The predictions for one output, after a batch of none. Each draft is deleted once it is read."""
        own = sorted(draft for draft in self.written if draft.target == target)
        self.written = [draft for draft in self.written if draft.target != target]
        if self.schema is not None:
            yield pa.RecordBatch.from_pylist([], self.schema)
        for draft in own:
            with self._destination.open(str(draft), "rb") as file:
                yield from pa.ipc.open_stream(file)
            self._destination.remove(str(draft))
