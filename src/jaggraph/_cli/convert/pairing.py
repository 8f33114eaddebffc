"""Pairs each file that is one event with its own file of a joined table."""

import re
from collections.abc import Sequence

import fsspec

from jaggraph._cli.convert.outputs import stem
from jaggraph._errors import DataError
from jaggraph._sources.file import File

_WILDCARDS = re.compile(r"(?:\*\*/|[*?]|\[[^\]]+\])+")


def event_name(file: File, pattern: str) -> str:
    """What the wildcards of `pattern` stand for in the file's path; without wildcards, the file's stem.

    `event7-hits.csv` from `*-hits.csv` and `event7-truth.csv` from `*-truth.csv` are both `event7`.
    """
    literals = _WILDCARDS.split(fsspec.core.strip_protocol(pattern.rpartition("::")[2]))
    match = re.fullmatch("(.*?)".join(map(re.escape, literals)), file.path, re.DOTALL)
    return "/".join(match.groups()) if match and match.groups() else stem(file.relative)


def partners(events: Sequence[tuple[File, str]], tables: Sequence[File], pattern: str) -> dict[File, File]:
    """For each event's file, given with its name, the one of the `tables` that has the same name."""
    named = {event_name(table, pattern): table for table in tables}
    found: dict[File, File] = {}
    owners: dict[str, File] = {}
    for file, given in events:
        # A glob that the shell has expanded gives whole stems, such as `event7-hits` for `event7`.
        own = stem(file.relative)
        starts = [own[: gap.start()] for gap in re.finditer(r"[\W_]", own)]
        name = next((each for each in (given, *reversed(starts)) if each in named), given)
        if name not in named:
            example, table = next(iter(named.items()))
            raise DataError(
                f'--join: no file of the table belongs to {file.name}, which is the event "{name}" '
                f'({table.name} is "{example}"). Add the file, or give the source and the table as quoted '
                "globs whose wildcards match the same text, such as '*-hits.csv' and '*-truth.csv'. "
                "For one table that all events share, name a file or a folder."
            )
        if (other := owners.setdefault(name, file)) is not file:
            raise DataError(
                f"--join: {other.name} and {file.name} would both be joined to {named[name].name}. "
                "Convert them one source at a time."
            )
        found[file] = named[name]
    return found
