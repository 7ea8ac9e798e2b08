"""All of a run, or of several side by side: what `trackhub show --all` prints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from rich.text import Text

from trackhub._cli import _chart, _run_facts
from trackhub._cli._run_facts import shortened
from trackhub._cli._screen import Screen, amount, counted, number
from trackhub._reading.listing import ListedRun

INDENT = "  "
Sections = dict[str, dict[str, list[str]]]
"""The rows of a comparison, by their section's title and then by name. A row has a value for each run."""


def print_details(screen: Screen, runs: Sequence[ListedRun], names: Sequence[str], axis: str | None) -> None:
    if len(runs) == 1:
        _print_one(screen, runs[0], names)
    else:
        sections = compared(runs, names)
        screen.print_lines(side_by_side(screen, runs, sections))
        if same := len({name for run in runs for name in run.params}) - len(sections["Params that differ"]):
            screen.print()
            screen.print(screen.text(f"Left out, as the same in every run: {counted(same, 'param')}.", "dim"))
    _chart.print_charts(screen, _chart.charts(runs, [name for name in names if name != axis], axis))
    for run in runs:
        whose = f" of {run.outline.identity.name} ({run.folder.path.name})" if len(runs) > 1 else ""
        inputs = (
            f"{each['name']}  {each['uri']} ({_run_facts.described(each)})" for each in _run_facts.inputs(run)
        )
        _print_text(screen, f"Inputs{whose}", "\n".join(inputs))
        _print_files(screen, run, f"Artifacts{whose}")
        _print_media(screen, run, f"Rich values{whose}")
        screen.heading(f"Trackers{whose}")
        screen.print_lines([Text(INDENT) + line for line in _run_facts.tracker_lines(screen, run)])
    if len(runs) == 1 and (provenance := runs[0].outline.provenance(runs[0].folder)):
        _print_text(screen, "Packages", "\n".join(provenance.packages))
        _print_text(screen, "Uncommitted changes", provenance.diff)


def _print_one(screen: Screen, run: ListedRun, names: Sequence[str]) -> None:
    screen.print(screen.text(run.outline.identity.name, "bold"))
    environment = run.outline.identity.environment
    facts = _run_facts.facts(run) | {key: environment.get(key, "") for key in ("host", "command")}
    facts |= {"from": environment.get("imported_from", ""), "times": environment.get("imported_times", "")}
    facts["journal"] = str(run.folder.path)
    _print_pairs(screen, {key: fact for key, fact in facts.items() if fact and key != "note"})
    _print_text(screen, "Note", run.outline.note)
    _print_text(screen, "Alerts", "\n".join(_run_facts.alerts(run)))
    _print_text(screen, "Error", run.outline.error)
    _print_text(screen, "Joined", "\n".join(_run_facts.joined(run)))
    for name, role in _run_facts.roles(run).items():
        _print_text(screen, f"Error in {name}", "\n".join(role.errors))
    for title, pairs in (("Params", _run_facts.params(run)), ("Summary", _run_facts.summary(run))):
        if pairs:
            screen.heading(title)
            _print_pairs(screen, {key: shortened(value) for key, value in pairs.items()})
    if names:
        screen.heading("Series")
        screen.table(_run_facts.series_columns(screen, run, names), indent=INDENT)


def _print_text(screen: Screen, title: str, text: str | None) -> None:
    if text:
        screen.heading(title)
        screen.print_lines([screen.text(INDENT + line.expandtabs(4)) for line in text.splitlines()])


def _print_pairs(screen: Screen, pairs: Mapping[str, str]) -> None:
    # Values are never cut: a path or a command is there to be copied.
    keys = [screen.text(key) for key in pairs]
    width = min(max(key.cell_len for key in keys), screen.width // 2)
    for key, value in zip(keys, pairs.values(), strict=True):
        screen.print(INDENT, key, " " * max(width - key.cell_len, 0), "  ", value)


def compared(runs: Sequence[ListedRun], names: Sequence[str]) -> Sections:
    def gathered(values: Callable[[ListedRun], Mapping[str, str]]) -> dict[str, list[str]]:
        each = [values(run) for run in runs]
        return {key: [own.get(key, "-") for own in each] for own in each for key in own}

    def last_values(run: ListedRun) -> dict[str, str]:
        sketches = run.outline.sketches
        return {name: number(sketches[name].last[1]) for name in names if name in sketches}

    params = gathered(_run_facts.params)
    return {
        "": {key: facts for key, facts in gathered(_run_facts.facts).items() if any(facts)},
        "Params that differ": {key: values for key, values in params.items() if len(set(values)) > 1},
        "Summary": gathered(_run_facts.summary),
        "Last values": gathered(last_values),
    }


def side_by_side(screen: Screen, runs: Sequence[ListedRun], sections: Sections) -> list[Text]:
    """Put all sections in one table, so that each run's column is straight from top to bottom."""
    rows: list[list[Text | str]] = [[""]]
    for position, run in enumerate(runs):
        mark = _chart.legend(position)
        rows[0].append(screen.text(f"{mark.plain} {run.outline.identity.name}", str(mark.style)))
    for title, section in sections.items():
        if title and section:
            rows.append([screen.text(title, "bold"), *[""] * len(runs)])
        rows.extend([INDENT + key, *map(shortened, values)] for key, values in section.items())
    return screen.table_lines([screen.column("", cells, least=12) for cells in zip(*rows, strict=True)])


def _print_files(screen: Screen, run: ListedRun, title: str) -> None:
    if not (files := _run_facts.files(run)):
        return
    screen.heading(title)
    home = f"{run.folder.path}/"
    places = [
        file["path"].removeprefix(home) if file["path"] else "cleaned" if file["cleaned"] else "gone"
        for file in files
    ]
    columns = [
        screen.column("", [file["name"] for file in files], least=16),
        screen.column("type", [file["type"] for file in files]),
        screen.column("aliases", [", ".join(file["aliases"]) for file in files], least=10),
        screen.column("step", [f"{file['step']:,}" for file in files], right=True),
        screen.column("size", [amount(file["size"]) for file in files], right=True),
        screen.column("local copy", places),
    ]
    if not screen.fits(columns, indent=INDENT):
        # A path is shown whole, since one that is cut short cannot be copied.
        words = ["kept" if file["path"] else place for file, place in zip(files, places, strict=True)]
        columns[-1] = screen.column("local copy", words)
    screen.table(columns, indent=INDENT)


def _print_media(screen: Screen, run: ListedRun, title: str) -> None:
    if media := _run_facts.media(run):
        screen.heading(title)
        columns = [
            screen.column("", [each["name"] for each in media], least=16),
            screen.column("kind", [each["kind"].replace("_", " ") for each in media]),
            screen.column("count", [f"{len(each['steps']):,}" for each in media], right=True),
            screen.column("last step", [f"{max(each['steps']):,}" for each in media], right=True),
        ]
        screen.table(columns, indent=INDENT)
