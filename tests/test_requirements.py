import re
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [each for name, own in PROJECT["optional-dependencies"].items() if name != "dev" for each in own]
RANGES = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"] + EXTRAS)}


def test_every_package_that_is_imported_is_declared():
    imported = set()
    for path in ROOT.glob("src/**/*.py"):
        imported.update(re.findall(r"^ *(?:import|from(?= \S+ import )) (\w+)", path.read_text(), re.M))
    # Triton comes with torch, and hdf5plugin is used only where the user has installed it.
    imported -= {*sys.stdlib_module_names, "jaggraph", "triton", "hdf5plugin"}
    packages = {"hydra": "hydra-core", "yaml": "pyyaml"}
    assert {packages.get(name, name.replace("_", "-")) for name in imported} <= RANGES.keys()


@pytest.mark.parametrize("version", ["2.6.2", "2.6.3"])
def test_the_compromised_releases_of_lightning_are_excluded(version):
    assert version not in RANGES["lightning"]
