"""Parses one frame of an extended XYZ file: its number of atoms, a comment line of keys, and its atoms.

    2
    Properties=species:S:1:pos:R:3:charge:R:1 energy=-1.17 pbc="F F F"
    H 0.0 0.0 0.00 0.1
    H 0.0 0.0 0.74 -0.1

We read the keys, and ASE reads the atoms. ASE's own reading of the comment line loses the key after an empty
value or an apostrophe, and the text of a value that looks like a number.
"""

import io
import json
import re
from typing import Any, NamedTuple

import numpy as np
from ase.io import extxyz

from jaggraph._offsets import Array

# The grammar of the comment line
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_SINGLE_QUOTED = r"'[^'=]*'"
_BRACKETED = r"\[(?:[^\[\]]|\[[^\[\]]*\])*\]|\{[^{}]*\}"  # [1, 2] or [[1, 2], [3, 4]] or {1 2}
_KEY = rf"{_QUOTED}|[^\s=]+"
_VALUE = rf"(?:{_QUOTED}|{_SINGLE_QUOTED}|{_BRACKETED})(?=,?\s|,?$)|\S+"
# After a space, what follows `=` is the next key if it has an `=` of its own, as in `note= pbc="F F F"`.
_EQUALS = r"""\s*=(?:\s+(?![^\s="']+=))?"""
_KEY_AND_VALUE = re.compile(rf"({_KEY})({_EQUALS}({_VALUE})?)?,?")

# The words in a key's value
_INTEGER = re.compile(r"[-+]?\d{1,18}")
_ZERO_PADDED = re.compile(r"0\d+")
_FLOAT = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|inf|Inf|INF|Infinity|nan|NaN|NAN)")
_TRUE_WORDS = frozenset({"T", "true", "True", "TRUE"})
_BOOLEAN_WORDS = _TRUE_WORDS | {"F", "false", "False", "FALSE"}
# Where only a boolean can stand, more spellings count, in any case.
_LOGICAL_WORDS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}

# These keys describe the frame's structure, and are no columns. Their case does not matter.
_STRUCTURE_KEYS = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc"}
_MATRIX_KEYS = ("stress", "virial")
_DEFAULT_PROPERTIES = "species:S:1:pos:R:3"
_SPECIES_NAMES = {"species", "symbols", "Z", "numbers"}
_POSITION_NAMES = {"pos", "positions"}


class FrameValue(NamedTuple):
    """A frame's value of one column.

    Attributes:
        is_per_atom: Whether the first axis of `data` counts the atoms.
        text: For a key, its value as it is written. That is used if the key is text in another frame.
    """

    data: Array
    is_per_atom: bool = False
    text: str | None = None


XyzFrame = dict[str, FrameValue]  # by the column's name


class _AtomProperty(NamedTuple):
    """One entry of the key `Properties`, such as `pos:R:3`."""

    name: str
    type_code: str  # S for text, R for floats, I for integers or L for booleans
    width: int


def read_frame(lines: list[str]) -> XyzFrame:
    """The columns of a frame, given its lines."""
    atom_count = int(lines[0])
    comment = lines[1].strip()
    has_vec_lines = len(lines) > 2 + atom_count  # That dialect has a plain comment.
    has_keys = "=" in comment and not has_vec_lines
    keys = _parse_keys(comment) if has_keys else {}

    structure = {}
    for name in _STRUCTURE_KEYS.values():
        if name in keys:
            structure[name] = keys.pop(name)
    frame = _read_atoms(lines, structure)

    key_values = {name: _parse_value(name, text) for name, text in keys.items()}
    if not has_keys and (comment or has_vec_lines):
        key_values["comment"] = _text_value(comment)

    # A key of the frame may have the name of a property of the atoms, as `charge` often does.
    taken_names = set(frame)
    for name, value in key_values.items():
        column = f"info.{name}" if name in taken_names else name
        frame[column] = value
    return frame


# The atoms


def _read_atoms(lines: list[str], structure: dict[str, str]) -> XyzFrame:
    """The columns that ASE reads: the properties of the atoms, `cell` and `pbc`."""
    properties = _parse_properties(structure.get("Properties", _DEFAULT_PROPERTIES))
    if "Properties" in structure:
        _check_widths(lines[2:], sum(width for _, _, width in properties))

    # ASE would rename some properties, so it gets other names for all but the species and the positions.
    aliases = {}
    for number, (name, _, _) in enumerate(properties):
        if name not in _SPECIES_NAMES and name not in _POSITION_NAMES:
            aliases[name] = f"own{number}_"

    keys_for_ase = _parse_cell(structure)
    keys_for_ase["Properties"] = _properties_for_ase(properties, aliases)
    text = io.StringIO("".join(lines))
    atoms = next(extxyz.read_xyz(text, index=0, properties_parser=lambda comment: keys_for_ase))

    frame = {
        "numbers": FrameValue(atoms.numbers, is_per_atom=True),
        "positions": FrameValue(atoms.positions, is_per_atom=True),
    }
    for name, type_code, _ in properties:
        if name not in aliases:
            continue
        data = atoms.arrays[aliases[name]]
        if type_code == "S":
            data = data.astype(str)
        elif type_code == "L":
            data = _parse_logical(data)
        frame[name] = FrameValue(data, is_per_atom=True)
    frame["cell"] = FrameValue(atoms.cell.array)
    frame["pbc"] = FrameValue(atoms.pbc)
    return frame


def _parse_properties(text: str) -> list[_AtomProperty]:
    """The entries of a text such as `species:S:1:pos:R:3`."""
    fields = text.split(":")
    if len(fields) % 3:
        raise ValueError("Properties needs a name, a type and a width for each column")
    names = fields[::3]
    if _SPECIES_NAMES.isdisjoint(names):
        raise ValueError("Properties has no species")
    if _POSITION_NAMES.isdisjoint(names):
        raise ValueError("Properties has no pos")

    properties = []
    for start in range(0, len(fields), 3):
        name, type_code, width = fields[start : start + 3]
        properties.append(_AtomProperty(name, type_code.upper(), int(width)))
    return properties


def _properties_for_ase(properties: list[_AtomProperty], aliases: dict[str, str]) -> str:
    entries = []
    for name, type_code, width in properties:
        # ASE takes any word that it does not know in a logical column for false, so it gets those as text.
        code_for_ase = type_code.replace("L", "S")
        entries.append(f"{aliases.get(name, name)}:{code_for_ase}:{width}")
    return ":".join(entries)


def _check_widths(atom_lines: list[str], width: int) -> None:
    for number, line in enumerate(atom_lines, 1):
        value_count = len(line.split())
        if value_count != width:
            raise ValueError(f"its atom {number} has {value_count} values, where Properties has {width}")


def _parse_cell(structure: dict[str, str]) -> dict[str, Any]:
    """`Lattice` and `pbc` as ASE takes them, if the frame has them."""
    cell = {}
    if "Lattice" in structure:
        words = _split_words(structure["Lattice"])
        if len(words) != 9:
            raise ValueError(f"Lattice needs nine numbers, and has {len(words)}")
        cell["Lattice"] = np.array(words, np.float64).reshape(3, 3).T
    if "pbc" in structure:
        words = _split_words(structure["pbc"])
        if len(words) not in (1, 3):
            raise ValueError(f"pbc needs one or three values, and has {len(words)}")
        cell["pbc"] = np.broadcast_to(_parse_logical(np.array(words)), 3)
    return cell


def _parse_logical(words: Array) -> Array:
    """An array of words such as T and F, as booleans of the same shape."""
    try:
        booleans = [_LOGICAL_WORDS[word.lower()] for word in words.flat]
    except KeyError as error:
        raise ValueError(f"{error} is neither T nor F") from None
    return np.array(booleans, bool).reshape(words.shape)


# The keys


def _parse_keys(comment: str) -> dict[str, str]:
    """The text of each key, without its quotes. A key with no `=` is true.

    `a=1 b="x y" c` gives `{"a": "1", "b": "x y", "c": "T"}`.
    """
    keys = {}
    for written_name, assignment, text in _KEY_AND_VALUE.findall(comment):
        if written_name.lower() in _STRUCTURE_KEYS:
            name = _STRUCTURE_KEYS[written_name.lower()]
        else:
            name = _unquoted(written_name)
        if name in keys and name in _STRUCTURE_KEYS.values():
            raise ValueError(f"it has {name} twice")
        if text.startswith('"') and not re.fullmatch(_QUOTED, text):
            raise ValueError(f"the value of {name} opens a quote that does not close at its end")
        keys[name] = _unquoted(text) if assignment else "T"
    return keys


def _unquoted(text: str) -> str:
    if re.fullmatch(_QUOTED, text):
        return re.sub(r'\\(["\\])', r"\1", text[1:-1])  # Inside, a backslash escapes a quote or itself.
    if re.fullmatch(r"'[^']*'", text):
        return text[1:-1]
    return text


def _parse_value(name: str, text: str) -> FrameValue:
    """A key's value as a number, a boolean or an array of those if it looks like one, and else as text."""
    if text.startswith("_JSON "):
        data = np.array(json.loads(text.removeprefix("_JSON ")))
        if data.dtype.kind not in "bif":
            data = np.array(None)  # No column holds objects, so the reader lists this one as unreadable.
        return FrameValue(data, text=text)

    words = _split_words(text)
    if not words or _ZERO_PADDED.fullmatch(text):  # "007" is a name
        return _text_value(text)
    if all(map(_INTEGER.fullmatch, words)):
        data = np.array(words, np.int64)
    elif all(map(_FLOAT.fullmatch, words)):
        data = np.array(words, np.float64)
    elif _BOOLEAN_WORDS.issuperset(words):
        data = np.array([word in _TRUE_WORDS for word in words])
    else:
        return _text_value(text)

    if len(words) == 1:
        data = data.reshape(())
    elif len(words) == 9 and name in _MATRIX_KEYS:
        data = data.reshape(3, 3).T  # They are written column by column.
    return FrameValue(data, text=text)


def _text_value(text: str) -> FrameValue:
    return FrameValue(np.array(text), text=text)


def _split_words(text: str) -> list[str]:
    """The items of a value such as `1 2 3` or `[1, 2, 3]`."""
    if re.fullmatch(_BRACKETED, text):
        text = text[1:-1]
    return re.findall(r"[^\s,]+", text)
