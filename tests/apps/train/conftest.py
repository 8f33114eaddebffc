import pyarrow.parquet as pq
import pytest

from jaggraph._apps.train.main import main
from jaggraph._apps.train.toy import toy_jets
from tests.apps.train.runs import QUIET


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder with 150 toy jets of each class."""
    folder = tmp_path_factory.mktemp("toy")
    for path in toy_jets(tmp_path_factory.mktemp("all") / "jets").iterdir():
        pq.write_table(pq.read_table(path).slice(0, 150), folder / path.name)
    return folder


@pytest.fixture
def train(capsys):
    """Runs the application in this process, in the run folder `folder`, and returns what it printed."""

    def run(*arguments, folder="run", status=0):
        capsys.readouterr()
        code = main([*QUIET, f"hydra.run.dir={folder}", *arguments])
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status else out

    return run
