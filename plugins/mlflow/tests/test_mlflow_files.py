import contextlib
import csv
import io
import json
import math
import re
import sys
from pathlib import Path

import mlflow
import numpy as np
import PIL.Image
import pytest
from mlflow_support import (
    Place,
    deliver_again,
    differences,
    file,
    findings,
    new_database,
    paused,
    read_back,
    sync,
)
from trackhub_mlflow._store.files import Files

import trackhub
from trackhub.plugin import digest


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return new_database(tmp_path_factory.mktemp("database"))


@pytest.fixture
def place(database, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    return Place(database, tmp_path.name)


def test_images_are_named_for_the_step_slider(place):
    PIL.Image.new("RGB", (900, 1), "red").save("thin.jpg")
    with place.start() as run:
        for shade in (0, 255):
            run.step({"val/digit": trackhub.Image(np.full((8, 8), shade, np.uint8), caption="<b>é</b>")})
        run.log({"a+b": trackhub.Image("thin.jpg")})
    paths = place.paths()
    deliver_again(run)
    assert place.paths() == paths

    # MLflow's own call shows what its page expects.
    reference = place.client.create_run("0").info.run_id
    place.client.log_image(reference, np.zeros((8, 8), np.uint8), key="val/digit", step=2)
    expected = {entry.path for entry in place.client.list_artifacts(reference, "images")}

    def shape(path):
        return re.sub(r"timestamp\+\d+\+[0-9a-f-]+", "", path)

    assert set(map(shape, expected)) < set(map(shape, paths))
    assert place.run.data.tags["mlflow.loggedImages"] == "True"
    pictures = [PIL.Image.open(io.BytesIO(place.content(path))) for path in paths if path.endswith(".png")]
    assert [(each.format, each.size) for each in pictures] == [
        ("PNG", (900, 1)),
        ("PNG", (8, 8)),
        ("PNG", (8, 8)),
    ]
    assert [each.convert("L").getpixel((0, 0)) for each in pictures[1:]] == [0, 255]
    assert [place.content(path).decode() for path in place.paths("captions")] == ["<b>é</b>"] * 2


def test_charts_tables_and_text(place):
    values = {
        "weights": trackhub.Histogram([1, 2, 2, 3], bins=2),
        "confusion": trackhub.ConfusionMatrix([0, 1, 1], [0, 1, 0], labels=["cat", "dog"]),
        "pr": trackhub.Curve([0, 1], [1, 0.5], x_label="recall", y_label="precision"),
        "samples": trackhub.Table([["<i>é", 0.5], ["b", math.nan]], columns=["text", "val.score"]),
        "note": trackhub.Text("# é <script>"),
    }
    with place.start() as run:
        run.step(values)
    deliver_again(run)

    assert place.stored().media == {name: [1] for name in values}
    table = place.client.load_table(place.run.info.experiment_id, *place.paths("tables"))
    assert list(table["text"]) == ["<i>é", "b"] and table.iloc[0, 1] == 0.5
    assert table.columns[1].startswith("val_score-")
    assert place.content(*place.paths("text")).decode() == "# é <script>"
    header, *rows = csv.reader(place.content(*place.paths("charts/pr")).decode().splitlines())
    assert (header, [list(map(float, row)) for row in rows]) == (["recall", "precision"], [[0, 1], [1, 0.5]])


def test_the_list_of_tables_stays_valid_when_it_is_full(place):
    with place.start() as run:
        run.log({"once": trackhub.Table([[0]], columns=["a"])})
        for _ in range(40):
            run.step({"t" * 140: trackhub.Table([[1]], columns=["a"])})
    listed = [entry["path"] for entry in json.loads(place.run.data.tags["mlflow.loggedArtifacts"])]
    paths = place.paths("tables")
    assert len(listed) < len(paths) == 41
    assert (listed[0], listed[-1]) == (paths[0], paths[-1])


def test_files_and_folders(place):
    file("out/a.txt", b"1"), file("out/deep/gone.txt", b"2")
    with place.start() as run:
        run.log_artifact("out")
        Path("out/deep/gone.txt").unlink()
        file("out/a.txt", b"3"), file("out/deep/b.txt", b"4")
        run.log_artifact("out")
        run.log_artifact(file("epoch=1-step=5", b"5"))
        run.log_artifact(file("report", b"6"))
        run.log_artifact(file("data.csv", b"7"), name="report", type="dataset", metadata={"rows": 1})
        run.log_artifact(file("up.txt", b"8"), name="../../up")
    with place.start(id=run.id) as run:
        run.log_artifact(file("late.txt", b"9"))
    deliver_again(run)

    contents = {re.sub("-[0-9a-f]{8}", "", path): place.content(path) for path in place.paths("files")}
    assert contents == {
        "files/out/a.txt": b"3",
        "files/out/deep/b.txt": b"4",
        "files/epoch=1-step=5": b"5",
        "files/report/data.csv": b"7",
        "files/__.._up/up.txt": b"8",
        "files/late.txt": b"9",
    }
    about = json.loads(place.content(*place.paths("metadata")))
    assert about == {"path": "files/report/data.csv", "type": "dataset", "metadata": {"rows": 1}}
    artifacts = read_back(run).artifacts
    assert (artifacts["out", None], artifacts["report", None]) == (
        digest(Path("out")),
        digest(Path("data.csv")),
    )


def test_improving_epochs_keep_one_best_and_one_last(place):
    with place.start({"register_models": True}) as run:
        for epoch in range(20):
            run.log_checkpoint(file("last.pt", b"%d" % epoch), score=epoch, mode="max", name="weights")
            if epoch == 10:
                assert place.stored().files == {"last.pt": [b"10"]}
    assert place.stored().files == {"last.pt": [b"19", b"19"]}
    assert len(place.versions()) == 2
    assert read_back(run).artifacts == {
        ("weights", slot): digest(Path("last.pt")) for slot in ("best", "last")
    }


def test_models_are_registered_only_on_request(place):
    with place.start() as run:
        run.log_artifact(file("model.onnx", b"1"), type="model", aliases=["prod"])
    assert place.versions() == []
    assert place.content(json.loads(place.run.data.tags["trackhub.alias.model.onnx.prod"])["path"]) == b"1"


def fetch(uri, name):
    return Path(mlflow.artifacts.download_artifacts(uri, dst_path=uri.removeprefix("models:/")), name)


def test_round_trip_through_the_registry(place):
    import torch

    options = {"register_models": {"checkpoint": "digits"}}
    model, saved, state = torch.nn.Linear(2, 1), {}, None
    for scores in ([0.1, 0.6, 0.3], [0.9, 0.5]):
        with place.start(options, resume=state) as run:
            for score in scores:
                torch.nn.init.normal_(model.weight)
                saved[score] = model.weight.detach().clone()
                torch.save(model.state_dict(), "last.pt")
                run.step({"acc": score})
                run.log_checkpoint("last.pt", metric="acc", mode="max")
            state = run.state_dict()
    deliver_again(run)

    def weights(version):
        model.load_state_dict(torch.load(fetch(f"models:/digits{version}", "last.pt")))
        return model.weight

    assert len(place.versions()) == 4
    assert place.client.get_registered_model("digits").aliases == {"best": 4, "last": 3}
    for version, score in {"@best": 0.9, "@last": 0.5, "/1": 0.3, "/2": 0.6}.items():
        assert torch.equal(weights(version), saved[score])


def train(place, score, error=None, metric="acc", **arguments):
    with (
        contextlib.suppress(ValueError),
        place.start({"register_models": {"checkpoint": place.project}}, **arguments) as run,
    ):
        run.step({metric: score})
        run.log_checkpoint(file("last.pt", str(score).encode()), metric=metric, mode="max")
        if error:
            raise error
    return run


def best(place):
    return float(fetch(f"models:/{place.project}@best", "last.pt").read_bytes())


def test_best_moves_only_to_a_better_score_of_a_run_that_has_not_failed(place, caplog):
    train(place, 0.95)
    worse = train(place, 0.10)
    train(place, 0.01, ValueError)
    crashed = train(place, 0.99, ValueError)
    assert best(place) == 0.95
    train(place, 7, metric="reward")
    assert best(place) == 0.95
    assert "not chosen by the same metric and mode" in caplog.text
    train(place, 0.96)
    assert best(place) == 0.96
    train(place, 0.5, resume=crashed.state_dict())
    assert best(place) == 0.99

    place.client.delete_registered_model_alias(place.project, "best")
    deliver_again(worse)
    assert "best" not in place.client.get_registered_model(place.project).aliases


def test_a_checkpoint_that_a_rewind_took_back_is_not_registered(place):
    options = {"register_models": {"checkpoint": place.project}}
    with pytest.raises(KeyboardInterrupt), place.start() as run:
        state = run.state_dict()
        run.step({"acc": 0.9})
        run.log_checkpoint(file("last.pt", b"0.9"), metric="acc", mode="max")
        raise KeyboardInterrupt
    with place.start(options, resume=state) as run:
        run.step({"acc": 0.1})
    assert place.versions() == []
    assert read_back(run).artifacts == {}


def test_of_two_runs_that_end_together_the_better_gets_best(place, monkeypatch):
    set_alias, rivals = mlflow.MlflowClient.set_registered_model_alias, [0.9]

    def after_a_rival(client, name, alias, version):
        if alias == "best" and rivals:
            train(place, rivals.pop())
        set_alias(client, name, alias, version)

    monkeypatch.setattr(mlflow.MlflowClient, "set_registered_model_alias", after_a_rival)
    train(place, 0.5)
    assert best(place) == 0.9


def test_a_name_in_register_models_that_the_run_lacks_is_reported(place, caplog):
    with place.start({"register_models": {"wieghts": "digits"}}) as run:
        run.log_checkpoint(file("last.pt", b"1"), name="weights")
    assert "names none of this run's models, 'weights'" in caplog.text


def test_a_folder_that_holds_journals_is_stored_whole(place):
    file("out/a.txt", b"1"), file("out/.trackhub/old/run.json", b"2")
    with place.start() as run:
        run.log_artifact("out")
    assert place.paths("files") == ["files/out/.trackhub/old/run.json", "files/out/a.txt"]
    assert differences(run) == []


def test_a_local_store_shares_the_bytes_of_a_snapshot(place):
    with place.start() as run:
        run.log_artifact(file("big.bin", bytes(2_000_000)))
    (snapshot,) = run.dir.glob("files/*/big.bin")
    assert Path(place.run.info.artifact_uri.removeprefix("file://"), "files/big.bin").samefile(snapshot)


@pytest.mark.filterwarnings("ignore:.*Add type hints")
def test_an_mlflow_model_loads_from_the_run_its_logged_model_and_the_registry(place):
    source = b"import mlflow\nmlflow.models.set_model(lambda model_input: [2 * x for x in model_input])\n"
    mlflow.pyfunc.save_model("net", python_model=file("net.py", source), pip_requirements=[])
    with place.start({"register_models": {"net": place.project}}, config={"lr": 0.1}) as run:
        run.step({"loss": 0.5})
        run.log_artifact("net", aliases=["prod"])
        run.log_checkpoint(file("last.pt", b"no MLflow model"))
        run.log_summary({"acc": 0.9})
    deliver_again(run)
    assert differences(run) == []

    (model,) = place.client.search_logged_models([place.run.info.experiment_id])
    assert (model.name, model.status, model.params) == ("net", "READY", {"lr": "0.1"})
    assert sorted((each.key, each.value) for each in model.metrics) == [("loss", 0.5), ("summary/acc", 0.9)]
    for uri in (f"runs:/{place.run.info.run_id}/net", model.model_uri, f"models:/{place.project}@prod"):
        assert mlflow.pyfunc.load_model(uri).predict([1, 2]) == [2, 4]


def test_versions_keep_their_files_aliases_and_metadata(place):
    model = f"{place.project}-net"
    with place.start({"register_models": True}) as run:
        for content, aliases in ((b"1", ["prod", "v1", "old"]), (b"2", ["prod", "latest"])):
            file("net/weights.bin", content)
            run.log_artifact(
                "net", type="model", aliases=aliases, metadata={"val": {"acc@1": 0.5}, "by": "me"}
            )
    aliases = place.client.get_registered_model(model).aliases
    assert (aliases["old"], aliases["prod"], len(aliases)) == (1, 2, 3)
    place.client.set_registered_model_alias(model, "prod", "1")
    deliver_again(run)

    assert place.client.get_registered_model(model).aliases["prod"] == 1
    assert [fetch(f"models:/{model}/{n}", "weights.bin").read_bytes() for n in (1, 2)] == [b"1", b"2"]
    assert [{"me", "0.5"} < set(version.tags.values()) for version in place.versions()] == [True, True]


def test_a_checkpoint_that_the_user_registered_is_not_deleted(place):
    with place.start() as run:
        run.log_checkpoint(file("last.pt", b"1"), score=1, mode="max")
        (path,) = place.paths("checkpoints")
        place.client.create_registered_model("picked")
        place.client.create_model_version(
            "picked", f"{place.run.info.artifact_uri}/{path}", place.run.info.run_id
        )
        run.log_checkpoint(file("last.pt", b"2"), score=2, mode="max")
    assert place.content(path) == b"1"


def test_delivery_can_break_off_after_any_write(place, monkeypatch):
    writes = ["create_experiment", "create_run", "log_batch", "create_registered_model"]
    writes += ["create_model_version", "set_registered_model_alias", "set_model_version_tag"]
    done = set()

    def lose_the_first_answer(name, method):
        def call(self, *arguments, **options):
            result = method(self, *arguments, **options)
            request = repr((name, arguments[1:] if name == "upload" else arguments, options))
            if request not in done:
                done.add(request)
                raise ConnectionError
            return result

        return call

    with monkeypatch.context() as patch:
        for name in writes:
            patch.setattr(
                mlflow.MlflowClient, name, lose_the_first_answer(name, getattr(mlflow.MlflowClient, name))
            )
        patch.setattr(Files, "_copy", lose_the_first_answer("upload", Files._copy))
        with paused(), place.start({"register_models": True}, config={"lr": 1}) as run:
            for score in (1, 2):
                run.step({"loss": score, "digit": trackhub.Image(np.zeros((2, 2), np.uint8))})
                run.log_checkpoint(file("last.pt", b"%d" % score), metric="loss", mode="max")
            run.log_artifact(file("model.onnx", b"3"), type="model", aliases=["prod"])
        assert any(sync(run) for _ in range(60))

    stored = place.stored()
    assert len(done) > 20
    assert (stored.status, stored.series, stored.media) == (
        "finished",
        {"loss": [(1, 1), (2, 2)]},
        {"digit": [1, 2]},
    )
    assert stored.files == {"last.pt": [b"2", b"2"], "model.onnx": [b"3"]}
    versions = [place.client.get_model_version(each.name, each.version) for each in place.versions()]
    assert [each.aliases for each in versions] == [["last"], ["best"], ["prod"]]


@pytest.mark.parametrize("fault", ["no SDK", "not writable"])
def test_an_artifact_store_that_cannot_be_used_holds_up_only_files(place, fault, monkeypatch, caplog):
    location, fix = (
        ("s3://bucket", "pip install boto3") if fault == "no SDK" else ("taken/store", "written to")
    )
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.setitem(sys.modules, "botocore", None)
    taken = file("taken", b"A file, since permissions do not stop root.")
    with place.start({"artifact_location": location}, timeout=0) as run:
        run.step({"loss": 1})
        state = run.state_dict()
    with place.start(resume=state, timeout=0) as run:
        assert run.wait(60)["mlflow"].state == "delivered"
        assert all("does not take the console" in each for each in caplog.messages) and caplog.messages
        run.log_artifact(file("notes.txt", b"notes"))
        run.step({"loss": 2})
    assert (place.run.info.status, place.run.data.metrics) == ("FINISHED", {"loss": 2})
    (warning,) = [each for each in caplog.messages if "is not stored yet" in each]
    assert "notes.txt" in warning and fix in warning
    taken.unlink()
    assert sync(run) == (fault == "not writable")


def test_a_version_whose_tag_a_kill_prevented_is_not_called_missing(place):
    with place.start() as run:
        for content in (b"old", b"new"):
            run.log_artifact(file("model.bin", content), name="n?", type="model")
    id = place.run.info.run_id
    place.client.log_text(id, "the user's own", "models/other/final/notes.txt")
    place.client.delete_tag(id, "mlflow.trackhub.files")

    assert read_back(run).versions.keys() == {"n?"}
    assert [(each.kind, each.name, each.detail) for each in findings(run)] == [
        ("different", "n?", "it is there, but not marked as the newest")
    ]
    deliver_again(run)
    assert findings(run) == []


def test_what_is_deleted_in_mlflow_is_noticed_and_restored(place, caplog):
    Path("empty").mkdir()
    with place.start() as run:
        run.step({"val/digit": trackhub.Image(np.zeros((2, 2), np.uint8))})
        run.log_summary({"verdict": "good"})
        for alias in ("baseline", "prod"):
            run.log_artifact(file("net/a#1", alias.encode()).parent, name="n?", type="model", aliases=[alias])
        run.log_artifact(file("notes.txt", b"notes"))
        run.log_artifact("empty")
    assert differences(run) == []
    (warning,) = caplog.messages
    assert "'n?' is stored as 'n_-" in warning

    stored = place.stored()
    for path in Path(place.run.info.artifact_uri.removeprefix("file://")).rglob("*"):
        if path.is_file() and path.read_bytes() != b"prod":
            path.unlink()
    place.client.delete_tag(place.run.info.run_id, "summary/verdict")
    assert [part for part, _ in differences(run)] == ["summary", "media", "versions", "packages", "artifacts"]
    deliver_again(run)
    assert (differences(run), place.stored()) == ([], stored)
