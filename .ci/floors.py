"""Prints each requirement that users can install, pinned to the lower bound that pyproject.toml gives it."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
requirements = list(project["dependencies"])
for extra, names in project["optional-dependencies"].items():
    if extra not in ("benchmark", "dev"):
        requirements += names

for requirement in requirements:
    match = re.match(r"([\w-]+)>=([\d.]+)", requirement)
    if match is None:
        sys.exit(f'pyproject.toml: write "{requirement}" as NAME>=VERSION, so that CI can test its floor.')
    print(*match.groups(), sep="==")
