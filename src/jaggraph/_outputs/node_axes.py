"""Refuses a dense output that has an axis of nodes which the writer was not told of.

In a dense batch, `[B, L]` and `[B, C]` look alike. If the first were taken for the second, the file would
keep the padding and the batch's order of the nodes, and nothing would show it.

The rule is that with `per_node` unset, an axis as long as `L` in the first batch is an error. It misses an
axis with a class token, an output that was forgotten in `per_node`, and pairs that were named in `per_node`.
So each axis is also compared from batch to batch, and is an error if it grows and shrinks with `L`. An output
in `per_node` may have further axes of any fixed size, even a `length` that was set.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule

from jaggraph._outputs.outputs import ListedOutputs, OutputNames, outputs_by_name
from jaggraph.core import BatchView, Recipe


class OutputAxis(NamedTuple):
    """An axis of an output, and the collection whose padded length it is compared with."""

    output: str
    axis: int
    collection: str


class AxisSize(NamedTuple):
    """The `width` of an axis in some batch, and that batch's padded `length`, `L`."""

    width: int
    length: int


SizesSeen = dict[OutputAxis, set[AxisSize]]


class NodeAxisCheck:
    """Compares the axes that the writer would store as they are with the padded length `L`.

    Args:
        per_node: The writer's argument, as it was given.

    Attributes:
        sizes_seen: The sizes that each axis has had so far.
    """

    def __init__(
        self, model: LightningModule, recipe: Recipe, listed: ListedOutputs, per_node: OutputNames | None
    ) -> None:
        self._pads = recipe.pads
        self._listed = listed
        self._per_node = per_node
        self._is_first_batch = True
        self.sizes_seen: SizesSeen = defaultdict(set)

        # `EventModel.predict_step` gives only outputs of its target's kind, whatever their width.
        self._is_reference_model = getattr(model.predict_step, "__module__", "").startswith(
            "jaggraph.models."
        )
        has_only_event_outputs = self._is_reference_model and not (
            model.hparams["per_node"] or model.hparams["per_edge"]
        )
        declares_no_nodes = per_node is not None and not listed.per_node
        self._is_needed = bool(recipe.pads) and not has_only_event_outputs and not declares_no_nodes

    def add(self, outputs: Any, view: BatchView) -> None:
        """Takes note of one batch's outputs, and raises if they show an axis of nodes."""
        if not self._is_needed:
            return
        for name, output in outputs_by_name(outputs).items():
            for collection in self._pads:
                length = view.nodes(collection)["mask"].shape[1]
                for axis in self._undeclared_axes(name, output.ndim):
                    size = AxisSize(output.shape[axis], length)
                    self.sizes_seen[OutputAxis(name, axis, collection)].add(size)
        if self._is_first_batch:
            self._is_first_batch = False
            self._check_first_batch()
        self._check_none_follows_length()

    def is_waiting(self) -> bool:
        """Whether an axis is in doubt until a batch of another `L` comes. No file may appear till then."""
        return bool(self._axes_in_doubt())

    def finish(self, sizes_of_ranks: Iterable[SizesSeen]) -> None:
        """Judges the `sizes_seen` of all ranks. An axis that is still in doubt is an error."""
        for sizes_seen in sizes_of_ranks:
            for axis, sizes in sizes_seen.items():
                self.sizes_seen[axis] |= sizes
        self._check_none_follows_length()
        in_doubt = self._axes_in_doubt()
        if in_doubt:
            raise self._as_long_error(min(in_doubt))
        for axis in filter(self._is_square, self._axes_as_long_as_length()):
            warnings.warn(
                f'PredictionWriter: axis {axis.axis} of the output "{axis.output}" is written as it is, '
                f"though it is as long as the padded length. {self._advice_on_pairs(axis)}",
                stacklevel=1,
            )

    def _is_square(self, axis: OutputAxis) -> bool:
        """Whether it is a further axis of an output in `per_node`, compared with that output's own nodes."""
        listed = self._listed
        return listed.per_node.get(axis.output) == axis.collection and axis.output not in listed.per_pair

    def _undeclared_axes(self, name: str, ndim: int) -> range:
        """The axes of an output after the events' axis, and after those that are declared to be nodes."""
        if name in self._listed.per_edge:
            return range(0)
        if name not in self._listed.per_node:
            return range(1, ndim)
        if self._is_reference_model:
            return range(0)
        if name in self._listed.per_pair:
            return range(3, ndim)
        return range(2, ndim)

    def _check_first_batch(self) -> None:
        is_declared = self._per_node is not None and not self._is_reference_model
        for axis in self._axes_as_long_as_length():
            if not is_declared and not self._is_listed(axis):
                raise self._as_long_error(axis)

    def _check_none_follows_length(self) -> None:
        for axis, sizes in self.sizes_seen.items():
            # A class token makes the axis longer than `L`, but always by as much.
            excesses = {size.width - size.length for size in sizes}
            if len(sizes) > 1 and len(excesses) == 1:
                raise self._error(axis, "follows the padded length from batch to batch")

    def _axes_as_long_as_length(self) -> list[OutputAxis]:
        """The axes that have been as long as `L` in every batch."""
        return [
            axis
            for axis, sizes in self.sizes_seen.items()
            if all(size.width == size.length for size in sizes)
        ]

    def _axes_in_doubt(self) -> list[OutputAxis]:
        """The axes that may be nodes or a coincidence, and that a batch of another `L` would tell apart."""
        in_doubt = []
        for axis in self._axes_as_long_as_length():
            is_declared_no_nodes = not self._per_node and not self._is_listed(axis)
            if not is_declared_no_nodes and not self._has_fixed_length(axis):
                in_doubt.append(axis)
        return in_doubt

    def _is_listed(self, axis: OutputAxis) -> bool:
        return axis.output in self._listed.per_node

    def _has_fixed_length(self, axis: OutputAxis) -> bool:
        return self._pads[axis.collection].length is not None

    def _error(self, axis: OutputAxis, finding: str) -> ValueError:
        problem = f'PredictionWriter: axis {axis.axis} of the output "{axis.output}" {finding}'
        if self._is_listed(axis):
            return ValueError(
                f"{problem}, and would keep its padding and the batch's order. {self._advice_on_pairs(axis)} "
                "If the size is a coincidence, give pad a length."
            )
        if len(self._pads) > 1:
            declaration = f'{{"{axis.output}": "{axis.collection}"}}'
        else:
            declaration = f'["{axis.output}"]'
        # `per_node=[]` is no way out for someone who has other outputs in it.
        otherwise = "make each column an output" if self._per_node else "pass per_node=[]"
        return ValueError(
            f"{problem}. If it has a value for each node, return it as [B, L, ...] and pass "
            f"per_node={declaration}, which drops the padding and restores the file's order; for each edge, "
            f"per_edge. If the size is a coincidence, {otherwise}."
        )

    def _advice_on_pairs(self, axis: OutputAxis) -> str:
        declaration = f'["{axis.output}"]'
        if len(self._pads) > 1:
            first = self._listed.per_node[axis.output]
            declaration = f'{{"{axis.output}": ("{first}", "{axis.collection}")}}'
        return (
            "If it has a value for each pair of nodes, return those as its axes 1 and 2, and name it in "
            f"per_pair and not in per_node: per_pair={declaration}."
        )

    def _as_long_error(self, axis: OutputAxis) -> ValueError:
        (size,) = self.sizes_seen[axis]
        return self._error(axis, f"is as long as the padded length, {size.length}")
