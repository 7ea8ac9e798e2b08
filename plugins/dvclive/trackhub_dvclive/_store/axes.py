"""A plot for each series that has an axis of its own. DVC takes x and y from one file, so the two are joined here."""

from __future__ import annotations

from bisect import bisect_right

from trackhub.plugin import axis_of, step_name, write_atomically
from trackhub_dvclive._store import series
from trackhub_dvclive._store.ledger import Ledger, Series, remove
from trackhub_dvclive._store.media import inert

_FOLDER = "plots/custom/~axes"
# Each plot is written whole, so only when its series has grown by this much.
_GROWTH = 1.1


class AxisPlots:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._written: dict[str, tuple[str, int]] = {}  # the axis, and the size of the series' file

    def write(self, *, everything: bool) -> None:
        contents, wanted = self._ledger.contents, set()
        for name, own in contents["series"].items() if contents.get("axes") else ():
            axis = axis_of(name, contents["axes"])
            along = contents["series"].get(axis) if axis else None
            axis = axis if along and along["size"] else step_name(name, contents["axes"])
            if axis and own["size"]:
                wanted.add(plot := f"{_FOLDER}/{own['stored']}.tsv")
                former_axis, size = self._written.get(name, (None, 0))
                if everything or axis != former_axis or own["size"] >= size * _GROWTH:
                    self._write(plot, own, axis, along)
                    self._written[name] = axis, own["size"]
        for plot in [each for each in contents["plots"] if each.startswith(_FOLDER) and each not in wanted]:
            self._remove(plot)

    def _write(self, plot: str, own: Series, axis: str, axis_series: Series | None) -> None:
        """Without a series of its own, the axis is a name for the step."""
        folder, contents = self._ledger.folder, self._ledger.contents
        points = series.read(series.tsv(folder, axis_series or own))
        along = {step: x if axis_series else step for _, step, x in points}
        steps = sorted(along)
        # At a step without a value of its own, the axis keeps the one before.
        lines = [
            f"{along[steps[index - 1]]!r}\t{value!r}\n"
            for _, step, value in series.read(series.tsv(folder, own))
            if (index := bisect_right(steps, step))
        ]
        if not lines:  # `dvc plots` cannot draw a file that has no rows.
            return self._remove(plot)
        (folder / plot).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / plot, "".join(["x\ty\n", *lines]).encode())
        labels = {"x_label": inert(axis), "y_label": own["stored"], "title": own["stored"]}
        contents["plots"][plot] = {"x": "x", "y": "y", **labels}

    def _remove(self, plot: str) -> None:
        remove(self._ledger.folder, plot)
        self._ledger.contents["plots"].pop(plot, None)
