"""A run's outline: its status, params, files and a sketch of each series. It is cached, and extended as a run grows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Literal

import msgspec

from trackhub._base.errors import SetupError
from trackhub._contract.axes import axis_of
from trackhub._contract.data import Input, Media, RecordId, Status
from trackhub._contract.info import Identity
from trackhub._contract.names import flatten
from trackhub._journal.diff import kept_diff
from trackhub._journal.folder import ID_PATTERN, RunFolder, source_name
from trackhub._journal.losses import Loss
from trackhub._journal.records import ROWS, Edit, Kind, Provenance, Record
from trackhub._journal.replay import AttemptSoFar, Replay, RunSoFar, Version, appended_rows, media_in
from trackhub._journal.roles import Joiner
from trackhub._journal.snapshots import StoredFile
from trackhub._reading import outline_cache
from trackhub._reading.series import Chunk, Sketch, chunks

GROWING_TABLE = "growing_table"
_MOST_ALERTS = 100
_WORTH_CACHING_BYTES = 8_000
_WORTH_ANNOUNCING_BYTES = 30_000_000
_STEP = Kind.STEP
_FOR_GUESTS = (Kind.AFTER, Kind.POSITION)
_ANY_STEP = sys.maxsize

Segments = dict[int, dict[str, int]]


class LoggedFile(msgspec.Struct, frozen=True):
    id: RecordId
    attempt: int
    slot: str | None
    file: StoredFile
    order: tuple[float, int] = (0.0, 0)

    @property
    def key(self) -> tuple[str, str | None]:
        return self.file.name, self.slot

    @property
    def label(self) -> str:
        return label(self.key)


class Alert(msgspec.Struct, frozen=True):
    text: str
    step: int
    time: float


class LoggedValue(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Where a rich value is in the journal."""

    name: str
    kind: str
    step: int
    attempt: int
    id: RecordId

    def load(self, folder: RunFolder, warn: Callable[[str], None]) -> Media | None:
        if record := folder.record(self.attempt, self.id):
            return media_in(self.id, record, warn)
        warn(f"The record of {self.name!r} at step {self.step} in {folder.path} is damaged.")
        return None


def label(key: tuple[str, str | None]) -> str:
    return f"{key[0]} ({key[1]})" if key[1] else key[0]


class Outline(msgspec.Struct, kw_only=True):
    """After any change to these fields, increase `_FORMAT` in `outline_cache.py`."""

    identity: Identity
    status: Status | Literal["running"] = "killed"
    last_time: float = 0.0
    note: str | None = None
    error: str | None = None
    """The traceback of the exception that the run ended with, unless it has gone on since."""
    alerts: list[Alert] = []
    """The newest hundred alerts, oldest first."""
    so_far: RunSoFar = msgspec.field(default_factory=RunSoFar)
    sketches: dict[str, Sketch] = {}
    """A sketch of each series, without the points that a rewind put out of date."""
    files: dict[str, LoggedFile] = {}
    """Oldest first: every artifact, and the newest checkpoint in each slot."""
    inputs: list[Input] = []
    input_samples: dict[str, str] = {}
    """The `files.sample()` of each input, by its digest."""
    media: list[LoggedValue] = []
    """The rich values, oldest first, without those that a rewind put out of date."""
    rankings: dict[str, Record] = {}
    """The newest `checkpoint` record of each ranking, by its name."""
    joiners: dict[str, Joiner] = {}
    """The joined processes by role and number, in the order in which they joined."""
    rewinds: list[int] = []
    rewound_in: list[float] = []
    """For each rewind, the start of its attempt."""
    emptied_slots: set[tuple[str, str | None]] = set()
    """The name and slot of each checkpoint that a rewind has taken back. Not every tracker can delete it."""
    forked_from: tuple[str, int] | None = None
    finished_at: int = -1
    """The step at which a training finished, unless a rewind has cut into it since."""
    kinds: set[Kind] = set()
    """The kinds of record that the journal has, apart from scalars."""
    param_keys: set[str] = set()
    """The flattened key of every param, including those that a later value has replaced."""
    elsewhere_until: int | None = None
    """If earlier attempts have their journal on another machine, the step up to which they ran."""
    damage: list[str] = []
    segments: Segments = {}
    """How many bytes of each segment have been read."""

    attempt: int = 0
    attempt_so_far: AttemptSoFar = msgspec.field(default_factory=AttemptSoFar)
    offsets: dict[str, int] = {}
    joined_segments: set[str] = set()
    ending: Status | None = None
    error_attempt: int = 0
    provenances: list[tuple[int, RecordId]] = []
    """The attempt and id of each `provenance` record. The records themselves are large, and seldom needed."""
    furthest_step: int = 0
    counted_step: int | None = None
    """The trainer's own count of steps, or None if it has logged values without counting steps."""
    resumed_at: int | None = None
    """The step that the last attempt resumed at, while it has not trained and so has not written its rewind."""
    loss: Loss = Loss()
    """What a full disk did not take."""

    @property
    def step(self) -> int:
        """How far training got. The highest step logged will not do, since a series can have its own axis."""
        if self.counted_step is not None:
            return self.counted_step
        # A system monitor's steps may be just the count of its samples.
        own = [each for name, each in self.sketches.items() if not name.startswith("system/")]
        ends = [(each.count, each.last[0]) for each in own if each.last[0] > 0]
        _, main_end = max(ends, key=lambda each: (each[0], -each[1]), default=(0, 0))
        # The series with the most points is taken to count steps. One that counts samples or tokens goes much further.
        return max((end for _, end in ends if end <= 2 * main_end), default=0)

    @property
    def problems(self) -> list[str]:
        """Messages about what a full disk did not take, and then about any damage."""
        fate = "not written so far" if self.status == "running" else "lost"
        loss = f"The disk was full during the run {self.identity.id}: {self.loss} {fate}."
        return [loss, *self.damage] if self.loss else self.damage

    def axis_of(self, name: str) -> str | None:
        """Return the series that `name` is drawn against, or None if it has no axis or the axis was never logged."""
        axis = axis_of(name, self.so_far.axes)
        return axis if axis in self.sketches else None

    def provenance(self, folder: RunFolder) -> Provenance | None:
        """Return the newest provenance, skipping attempts that keep the run's earlier environment."""
        for attempt, id in reversed(self.provenances):
            if folder.identity(attempt) == folder.identity_as_written(attempt):
                record = folder.record(attempt, id)
                found = record.parsed(Provenance) if record else None
                return found and msgspec.structs.replace(found, diff=found.diff or kept_diff(folder, attempt))
        return None

    def scalars(self, folder: RunFolder) -> Iterator[Chunk]:
        """Stream the points that this outline was made from."""
        return chunks(self._records(folder), self.rewinds)

    def rows(self, folder: RunFolder) -> Iterator[Record]:
        """Stream the scalars as they were logged, without those that a rewind put out of date."""
        ahead = self.rewinds
        limit = min(ahead, default=_ANY_STEP)
        for record in self._records(folder):
            if record.kind is Kind.REWIND:
                ahead = ahead[1:]
                limit = min(ahead, default=_ANY_STEP)
            elif record.kind in ROWS and record.step <= limit:
                yield record

    def _records(self, folder: RunFolder) -> Iterator[Record]:
        return chain.from_iterable(folder.records(sizes, lambda _: None) for sizes in self.segments.values())


def outline_of(
    folder: RunFolder,
    *,
    cache: bool = True,
    store: bool = True,
    last_attempt: int | None = None,
    announce: Callable[[str], None] = lambda _: None,
) -> Outline:
    """Read a run's outline. With `store=False`, a cache is used but none is written.

    Raises `SetupError` for a folder that holds no run that this release can read.
    """
    # Ask before reading. Otherwise a run that ends in between would look dead without an `end` record, and so killed.
    live = folder.is_live(last_attempt)
    segments = folder.segments()
    if last_attempt is not None:
        cache, segments = False, {number: segments[number] for number in segments if number <= last_attempt}
    outline = outline_cache.load(folder, Outline) if cache else None
    if not (outline and _only_grew(outline, segments)):
        outline = Outline(identity=folder.newest()[1])
    reader = _OutlineBuilder(folder, outline)
    if outline.segments != segments:
        if (unread := _size(segments) - _size(outline.segments)) > _WORTH_ANNOUNCING_BYTES:
            announce(f"reading {unread // 1_000_000:,} MB of journal in {folder.path}")
        try:
            reader.extend(segments)
        except (TypeError, OverflowError) as error:
            raise SetupError(f"{folder.path} holds a record that cannot be read ({error}).") from None
        if cache and store and _size(segments) > _WORTH_CACHING_BYTES:
            outline_cache.store(folder, outline)
    # The cache is stored first, since it must not record a live attempt as ended.
    reader.end_attempt()
    outline.status = outline.ending or ("running" if live else folder.status_without_end(outline.attempt))
    # An attempt that reopened the run may have begun to train since the cache was stored.
    outline.identity = folder.identity(outline.attempt) or outline.identity
    if edit := outline.attempt_so_far.edit:
        outline.identity = edit.applied_to(outline.identity)
    if outline.error and (outline.status == "finished" or _has_gone_on(folder, outline)):
        outline.error = None
    outline.loss = sum((loss for number, loss in folder.losses().items() if number in segments), Loss())
    return outline


def _has_gone_on(folder: RunFolder, outline: Outline) -> bool:
    later = range(outline.error_attempt + 1, outline.attempt + 1)
    return any(folder.identity(number) and not folder.prior_outcome(number) for number in later)


def _size(segments: Segments) -> int:
    return sum(sum(sizes.values()) for sizes in segments.values())


class _OutlineBuilder:
    """Stands in for a tracker, so that params, summary and files are just those that trackers get."""

    def __init__(self, folder: RunFolder, outline: Outline) -> None:
        self.outline = outline
        self._folder = folder
        self._replay = Replay(self, outline.so_far, outline.attempt_so_far, outline.identity.started)

    def extend(self, segments: Segments) -> None:
        outline = self.outline
        known_rewinds = len(outline.rewinds)
        self._sketch(chunks(self._unread(segments), ()))
        outline.segments = segments
        if len(outline.rewinds) > known_rewinds:
            # A sketch cannot forget a point, and the rewinds were not known beforehand.
            outline.sketches = {}
            self._sketch(outline.scalars(self._folder))

    def end_attempt(self) -> None:
        self._replay.end("killed", self.outline.last_time)

    def _sketch(self, scalars: Iterator[Chunk]) -> None:
        for chunk in scalars:
            if not chunk.out_of_date:
                self.outline.sketches.setdefault(chunk.name, Sketch()).add(chunk.steps, chunk.values)

    def _unread(self, segments: Segments) -> Iterator[Record]:
        outline = self.outline
        for number, sizes in segments.items():
            if number < outline.attempt or (number > outline.attempt and not self._begin(number, sizes)):
                continue
            joined = outline.joined_segments
            for record, segment, start, end in self._folder.read(sizes, dict(outline.offsets), self.warn):
                if record.kind is _STEP:
                    outline.counted_step = record.step
                elif record.kind not in ROWS:
                    self._follow(RecordId(source_name(outline.identity, segment), start), record)
                    if record.kind is Kind.JOINED:
                        joined.add(segment)
                # An evaluation next month does not make the training a month long.
                if segment not in joined and record.kind not in _FOR_GUESTS:
                    outline.last_time = record.time
                    if record.step > outline.furthest_step:
                        outline.furthest_step = record.step
                outline.offsets[segment] = end
                yield record

    def _begin(self, number: int, sizes: dict[str, int]) -> bool:
        outline = self.outline
        identity = self._folder.identity(number)
        if not identity:
            if not next(self._folder.read(sizes, {}, self.warn), None):
                return False
            self.warn(f"Both copies of the head of attempt {number} in {self._folder.path} are damaged.")
        elif not outline.attempt and identity.started > identity.created:
            outline.elsewhere_until = _ANY_STEP
        self.end_attempt()
        outline.identity = identity or outline.identity
        outline.forked_from = outline.identity.forked_from or outline.forked_from
        outline.attempt, outline.attempt_so_far = number, AttemptSoFar()
        outline.offsets, outline.ending, outline.resumed_at = {}, None, None
        self._replay = Replay(self, outline.so_far, outline.attempt_so_far, outline.identity.started)
        return True

    def _follow(self, id: RecordId, record: Record) -> None:
        outline = self.outline
        outline.kinds.add(record.kind)
        if record.kind is Kind.END:
            outline.ending = record.status
            if record.status == "finished" and not self._folder.prior_outcome(outline.attempt):
                outline.finished_at = record.step or outline.furthest_step
        elif record.kind is Kind.PARAMS:
            outline.param_keys.update(flatten(record.body))
        elif record.kind is Kind.ERROR:
            outline.error, outline.error_attempt = str(record.body.get("traceback", "")), outline.attempt
        elif record.kind is Kind.JOINED and (joiner := record.parsed(Joiner)):
            key = f"{joiner.role}/{joiner.number}"
            if ID_PATTERN.fullmatch(joiner.role) and (joiner.status or key not in outline.joiners):
                outline.joiners[key] = joiner
        elif record.kind is Kind.CHECKPOINT:
            outline.rankings[str(record.body.get("name"))] = record
        elif record.kind is Kind.ALERT:
            outline.alerts.append(Alert(str(record.body.get("text", "")), record.step, record.time))
            del outline.alerts[:-_MOST_ALERTS]
        elif record.kind is Kind.INPUT and "sample" in record.body:
            outline.input_samples[str(record.body.get("digest"))] = str(record.body["sample"])
        elif record.kind is Kind.PROVENANCE:
            outline.provenances.append((outline.attempt, id))
        elif record.kind is Kind.EDIT and (edit := record.parsed(Edit)) and edit.note is not None:
            outline.note = edit.note or None
        elif record.kind is Kind.MEDIA:
            name, value = str(record.body.get("name")), record.body.get("value")
            kind = str(value.get("kind")) if isinstance(value, dict) else "unknown"
            kind = GROWING_TABLE if appended_rows(record) else kind
            outline.media.append(LoggedValue(name, kind, record.step, outline.attempt, id))
        elif record.kind is Kind.POSITION:
            outline.resumed_at = record.step
        elif record.kind is Kind.REWIND:
            outline.resumed_at = None
            self._rewind(record)
        self._replay.feed(id, record)

    def _rewind(self, record: Record) -> None:
        outline, identity = self.outline, self.outline.identity
        # In format 1, a fork is known by its environment, and its step by its first rewind.
        if not outline.forked_from and (parent := identity.environment.get("forked_from")):
            outline.forked_from = parent, record.step
        outline.rewinds.append(record.step)
        outline.rewound_in.append(identity.started)
        outline.media = [each for each in outline.media if each.step <= record.step]
        for slot, name in record.body.get("slots", ()):
            outline.files.pop(f"{slot}/{name}", None)
            outline.emptied_slots.add((name, slot))
        if record.step < outline.finished_at:
            outline.finished_at = -1
        if outline.counted_step is not None:
            outline.counted_step = record.step if record.body.get("stepped") else None
        # A resume at a step that this journal never reached ran on another machine, unless the run is a new fork.
        is_beyond = record.step > outline.furthest_step or outline.elsewhere_until == _ANY_STEP
        if is_beyond and identity.started > identity.created:
            outline.elsewhere_until = record.step

    # What the replay calls

    def has(self, hook: str) -> bool:
        return hook in ("on_artifact", "on_input")

    def call(self, hook: str, **arguments: Any) -> None:
        if hook == "on_input" and arguments["input"] not in self.outline.inputs:
            self.outline.inputs.append(arguments["input"])

    def take_media(self, id: RecordId, record: Record) -> None:
        """Never called, since `has()` asks only for files and inputs."""

    def take_table(self, name: str) -> None:
        """Never called, like `take_media()`."""

    def take_file(self, version: Version) -> None:
        file, files = version.file, self.outline.files
        key = f"{version.slot}/{file.name}" if version.slot else file.token
        files.pop(key, None)
        files[key] = LoggedFile(version.id, self.outline.attempt, version.slot, file, version.order)

    def warn(self, message: str) -> None:
        if message not in self.outline.damage:
            self.outline.damage.append(message)


def _only_grew(outline: Outline, segments: Segments) -> bool:
    """Whether all that is new lies after what was read."""
    for number in outline.segments.keys() | segments.keys():
        before, now = outline.segments.get(number, {}), segments.get(number, {})
        if number < outline.attempt and before != now:
            return False
        if any(now.get(name, -1) < size for name, size in before.items()):
            return False
    return True
