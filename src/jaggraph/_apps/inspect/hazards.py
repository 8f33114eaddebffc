"""Warnings of what will hurt in training, each with its remedy."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaggraph._apps.arguments import counted
from jaggraph._apps.inspect.findings import Findings
from jaggraph._apps.inspect.names import EVENT_WORDS, LABEL_WORDS, RUN_WORDS, has_word, is_id
from jaggraph._apps.inspect.profile import ColumnProfile, count_changes
from jaggraph._apps.inspect.reading import OpenSource

# A sorted row group of up to this many events does no harm.
LARGE_ROW_GROUP = 10_000
# The advice is to cut a larger one into this many, but not into very small ones.
SUGGESTED_PIECES = 100
SMALLEST_SUGGESTED_ROW_GROUP = 1000

FEWEST_HITS_PER_EVENT = 3
MOST_REASONS_SHOWN = 4
MOST_COLUMNS_SHOWN = 4


@dataclass(frozen=True)
class Hazard:
    """One warning. `kind` is part of the JSON report, and docs/inspect.md lists its values."""

    kind: str
    message: str


def find_hazards(findings: Findings, node_limit: int) -> list[Hazard]:
    """Returns the warnings in the order in which they are shown. Truncation is judged at `node_limit`."""
    return [
        *_empty_files(findings),
        *_schema_errors(findings),
        *_unreadable_columns(findings),
        *_hit_table(findings),
        *_one_class(findings),
        *_sorted_row_group(findings),
        *_truncation(findings, node_limit),
        *_missing_values(findings),
    ]


def percent(share: float) -> str:
    """Writes a share between 0 and 1 as a percentage with three digits."""
    return f"{100 * share:.3g}%" if share >= 1e-4 else "under 0.01%"


def _empty_files(findings: Findings) -> Iterator[Hazard]:
    names = [file.name for file in findings.source.files if file.events == 0]
    if not names:
        return
    message = f"{names[0]} has no events"
    if len(names) > 1:
        message += f", and nor do {counted(len(names) - 1, 'other file')}"
    yield Hazard("empty_file", f"{message}.")


def _schema_errors(findings: Findings) -> Iterator[Hazard]:
    errors = findings.sample.schema_errors
    if errors:
        columns = counted(len(errors), "column")
        yield Hazard("schema", f"{columns} cannot be read across all the files. For one, {errors[0]}")


def _unreadable_columns(findings: Findings) -> Iterator[Hazard]:
    """Gives the commonest reasons why columns cannot be read, each with the first column that has it."""
    reason_by_column: dict[str, str] = {}
    for file in findings.source.files:
        reason_by_column.update(file.unreadable_columns)
    if not reason_by_column:
        return

    first_column_by_reason: dict[str, str] = {}
    for name, reason in reason_by_column.items():
        first_column_by_reason.setdefault(reason, name)
    commonest = Counter(reason_by_column.values()).most_common(MOST_REASONS_SHOWN)
    examples = " Or ".join(f'"{first_column_by_reason[reason]}": {reason}.' for reason, _ in commonest)
    columns = counted(len(reason_by_column), "column")
    yield Hazard("unreadable", f"The report leaves out {columns} that cannot be read, such as {examples}")


def _hit_table(findings: Findings) -> Iterator[Hazard]:
    """Warns of files that have a row for each hit, where `inspect` would take each row for an event."""
    has_lists = any(len(shape) > 0 for shape in findings.source.column_shapes.values())
    if has_lists or findings.sample.events == 0:
        return

    keys = [column for column in findings.columns if _could_name_events(column)]
    # Names such as "event_no" are tried first.
    keys.sort(key=lambda column: not has_word(column.name, EVENT_WORDS))
    for key in keys:
        if hazard := _hit_table_with_key(findings, key):
            yield hazard
            return


def _could_name_events(column: ColumnProfile) -> bool:
    """Whether a column is named like an id that could be an event's, and holds whole numbers or text."""
    if column.problem or len(column.valid_values) == 0 or not column.is_stored:
        return False
    # Many events share a run or a label, so those repeat in a table of events too.
    if has_word(column.name, RUN_WORDS | LABEL_WORDS) and not has_word(column.name, EVENT_WORDS):
        return False
    if not is_id(column.name):
        return False
    if column.kind == "float":
        return bool((column.valid_values == np.round(column.valid_values)).all())
    return column.kind in ("int", "text")


def _hit_table_with_key(findings: Findings, key: ColumnProfile) -> Hazard | None:
    """Returns the warning if the values of `key` repeat as they would for the hits of events."""
    # A run of equal keys shows only in consecutive rows, which the sample does not have. So this reads the
    # first rows of each sampled row group.
    heads = []
    for row_group, events in findings.sample.events_by_row_group.items():
        (head,) = next(findings.source.read_row_group(row_group, [key], chunk_events=events))
        heads.append(head)

    row_count = sum(len(head.values) for head in heads)
    run_count = sum(1 + count_changes(head.values) for head in heads)
    distinct_keys = np.unique(np.concatenate([head.distinct_values for head in heads]))
    key_count = max(len(distinct_keys), 1)

    comes_in_runs = row_count >= 2 * run_count
    rows_per_key = row_count / run_count if comes_in_runs else row_count / key_count
    if rows_per_key < FEWEST_HITS_PER_EVENT:
        return None

    # An event's id does not come back once its run has ended, though each row group may use it again.
    never_comes_back = comes_in_runs and key_count > 2 and run_count <= key_count * len(heads)
    if not (never_comes_back or has_word(key.name, EVENT_WORDS)):
        return None

    return Hazard(
        "hit_table",
        f"This looks like one row per hit: there are no lists, and about {rows_per_key:,.0f} rows share "
        f'each "{key.name}". To read them as events, add '
        f"--group-by {shlex.quote(key.name)} here, or group_by to the data module's source.",
    )


def _one_class(findings: Findings) -> Iterator[Hazard]:
    label = findings.label
    if label and len(label.classes) == 1:
        name = label.columns[0].name
        yield Hazard(
            "one_class", f'"{name}" is always {label.classes[0]}. Add the files of the other classes.'
        )


def _sorted_row_group(findings: Findings) -> Iterator[Hazard]:
    """Warns of the largest row group that is sorted by class, if it is large."""
    label = findings.label
    if label is None or not label.sorted_row_groups:
        return
    source = findings.source
    largest = max(label.sorted_row_groups, key=lambda row_group: source.row_group_events[row_group])
    events = int(source.row_group_events[largest])
    if events <= LARGE_ROW_GROUP:
        return

    suggested_size = int(np.clip(events // SUGGESTED_PIECES, SMALLEST_SUGGESTED_ROW_GROUP, LARGE_ROW_GROUP))
    yield Hazard(
        "sorted_row_group",
        f"{source.file_of(largest).name} has a row group of {events:,} events "
        f'sorted by "{label.columns[0].name}". Training mixes it through a scratch file, so each epoch '
        "waits until all of it is decoded. For smaller row groups, run: "
        f"{_convert_command(source, suggested_size)}",
    )


def _convert_command(source: OpenSource, row_group_size: int) -> str:
    """Returns the shell command that rewrites the source's events with smaller row groups."""
    command = ["jaggraph", "convert", *source.given.shown_paths]
    command += ["-o", "events", "--row-group-size", str(row_group_size)]
    options = {key: value for key, value in source.given.shown_settings.items() if key != "files"}
    if options:
        command += ["--options", json.dumps(options)]
    return shlex.join(command)


def _truncation(findings: Findings, limit: int) -> Iterator[Hazard]:
    for collection in findings.collections:
        loss = collection.truncation_loss(limit)
        if loss.events > 0 and collection.size_varies:
            yield Hazard(
                "truncation",
                f"A limit or pad length of {limit} would truncate {percent(loss.events)} of the events in "
                f'"{collection.name}" and drop {percent(loss.nodes)} of its nodes. '
                f"{collection.size_percentile(99):,} keeps 99% of the sampled events whole, and "
                f"{collection.size_percentile(100):,} all. Set sort_by to choose which nodes stay, or batch "
                "graphs by node_budget and keep them all.",
            )


def _missing_values(findings: Findings) -> Iterator[Hazard]:
    names = [column.name for column in findings.columns if column.has_missing_values]
    if not names:
        return
    examples = ", ".join(names[:MOST_COLUMNS_SHOWN])
    ending = ", ..." if len(names) > MOST_COLUMNS_SHOWN else "."
    yield Hazard(
        "missing",
        f"Nulls, NaN or infinities are in {counted(len(names), 'column')}: {examples}{ending} "
        "One that reaches a tensor is an error unless you set missing or use fill().",
    )
