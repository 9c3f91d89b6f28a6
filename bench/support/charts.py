"""Speeds as a bar chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path


def draw(path: Path, names: Sequence[str], series: Mapping[str, list[float]], peer: str) -> None:
    """Bars that start at 1, so a loss points to the left."""
    from matplotlib import figure, rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "jitnet"}):
        chart = figure.Figure((7, 0.42 * len(names) + 0.8), layout="constrained")
        axes, height = chart.subplots(), 0.8 / len(series)
        for number, (label, speeds) in enumerate(series.items()):
            places = [row - 0.4 + (number + 0.5) * height for row in range(len(names))]
            bars = axes.barh(places, [speed - 1 for speed in speeds], height, left=1, label=label)
            axes.bar_label(bars, [f"{speed:.2f}" for speed in speeds], padding=2, fontsize=8)
        axes.set_yticks(range(len(names)), names)
        axes.set_xlabel(f"speed beside {peer}")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.use_sticky_edges = False
        axes.margins(x=0.1, y=0.02)
        axes.invert_yaxis()
        axes.legend(loc="lower right", frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
        chart.savefig(path, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
