"""Says how to write what people bring from Python, pandas, torch, SQL or C, and expressions do not have.

Each function gives the end of an error message, with the user's own text mended where that is possible.
"""

import ast
import re
from collections.abc import Collection, Iterator, Sequence

from jaggraph._errors import as_typed, did_you_mean

_QUOTED = re.compile(r"""("[^"]*"|'[^']*')""")
# They are tried in turn until the text parses. The last comes last because it would spoil `axis=0`.
_OTHER_OPERATORS = {
    r"\s*(&&|\bAND\b)\s*": " and ",
    r"\s*(\|\||\bOR\b)\s*": " or ",
    r"(!(?!=)|\bNOT\b)\s*": "not ",
    r"`([^`]+)`": r'col("\1")',
    r"(?<![=!<>])=(?!=)": "==",
}
_LIBRARIES = ("ak", "torch", "math", "numpy")
_OTHER_NAMES = {
    "num": "len",
    "concatenate": "concat",
    "cat": "concat",
    "fill_none": "fill",
    "fillna": "fill",
    "is_none": "isnull",
    "isna": "isnull",
    "clamp": "clip",
    "ln": "log",
}


def for_syntax_error(text: str, problem: str) -> str:
    """For a text that Python cannot parse. `problem` is Python's own message."""
    mended = text
    for operator, ours in _OTHER_OPERATORS.items():
        parts = _QUOTED.split(mended)
        parts[::2] = [re.sub(operator, ours, outside_quotes) for outside_quotes in parts[::2]]
        mended = "".join(parts).strip()
        if mended != text and _parses(mended):
            return f"Write {mended}."
    if "never closed" in problem or "unmatched" in problem:
        return "Check its brackets. In a YAML list, put quotes around an expression that has a comma."
    if re.fullmatch(r"[\w.]*\*[\w.]*", text):
        return "A pattern cannot stand for several columns here, so name each one."
    if not text or re.search(r"[<>=]", text):
        return "Expressions are written as in Python, and can name only columns and definitions."
    return f"If that is the name of one column, write col({as_typed(text[:200])})."


def _parses(text: str) -> bool:
    try:
        ast.parse(text, mode="eval")
    except (SyntaxError, RecursionError, MemoryError, UnicodeError):
        return False
    return True


def for_other_syntax(node: ast.expr) -> str:
    """For Python that is not part of the expression language."""
    match node:
        case ast.IfExp(test=condition, body=if_true, orelse=if_false):
            return f'there is no "if". Write {call("where", [condition, if_true, if_false])}.'
        case ast.ListComp() | ast.GeneratorExp():
            return "there are no loops. Arithmetic on a list works on each of its items."
        case ast.BinOp(left=left, op=ast.MatMult(), right=right):
            points = bracketed(left)
            other = bracketed(right)
            if not isinstance(right, ast.List):  # A constant goes with the last axes by itself.
                other += "[None]"
            return (
                f"there is no @. To multiply by a vector, write sum({points} * {other}, axis=-1). To "
                f"multiply by a matrix, write sum({points}[..., None] * {other}, axis=-2)."
            )
        case ast.Set(elts=[ast.Name()]):
            return f"{ast.unparse(node)} is not a value. Is the f of an f-string missing?"
    return f"{ast.unparse(node)} is not part of the expression language."


def for_null_test(value: ast.expr, comparison: ast.cmpop) -> str:
    """For `value is None`, `value != None` and the like."""
    negation = "not " if isinstance(comparison, ast.IsNot | ast.NotEq) else ""
    return f"nothing can be compared with None. Write {negation}{call('isnull', [value])}."


def for_unknown_function(
    name: str, args: Sequence[ast.expr], keywords: Sequence[ast.keyword], known: Collection[str]
) -> str:
    """For a call such as `price.mean()`, `torch.log(price)` or `lgo(price)`."""
    owner, _, last = name.rpartition(".")
    ours = _OTHER_NAMES.get(last, last)
    problem = f'there is no function "{name}"'
    if ours not in known:
        if owner == "ak":
            return f"{problem}. To use awkward's own functions, compute a column in transform."
        return f"{problem}. {did_you_mean(last, known)} The manual's page on expressions lists them all."

    if owner and owner not in _LIBRARIES:  # It is a method of a column.
        args = [ast.Name(owner), *args]
    if ours == "concat" and len(args) == 1 and isinstance(args[0], ast.List | ast.Tuple):
        args = args[0].elts
    if owner == "ak":
        return f"{problem}. Write {call(ours, [*args, *_within_one_event(keywords)])}."
    keywords = [ast.keyword("axis", word.value) if word.arg == "dim" else word for word in keywords]
    return f"{problem}. Write {call(ours, [*args, *keywords])}."


def _within_one_event(keywords: Sequence[ast.keyword]) -> Iterator[ast.keyword]:
    """Awkward's axis 0 counts the events, so its axis 1 is our default, and its axis 2 is our axis 1."""
    for word in keywords:
        match word:
            case ast.keyword(arg="axis", value=ast.Constant(value=1)):
                continue
            case ast.keyword(arg="axis", value=ast.Constant(value=int() as axis)) if axis > 1:
                yield ast.keyword("axis", ast.Constant(axis - 1))
            case _:
                yield word


def call(name: str, args: Sequence[ast.expr | ast.keyword]) -> str:
    """The text of a call."""
    return f"{name}({', '.join(map(ast.unparse, args))})"


def bracketed(node: ast.expr) -> str:
    """The text of an expression, in brackets if it needs them before a subscript or beside an operator."""
    return ast.unparse(ast.Subscript(node, ast.Constant(0))).removesuffix("[0]")
