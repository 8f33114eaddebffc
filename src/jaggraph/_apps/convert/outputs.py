"""Names the output files, and makes them appear only when all are complete."""

import os
import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from jaggraph import DataError
from jaggraph._apps.convert.row_groups import VERSION_METADATA
from jaggraph.core import File, refuse_repeats

# It begins as Parquet does and has no footer, so every reader refuses it as a file that was cut short.
_PLACEHOLDER = (
    b"PAR1\njaggraph convert was killed before it wrote this file. Run it again with --overwrite.\n"
)


def output_paths(
    files_by_source: Sequence[Sequence[File]], folder: str, tables: Sequence[File]
) -> list[Path]:
    """A path in `folder` for each file of each source. It is an error if one would replace an input."""
    if "://" in folder:
        raise ValueError("-o takes a local folder, not a URL. Convert to a local folder and upload that.")
    files = [file for source in files_by_source for file in source]
    names = [name for source in files_by_source for name in _names(source)]
    # Some file systems ignore case.
    if len({name.casefold() for name in names}) < len(names):
        names = _names(files)
    paths = [Path(folder, name) for name in names]
    refuse_repeats("SOURCE", ((file, file.tree) for file in files))
    written: dict[str, File] = {}
    for file, path in zip(files, paths, strict=True):
        other = written.setdefault(str(path).casefold(), file)
        if other is not file:
            raise DataError(
                f"{other.name} and {file.name} would both be written to {path}. "
                "Name only one of them, with a glob if need be, or convert them to different folders."
            )
    inputs = {_inode(file.path): file for file in (*files, *tables) if file.local}
    for path in paths:
        if path.exists() and (file_read := inputs.get(_inode(path))):
            raise DataError(f"the output {path} would replace the input {file_read.name}. Choose another -o.")
    return paths


@contextmanager
def scratch_folder(folder: Path, outputs: Sequence[Path], overwrite: bool) -> Iterator[Path]:
    """A hidden folder on the outputs' file system, which is removed whatever happens."""
    _check_free(outputs, overwrite)
    if overwrite:
        _refuse_leftovers(folder, outputs)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".jaggraph-", dir=folder, ignore_cleanup_errors=True) as name:
        yield Path(name)


def publish(staged: Sequence[Path], outputs: Sequence[Path], overwrite: bool) -> None:
    """Moves the finished files into place, so that part of them can never pass for the whole.

    First every output becomes a placeholder that no reader accepts, and then each is replaced. Wherever a
    kill stops this, any folder or glob gives all of its old files, all of its new ones, or an error.
    """
    # Another program may have written there in the meantime.
    _check_free(outputs, overwrite)
    try:
        _move(staged, outputs)
    except KeyboardInterrupt:
        # The old files may be gone already, so the way out is to finish.
        _move(staged, outputs)
        raise


def _move(staged: Sequence[Path], outputs: Sequence[Path]) -> None:
    unmoved = [(file, path) for file, path in zip(staged, outputs, strict=True) if file.exists()]
    for file, path in unmoved:
        path.parent.mkdir(parents=True, exist_ok=True)
        placeholder = file.with_suffix(".placeholder")
        placeholder.write_bytes(_PLACEHOLDER)
        placeholder.replace(path)
    for file, path in unmoved:
        file.replace(path)


def _check_free(outputs: Sequence[Path], overwrite: bool) -> None:
    for path in outputs:
        if path.is_dir():
            raise DataError(f"the output {path} is a folder. Move it, or choose another -o.")
        for parent in path.parents:
            if parent.exists() and not parent.is_dir():
                raise DataError(f"cannot write {path}: {parent} is a file, not a folder. Choose another -o.")
        if os.path.lexists(path) and not overwrite:
            raise DataError(f"{path} exists. Pass --overwrite to replace it, or choose another -o.")


def _refuse_leftovers(folder: Path, outputs: Sequence[Path]) -> None:
    """Refuses to replace only part of an earlier run, whose other files may hold the same events."""
    replaced = {_inode(path) for path in outputs if path.exists()}
    for path in sorted(folder.rglob("*.parquet")):
        hidden = any(part.startswith(("_", ".")) for part in path.relative_to(folder).parent.parts)
        if not hidden and path.is_file() and _inode(path) not in replaced and _is_converted(path):
            raise DataError(
                f"{path} is from an earlier run, and --overwrite would leave it beside the new files. Delete "
                "it, or choose another -o. To keep it, leave out --overwrite and delete the files to replace."
            )


def _is_converted(path: Path) -> bool:
    try:
        return VERSION_METADATA.keys() <= (pq.read_metadata(path).metadata or {}).keys()
    except (OSError, pa.ArrowException):  # Every reader refuses such a file, so it repeats no event.
        return False


def _names(files: Sequence[File]) -> list[str]:
    """Each file's path below the deepest folder that holds them all, ending in `.parquet`."""
    paths = [PurePosixPath("/", file.name.removesuffix(f":{file.tree}").split("://")[-1]) for file in files]
    root = posixpath.commonpath([path.parent for path in paths])
    names = []
    for file, path in zip(files, paths, strict=True):
        # The value of a `key=value` folder is now a column, and readers refuse to find it twice.
        folders = [part.replace("=", "_") for part in path.parent.relative_to(root).parts]
        # Readers pass over names that start with `_` or `.`.
        names.append("/".join(part.lstrip("_.") or "unnamed" for part in (*folders, file.stem)) + ".parquet")
    return names


def _inode(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
