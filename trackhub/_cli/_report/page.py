"""What a report says. The page gets it as JSON, and `page.js` shows the user's words only as text nodes."""

from __future__ import annotations

import json
import math
import time
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from trackhub._cli._chart import axis_problems
from trackhub._cli._report.charts import charts
from trackhub._cli._run_table import ShownColumns, brief, param_title, spread_text
from trackhub._cli._screen import counted, date, number
from trackhub._cli._selection import RunSelection
from trackhub._reading.groups import Group, averaged_over
from trackhub._reading.interest import differing_params, metrics_by_interest, params_by_interest
from trackhub._reading.listing import ListedRun, as_number, as_text

_UNASKED_METRICS = 6
_UNASKED_CHARTS = 60


def page(data: dict[str, Any], library: str) -> str:
    html, style, script = (
        files("trackhub._cli._report").joinpath(f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    # Without "<", no name can end the script element that holds the data.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Template(html).substitute(style=style, library=library, data=text, script=script)


def contents(
    selection: RunSelection, asked: Sequence[str], x: str | None, title: str | None
) -> dict[str, Any]:
    """`asked` has the series to draw. Without any, those of most interest are drawn."""
    runs, shown = selection.runs, selection.columns(_UNASKED_METRICS)
    if not selection.names_metrics:  # A page has room for more than the metric that the runs are sorted by.
        shown = shown._replace(
            metrics=list(dict.fromkeys([*shown.metrics, *selection.scores(_UNASKED_METRICS)]))
        )
    known = [name for name in metrics_by_interest(runs, with_summary=False) if name != x]
    remarks = [each for each in selection.problems if each not in selection.unreadable.values()]
    remarks += [each for run in runs for each in axis_problems(run.outline, asked, x)]
    if not asked and known[_UNASKED_CHARTS:]:
        remarks.append(f"{_UNASKED_CHARTS} of {len(known):,} series are drawn. Choose others with --curve.")
    group_of = {id(run): position for position, group in enumerate(selection.groups) for run in group.runs}
    amounts = counted(len(runs), "run") + f" in {counted(len(selection.groups), 'group')}" * bool(
        selection.groups
    )
    differing = set(differing_params(runs))
    return {
        "title": title or ", ".join(sorted({run.outline.identity.project for run in runs})),
        "subtitle": f"{amounts} · {time.strftime('%Y-%m-%d %H:%M %Z')}",
        "remarks": remarks,
        "runs": [
            {"name": name, "group": group_of.get(id(run))}
            for run, name in zip(runs, _names(runs), strict=True)
        ],
        "groups": [{"name": _label(group, selection.group_by)} for group in selection.groups],
        "averagedOver": averaged_over(selection.groups),
        "runTable": _run_table(runs, shown),
        "groupTable": _group_table(selection.groups, selection.group_by, shown.metrics),
        "sharedParams": [
            [name, as_text(runs[0].params[name])]
            for name in params_by_interest(runs[0])
            if name not in differing and not shown.asked_params
        ],
        "charts": charts(selection, asked or known[:_UNASKED_CHARTS], x),
    }


def _names(runs: Sequence[ListedRun]) -> list[str]:
    """Runs can share a name, and a legend must tell them apart."""
    identities = [run.outline.identity for run in runs]
    uses = Counter(each.name for each in identities)
    return [f"{each.name} ({each.id})" if uses[each.name] > 1 else each.name for each in identities]


def _label(group: Group, by: Sequence[str]) -> str:
    return ", ".join(
        f"{name}={brief(group.params[name])}" if name in group.params else f"no {name}" for name in by
    )


def _run_table(runs: Sequence[ListedRun], shown: ShownColumns) -> list[dict[str, Any]]:
    outlines = [run.outline for run in runs]
    columns = [
        _column("Name", "name", [each.identity.name for each in outlines]),
        _column("Status", "status", [each.status for each in outlines]),
    ]
    for name in shown.params:
        columns.append(
            _param_column(param_title(name, shown.metrics), [run.params.get(name, "") for run in runs])
        )
    for name in shown.metrics:
        values = [run.value(name) for run in runs]
        columns.append(_column(name, "number", [number(value) for value in values], values))
    steps = [each.step for each in outlines]
    columns.append(_column("Step", "number", [f"{step:,}" for step in steps], steps))
    for title, texts in {
        "Project": [each.identity.project for each in outlines],
        "Group": [each.identity.group or "" for each in outlines],
    }.items():
        if len(set(texts)) > 1:
            columns.append(_column(title, "text", texts))
    columns += [
        _column("Tags", "text", [", ".join(each.identity.tags) for each in outlines]),
        _column("Note", "note", [each.note or "" for each in outlines]),
        _column("Started", "faint", [date(each.identity.created) for each in outlines]),
        _column("ID", "faint", [each.identity.id for each in outlines]),
    ]
    return [column for column in columns if any(column["texts"])]


def _group_table(groups: Sequence[Group], by: Sequence[str], metrics: Sequence[str]) -> list[dict[str, Any]]:
    columns = [
        _param_column(param_title(name, metrics), [group.params.get(name, "") for group in groups])
        for name in by
    ]
    sizes = [len(group.runs) for group in groups]
    columns.append(_column("Runs", "number", [f"{size:,}" for size in sizes], sizes))
    for name in metrics:
        means = [group.spread(name).mean for group in groups]
        columns.append(_column(name, "number", [spread_text(group, name) for group in groups], means))
    return columns


def _param_column(title: str, values: Sequence[object]) -> dict[str, Any]:
    return _column(title, "text", [brief(value) for value in values], values)


def _column(title: str, style: str, texts: Sequence[str], values: Sequence[object] = ()) -> dict[str, Any]:
    """`values` are what the column is sorted by, where they are numbers."""
    numbers = [
        each if each is not None and -math.inf < each < math.inf else None for each in map(as_number, values)
    ]
    return {"title": title, "style": style, "texts": texts, "numbers": numbers}
