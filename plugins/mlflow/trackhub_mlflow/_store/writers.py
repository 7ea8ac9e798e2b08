"""The parts that write one attempt to MLflow, and the steps that need several of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from trackhub.plugin import Status, TrackerRun
from trackhub_mlflow._destination import Settings
from trackhub_mlflow._store import logged_models, logs, media
from trackhub_mlflow._store.artifacts import Artifacts
from trackhub_mlflow._store.axes import Axes
from trackhub_mlflow._store.metrics import Metrics
from trackhub_mlflow._store.opening import Store
from trackhub_mlflow._store.params import Params
from trackhub_mlflow._store.run import StoredRun
from trackhub_mlflow._store.summary import Summary


class Writers:
    def __init__(self, settings: Settings, info: TrackerRun) -> None:
        self.store = Store(settings)
        self.run = StoredRun(self.store, info, self.store.find_or_create(info))
        self.run.convert_earlier_format()
        # Rich values, the console and files each have a thread. Deferred work runs in that of the files.
        for_media, for_console, self._for_files = (
            StoredRun(self.store, info, self.run.latest) for _ in range(3)
        )
        self.metrics = Metrics(self.run)
        self.axes = Axes(self.run)
        self.summary = Summary(self.run)
        self.params = Params(self.run)
        self.texts = logs.Texts(self.run, for_console)
        self.media = media.MediaFiles(for_media)
        self.artifacts = Artifacts(self._for_files)
        self._must_register = bool(settings.register_models)

    def flush(self) -> None:
        self.metrics.flush()
        self.summary.flush()

    def rewind(self, step: int, time: float, checkpoints: Sequence[tuple[str, str]]) -> None:
        self.metrics.flush()
        self.run.refresh()
        self.run.note_resume(step)
        if checkpoints:
            work = {"take_back": list(checkpoints), "step": step, "started": self.run.info.started}
            self.run.info.defer("the checkpoints' tags", work)
        if self.metrics.has_points_after(step, time):
            self.run.note_outdated(step)
        else:
            self.run.info.defer("the tag trackhub.rewind", {"rewind": step, "time": time})

    def end(self, status: Status, time: float, *, uploading: bool) -> None:
        info = self.run.info
        if info.edit_only:
            return
        self.metrics.flush()
        self.summary.flush(is_last=True)
        self.run.end_attempt(status, time)
        if not uploading:
            self.texts.end()
            logged_models.link_results(self.run)
        if self._must_register:
            self._must_register = False
            info.defer(
                "the registry's entry for the checkpoints", {"register": info.started, "status": status}
            )

    def do_deferred(self, work: Mapping[str, Any]) -> None:
        """Whatever needs the artifact store or the registry is deferred, so that neither can hold up a number."""
        # Cursors hold pending work, so these keys never change their meaning.
        if "register" in work:
            self.artifacts.register_checkpoints(work["register"], work.get("status"))
        elif "take_back" in work:
            self.artifacts.take_back_checkpoints(work["take_back"], work["step"], work["started"])
        elif "rewind" in work:
            media.note_outdated(self._for_files, work["rewind"], work["time"])
        elif "log" in work:
            logs.put(self._for_files, work["log"], work["text"].encode(errors="replace"))
        else:
            self._for_files.files.put_json(work["json"], work["path"])
