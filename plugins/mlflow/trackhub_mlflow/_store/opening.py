"""Opening a tracking store, and finding a trackhub run in it."""

from __future__ import annotations

import contextlib
import getpass
import shlex
import shutil
from pathlib import Path
from urllib.parse import quote

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run, ViewType

from trackhub.plugin import RunInfo, RunRefused, in_worker, locked
from trackhub_mlflow import _sdk
from trackhub_mlflow._destination import Settings, current_workspace
from trackhub_mlflow._format import names, tags, uris
from trackhub_mlflow._store import bulk, services, timeouts
from trackhub_mlflow._store.errors import deleted, ignoring

# Unless the experiment and the link say otherwise, MLflow's page opens in its mode for prompts and traces.
_FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
_TRAINING_MODE = "workflowType=machine_learning"


class Store:
    def __init__(self, settings: Settings) -> None:
        # MLflow takes the workspace from the process, and not per client.
        if settings.workspace != current_workspace():
            fix = (
                f"Set MLFLOW_WORKSPACE={settings.workspace}"
                if settings.workspace
                else "Unset MLFLOW_WORKSPACE"
            )
            raise RunRefused(f"This run was started in another MLflow workspace. {fix}.")
        if in_worker():
            timeouts.shorten()
        self.settings = settings
        self.limits = services.limits(settings.tracking_uri)
        self.is_file_store = uris.scheme(settings.tracking_uri) == "file"
        registry_uri = settings.registry_uri
        for uri in (settings.tracking_uri, registry_uri):
            if uri and (path := uris.sqlite_path(uri)) and not path.exists():
                _create_database(path)
        self.uri = uris.with_credentials(settings.tracking_uri, "MLFLOW_TRACKING_URI")
        if registry_uri == uris.without_credentials(settings.tracking_uri):
            registry_uri = self.uri
        elif registry_uri:
            registry_uri = uris.with_credentials(registry_uri, "MLFLOW_REGISTRY_URI")
        self.client = MlflowClient(self.uri, registry_uri)
        self.is_server = uris.scheme(self.uri) in ("http", "https")
        path = uris.sqlite_path(self.uri)
        self.database = path if path and "?" not in self.uri and bulk.can_insert(path) else None
        """The SQLite file, if points can go straight into it."""
        self.points_at_once = bulk.POINTS_PER_INSERT if self.database else self.limits.points_per_request

    def find(self, run: RunInfo) -> Run | None:
        if self.settings.run_id and not run.parent:
            return self._get(self.settings.run_id)
        if (known := run.state.get("run_id")) and (found := self._get(known)):
            return found
        if run.parent:
            parent = self.find(run.parent)
            return self._search(parent.info.experiment_id, run) if parent else None
        experiment = self._experiment(run)
        return self._search(experiment.experiment_id, run) if experiment else None

    def find_or_create(self, run: RunInfo) -> Run:
        found = self.find(run) or self._create(run)
        if found.info.lifecycle_stage != "active":
            raise deleted("run", found.info.run_id)
        if run.state.get("run_id", found.info.run_id) != found.info.run_id:
            run.warn(f"This attempt goes to another MLflow run than the earlier {run.state['run_id']}.")
        run.state["run_id"] = found.info.run_id
        return found

    def link(self, run: Run) -> str:
        uri = uris.without_credentials(self.settings.tracking_uri)
        if self.is_server:
            workspace = f"&workspace={quote(self.settings.workspace)}" if self.settings.workspace else ""
            return f"{uri}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}?{_TRAINING_MODE}{workspace}"
        if self.is_file_store or uris.is_database(uri):
            return f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
        return f"{uri}, run {run.info.run_id}"

    def _get(self, run_id: str) -> Run | None:
        with ignoring("RESOURCE_DOES_NOT_EXIST"):
            return self.client.get_run(run_id)
        return None

    def _search(self, experiment_id: str, run: RunInfo) -> Run | None:
        found = self.client.search_runs([experiment_id], f"tags.`{names.ID}` = '{run.id}'", ViewType.ALL)
        # A request that timed out can still create a second, empty run. Prefer the one that is in use.
        return max(found, key=lambda each: tags.ATTEMPT in tags.revealed(each.data.tags), default=None)

    def _experiment(self, run: RunInfo) -> Experiment | None:
        if not self.settings.experiment_id:
            return self.client.get_experiment_by_name(self._experiment_name(run))
        with ignoring("RESOURCE_DOES_NOT_EXIST"):
            return self.client.get_experiment(self.settings.experiment_id)
        raise RunRefused(f"MLflow has no experiment with the id {self.settings.experiment_id}.")

    def _experiment_name(self, run: RunInfo) -> str:
        return services.experiment_name(self.settings.tracking_uri, self.settings.experiment or run.project)

    def _ensure_experiment(self, run: RunInfo) -> str:
        if (experiment := self._experiment(run)) is None:
            with ignoring("RESOURCE_ALREADY_EXISTS"), self._one_at_a_time_in_folder():
                return self.client.create_experiment(
                    self._experiment_name(run), self.settings.artifact_location, _FOR_TRAINING
                )
            return self._ensure_experiment(run)
        if experiment.lifecycle_stage != "active":
            raise deleted("experiment", repr(experiment.name))
        return str(experiment.experiment_id)

    def _one_at_a_time_in_folder(self) -> contextlib.AbstractContextManager[None]:
        """Unlike a database, the file store does not keep two jobs from creating the same name."""
        if not self.is_file_store:
            return contextlib.nullcontext()
        return locked(uris.folder(self.settings.tracking_uri) / ".trackhub.lock")

    def _create(self, run: RunInfo) -> Run:
        first_tags = {names.ID: run.id, "mlflow.user": run.environment.get("user") or _current_user()}
        if run.parent:
            parent = self.find_or_create(run.parent).info
            experiment_id, first_tags[names.PARENT] = parent.experiment_id, parent.run_id
        elif self.settings.run_id:
            raise RunRefused(f"MLflow has no run with the id {self.settings.run_id}.")
        else:
            experiment_id = self._ensure_experiment(run)
        # The worker of a child in another process may be creating this run too.
        lock = run.dir / f"mlflow-{names.short_hash(uris.without_credentials(self.uri))}.lock"
        with locked(lock) if run.dir.is_dir() else contextlib.nullcontext():
            return self._search(experiment_id, run) or self.client.create_run(
                experiment_id, names.milliseconds(run.created), first_tags, names.run_name(run.name)
            )


def _create_database(path: Path) -> None:
    """Let MLflow build the database aside: a migration that is killed or raced leaves it unusable."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    lock, drafts = path.with_name(f".{path.name}.lock"), path.with_name(f".{path.name}.draft")
    with locked(lock):
        if not path.exists():
            shutil.rmtree(drafts, ignore_errors=True)
            drafts.mkdir()  # Older releases of MLflow do not create it.
            draft = drafts / "mlflow.db"
            _sdk.create_database(uris.sqlite_uri(draft), (path.parent / "mlartifacts").as_uri())
            if not path.exists():
                draft.rename(path)
            shutil.rmtree(drafts, ignore_errors=True)
    lock.unlink(missing_ok=True)


def _current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "unknown"
