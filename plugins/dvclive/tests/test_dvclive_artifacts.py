"""Files, models and checkpoints."""

import json
from pathlib import Path
from unittest import mock

from dvclive_helpers import (
    commit,
    contents,
    dvc,
    dvc_repository,
    experiments,
    git,
    load_yaml,
    start,
    warnings,
)
from dvclive_store import stored_run


def declared():
    artifacts = load_yaml("dvc.yaml")["artifacts"]
    return {key: (Path(each["path"]).read_bytes(), each.get("labels", [])) for key, each in artifacts.items()}


def log(run, content, file="last.pt", **arguments):
    Path(file).write_bytes(content)
    run.log_artifact(file, **arguments)


def test_files_and_folders_arrive_outside_git(caplog):
    Path("out/deep").mkdir(parents=True)
    Path("out/deep/a.txt").write_bytes(b"a")
    Path("out/old.txt").write_bytes(b"old")
    with start() as run:
        run.log_artifact("out", type="dataset")
        Path("out/old.txt").unlink()
        run.log_artifact("out", type="dataset")
        log(run, b"1", "model.pt", type="model", metadata={"note": "${unknown}"})
        log(run, b"2", "model.onnx")
        log(run, b"3", name="epoch=1-step=5")
        log(run, b"4", "x.bin", name="../../X")
        log(run, b"stages: {}", "out/dvc.yaml")

    files = {"a.txt": b"a", "model.pt": b"1", "model.onnx": b"2", "last.pt": b"3", "x.bin": b"4"}
    files["dvc.yaml.copy"] = b"stages: {}"
    assert stored_run("dvclive").files == {name: [content] for name, content in files.items()}

    [warning] = warnings(caplog)
    assert "'model.onnx' is listed as 'model-onnx-" in warning

    from dvc.repo import Repo
    from gto.constants import assert_name_is_valid

    with Repo(uninitialized=True) as repo:
        artifacts = repo.artifacts.read()["dvc.yaml"]
    assert len(artifacts) == 6
    assert (artifacts["model"].type, artifacts["model"].meta) == ("model", {"step": 0, "note": "${unknown}"})
    for name in artifacts:
        assert_name_is_valid(name)


def test_an_alias_belongs_to_one_version():
    with start() as run:
        log(run, b"1", name="net", type="model", aliases=["best"])
        log(run, b"2", name="net", type="model")
        assert declared() == {"net": (b"2", []), "net-best": (b"1", ["best"])}
        log(run, b"3", name="net", type="model", aliases=["best"])
        assert declared() == {"net": (b"3", ["best"])}

    assert stored_run("dvclive").files == {"last.pt": [b"3"]}


def test_checkpoints_keep_the_folder_and_the_cache_bounded():
    dvc_repository()
    with start(options={"save_dvc_exp": False}) as run:
        for epoch in run.epochs(201):
            path = Path(f"epoch={epoch}.pt")
            path.write_bytes(b"%d" % epoch)
            run.log_checkpoint(path, score=epoch % 200, mode="max", name="net")
            if epoch == 100:
                assert declared() == {"net-best": (b"100", ["best"])}

    assert {key: content for key, (content, _) in declared().items()} == {
        "net-best": b"199",
        "net-last": b"200",
    }
    assert ["best" in labels for _, labels in declared().values()].count(True) == 1
    assert len(contents("dvclive/artifacts")) == 2 * 3
    assert sorted(contents(".dvc/cache").values()) == [b"199", b"200"]
    assert git("diff", "--cached", "--name-only") == ""


def test_a_model_comes_back_through_dvcs_own_tools(tmp_path_factory):
    import torch

    dvc_repository()
    model = torch.nn.Linear(3, 2)
    weights = tmp_path_factory.mktemp("weights")
    torch.save(model.state_dict(), weights / "model.pt")
    with start(name="first") as run:
        run.log_artifact(weights / "model.pt", type="model", aliases=["champion"], metadata={"acc": 0.9})

    entry = load_yaml("dvc.yaml")["artifacts"]["model"]
    assert (entry["type"], entry["labels"], entry["meta"]["acc"]) == ("model", ["champion"], 0.9)
    Path(entry["path"]).unlink()
    (experiment,) = experiments("objectname")
    assert entry["path"] not in git("ls-tree", "-r", "--name-only", experiment).split()
    dvc("get", ".", entry["path"], "--rev", "first", "-o", str(weights / "by-experiment.pt"))
    commit()
    git("tag", "-a", "model@v1.0.0", "-m", "Register the model")
    dvc("artifacts", "get", ".", "model", "--rev", "v1.0.0", "-o", str(weights / "by-version.pt"))

    for file in ("by-experiment.pt", "by-version.pt"):
        fetched = torch.nn.Linear(3, 2)
        fetched.load_state_dict(torch.load(weights / file))
        assert torch.equal(fetched.weight, model.weight)


def test_an_artifact_that_dvc_refuses_to_cache_is_kept(caplog):
    dvc_repository()
    Path(".gitignore").write_text("dvclive/", encoding="utf-8")
    with start(options={"save_dvc_exp": False}) as run:
        log(run, b"1")

    assert stored_run("dvclive").files == {"last.pt": [b"1"]}
    assert ["did not cache" in message for message in warnings(caplog)] == [True]


def test_a_cache_that_cannot_be_written_costs_a_warning(caplog):
    dvc_repository()
    Path(".dvc/cache").touch()
    with start(options={"save_dvc_exp": False}) as run:
        log(run, b"1")
        run.step({"loss": 1})

    held = stored_run("dvclive")
    assert (held.files, held.series, held.status) == ({"last.pt": [b"1"]}, {"loss": [(1, 1)]}, "finished")
    assert {"did not cache" in message for message in warnings(caplog)} == {True}


def test_many_small_files_cost_one_call_of_dvc_and_few_writes_of_dvcyaml(monkeypatch):
    """Both take time for each artifact so far, so doing either for each new one would be quadratic."""
    from dvc.repo import Repo
    from trackhub_dvclive._store import dvcyaml, folder

    dvc_repository()
    monkeypatch.setattr(folder, "_MANY_ARTIFACTS", 2)
    monkeypatch.setattr(folder, "_PAUSE_PER_ARTIFACT_SECONDS", 1000)
    with (
        mock.patch.object(Repo, "add", autospec=True, side_effect=Repo.add) as add,
        mock.patch.object(dvcyaml, "declare", side_effect=dvcyaml.declare) as declare,
        start(options={"save_dvc_exp": False}) as run,
    ):
        for number in range(20):
            log(run, b"%d" % number, name=f"file-{number}")
        assert "last.pt" not in git("ls-files", "--others", "--exclude-standard", "dvclive")

    assert add.call_count == 1
    assert declare.call_count <= 5
    assert len(declared()) == len(contents(".dvc/cache")) == 20


def test_the_ledgers_work_grows_in_proportion_to_the_artifacts(monkeypatch):
    from trackhub_dvclive._store import ledger

    encoded = []

    def dumps(value):
        encoded.append(text := json.dumps(value))
        return text

    monkeypatch.setattr(ledger, "json", mock.Mock(wraps=json, dumps=dumps))
    monkeypatch.setattr(ledger, "_SMALL_BYTES", 200)
    with start(options={"dvcyaml": False}) as run:
        for number in range(60):
            log(run, b"%d" % number, name=f"file-{number}")
            run.step({"loss": number})
        held = ledger.read(Path("dvclive"))

    assert len(held["artifacts"]) == 60
    # Rewriting the ledger for each artifact would encode every version 90 times, on average.
    assert sum(text.count('"cached"') for text in encoded) < 60 * 20
    assert json.loads(Path("dvclive/trackhub.json").read_bytes())["artifacts"] == held["artifacts"]
