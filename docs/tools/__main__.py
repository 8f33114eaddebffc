"""Writes the generated parts of the manual again. Commit what changes."""

import argparse
from importlib import import_module

PARTS = {
    "api": "docs/api.md, from the docstrings",
    "functions": "the table in docs/expressions.md",
    "examples": "the output that the pages show under their examples",
    "notebooks": "the outputs that the notebooks store",
    "pictures": "docs/pictures; JAGGRAPH_TEST_DATA must name the folder of real files",
}

parser = argparse.ArgumentParser(prog="python -m docs.tools", description=__doc__)
parser.add_argument("parts", nargs="+", choices=PARTS, help="; ".join(map(": ".join, PARTS.items())))
for part in parser.parse_args().parts:
    import_module(f"docs.tools.{part}").write()
