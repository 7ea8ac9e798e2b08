"""`read()` and `runs()`: recorded runs, from their journals alone."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from trackhub._base.messages import suggest, warn
from trackhub._base.public import public
from trackhub._contract.data import Artifact, Input, Media, Status
from trackhub._journal.console import console_of
from trackhub._journal.folder import RunFolder
from trackhub._reading.roles import RecordedRole, by_role

if TYPE_CHECKING:
    import pandas

    from trackhub._reading.outline import Outline


@public("trackhub")
def read(run: str | os.PathLike[str], *, dir: str | os.PathLike[str] | None = None) -> RecordedRun:
    """Read a run as it is now. It may still be training, and no tracker is needed.

    Args:
        run: Its id or a unique beginning of that, its name, or its folder.
        dir: Where the journals are; by default `.trackhub`, here or in the nearest folder above.

    Raises:
        SetupError: If there is no such run, several have the name, or a newer trackhub wrote it.
    """
    from trackhub._reading.lookup import find_run, settings_for_reading
    from trackhub._reading.outline import outline_of

    folder = find_run(settings_for_reading(dir).dir, os.fspath(run))
    outline = outline_of(folder)
    for message in outline.problems:
        warn(message)
    return RecordedRun(folder, outline)


@public("trackhub")
def runs(
    *,
    project: str | None = None,
    group: str | None = None,
    tags: Iterable[str] | None = None,
    where: str | Sequence[str] | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> list[RecordedRun]:
    """List the recorded runs, newest first. A run that cannot be read is left out, with a warning.

    Example:
        best = max(trackhub.runs(where="opt/lr < 0.05"), key=lambda run: run.summary["test/acc"])

    Args:
        project: Only this project's runs.
        group: Only this group's runs.
        tags: Only runs that have all of these.
        where: A condition on a param or metric, as for `trackhub runs --where`, or several that must all hold.
        dir: Where the journals are; by default `.trackhub`, here or in the nearest folder above.

    Raises:
        SetupError: If a condition is malformed, or names what none of the runs has.
    """
    from trackhub._reading.conditions import meeting, parse
    from trackhub._reading.listing import listed_in
    from trackhub._reading.lookup import settings_for_reading
    from trackhub._setup.settings import parse as parse_setting

    texts = where if isinstance(where, (list, tuple)) else [] if where is None else [where]
    conditions = [parse(text) for text in texts]
    required = parse_setting("tags", tags or (), "tags=")
    listed, unreadable = listed_in(settings_for_reading(dir).dir, project, group, required, lambda _: None)
    listed = meeting(conditions, listed)
    for message in (*(each for run in listed for each in run.outline.problems), *unreadable.values()):
        warn(message)
    return [RecordedRun(run.folder, run.outline) for run in listed]


@public("trackhub")
class RecordedRun:
    """A run as it was when `trackhub.read()` or `trackhub.runs()` made this object."""

    def __init__(self, folder: RunFolder, outline: Outline) -> None:
        self._folder = folder
        self._outline = outline

    @property
    def id(self) -> str:
        return self._outline.identity.id

    @property
    def project(self) -> str:
        return self._outline.identity.project

    @property
    def name(self) -> str:
        return self._outline.identity.name

    @property
    def group(self) -> str | None:
        return self._outline.identity.group

    @property
    def tags(self) -> tuple[str, ...]:
        return self._outline.identity.tags

    @property
    def note(self) -> str | None:
        """What `trackhub edit --note` has set."""
        return self._outline.note

    @property
    def parent(self) -> str | None:
        """The id of the run that this one is a child of."""
        parent = self._outline.identity.parent
        return parent.id if parent else None

    @property
    def environment(self) -> Mapping[str, str]:
        """The `command`, `host`, `git_commit` and so on of the last attempt that trained, as in `Run.environment`."""
        return self._outline.identity.environment

    @property
    def forked_from(self) -> tuple[str, int] | None:
        """The id of the run that this one is a fork of, and the step at which it branched off."""
        return self._outline.forked_from

    @property
    def created(self) -> float:
        """When the run's first attempt started, in Unix seconds."""
        return self._outline.identity.created

    @property
    def dir(self) -> Path:
        """The run's folder, which holds its journal."""
        return self._folder.path

    @property
    def status(self) -> Status | Literal["running"]:
        """The status of the last attempt that trained. It is "killed" if the process died without ending the run."""
        return self._outline.status

    @property
    def error(self) -> str | None:
        """The traceback of the exception that ended the run. None if none did, or the run has gone on since."""
        return self._outline.error

    @cached_property
    def console(self) -> str:
        """What the run had printed when this was first read. The middle of a long console is left out."""
        return console_of(self._folder, self._outline.attempt)

    @cached_property
    def roles(self) -> Mapping[str, RecordedRole]:
        """The processes that have joined the run, by their role."""
        return by_role(self._folder, self._outline.joiners.values())

    @property
    def params(self) -> Mapping[str, Any]:
        """Nested as logged, with the newest value of each key."""
        return self._outline.so_far.params

    @property
    def summary(self) -> Mapping[str, float | str]:
        return self._outline.so_far.summary

    @property
    def series_names(self) -> Sequence[str]:
        return tuple(self._outline.sketches)

    @property
    def axes(self) -> Mapping[str, str]:
        """For each series that `define_axis()` has given an axis, the name of that axis, if it was logged."""
        return {name: axis for name in self._outline.sketches if (axis := self._outline.axis_of(name))}

    @property
    def artifacts(self) -> Sequence[Artifact]:
        """Every artifact, and the newest checkpoint in each slot, oldest first.

        A `path` is gone once `trackhub clean` has freed it, or a live run has replaced that checkpoint.
        """
        artifacts, taken = [], set()
        for logged in reversed(self._outline.files.values()):
            file = logged.file
            at_home = file.fingerprint == self._folder.fingerprint()
            file = msgspec.structs.replace(
                file,
                original=file.original if at_home else None,
                aliases=tuple(alias for alias in file.aliases if (file.name, alias) not in taken),
            )
            taken |= {(file.name, alias) for alias in file.aliases}
            artifacts.append(file.as_artifact(logged.id, file.path_in(self.dir), logged.slot, logged.order))
        return tuple(reversed(artifacts))

    @property
    def inputs(self) -> Sequence[Input]:
        """What `use_artifact()` has recorded, each once."""
        return tuple(self._outline.inputs)

    @cached_property
    def media(self) -> Sequence[Media]:
        """Every rich value, oldest first, without those that a rewind put out of date. All are loaded at once."""
        loaded = (logged.load(self._folder, warn) for logged in self._outline.media)
        return tuple(media for media in loaded if media)

    def series(self, name: str) -> list[tuple[int, float]]:
        """Return a series' (step, value) pairs by rising step, without those that a rewind put out of date.

        Each call reads the journal. Raises `KeyError` for a name that is not in `series_names`.
        """
        steps, values = self._columns([name])[name]
        return sorted(zip(steps, values, strict=True), key=itemgetter(0))

    def dataframe(self, *names: str) -> pandas.DataFrame:
        """Return these series, by default all, with a row per step. It needs pandas.

        Of several values at one step, the last is taken.
        """
        import pandas

        columns = {}
        for name, (steps, values) in self._columns(names or self.series_names).items():
            column = pandas.Series(values, index=steps)
            columns[name] = column[~column.index.duplicated(keep="last")]
        return pandas.DataFrame(columns).sort_index().rename_axis("step")

    def __reduce__(self) -> tuple[Any, ...]:
        outline = msgspec.to_builtins(self._outline, builtin_types=(bytes,))
        return RecordedRun._from_pickle, (os.fspath(self.dir), outline)

    @classmethod
    def _from_pickle(cls, folder: str, outline: dict[str, Any]) -> RecordedRun:
        """Pickles name this method and hold plain data. Give each new field of `Outline` a default."""
        from trackhub._reading.outline import Outline

        return cls(RunFolder(Path(folder)), msgspec.convert(outline, Outline, builtin_types=(bytes,)))

    def __repr__(self) -> str:
        return f"<RecordedRun {self.project}/{self.name} id={self.id} {self.status}>"

    def _columns(self, names: Sequence[str]) -> dict[str, tuple[list[int], list[float]]]:
        for name in names:
            if name not in self._outline.sketches:
                raise KeyError(f"The run has no series {name!r}. {suggest(name, self.series_names)}")
        columns: dict[str, tuple[list[int], list[float]]] = {name: ([], []) for name in names}
        for chunk in self._outline.scalars(self._folder):
            if chunk.name in columns and not chunk.out_of_date:
                columns[chunk.name][0].extend(chunk.steps)
                columns[chunk.name][1].extend(chunk.values)
        return columns
