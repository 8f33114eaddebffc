"""Pictures of events and their distributions. Each function returns a matplotlib `Figure`."""

from importlib.util import find_spec

from jaggraph.core import needs_extra

if find_spec("matplotlib") is None:
    raise ImportError(needs_extra("jaggraph.plot", "plot"))

from jaggraph.plot._distributions import features, sizes
from jaggraph.plot._event import event

__all__ = ["event", "features", "sizes"]
