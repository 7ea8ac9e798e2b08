"""Inputs, and DVC's model registry."""

from pathlib import Path

from cli_support import cli
from dvclive_helpers import commit, dvc, dvc_repository, git, git_repository, load_yaml, start

from trackhub.plugin import digest


def train(name, **arguments):
    with start(name=name, **arguments) as run:
        Path("last.pt").write_text(name, encoding="utf-8")
        run.step({"loss": 1})
        run.log_checkpoint("last.pt", metric="loss", mode="min")


def promote(name):
    return cli("promote", name, "--as", "digits", "--alias", "prod")


def test_inputs_are_among_the_params():
    (data := Path("train.csv")).write_bytes(b"1,2")
    with start() as run:
        run.use_artifact(data)
    described = {"type": "dataset", "uri": str(data.absolute()), "digest": digest(data)}
    assert load_yaml("dvclive/run.yaml")["inputs"] == {"train.csv": described}


def test_dvc_gets_the_promoted_model_by_its_stage():
    dvc_repository()
    train("first")
    train("second")
    before = git("status", "--porcelain"), git("rev-parse", "HEAD")
    for name in ("second", "first", "first"):
        done = promote(name)
        assert done.status == 0, done.err
    assert done.out.endswith("the git tag digits@v2.0.0, in the stage prod\n")
    assert git("tag").split() == ["digits#prod#1", "digits#prod#2", "digits@v1.0.0", "digits@v2.0.0"]
    assert (git("status", "--porcelain"), git("rev-parse", "HEAD")) == before
    dvc("artifacts", "get", ".", "digits", "--stage", "prod", "-o", "prod.pt")
    assert Path("prod.pt").read_bytes() == b"first"


def test_a_run_must_be_in_git_first():
    dvc_repository()
    train("first", options={"save_dvc_exp": False})
    assert "Commit the run's folder" in promote("first").err
    assert git("tag") == ""
    commit()
    assert promote("first").status == 0


def test_a_folder_is_promoted_in_a_project_below_the_git_root(monkeypatch):
    git_repository()
    top = Path.cwd()
    Path("project/net").mkdir(parents=True)
    monkeypatch.chdir("project")
    dvc("init", "-q", "--subdir")
    commit()
    with start(name="first") as run:
        Path("net/weights.bin").write_bytes(b"weights")
        run.log_artifact("net", type="model")
    assert promote("first").status == 0
    dvc("artifacts", "get", str(top), "project:digits", "--stage", "prod", "-o", "served")
    assert Path("served/weights.bin").read_bytes() == b"weights"


def test_a_plain_folder_has_no_registry():
    train("first")
    assert promote("first").lines == ["dvclive: it has no model registry"]
