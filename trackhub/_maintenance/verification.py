"""Reading a run back from its trackers."""

from __future__ import annotations

import os
from typing import Any

import msgspec

from trackhub._base.errors import SetupError
from trackhub._delivery.cursor import Cursor, stored_state
from trackhub._journal.folder import RunFolder
from trackhub._maintenance.comparison import Expected
from trackhub._maintenance.findings import OPTIONAL_PARTS, PARTS, Finding, Part, is_stored
from trackhub._maintenance.read_back import Readers
from trackhub._maintenance.sync import Sync
from trackhub._reading.outline import outline_of
from trackhub._setup.discovery import Installed
from trackhub._setup.settings import Settings
from trackhub._setup.targets import Target, saved_targets
from trackhub._workers.questions import Answer, Fetch, Promote, Question


class Verdict(msgspec.Struct):
    tracker: str
    findings: list[Finding]
    compared: dict[Part, int] = {}
    """How much the journal has of each part that the tracker could tell about."""

    @property
    def result(self) -> str:
        if any(finding.kind != "unchecked" for finding in self.findings):
            return "differs"
        if not self.compared:
            return "unchecked"
        return "partly checked" if self.findings else "matches"


class Verifier:
    def __init__(self, settings: Settings, readers: Readers) -> None:
        self._sync = Sync(settings)
        self._installed = Installed()
        self._readers = readers

    def verify(self, folder: RunFolder) -> list[Verdict]:
        """Return a verdict for each tracker. If the journal is damaged, a verdict on the journal comes first."""
        folder.refuse_links()
        last, _ = folder.newest()
        damage: list[str] = []
        targets = saved_targets(folder, damage.append)
        if folder.is_live():
            finding = Finding("unchecked", "run", None, "it is still running")
            return [Verdict(target.name, [finding]) for target in targets]
        expected = {
            attempt: Expected(folder, outline_of(folder, last_attempt=attempt))
            for attempt in {last, *(target.last_attempt for target in targets)}
        }
        damage += expected[last].outline.damage
        verdicts = [Verdict("journal", [Finding("unchecked", "run", None, each) for each in damage])]
        if expected[last].outline.loss:
            verdicts[0].findings.append(Finding("missing", "run", None, expected[last].outline.problems[0]))
        for target in targets:
            verdict = self._verdict(folder, target, expected[target.last_attempt])
            if target.last_attempt < expected[last].outline.attempt:
                detail = f"later attempts did not use this tracker; sync --to {target.name} would send them"
                verdict.findings.append(Finding("unchecked", "run", None, detail))
            verdicts.append(verdict)
        return verdicts if verdicts[0].findings else verdicts[1:]

    def ask(
        self, folder: RunFolder, target: Target, expected: Expected, task: Fetch | Promote | None = None
    ) -> Answer:
        try:
            here = self._sync.set_up(folder, target, store=False)
            hooks = self._installed.get(here.choice.plugin).build(here.options)
        except SetupError as error:
            return Answer(error=str(error))
        hook = "on_promote" if isinstance(task, Promote) else "on_fetch" if task else "on_read_back"
        if not hooks.has(hook):
            return Answer(error=f"its plugin has no {hook} hook")
        state = Cursor.load(folder, here).state or _renamed_names(Cursor.load(folder, target).state)
        question = Question(os.fsencode(folder.path), here, expected.outline.identity, state, task)
        return self._readers.ask(question)

    def _verdict(self, folder: RunFolder, target: Target, expected: Expected) -> Verdict:
        answer, verdict = self.ask(folder, target, expected), Verdict(target.name, [])
        parts = [part for part in PARTS if is_stored(part, answer.kinds)]
        parts = [part for part in parts if target.takes_files or part not in ("artifacts", "versions")]
        if answer.error:
            verdict.findings = [Finding("unchecked", "run", None, answer.error)]
        elif not answer.has_run:
            moved = target.fingerprint != folder.fingerprint()
            where = "as it is set up here" if moved else target.location and f"at {target.location}"
            verdict.findings = [
                Finding("missing", "run", None, f"the tracker has no such run {where}".strip())
            ]
        else:
            if not target.takes_files:
                answer = msgspec.structs.replace(answer, artifacts=None, versions=None)
            asked = [*parts, *filter(expected.count, OPTIONAL_PARTS)]
            verdict.findings = [each for each in expected.compare(answer) if each.part in asked]
            verdict.compared = {
                part: expected.count(part, answer.kinds) for part in asked if answer.part(part) is not None
            }
        delivery = stored_state(folder, target)
        # A lost cursor makes delivery look pending, so that is reported only if the tracker lacks something.
        if uploads := Cursor.load(folder, target).uploads:
            labels = ", ".join(each.label for each in uploads[:3]) + (
                f" and {len(uploads) - 3:,} more" if uploads[3:] else ""
            )
            cause = f" ({delivery.error})" if delivery.error else ""
            verdict.findings.append(
                Finding("missing", "run", None, f"uploads are pending: {labels}{cause}; run trackhub sync")
            )
        elif verdict.findings and delivery.state != "delivered":
            verdict.findings.append(Finding("missing", "run", None, "delivery is pending; run trackhub sync"))
        if delivery.rejected:
            detail = f"{delivery.rejected:,} of its records were set aside during delivery"
            # Where everything was compared, what is really lacking has been named above.
            all_seen = all(
                part in verdict.compared or not expected.count(part, answer.kinds) for part in parts
            )
            verdict.findings.append(Finding("unchecked" if all_seen else "missing", "run", None, detail))
        return verdict


def _renamed_names(state: dict[str, Any]) -> dict[str, Any]:
    """Keep only `NameMap`'s entry of a moved run's state. The rest may hold another machine's paths."""
    return {key: value for key, value in state.items() if key == "renamed"}
