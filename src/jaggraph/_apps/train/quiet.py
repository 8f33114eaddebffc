"""Keeps out of the application's output what a user cannot act on."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_NOISE = ("Tip: ", "TPU available: False", "to estimate number of stepping batches")


def _is_useful(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in _NOISE)


@contextmanager
def quiet() -> Iterator[None]:
    """Hides Lightning's advertising, and deprecations within Lightning and torch. Others still show."""
    logging.getLogger("lightning").propagate = False  # or Hydra prints each of its lines again
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addFilter(_is_useful)
    try:
        with warnings.catch_warnings():
            for category in (DeprecationWarning, FutureWarning):
                warnings.filterwarnings("ignore", category=category, module=r"(lightning|torch)\w*(\.|$)")
            yield
    finally:
        logger.removeFilter(_is_useful)
