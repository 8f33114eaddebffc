"""The README's picture."""

from pathlib import Path

import matplotlib.pyplot as plt


def save(rates: dict[str, float], path: Path) -> None:
    figure, ax = plt.subplots(figsize=(8.5, 0.36 * len(rates) + 0.7), layout="constrained")
    colors = ["#1f6fb2" if name.startswith("jaggraph") else "#a8adb3" for name in rates]
    bars = ax.barh(list(rates), [rate / 1000 for rate in rates.values()], color=colors)
    ax.bar_label(bars, fmt="%.0f", padding=3)
    ax.invert_yaxis()
    ax.set_xlabel("thousand jets per second, one core")
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
