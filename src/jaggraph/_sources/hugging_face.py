"""The folders that Hugging Face's `save_to_disk` writes."""

import json
import re
from collections import Counter
from posixpath import basename, dirname, join
from typing import Any

from jaggraph._sources.listing import Listing
from jaggraph._sources.remote import ask

# `map` leaves its results in the folder, and an earlier save may have left more shards.
_LEFTOVER = re.compile(r"cache-.*\.arrow|data-\d+-of-\d+\.arrow|tmp\w{8}")


def saved_files(fs: Any, files: Listing) -> Listing:
    """`files`, less what a saved `Dataset` does not count as its own. They may come from one split only."""
    folders = sorted(
        {dirname(path) for path in files if basename(path) == "state.json" or path.endswith(".arrow")}
    )
    for parent, count in Counter(map(dirname, folders)).items():
        if count > 1:
            _refuse_splits(fs, parent)
    own: dict[str, list[str]] = {}
    for folder in folders:
        if listed := _json(fs, join(folder, "state.json"), "_data_files"):
            own[folder] = [join(folder, each["filename"]) for each in listed]
            for path in own[folder]:
                if path not in files and not ask(fs, "exists", path):
                    raise ValueError(
                        f"state.json lists {path}, which is missing. Copy or save the folder again."
                    )
    return {
        path: info
        for path, info in files.items()
        if path in own.get(dirname(path), [path]) or not _LEFTOVER.fullmatch(basename(path))
    }


def _refuse_splits(fs: Any, folder: str) -> None:
    if splits := _json(fs, join(folder, "dataset_dict.json"), "splits"):
        raise ValueError(
            f"{folder} is a Hugging Face DatasetDict with the splits {', '.join(splits)}. "
            f'Name the folder of one, such as "{join(folder, splits[0])}", or list several.'
        )


def _json(fs: Any, path: str, key: str) -> Any:
    """The value of `key` in a JSON file; `None` if there is no such file or key."""
    try:
        content = json.loads(ask(fs, "cat_file", path))
    except FileNotFoundError:
        return None
    return content.get(key) if isinstance(content, dict) else None
