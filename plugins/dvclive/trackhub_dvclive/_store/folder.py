"""One run's folder, kept in step with its ledger."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from trackhub.plugin import Artifact, Attempts, Media, RunInfo, TrackerRun, flatten
from trackhub_dvclive._store import about, repository
from trackhub_dvclive._store import dvcyaml as _dvcyaml
from trackhub_dvclive._store import ledger as _ledger
from trackhub_dvclive._store import media as _media
from trackhub_dvclive._store import series as _series
from trackhub_dvclive._store.artifacts import ArtifactWriter, is_newer, is_same, warn_if_renamed
from trackhub_dvclive._store.ledger import Ledger, Version
from trackhub_dvclive._store.overview import Overview, read_params
from trackhub_dvclive._store.workspace import Mode, Workspace

if TYPE_CHECKING:
    from trackhub_dvclive._store.live import ManagedLive
    from trackhub_dvclive._store.studio import Studio


class RunFolder:
    def __init__(self, workspace: Workspace, run: TrackerRun) -> None:
        self._workspace = workspace
        self._shown: dict[str, str] = {}
        self._run = run
        self._live: ManagedLive | None = None
        self.studio: Studio | None = None
        self._is_closed = False
        with workspace.lock():
            self.path, mode = workspace.settle(run)
            self.is_new = _ledger.holder(self.path) != run.id
            self._ledger = _take_over(self.path, run, mode) if self.is_new else Ledger.load(self.path)
            self._ledger.commit()
            self._ledger.sweep()
            self._contents = self._ledger.contents
            self._overview = Overview(self.path)
            self.series = _series.SeriesWriter(self._ledger)
            self.series.defuse_headers()
            self._media = _media.MediaWriter(self._ledger)
            # An edit is no attempt at training, so the one before it stays the newest.
            is_edit = run.edit_only and not self.is_new
            if run.started > self._contents["attempt"] and not is_edit:
                note = None if self.is_new else self._contents["run"].get("note")
                self._contents["run"] = _description(run, note)
            notes = self._contents.copy() if is_edit else self._contents
            self.attempts = Attempts(run, cast(dict[str, Any], notes))
            self._artifacts = ArtifactWriter(self._ledger)
            self.flush(run)

    def native(self) -> ManagedLive:
        from trackhub_dvclive._store.live import ManagedLive

        self._live = self._live or ManagedLive(self.path, self._run, self._overview)
        return self._live

    def add_params(self, params: Mapping[str, Any]) -> None:
        old = flatten(self._contents["params"])
        for key, value in flatten(params).items():
            # Compared as text, since NaN differs from itself.
            if key in old and repr(old[key]) != repr(value):
                seen = self._contents["changed_params"].setdefault(key, [old[key]])
                if repr(value) not in map(repr, seen):
                    seen.append(value)
        self._contents["params"] = self.attempts.merge(self._contents["params"], copy.deepcopy(dict(params)))

    def add_summary(self, summary: Mapping[str, float | str]) -> None:
        self._contents["summary"] = self.attempts.merge(self._contents["summary"], summary)

    def add_media(self, run: RunInfo, media: Media) -> None:
        if self.attempts.is_rewound(media.step):
            return
        is_held = self._media.holds(media)
        if is_held and self._was_trimmed(run, media):
            return
        if files := _media.render(media.value):
            # Only the lock is needed to choose a place. The ledger is checked before anything is written.
            with self._workspace.lock():
                if stem := self._media.gap_for(media, files) if is_held else self._media.new_stem(run, media):
                    self._media.add(media, files, stem)
            if self._media.is_full:
                self.flush(run)

    def add_artifact(self, run: RunInfo, artifact: Artifact) -> None:
        """This runs beside the other hooks, and holds their lock only to rename files and write the ledger."""
        with self._writing():
            earlier = self._artifacts.versions(artifact)
        version = next((each for each in earlier if is_same(artifact, each)), None)
        if version is None and not all(is_newer(artifact, each) for each in earlier):
            return
        if version is None or not self._artifacts.is_intact(version, artifact):
            with self._artifacts.drafted(artifact), self._workspace.cache_lock(), self._writing():
                if version is None:
                    version = self._artifacts.write(artifact)
                    warn_if_renamed(run, version)
                else:
                    self._artifacts.restore(version)
        # DVC's cache keeps every version, so a file that keeps changing is cached only when the attempt ends.
        # The last checkpoint is the sign of that, and `finish()` waits for an upload however long it takes.
        if artifact.slot == "last":
            self._cache(run, lambda each: True)
        elif artifact.slot != "best" and all(each is version for each in earlier):
            self._cache(run, lambda each: each is version)

    def add_console(self, run: RunInfo, text: str, since: float) -> None:
        with self._writing():
            about.write(self._ledger, run, about.console_file(run, since), text)

    def add_error(self, run: RunInfo, traceback: str) -> None:
        with self._writing():
            if not self.attempts.is_late:
                self._contents["run"]["error"] = about.cause(traceback)
            elif self._contents["run"].get("status") == "finished":
                return
            about.write(self._ledger, run, about.ERROR, traceback)

    def add_provenance(self, run: RunInfo, packages: Sequence[str], dirty: bool | None, diff: str) -> None:
        with self._writing():
            if self.attempts.is_late and about.PACKAGES in self._contents.get("about", ()):
                return
            if dirty is not None and not self.attempts.is_late:
                self._contents["run"]["dirty"] = dirty
            about.write(self._ledger, run, about.PACKAGES, "".join(f"{each}\n" for each in packages))
            about.write(self._ledger, run, about.DIFF, diff)

    def edit(self, run: TrackerRun, name: str, tags: Sequence[str], note: str | None) -> None:
        with self._writing():
            # Before the commit, after which this edit counts as made.
            if about.edit(self._contents, run, name, tags, note) and note is not None:
                about.store(self.path, about.NOTE, note)
            self.flush(run)

    def rewind(self, run: RunInfo, step: int, time: float) -> None:
        with self._writing():
            self.flush(run)
            if (logged_before := self.attempts.rewind(step, time)) is not None:
                self.series.trim(step, logged_before)
                self._media.trim(step, logged_before)
                self.flush(run, prune=True)

    def end(self, run: RunInfo, status: str) -> None:
        with self._writing():
            if not self.attempts.is_late:
                self._contents["run"]["status"] = status
                if status == "finished":
                    about.write(self._ledger, run, about.ERROR, "")
            self.flush(run, prune=True)

    def cache_the_rest(self, run: RunInfo, *, images: bool) -> None:
        self._cache(run, lambda each: True)
        if images or _ledger.has_cached_images(self.path):
            with self._workspace.cache_lock():
                self._cache_images(run)

    def close(self) -> None:
        """An upload that is still under way then fails, and comes again on the next instance."""
        with self._workspace.one_thread:
            self._is_closed = True

    def flush(self, run: RunInfo, *, prune: bool = False) -> None:
        contents = self._contents
        with self._writing():
            points = self.series.write(run)
            pictures = self._media.write()
            if self._live:
                contents["plots"].update(self._live.take_plots())
                contents["native"] = sorted({*contents["native"], *self._live.take_files()})
            self._ledger.commit()

            if self._has_changed("params", contents["params"]) and contents["params"]:
                self._overview.add_params(contents["params"])
            if self._has_changed("run", [contents["run"], contents["changed_params"]]):
                self._overview.describe(contents)
            summary = self._overview.run_summary = _summary(contents)
            native = self._live.summary if self._live else {}
            if self._has_changed("summary", [native, summary]):
                self._overview.write_summary(native)
            self._declare(run, prune=prune)
        if self.studio and self._has_changed("studio", contents):
            self.studio.send(contents["params"], summary, points, pictures)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._workspace.lock():
            if self._is_closed:
                raise RuntimeError(f"{self.path} was closed.")
            self._ledger.check()
            yield

    def _was_trimmed(self, run: RunInfo, media: Media) -> bool:
        return any(
            started == run.started and media.time < time and media.step > step
            for started, time, step in self._contents["rewinds"]
        )

    def _has_changed(self, what: str, value: object) -> bool:
        before, self._shown[what] = self._shown.get(what), repr(value)
        return before != self._shown[what]

    def _declare(self, run: RunInfo, *, prune: bool) -> None:
        dvcyaml = self._workspace.dvcyaml_of(self.path)
        if dvcyaml is None:
            return
        folders: dict[str, dict[str, Any] | None] = {"plots/metrics": {"x": "step"}, "plots/images": None}
        plots = {path: definition for path, definition in folders.items() if (self.path / path).is_dir()}
        entries = _dvcyaml.Entries(
            params=[name for name in ("params.yaml", "run.yaml") if (self.path / name).exists()],
            metrics=["metrics.json"],
            plots={**plots, **self._contents["plots"]},
            artifacts=self._artifacts.definitions(),
        )
        if self._has_changed("dvc.yaml", entries) or prune:
            try:
                _dvcyaml.declare(dvcyaml, self.path, entries, prune=prune)
            except _dvcyaml.UnreadableError as error:
                run.warn(f"{dvcyaml} was left as it is, and does not list this run: {error}")

    def _cache(self, run: RunInfo, is_due: Callable[[Version], bool]) -> None:
        def due() -> list[Version]:
            versions = (each for each in self._contents["artifacts"] if is_due(each) and not each["cached"])
            return [each for each in versions if (self.path / each["path"]).exists()]

        if self._workspace.root is None or not due():
            return
        with self._workspace.cache_lock():
            versions = due()
            try:
                repository.cache(self._workspace.root, [self.path / each["path"] for each in versions])
            except repository.RepositoryError as error:
                run.warn(
                    f"The artifacts are in {self.path / 'artifacts'}, but DVC did not cache them: {error}"
                )
                return
            with self._writing():
                for version in versions:
                    version["cached"] = True
                self._ledger.commit()

    def _cache_images(self, run: RunInfo) -> None:
        images = self.path / _ledger.IMAGES
        if not images.is_dir():
            _ledger.remove(self.path, f"{_ledger.IMAGES}.dvc")
        elif self._workspace.root:
            try:
                repository.cache(self._workspace.root, [images])
            except repository.RepositoryError as error:
                run.warn(f"The images are in {images}, but DVC did not cache them: {error}")


def _take_over(folder: Path, run: RunInfo, mode: Mode) -> Ledger:
    folder.mkdir(parents=True, exist_ok=True)
    earlier, files = _ledger.read(folder), _ledger.run_files(folder)
    ledger = Ledger(folder, _ledger.empty(run.id, run.parent.id if run.parent else None))
    if mode != "continue":
        files += [version["path"] for version in earlier["artifacts"]] if earlier else []
        ledger.contents["loose"] = [file for file in files if file != _ledger.FILE]
    elif earlier:
        # The texts describe the earlier run alone.
        texts = list(earlier.pop("about", ()))
        ledger.contents = {**earlier, "id": run.id, "attempt": 0.0, "loose": [*earlier["loose"], *texts]}
    else:
        _series.SeriesWriter(ledger).adopt(files)
        ledger.contents["native"] = files
        ledger.contents["params"] = read_params(folder)
    return ledger


def _description(run: RunInfo, note: str | None) -> dict[str, Any]:
    description = {
        "id": run.id,
        "project": run.project,
        "name": run.name,
        "group": run.group,
        "tags": list(run.tags),
        "note": note,
        "parent": run.parent.id if run.parent else None,
        "status": "running",
        "environment": dict(run.environment),
    }
    return {key: value for key, value in description.items() if value}


def _summary(contents: _ledger.Contents) -> dict[str, Any]:
    """Lay out metrics.json as DVCLive does: the latest values, nested at each "/", and the step."""
    series = contents["series"]
    latest = {each["stored"]: each["latest"] for each in series.values() if each["latest"]}
    flat = {name: value for name, (_, value) in latest.items()}
    for name, value in contents["summary"].items():
        flat[_series.summary_key(contents, name)] = value
    if latest:
        flat["step"] = max(step for step, _ in latest.values())

    summary: dict[str, Any] = {}
    for name, value in flat.items():
        *groups, key = name.split("/")
        place = summary
        for depth, group in enumerate(groups):
            if "/".join(groups[: depth + 1]) in flat:
                # "time" is a number, so "time/load" cannot go inside it.
                key = "/".join([*groups[depth:], key])
                break
            place = place.setdefault(group, {})
        place[key] = str(value) if isinstance(value, float) and not math.isfinite(value) else value
    return summary
