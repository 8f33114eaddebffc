"""The short forms of `nodes` and `pad`, and what they stand for."""

from typing import Any

from jaggraph._settings.public import Nodes, plain


def long_nodes(given: Any) -> Any:
    """`["px", "py"]` stands for `{"x": ["px", "py"]}`, also as the value of a named collection."""
    nodes = plain(given)
    if isinstance(nodes, str | list):
        return {"x": nodes}
    # A lone key with a list, such as "y" or "features", is more likely a mistake than a collection's name.
    has_collections = isinstance(nodes, dict) and any(isinstance(value, dict) for value in nodes.values())
    if has_collections and not nodes.keys() & Nodes.model_fields.keys():
        return {
            name: long_nodes(value) if isinstance(value, list) else value for name, value in nodes.items()
        }
    return nodes


def long_pad(given: Any) -> Any:
    """`True` stands for `{}`, `False` for no padding, and `100` for `{"length": 100}`."""
    pad = plain(given)
    if isinstance(pad, bool):
        return {} if pad else None
    return {"length": pad} if isinstance(pad, int) else pad


LONG_FORMS = {"nodes": long_nodes, "pad": long_pad}  # by argument
