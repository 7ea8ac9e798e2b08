"""The table that `trackhub runs` prints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from trackhub._cli._screen import STYLES, Screen, counted, date, number
from trackhub._delivery.state import DeliveryState
from trackhub._reading.groups import Group
from trackhub._reading.listing import ListedRun, as_text

_LONGEST_PARAM = 40
_SHORTEST_SILENCE = 5
# The order in which columns are dropped on a narrow screen.
_SPARE = (
    "param 3", "group", "started", "metric 2", "param 2", "metric 1", "project", "param 1", "step", "param 0",
)  # fmt: skip


class ShownColumns(NamedTuple):
    params: Sequence[str]
    metrics: Sequence[str]
    asked_params: int
    """How many of the first `params` the user has named. Their columns are never dropped."""
    asked_metrics: int


def param_title(name: str, taken: Sequence[str]) -> str:
    return f"{name} (param)" if name in taken else name


def print_groups(screen: Screen, groups: Sequence[Group], by: Sequence[str], shown: ShownColumns) -> None:
    columns = [
        screen.column(name, [brief(group.params.get(name, "")) for group in groups], least=10) for name in by
    ]
    columns.append(screen.column("RUNS", [f"{len(group.runs):,}" for group in groups], right=True))
    sign = "±" if screen.has_unicode else "+-"
    for position, name in enumerate(shown.metrics):
        column = screen.column(name, [spread_text(group, name, sign) for group in groups], right=True)
        if position < max(shown.asked_metrics, 1) or screen.fits([*columns, column]):
            columns.append(column)
    screen.table(columns)


def spread_text(group: Group, metric: str, sign: str = "±") -> str:
    size, mean, std = group.spread(metric)
    if std is not None and 1e-5 <= std < 10:
        # Two digits of the spread, and the mean to the same place.
        decimals = 1 - math.floor(math.log10(float(f"{std:.2g}")))
        text = f"{mean:.{decimals}f} {sign} {std:.{decimals}f}"
    else:
        text = number(mean) if std is None else f"{number(mean)} {sign} {number(std)}"
    return f"{text} (n={size})" if 0 < size < len(group.runs) else text


def print_runs(screen: Screen, runs: Sequence[ListedRun], shown: ShownColumns) -> list[str]:
    """Print the table, and return the params whose columns fitted."""
    identities = [run.outline.identity for run in runs]
    columns = {
        "id": screen.column("ID", [run.folder.path.name for run in runs]),
        "name": screen.column("NAME", [each.name for each in identities], least=12),
        "project": screen.column("PROJECT", [each.project for each in identities]),
        "group": screen.column("GROUP", [each.group or "" for each in identities]),
        "status": screen.column("STATUS", [status_text(screen, run) for run in runs]),
        "started": screen.column("STARTED", [date(each.created) for each in identities]),
    }
    for position, name in enumerate(shown.params):
        cells = [screen.text(brief(run.params.get(name, ""))) for run in runs]
        if position >= shown.asked_params:
            cells = [screen.cut(cell, _LONGEST_PARAM) for cell in cells]
        columns[f"param {position}"] = screen.column(param_title(name, shown.metrics), cells, least=10)
    columns["step"] = screen.column("STEP", [f"{run.outline.step:,}" for run in runs], right=True)
    for position, name in enumerate(shown.metrics):
        values = [number(run.value(name)) for run in runs]
        columns[f"metric {position}"] = screen.column(name, values, right=True, least=12)
    columns["trackers"] = screen.column("TRACKERS", [_trackers(run, brief=False) for run in runs])
    if len({each.project for each in identities}) == 1:
        del columns["project"]
    if len({each.group for each in identities}) == 1:
        del columns["group"]

    if not screen.fits(list(columns.values())):
        columns["trackers"] = screen.column("TRACKERS", [_trackers(run, brief=True) for run in runs])
    asked = [f"param {position}" for position in range(shown.asked_params)]
    asked += [f"metric {position}" for position in range(shown.asked_metrics)]
    for key in _SPARE:
        if key not in asked and not screen.fits(list(columns.values())):
            columns.pop(key, None)
    columns["trackers"] = columns["trackers"]._replace(least=16)
    screen.table(list(columns.values()))
    return [name for position, name in enumerate(shown.params) if f"param {position}" in columns]


def silence(run: ListedRun) -> str:
    """Say for how long a live run has logged nothing. This is empty for an ended run, and for a short pause."""
    seconds = int(run.silence or 0)
    if seconds < _SHORTEST_SILENCE:
        return ""
    if seconds < 120:
        return f"{seconds} s"
    return f"{seconds // 60} min" if seconds < 7200 else f"{seconds // 3600} h"


def status_text(screen: Screen, run: ListedRun) -> Text:
    note = f", silent for {silence(run)}" if silence(run) else ""
    return Text.assemble(screen.state(run.outline.status), note)


def brief(value: object) -> str:
    """Format a param for a table. Long floats are rounded, since a sweep draws values with all 17 digits."""
    text = as_text(value)
    return number(value) if isinstance(value, float) and len(text) > 10 else text


def delivery_word(run: ListedRun, state: DeliveryState) -> str:
    return "sending" if run.outline.status == "running" and state.state == "pending" else state.state


def _trackers(run: ListedRun, *, brief: bool) -> Text:
    by_word: dict[str, list[str]] = {}
    for name, state in run.trackers.items():
        word = delivery_word(run, state)
        by_word.setdefault("incomplete" if word == "delivered" and state.rejected else word, []).append(name)
    if brief and len(by_word) > 1:
        by_word.pop("delivered", None)
    parts = []
    for word, names in sorted(by_word.items(), reverse=True):
        who = f"all {len(names)}" if brief and 1 < len(names) == len(run.trackers) else ", ".join(names)
        uploads = sum(run.trackers[name].pending_uploads for name in names)
        note = f" ({counted(uploads, 'upload')})" if uploads else ""
        parts.append(Text(f"{who} {word}{note}", STYLES[word]))
    return Text("; ").join(parts) if parts else Text("none", "dim")
