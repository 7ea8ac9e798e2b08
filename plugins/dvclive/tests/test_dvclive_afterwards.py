"""What a run leaves for the morning after: its texts, edits to it, and its files."""

import shutil
from pathlib import Path

import pytest
from dvclive_helpers import (
    commit,
    contents,
    dvc,
    experiments,
    folders,
    forget_delivery,
    git,
    git_repository,
    load_yaml,
    start,
    train,
)
from scripts import command, script
from trackhub_dvclive import DVCLiveTracker

pytestmark = pytest.mark.usefixtures("sending_the_console")
FAILING = """
with trackhub.start("digits", id="job", trackers={"dvclive": {"inline": True}}, send_diff=True) as run:
    print("loading", sys.argv[1])
    run.step({"loss": 1.0})
    run.wait()
    if sys.argv[1] == "first":
        raise ValueError("diverged\\nat step 1")
assert "dvc" not in sys.modules and "dvclive" not in sys.modules
"""


def columns(folder="dvclive"):
    return load_yaml(f"{folder}/run.yaml")["run"]


def test_a_failure_is_in_files_and_costs_two_columns_and_no_import_of_dvc():
    git("init", "-q")
    Path("model.py").write_text("width = 1\n", encoding="utf-8")
    git("add", "-A")
    git("commit", "-qm", "Work")
    Path("model.py").write_text("width = 2\n", encoding="utf-8")
    script(FAILING, "first", status=1)

    texts = {Path(path).name: data.decode() for path, data in contents("dvclive/about").items()}
    assert texts["console.txt"].startswith("loading first\n")
    assert texts["error.txt"].startswith("Traceback")
    assert f"pytest=={pytest.__version__}" in texts["packages.txt"].splitlines()
    assert "+width = 2" in texts["diff.txt"]
    assert columns().keys() == {"id", "project", "name", "status", "environment", "error", "dirty"}
    assert (columns()["error"], columns()["dirty"]) == ("ValueError: diverged", True)

    git("checkout", "model.py")
    script(FAILING, "second")
    assert sorted(path.name for path in Path("dvclive/about").iterdir()) == ["console.txt", "packages.txt"]
    console = Path("dvclive/about/console.txt").read_text(encoding="utf-8")
    assert console.index("loading first") < console.index("loading second")
    assert ("error" in columns(), columns()["dirty"]) == (False, False)

    before = contents("dvclive")
    Path(".trackhub/job/trackers/dvclive/cursor.json").unlink()
    command("sync")
    assert contents("dvclive") == before


def test_an_edit_outlasts_a_resume_and_is_made_once():
    run = train(name="old", tags=["a"])
    before = columns()
    note = "Best so far.\n" + "x" * 200
    command("edit", run.id, "--name", "new", "--untag", "a", "--note", note)
    before.pop("tags")
    assert columns() == before | {"name": "new", "note": f"Best so far. {'x' * 84}..."}

    train(id=run.id, name="newer")
    forget_delivery(run)
    command("sync")
    held = DVCLiveTracker().on_read_back(run)
    assert (held.name, held.tags, held.note, held.status) == ("newer", (), note, "finished")
    assert (folders(), "note" in columns()) == (["dvclive"], True)


@pytest.mark.slow
def test_experiments_are_edited_and_give_their_files_when_the_folder_has_gone_on(monkeypatch):
    git_repository()
    Path("project").mkdir()
    monkeypatch.chdir("project")
    dvc("init", "-q", "--subdir")
    Path("train.py").touch()
    commit()
    Path("net").mkdir()
    runs = []
    for name in ("first", "second"):
        Path("best.pt").write_text(name, encoding="utf-8")
        Path("net/weights.pt").write_text(name, encoding="utf-8")
        with start(name=name) as run:
            run.step({"loss": 1.0})
            run.log_checkpoint("best.pt", score=1.0, mode="min", name="checkpoint")
            run.log_artifact("net", type="model")
        runs.append(run)
    Path("train.py").write_text("print('changed since')\n", encoding="utf-8")
    before = experiments("objectname")
    for run in runs:
        command("edit", run.id, "--tag", "good", "--note", f"About {run.name}")

    rows = [row for base in dvc("exp", "show", "--json") for row in base.get("experiments") or []]
    shown = {row["name"]: row["revs"][0]["data"]["params"]["dvclive/run.yaml"]["data"]["run"] for row in rows}
    assert {name: (each["tags"], each["note"], each["status"]) for name, each in shown.items()} == {
        name: (["good"], f"About {name}", "finished") for name in ("first", "second")
    }
    for old, new in zip(before, experiments("objectname"), strict=True):
        changed = git("diff", "--name-only", "--relative", old, new).split()
        assert changed == ["dvclive/about/note.txt", "dvclive/run.yaml", "dvclive/trackhub.json"]

    def fetched(run, name, slot):
        path = Path(f"out-{len(list(Path().glob('out-*')))}").absolute()
        assert DVCLiveTracker().on_fetch(run, name, slot, path)
        return (path / "weights.pt" if name == "net" else path).read_text(encoding="utf-8")

    assert fetched(runs[1], "checkpoint", "best") == "second"
    shutil.rmtree("dvclive/artifacts/net/net")
    assert fetched(runs[1], "net", None) == "second"
    assert [fetched(runs[0], "checkpoint", "best"), fetched(runs[0], "net", None)] == ["first", "first"]
    assert not DVCLiveTracker().on_fetch(runs[0], "other", None, Path("none").absolute())

    # The edited run still counts as saved, so the next one takes its place.
    train(name="third", options={"save_dvc_exp": False})
    assert (folders(), "note" in columns(), Path("dvclive/about/note.txt").exists()) == (
        ["dvclive"],
        False,
        False,
    )
