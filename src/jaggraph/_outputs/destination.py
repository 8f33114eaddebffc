"""Where predictions go: files on any fsspec file system, and a hidden folder beside them for the drafts."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from typing import Any
from uuid import uuid4

import fsspec
from fsspec.implementations.local import LocalFileSystem, make_path_posix

from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._files.remote import ask
from jaggraph._files.secrets import raise_alone, without_secrets
from jaggraph._outputs.formats import Stamp, format_of, read_stamp
from jaggraph._outputs.sources import would_read

STEM = "{stem}"
_OTHER_FORMAT = re.compile(
    r"\.(arrows?|feather|ipc|csv|tsv|(ext)?xyz|txt|jsonl?|np[yz]|pth?|pkl|pickle|orc|avro|(root|h5|hdf5?|he5)(?=\.))"
    r"(\.(gz|bz2|xz|zst))?$",
    re.IGNORECASE,
)


class Destination:
    """Making one touches no file. `name` is safe to print. A `stem` is that of a `Target`."""

    def __init__(self, path: str, storage_options: Mapping[str, Any] | None) -> None:
        self.name, self._options = without_secrets(path), dict(storage_options or {})
        if other := _OTHER_FORMAT.search(self.name):
            raise ValueError(
                f'PredictionWriter writes Parquet, ROOT or HDF5, but {self.name} ends in "{other[0]}". Use '
                '".parquet", ".root" or ".h5".'
            )
        if os.path.basename(self.name) in ("", ".", ".."):
            raise DataError(
                f'PredictionWriter writes one file, but "{self.name}" is a folder. Give the name of a file, '
                f'such as "{os.path.join(self.name, "predictions.parquet")}", or put {STEM} in it for a file '
                "for each input."
            )
        # fsspec's paths have "/" between their parts, on Windows too.
        self._url = path if "://" in path else make_path_posix(os.path.abspath(os.path.expanduser(path)))
        self._folder: str | None = None
        self.format, self.per_input = format_of(self.name.replace(STEM, "")), STEM in self.name

    def _locate(self) -> tuple[Any, str]:
        """Looked up for each use, because a remote file system does not survive a fork."""
        if "://" not in self._url:
            return LocalFileSystem(), self._url
        fs, path = fsspec.core.url_to_fs(self._url, **self._options)
        fs.invalidate_cache()
        return fs, path

    @contextmanager
    def _file_system(self) -> Iterator[tuple[Any, str]]:
        """The file system and the file's path in it. Its errors come out named, and free of credentials."""
        try:
            yield self._locate()
        except DataError:
            raise
        except Exception as error:
            reason = without_secrets(str(error) or type(error).__name__, self._options, self._url)
            raise_alone(DataError(f"PredictionWriter: cannot write {self.name}: {reason}"))

    def name_of(self, stem: str) -> str:
        return _with_stem(self.name, stem)

    def exists(self, stem: str, inputs: Mapping[int, Iterable[File]]) -> bool:
        """Whether that output is there. It is an error if it is a folder, or one of the `inputs`, by size."""
        with self._file_system() as (fs, path):
            if not fs.lexists(path := _with_stem(path, stem)):
                return False
            if fs.isdir(path):
                raise DataError(
                    f"PredictionWriter: {self.name_of(stem)} is a folder. Give the name of a file."
                )
            size = fs.size(path) if fs.exists(path) else None
            if any(_same(file, fs, path) for file in inputs.get(size, ())):  # type: ignore[arg-type]
                raise DataError(
                    f"PredictionWriter: {self.name_of(stem)} is one of the input files. Choose another."
                )
            return True

    def stamp(self, stem: str) -> Stamp:
        """What an output that exists says it was made from."""
        with self._file_system() as (fs, path), fs.open(_with_stem(path, stem), "rb") as file:
            try:
                return read_stamp(self.format, file)
            except Exception as error:  # Each library has its own types.
                reason = without_secrets(" ".join(str(error).split()), self._options, self._url)
                raise DataError(
                    f"PredictionWriter: {self.name_of(stem)} is cut short or damaged ({reason}), so "
                    "skip_existing cannot keep it. Delete it."
                ) from None

    def modified(self, stem: str) -> float | None:
        with self._file_system() as (fs, path):
            return modified(fs, _with_stem(path, stem))

    def check_not_read(
        self, stems: Sequence[str], sources: Iterable[tuple[str, str]], inputs: Sequence[File]
    ) -> None:
        """Refuses a file that a later run would take for input. `sources` has each with its split."""
        folders = {os.path.dirname(file.path) for file in inputs if file.local}
        places = {file.path for file in inputs}
        # A source that is one of the input files can take in only that file, which `exists` refuses.
        sources = [each for each in sources if not self.per_input or os.path.abspath(each[1]) not in places]
        # Only a folder above or below the outputs' own can give them other names.
        top = os.path.realpath(self._url.partition(STEM)[0].rpartition("/")[0] or "/")
        folders = {
            each
            for each in folders
            if os.path.commonpath([real := os.path.realpath(each), top]) in (real, top)
        }
        for stem, (split, source) in product(stems, sources):
            if would_read(source, _with_stem(self._url, stem), folders):
                raise DataError(
                    f"PredictionWriter: {self.name_of(stem)} would be one of the input files next time, "
                    f'because {split} reads "{without_secrets(source)}". Write it somewhere else, or name '
                    "the inputs with a glob that does not match it."
                )

    def make_folder(self) -> str:
        """Makes the hidden folder. Writing and renaming are tried now, not after all the work."""
        with self._file_system() as (fs, path):
            self._folder = folder = f"{path.partition(STEM)[0].rpartition('/')[0]}/.jaggraph-{uuid4().hex}"
            fs.makedirs(folder, exist_ok=True)
            fs.pipe_file(f"{folder}/trial", b"-")
            fs.mv(f"{folder}/trial", f"{folder}/started")
        return folder

    def join_folder(self, folder: str) -> None:
        """Uses the folder that rank 0 made."""
        self._folder = folder
        with self._file_system() as (fs, _):
            if not fs.exists(f"{folder}/started"):
                raise DataError(f"PredictionWriter: {self.name} must be in a folder that all machines share.")

    def open(self, draft: str, mode: str) -> Any:
        """A file of the hidden folder."""
        with self._file_system() as (fs, _):
            return fs.open(f"{self._folder}/{draft}", mode)

    def publish(self, draft: str, stem: str) -> None:
        """Gives a draft an output's name, in one step on local disks and in object stores."""
        with self._file_system() as (fs, path):
            # On Windows, fsspec would copy over a file that exists, which takes more than one step.
            move = os.replace if isinstance(fs, LocalFileSystem) else fs.mv
            fs.makedirs((path := _with_stem(path, stem)).rpartition("/")[0] or "/", exist_ok=True)
            move(f"{self._folder}/{draft}", path)

    def has(self, draft: str) -> bool:
        with self._file_system() as (fs, _):
            return bool(fs.exists(f"{self._folder}/{draft}"))

    def remove(self, draft: str) -> None:
        with self._file_system() as (fs, _):
            fs.rm_file(f"{self._folder}/{draft}")

    def remove_folder(self) -> None:
        if self._folder is not None:
            with suppress(DataError), self._file_system() as (fs, _):
                if isinstance(fs, LocalFileSystem):  # other ranks may be deleting the same files
                    shutil.rmtree(self._folder, ignore_errors=True)
                else:
                    fs.rm(self._folder, recursive=True)
        self._folder = None


def modified(fs: Any, path: str) -> float | None:
    """When a file was written, in seconds; `None` if its file system does not tell."""
    try:
        return float(ask(fs, "modified", path).timestamp())
    except NotImplementedError:
        return None


def _with_stem(path: str, stem: str) -> str:
    """The folders of `stem` go before the part of the path that has `{stem}`."""
    (folders, slash, name), start = stem.rpartition("/"), path.partition(STEM)[0].rfind("/") + 1
    return path[:start] + folders + slash + path[start:].replace(STEM, name)


def _same(file: File, fs: Any, path: str) -> bool:
    if file.local and isinstance(fs, LocalFileSystem):
        return os.path.exists(path) and os.path.samefile(path, file.path)
    return bool(file.fs.protocol == fs.protocol and file.path == path)
