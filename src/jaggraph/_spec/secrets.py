"""Keeps credentials out of text that is shown or saved."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_PASSWORD = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@")
_QUERY = re.compile(r"""(https?://[^\s?"']*)\?[^\s"']+""")


def without_secrets(text: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """`text` less the passwords and signed queries of its URLs and the values of `storage_options`."""
    text = _QUERY.sub(r"\1", _PASSWORD.sub("", text))
    for value in _strings(storage_options or {}):
        text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "***", text)
    return text


def _strings(options: Mapping[str, Any]) -> Iterator[str]:
    for value in options.values():
        if isinstance(value, Mapping):
            yield from _strings(value)
        elif isinstance(value, str) and value:
            yield value
