"""Recording what a running script sends to MLflow.

The fluent calls, `MlflowClient` and autolog all pass through one inner client, which is what is wrapped. An
asynchronous call is recorded when MLflow has queued it.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trackhub.sources import Capture
from trackhub_mlflow import _sdk
from trackhub_mlflow._capture.run import RunRecording
from trackhub_mlflow._destination import is_same_store
from trackhub_mlflow._format import decoder, uris
from trackhub_mlflow._format.names import ID, NAME, PARENT

_LEFT_OUT = {
    f"{_sdk.INNER_CLIENT}.delete_run": "deletions of runs",
    f"{_sdk.INNER_CLIENT}.log_model_params": "params and tags of logged models",
    f"{_sdk.INNER_CLIENT}.set_logged_model_tags": "params and tags of logged models",
    f"{_sdk.INNER_CLIENT}.set_experiment_tag": "tags of experiments",
    _sdk.REGISTER_TRACE: "traces",
    _sdk.REGISTER_VERSION: decoder.REGISTERED,
}


class ClientRecording:
    """Each public method runs after MLflow's method of that name, and gets its result, its `self` and its arguments."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._runs: dict[str, RunRecording | None] = {}
        """The runs by MLflow's id. None stands for a run that trackhub writes, or that another process records."""
        self._opening = threading.RLock()

    def install(self) -> None:
        for name in (
            name for name in vars(ClientRecording) if not name.startswith("_") and name != "install"
        ):
            self._wrap(f"{_sdk.INNER_CLIENT}.{name}", getattr(self, name))
        self._wrap(_sdk.QUEUE_IMAGE, self._queued_image)
        self._wrap("mlflow.tracking.client:MlflowClient.log_text", self._text)
        self._wrap(_sdk.START_RUN, self._started)
        for place, kind in _LEFT_OUT.items():
            self._wrap(place, functools.partial(self._leave_out, kind))

    def _wrap(self, place: str, after: Callable[..., object]) -> None:
        """Wrap the method `module:Class.method`, if this release of MLflow has it."""
        module, _, rest = place.partition(":")
        owner, _, name = rest.partition(".")
        if hasattr(found := getattr(sys.modules.get(module), owner, None), name):
            self._capture.wrap(found, name, after)

    def _leave_out(self, kind: str, /, *_: Any, **__: Any) -> None:
        self._capture.leave_out(kind)

    def _run(self, client: Any, id: str) -> RunRecording | None:
        return self._runs[id] if id in self._runs else self._open(client, client.get_run(id))

    def _open(self, client: Any, run: Any, *, is_new: bool = False) -> RunRecording | None:
        id, tags = run.info.run_id, run.data.tags
        with self._opening:
            if id in self._runs:
                return self._runs[id]
            if ID in tags:
                return self._runs.setdefault(id, None)
            # The parent counts only if this script has used it too.
            parent = self._runs.get(tags.get(PARENT))
            stream = self._capture.open(
                tracker="mlflow",
                id=id,
                name=tags.get(NAME) or run.info.run_name,
                project=client.get_experiment(run.info.experiment_id).name,
                tags=decoder.labels(tags),
                parent=parent.stream if parent else None,
                points_elsewhere=functools.partial(_points_elsewhere, str(client.tracking_uri)),
            )
            list_artifacts = None if is_new else functools.partial(client.list_artifacts, id)
            captured = self._runs[id] = RunRecording(stream, run, list_artifacts)
            return captured

    def _started(self, _: None, active: Any, run: Any) -> None:
        if known := self._runs.get(run.info.run_id):
            known.set_tags(run.data.tags)
        else:
            self._open(_sdk.default_inner_client(), run)

    def create_run(self, run: Any, client: Any, *_: Any, **__: Any) -> None:
        # `mlflow run` only prepares a run. The process that it starts resumes it, and finds its params there.
        if "mlflow.project.entryPoint" in run.data.tags:
            self._runs[run.info.run_id] = None
        else:
            self._open(client, run, is_new=True)

    def log_metric(
        self,
        _: Any,
        client: Any,
        run_id: str,
        key: str,
        value: Any,
        timestamp: int | None = None,
        step: int | None = None,
        *__: Any,
        **___: Any,
    ) -> None:
        if run := self._run(client, run_id):
            run.log({key: value}, step, timestamp)

    def log_batch(
        self,
        _: Any,
        client: Any,
        run_id: str,
        metrics: Sequence[Any] = (),
        params: Sequence[Any] = (),
        tags: Sequence[Any] = (),
        *__: Any,
        **___: Any,
    ) -> None:
        if run := self._run(client, run_id) if metrics or params else self._runs.get(run_id):
            if params:
                run.stream.add(decoder.params({each.key: str(each.value) for each in params}))
            if tags:
                run.set_tags({each.key: str(each.value) for each in tags})
            run.log_points(metrics)

    def log_param(self, _: Any, client: Any, run_id: str, key: str, value: Any, *__: Any, **___: Any) -> None:
        if run := self._run(client, run_id):
            run.stream.add(decoder.params({key: str(value)}))

    # These methods open no run, so that a script that only tidies up old runs records nothing.

    def set_tag(self, _: Any, client: Any, run_id: str, key: str, value: Any, *__: Any, **___: Any) -> None:
        if run := self._runs.get(run_id):
            run.set_tags({key: str(value)})

    def delete_tag(self, _: None, client: Any, run_id: str, key: str) -> None:
        if run := self._runs.get(run_id):
            run.set_tags({key: None})

    def update_run(
        self, _: None, client: Any, run_id: str, status: str | None = None, name: str | None = None
    ) -> None:
        if run := self._runs.get(run_id):
            run.set_tags({NAME: name} if name else {})
            if status:
                run.end(status)

    def set_terminated(
        self, _: None, client: Any, run_id: str, status: str | None = None, end_time: int | None = None
    ) -> None:
        if run := self._runs.get(run_id):
            run.end(status or "FINISHED")

    def log_artifact(
        self, _: None, client: Any, run_id: str, local_path: str, artifact_path: str | None = None
    ) -> None:
        if run := self._run(client, run_id):
            run.add_file(local_path, artifact_path)

    def log_artifacts(
        self, _: None, client: Any, run_id: str, local_dir: str, artifact_path: str | None = None
    ) -> None:
        if run := self._run(client, run_id):
            run.add_contents(local_dir, artifact_path)

    def _queued_image(
        self,
        _: None,
        client: Any,
        run_id: str,
        filename: str,
        artifact_path: Any = None,
        artifact: Any = None,
    ) -> None:
        if run := self._run(client, run_id):
            run.add(decoder.image(filename, lambda: artifact))

    def _text(self, _: None, client: Any, run_id: str, text: str, artifact_file: str) -> None:
        if run := self._runs.get(run_id):
            run.add_text(text, artifact_file)

    def log_model_artifacts(
        self, _: None, client: Any, model_id: str, local_dir: str, artifact_path: str | None = None
    ) -> None:
        model = client.get_logged_model(model_id)
        if not model.source_run_id:
            self._capture.leave_out("models outside a run")
        elif run := self._run(client, model.source_run_id):
            run.add_contents(local_dir, f"{model.name}/{artifact_path or ''}")

    def log_model_artifact(
        self, _: None, client: Any, model_id: str, local_path: str, artifact_path: str | None = None
    ) -> None:
        model = client.get_logged_model(model_id)
        if not model.source_run_id:
            self._capture.leave_out("models outside a run")
        elif run := self._run(client, model.source_run_id):
            run.add_file(local_path, f"{model.name}/{artifact_path or ''}")

    def log_inputs(self, _: None, client: Any, run_id: str, datasets: Any = None, models: Any = None) -> None:
        if datasets and (run := self._run(client, run_id)):
            for each in datasets:
                run.stream.add(decoder.dataset(dict(each.dataset)))

    def log_outputs(self, _: None, client: Any, run_id: str, models: Any) -> None:
        if run := self._run(client, run_id):
            run.expect_repeats({model.step for model in models})

    def get_metric_history(self, history: Any, client: Any, run_id: str, key: str) -> None:
        if run := self._runs.get(run_id):
            run.note_history(history)


def _points_elsewhere(uri: str, options: Mapping[str, Any]) -> bool:
    other = options.get("tracking_uri")
    return bool(other) and not is_same_store(uris.absolute(str(other)), uri)
