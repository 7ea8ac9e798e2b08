"""Mocks of the managed services: a real server, behind a gateway that enforces what each service documents."""

import json
import re
from pathlib import Path

import pytest
from mlflow.entities import FileInfo
from mlflow.store.artifact.artifact_repository_registry import _artifact_repository_registry
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.model_registry.rest_store import RestStore as RestRegistry
from mlflow.store.tracking.rest_store import RestStore
from mlflow.tracking._model_registry.utils import _get_store_registry
from mlflow.tracking._tracking_service.utils import _tracking_store_registry
from mlflow.utils.rest_utils import MlflowHostCreds
from mlflow_gateway import Answer
from mlflow_support import Place, deliver_again, differences, file, paused, read_back, sync

import trackhub
from trackhub.plugin import SetupError

pytestmark = pytest.mark.usefixtures("mlflow_without_pauses")

AZURE = "azureml://region.invalid/mlflow/v1.0/subscriptions/s/resourceGroups/g/workspaces/w"
SAGEMAKER = "arn:aws:sagemaker:eu-west-1:000000000000:mlflow-tracking-server/team"
INVALID = Answer(
    400, b'{"error_code": "INVALID_PARAMETER_VALUE", "message": "Over a limit"}', "application/json"
)


class WriteOnce(LocalArtifactRepository):
    """Like Azure ML's: it replaces nothing, deletes nothing, and tells no sizes."""

    def log_artifact(self, local_file, artifact_path=None):
        if Path(self.artifact_dir, artifact_path, Path(local_file).name).exists():
            raise Exception("Resource Conflict")
        super().log_artifact(local_file, artifact_path)

    def list_artifacts(self, path=None):
        return [FileInfo(each.path, each.is_dir, -1) for each in super().list_artifacts(path)]

    def delete_artifacts(self, artifact_path=None):
        pass


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """Their plugins count as installed. MLflow has read its entry points already."""
    file("site/mocks-1.dist-info/METADATA", b"Name: mocks\nVersion: 1\n")
    file("site/mocks-1.dist-info/entry_points.txt", b"[mlflow.tracking_store]\nazureml = a:b\narn = a:b\n")
    _get_store_registry()
    monkeypatch.syspath_prepend(tmp_path / "site")


@pytest.fixture
def service(plugins, gateway, mlflow_server, tmp_path, monkeypatch):
    """Lead a service's URIs to the gateway, and return a way to start a run there and the place to read it."""
    registries = {_tracking_store_registry: RestStore, _get_store_registry(): RestRegistry}
    for registry, store in registries.items():
        for scheme in ("azureml", "arn", "databricks"):
            monkeypatch.setitem(
                registry._registry,
                scheme,
                lambda store=store, **_: store(lambda: MlflowHostCreds(gateway.uri)),
            )

    def start(uri, project, options=(), **arguments):
        options = {"inline": True, "artifact_location": tmp_path / "store", **dict(options)}
        return trackhub.start(project, trackers={"mlflow": {"tracking_uri": uri, **options}}, **arguments)

    yield start
    for registry in registries:
        type(registry)._get_store_with_resolved_uri.cache_clear()


@pytest.mark.slow
def test_azure_ml(service, gateway, mlflow_server, monkeypatch, caplog):
    params, tags, refused = set(), set(), []

    def rule(request):
        body = json.loads(request.body or "{}")
        params.update(each["key"] for each in body.get("params", ()))
        tags.update(each["key"] for each in body.get("tags", ()))
        if (
            len(body.get("metrics", ())) > 250
            or len(params) > 200
            or len(tags) > 50
            or any(len(key) > 100 for key in tags)
            or any(len(each["value"]) > 500 for each in body.get("params", ()))
            or any(len(each["value"]) > 1000 for each in body.get("tags", ()))
            or not re.fullmatch(r"[\w-]*", body.get("name", ""), re.ASCII)
        ):
            refused.append(body)
            return INVALID

    gateway.rule = rule
    monkeypatch.setitem(_artifact_repository_registry._registry, "file", WriteOnce)
    config = {"prompt": "p" * 600} | {f"p{number}": number for number in range(220)}
    labels = ["l" * 120, *(f"label{number}=value" for number in range(15))]
    with paused(), service(AZURE, "on azure.ml", config=config, tags=labels) as run:
        for step in range(300):
            run.step({"loss": step})
        run.log_params({"p219": "changed", "prompt": "q" * 2000})
        run.log_summary({"report": "r" * 2000, "k" * 150: "text"})
        run.log_summary({f"verdict{number}": "good" for number in range(30)})
        run.log_artifact(file("model.bin", b"model"), name="m" * 150, type="model", aliases=["a" * 60])
        run.log_summary({"verdict29": "bad"})
        for number in range(14):
            run.log({"samples": trackhub.Table([[number]], columns=["a"])}, step=number)
        for content in (b"1", b"2"):
            run.log_artifact(file("notes.txt", content))
            run.log_checkpoint(file("last.pt", content), score=int(content), mode="max")
    assert sync(run)
    deliver_again(run)

    assert (refused, differences(run)) == ([], [])
    assert sorted(read_back(run).tags) == sorted(labels)
    (experiment,) = Place(mlflow_server.uri, "").client.search_experiments(
        filter_string="name LIKE 'on_azure_ml-%'"
    )
    stored = Place(mlflow_server.uri, experiment.name).stored()
    assert (stored.status, len(stored.series["loss"]), len(stored.params)) == ("finished", 300, 200)
    assert stored.files["notes.txt"] == [b"1", b"2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("uri", "experiment", "aliases"),
    [("databricks", "/Users/me/digits", []), (SAGEMAKER, "on sagemaker", ["prod"])],
)
def test_databricks_and_sagemaker(service, mlflow_server, uri, experiment, aliases):
    options = {"experiment": experiment, "registry_uri": uri, "register_models": {"model.onnx": uri[:3]}}
    with service(uri, "digits", options, strict=True) as run:
        run.step({"loss": 1})
        run.log_artifact(file("model.onnx", b"model"), type="model", aliases=["prod"])
    place = Place(mlflow_server.uri, experiment)
    assert (place.stored().series, differences(run)) == ({"loss": [(1, 1)]}, [])
    assert [version.tags["trackhub.aliases"] for version in place.versions()] == ["prod"]
    assert list(place.client.get_registered_model(uri[:3]).aliases) == aliases


def test_past_a_quota_of_databricks_the_rest_goes_on(service, gateway, mlflow_server, caplog):
    used, refused = {"params": 0, "metrics": 0}, []

    def rule(request):
        body = json.loads(request.body) if request.is_batch else {}
        wanted = {kind: count + len(body.get(kind, ())) for kind, count in used.items()}
        if wanted["params"] > 100 or wanted["metrics"] > 100:
            refused.append(body)
            return Answer(400, b'{"error_code": "RESOURCE_EXHAUSTED", "message": "Over quota"}')
        used.update(wanted)

    gateway.rule = rule
    config = {f"p{number}": number for number in range(300)}
    with service("databricks", "digits", {"experiment": "/Users/me/quota"}, config=config) as run:
        for step in range(60):
            run.step({f"m{number}": step for number in range(10)})
            run.wait(60)
        run.log_summary({f"acc{number}": 0.5 for number in range(10)})

    stored = Place(mlflow_server.uri, "/Users/me/quota").stored()
    assert (stored.status, len(stored.params), len(stored.series["m9"])) == ("finished", 100, 10)
    assert stored.summary == {f"acc{number}": "0.5" for number in range(10)}
    assert caplog.text.count("does not take a value") == 1
    assert len(refused) < 100
    assert {part for part, _ in differences(run)} == {"series"}

    gateway.heal()
    deliver_again(run)
    assert differences(run) == []


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"tracking_uri": AZURE}, "pip install azureml-mlflow"),
        ({"tracking_uri": SAGEMAKER}, "pip install sagemaker-mlflow"),
        ({"tracking_uri": "databricks://profile"}, "/Users/<you>/digits"),
        ({"tracking_uri": "databricks-uc"}, "keeps no runs"),
        ({"tracking_uri": "databricks", "experiment_id": 1, "register_models": True}, "signature"),
        ({"registry_uri": "uc:http://127.0.0.1:8080", "register_models": True}, "signature"),
        ({"registry_uri": AZURE, "register_models": True}, "Leave register_models out"),
    ],
)
def test_what_a_service_cannot_do_is_refused_at_start(options, fix):
    with paused(), pytest.raises(SetupError, match=fix):
        trackhub.start("digits", trackers={"mlflow": {"inline": True, **options}})
