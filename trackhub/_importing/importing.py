"""Adding what is new in a found run to its journal. Each attempt appears whole or not at all."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.files import writable_folder
from trackhub._base.locks import locked
from trackhub._base.secrets import mask_text
from trackhub._contract.info import Identity
from trackhub._importing.attachments import new_files
from trackhub._importing.draft import Draft, Stretch, is_time
from trackhub._importing.earlier_rules import RULES, imported_earlier
from trackhub._importing.imported import OUTPUT, PART, ImportedRun, changed
from trackhub._importing.names import run_id
from trackhub._importing.output import Output
from trackhub._importing.search import Finding
from trackhub._journal.diff import keep_diff
from trackhub._journal.folder import RunFolder, make_root
from trackhub._journal.frames import FORMAT, framed
from trackhub._journal.order import start_after
from trackhub._journal.records import Edit, Kind, Provenance
from trackhub._run.context.provenance import MOST_DIFF_BYTES
from trackhub._run.logging.clock import Clock
from trackhub._setup.settings import Settings
from trackhub._setup.targets import saved_targets
from trackhub._values.params import text_of
from trackhub.sources import FoundRun


class Outcome(msgspec.Struct, kw_only=True):
    """One line of the report."""

    id: str | None = None
    name: str
    project: str | None = None
    format: str
    origin: str
    status: str | None = None
    outcome: Literal["new", "grown", "unchanged", "empty", "unreadable"]
    added: dict[str, int] = {}
    left_out: dict[str, int] = {}
    damage: list[str] = []
    notes: list[str] = []
    trackers: dict[str, str] = {}


@contextlib.contextmanager
def importer(settings: Settings, project: str | None, *, dry_run: bool) -> Iterator[Importer]:
    if dry_run:
        with tempfile.TemporaryDirectory() as folder:
            yield Importer(settings, project, Path(folder, "draft"), dry_run=True)
        return
    make_root(writable_folder(settings.dir, fix="Choose another folder with --dir or TRACKHUB_DIR."))
    scratch = settings.dir / ".import"
    # Two imports at once could both find that a run is new.
    with locked(settings.dir / ".import.lock"):
        try:
            yield Importer(settings, project, scratch, dry_run=False)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


class Importer:
    def __init__(self, settings: Settings, project: str | None, scratch: Path, *, dry_run: bool) -> None:
        self._settings = settings
        self._project = project
        self._scratch = scratch
        self._dry_run = dry_run
        self._names: dict[str, str] = {}
        """The names of the runs imported so far, by id. They tell a rerun from a copy where there are no times."""
        self._earlier: dict[str, RunFolder] = {}
        """By key, the journal of each run that was imported under earlier rules. Its new parts go there too."""

    def take(self, finding: Finding, show: Callable[[int], None] = lambda _: None) -> Outcome:
        run = finding.run
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        draft = Draft(run, self._scratch, show)
        outcome = Outcome(name=text_of(run.name), format=run.format, origin=_origin(run), outcome="empty")
        outcome.notes += run.remarks
        try:
            # Keep an empty run if its format records when it was created, as for the parent of a sweep.
            if not draft.is_empty or (run.created is not None and not draft.damage):
                self._store(draft, finding.root, outcome)
        except SetupError as error:
            draft.note_damage(str(error))
        if draft.damage and outcome.outcome == "empty":
            outcome.outcome = "unreadable"
        outcome.left_out = dict(draft.left_out)
        outcome.damage = [mask_text(text_of(message)) for message in draft.damage]
        return outcome

    def _store(self, draft: Draft, root: Path | None, outcome: Outcome) -> None:
        folder, imported = self._journal_for(draft, outcome)
        exists = bool(folder.segments())
        earlier = folder.newest()[1] if exists else None
        identity = self._identity(draft.run, folder.path.name, draft.first_time, earlier)
        if self._project not in (None, identity.project):
            outcome.notes.append(f"It stays in its project, {identity.project!r}.")
        addition = _Addition(draft, imported, identity, earlier)
        attempts = [] if imported.has_all else list(addition.attempts(root, copy=not self._dry_run))
        outcome.id, outcome.project, outcome.name = identity.id, identity.project, identity.name
        outcome.status = addition.status
        outcome.outcome = "new" if not exists else "grown" if attempts else "unchanged"
        outcome.added = dict(+addition.added)
        if attempts and not self._dry_run:
            self._commit(folder, attempts, draft.output, imported.output)
            if addition.diff:
                keep_diff(folder, max(folder.segments()), addition.diff)

    def _journal_for(self, draft: Draft, outcome: Outcome) -> tuple[RunFolder, ImportedRun]:
        """Find the run's journal. Without ids, a key comes from a run's first values, which two runs can share."""
        run = draft.run
        if earlier := imported_earlier(self._settings.dir, draft):
            self._earlier[run.key] = earlier[0]
            return earlier
        if run.part and run.key in self._earlier:
            return self._earlier[run.key], ImportedRun(self._earlier[run.key], text_of(run.part))
        key = run.key
        if (
            run.key_before_upgrade
            and RunFolder(self._settings.dir / run_id(run.key_before_upgrade)).segments()
        ):
            key = run.key_before_upgrade
        for ordinal in itertools.count():
            folder = RunFolder(self._settings.dir / run_id(key, ordinal))
            # Without times, the same values under another name are a rerun with the same seed, and not a copy.
            if not run.has_times and self._names.get(folder.path.name, run.name) != run.name:
                continue
            folder.refuse_links()
            imported = ImportedRun(folder, text_of(run.part))
            has_other_params = run.has_fixed_params and imported.contradicts(draft.params)
            if not has_other_params and imported.agrees_with(draft.records):
                break
        self._names[folder.path.name] = run.name
        if ordinal and not folder.segments():
            outcome.notes.append(f"It begins like {run_id(key)}, but is a run of its own.")
        return folder, imported

    def _identity(self, run: FoundRun, id: str, first_time: float, earlier: Identity | None) -> Identity:
        times = (run.created, first_time, _file_time(run.origin))
        created = next(float(time) for time in times if time is not None and is_time(time))
        project = self._project or run.project or self._settings.project
        facts = {**run.environment, "imported_from": _origin(run), "imported_format": run.format}
        facts[RULES] = "2"
        if run.part:
            facts[PART] = run.part
        if not run.has_times:
            facts["imported_times"] = "the file's own time, since the format has none"
        parent = self._identity(run.parent, run_id(run.parent.key), created, None) if run.parent else None
        identity = Identity(
            id=id,
            project=text_of(project or Path.cwd().name or "default"),
            name=text_of(run.name) or id,
            group=text_of(run.group) if run.group else None,
            tags=tuple(dict.fromkeys(mask_text(text_of(tag)) for tag in run.tags)),
            given=("project", "name", "id") if project else ("name", "id"),
            parent=parent and msgspec.structs.replace(parent, environment={}),
            created=created,
            started=created,
            environment={
                text_of(key): text_of(fact) if key == PART else mask_text(text_of(fact))
                for key, fact in facts.items()
            },
        )
        # Keep the earlier identity, since a name can come from the path, which may have changed.
        return msgspec.structs.replace(earlier or identity, started=created, environment=identity.environment)

    def _commit(self, folder: RunFolder, attempts: list[Path], output: Output, output_start: int) -> None:
        if folder.is_live():
            raise SetupError(
                f"The run {folder.path.name} is open in another process. Import it once that ends."
            )
        for snapshot in self._scratch.glob("files/*"):
            (folder.path / "files").mkdir(parents=True, exist_ok=True)
            snapshot.rename(folder.path / "files" / snapshot.name)
        for attempt in attempts:
            if attempt is attempts[-1] and output.size > output_start:
                output.copy_to(folder, max(folder.segments(), default=0) + 1, output_start)
            last = folder.adopt_attempt(attempt)
        # Update the targets, so that a plain `trackhub sync` sends the new part to the trackers that have the rest.
        for target in saved_targets(folder, lambda _: None):
            msgspec.structs.replace(target, last_attempt=last).save(folder)


class _Addition:
    """What a draft has that its journal lacks, written as the segments of further attempts."""

    def __init__(
        self, draft: Draft, imported: ImportedRun, identity: Identity, earlier: Identity | None
    ) -> None:
        self.added: Counter[str] = Counter()
        self.status = draft.status(draft.stretches[-1])
        self.diff: str | None = None
        self._draft = draft
        self._imported = imported
        self._identity = identity
        self._last_start = earlier.started if earlier else None
        self._is_first = imported.status is None

    def attempts(self, root: Path | None, *, copy: bool) -> Iterator[Path]:
        draft, imported = self._draft, self._imported
        params = changed(imported.so_far.params, draft.params)
        axes = changed(imported.so_far.axes, draft.axes)
        for number, stretch in enumerate(draft.stretches):
            is_last = stretch is draft.stretches[-1]
            # Skip a restart if the journal already has values from after it, since the rewind would hide those.
            restart = stretch.restart if number > imported.restarts and not +imported.points else None
            values, first_time = self._new_values(stretch)
            status = draft.status(stretch)
            ended = (stretch.end and stretch.end.time) or stretch.last_time or self._identity.started
            tail: list[tuple[Kind, float, int, None, dict[str, Any]]] = []
            end: dict[str, Any] = {}
            if is_last:
                # An older copy of the source must not take the run back to how it was then.
                if +imported.points and not self.added["scalars"]:
                    params, self.status = {}, imported.status or status
                    status = self.status
                elif summary := changed(imported.so_far.summary, draft.summary):
                    tail.append((Kind.SUMMARY, ended, draft.last_step, None, summary))
                    self.added["summary"] = len(summary)
                for file in new_files(draft, root, imported.files, ended, copy=copy):
                    tail.append((Kind.ARTIFACT, file["time"], file["step"], None, file))
                    self.added["files"] += 1
                for text, step, time in map(msgspec.structs.astuple, draft.alerts):
                    if _is_beyond(imported.alerts, text):
                        step = draft.last_step if step is None else step
                        tail.append((Kind.ALERT, float(time or ended), step, None, {"text": text}))
                tail += [(kind, ended, draft.last_step, None, body) for kind, body in self._facts()]
                if draft.output.size > imported.output:
                    end[OUTPUT] = draft.output.size
            is_due = (self._is_first and not number) or (
                is_last and (params or axes or status != imported.status)
            )
            if not (is_due or restart or tail or end or values.stat().st_size):
                continue
            path = stretch.path.with_suffix(".journal")
            with path.open("wb") as segment:
                started = self._write_head(segment, restart.time if restart else first_time)
                if restart:
                    clock = msgspec.to_builtins(Clock(step=max(restart.step, 0), stepped=True))
                    segment.write(framed((Kind.REWIND, started, restart.step, None, clock)))
                if params:
                    segment.write(framed((Kind.PARAMS, started, 0, None, params)))
                    self.added["params"], params = len(params), {}
                if axes:  # Ahead of the values, since some trackers store the axis beside each point.
                    segment.write(framed((Kind.AXES, started, 0, None, axes)))
                    axes = {}
                with values.open("rb") as reader:
                    shutil.copyfileobj(reader, segment)
                tail.append(
                    (Kind.END, float(max(ended, started)), draft.last_step, None, {"status": status, **end})
                )
                segment.writelines(map(framed, tail))
                segment.flush()
                if copy:
                    os.fsync(segment.fileno())
            values.unlink()
            yield path
        if self._is_first:
            self.added.update(scalars=draft.scalars, media=draft.media)

    def _facts(self) -> Iterator[tuple[Kind, dict[str, Any]]]:
        found, identity = self._draft.provenance, self._identity
        if found and not self._imported.has_provenance:
            self.diff = found.diff and mask_text(text_of(found.diff)[:MOST_DIFF_BYTES])
            packages = tuple(mask_text(text_of(each)) for each in found.packages)
            yield Kind.PROVENANCE, msgspec.to_builtins(Provenance(packages, True if self.diff else None))
        for input in dict.fromkeys(self._draft.inputs):
            if input not in self._imported.inputs:
                yield Kind.INPUT, msgspec.to_builtins(input)
        # Write the note only once, so that a later import does not undo a `trackhub edit`.
        if self._draft.run.note and self._is_first:
            note = mask_text(text_of(self._draft.run.note))
            yield Kind.EDIT, msgspec.to_builtins(Edit(identity.name, identity.tags, note))

    def _write_head(self, segment: BinaryIO, time: float | None) -> float:
        started = self._identity.started if time is None else time
        self._last_start = started = start_after(self._last_start, started)
        head = msgspec.to_builtins(msgspec.structs.replace(self._identity, started=started))
        segment.write(framed((Kind.START, started, 0, None, {"format": FORMAT, **head})) * 2)
        return started

    def _new_values(self, stretch: Stretch) -> tuple[Path, float | None]:
        """Return a file of the frames that the journal lacks, and the time of the first."""
        if self._is_first:
            return stretch.path, None
        path, first_time = stretch.path.with_suffix(".new"), None
        with path.open("wb") as file:
            for record in stretch.records():
                body = record.body
                if record.kind is Kind.MEDIA:
                    body = body if _is_beyond(self._imported.media, body["name"]) else {}
                else:
                    body = {
                        name: value for name, value in body.items() if _is_beyond(self._imported.points, name)
                    }
                if body:
                    self.added.update({"media": 1} if record.kind is Kind.MEDIA else {"scalars": len(body)})
                    first_time = record.time if first_time is None else first_time
                    file.write(framed((record.kind, record.time, record.step, None, body)))
        return path, first_time


def _is_beyond(imported: Counter[str], name: str) -> bool:
    """Count off one of the values that the journal has for `name`. Return True once there are none left."""
    imported[name] -= 1
    return imported[name] < 0


def _origin(run: FoundRun) -> str:
    return mask_text(text_of(run.origin))


def _file_time(origin: Path | str) -> float:
    return max(os.path.getmtime(origin), 0) if os.path.exists(origin) else 0.0
