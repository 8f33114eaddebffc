"""What a column's name suggests, and how to write the name in a terminal or an expression."""

import keyword
import os
import re
from collections.abc import Iterable

from jaggraph._dataset.schema import Leaf
from jaggraph._errors import DataError


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


LABEL = _set("label labels target targets class classes")
TRUTH = _set("truth true mc gen genpart genjet sim lhe injection parton matched match")
IDS = _set("id ids idx index no nr num number uid uuid key entry run subrun lumi luminosity seed")
EVENT = _set("event events evt ev session graph sequence clip")


def words(name: str) -> list[str]:
    """`"Jet_genJetIdx"` as `["jet", "gen", "jet", "idx"]`."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def has(name: str, known: frozenset[str]) -> bool:
    return not known.isdisjoint(words(name))


def last_word(name: str) -> str:
    return "".join(words(name)[-1:])


def is_id(name: str) -> bool:
    """Whether the name is like `event_no`, `sensorId` or `event`, and unlike `num_hits` or `run_energy`."""
    last = "".join([word for word in words(name) if word not in ("list", "level", "0")][-1:])
    return last in IDS | EVENT or name.lower().endswith(
        ("eventid", "evtid", "eventnumber", "luminosityblock")
    )


def is_suspect(name: str) -> bool:
    """Whether the name is like that of an id, truth, a label or a weight, which no model should see."""
    is_weight = any(word.endswith(("weight", "weights", "wgt")) for word in words(name))
    return is_weight or is_id(name) or has(name, TRUTH | LABEL)


def family(leaf: Leaf) -> str:
    """The struct that a column is in, or else its name up to the first separator."""
    return ".".join(leaf.path[:-1]) or re.split(r"(?<=[^\W_])[_./]", leaf.name, maxsplit=1)[0]


def shared_start(texts: Iterable[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071


class BadFiles(DataError):
    """Files cannot be opened. The message has a line for each, already `printable`."""


def printable(text: str) -> str:
    """`text` with escapes in place of the characters that a terminal would act on or hide."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def literal(value: object) -> str:
    """A number or string in an expression. It never holds `${`, which OmegaConf would resolve."""
    if not isinstance(value, str):
        return repr(value)
    escaped = printable(value.replace("\\", "\\\\").replace('"', '\\"'))
    return '"' + escaped.replace("${", "\\x24{") + '"'


def reference(name: str) -> str:
    """The expression that reads the column `name`."""
    parts = name.split(".")
    plain = all(re.fullmatch(r"(?!__)[A-Za-z_]\w*", part, re.ASCII) for part in parts)
    if plain and parts[0] not in ("pi", "inf", "nan", "np") and not any(map(keyword.iskeyword, parts)):
        return name
    return f"col({literal(name)})"
