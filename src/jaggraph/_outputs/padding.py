"""Finds dense outputs with a value for each node that would be written as if they had one for each event.

Both kinds begin with the number of events. They differ in whether another axis grows with the padded length.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from jaggraph._batch.assembly import assemble
from jaggraph._batch.view import BatchView
from jaggraph._outputs.extra_step import extra_step
from jaggraph._outputs.outputs import Lists, Names, by_name
from jaggraph._prepare.flat import Pool
from jaggraph._prepare.program import Fitted
from jaggraph._splits.split import Split

_TRIAL_ROWS = 8
Axis = tuple[str, int, str]  # an output, one of its axes, and the collection that it is compared with
Seen = dict[Axis, set[tuple[int, int]]]  # the pairs of the axis's width and `L` that batches have had


class PaddingCheck:
    """Compares the outputs that are not in `lists` with the padded length `L`, batch by batch.

    An axis that follows `L` as it changes is an error. If `L` cannot change, an axis as long as `L` may be
    either kind, and is an error only with `ask`. The further axes of a list are compared too, and are an
    error in either case, unless they are `known` to be no nodes.
    """

    def __init__(self, split: Split, lists: Lists, ask: bool, known: bool = False) -> None:
        self._split, self._lists, self._ask, self._known = split, lists, ask, known
        self.seen: Seen = defaultdict(set)

    def note(self, outputs: Any, batch: Any) -> None:
        recipe = self._split.recipe
        for name, output in by_name(outputs).items():
            listed = name in self._lists.per_node
            if (listed and self._known) or name in self._lists.per_edge:
                continue
            for collection in recipe.pads:
                length = BatchView.of(batch).nodes(collection)["mask"].shape[1]
                for axis in range(1 + listed + (name in self._lists.per_pair), output.ndim):
                    self.seen[name, axis, collection].add((output.shape[axis], length))
        self._judge()

    def merge(self, ranks: Iterable[Seen]) -> None:
        for seen in ranks:
            for key, pairs in seen.items():
                self.seen[key] |= pairs
        self._judge()

    def finish(self, trainer: Trainer, fitted: Fitted) -> None:
        """Where all batches had one `L` and an axis was as long, tries the model on a longer one."""
        doubtful = self._doubtful()
        pads = self._split.recipe.pads
        longer = {key[2]: length + 1 for key, length in doubtful.items() if not pads[key[2]].length}
        if not longer:
            return
        try:
            outputs, batch = extra_step(trainer, _padded_to(self._split, fitted, longer))
        except Exception:  # The model takes no other length, so `L` is as good as fixed.
            for key in sorted(filter(self._asks, doubtful)):
                raise self._error(key, f"is as long as the padded length, {doubtful[key]}") from None
        else:
            self.note(outputs, batch)

    def is_unsure(self) -> bool:
        """Whether `finish` may yet find an error."""
        return any(not self._split.recipe.pads[key[2]].length for key in self._doubtful())

    def _asks(self, key: Axis) -> bool:
        return self._ask or key[0] in self._lists.per_node

    def _doubtful(self) -> dict[Axis, int]:
        """The axes that have had one width, which was `L`."""
        once = {key: min(pairs) for key, pairs in self.seen.items() if len(pairs) == 1}
        return {key: length for key, (width, length) in once.items() if width == length}

    def _judge(self) -> None:
        for key, pairs in self.seen.items():
            # A class token makes the axis longer than `L`, but always by as much.
            if len(pairs) > 1 and len({width - length for width, length in pairs}) == 1:
                raise self._error(key, "follows the padded length from batch to batch")
        for key, length in self._doubtful().items():
            if self._asks(key) and self._split.recipe.pads[key[2]].length:
                raise self._error(key, f"is as long as the padded length, {length}")

    def _error(self, key: Axis, finding: str) -> ValueError:
        name, axis, collection = key
        argument = f'{{"{name}": "{collection}"}}' if len(self._split.recipe.nodes) > 1 else f'["{name}"]'
        if name in self._lists.per_node:
            return ValueError(
                f'PredictionWriter: axis {axis} of the output "{name}" {finding}, and would keep its padding '
                "and the batch's order. If it is [B, L, L, ...] for the pairs of one collection, name it in "
                "per_pair and not in per_node. If that axis is no nodes, make each column an output."
            )
        return ValueError(
            f'PredictionWriter: axis {axis} of the output "{name}" {finding}. If it has a value for each '
            f"node, return it as [B, L, ...] and pass per_node={argument}, which drops the padding and "
            "restores the file's order; for each edge, per_edge. If no output has, pass per_node=[]."
        )


def _padded_to(split: Split, fitted: Fitted, lengths: Mapping[str, int]) -> Any:
    """A batch of the split's first events, with those collections padded to at least those lengths."""
    numbers = range(len(split.dataset))
    flats = (flat for number in numbers for flat in split.flats(number, split.program, fitted, _TRIAL_ROWS))
    with closing(flats):
        flat = next(filter(len, flats))
    pads, program = dict(split.recipe.pads), copy.copy(split.program)
    for name, length in lengths.items():
        pads[name] = pads[name].model_copy(update={"length": length})
    program.recipe = replace(split.recipe, pads=pads)
    return assemble(Pool.of([flat]).take([np.arange(len(flat))])[0], program)


def padding_check(
    model: LightningModule, split: Split, lists: Lists, given: Names | None
) -> PaddingCheck | None:
    """The check for a writer whose `per_node` is `given`; `None` if its outputs are known to need none."""
    if not split.recipe.pads or (given is not None and not lists.per_node):
        return None
    # `EventModel.predict_step` gives only outputs of its target's kind, whatever their width.
    if getattr(model.predict_step, "__module__", "").startswith("jaggraph.models."):
        listed = model.hparams["per_node"] or model.hparams["per_edge"]
        return PaddingCheck(split, lists, ask=True, known=True) if listed else None
    return PaddingCheck(split, lists, ask=given is None)
