"""`hash(a)`. Users split their data by it, so its results must never change."""

import numpy as np
import pyarrow as pa

from jaggraph._expressions.numbers import is_text
from jaggraph._hashing import scrambled
from jaggraph._sources.column import Array


def hashed(values: Array) -> Array:
    """A well-mixed integer from 0 to 2**63 - 1 for each integer or text."""
    flat = values.reshape(-1)
    if is_text(flat):
        keys = _text_keys(flat)
    elif flat.dtype == object:
        # An integer that fits in 64 bits is its own key, and a longer one counts as its digits.
        fits = (flat >= -(2**63)) & (flat < 2**64)
        own = (flat % 2**64).astype(np.uint64).view(np.int64)
        keys = np.where(fits, own, _text_keys(flat.astype(np.dtypes.StringDType())))
    else:
        keys = flat.astype(np.int64)
    hashes: Array = (scrambled(keys) & (2**63 - 1)).reshape(values.shape)
    return hashes


def _text_keys(texts: Array) -> Array:
    """For each text, the sum over its UTF-8 bytes of `scrambled(256 * place + byte)`, modulo 2**64."""
    _, ends, data = pa.array(texts.astype(object), pa.large_string()).buffers()
    offsets = np.frombuffer(ends, np.int64, len(texts) + 1)
    places = np.arange(offsets[-1]) - offsets[:-1].repeat(np.diff(offsets))
    totals = np.append(0, scrambled(256 * places + np.frombuffer(data, np.uint8, offsets[-1])).cumsum())
    return np.diff(totals[offsets])
