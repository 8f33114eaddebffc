"""One frame of an extended XYZ file. We read its line of keys, and ASE reads its atoms.

ASE's own reading of that line loses the key after an empty value or an apostrophe, and the text of a value
that looks like a number.
"""

import io
import json
import re
from typing import Any, NamedTuple

import numpy as np
from ase.io import extxyz

from jaggraph._offsets import Array

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_BRACKETS = r"\[(?:[^\[\]]|\[[^\[\]]*\])*\]|\{[^{}]*\}"
_VALUE = rf"""(?:{_QUOTED}|'[^'=]*'|{_BRACKETS})(?=,?\s|,?$)|\S+"""
# After a space, what follows `=` is the next key if it has an `=` of its own, as in `note= pbc="F F F"`.
_PAIR = re.compile(rf"""({_QUOTED}|[^\s=]+)(\s*=(?:\s+(?![^\s="']+=))?({_VALUE})?)?,?""")
_INTEGER = re.compile(r"[-+]?\d{1,18}")
_PADDED = re.compile(r"0\d+")
_FLOAT = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|inf|Inf|INF|Infinity|nan|NaN|NAN)")
_BOOLEANS = dict.fromkeys(["T", "true", "True", "TRUE"], True) | dict.fromkeys(
    ["F", "false", "False", "FALSE"], False
)
_LOGICAL = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
_STRUCTURE = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc"}  # whose case does not matter
_MATRICES = ("stress", "virial")
_SPECIES, _POSITIONS = {"species", "symbols", "Z", "numbers"}, {"pos", "positions"}


class Value(NamedTuple):
    """A frame's value of one column. A key also has its `text`, in case it is text in another frame."""

    data: Array
    of_atoms: bool = False
    text: str | None = None


Frame = dict[str, Value]


def read_frame(lines: list[str]) -> Frame:
    """The columns of a frame, given its lines."""
    count = int(lines[0])
    comment = lines[1].strip()
    has_keys = "=" in comment and len(lines) == 2 + count  # The dialect with VEC lines has a plain comment.
    keys = _keys(comment) if has_keys else {}
    structure = {name: keys.pop(name) for name in _STRUCTURE.values() if name in keys}
    properties = _properties(structure.get("Properties", "species:S:1:pos:R:3"))
    if "Properties" in structure:
        _check_widths(lines[2:], sum(width for _, _, width in properties))

    # ASE would rename some columns of the atoms, so it gets other names for them.
    own = {name: f"own{place}_" for place, (name, _, _) in enumerate(properties)}
    own = {name: alias for name, alias in own.items() if name not in _SPECIES | _POSITIONS}
    # ASE takes any word that it does not know in a logical column for false, so it gets those as text.
    fields = (f"{own.get(name, name)}:{kind.replace('L', 'S')}:{width}" for name, kind, width in properties)
    shown = _cell(structure) | {"Properties": ":".join(fields)}
    atoms = next(extxyz.read_xyz(io.StringIO("".join(lines)), 0, lambda _: shown))

    frame = {"numbers": Value(atoms.numbers, True), "positions": Value(atoms.positions, True)}
    for name, kind, _ in properties:
        if name in own:
            data = atoms.arrays[own[name]]
            if kind == "S":
                data = data.astype(str)
            elif kind == "L":
                data = _logical(data)
            frame[name] = Value(data, of_atoms=True)
    frame |= {"cell": Value(atoms.cell.array), "pbc": Value(atoms.pbc)}
    of_frame = {name: _value(name, text) for name, text in keys.items()}
    if not has_keys and (comment or len(lines) > 2 + count):
        of_frame["comment"] = Value(np.array(comment), text=comment)
    # A key of the frame may have the name of one of the atoms, as `charge` often does.
    return frame | {f"info.{name}" if name in frame else name: value for name, value in of_frame.items()}


def _keys(line: str) -> dict[str, str]:
    """The text of each key, without its quotes. A key with no value is true."""
    keys = {}
    for name, assignment, text in _PAIR.findall(line):
        name = _STRUCTURE.get(name.lower()) or _unquoted(name)
        if name in keys and name in _STRUCTURE.values():
            raise ValueError(f"it has {name} twice")
        if text.startswith('"') and not re.fullmatch(_QUOTED, text):
            raise ValueError(f"the value of {name} opens a quote that does not close at its end")
        keys[name] = _unquoted(text) if assignment else "T"
    return keys


def _unquoted(text: str) -> str:
    if re.fullmatch(_QUOTED, text):
        return re.sub(r'\\(["\\])', r"\1", text[1:-1])
    return text[1:-1] if re.fullmatch(r"'[^']*'", text) else text


def _words(text: str) -> list[str]:
    """The items of a value such as `1 2 3` or `[1, 2, 3]`."""
    inside = text[1:-1] if re.fullmatch(_BRACKETS, text) else text
    return re.findall(r"[^\s,]+", inside)


def _value(name: str, text: str) -> Value:
    words = _words(text)
    if text.startswith("_JSON "):
        data = np.array(json.loads(text.removeprefix("_JSON ")))
        return Value(data if data.dtype.kind in "bif" else np.array(None), text=text)
    if not words or _PADDED.fullmatch(text):  # "007" is a name
        return Value(np.array(text), text=text)
    if all(map(_INTEGER.fullmatch, words)):
        data = np.array(words, np.int64)
    elif all(map(_FLOAT.fullmatch, words)):
        data = np.array(words, np.float64)
    elif all(word in _BOOLEANS for word in words):
        data = np.array([_BOOLEANS[word] for word in words])
    else:
        return Value(np.array(text), text=text)
    if name in _MATRICES and len(data) == 9:
        data = data.reshape(3, 3).T  # They are written column by column.
    return Value(data.reshape(()) if data.shape == (1,) else data, text=text)


def _cell(structure: dict[str, str]) -> dict[str, Any]:
    """`Lattice` and `pbc` as ASE takes them."""
    shown = {}
    if "Lattice" in structure:
        words = _words(structure["Lattice"])
        if len(words) != 9:
            raise ValueError(f"Lattice needs nine numbers, and has {len(words)}")
        shown["Lattice"] = np.array(words, np.float64).reshape(3, 3).T
    if "pbc" in structure:
        words = _words(structure["pbc"])
        if len(words) not in (1, 3):
            raise ValueError(f"pbc needs one or three values, and has {len(words)}")
        shown["pbc"] = np.broadcast_to(_logical(np.array(words)), 3)
    return shown


def _properties(text: str) -> list[tuple[str, str, int]]:
    """The name, type and width of each column of the atoms."""
    fields = text.split(":")
    if len(fields) % 3:
        raise ValueError("Properties needs a name, a type and a width for each column")
    names = fields[::3]
    for needed, name in ((_SPECIES, "species"), (_POSITIONS, "pos")):
        if needed.isdisjoint(names):
            raise ValueError(f"Properties has no {name}")
    return list(zip(names, map(str.upper, fields[1::3]), map(int, fields[2::3]), strict=True))


def _check_widths(lines: list[str], width: int) -> None:
    for number, line in enumerate(lines, 1):
        if (values := len(line.split())) != width:
            raise ValueError(f"its atom {number} has {values} values, where Properties has {width}")


def _logical(words: Array) -> Array:
    try:
        return np.array([_LOGICAL[word.lower()] for word in words.flat], bool).reshape(words.shape)
    except KeyError as error:
        raise ValueError(f"{error} is neither T nor F") from None
