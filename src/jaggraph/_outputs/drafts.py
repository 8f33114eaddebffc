"""Keeps predictions in a hidden folder beside the outputs, until an output can be written whole.

All ranks share the folder. For output number 3, it may hold:

    3-0-1.arrows    a draft: the predictions of loader 0 on replica 1, as an Arrow stream
    3.whole         the output while it is written
    3.ours          an empty mark that this run wrote the output
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple
from uuid import uuid4

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from jaggraph import DataError
from jaggraph._outputs.destination import Destination, top_folder, with_stem

OUT_OF_ORDER = "PredictionWriter needs the batches in the loader's order, with entry unchanged."


class HiddenFolder:
    """The folder of one run. It is on the outputs' file system, so that a file can be renamed out of it."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._path: str | None = None

    def create(self) -> str:
        """Makes the folder and gives its path. Writing and renaming are tried now, not after all the work."""
        with self._destination.file_system() as (fs, template):
            path = f"{top_folder(template)}/.jaggraph-{uuid4().hex}"
            self._path = path
            fs.makedirs(path, exist_ok=True)
            fs.pipe_file(f"{path}/trial", b"-")
            fs.mv(f"{path}/trial", f"{path}/started")
        return path

    def join(self, path: str) -> None:
        """Uses the folder that rank 0 made."""
        self._path = path
        if not self.has("started"):
            raise DataError(
                f"PredictionWriter: {self._destination.name} must be in a folder that all machines share."
            )

    def open(self, name: str, mode: str) -> Any:
        with self._destination.file_system() as (fs, _):
            return fs.open(f"{self._path}/{name}", mode)

    def has(self, name: str) -> bool:
        with self._destination.file_system() as (fs, _):
            return bool(fs.exists(f"{self._path}/{name}"))

    def delete(self, name: str) -> None:
        with self._destination.file_system() as (fs, _):
            fs.rm_file(f"{self._path}/{name}")

    def publish(self, name: str, stem: str) -> None:
        """Makes one of the folder's files the output with that stem."""
        with self._destination.file_system() as (fs, template):
            _move_atomically(fs, f"{self._path}/{name}", with_stem(template, stem))

    def remove(self) -> None:
        """Deletes the folder, if there is one and it can be deleted."""
        if self._path is None:
            return
        with suppress(DataError), self._destination.file_system() as (fs, _):
            if isinstance(fs, LocalFileSystem):  # Other ranks may be deleting the same files.
                shutil.rmtree(self._path, ignore_errors=True)
            else:
                fs.rm(self._path, recursive=True)
        self._path = None


def _move_atomically(fs: Any, source: str, target: str) -> None:
    """Renames a file, in one step on local disks and in object stores."""
    folder = target.rpartition("/")[0] or "/"
    fs.makedirs(folder, exist_ok=True)
    if isinstance(fs, LocalFileSystem):
        # On Windows, fsspec would copy over a file that exists, which takes more than one step.
        os.replace(source, target)
    else:
        fs.mv(source, target)


class Draft(NamedTuple):
    """The predictions of one loader and replica for one output. Drafts sort in the order of their events."""

    output: int
    loader: int
    replica: int

    @property
    def file_name(self) -> str:
        return f"{self.output}-{self.loader}-{self.replica}.arrows"


class Drafts:
    """A rank's drafts. Events come in order, so only one draft is open at a time.

    Attributes:
        schema: That of all predictions, once there are any.
        written: The drafts that have yet to be taken.
    """

    def __init__(self, folder: HiddenFolder) -> None:
        self._folder = folder
        self._open_draft: Draft | None = None
        self._open_file = ExitStack()
        self._stream: Any = None
        self.schema: Any = None
        self.written: list[Draft] = []

    def write(self, draft: Draft, rows: Any) -> None:
        """Appends a record batch to a draft."""
        if self.schema is None:
            self.schema = rows.schema
        if rows.schema != self.schema:
            raise ValueError("predict_step must give the same outputs, of the same types, for every batch.")
        if draft != self._open_draft:
            self._begin(draft)
        self._stream.write_batch(rows)

    def _begin(self, draft: Draft) -> None:
        self.close()
        if draft in self.written:
            raise ValueError(OUT_OF_ORDER)
        file = self._open_file.enter_context(self._folder.open(draft.file_name, "wb"))
        self._stream = pa.ipc.new_stream(file, self.schema)
        self._open_draft = draft
        self.written.append(draft)

    def close(self) -> None:
        """Closes the open draft, if there is one."""
        self._open_draft = None
        self._stream = None
        self._open_file.close()

    def close_if_for(self, outputs: Collection[int]) -> None:
        """Closes the open draft, if it is for one of those outputs."""
        if self._open_draft is not None and self._open_draft.output in outputs:
            self.close()

    def take(self, output: int) -> Iterator[Any]:
        """The record batches for one output, after one of no rows. Each draft is deleted once it is read."""
        drafts = sorted(draft for draft in self.written if draft.output == output)
        self.written = [draft for draft in self.written if draft.output != output]
        if self.schema is not None:
            yield pa.RecordBatch.from_pylist([], self.schema)
        for draft in drafts:
            with self._folder.open(draft.file_name, "rb") as file:
                yield from pa.ipc.open_stream(file)
            self._folder.delete(draft.file_name)
