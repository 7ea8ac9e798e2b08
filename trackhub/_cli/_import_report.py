"""What `trackhub import` prints."""

from __future__ import annotations

from collections import Counter

import msgspec

from trackhub._base.messages import printable, say
from trackhub._base.secrets import mask_text
from trackhub._cli._screen import Screen, counted, print_json
from trackhub._importing.importing import Outcome
from trackhub._importing.search import Search
from trackhub._values.params import text_of

_NOUNS = {
    "scalars": "scalar",
    "media": "rich value",
    "params": "param",
    "summary": "final value",
    "files": "file",
}


def _left_out(outcomes: list[Outcome], search: Search) -> Counter[str]:
    return sum((Counter(each.left_out) for each in outcomes), search.left_out)


def print_report_as_json(outcomes: list[Outcome], search: Search, dry_run: bool) -> None:
    damage = [mask_text(text_of(message)) for message in search.damage]
    runs = msgspec.to_builtins(outcomes)
    print_json({"dry_run": dry_run, "runs": runs, "left_out": _left_out(outcomes, search), "damage": damage})


def print_report(outcomes: list[Outcome], search: Search, dry_run: bool) -> None:
    screen = Screen()
    if outcomes:
        columns = [
            screen.column("id", [each.id or "" for each in outcomes]),
            screen.column("name", [each.name for each in outcomes], least=16),
            screen.column("format", [each.format for each in outcomes], least=11),
            screen.column("status", [screen.state(each.status or "") for each in outcomes]),
            screen.column("result", [_result(each) for each in outcomes], least=30),
        ]
        for name in next((each.trackers for each in outcomes if each.trackers), ()):
            columns.append(
                screen.column(name, [screen.state(each.trackers.get(name, "")) for each in outcomes])
            )
        screen.table(columns)
        tally = Counter(each.outcome for each in outcomes)
        parts = ", ".join(f"{count:,} {outcome}" for outcome, count in tally.items())
        print(f"{counted(len(outcomes), 'run')}: {parts}." + " Nothing was written." * dry_run)
    if left_out := _left_out(outcomes, search):
        print(
            printable("Left out: " + ", ".join(f"{kind} ({n:,})" for kind, n in left_out.most_common()) + ".")
        )
    for each in outcomes:
        for note in each.notes:
            print(printable(f"{each.id}: {note}"))
    for message in [*search.damage, *(message for each in outcomes for message in each.damage)]:
        say(message)


def _result(outcome: Outcome) -> str:
    added = ", ".join(
        counted(outcome.added[key], noun) for key, noun in _NOUNS.items() if key in outcome.added
    )
    word = outcome.outcome + ", damaged" * bool(outcome.damage and outcome.id)
    return f"{word}: {added}" if added else word
