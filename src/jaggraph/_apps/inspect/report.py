"""The findings as a JSON document, and that document as text."""

from collections.abc import Iterator, Sequence
from textwrap import shorten
from typing import Any

from jaggraph._apps.arguments import counted
from jaggraph._apps.inspect.collection import CollectionProfile
from jaggraph._apps.inspect.findings import Findings
from jaggraph._apps.inspect.hazards import Hazard
from jaggraph._apps.inspect.labels import LabelForm, LabelProfile
from jaggraph._apps.inspect.names import printable
from jaggraph._apps.inspect.profile import ColumnProfile

# Keys may be added within a version, but none is removed or changes its meaning. See docs/inspect.md.
FORMAT_VERSION = 1

LINE_WIDTH = 110
MOST_FILES_SHOWN = 8
# With more columns than this, the text is brief: it gives their names, and no figures.
MOST_COLUMNS_IN_FULL = 80
# In a brief report, the columns that are in no collection get this many lines.
MOST_LINES_OF_NAMES = 12
# A line of names leaves room for its last space and comma, and for " ...".
WIDTH_OF_NAMES = LINE_WIDTH - 6
MOST_NAMES_OF_ONE_PREFIX = 3

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_NUMPY_NAMES_OF_FLOATS = {"halffloat": "float16", "float": "float32", "double": "float64"}
_WORDS_FOR_COUNTS = {
    "distinct": "distinct",
    "nulls": "null",
    "null_lists": "null lists",
    "not_finite": "NaN or inf",
}

Json = dict[str, Any]


# ---- JSON


def as_json(findings: Findings, hazards: Sequence[Hazard]) -> Json:
    """Returns the report that `--json` prints, in plain types."""
    files = findings.source.files
    sample = findings.sample
    return {
        "version": FORMAT_VERSION,
        "events": sum(file.events for file in files),
        "row_groups": sum(file.row_groups for file in files),
        "largest_row_group": int(findings.source.row_group_events.max(initial=0)),
        "files": [
            {"name": file.name, "events": file.events, "row_groups": file.row_groups} for file in files
        ],
        "sample": {
            "events": sample.events,
            "files": sample.file_count,
            "row_groups": len(sample.events_by_row_group),
        },
        "collections": [_collection_json(collection) for collection in findings.collections],
        "columns": [_column_json(column) for column in findings.columns],
        "label": _label_json(findings.label) if findings.label else None,
        "warnings": [{"kind": hazard.kind, "message": hazard.message} for hazard in hazards],
    }


def _collection_json(collection: CollectionProfile) -> Json:
    sizes: Json = {name: collection.size_percentile(percent) for name, percent in _PERCENTILES.items()}
    sizes["mean"] = float(collection.sizes.mean())
    return {
        "name": collection.name,
        "columns": [column.name for column in collection.columns],
        "sizes": sizes,
        "empty_events": int((collection.sizes == 0).sum()),
        "confirmed": collection.confirmed,
    }


def _column_json(column: ColumnProfile) -> Json:
    least, greatest = column.bounds or (None, None)
    counts_distinct = column.kind != "float" and not column.problem
    return {
        "name": column.name,
        "type": _NUMPY_NAMES_OF_FLOATS.get(column.arrow_type, column.arrow_type),
        "shape": list(column.shape),
        "values": len(column.values),
        "nulls": column.null_count,
        "null_lists": column.null_list_count,
        "not_finite": column.not_finite_count,
        "min": least,
        "max": greatest,
        "distinct": len(column.distinct_values) if counts_distinct else None,
        "problem": column.problem,
    }


def _label_json(label: LabelProfile) -> Json:
    return {
        "columns": [column.name for column in label.columns],
        "expression": label.expression,
        "per_node": label.nodes is not None,
        "classes": None if label.form is LabelForm.NUMBERS else list(label.classes),
        "guessed": False,  # No label is guessed, but this version of the format has the key.
    }


# ---- Text


def as_text(report: Json, in_full: bool) -> str:
    """Returns the report of `as_json` as text for a terminal.

    Past `MOST_COLUMNS_IN_FULL` columns, and unless `in_full`, a collection takes only two lines.
    """
    is_brief = not in_full and len(report["columns"]) > MOST_COLUMNS_IN_FULL
    lines = [*_file_lines(report), *_column_lines(report, is_brief)]
    if report["label"]:
        lines += ["", _label_line(report["label"])]
    for warning in report["warnings"]:
        lines += ["", f"Warning: {warning['message']}"]
    return "\n".join(printable(line).rstrip() for line in lines)


def _file_lines(report: Json) -> Iterator[str]:
    """Yields the totals, a table of the first files, and the size of the sample."""
    files = report["files"]
    yield (
        f"{counted(len(files), 'file')}, {counted(report['events'], 'event')}, "
        f"{counted(report['row_groups'], 'row group')} (the largest has {report['largest_row_group']:,}), "
        f"{counted(len(report['columns']), 'column')}"
    )

    rows = [
        [file["name"], counted(file["events"], "event"), counted(file["row_groups"], "row group")]
        for file in files[:MOST_FILES_SHOWN]
    ]
    yield from _aligned(rows)
    if len(files) > MOST_FILES_SHOWN:
        yield f"  and {len(files) - MOST_FILES_SHOWN:,} more"

    sample = report["sample"]
    if sample["events"] < report["events"]:
        events = counted(sample["events"], "event")
        yield f"The figures below are from {events} of {counted(sample['files'], 'file')}."


def _column_lines(report: Json, is_brief: bool) -> Iterator[str]:
    """Yields a section for each collection, and then for the columns that are in none."""

    def describe(columns: Sequence[Json], brief_lines: int) -> list[str]:
        if is_brief:
            return _name_lines(columns, brief_lines)
        return _aligned([_column_cells(column) for column in columns])

    remaining = {column["name"]: column for column in report["columns"]}
    for index, collection in enumerate(report["collections"]):
        if index == 0 or not is_brief:
            yield ""
        yield _collection_heading(collection)
        members = [remaining.pop(name) for name in collection["columns"]]
        yield from describe(members, brief_lines=1)

    other_sections = {
        "Event columns": [column for column in remaining.values() if not column["shape"]],
        "Lists that were not sampled": [column for column in remaining.values() if column["shape"]],
    }
    for title, members in other_sections.items():
        if members:
            yield ""
            yield f"{title}: {len(members):,}"
            yield from describe(members, brief_lines=MOST_LINES_OF_NAMES)

    if is_brief:
        yield ""
        yield "For types, nulls and ranges, choose columns with --columns 'NAME*', or all with '*'."


def _collection_heading(collection: Json) -> str:
    sizes = collection["sizes"]
    if sizes["min"] == sizes["max"]:
        size_text = f"always {sizes['max']:,}"
    else:
        size_text = ", ".join(f"{name} {sizes[name]:,}" for name in _PERCENTILES)
        if collection["empty_events"]:
            size_text += f"; {collection['empty_events']:,} empty"
    doubt = "" if collection["confirmed"] else " (unconfirmed)"
    columns = counted(len(collection["columns"]), "column")
    return f"Collection {collection['name']}{doubt}: {columns}; size {size_text}"


def _label_line(label: Json) -> str:
    names = shorten(", ".join(label["columns"]), LINE_WIDTH, placeholder=" ...")
    task = "a number" if label["classes"] is None else counted(len(label["classes"]), "class")
    unit = "node" if label["per_node"] else "event"
    return f"Label: {names}, for each {unit}; {task}"


def _name_lines(columns: Sequence[Json], most_lines: int) -> list[str]:
    """Returns the columns' names in at most `most_lines` lines, which end in `...` if some are left out.

    With room for several lines, many names of one prefix become a pattern and a count: `HLT_* (569)`.
    """
    entries = []
    for prefix, names in _names_by_prefix(columns).items():
        if most_lines > 1 and len(names) > MOST_NAMES_OF_ONE_PREFIX:
            entries.append(f"{prefix}* ({len(names)})")
        else:
            entries.extend(names)

    lines = [" "]
    for entry in entries:
        is_full = len(lines[-1]) + len(entry) > WIDTH_OF_NAMES
        if is_full and lines[-1].strip():
            lines.append(" ")
        lines[-1] += f" {entry},"

    if len(lines) > most_lines:
        lines = lines[:most_lines]
        lines[-1] += " ..."
    else:
        lines[-1] = lines[-1].removesuffix(",")
    return lines


def _names_by_prefix(columns: Sequence[Json]) -> dict[str, list[str]]:
    """Groups names by their text up to and including the first dot, or else the first underscore."""
    names_by_prefix: dict[str, list[str]] = {}
    for column in columns:
        name = column["name"]
        head, separator, _ = name.partition("." if "." in name else "_")
        names_by_prefix.setdefault(head + separator, []).append(name)
    return names_by_prefix


def _column_cells(column: Json) -> list[str]:
    """Returns a column's row of the table: its name, its type, its range and its counts."""
    list_levels = "".join(f"{size or 'var'} * " for size in column["shape"])

    value_range = ""
    if column["min"] is not None:
        value_range = f"{_number(column['min'])} to {_number(column['max'])}"

    notes = [f"{column[key]:,} {words}" for key, words in _WORDS_FOR_COUNTS.items() if column[key]]
    if column["problem"]:
        notes.append(f"unreadable: {column['problem']}")
    return [column["name"], list_levels + column["type"], value_range, ", ".join(notes)]


def _number(value: object) -> str:
    """Writes a float with four digits, and an integer in full."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns an indented line for each row, with the cells padded so that they line up."""
    # Escapes make a cell longer, so they go in before it is measured.
    printable_rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(cell) for cell in cells) for cells in zip(*printable_rows, strict=True)]
    lines = []
    for row in printable_rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  " + "  ".join(padded))
    return lines
