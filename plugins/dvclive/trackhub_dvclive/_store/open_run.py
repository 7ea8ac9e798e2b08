"""A run from `on_open` to `on_close`: opening its folder, and handing it to DVC when it ends."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trackhub.plugin import Status, TrackerRun
from trackhub_dvclive._store import experiments, history, ledger, repository
from trackhub_dvclive._store.folder import LiveFolder
from trackhub_dvclive._store.git import RepositoryError
from trackhub_dvclive._store.task import Task

if TYPE_CHECKING:
    from trackhub_dvclive._destination import Options

_SECONDS_FOR_AN_ORDINARY_SAVE = 5


class OpenRun:
    def __init__(self, run: TrackerRun, options: Options) -> None:
        self._run = run
        self._options = options
        self._live = () if run.edit_only else options.live
        self._workspace = options.workspace()
        self._folder: LiveFolder | None = None
        self._settling: Task | None = None
        # A run that a later one has replaced gets no empty folder for the sake of an edit.
        if not run.edit_only or self._workspace.find(run.id):
            self._open_folder()
        if "studio" in self._live and self._workspace.root and not run.parent:
            self._connect_studio(self._workspace.root)

    @property
    def command(self) -> str:
        """The command that shows the run."""
        home = self._workspace.root or self._workspace.dvcyaml_folder
        return f"cd {shlex.quote(str(home))} && dvc plots show"

    @property
    def folder(self) -> LiveFolder:
        return self._folder or self._open_folder()

    def edit(self, name: str, tags: Sequence[str], note: str | None) -> None:
        if self._folder:
            self._folder.edit(name, tags, note)
        if not (self._run.edit_only and self._edit_experiments(name, tags, note)) and not self._folder:
            self._run.warn(
                "The edit is not in DVCLive: neither a folder nor an experiment of trackhub's has the run."
            )

    def flush(self) -> bool:
        if self._folder:
            self._folder.flush()
        return self._settling is None or self._settling.wait(0.2)

    def end(self, status: Status, *, uploading: bool) -> None:
        if not self._run.edit_only:
            self.folder.end(status)
        if self._folder and not uploading:
            self._settling = Task(self._settle, after=self._settling)
            self._settling.wait(_SECONDS_FOR_AN_ORDINARY_SAVE)

    def close(self) -> None:
        if self._settling:
            self._settling.join()
        if self._folder:
            self._folder.close()
            if self._folder.studio:
                self._folder.studio.close(None, ended=False)

    def _open_folder(self) -> LiveFolder:
        run = self._run
        folder = self._folder = LiveFolder(self._workspace, run)
        if folder.is_new and "folder" in run.state:
            run.warn(
                f"{run.state['folder']} no longer holds what was delivered to it. "
                f"The rest of the run goes to {folder.path}."
            )
        run.state["folder"] = str(folder.path)
        return folder

    def _edit_experiments(self, name: str, tags: Sequence[str], note: str | None) -> bool:
        if self._workspace.root is None:
            return False
        try:
            with self._workspace.lock():
                return history.edit_experiments(self._workspace.root, self._run, name, tags, note)
        except RepositoryError as error:
            self._run.warn(f"The edit is in no DVC experiment: {error}")
            return False

    def _settle(self) -> None:
        """Hand the ended run to DVC. When that is done again, its experiment is replaced."""
        run, folder, options, commit = self._run, self.folder, self._options, None
        folder.cache_artifacts()
        folder.cache_images(wanted=options.cache_images)
        # A child is part of its parent's experiment, which does not wait for the child's files.
        top = history.top_of(run)
        path = self._workspace.ended_family(top.id) if run.parent else folder.path
        try:
            if path and "save" in self._live:
                name = options.exp_name or top.name
                commit = experiments.save(self._workspace, path, name, options.exp_message, run.warn)
            elif path and "stage" in self._live and ledger.status(path) == "finished":
                experiments.stage(self._workspace, path)
        except RepositoryError as error:
            run.warn(f"The run is in {folder.path}, but in no DVC experiment: {error}")
        self._workspace.release(run)
        studio, folder.studio = folder.studio, None
        if studio and not studio.close(commit, ended=True):
            run.warn("DVC Studio is slow, and may lack the last updates. `dvc exp push` sends the whole run.")

    def _connect_studio(self, root: Path) -> None:
        if not repository.may_have_studio(root):
            return
        from trackhub_dvclive._store.studio import Studio

        try:
            self.folder.studio = Studio.connect(
                root,
                self.folder.path,
                self._options.exp_name or self._run.name,
                self._options.exp_message,
                inside_experiment="stage" in self._live,
            )
        except RepositoryError as error:
            self._run.warn(f"DVC cannot open the repository at {root}: {error}")
