"""The reader of a file with a JSON object on each line, which is an event. pyarrow finds the types."""

import pyarrow as pa
import pyarrow.json

from jaggraph._dataset.reader import ReadOptions, Wanted, naming
from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._formats.converted import ConvertedReader, unpacking
from jaggraph._settings.tables import Table

_BLOCK_BYTES = 64 << 20  # No event may be longer.


class JsonLinesReader(ConvertedReader):
    def _events(self, file: File, wanted: Wanted, options: ReadOptions) -> Table:
        # pyarrow's threads would not survive the fork of a worker.
        how = pyarrow.json.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES)
        with naming(file), unpacking(file) as stream:
            try:
                return Table(pyarrow.json.read_json(stream, how))
            except pa.ArrowInvalid as error:
                raise DataError(
                    f"{file.name} cannot be read as JSON lines, with an object for each event and one type "
                    f"for each key: {error}. For other JSON, pass Source(files, reader=...) a function that "
                    "loads it."
                ) from None
