"""Warnings of what will hurt in training, each with its remedy."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaggraph._apps.arguments import counted
from jaggraph._apps.inspect import names
from jaggraph._apps.inspect.findings import Findings
from jaggraph._apps.inspect.names import has, is_id
from jaggraph._apps.inspect.profile import Profile
from jaggraph._apps.inspect.sample import read_row_group
from jaggraph._files.secrets import without_secrets
from jaggraph._settings.source import saved_items

LARGE_GROUP = 10_000
MOST_REASONS = 4
_RUNS = frozenset(["run", "subrun", "lumi", "luminosity", "seed"])


@dataclass(frozen=True)
class Hazard:
    kind: str
    message: str


def find_hazards(findings: Findings, limit: int) -> list[Hazard]:
    return [
        *_no_events(findings),
        *_mismatches(findings),
        *_unreadable(findings),
        *_hit_table(findings),
        *_one_class(findings),
        *_sorted_groups(findings),
        *_truncation(findings, limit),
        *_missing(findings),
    ]


def _no_events(findings: Findings) -> Iterator[Hazard]:
    empty = [reader.name for reader in findings.sample.dataset.readers if not reader.rows.any()]
    if empty:
        more = f", and nor do {counted(len(empty) - 1, 'other file')}" if empty[1:] else ""
        yield Hazard("empty_file", f"{empty[0]} has no events{more}.")


def _mismatches(findings: Findings) -> Iterator[Hazard]:
    errors = list(findings.sample.mismatched.values())
    if errors:
        count = counted(len(errors), "column")
        yield Hazard("schema", f"{count} cannot be read across all the files. For one, {errors[0]}")


def _unreadable(findings: Findings) -> Iterator[Hazard]:
    readers = findings.sample.dataset.readers
    if reasons := {name: why for reader in readers for name, why in reader.schema.unreadable.items()}:
        examples = {reason: name for name, reason in reversed(reasons.items())}
        common = [reason for reason, _ in Counter(reasons.values()).most_common(MOST_REASONS)]
        yield Hazard(
            "unreadable",
            f"The report leaves out {counted(len(reasons), 'column')} that cannot be read, such as "
            + " Or ".join(f'"{examples[reason]}": {reason}.' for reason in common),
        )


def _hit_table(findings: Findings) -> Iterator[Hazard]:
    if findings.has_lists or not findings.sample.events:
        return
    keys = [column for column in findings.columns if _is_key(column)]
    keys.sort(key=lambda column: not has(column.name, names.EVENT))
    sample = findings.sample
    for key in keys:
        # Runs show only in consecutive rows, which the sample does not have.
        heads = [
            next(read_row_group(sample.dataset, d.row_group, [key.leaf], d.count))[0] for d in sample.draws
        ]
        runs = sum(1 + int((head.values[1:] != head.values[:-1]).sum()) for head in heads)
        count = sum(len(head.values) for head in heads)
        distinct = max(len(np.unique(np.concatenate([head.distinct for head in heads]))), 1)
        together, named = count >= 2 * runs, has(key.name, names.EVENT)
        rows = count / (runs if together else distinct)
        never_returns = together and distinct > 2 and runs <= distinct * len(heads)
        if rows >= 3 and (named or never_returns):
            order = "" if together else "sort the rows by that column and "
            yield Hazard(
                "hit_table",
                f"This looks like one row per hit: there are no lists, and about {rows:,.0f} rows share "
                f'each "{key.name}". To read them as events, {order}add '
                f"--group-by {shlex.quote(key.name)} here, or group_by to the data module's source.",
            )
            return


def _is_key(column: Profile) -> bool:
    if column.problem or not len(column.valid) or column.leaf.index < 0:
        return False
    if has(column.name, _RUNS | names.LABEL) and not has(column.name, names.EVENT):
        return False
    whole = column.kind == "float" and (column.valid == np.round(column.valid)).all()
    return is_id(column.name) and (column.kind in ("int", "text") or bool(whole))


def _one_class(findings: Findings) -> Iterator[Hazard]:
    label = findings.label
    if label and len(label.classes) == 1:
        name = label.columns[0].name
        yield Hazard(
            "one_class", f'"{name}" is always {label.classes[0]}. Add the files of the other classes.'
        )


def _sorted_groups(findings: Findings) -> Iterator[Hazard]:
    label, dataset = findings.label, findings.sample.dataset
    large = [n for n in label.sorted_groups if dataset.rows[n] > LARGE_GROUP] if label else []
    if label and large:
        number = max(large, key=lambda number: dataset.rows[number])
        size = str(int(np.clip(dataset.rows[number] // 100, 1000, LARGE_GROUP)))
        yield Hazard(
            "sorted_row_group",
            f"{dataset.reader(number).name} has a row group of {dataset.rows[number]:,} events "
            f'sorted by "{label.columns[0].name}". Training mixes it through a scratch file, so each epoch '
            "waits until all of it is decoded. For smaller row groups, run: "
            + _convert(findings, "--row-group-size", size),
        )


def _truncation(findings: Findings, limit: int) -> Iterator[Hazard]:
    for collection in findings.collections:
        events, nodes = collection.loss(limit)
        if events and collection.varies:
            yield Hazard(
                "truncation",
                f'A limit or pad length of {limit} would truncate {percent(events)} of the events in "'
                f'{collection.name}" and drop {percent(nodes)} of its nodes. '
                f"{collection.percentile(99):,} keeps 99% of the sampled events whole, and "
                f"{collection.percentile(100):,} all. Set sort_by to choose which nodes stay, or batch "
                "graphs by node_budget and keep them all.",
            )


def _missing(findings: Findings) -> Iterator[Hazard]:
    found = [column.name for column in findings.columns if column.nulls or column.not_finite]
    if found:
        yield Hazard(
            "missing",
            f"Nulls, NaN or infinities are in {counted(len(found), 'column')}: {', '.join(found[:4])}"
            f"{', ...' if found[4:] else '.'} One that reaches a tensor is an error unless you set missing "
            "or use fill().",
        )


def _convert(findings: Findings, *flags: str) -> str:
    options = {key: value for key, value in saved_items([findings.source]).items() if key != "files"}
    flags += ("--options", json.dumps(options)) if options else ()
    return shlex.join(
        ["jaggraph", "convert", *map(without_secrets, findings.source.files), "-o", "events", *flags]
    )


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share >= 1e-4 else "under 0.01%"
