"""All that the order of events depends on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

ORDER_VERSION = 3

# These say how the events are divided among ranks and windows. If one changes in the middle of an epoch, the
# events that remain can still be found: see `rest.py`. If any other setting changes, they cannot.
DIVISION = ("world", "batch_size", "drop_last", "shuffle_buffer", "order_version", "cut_short", "spread")

# What messages call the settings that are not arguments of the data module
_PHRASES = {
    "files": "the files",
    "text_checksum": "the text of the files",
    "num_events": "the events that pass",
    "fractions": "the val and test fractions",
    "drawn_by": "the weights drawn by",
    "bucketed": "pad.bucket",
    "node_selection": "the nodes kept",
}


@dataclass(frozen=True)
class OrderSettings:
    """With the epoch and the rank, these decide every batch. A checkpoint stores them under these names.

    Attributes:
        world: The number of ranks.
        batch_size: `None` under a node budget.
        drop_last: Whether a single rank, too, leaves out the events that do not fill a batch.
        shuffle_buffer: In events, also where the user left it to us.
        order_version: Earlier versions serve only to find the events that an old checkpoint's run left.
        cut_short: Whether epochs are left unfinished, as by `limit_train_batches`.
        spread: The row groups that are sorted, and so are not read from front to back.
        files: From `describe_files`.
        text_checksum: Of all the bytes of any CSV and XYZ files.
        num_events: Those that pass the cut.
        fractions: Of `val` and `test`, if either is a fraction.
        drawn_by: With `Reweight.sample`, a checksum of the row groups' weights.
        bucketed: The collections by whose length events are batched.
        node_selection: If the events' sizes matter, a checksum of what those depend on.
        training, batch_units, window_units: These follow from the rest and from the files, and are not saved.
    """

    world: int = 1
    batch_size: int | None = None
    drop_last: bool = False
    shuffle_buffer: int = 0
    order_version: int = ORDER_VERSION
    cut_short: bool = False
    spread: list[int] = field(default_factory=list)

    files: str = ""
    text_checksum: str | None = None
    seed: int = 0
    node_budget: int | None = None
    fixed_shapes: bool = False
    mix: dict[str, float] | None = None
    epoch_size: int | None = None
    cut: str | None = None
    explode: list[str] = field(default_factory=list)
    num_events: int = 0
    fractions: list[float] | None = None
    drawn_by: str | None = None
    bucketed: list[str] = field(default_factory=list)
    node_selection: str | None = None

    training: bool = field(default=True, compare=False)
    batch_units: int = field(default=1, compare=False)
    window_units: int = field(default=1, compare=False)  # at most

    @property
    def shuffles(self) -> bool:
        return self.training and self.shuffle_buffer > 0

    @property
    def rotates(self) -> bool:
        """Whether the ranks swap their parts of the lanes in every pass.

        Otherwise a rank would get the same events each time from a lane of one row group.
        """
        return self.shuffles and self.order_version > 1

    @property
    def shifts(self) -> bool:
        """Whether a rank starts each pass at another place in its part.

        Otherwise epochs that are cut short would only ever reach the first rows of row groups.
        """
        return self.shuffles and self.cut_short

    @property
    def batches_per_window(self) -> int:
        return max(self.window_units // self.batch_units, 1)

    def saved(self) -> dict[str, Any]:
        return {setting.name: getattr(self, setting.name) for setting in fields(self) if setting.compare}

    def with_saved(self, saved: Mapping[str, Any]) -> Self:
        """The settings of a checkpoint. What an old one does not tell is taken to be as it is now."""
        return replace(self, **{name: saved[name] for name in self.saved() if name in saved})

    def breaking_changes(self, now: "OrderSettings") -> list[str]:
        """The changes after which the rest of an epoch cannot be found, each such as "seed (1 -> 2)"."""
        before = self.saved()
        after = now.saved()
        names = [name for name in after if before[name] != after[name] and name not in DIVISION]
        if bool(self.shuffle_buffer) != bool(now.shuffle_buffer):
            names.append("shuffle_buffer")
        return [f"{_PHRASES.get(name, name)} ({before[name]} -> {after[name]})" for name in names]
