"""The findings as a JSON document, and that document as text."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from textwrap import shorten
from typing import Any

from jaggraph._apps.arguments import counted
from jaggraph._apps.inspect.collection import Collection
from jaggraph._apps.inspect.findings import Findings
from jaggraph._apps.inspect.hazards import Hazard
from jaggraph._apps.inspect.names import printable
from jaggraph._apps.inspect.profile import Profile

VERSION = 1
MOST_COLUMNS = 80
MOST_FILES = 8
WIDTH = 110
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_TYPES = {"halffloat": "float16", "float": "float32", "double": "float64"}

Json = dict[str, Any]


def document(findings: Findings, hazards: Sequence[Hazard]) -> Json:
    dataset, label = findings.sample.dataset, findings.label
    return {
        "version": VERSION,
        "events": int(dataset.first[-1]),
        "row_groups": sum(len(reader.rows) for reader in dataset.readers),
        "largest_row_group": int(dataset.rows.max(initial=0)),
        "files": [
            {"name": reader.name, "events": int(reader.rows.sum()), "row_groups": len(reader.rows)}
            for reader in dataset.readers
        ],
        "sample": {
            "events": findings.sample.events,
            "files": len({dataset.file[draw.row_group] for draw in findings.sample.draws}),
            "row_groups": len(findings.sample.draws),
        },
        "collections": [_collection(collection) for collection in findings.collections],
        "columns": [_column(column) for column in findings.columns],
        "label": label
        and {
            "columns": [column.name for column in label.columns],
            "expression": label.expression,
            "per_node": label.nodes is not None,
            "classes": None if label.form == "numbers" else list(label.classes),
            "guessed": False,
        },
        "warnings": [asdict(hazard) for hazard in hazards],
    }


def _collection(collection: Collection) -> Json:
    sizes: Json = {name: collection.percentile(percent) for name, percent in _PERCENTILES.items()}
    return {
        "name": collection.name,
        "columns": [column.name for column in collection.columns],
        "sizes": sizes | {"mean": float(collection.sizes.mean())},
        "empty_events": int((collection.sizes == 0).sum()),
        "confirmed": collection.confirmed,
    }


def _column(column: Profile) -> Json:
    low, high = column.bounds or (None, None)
    return {
        "name": column.name,
        "type": _TYPES.get(str(column.leaf.type), str(column.leaf.type)),
        "shape": list(column.shape),
        "values": len(column.values),
        "nulls": column.nulls,
        "null_lists": column.null_lists,
        "not_finite": column.not_finite,
        "min": low,
        "max": high,
        "distinct": None if column.kind == "float" or column.problem else len(column.distinct),
        "problem": column.problem,
    }


def as_text(report: Json, in_full: bool) -> str:
    """Past `MOST_COLUMNS` columns, and unless `in_full`, a collection takes two lines."""
    return "\n".join(printable(line).rstrip() for line in _lines(report, in_full))


def _lines(report: Json, in_full: bool) -> Iterator[str]:
    files, sample = report["files"], report["sample"]
    yield (
        f"{counted(len(files), 'file')}, {counted(report['events'], 'event')}, "
        f"{counted(report['row_groups'], 'row group')} (the largest has {report['largest_row_group']:,}), "
        f"{counted(len(report['columns']), 'column')}"
    )
    rows = [[f["name"], counted(f["events"], "event"), counted(f["row_groups"], "row group")] for f in files]
    yield from _table(rows[:MOST_FILES])
    if files[MOST_FILES:]:
        yield f"  and {len(files) - MOST_FILES:,} more"
    if sample["events"] < report["events"]:
        read = f"{counted(sample['events'], 'event')} of {counted(sample['files'], 'file')}"
        yield f"The figures below are from {read}."
    brief = not in_full and len(report["columns"]) > MOST_COLUMNS
    columns = {column["name"]: column for column in report["columns"]}
    for number, collection in enumerate(report["collections"]):
        members = [columns.pop(name) for name in collection["columns"]]
        yield from [""] if not (brief and number) else []
        yield _heading(collection)
        yield from _names(members, 1) if brief else _table([_row(column) for column in members])
    for title, has_shape in (("Event columns", False), ("Lists that were not sampled", True)):
        if members := [column for column in columns.values() if bool(column["shape"]) == has_shape]:
            yield from ("", f"{title}: {len(members):,}")
            yield from _names(members, 12) if brief else _table([_row(column) for column in members])
    if brief:
        yield from (
            "",
            "For types, nulls and ranges, choose columns with --columns 'NAME*', or all with '*'.",
        )
    if label := report["label"]:
        task = "a number" if label["classes"] is None else counted(len(label["classes"]), "class")
        names = shorten(", ".join(label["columns"]), WIDTH, placeholder=" ...")
        yield from ("", f"Label: {names}; {task} per {'node' if label['per_node'] else 'event'}")
    for warning in report["warnings"]:
        yield from ("", f"Warning: {warning['message']}")


def _heading(collection: Json) -> str:
    sizes = collection["sizes"]
    text = ", ".join(f"{name} {sizes[name]:,}" for name in _PERCENTILES)
    if sizes["min"] == sizes["max"]:
        text = f"always {sizes['max']:,}"
    elif collection["empty_events"]:
        text += f"; {collection['empty_events']:,} empty"
    doubt = "" if collection["confirmed"] else " (unconfirmed)"
    columns = counted(len(collection["columns"]), "column")
    return f"Collection {collection['name']}{doubt}: {columns}; size {text}"


def _names(columns: Sequence[Json], lines: int) -> Iterator[str]:
    """Names in at most `lines` lines. With room for several, many names of one prefix become a pattern."""
    families: dict[str, list[str]] = {}
    for column in columns:
        head, separator, _ = column["name"].partition("." if "." in column["name"] else "_")
        families.setdefault(head + separator, []).append(column["name"])
    filled = [" "]
    for prefix, members in families.items():
        for name in [f"{prefix}* ({len(members)})"] if lines > 1 and len(members) > 3 else members:
            if len(filled[-1]) + len(name) > WIDTH - 6 and filled[-1].strip():
                filled.append(" ")
            filled[-1] += f" {name},"
    yield from filled[: lines - 1][: len(filled) - 1]
    yield filled[:lines][-1] + " ..." if filled[lines:] else filled[-1].removesuffix(",")


def _row(column: Json) -> list[str]:
    kind = "".join(f"{size or 'var'} * " for size in column["shape"]) + column["type"]
    bounds = [f"{column[end]:.4g}" if type(column[end]) is float else column[end] for end in ("min", "max")]
    counts = (("distinct", "distinct"), ("nulls", "null"), ("null_lists", "null lists"))
    notes = [
        f"{column[key]:,} {text}" for key, text in (*counts, ("not_finite", "NaN or inf")) if column[key]
    ]
    notes += [f"unreadable: {column['problem']}"] if column["problem"] else []
    return [column["name"], kind, "" if None in bounds else "{} to {}".format(*bounds), ", ".join(notes)]


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
