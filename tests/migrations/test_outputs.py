"""The outputs that `record_outputs.py` stored with release 0.3."""

import shutil

import pytest

from jaggraph import DataError
from tests.migrations.record_outputs import FOLDER, SETTINGS, predict


@pytest.mark.parametrize("name", SETTINGS)
def test_skip_existing_keeps_them_under_the_same_settings_only(name, tmp_path):
    events = shutil.copytree(FOLDER / "events", tmp_path / "events", copy_function=shutil.copy)
    outputs = shutil.copytree(FOLDER / "outputs" / name, tmp_path / "out", copy_function=shutil.copy)
    (outputs / "c.parquet").unlink()
    kept = (outputs / "a.parquet").read_bytes()

    with pytest.raises(DataError, match="by this model with these settings"):
        predict(name, events, outputs, cut="id % 3 != 1")
    assert predict(name, events, outputs) == 1
    assert (outputs / "a.parquet").read_bytes() == kept
    assert (outputs / "c.parquet").exists()
