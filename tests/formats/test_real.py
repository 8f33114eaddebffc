"""Every column of every real file gives what `to_pylist()` shows, or an error that names the cause."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph import DataError
from tests.formats.reference import batches, events, nodes, picked, plain

FILES = [
    *(f"format/{name}" for name in ("float16_nonzeros_and_nans", "list_columns", "nested_lists.snappy")),
    *(f"format/{name}" for name in ("null_list", "nullable-list-depths-records-list", "nullable.impala")),
    *(f"format/{name}" for name in ("old_list_structure", "repeated_no_annotation")),
    *(f"physics/{name}" for name in ("22980001_photons", "JetClassII_example", "oscnext_pulses")),
    *(f"physics/{name}" for name in ("nano_dy", "nano_dy.extensionarray", "spanet_ttbar")),
    *(f"sequences/{name}" for name in ("data_seq", "elasticc_sample_seed0", "hf_pose_137x2")),
    "hits/total/total_0",
    "hits/mc_truth/mc_truth_0",
    "jets/val_top",
]
NULL = -12_345


def leaves(kind, path=(), depth=0):
    """The path, list depth and type of each leaf, by pyarrow's own account of the file."""
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_map(kind):
        yield (*path, "key"), depth, kind
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from leaves(field.type, (*path, field.name), depth)
    elif hasattr(kind, "value_field"):
        yield from leaves(kind.value_type, path, depth + 1)
    else:
        yield path, depth, kind


def flattened(values, depth):
    for _ in range(depth):
        values = [item for each in values for item in each or []]
    return values


def mapped(value, function):
    return [mapped(item, function) for item in value] if isinstance(value, list) else function(value)


def expression_and_values(name, kind, values, depth):
    """An expression that shows the column's values and nulls as a tensor, and what it should hold."""
    column = f"col({name!r})"
    values = [each or [] for each in values] if depth else values
    if pa.types.is_floating(kind) or pa.types.is_null(kind):
        return column, values
    present = sorted({value for value in flattened(values, depth) if value is not None})
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_binary(kind):
        column = f"code({column}, {present or ['']!r})"
        values = mapped(values, lambda value: None if value is None else present.index(value))
    return f"fill({column}, {NULL})", mapped(values, lambda value: NULL if value is None else value)


@pytest.mark.parametrize("name", FILES)
def test_every_column(real, name):
    path = real / f"{name}.parquet"
    table = pq.ParquetFile(path).read()
    rows, event, collections, wanted = table.to_pylist(), {}, {}, {}
    for number, (leaf, depth, kind) in enumerate(leaves(pa.struct(table.schema))):
        column = ".".join(leaf)
        if pa.types.is_map(kind):
            with pytest.raises(DataError, match="part of a map"):
                events(path, f"col({column!r})")
            continue
        values = [picked(row, leaf) for row in rows]
        expression, wanted[f"v{number}"] = expression_and_values(column, kind, values, depth)
        inner = [{len(x) for x in flattened(values, level) if x is not None} for level in range(1, depth)]
        if any(len(sizes) > 1 for sizes in inner):
            with pytest.raises(DataError, match="inner size varies"):
                nodes(path, expression)
            del wanted[f"v{number}"]
        elif depth:
            sizes = tuple(len(each or []) for each in values)
            collections.setdefault(sizes, {})[f"v{number}"] = expression
        else:
            event[f"v{number}"] = expression
    named = {f"c{number}": {"extra": extra} for number, extra in enumerate(collections.values())}
    (batch,) = batches(path, nodes=named or None, event=event, missing="keep", batch_size=len(rows))
    found = {key: plain(batch[key]) for key in event}
    for collection, settings in named.items():
        store = batch[collection]
        found |= {
            key: [*map(plain, store[key].split(store.ptr.diff().tolist()))] for key in settings["extra"]
        }
    assert wanted
    assert found == wanted


def test_files_with_no_rows_add_nothing_to_a_split(real):
    names = ("physics/nano_dy_empty", "physics/nano_dy", "format/zero-record-batches")
    paths = [real / f"{name}.parquet" for name in (*names, "physics/nano_dy.extensionarray")]
    assert nodes(paths, "Jet_pt") == pq.read_table(paths[1], columns=["Jet_pt"])["Jet_pt"].to_pylist() * 2
    with pytest.raises(DataError, match=r"no column|no events"):
        nodes(paths[2], "Jet_pt")


def test_a_hit_table_says_how_to_group_it(real):
    with pytest.raises(DataError, match="group_by"):
        nodes(real / "hits/total", ["t"])
