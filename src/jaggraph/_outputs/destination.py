"""Where predictions go: the output files' names, on any fsspec file system, and the checks of those names.

An output must neither replace an input, nor lie where a source would read it the next time.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem, make_path_posix

from jaggraph import DataError
from jaggraph._outputs.formats import Stamp, format_of, read_stamp, suffix_of_other_format
from jaggraph.core import File, InputFiles, SourcePath, is_hidden, modified_time, raise_alone, without_secrets

STEM = "{stem}"
_NO_FILE_NAMES = ("", ".", "..")
_WILDCARD = re.compile(r"[*?\[]")


# The output files


class OutputFile(NamedTuple):
    """One file to write. With `{stem}`, its number among the outputs is that of its input.

    Attributes:
        stem: What stands for `{stem}`, after any folders that go before that part of the path.
        row_groups: The row groups of the input that it has the rows of.
        first_entry: The `entry` that its first row has in the split.
    """

    stem: str
    row_groups: range
    first_entry: int


def output_files(inputs: InputFiles, per_input: bool) -> list[OutputFile]:
    """One output for the whole split, or with `per_input` one for each input."""
    if not per_input:
        return [OutputFile(stem="", row_groups=inputs.row_groups, first_entry=0)]
    if inputs.has_arrays:
        raise DataError(f"PredictionWriter: {STEM} is the name of an input file, and an ak.Array has none.")
    return [
        OutputFile(stem, inputs.row_groups_of(number), inputs.first_entry(number))
        for number, stem in enumerate(_distinct_stems(inputs))
    ]


def _distinct_stems(inputs: InputFiles) -> list[str]:
    """The stem of each input. Inputs that share one keep the folders that tell them apart."""
    stems = []
    numbers_by_stem = defaultdict(list)
    for number, file in enumerate(inputs.files):
        stem = inputs.stem(number)
        if stem in _NO_FILE_NAMES:
            raise DataError(
                f'PredictionWriter: the stem of {file.name} is "{stem}", which would put its output '
                "in another folder. Rename the file."
            )
        stems.append(stem)
        numbers_by_stem[stem.casefold()].append(number)  # Some file systems ignore case.

    for numbers in numbers_by_stem.values():
        if len(numbers) > 1:
            namesakes = [inputs.files[number] for number in numbers]
            longer_stems = _with_folders(namesakes, [stems[number] for number in numbers])
            for number, stem in zip(numbers, longer_stems, strict=True):
                stems[number] = stem
    return stems


def _with_folders(files: Sequence[File], stems: Sequence[str]) -> list[str]:
    """Each stem after its file's folders below the common one.

    "in/qcd/1.root" and "in/top/a/1.root" give "qcd/1" and "top/a/1".
    """
    folders = []
    for file in files:
        path = file.name.removesuffix(f":{file.tree}").split("://")[-1]
        folders.append(posixpath.dirname("/" + path.lstrip("/")))
    common_folder = posixpath.commonpath(folders)

    longer_stems = []
    file_by_stem: dict[str, File] = {}
    for file, folder, stem in zip(files, folders, stems, strict=True):
        longer_stem = posixpath.relpath(f"{folder}/{stem}", common_folder)
        other = file_by_stem.get(longer_stem.casefold())
        if other is not None:
            raise DataError(
                f"PredictionWriter: {other.name} and {file.name} would have one output, "
                "as no folder tells them apart. Predict on each with another path."
            )
        file_by_stem[longer_stem.casefold()] = file
        longer_stems.append(longer_stem)
    return longer_stems


def with_stem(template: str, stem: str) -> str:
    """A path with `{stem}` filled in. The folders of `stem` go before the part of the path that has it.

    "out/p_{stem}.root" and "top/a/1" give "out/top/a/p_1.root".
    """
    folders, slash, name = stem.rpartition("/")
    start = template.partition(STEM)[0].rfind("/") + 1
    return template[:start] + folders + slash + template[start:].replace(STEM, name)


def top_folder(template: str) -> str:
    """The deepest folder of a path that is the same for every stem."""
    before_stem = template.partition(STEM)[0]
    return before_stem.rpartition("/")[0]


# The writer's `path`


class Destination:
    """The writer's `path`. Making one touches no file. A `stem` below is that of an `OutputFile`.

    Attributes:
        name: The path, safe to print.
        format: "Parquet", "ROOT" or "HDF5".
        per_input: Whether the path has `{stem}`.
    """

    def __init__(self, path: str, storage_options: Mapping[str, Any] | None) -> None:
        self.name = without_secrets(path)
        self._options = dict(storage_options or {})
        other_suffix = suffix_of_other_format(self.name)
        if other_suffix:
            raise ValueError(
                f'PredictionWriter writes Parquet, ROOT or HDF5, but {self.name} ends in "{other_suffix}". '
                'Use ".parquet", ".root" or ".h5".'
            )
        if os.path.basename(self.name) in _NO_FILE_NAMES:
            raise DataError(
                f'PredictionWriter writes one file, but "{self.name}" is a folder. Give the name of a file, '
                f'such as "{os.path.join(self.name, "predictions.parquet")}", or put {STEM} in it for a file '
                "for each input."
            )
        if "://" in path:
            self._url = path
        else:
            # fsspec's paths have "/" between their parts, on Windows too.
            self._url = make_path_posix(os.path.abspath(os.path.expanduser(path)))
        self.format = format_of(self.name.replace(STEM, ""))
        self.per_input = STEM in self.name

    @contextmanager
    def file_system(self) -> Iterator[tuple[Any, str]]:
        """The file system, and the path in it with `{stem}` unfilled.

        Errors within the block come out named, and free of credentials.
        """
        try:
            yield self._look_up()
        except DataError:
            raise
        except Exception as error:
            reason = without_secrets(str(error) or type(error).__name__, self._options, self._url)
            raise_alone(DataError(f"PredictionWriter: cannot write {self.name}: {reason}"))

    def _look_up(self) -> tuple[Any, str]:
        """This is done for each use, because a remote file system does not survive a fork."""
        if "://" not in self._url:
            return LocalFileSystem(), self._url
        fs, template = fsspec.core.url_to_fs(self._url, **self._options)
        fs.invalidate_cache()
        return fs, template

    def name_of(self, stem: str) -> str:
        """The path of an output, safe to print."""
        return with_stem(self.name, stem)

    def exists(self, stem: str, inputs_by_size: Mapping[int, Iterable[File]]) -> bool:
        """Whether an output is there. It is an error if it is a folder, or one of the inputs."""
        with self.file_system() as (fs, template):
            path = with_stem(template, stem)
            if not fs.lexists(path):
                return False
            if fs.isdir(path):
                raise DataError(
                    f"PredictionWriter: {self.name_of(stem)} is a folder. Give the name of a file."
                )
            if not fs.exists(path):  # a broken link
                return True
            candidates = inputs_by_size.get(fs.size(path), ())
            if any(_is_same_file(file, fs, path) for file in candidates):
                raise DataError(
                    f"PredictionWriter: {self.name_of(stem)} is one of the input files. Choose another."
                )
            return True

    def read_stamp(self, stem: str) -> Stamp:
        """What an output that exists says it was made from."""
        with self.file_system() as (fs, template), fs.open(with_stem(template, stem), "rb") as file:
            try:
                return read_stamp(self.format, file)
            except Exception as error:  # Each library has its own types.
                one_line = " ".join(str(error).split())
                reason = without_secrets(one_line, self._options, self._url)
                raise DataError(
                    f"PredictionWriter: {self.name_of(stem)} is cut short or damaged ({reason}), so "
                    "skip_existing cannot keep it. Delete it."
                ) from None

    def modified_time(self, stem: str) -> float | None:
        """When an output was written, in seconds; `None` if its file system does not tell."""
        with self.file_system() as (fs, template):
            return modified_time(fs, with_stem(template, stem))

    def check_not_read(
        self, stems: Sequence[str], sources: Iterable[SourcePath], inputs: Sequence[File]
    ) -> None:
        """Raises if a later run would take one of the outputs for an input."""
        sources = list(sources)
        if self.per_input:
            # A source that is one of the input files can take in only that file, which `exists` refuses.
            input_paths = {file.path for file in inputs}
            sources = [source for source in sources if os.path.abspath(source.path) not in input_paths]
        if not sources:
            return

        # Only a folder above or below the outputs' own can give them other names.
        output_folder = top_folder(self._url) or "/"
        input_folders = {os.path.dirname(file.path) for file in inputs if file.local}
        related_folders = {folder for folder in input_folders if _one_holds_other(folder, output_folder)}

        index_for = cache(partial(_SourceIndex, sources, related_folders))
        for stem in stems:
            url = _last_link(with_stem(self._url, stem))
            source = index_for(_protocol(url)).first_to_read(url)
            if source is not None:
                raise DataError(
                    f"PredictionWriter: {self.name_of(stem)} would be one of the input files next time, "
                    f'because {source.split} reads "{without_secrets(source.path)}". Write it somewhere '
                    "else, or name the inputs with a glob that does not match it."
                )


def _is_same_file(file: File, fs: Any, path: str) -> bool:
    if file.local and isinstance(fs, LocalFileSystem):
        return os.path.exists(path) and os.path.samefile(path, file.path)
    return bool(file.fs.protocol == fs.protocol and file.path == path)


def _one_holds_other(first: str, second: str) -> bool:
    """Whether one of two local folders is the other or lies below it, when links are followed."""
    real_paths = [os.path.realpath(first), os.path.realpath(second)]
    return os.path.commonpath(real_paths) in real_paths


# Whether a source would take in a file that has yet to be written


class _Pattern(NamedTuple):
    """One reading of a source's path.

    Attributes:
        source: The number of the source.
        parts: Its parts between "/".
        folders: The path itself and each folder on the way to it, any of which may be a link.
    """

    source: int
    parts: list[str]
    folders: set[str]


class _SourceIndex:
    """The files, folders and globs in the store of one protocol. None need exist, and no store is asked.

    There may be as many sources as outputs. So each link is followed once, and an output is compared only
    with the sources that begin as it does.
    """

    def __init__(self, sources: Sequence[SourcePath], input_folders: set[str], protocol: str) -> None:
        """`input_folders` are the local folders in which files were found, which may be links to anywhere."""
        self._sources = sources
        self._input_folders = input_folders
        self._store = fsspec.get_filesystem_class(protocol)
        protocols = [self._store.protocol] if isinstance(self._store.protocol, str) else self._store.protocol

        self._patterns_by_start: dict[str, list[_Pattern]] = {}  # by their text before any wildcard
        all_folders = set(input_folders)
        for number, source in enumerate(sources):
            url = _last_link(source.path)
            if _protocol(url) not in protocols:
                continue
            path = self._store._strip_protocol(url)
            parts = path.split("/")
            folders = {"/".join(parts[:depth]) for depth in range(1, len(parts) + 1)}
            all_folders |= folders

            without_tree = path.rpartition(":")[0]  # A source may end in the name of a ROOT tree.
            readings = [path, without_tree] if without_tree else [path]
            for reading in readings:
                start = _WILDCARD.split(reading)[0]
                pattern = _Pattern(number, reading.split("/"), folders)
                self._patterns_by_start.setdefault(start, []).append(pattern)

        self._folders_by_real_path: dict[Path, list[str]] = {}
        if issubclass(self._store, LocalFileSystem):
            for folder in all_folders:
                real_path = Path(os.path.realpath(folder or "/"))
                self._folders_by_real_path.setdefault(real_path, []).append(folder)

    def first_to_read(self, url: str) -> SourcePath | None:
        """The first source that takes in the file `url`, if any does."""
        path = self._store._strip_protocol(url)
        numbers = [pattern.source for pattern in self._patterns_matching(path)]
        for folder, name in self._other_names(path):
            for pattern in self._patterns_matching(name):
                if folder in pattern.folders or folder in self._input_folders:
                    numbers.append(pattern.source)
        return self._sources[min(numbers)] if numbers else None

    def _patterns_matching(self, path: str) -> Iterator[_Pattern]:
        parts = path.split("/")
        for length in range(len(path) + 1):
            for pattern in self._patterns_by_start.get(path[:length], ()):
                if _matches(pattern.parts, parts):
                    yield pattern

    def _other_names(self, path: str) -> Iterator[tuple[str, str]]:
        """Each local folder that holds a file when links and `..` are followed, and the file's name there."""
        # Writing replaces a link that has the file's own name, so that one is not followed.
        real_path = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        for real_folder in (real_path, *real_path.parents):
            for folder in self._folders_by_real_path.get(real_folder, ()):
                yield folder, "/".join([folder, *real_path.relative_to(real_folder).parts])


def _last_link(url: str) -> str:
    """In a chain such as `simplecache::s3://bucket/a`, the last part is where the file lies."""
    return url.rpartition("::")[2]


def _protocol(url: str) -> str:
    protocol, _ = fsspec.core.split_protocol(url)
    return str(protocol or "file")


def _matches(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Whether a source matches a file, or a folder above it. Both are given as their parts between "/"."""
    if not pattern:
        # The source is a folder above the file. It takes in all that is not in a hidden folder.
        folders_between = path[:-1]
        return not any(is_hidden(folder) for folder in folders_between)
    if not path:
        return False

    is_folder = len(path) > 1
    wildcard_skips_it = is_folder and is_hidden(path[0]) and not is_hidden(pattern[0])
    if pattern[0] == "**":
        # It stands for no part, or for this one and maybe more.
        if _matches(pattern[1:], path):
            return True
        return not wildcard_skips_it and _matches(pattern, path[1:])
    is_spelled_out = path[0] == pattern[0]
    fits_wildcard = fnmatchcase(path[0], pattern[0]) and not wildcard_skips_it
    return (is_spelled_out or fits_wildcard) and _matches(pattern[1:], path[1:])
