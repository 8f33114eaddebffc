import pytest

from jaggraph import EventDataModule
from jaggraph._expressions.parser import MAX_DEPTH, MAX_LENGTH


def module(**arguments):
    return EventDataModule(train="never-opened", **arguments)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "a.__class__",
        "(1).real",
        "log(a).real",
        "np.load('f')",
        "a.sum()",
        "lambda: 1",
        "[x for x in a]",
        "(b := 1)",
        "f'{a}'",
        "a if b else c",
        "a @ b",
        "log(*a)",
        "clip(a, min=0)",
        "a is None",
        "a; b",
        "",
        "a\0",
        "a > 1 & b < 2",
    ],
)
def test_text_outside_the_language_is_refused_by_argument(text):
    with pytest.raises(ValueError, match=r'^event\.y "'):
        module(event={"y": text})


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("a+" * MAX_LENGTH + "a", "longer than"),
        ("-" * (MAX_DEPTH + 1) + "a", "nested more than"),
        ("(" * 1000 + "a" + ")" * 1000, "not an expression"),
        ("logg(a)", 'Did you mean "log"'),
        ("max(a, b)", r"write maximum\(a, b\)"),
    ],
    ids=range(5),
)
def test_refusals_give_their_reason(text, reason):
    with pytest.raises(ValueError, match=reason):
        module(cut=text)


def test_circular_definitions_show_the_circle():
    with pytest.raises(ValueError, match="circular: a -> b -> a"):
        module(define={"a": "b + 1", "b": "a + 1"})


def test_depth_counts_through_definitions():
    with pytest.raises(ValueError, match="nested more than"):
        module(define={f"d{i + 1}": f"d{i} + 1" for i in range(MAX_DEPTH + 1)})
