"""Draws the steps from a file to the model, with the settings of each and the places of users' functions."""

from typing import NamedTuple

import matplotlib.pyplot as plt
from matplotlib.patches import FancyBboxPatch


class Step(NamedTuple):
    """A step of jaggraph's, and its settings, a line at a time."""

    title: str
    settings: list[str]


class Function(NamedTuple):
    """A place for a user's function."""

    argument: str
    purpose: str


STEPS = [
    Step("Read the files", ["train  val  test  predict  storage_options", "in Source: files  csv"]),
    Function("reader  (in Source)", "one file → its events"),
    Step("Make events from tables", ["in Source: group_by  join  define"]),
    Function("transform", "many events → new columns.\nThe setting columns says which columns it gets."),
    Step("Choose the events", ["define  explode  cut"]),
    Step("Choose the nodes", ["in nodes: cut  sort_by  limit  keep"]),
    Step(
        "Compute the tensors",
        ["event  standardize  missing  reweight  cache", "in nodes: x  pos  extra  standardize"],
    ),
    Step(
        "Shuffle, and divide\ninto batches",
        [
            "batch_size  node_budget  drop_last  separate_groups",
            "shuffle_buffer  seed  mix  epoch_size  if_changed",
        ],
    ),
    Step("Lay out the batch", ["pad  (without it, a PyG Batch)"]),
    Function("augment", "a training batch → a changed batch"),
    Step("Find the edges", ["edges"]),
    Function("graph_transform", "one graph → a changed graph"),
    Step("Fix the shapes", ["fixed_shapes"]),
    Function("batch_transform", "the batch → whatever your model takes"),
    Step("Move to the device", ["in edges: on_device"]),
]
BESIDE_ALL_BUT_THE_LAST = "num_workers  (background processes)"

_OURS = "#d4e6f6"
_YOURS = "#ffdfb8"
_BOX_LEFT = 0.9
_BOX_WIDTH = 3.0
_BOX_HEIGHT = 0.72
_MIDDLE = _BOX_LEFT + _BOX_WIDTH / 2
_TEXT_LEFT = 4.2


def figure():
    """Step number `n` is drawn at the height `n`, counted from 1, between the files and the model."""
    last = len(STEPS)
    drawing, ax = plt.subplots(figsize=(8.6, 9.6))
    ax.set(position=(0, 0, 1, 1), xlim=(0, 9.6), ylim=(last + 1.5, -0.6))
    ax.set_axis_off()

    ax.text(_MIDDLE, 0, "Your files", ha="center", va="center", weight="bold", size=12)
    ax.text(_TEXT_LEFT, 0, "The settings of each step", va="center", weight="bold", size=12)
    for height, step in enumerate(STEPS, 1):
        _arrow_down_to(ax, height)
        if isinstance(step, Function):
            _box(ax, height, step.argument, _YOURS, family="monospace")
            text = f"Your function: {step.purpose}"
            ax.text(_TEXT_LEFT, height, text, va="center", style="italic", color="#8a4b00")
        else:
            _box(ax, height, step.title, _OURS, weight="bold")
            ax.text(_TEXT_LEFT, height, "\n".join(step.settings), va="center", family="monospace")
    _arrow_down_to(ax, last + 1)
    ax.text(_MIDDLE, last + 1, "Your model", ha="center", va="center", weight="bold", size=12)

    top = 1 - _BOX_HEIGHT / 2
    bottom = last - 1 + _BOX_HEIGHT / 2
    ax.plot([0.75, 0.6, 0.6, 0.75], [top, top, bottom, bottom], color="0.4", lw=1)
    ax.text(
        0.35, last / 2, BESIDE_ALL_BUT_THE_LAST, rotation=90, ha="center", va="center", family="monospace"
    )
    return drawing


def _box(ax, height, text, color, **font):
    corner = (_BOX_LEFT, height - _BOX_HEIGHT / 2)
    style = "round,pad=0,rounding_size=0.1"
    ax.add_patch(FancyBboxPatch(corner, _BOX_WIDTH, _BOX_HEIGHT, style, fc=color, ec="0.5"))
    ax.text(_MIDDLE, height, text, ha="center", va="center", **font)


def _arrow_down_to(ax, height):
    start = (_MIDDLE, height - 1 + _BOX_HEIGHT / 2)
    end = (_MIDDLE, height - _BOX_HEIGHT / 2)
    arrow = {"arrowstyle": "-|>", "color": "0.3", "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", end, start, arrowprops=arrow)
