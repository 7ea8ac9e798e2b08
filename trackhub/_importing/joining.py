"""Putting found runs in order, and merging those that describe the same training."""

from __future__ import annotations

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

import msgspec

from trackhub._importing.search import Finding
from trackhub._importing.trainer_logs import LIGHTNING, TRANSFORMERS, ULTRALYTICS
from trackhub.sources import End, FoundRun, Item, LeftOut, Params, Restart, Values

_REPEATED = "values of series that the run has in another format"
_GROUP = re.compile(r"^(train/|(eval|test)/)")
_ITEMS_TO_RECOGNISE = 200


def merged_and_sorted(findings: list[Finding]) -> list[Finding]:
    """Merge and sort the found runs: parents before their children, and the parts of a run from old to new."""
    findings = _joined(findings)
    first: dict[str, int] = {}
    for finding in findings:
        first.setdefault(finding.run.key, len(first))

    def order(finding: Finding) -> tuple[int, int, float]:
        run, depth = finding.run, 0
        while run.parent:
            run, depth = run.parent, depth + 1
        return depth, first[finding.run.key], (finding.run.created or 0) if finding.run.part else 0

    return sorted(findings, key=order)


def _joined(findings: list[Finding]) -> list[Finding]:
    """Merge each trainer's own log with what a logger wrote in its folder, or for Transformers in `runs/` there."""
    beside: dict[Path | str, list[FoundRun]] = defaultdict(list)
    below: dict[Path | str, list[FoundRun]] = defaultdict(list)
    histories: dict[Path | str, list[FoundRun]] = defaultdict(list)
    for run, _ in findings:
        if run.format == TRANSFORMERS:
            histories[run.origin].append(run)
        if run.has_times and run.created is not None and not run.part and isinstance(run.origin, Path):
            beside[run.origin].append(run)
            if run.origin.parent.name == "runs":
                below[run.origin.parent.parent].append(run)
    result, taken = [], set()
    for run, root in findings:
        twins = []
        if run.format == TRANSFORMERS:
            logs = histories[run.origin]
            twins = [each for each in beside[run.origin] + below[run.origin] if _logged_in(logs, each) is run]
        elif run.format in (LIGHTNING, ULTRALYTICS) and len(beside[run.origin]) == 1:
            twins = beside[run.origin]
        if twins := sorted(
            (each for each in twins if id(each) not in taken), key=lambda each: each.created or 0
        ):
            taken |= set(map(id, twins))
            # Use the logger's key: its file appears first, so an import during training has already used that key.
            run = msgspec.structs.replace(
                run,
                key=twins[0].key,
                read=partial(_logger_leads if run.format == LIGHTNING else _trainer_leads, run, twins),
                format=f"{run.format}, {twins[0].format}",
                created=twins[0].created,
                has_times=True,
            )
        result.append(Finding(run, root))
    return [each for each in result if id(each.run) not in taken]


def _logger_leads(log: FoundRun, twins: list[FoundRun]) -> Iterator[Item]:
    """Read a Lightning run, preferring the logger's values, since Lightning restarts its CSV file at a resume."""
    names: set[str] = set()
    params: list[Item] = []
    for item in twins[0].read():
        if isinstance(item, Params):
            params.append(item)
            continue
        if isinstance(item, Values):
            names.update(item.values)
        yield item
    for item in log.read():
        if isinstance(item, Params) and item.values:
            params = []
        yield from _without(item, names, str)
    yield from params


def _trainer_leads(log: FoundRun, twins: list[FoundRun]) -> Iterator[Item]:
    """Read a run, preferring the trainer's log, whose values are exact. The logger adds times and other series."""
    own = list(log.read())
    names = {name for item in own for name in getattr(item, "values", ()) if not isinstance(item, Params)}
    rename = _as_in_trainer_state if log.format == TRANSFORMERS else str
    times: dict[int, float] = {}
    for twin in twins:
        for item in twin.read():
            if isinstance(item, Values):
                times[item.step] = item.time
            if not isinstance(item, (Restart, End, Params)):
                yield from _without(item, names, rename)
    time = twins[0].created or 0.0
    for item in own:
        if isinstance(item, (Values, Restart)):
            time = times.get(item.step, time)
            item = msgspec.structs.replace(item, time=time)
        yield item


def _without(item: Item, names: set[str], rename: Callable[[str], str]) -> Iterator[Item]:
    if not isinstance(item, Values):
        yield item
        return
    others = {name: value for name, value in item.values.items() if rename(name) not in names}
    if others:
        yield Values(item.step, item.time, others)
    if len(others) < len(item.values):
        yield LeftOut(_REPEATED, len(item.values) - len(others))


def _as_in_trainer_state(name: str) -> str:
    return _GROUP.sub(lambda match: f"{match[2]}_" if match[2] else "", name)


def _logged_in(logs: list[FoundRun], other: FoundRun) -> FoundRun | None:
    """Return the log whose losses match `other`'s for longest. An output folder also keeps earlier tries' logs."""
    with contextlib.suppress(Exception):  # The error is reported when the run itself is read.
        items = other.read() if len(logs) > 1 else islice(other.read(), _ITEMS_TO_RECOGNISE)
        theirs = _losses(items, _as_in_trainer_state)

        def fit(log: FoundRun) -> tuple[int, int]:
            own = _losses(log.read(), str)
            same = takewhile(lambda at: math.isclose(own.get(at, math.nan), theirs[at], rel_tol=1e-6), theirs)
            return len(list(same)), -len(own)

        (shared, _), best = max(((fit(log), log) for log in logs), key=lambda each: each[0])
        return best if shared else None
    return None


def _losses(items: Iterable[Item], rename: Callable[[str], str]) -> dict[tuple[str, int], float]:
    return {
        (rename(name), item.step): value
        for item in items
        if isinstance(item, Values)
        for name, value in item.values.items()
        if rename(name) in ("loss", "eval_loss")
    }
