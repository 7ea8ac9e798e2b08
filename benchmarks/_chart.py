"""The chart in docs/performance.md."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from _calls import FLOATS, FLOOR, GUARDED, TENSORS
from _loggers import PEERS
from _report import rounded


def draw(figures: Mapping[str, Sequence[float]], path: Path) -> None:
    """Means, since a median would hide the one call in a hundred in which MLflow sends its batch."""
    from matplotlib.figure import Figure

    names = sorted([FLOOR, FLOATS, TENSORS, GUARDED, *PEERS], key=lambda name: -figures[name][1])
    means = [figures[name][1] for name in names]
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6feb" if name.startswith("trackhub") else "#9aa4af" for name in names]
    axes.bar_label(
        axes.barh(names, means, color=colours, log=True), [rounded(mean) for mean in means], padding=4
    )
    axes.set_xlim(1, max(means) * 4)
    axes.set_xlabel("Mean time of a call with 10 values, µs (trackhub logs to all four trackers)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
