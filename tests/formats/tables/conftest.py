from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph import DataError, EventDataModule


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write():
    """Writes a table or a dict of columns as Parquet, or text as it is."""

    def write(name, content, **options):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            with pa.output_stream(name) as stream:
                stream.write(content.encode() if isinstance(content, str) else content)
        else:
            pq.write_table(pa.table(content), name, **options)
        return name

    return write


@pytest.fixture
def read():
    """Each expression's value in every event of a source, as a tuple for each event."""

    def read(source, *expressions):
        define = {f"value{n}": text for n, text in enumerate(expressions)}
        data = EventDataModule(test=source, define=define, event={"n": "entry()"}, num_workers=0)
        return [
            tuple(row[name] for name in define) for chunk in data.events("test") for row in chunk.to_list()
        ]

    return read


@pytest.fixture
def refused(read):
    def refused(source, *expressions):
        with pytest.raises(DataError) as error:
            read(source, *expressions)
        return str(error.value)

    return refused
