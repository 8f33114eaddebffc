import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hydra.utils import instantiate
from omegaconf import OmegaConf

from jaggraph._apps.main import main


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    """Writes a dict of columns to a relative path, and gives that path."""

    def write(columns, name="events.parquet", **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), tmp_path / name, **options)
        return name

    return write


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def lists(rng):
    """Lists of those sizes, of the given values or of random ones."""

    def lists(sizes, values=None):
        offsets = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, rng.normal(size=offsets[-1]) if values is None else values)

    return lists


@pytest.fixture
def sizes(rng):
    return rng.integers(1, 12, 200)


@pytest.fixture
def hits(lists, sizes):
    """The node columns of 200 events."""
    return {f"hit_{name}": lists(sizes) for name in ("x", "y", "charge")}


class Inspect:
    """Runs the command. `err` is what last went to stderr."""

    def __init__(self, capsys):
        self._capsys, self.err = capsys, ""

    def text(self, *arguments, status=0):
        result = main(["inspect", *map(str, arguments)])
        out, self.err = self._capsys.readouterr()
        assert result == status, self.err
        return out

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"), parse_constant=pytest.fail)

    def config(self, *arguments):
        return yaml.safe_load(self.text(*arguments, "--config"))

    def warnings(self, *arguments):
        return {warning["kind"]: warning["message"] for warning in self.json(*arguments)["warnings"]}

    def refusal(self, *arguments):
        assert self.text(*arguments, status=1) == ""
        return self.err


@pytest.fixture
def inspect(capsys):
    return Inspect(capsys)


@pytest.fixture
def start(inspect):
    """The data module of the starter config, made as Hydra makes it."""

    def start(*arguments):
        return instantiate(OmegaConf.create(inspect.text(*arguments, "--config")), num_workers=0)

    return start
