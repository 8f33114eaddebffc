"""UUIDs, which files hold as 16 bytes, and people write as text."""

from typing import Any

import numpy as np
import pyarrow as pa

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_DASHES = [8, 12, 16, 20]  # the digits that a dash stands before


def uuid_texts(uuids: Any) -> Any:
    """Arrow UUIDs as text such as `123e4567-e89b-12d3-a456-426614174000`. Nulls stay null."""
    data = np.frombuffer(uuids.buffers()[1] or b"", np.uint8, 16 * len(uuids), 16 * uuids.offset)
    digits = _DIGITS[np.stack([data >> 4, data & 15], axis=1)].reshape(len(uuids), 32)
    letters = np.insert(digits, _DASHES, ord("-"), axis=1)
    null = uuids.is_null().to_numpy(zero_copy_only=False)
    return pa.array(np.ascontiguousarray(letters).view("S36")[:, 0], pa.string(), mask=null)
