"""The hooks."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from trackhub import hookimpl
from trackhub.plugin import (
    Artifact,
    Destination,
    Media,
    ReadBack,
    Row,
    RunInfo,
    SetupError,
    Status,
    TrackerRun,
    background,
    writable_folder,
)
from trackhub_dvclive._store import ledger
from trackhub_dvclive._store.task import Task
from trackhub_dvclive._store.workspace import Mode, Workspace, absolute, scripts_dvcyamls

if TYPE_CHECKING:
    from dvclive.live import Live

    from trackhub_dvclive._store.folder import RunFolder

_SECONDS_FOR_AN_ORDINARY_SAVE = 5


class DVCLiveTracker:
    """Writes a run in DVCLive's layout, for `dvc metrics`, `dvc params`, `dvc plots` and `dvc exp`.

    `dir` is the folder; a run that would overwrite a live or unsaved one gets `<dir>-<name>`. `dvcyaml` is
    the file that lists it, or False for none. `save_dvc_exp`, `exp_name` and `exp_message` concern the
    experiment that is saved at the end, in a DVC repository, by default only if the tracker was named.
    `cache_images` puts pictures in DVC's cache, and not in git.
    """

    requires = ("dvclive",)
    preloads = ()
    min_versions: ClassVar = {"dvclive": "3.4", "dvc": "3.50", "pillow": "10.1"}

    def __init__(
        self,
        *,
        dir: str | os.PathLike[str] = "dvclive",
        dvcyaml: str | os.PathLike[str] | bool = True,
        save_dvc_exp: bool | None = None,
        exp_name: str | None = None,
        exp_message: str | None = None,
        cache_images: bool = False,
        _home: str | None = None,
        _live: Sequence[Literal["save", "stage", "studio"]] = (),
    ) -> None:
        self._dir = dir
        self._dvcyaml = dvcyaml
        self._save_dvc_exp = save_dvc_exp
        self._exp_name = exp_name
        self._exp_message = exp_message
        self._cache_images = cache_images
        self._home = _home
        # Saving or staging an experiment and posting to Studio happen during training, never in a later sync.
        self._live = _live
        self._opened: RunFolder | None = None
        self._settling: Task | None = None

    @property
    def native(self) -> Live | None:
        """The `dvclive.Live` for the run's folder."""
        return self._opened.native() if self._opened else None

    @hookimpl
    def on_configure(self, run: RunInfo, named: bool) -> Destination:
        self._check_options()
        if self._home is None and _is_project(main := absolute(self._dir)):
            self._home = str(main)
        workspace = self._find_workspace()
        # Beside a captured script's own `Live`, this is a second copy, which leaves the repository to the script.
        is_copy = bool(scripts_dvcyamls)
        if workspace.dvcyaml in scripts_dvcyamls:
            self._dvcyaml = workspace.main / "dvc.yaml"
            workspace = self._find_workspace()
        named = named and not is_copy
        fix = 'Choose another place with trackers={"dvclive": {"dir": ..., "dvcyaml": ...}}.'
        for folder in (workspace.main, workspace.home, workspace.dvcyaml_folder):
            writable_folder(folder, fix=fix)

        in_stage = bool(os.environ.get("DVC_ROOT"))
        mode: Mode = "replace" if in_stage else "spare"
        if re.search("1|y|true", os.environ.get("DVCLIVE_RESUME", ""), re.IGNORECASE):
            mode = "continue"
        live = []
        if workspace.root:
            if in_stage and os.environ.get("DVC_EXP_BASELINE_REV"):
                live.append("stage")
            if (named if self._save_dvc_exp is None else self._save_dvc_exp) and not in_stage:
                live.append("save")
            if named or self._save_dvc_exp:
                live.append("studio")
        return Destination(
            location=str(workspace.claim(run, mode)),
            options={
                "dir": str(workspace.main),
                "dvcyaml": str(workspace.dvcyaml) if workspace.dvcyaml else False,
                **({"_home": self._home} if self._home else {}),
            },
            live_options={"_live": live, "exp_name": self._exp_name or os.environ.get("DVC_EXP_NAME")},
        )

    @hookimpl
    def on_open(self, run: TrackerRun) -> str:
        self._workspace, self._run = self._find_workspace(), run
        if run.edit_only:
            self._live = ()
        # A run that a later one has replaced gets no empty folder for the sake of an edit.
        if not run.edit_only or self._workspace.find(run.id):
            self._open(run)
        if "studio" in self._live and self._workspace.root and not run.parent:
            self._connect_studio(run, self._workspace.root)
        home = self._workspace.root or self._workspace.dvcyaml_folder
        return f"cd {shlex.quote(str(home))} && dvc plots show"

    @hookimpl
    def on_params(self, run: RunInfo, params: Mapping[str, Any]) -> None:
        self._folder.add_params(params)

    @hookimpl
    def on_scalars(self, run: RunInfo, rows: Sequence[Row]) -> None:
        self._folder.series.add(rows, self._folder.attempts)

    @hookimpl
    def on_media(self, run: RunInfo, media: Media) -> None:
        self._folder.add_media(run, media)

    @hookimpl
    @background
    def on_artifact(self, run: RunInfo, artifact: Artifact) -> None:
        self._folder.add_artifact(run, artifact)

    @hookimpl
    def on_summary(self, run: RunInfo, summary: Mapping[str, float | str]) -> None:
        self._folder.add_summary(summary)

    @hookimpl
    def on_rewind(self, run: RunInfo, step: int, time: float) -> None:
        self._folder.rewind(run, step, time)

    @hookimpl
    def on_console(self, run: RunInfo, text: str, since: float) -> None:
        self._folder.add_console(run, text, since)

    @hookimpl
    def on_error(self, run: RunInfo, traceback: str) -> None:
        self._folder.add_error(run, traceback)

    @hookimpl
    def on_provenance(
        self, run: RunInfo, packages: Sequence[str], dirty: bool | None, diff: str | None
    ) -> None:
        self._folder.add_provenance(run, packages, dirty, diff or "")

    @hookimpl
    def on_edit(self, run: TrackerRun, name: str, tags: Sequence[str], note: str | None) -> None:
        if self._opened:
            self._opened.edit(run, name, tags, note)
        if not (run.edit_only and self._edit_experiments(run, name, tags, note)) and not self._opened:
            run.warn(
                "The edit is not in DVCLive: neither a folder nor an experiment of trackhub's has the run."
            )

    @hookimpl
    def on_flush(self, run: RunInfo) -> bool:
        if self._opened:
            self._opened.flush(run)
        return self._settling is None or self._settling.wait(0.2)

    @hookimpl
    def on_run_end(self, run: TrackerRun, status: Status, uploading: bool) -> None:
        if not run.edit_only:
            self._folder.end(run, status)
        if self._opened and not uploading:
            self._settling = Task(lambda: self._settle(run), after=self._settling)
            self._settling.wait(_SECONDS_FOR_AN_ORDINARY_SAVE)

    @hookimpl
    def on_close(self) -> None:
        if self._settling:
            self._settling.join()
        if self._opened:
            self._opened.close()
        if self._opened and self._opened.studio:
            self._opened.studio.close(None, ended=False)

    @hookimpl
    def on_read_back(self, run: RunInfo) -> ReadBack | None:
        from trackhub_dvclive._store.read_back import read_back

        folder = self._find_workspace().find(run.id)
        return read_back(folder) if folder else None

    @hookimpl
    def on_fetch(self, run: RunInfo, name: str, slot: str | None, path: Path) -> bool:
        from trackhub_dvclive._store.fetch import fetch

        return fetch(self._find_workspace(), run.id, name, slot, path)

    @property
    def _folder(self) -> RunFolder:
        return self._opened or self._open(self._run)

    def _open(self, run: TrackerRun) -> RunFolder:
        from trackhub_dvclive._store.folder import RunFolder

        folder = self._opened = RunFolder(self._workspace, run)
        if folder.is_new and "folder" in run.state:
            run.warn(
                f"{run.state['folder']} no longer holds what was delivered to it. "
                f"The rest of the run goes to {folder.path}."
            )
        run.state["folder"] = str(folder.path)
        return folder

    def _edit_experiments(self, run: TrackerRun, name: str, tags: Sequence[str], note: str | None) -> bool:
        from trackhub_dvclive._store.history import edit_experiments
        from trackhub_dvclive._store.repository import RepositoryError

        if self._workspace.root is None:
            return False
        try:
            with self._workspace.lock():
                return edit_experiments(self._workspace.root, run, name, tags, note)
        except RepositoryError as error:
            run.warn(f"The edit is in no DVC experiment: {error}")
            return False

    def _settle(self, run: RunInfo) -> None:
        """Hand the ended run to DVC. When that is done again, its experiment is replaced."""
        from trackhub_dvclive._store import repository

        folder, commit = self._folder, None
        folder.cache_the_rest(run, images=self._cache_images)
        # A child is part of its parent's experiment, which does not wait for the child's files.
        top = run
        while top.parent:
            top = top.parent
        path = self._workspace.ended_family(top.id) if run.parent else folder.path
        try:
            if path and "save" in self._live:
                commit = repository.save(self._workspace, path, self._exp_name or top.name, self._exp_message)
            elif path and "stage" in self._live and ledger.status(path) == "finished":
                repository.stage(self._workspace, path)
        except repository.RepositoryError as error:
            run.warn(f"The run is in {folder.path}, but in no DVC experiment: {error}")
        self._workspace.release(run)
        studio, folder.studio = folder.studio, None
        if studio and not studio.close(commit, ended=True):
            run.warn("DVC Studio is slow, and may lack the last updates. `dvc exp push` sends the whole run.")

    def _check_options(self) -> None:
        if not isinstance(self._dir, str | os.PathLike) or not absolute(self._dir).name or not str(self._dir):
            raise SetupError(f"DVCLive's dir must name a folder, such as 'dvclive', not {self._dir!r}.")
        is_path = isinstance(self._dvcyaml, str | os.PathLike) and Path(self._dvcyaml).name == "dvc.yaml"
        if not is_path and self._dvcyaml not in (True, False, None):
            raise SetupError(
                f"DVCLive's dvcyaml must be False or a path that ends in dvc.yaml, not {self._dvcyaml!r}."
            )
        for option, value in (("exp_name", self._exp_name), ("exp_message", self._exp_message)):
            if not isinstance(value, str | None):
                raise SetupError(f"DVCLive's {option} must be a string, not {value!r}.")
        for option, flag in (("save_dvc_exp", self._save_dvc_exp), ("cache_images", self._cache_images)):
            if not isinstance(flag, bool | None):
                raise SetupError(f"DVCLive's {option} must be True or False, not {flag!r}.")

    def _find_workspace(self) -> Workspace:
        main = absolute(self._dir)
        home = main if self._home == str(main) else main.parent
        if isinstance(self._dvcyaml, str | os.PathLike):
            return Workspace(main, absolute(self._dvcyaml), home)
        if not self._dvcyaml:
            return Workspace(main, None, home)
        return Workspace(main, (Path.cwd() if main.is_relative_to(Path.cwd()) else home) / "dvc.yaml", home)

    def _connect_studio(self, run: RunInfo, root: Path) -> None:
        from trackhub_dvclive._store.repository import RepositoryError, may_have_studio

        if not may_have_studio(root):
            return
        from trackhub_dvclive._store.studio import Studio

        try:
            self._folder.studio = Studio.connect(
                root,
                self._folder.path,
                self._exp_name or run.name,
                self._exp_message,
                inside_experiment="stage" in self._live,
            )
        except RepositoryError as error:
            run.warn(f"DVC cannot open the repository at {root}: {error}")


def _is_project(folder: Path) -> bool:
    """As with dir=".", where a folder beside this one would lie outside the project."""
    return Path.cwd().is_relative_to(folder) or (folder / ".dvc").is_dir()
