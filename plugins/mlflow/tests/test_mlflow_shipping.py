"""Inputs, and the way from a logged model to the registry."""

import json
from pathlib import Path
from unittest import mock

import pytest
from cli_support import cli
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED
from mlflow_support import Place, deliver_again, differences, fetch, file, new_database, promote
from pages import follow
from scripts import python

import trackhub
from trackhub.plugin import AccessDenied, RecordRejected, SetupError, digest

ROOT = Path(__file__).parents[3]
SERVE = """
import sys

import mlflow
import numpy as np

x, scores = np.load("digits.npz")["x"], np.load("scores.npy")
for uri in sys.argv[1:]:
    model = mlflow.pyfunc.load_model(uri)
    np.testing.assert_allclose(model.predict(x), scores, atol=1e-5)
    np.testing.assert_allclose(model.predict(x[:1]), scores[:1], atol=1e-5)
assert "trackhub" not in sys.modules
print(model.metadata.signature.inputs.inputs[0].shape, model.metadata.signature.outputs.inputs[0].shape)
"""


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return new_database(tmp_path_factory.mktemp("database"))


@pytest.fixture
def place(database, tmp_path):
    return Place(database, tmp_path.name)


def test_inputs_are_datasets(place):
    with place.start() as run:
        run.use_artifact(data := file("train.csv", b"1,2"))
        run.use_artifact("s3://bucket/base", type="model")
    deliver_again(run)
    stored = {
        each.dataset.name: (
            each.dataset.source_type,
            json.loads(each.dataset.source)["uri"],
            {tag.key: tag.value for tag in each.tags}["mlflow.data.context"],
        )
        for each in place.client.get_run(place.run.info.run_id).inputs.dataset_inputs
    }
    assert stored == {
        "train.csv": ("local", str(data.absolute()), "dataset"),
        "base": ("s3", "s3://bucket/base", "model"),
    }
    assert differences(run) == []


def test_verify_finds_an_input_that_mlflow_lacks(place):
    with mock.patch.object(MlflowClient, "log_inputs"), place.start() as run:
        run.use_artifact("s3://bucket/cats")
    assert differences(run) == [("inputs", None)]


def test_any_version_is_promoted_once(place):
    with place.start() as run:
        for loss in (1, 2):
            run.step({"loss": loss})
            run.log_checkpoint(file("last.pt", b"checkpoint %d" % loss), metric="loss", mode="min")
            run.log_artifact(file("net.pt", b"model %d" % loss), type="model")
    model = place.project
    answers = [promote(run, name, model, "prod") for name in (None, None, "net.pt:1")]
    places, caveats = zip(*(each.split(". ") for each in answers), strict=True)
    assert places == tuple(f"models:/{model}/{number} and models:/{model}@prod" for number in (1, 1, 2))
    assert all("needs one from log_model()" in each for each in caveats)
    folders = [Path(each.source.removeprefix("file://")) for each in place.versions()]
    assert [path.read_bytes() for each in folders for path in each.iterdir()] == [b"checkpoint 1", b"model 1"]
    assert int(place.client.get_model_version_by_alias(model, "prod").version) == 2


@pytest.mark.parametrize("call", ["create_model_version", "set_registered_model_alias"])
def test_a_refusal_leaves_the_registry_as_it_was(place, call):
    with place.start() as run:
        run.log_checkpoint(file("last.pt", b"weights"))
        run.log_artifact(file("notes.txt", b"no model"))
    refusal = MlflowException("Not yours", PERMISSION_DENIED)
    with (
        mock.patch.object(MlflowClient, call, side_effect=refusal),
        pytest.raises(AccessDenied, match="registry"),
    ):
        promote(run, None, place.project, "prod")
    with pytest.raises(SetupError, match='type="model"'):
        promote(run, "notes.txt", place.project, None)
    assert list(place.client.search_registered_models(f"name = '{place.project}'")) == []


def test_a_logged_model_whose_files_are_refused_is_removed(place):
    file("net/MLmodel", b"flavors: {}\n")
    with mock.patch("trackhub_mlflow._store.logged_models.Files") as files:
        files.return_value.put_files.side_effect = RecordRejected("Too large")
        with place.start() as run:
            run.log_artifact("net", type="model")
    assert files.called
    assert list(place.client.search_logged_models([place.run.info.experiment_id])) == []


def test_what_loading_leaves_in_the_store_is_no_part_of_a_model(place):
    file("net/MLmodel", b"flavors: {}\n")
    with place.start() as run:
        for content in (b"old = 1", b"new = 1"):
            run.log_artifact(file("net/code/loader.py", content).parents[1], type="model")
    for folder in Path(place.run.info.artifact_uri.removeprefix("file://")).glob("models/net/*/net"):
        file(folder / "code/__pycache__/loader.cpython-311.pyc", b"compiled")
        file(folder / "registered_model_meta", b"model_name: net")
    assert differences(run) == []
    assert fetch(run, "net", None, Path("fetched"))
    assert digest(Path("fetched")) == digest(Path("net"))


@pytest.mark.slow
def test_the_recipe_is_served_from_sqlite_after_clean(tmp_path):
    new_database(tmp_path)
    follow((ROOT / "docs/shipping.md").read_text(encoding="utf-8"))
    assert not trackhub.read("winner").artifacts[0].path.exists()


@pytest.mark.slow
def test_the_example_is_served_from_a_server(mlflow_server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.uri)
    python(ROOT / "examples/ship.py")
    done = cli("promote", "winner", "--as", "shipped", "--alias", "prod")
    assert done.lines == ["mlflow: model from step 60 is models:/shipped/1 and models:/shipped@prod"], (
        done.err
    )

    client = MlflowClient(mlflow_server.uri, mlflow_server.uri)
    stored = client.get_run(client.get_model_version("shipped", "1").run_id)
    (output,) = stored.outputs.model_outputs
    logged = client.get_logged_model(output.model_id)
    assert logged.params == {"lr": "0.02"}
    assert {each.key for each in logged.metrics} == {"train/loss", "summary/train/acc"}
    uris = "models:/shipped@prod", logged.model_uri, f"runs:/{stored.info.run_id}/model"
    assert python("-c", SERVE, *uris).stdout == "(-1, 64) (-1, 10)\n"
