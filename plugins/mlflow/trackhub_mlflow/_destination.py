"""Pinning down where a run goes, in the training process and without importing MLflow."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict, replace

from trackhub.plugin import Destination, SetupError
from trackhub_mlflow._format import uris
from trackhub_mlflow._store import services


class Settings(Struct, frozen=True, kw_only=True):
    """The tracker's options. Once pinned, None means "not set", whatever the variables say by then."""

    tracking_uri: str
    registry_uri: str | None
    experiment: str | None
    experiment_id: str | None
    run_id: str | None
    artifact_location: str | None
    register_models: bool | Mapping[str, str]
    plain_names: bool
    joined: bool | None
    """Whether the user holds `run_id` open. None until pinned."""
    workspace: str | None


def as_text(option: object) -> str | None:
    return None if option is None else str(option)


def current_workspace() -> str | None:
    return os.environ.get("MLFLOW_WORKSPACE", "").strip() or None


def pin(given: Settings, project: str | None) -> Destination:
    _check_register_models(given.register_models)
    if not isinstance(given.plain_names, bool):
        raise SetupError(f"plain_names is {given.plain_names!r}. Give true or false.")
    # A child gets its parent's pinned settings, whatever run or variable the user has set since.
    settings = _fill_in(given) if given.joined is None else given
    for uri in filter(None, (settings.tracking_uri, settings.registry_uri)):
        uris.check_usable(uri)
    by_id = settings.experiment_id or settings.run_id
    services.check_tracking(settings.tracking_uri, None if by_id else settings.experiment or project)
    if settings.register_models:
        services.check_registry(settings.registry_uri)

    options = asdict(settings)
    options["_joined"], options["_workspace"] = options.pop("joined"), options.pop("workspace")
    for key in ("tracking_uri", "registry_uri"):
        if (own := getattr(given, key)) and uris.without_credentials(own) != own:
            # The user's option stays in force: trackhub masks its password, and finds it again for a sync.
            del options[key]
        elif options[key]:
            options[key] = uris.without_credentials(options[key])
    return Destination(location=uris.without_credentials(settings.tracking_uri), options=options)


def _fill_in(given: Settings) -> Settings:
    open_uri, open_id = _open_run()
    ambient_uri = open_uri or os.environ.get("MLFLOW_TRACKING_URI")
    uri = uris.absolute(given.tracking_uri or ambient_uri or "sqlite:///mlflow.db")
    # Ids belong to one store, so a second tracker that points elsewhere must not inherit them.
    same_store = not ambient_uri or is_same_store(uri, ambient_uri)

    def variable(name: str) -> str | None:
        return (same_store and os.environ.get(name)) or None

    experiment, experiment_id = given.experiment, given.experiment_id
    if not experiment and not experiment_id:
        experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME") or None
        experiment_id = None if experiment else variable("MLFLOW_EXPERIMENT_ID")
    run_id = given.run_id or (same_store and open_id) or variable("MLFLOW_RUN_ID")
    registry_uri = given.registry_uri or variable("MLFLOW_REGISTRY_URI")
    # On Databricks, MLflow's default registry is not the tracking store.
    default_registry = None if uris.scheme(uri) == "databricks" else uri
    return replace(
        given,
        tracking_uri=uri,
        registry_uri=uris.absolute(registry_uri) if registry_uri else default_registry,
        experiment=experiment,
        experiment_id=experiment_id,
        run_id=run_id,
        artifact_location=_artifact_location(given.artifact_location, uri),
        joined=run_id is not None and run_id == open_id,
        workspace=current_workspace(),
    )


def _open_run() -> tuple[str | None, str | None]:
    """Return the store and the id of the run that this thread opened with `mlflow.start_run()`."""
    mlflow = sys.modules.get("mlflow")
    if mlflow and hasattr(mlflow, "active_run") and (run := mlflow.active_run()):
        return str(mlflow.get_tracking_uri()), run.info.run_id
    return None, None


def is_same_store(uri: str, other: str) -> bool:
    try:
        return uris.without_credentials(uri) == uris.without_credentials(uris.absolute(other))
    except SetupError:
        return False


def _artifact_location(given: str | None, tracking_uri: str) -> str | None:
    if given:
        return given if uris.scheme(given) else Path(os.path.abspath(os.path.expanduser(given))).as_uri()
    if not uris.is_database(tracking_uri):
        return None
    # MLflow's own default lies in the working folder of whichever process creates the experiment.
    database = uris.sqlite_path(tracking_uri)
    return ((database.parent if database else Path.cwd()) / "mlartifacts").as_uri()


def _check_register_models(value: object) -> None:
    if isinstance(value, bool):
        return
    if not isinstance(value, Mapping):
        raise SetupError(
            f"register_models is {value!r}. Give true, false, or the registered model's name for each "
            'artifact, as in {"checkpoint": "digits"}.'
        )
    for name in value.values():
        if not isinstance(name, str) or not name.strip() or "/" in name or ":" in name:
            raise SetupError(f'{name!r} cannot name a registered model. Give a string without "/" or ":".')
