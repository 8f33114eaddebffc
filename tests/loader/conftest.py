import pytest

from jaggraph._formats.parquet import ParquetReader


@pytest.fixture
def decoded(monkeypatch):
    """The number of rows of each Arrow batch that is decoded."""
    counts, read = [], ParquetReader.read

    def counting(*args):
        for batch in read(*args):
            counts.append(batch.num_rows)
            yield batch

    monkeypatch.setattr(ParquetReader, "read", counting)
    return counts
