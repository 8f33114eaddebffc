"""The readers of the file formats, and those that group, join and define on top of other readers.

The core imports from this module only, and knows a reader only by the protocol in `_dataset/reader.py`.

    opening         from paths and `Source`s to a `Dataset`. Begin here.
    parquet, root, hdf5, ipc, csv, xyz      a reader each. `_files/formats.py` has their table.
    derived         what the readers that are made from other readers share
    grouping        `Source.group_by`, with `keys` and `key_index`
    gathering       brings a key's rows together for that, with `row_sorting`
    joining         `Source.join`, with `pairing` and `side_table`
    defining        `Source.define`
    whole_columns   columns in the types that their writer gave them, for `jaggraph convert`
"""

from jaggraph._formats.joining import SharedTables
from jaggraph._formats.opening import SourceFiles, event_files, open_dataset

__all__ = ["SharedTables", "SourceFiles", "event_files", "open_dataset"]
