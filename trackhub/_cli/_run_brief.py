"""What matters most of a run, or of several, on one screen: what `trackhub show` prints."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import islice

from rich.text import Text

from trackhub._cli import _chart, _run_facts
from trackhub._cli._run_details import compared, side_by_side
from trackhub._cli._screen import Screen, amount, counted
from trackhub._maintenance.wanted import reference
from trackhub._reading.interest import (
    differing_params,
    is_bookkeeping,
    metrics_by_interest,
    params_by_interest,
)
from trackhub._reading.listing import ListedRun

_LABEL_WIDTH = 10
_FEWEST_LINES = 24
_MOST_CHARTS = 4
_CHART_WIDTHS = range(38, 71)
_CHART_HEIGHTS = range(4, 9)
_FIRST_SERIES = 4
_ABOUT = ("project", "tags", "group", "started", "parent", "forked from", "resumed at")
# What Python draws around the members of an exception group.
_GROUP_MARGIN = re.compile(r"^ +(\| ?|\+-.*)", re.MULTILINE)
_FOOTER = "--all shows everything, and --metric NAME draws a series."


def print_brief(
    screen: Screen, runs: Sequence[ListedRun], names: Sequence[str], axis: str | None, *, asked: bool
) -> None:
    """`names` are series, the most interesting first. If the user has `asked` for them, all are drawn."""
    # Three lines go to the footer, the command above and the next prompt.
    room = max(screen.height, _FEWEST_LINES) - 3
    head = (
        _head(screen, runs[0], room // 15 or 1) if len(runs) == 1 else _comparison(screen, runs, names, room)
    )
    rows = names if len(runs) == 1 else []
    room -= sum(max(-(-line.cell_len // screen.width), 1) for line in head) + 2 * bool(rows)
    if not asked:
        telling = [name for name in names if name != axis and not is_bookkeeping(name)]
        charts = list(islice(_chart.charts(runs, telling or names, axis), _MOST_CHARTS))
        grid = _grid(screen, charts, room - min(len(rows), _FIRST_SERIES, max(room // 4, 1)))
        rows = rows[: max(room - len(grid), 1)]
    screen.print_lines(head)
    if rows:
        columns = _run_facts.series_columns(screen, runs[0], rows)
        title = "Series" if len(rows) == len(names) else f"Series ({len(rows):,} of {len(names):,})"
        screen.print()
        screen.table([columns[0]._replace(title=screen.text(title, "bold")), *columns[1:]])
    if asked:
        _chart.print_charts(screen, _chart.charts(runs, names, axis))
    else:
        screen.print_lines([*grid, screen.text(_FOOTER, "dim")])


def _grid(screen: Screen, charts: Sequence[_chart.Chart], room: int) -> list[Text]:
    """Lay out as many of the charts as fit in `room` lines."""
    abreast = 2 if len(charts) > 1 and screen.width >= 2 * _CHART_WIDTHS[0] else 1
    rows = [charts[start : start + abreast] for start in range(0, len(charts), abreast)]
    del rows[max(room, 0) // (_CHART_HEIGHTS[0] + _chart.FRAME + 1) :]
    lines = []
    for row in rows:
        width = min(screen.width // abreast, _CHART_WIDTHS[-1] if abreast > 1 else 100)
        height = min(room // len(rows) - _chart.FRAME - 1, _CHART_HEIGHTS[-1])
        lines += [Text(), *_chart.side_by_side(screen, row, width, height)]
    return lines


def _head(screen: Screen, run: ListedRun, most: int) -> list[Text]:
    """Return the lines above the series. `most` limits the lines of each part, such as the params."""
    facts, environment = _run_facts.facts(run), run.outline.identity.environment
    title = Text.assemble(
        screen.text(run.outline.identity.name, "bold"),
        f" ({facts['id']})  ",
        screen.state(facts["status"]),
        f" at step {facts['step']}, after {facts['elapsed']}",
        f", silent for {facts['silent for']}" if facts["silent for"] else "",
    )
    provenance = run.outline.provenance(run.folder)
    code = [f"commit {facts['commit']}"] if facts["commit"] else []
    code += [counted(len(provenance.packages), "package")] if provenance else []
    code += [environment.get("command", ""), f"on {environment['host']}" if "host" in environment else ""]
    params, summary = _run_facts.params(run), _run_facts.summary(run)
    scores = [name for name in metrics_by_interest([run], with_summary=True) if name in summary]
    words = [name for name in summary if name not in scores]
    parts = {
        "Run": [f"{key} {facts[key]}" for key in _ABOUT if facts[key]],
        "From": [environment.get("imported_from", ""), environment.get("imported_times", "")],
        "Joined": _run_facts.joined(run),
        "Code": code,
        "Params": [f"{name}={params[name]}" for name in params_by_interest(run)],
        "Summary": [f"{name}={summary[name]}" for name in dict.fromkeys([*scores[:2], *words, *scores])],
        "Inputs": [f"{each['name']} ({_run_facts.described(each)})" for each in _run_facts.inputs(run)],
        "Files": _files(run),
        "Media": _media(run),
    }
    lines = [title, *_labelled("Note", _note(screen, facts["note"], most))]
    for label, items in parts.items():
        lines += _labelled(label, _flowed(screen, [item for item in items if item], most))
    alerts = [screen.cut(screen.text(each), _room(screen)) for each in _run_facts.alerts(run)[-most - 1 :]]
    lines += _labelled("Alerts", alerts)
    lines += _labelled("Trackers", _run_facts.tracker_lines(screen, run))
    failed = [(name, role.errors[-1]) for name, role in _run_facts.roles(run).items() if role.errors]
    for name, error in failed[:most]:
        lines += _labelled("Error", [screen.text(f"In {name}:"), *_error(screen, error, 2 * most)])
    return lines + _labelled("Error", _error(screen, run.outline.error or "", 4 * most))


def _room(screen: Screen) -> int:
    return max(screen.width - _LABEL_WIDTH, 30)


def _note(screen: Screen, note: str, most: int) -> list[Text]:
    lines = textwrap.wrap(note, _room(screen), max_lines=most + 1, placeholder=" ...")
    return [screen.text(line) for line in lines]


def _error(screen: Screen, traceback: str, most: int) -> list[Text]:
    """The innermost frames, and the beginning of the exception's message, which can be long."""
    lines = [line for line in _GROUP_MARGIN.sub("", traceback).splitlines() if line.strip(" ^~")]
    frames = [position for position, line in enumerate(lines) if line.startswith('  File "')]
    after = range(frames[-1] if frames else 0, len(lines))
    start = next((position for position in after if not lines[position].startswith(" ")), 0)
    message = textwrap.wrap("\n".join(lines[start:]), _room(screen), max_lines=most // 2, placeholder=" ...")
    first = next((position for position in frames if start - position <= most - len(message)), start)
    code = [screen.cut(screen.text(line.removeprefix("  ")), _room(screen)) for line in lines[first:start]]
    return [*code, *(screen.text(line, "red") for line in message)]


def _files(run: ListedRun) -> list[str]:
    """List the newest version of each file, with the best checkpoints and then models in front."""
    newest = {logged.key: logged for logged in run.outline.files.values()}
    ordered = sorted(newest.values(), key=lambda each: (each.slot != "best", each.file.type != "model"))
    return [f"{reference(each)} ({amount(each.file.size)})" for each in ordered]


def _media(run: ListedRun) -> list[str]:
    steps: dict[tuple[str, str], set[int]] = {}
    for each in run.outline.media:
        stem, _, index = each.name.rpartition("/")
        is_member = stem and index.isdigit() and each.kind == "image"
        steps.setdefault((stem, "gallery") if is_member else (each.name, each.kind), set()).add(each.step)
    return [f"{name} ({len(own):,} x {kind.replace('_', ' ')})" for (name, kind), own in steps.items()]


def _flowed(screen: Screen, items: Sequence[str], most: int) -> list[Text]:
    """Lay out as many items as fit in `most` lines, followed by a count of the rest."""
    width = _room(screen)
    lines: list[Text] = []
    for done, item in enumerate(items):
        rest = len(items) - done - 1
        # Room for the count is kept on the last line.
        room = [width] * (most - 1) + [width - len(f"  +{rest:,} more") * bool(rest)]
        text = screen.text(_run_facts.shortened(item))
        if lines and lines[-1].cell_len + 2 + text.cell_len <= room[len(lines) - 1]:
            lines[-1].append("  ").append_text(text)
        elif len(lines) < most:
            lines.append(screen.cut(text, room[len(lines)]))
        else:
            lines[-1].append(f"  +{rest + 1:,} more", "dim")
            break
    return lines


def _labelled(label: str, lines: Iterable[Text]) -> list[Text]:
    return [
        Text.assemble((f"{'' if position else label:{_LABEL_WIDTH}}", "dim"), line)
        for position, line in enumerate(lines)
    ]


def _comparison(screen: Screen, runs: Sequence[ListedRun], names: Sequence[str], room: int) -> list[Text]:
    """Return a table that compares the runs, short enough to leave a third of the screen to the charts."""
    sections = compared(runs, names)
    facts = sections.pop("")
    facts = {key: each for key, each in facts.items() if key in ("status", "step") or len(set(each)) > 1}
    orders = (differing_params(runs), metrics_by_interest(runs, with_summary=True), names)
    queues = {
        title: [name for name in dict.fromkeys([*order, *section]) if name in section]
        for (title, section), order in zip(sections.items(), orders, strict=True)
    }
    left = max(room * 2 // 3 - 1 - len(facts) - sum(map(bool, queues.values())), 3)
    most = left
    while sum(min(len(queue), most) for queue in queues.values()) > left:
        most -= 1
    shown = {"": facts}
    for title, queue in queues.items():
        count = f" ({most} of {len(queue):,})" if len(queue) > most else ""
        shown[title + count] = {name: sections[title][name] for name in queue[:most]}
    return side_by_side(screen, runs, shown)
