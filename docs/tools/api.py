"""Writes docs/api.md from the docstrings, as plain Markdown that also reads well on a git host."""

import re
import textwrap

import griffe

from docs.tools import ROOT

PAGE = ROOT / "docs/api.md"
START = "<!-- From here on, `python -m docs.tools api` writes this page from the docstrings. -->\n"

# The methods that users call. The others are hooks that Lightning and torch call.
MEMBERS = {
    "EventDataModule": [
        "preview",
        "train_dataloader",
        "events",
        "to_batch",
        "describe",
        "cutflow",
        "unscale",
        "num_features",
        "feature_names",
        "batch_size",
        "load_from_checkpoint",
        "transfer_batch_to_device",
    ],
    "EventModel": ["for_data", "forward", "predict_step"],
}
FIRST = ["EventDataModule", "Source", "Join", "Nodes", "Edges", "Pad", "Reweight", "PredictionWriter"]
FIRST += ["EventModel", "to_graphs", "to_padded", "knn_graph", "radius_graph", "periodic_graph", "packed"]


def write():
    PAGE.write_text(page())


def page():
    """The page's own opening, and then every public name."""
    package = griffe.load("jaggraph", search_paths=[ROOT / "src"], docstring_parser="google")
    parts = [PAGE.read_text().partition(START)[0] + START.strip()]
    for module in (package, package["models"], package["plot"]):
        parts.append(f"## `{module.path}`")
        for name in sorted(module.exports, key=lambda name: [*FIRST, name].index(name)):
            item = module[name].final_target
            parts += _entry(item, f"### `{name}`", name)
            for member in MEMBERS.get(name, ["forward"]):
                if member in item.members and item[member].docstring:
                    parts += _entry(item[member], f"#### `{name}.{member}`", member)
    return "\n\n".join(parts) + "\n"


def _entry(item, heading, name):
    parts = [heading]
    if call := _call(item, name):
        parts.append(f"```py\n{call}\n```")
    if item.docstring is None:
        raise ValueError(f"{item.path} is public, so it needs a docstring")
    # A docstring may describe several arguments at once, as in "train, val: ...", which Griffe cannot parse.
    text, *sections = re.split(r"^(Args|Attributes|Returns|Raises):\n", item.docstring.value, flags=re.M)
    parts.append(text.strip())
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        body, *after = re.split(r"\n\n(?=\S)", body, maxsplit=1)
        rows = [" ".join(row.split()) for row in re.split(r"^ {4}(?=\S)", body, flags=re.M)[1:]]
        if title in ("Args", "Attributes"):
            parts.append("\n".join(map(_row, rows)))
        else:
            parts.append(f"**{title}:** {' '.join(rows)}")
        parts += [each.strip() for each in after]
    return parts


def _row(text):
    names, meaning = text.split(": ", 1)
    return f"- **`{names.replace(', ', '`, `')}`:** {meaning}"


def _call(item, name):
    """How to call a function or class, with its defaults. Properties and errors give `None`."""
    if item.is_attribute:
        return None
    if item.is_class and "__init__" not in item.members:  # settings, whose fields are their arguments
        fields = [
            _argument(key, each.value)
            for key, each in item.members.items()
            if each.is_attribute and not each.is_special
        ]
        return _wrapped(name, ["*", *fields]) if fields else None
    arguments = []
    for each in item.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value, "")
        if each.kind.value == "keyword-only" and not any(text.startswith("*") for text in arguments):
            arguments.append("*")
        if each.name not in ("self", "cls", "unknown"):  # The last is there only to be refused.
            arguments.append(stars + each.name if stars else _argument(each.name, each.default))
    return _wrapped(name, arguments)


def _argument(name, default):
    return name if default is None else f"{name}={default}".replace("'", '"')


def _wrapped(name, arguments):
    if len(line := f"{name}({', '.join(arguments)})") <= 80:
        return line
    lines = textwrap.indent(textwrap.fill(", ".join(arguments), 76), "    ")
    return f"{name}(\n{lines}\n)"
