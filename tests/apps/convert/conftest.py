import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph._apps.main import main


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    """Writes a table, or a dict of columns, to a relative path."""

    def write(name, table, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(table), tmp_path / name, **options)

    return write


@pytest.fixture
def convert(tmp_path, capsys):
    """Converts into `out` and gives `{relative path: rows}`. `convert.notes` is what went to stderr."""

    def convert(*arguments):
        status = main(["convert", *map(str, arguments), "-o", "out"])
        convert.notes = capsys.readouterr().err
        assert status == 0, convert.notes
        paths = sorted(path for path in (tmp_path / "out").rglob("*") if path.is_file())
        return {
            p.relative_to(tmp_path / "out").as_posix(): pq.ParquetFile(p).read().to_pylist() for p in paths
        }

    return convert


@pytest.fixture
def refused(tmp_path, capsys):
    """Gives the message of a conversion that must fail and change no file."""

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def refused(*arguments, output="out"):
        before = files()
        assert main(["convert", *map(str, arguments), "-o", output]) == 1
        assert files() == before
        return capsys.readouterr().err.rpartition("jaggraph convert: ")[2]

    return refused
