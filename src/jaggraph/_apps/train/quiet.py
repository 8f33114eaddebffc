"""Keeps out of the application's output what a user cannot act on."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# A line of Lightning's log is hidden if it contains one of these.
_NOISE = ("Tip: ", "TPU available: False", "to estimate number of stepping batches")
# Matches the modules of lightning and torch, and of their relatives such as torch_geometric.
_LIBRARY_MODULES = r"(lightning|torch)\w*(\.|$)"


def _is_useful(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    return not any(text in message for text in _NOISE)


@contextmanager
def quiet() -> Iterator[None]:
    """Hides Lightning's advertising, its remark on short epochs, and deprecations within it and torch."""
    logging.getLogger("lightning").propagate = False  # Otherwise Hydra prints each of its lines again.
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addFilter(_is_useful)
    try:
        with warnings.catch_warnings():
            for category in (DeprecationWarning, FutureWarning):
                warnings.filterwarnings("ignore", category=category, module=_LIBRARY_MODULES)
            warnings.filterwarnings("ignore", "The number of training batches .* is smaller than the logging")
            yield
    finally:
        logger.removeFilter(_is_useful)
