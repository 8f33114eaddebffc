"""The table of functions in docs/expressions.md, from the one that the parser and the evaluator read."""

import re

from docs.tools import ROOT
from jaggraph._expressions.functions import FUNCTIONS

PAGE = ROOT / "docs/expressions.md"
START = "<!-- `python -m docs.tools functions` writes this table. -->\n"


def page():
    """The page, with the table as it should be."""
    lines = {}
    for name, function in FUNCTIONS.items():
        if function.arguments is not None:
            lines.setdefault(function.manual, {})[name] = function.arguments
    rows = "".join(f"| {_written(functions)} | {manual} |\n" for manual, functions in lines.items())
    table = f"{START}\n| Function | Meaning |\n|---|---|\n{rows}"
    return re.sub(rf"{re.escape(START)}\n(\|.*\n)*", lambda _: table, PAGE.read_text())


def _written(functions):
    if len(functions) > 2:
        return f"`{' '.join(functions)}`"
    forms = (
        each if isinstance(each, str) else f"{name}({', '.join('abc'[:each])})"
        for name, each in functions.items()
    )
    return ", ".join(f"`{form}`" for form in forms).replace(", or ", "`, `")


def write():
    PAGE.write_text(page())
