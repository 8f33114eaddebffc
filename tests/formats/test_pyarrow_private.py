"""Each test names one undocumented behaviour of pyarrow that `_formats/parquet.py` relies on."""

import pyarrow as pa
import pyarrow.parquet as pq

from jaggraph._formats.parquet import leaf_reader, plain_metadata


def written(columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    data = sink.getvalue().to_pybytes()
    return data, data[-8 - int.from_bytes(data[-8:-4], "little") :]


def test_pyarrow_ignores_a_stored_schema_under_another_key():
    data, footer = written({"a": pa.array([[1]], pa.large_list(pa.int8()))})
    metadata, stored = plain_metadata(footer)
    assert stored == pq.read_metadata(pa.BufferReader(data)).metadata[b"ARROW:schema"]
    assert pa.types.is_list(leaf_reader(pa.BufferReader(b""), metadata).schema_arrow.field("a").type)


def test_pyarrows_inner_parquet_reader_takes_leaves_by_number():
    data, footer = written({"a": [{"b": n, "c": -n} for n in range(3)]})
    reader = leaf_reader(pa.BufferReader(data), plain_metadata(footer)[0], 1 << 16)
    batches = reader.iter_batches(2, [0], [1], use_threads=False)
    assert [batch["a"].to_pylist() for batch in batches] == [[{"c": 0}, {"c": -1}], [{"c": -2}]]


def test_pyarrows_inner_parquet_reader_takes_another_batch_size_between_two_batches():
    data, footer = written({"a": [[n] for n in range(9)]})
    reader = leaf_reader(pa.BufferReader(data), plain_metadata(footer)[0], 1 << 16)
    batches = reader.iter_batches(2, [0], [0], use_threads=False)
    assert len(next(batches)) == 2
    reader.set_batch_size(4)
    assert list(map(len, batches)) == [4, 3]
