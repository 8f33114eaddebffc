"""Variable-size events from files as PyTorch Geometric graphs or padded tensors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaggraph._arrays import to_graphs, to_padded
    from jaggraph._batch.fixed import packed
    from jaggraph._datamodule import EventDataModule
    from jaggraph._errors import DataError
    from jaggraph._neighbors import knn_graph, periodic_graph, radius_graph
    from jaggraph._outputs.callback import PredictionWriter
    from jaggraph._settings.public import Edges, Nodes, Pad, Reweight
    from jaggraph._settings.source import Join, Source

__all__ = [
    "DataError",
    "Edges",
    "EventDataModule",
    "Join",
    "Nodes",
    "Pad",
    "PredictionWriter",
    "Reweight",
    "Source",
    "knn_graph",
    "packed",
    "periodic_graph",
    "radius_graph",
    "to_graphs",
    "to_padded",
]

# Names load on first use, so that `jaggraph inspect` does not wait for torch and Lightning.
_HOMES = {
    "DataError": "_errors",
    "Edges": "_settings.public",
    "EventDataModule": "_datamodule",
    "Join": "_settings.source",
    "Nodes": "_settings.public",
    "Pad": "_settings.public",
    "PredictionWriter": "_outputs.callback",
    "Reweight": "_settings.public",
    "Source": "_settings.source",
    "knn_graph": "_neighbors",
    "packed": "_batch.fixed",
    "periodic_graph": "_neighbors",
    "radius_graph": "_neighbors",
    "to_graphs": "_arrays",
    "to_padded": "_arrays",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("models", "plot"):
            return import_module(f"jaggraph.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'jaggraph' has no attribute {name!r}")
        return getattr(import_module(f"jaggraph.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "models", "plot"]
