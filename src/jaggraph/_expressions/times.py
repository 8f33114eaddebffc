"""Dates and times that are written as text, in the forms of ISO 8601."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

DATE = r"^\d{4}-\d\d-\d\d$"
ZONE = r"[T ]\d\d.*(Z|[-+]\d\d(:?\d\d)?)$"
UTC = pa.timestamp("ns", "UTC")


def iso_times(texts: Any) -> Any:
    """Arrow text such as `2024-06-01` or `2024-06-01T09:45+02` as times. No time zone means UTC.

    Raises `pyarrow.ArrowInvalid` for any other text, and for a year outside 1678 to 2261.
    """
    # Arrow wants a zone in every value or in none, so the two kinds are read apart.
    has_zone = pc.match_substring_regex(texts, ZONE)
    with_zone = pc.if_else(has_zone, texts, None).cast(UTC)
    without_zone = pc.if_else(has_zone, None, texts).cast(pa.timestamp("ns"))
    return pc.coalesce(with_zone, without_zone.cast(UTC))
