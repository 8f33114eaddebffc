"""What a column's name suggests, and how to write the name in a terminal or an expression."""

import keyword
import os
import re
from collections.abc import Iterable


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


LABEL_WORDS = _word_set("label labels target targets class classes")
TRUTH_WORDS = _word_set("truth true mc gen genpart genjet sim lhe injection parton matched match")
EVENT_WORDS = _word_set("event events evt ev session graph sequence clip")
# These name something that many events share, such as a run of the detector or of the simulation.
RUN_WORDS = _word_set("run subrun lumi luminosity seed")
ID_WORDS = _word_set("id ids idx index no nr num number uid uuid key entry") | RUN_WORDS

# These ids may be written with nothing to mark their words, or end in a word that is no id by itself.
_ID_ENDINGS = ("eventid", "evtid", "eventnumber", "luminosityblock")
_WEIGHT_ENDINGS = ("weight", "weights", "wgt")
# Tools append these to a name, as in pandas' `__index_level_0__`.
_FILLER_WORDS = ("list", "level", "0")
# In an expression, these names are not columns.
_RESERVED_NAMES = ("pi", "inf", "nan", "np")

# A word is a run of capitals, a run of small letters that may start with a capital, or a number.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_PLAIN_IDENTIFIER = re.compile(r"(?!__)[A-Za-z_]\w*", re.ASCII)


def words(name: str) -> list[str]:
    """Splits a name into lower-case words: `"Jet_genJetIdx"` gives `["jet", "gen", "jet", "idx"]`."""
    return [word.lower() for word in _WORD.findall(name)]


def has_word(name: str, known_words: frozenset[str]) -> bool:
    """Whether any word of the name is one of `known_words`."""
    return not known_words.isdisjoint(words(name))


def last_word(name: str) -> str:
    """Returns the last word of the name, or `""` if it has none."""
    name_words = words(name)
    return name_words[-1] if name_words else ""


def is_id(name: str) -> bool:
    """Whether the name is like `event_no`, `sensorId` or `event`, and unlike `num_hits` or `run_energy`."""
    if name.lower().endswith(_ID_ENDINGS):
        return True
    name_words = [word for word in words(name) if word not in _FILLER_WORDS]
    return bool(name_words) and name_words[-1] in ID_WORDS | EVENT_WORDS


def is_suspect(name: str) -> bool:
    """Whether the name is like that of an id, truth, a label or a weight, which no model should see."""
    is_weight = any(word.endswith(_WEIGHT_ENDINGS) for word in words(name))
    return is_weight or is_id(name) or has_word(name, TRUTH_WORDS | LABEL_WORDS)


def common_prefix(texts: Iterable[str]) -> str:
    """Returns the characters that all the texts start with. It may end in the middle of a word."""
    return os.path.commonprefix(list(texts))  # noqa: RUF071


def printable(text: str) -> str:
    """Returns `text` with escapes in place of the characters that a terminal would act on or hide."""
    return "".join(character if character.isprintable() else _escape(character) for character in text)


def _escape(character: str) -> str:
    return ascii(character).strip("'")


def literal(value: object) -> str:
    """Writes a number or a string for an expression, with no `${` in it, which OmegaConf would resolve."""
    if not isinstance(value, str):
        return repr(value)
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    escaped = printable(escaped)
    escaped = escaped.replace("${", "\\x24{")
    return f'"{escaped}"'


def reference(name: str) -> str:
    """Returns the expression that reads the column `name`: `jet.pt` as it is, but `col("jet pt")`."""
    parts = name.split(".")
    are_identifiers = all(_PLAIN_IDENTIFIER.fullmatch(part) and not keyword.iskeyword(part) for part in parts)
    if are_identifiers and parts[0] not in _RESERVED_NAMES:
        return name
    return f"col({literal(name)})"
