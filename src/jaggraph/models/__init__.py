"""Small reference networks, and one LightningModule that trains any of them on any batch."""

from jaggraph.models._graph import DeepSets, DynamicEdgeConv, EdgeConvNet
from jaggraph.models._module import EventModel
from jaggraph.models._padded import GRU, Transformer

__all__ = ["GRU", "DeepSets", "DynamicEdgeConv", "EdgeConvNet", "EventModel", "Transformer"]
