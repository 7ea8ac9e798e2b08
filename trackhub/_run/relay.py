"""What capture may do with a run, beyond what an adapter may. It relays what a script has told another tracker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from trackhub._base.messages import say
from trackhub._base.secrets import mask_text
from trackhub._contract.data import Input
from trackhub._journal.inputs import plain_input
from trackhub._journal.records import Edit, Kind
from trackhub._run.announcing import say_end
from trackhub._run.logging.clock import Clock
from trackhub._run.opening.open_run import optional
from trackhub._run.parts import Parts
from trackhub._setup.discovery import Installed
from trackhub._setup.home import in_launch_folder
from trackhub._setup.targets import Choice, configure
from trackhub._values.params import plain_params, text_of
from trackhub._values.scalars import whole_number
from trackhub._workers.process import Context
from trackhub._workers.trackers import Trackers


class Relay:
    def __init__(self, parts: Parts) -> None:
        self.records = parts.setup.records
        self._parts = parts

    @property
    def choices(self) -> list[Choice]:
        return self._parts.setup.trackers

    def log(self, values: Any, step: Any, time: float | None = None) -> None:
        """Log values with their original time. A captured script calls no `step()`, so any value counts as training."""
        timeline = self._parts.timeline
        if timeline.training.is_awaited:
            with self._parts.recorder.lock:
                rewind = timeline.training.pending.rewind
                if not rewind or (whole_number(step) or 0) > rewind.step:
                    timeline.training.begin()
        timeline.log(values, step, time)

    def highest_step(self) -> int:
        """Return the step that the run has reached, or -1 if it has no scalars. This reads the journal."""
        from trackhub._reading.outline import outline_of

        outline = outline_of(folder) if (folder := self._parts.recorder.folder) else None
        return outline.step if outline and outline.sketches else -1

    def stand_at(self, step: int) -> None:
        clock = self._parts.recorder.clock
        clock.step, clock.stepped = step, True

    def rewind_to(self, step: int) -> None:
        """Put all values after `step`, which can be -1, out of date."""
        timeline = self._parts.timeline
        with self._parts.recorder.lock:
            timeline.go_back_to(Clock(step=max(step, 0), stepped=True), max(step, -1))
            timeline.training.begin()

    def log_file(
        self, path: Path, name: str, type: str, aliases: Sequence[str], metadata: Mapping[str, Any], step: Any
    ) -> None:
        plain = plain_params(metadata, self._parts.warn)
        aliases = [text_of(alias) for alias in aliases]
        self._parts.files.artifact(
            path, text_of(name), text_of(type), aliases, plain, True, whole_number(step)
        )

    def add_input(self, input: Input) -> None:
        self._parts.inputs.add(plain_input(input.name, input.type, input.uri, input.digest))

    def replace_file(self, path: Path, name: str, type: str, step: Any) -> None:
        self._parts.files.replace(path, text_of(name), text_of(type), whole_number(step))

    def edit(self, name: str | None, tags: Sequence[str] | None, note: str | None) -> None:
        """Change the run's name, tags or note. An argument that is None changes nothing."""
        parts, old = self._parts, self._parts.identity
        edit = Edit(
            text_of(name) if name else old.name,
            old.tags if tags is None else tuple(dict.fromkeys(mask_text(text_of(tag)) for tag in tags)),
            note and mask_text(text_of(note)),
        )
        if edit != Edit(old.name, old.tags):
            parts.names.add(old.name)
            parts.identity = edit.applied_to(old)
            parts.recorder.emit(Kind.EDIT, msgspec.to_builtins(edit))
            if parts.recorder.folder:
                parts.recorder.folder.note_edit(parts.recorder.attempt, edit)

    def add_trackers(self, choices: Sequence[Choice]) -> None:
        """Begin further deliveries, which start with the run's first record."""
        parts, recorder = self._parts, self._parts.recorder
        if not (recorder.folder and recorder.trackers):
            return
        for choice in choices:
            with (
                optional(msgspec.structs.replace(choice, named=False), False, parts.warn),
                in_launch_folder(),
            ):
                installed = Installed(rescan=False)
                target = configure(
                    choice, installed, recorder.folder, parts.identity, recorder.attempt, parts.warn
                )
                target.save(recorder.folder)
                recorder.trackers.add(recorder.folder, target, parts.warn, Context.current())
                parts.setup = msgspec.structs.replace(
                    parts.setup,
                    trackers=[*parts.setup.trackers, target.choice],
                    resolved=parts.setup.resolved | {target.name: target.resolved},
                )
                say(
                    f"run {parts.identity.name} also goes to {target.name} ({target.location})".removesuffix(
                        " ()"
                    )
                )

    def end_without_waiting(self, waiter: Trackers | None) -> Trackers | None:
        """Have `waiter` wait for this run's delivery instead of `finish()`. Return it, or a new one if it is None."""
        parts, trackers = self._parts, self._parts.recorder.trackers
        parts.waiter = waiter or (trackers and trackers.without_any())
        return parts.waiter

    def note_error(self, error: BaseException | None) -> None:
        """Have the run's end record this exception."""
        self._parts.error = error

    def say_end(self) -> None:
        """Print the run's last line. Call this once the waiter has finished."""
        if trackers := self._parts.recorder.trackers:
            say_end(self._parts, trackers.wait(0))
