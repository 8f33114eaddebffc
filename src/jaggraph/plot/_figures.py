"""Makes the figures and axes that the plots draw on."""

import math

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# These are in inches. The margins leave room for the legend and the title.
_PANEL_WIDTH = 2.9
_PANEL_HEIGHT = 2.2
_SIDE_MARGIN = 1.2
_TOP_MARGIN = 0.4


def new_axes() -> Axes:
    """The only axes of a new figure."""
    _, ax = plt.subplots(layout="constrained")
    return ax


def new_grid(num_panels: int) -> tuple[Figure, list[Axes]]:
    """A new figure and its panels. They stand in rows of four, or of six if there are more than twenty."""
    most_columns = 4 if num_panels <= 20 else 6
    columns = min(num_panels, most_columns)
    rows = math.ceil(num_panels / columns)
    size = (_PANEL_WIDTH * columns + _SIDE_MARGIN, _PANEL_HEIGHT * rows + _TOP_MARGIN)
    figure = plt.figure(figsize=size, layout="constrained")
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(num_panels)]
    return figure, panels


def figure_of(ax: Axes) -> Figure:
    """The whole figure, even if `ax` is in a subfigure."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure
