"""The run table as CSV or Markdown. What a user logged stays text: never a formula, a link or markup."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from trackhub._cli._run_table import ShownColumns, param_title, spread_text
from trackhub._cli._screen import date, number, write_plain
from trackhub._reading.groups import Group
from trackhub._reading.listing import ListedRun, as_text
from trackhub._values.base import distinct
from trackhub._values.table import Table, TableContent
from trackhub._values.tabular import as_csv, as_markdown


def print_csv(runs: Sequence[ListedRun], shown: ShownColumns) -> None:
    """Print the table as CSV, in which numbers keep all their digits."""
    facts = _facts(runs) | {"started": [iso_time(run.outline.identity.created) for run in runs]}
    write_plain(as_csv(_table(facts, runs, shown, exact=True)))


def print_markdown(runs: Sequence[ListedRun], shown: ShownColumns) -> None:
    facts = {
        title: cells
        for title, cells in _facts(runs).items()
        if title not in ("project", "group", "tags") or len(set(cells)) > 1
    }
    write_plain(as_markdown(_table(facts, runs, shown, exact=False)) + "\n")


def print_groups_as_csv(groups: Sequence[Group], by: Sequence[str], metrics: Sequence[str]) -> None:
    titles = [f"{name} {figure}" for name in metrics for figure in ("count", "mean", "std")]
    figures = [[figure for name in metrics for figure in group.spread(name)] for group in groups]
    write_plain(as_csv(_group_table(groups, by, titles, figures)))


def print_groups_as_markdown(groups: Sequence[Group], by: Sequence[str], metrics: Sequence[str]) -> None:
    figures = [[spread_text(group, name) for name in metrics] for group in groups]
    write_plain(as_markdown(_group_table(groups, by, metrics, figures)) + "\n")


def _group_table(
    groups: Sequence[Group], by: Sequence[str], titles: Sequence[str], figures: Sequence[list[Any]]
) -> Table:
    rows = [
        [*(as_text(group.params.get(name, "")) for name in by), len(group.runs), *own]
        for group, own in zip(groups, figures, strict=True)
    ]
    return _unlimited([*(param_title(name, ["runs", *titles]) for name in by), "runs", *titles], rows)


def _facts(runs: Sequence[ListedRun]) -> dict[str, list[Any]]:
    identities = [run.outline.identity for run in runs]
    return {
        **{key: [getattr(each, key) for each in identities] for key in ("id", "name", "project", "group")},
        "tags": [",".join(each.tags) for each in identities],
        "status": [run.outline.status for run in runs],
        "started": [date(each.created) for each in identities],
        "step": [run.outline.step for run in runs],
    }


def _table(
    facts: Mapping[str, list[Any]], runs: Sequence[ListedRun], shown: ShownColumns, *, exact: bool
) -> Table:
    titles = [*facts, *(param_title(name, [*facts, *shown.metrics]) for name in shown.params), *shown.metrics]
    rows = []
    for run, *cells in zip(runs, *facts.values(), strict=True):
        cells += [as_text(run.params.get(name, "")) for name in shown.params]
        cells += [run.value(name) if exact else number(run.value(name)) for name in shown.metrics]
        rows.append(cells)
    return _unlimited(titles, rows)


def _unlimited(titles: list[str], rows: list[list[Any]]) -> Table:
    """Make a `Table` without its constructor, whose size limits are meant for what a training logs."""
    return Table.__from_content__(TableContent(columns=distinct(titles), rows=rows))


def iso_time(seconds: float, timespec: str = "seconds") -> str:
    try:
        return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec=timespec)
    except (OverflowError, ValueError, OSError):
        return ""
