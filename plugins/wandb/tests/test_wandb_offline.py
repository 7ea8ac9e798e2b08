"""What an offline run's files hold."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest
import wandb
from fixed_attempts import FIRST, deliver
from scripts import command, eventually
from trackhub_wandb import WandbTracker
from wandb_store import STEP, contents, offline_runs, stored_runs
from wandb_support import INLINE, environment

import trackhub

ODD_NAMES = ["mem (MB)", "val/recall@10", "val/recall#10", "time", "time/load", "step", "../x", "n" * 300]
TAKEN_NAMES = ["_step", "_timestamp", STEP, "_trackhub", "a*b", "a_b"]
PARAMS = {"lr": 0.1, "net": {"depth": 3}, "long": "x" * 10_000, "many": {f"p{n}": n for n in range(300)}}


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everything")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Path("data/inner").mkdir(parents=True)
        Path("data/inner/a.txt").write_bytes(b"a")
        Path("model.pt").write_bytes(b"weights")
        config = {**PARAMS, "hf_token": "FAKE123", "init": "wandb-artifact://team/demo/base:v0"}
        config |= {"clip": math.nan, "limit": math.inf, "model": {"extra": {}}}
        identity = {"name": "première", "group": "sweep", "tags": ["base", "t" * 70]}
        with trackhub.start("out/exp", config=config, trackers=INLINE, strict=True, **identity) as run:
            for epoch in run.epochs(2):
                run.step({"loss": 1 / (epoch + 1)})
                run.log({"val/acc": epoch / 2})
            run.log({"a": 1}, step=100)
            run.log({"b": 2}, step=1)
            run.log({name: index for index, name in enumerate(ODD_NAMES + TAKEN_NAMES)})
            run.log({"nan": math.nan, "inf": math.inf, "big": 2**53 + 1})
            run.log_params({"net": {"depth": 4, "width": 8}})
            run.log_summary({"val/acc": 0.9, "verdict": "good", "late": 5})
            run.log({"late": 1})
            picture = trackhub.Image(PIL.Image.new("RGB", (4, 3), "red"), caption="red")
            run.log({"pic": picture, "../" + "p" * 300: picture, "note": trackhub.Text("<b>é</b>")})
            run.log({"hist": trackhub.Histogram([1, 2, 2, 3])})
            run.log({"t" * 200: trackhub.Table([[1, "a"], ["two", None]], columns=["x", "y"])})
            run.log({"cm": trackhub.ConfusionMatrix([0, 1, 1], [0, 1, 0], labels=["cat", "dog"])})
            run.log({"pr": trackhub.Curve([0, 1], [1, 0.5], x_label="recall", y_label="precision")})
            run.log_artifact("data", name="epoch=1-step=5", type="job")
            run.log_artifact("model.pt", type="model", aliases=["prod", "v1", "a:b"], metadata={"acc": 0.9})
            Path("model.pt").write_bytes(b"overwritten")
        return run, offline_runs()[run.id], folder


@pytest.mark.essential
def test_identity_and_status(everything):
    _, stored, _ = everything
    assert (stored.header.display_name, stored.header.run_group) == ("première", "sweep")
    assert stored.header.project.startswith("out-exp-")
    assert [len(tag) for tag in stored.header.tags] == [4, 64]
    assert stored.exit_code == 0


@pytest.mark.essential
def test_steps_are_a_field_in_any_order(everything):
    _, stored, _ = everything
    assert stored.series("loss") == [(1, 1.0), (2, 0.5)]
    assert (stored.series("a"), stored.series("b")) == ([(100, 1)], [(1, 2)])
    assert [row["trainer/epoch"] for row in stored.rows if "loss" in row] == [0, 1]
    assert [row["_step"] for row in stored.rows] == list(range(len(stored.rows)))
    assert stored.axes["loss"] == stored.axes["pic"] == STEP


def test_every_name_keeps_its_own_series(everything):
    _, stored, folder = everything
    for index, name in enumerate(ODD_NAMES):
        assert stored.series(name) == [(2, index)]
    (row,) = (row for row in stored.rows if "step" in row)
    own = {"_step", "_timestamp", "_runtime", "_trackhub", STEP, "trainer/epoch"}
    assert sorted(row[key] for key in row.keys() - own) == list(range(len(ODD_NAMES + TAKEN_NAMES)))
    assert {path.name for path in folder.iterdir()} == {".trackhub", "wandb", "data", "model.pt"}


@pytest.mark.essential
def test_extreme_values(everything):
    _, stored, _ = everything
    assert math.isnan(stored.series("nan")[0][1])
    assert (stored.series("inf"), stored.series("big")) == ([(2, math.inf)], [(2, 2**53 + 1)])


@pytest.mark.essential
def test_params_keep_their_earlier_values(everything):
    _, stored, folder = everything
    assert {key: stored.config[key] for key in PARAMS} == PARAMS | {"net": {"depth": 4, "width": 8}}
    assert stored.config["_trackhub"]["earlier"] == {"net/depth": [3]}
    assert [stored.config[key] for key in ("clip", "limit", "model")] == ["nan", "inf", {"extra": "{}"}]
    assert "team/demo/base:v0" in stored.config["init"]
    assert not any(b"FAKE123" in path.read_bytes() for path in folder.glob("wandb/**/*") if path.is_file())


@pytest.mark.essential
def test_summary_is_on_no_curve(everything):
    _, stored, _ = everything
    assert [stored.summary[key] for key in ("val/acc", "verdict", "late")] == [0.9, "good", 5]
    assert stored.series("val/acc") == [(1, 0), (2, 0.5)]


@pytest.mark.essential
def test_rich_values(everything):
    _, stored, _ = everything
    last = stored.summary
    assert (last["pic"]["_type"], last["pic"]["caption"], last["pic"]["width"]) == ("image-file", "red", 4)
    assert stored.file(last["pic"]) == stored.file(last["../" + "p" * 300])
    assert stored.file(last["pic"]).startswith(b"\x89PNG")
    assert "&lt;b&gt;é&lt;/b&gt;" in stored.file(last["note"]).decode()
    assert (last["hist"]["_type"], sum(last["hist"]["values"])) == ("histogram", 4)
    assert json.loads(stored.file(last["t" * 200]))["data"] == [[1, "a"], ["two", None]]
    cells = [["cat", "cat", 1], ["cat", "dog", 0], ["dog", "cat", 1], ["dog", "dog", 1]]
    assert json.loads(stored.file(last["cm_table"]))["data"] == cells
    assert json.loads(stored.file(last["pr_table"]))["columns"] == ["recall", "precision"]
    panels = {name: chart["panel_config"]["panelDefId"] for name, chart in stored.charts.items()}
    assert panels == {"cm": "wandb/confusion_matrix/v1", "pr": "wandb/line/v0"}


@pytest.mark.essential
def test_artifacts_and_models(everything):
    _, stored, _ = everything
    data, model = stored.versions()
    assert data.name.startswith("epoch-1-step-5-")
    assert contents(data) == {"inner/a.txt": b"a"}
    assert (model.name, model.type, contents(model)) == ("model.pt", "model", {"model.pt": b"weights"})
    assert "prod" in model.aliases
    assert len(set(model.aliases) - {"v1", "a:b"}) == 4
    assert json.loads(model.metadata)["acc"] == 0.9


@pytest.mark.essential
def test_read_back_uses_the_names_as_logged(everything):
    run, _, _ = everything
    command("verify", run.dir, env=environment())


def test_the_worker_passes_on_the_trainer_and_its_times():
    script = "import sys, time, trackhub\nwith trackhub.start('demo', trackers=['wandb']) as run:\n"
    script += "    run.log({'at': time.time()})\n    print('noise', 'wandb' in sys.modules)\n    1 / 0\n"
    Path("train.py").write_text(script, encoding="utf-8")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run(["git", *words], check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    result = subprocess.run([sys.executable, "train.py", "--lr", "3 4"], capture_output=True, text=True)
    assert result.stdout == "noise False\n"
    (stored,) = offline_runs().values()
    overview = json.loads(stored.file({"path": "wandb-metadata.json"}))
    assert Path(overview["program"]).name == "train.py"
    assert overview["args"] == ["--lr", "3 4"]
    assert (stored.header.git.commit, stored.header.host) == (commit, os.uname().nodename)
    (row,) = stored.rows
    assert row["_timestamp"] == pytest.approx(row["at"], abs=0.2)
    assert stored.exit_code == 1
    assert not list(stored.folders[0].glob("files/output.log"))


def test_one_point_then_silence_arrives_and_wait_means_stored():
    with trackhub.start("demo", trackers=["wandb"]) as run:
        run.step({"loss": 1})
        eventually(lambda: [each.series for each in stored_runs(Path())] == [{"loss": [(1, 1)]}])
        run.step({"loss": 2})
        run.wait(120)
        (stored,) = stored_runs(Path())
        assert (stored.series, stored.status) == ({"loss": [(1, 1), (2, 2)]}, "running")


@pytest.mark.essential
def test_waited_for_and_then_killed():
    run = trackhub.start("demo", trackers=INLINE)
    run.step({"loss": 1})
    run.wait(120)
    assert [each.series for each in stored_runs(Path())] == [{"loss": [(1, 1)]}]
    run.finish(status="killed")
    assert [each.status for each in stored_runs(Path())] == ["killed"]


@pytest.mark.parametrize(("stop", "tags"), [(15, ["rewound-to-10"]), (10, [])])
def test_resume(stop, tags):
    with trackhub.start("demo", config={"epochs": 5}, trackers=INLINE) as run:
        for step in range(1, stop + 1):
            run.step({"loss": step})
            if step == 10:
                state = run.state_dict()
    with trackhub.start("demo", config={"epochs": 8}, trackers=INLINE, resume=state, dir="elsewhere") as run:
        for step in range(11, 21):
            run.step({"loss": -step})
    (stored,) = offline_runs().values()
    assert stored.series("loss") == [(n, n) for n in range(1, stop + 1)] + [(n, -n) for n in range(11, 21)]
    assert list(stored.header.tags) == tags
    assert (stored.config["epochs"], stored.config["_trackhub"]["earlier"]) == (8, {"epochs": [5]})


def test_an_upload_after_the_end_goes_to_the_same_run():
    trackhub.start("demo", id="job", tags=["first"], trackers=INLINE).finish()
    Path("report.txt").write_bytes(b"done")
    with trackhub.start("demo", id="job", trackers=INLINE) as run:
        run.log_artifact("report.txt")
    (stored,) = stored_runs(Path())
    assert (stored.id, stored.files) == ("job", {"report.txt": [b"done"]})
    assert list(offline_runs()["job"].header.tags) == ["first"]


def test_improving_checkpoints_leave_disk_use_bounded():
    size, peak = 100_000, 0
    Path("wandb").mkdir()
    Path("wandb/mine.txt").write_bytes(b"mine")
    with trackhub.start("demo", trackers=INLINE, strict=True) as run:
        for epoch in run.epochs(200):
            run.step({"acc": epoch})
            Path("last.pt").write_bytes(bytes([epoch]) * size)
            run.log_checkpoint("last.pt", metric="acc", mode="max")
            if epoch % 50 == 49:
                run.wait(120)
                peak = max(peak, len(list(Path("wandb").rglob("last.pt"))))
    (stored,) = offline_runs().values()
    (best,) = stored.versions("best")
    assert (best.type, contents(best)) == ("model", {"last.pt": bytes([199]) * size})
    assert run.id in best.name
    assert (peak, len(list(Path("wandb").rglob("last.pt")))) == (1, len(stored.versions()))
    assert len(stored.series("acc")) == 200
    assert not [path for path in Path.home().rglob("*") if path.is_file() and path.stat().st_size == size]
    assert Path("wandb/mine.txt").read_bytes() == b"mine"


@pytest.mark.essential
def test_children_form_a_group():
    with trackhub.start("demo", name="search", trackers=INLINE) as run:
        children = [run.child("a"), run.child("b")]
        for index, child in enumerate(children):
            child.step({"loss": index})
        children[0].finish(status="failed")
        children[1].finish()
    stored = offline_runs()
    first, second = (stored[child.id] for child in children)
    assert first.header.run_group == second.header.run_group == f"search-{run.id}"
    assert (first.series("loss"), second.series("loss")) == ([(1, 0)], [(1, 1)])
    assert (first.exit_code, second.exit_code, stored[run.id].exit_code) == (1, 0, 0)
    assert first.config["_trackhub"]["parent"] == run.id


@pytest.mark.essential
def test_the_users_run_is_joined_and_left_open():
    with wandb.init(
        dir=os.getcwd(), project="theirs", name="mine", config={"seed": 1}, tags=["own"]
    ) as users:
        users.log({"before": 1})
        for value in (1, 2):
            with trackhub.start("demo", config={"lr": 0.1}, tags=["new"], trackers=["wandb"]) as run:
                assert run.native("wandb") is users
                run.step({"loss": value})
        assert wandb.run is users
        users.log({"after": 1})
    # Older releases complete the file only after `finish()` has returned.
    eventually(lambda: [each.exit_code for each in offline_runs().values()] == [0])
    (stored,) = offline_runs().values()
    assert (stored.header.display_name, list(stored.header.tags)) == ("mine", ["own", "new"])
    assert (stored.config["seed"], stored.config["lr"]) == (1, 0.1)
    assert stored.series("loss") == [(1, 1), (1, 2)]
    assert "after" in stored.rows[-1]
    assert "before" not in stored.axes


def test_an_inline_run_is_not_the_global_one():
    with trackhub.start("demo", trackers=INLINE) as run:
        assert (run.native("wandb").id, wandb.run) == (run.id, None)


def test_a_failure_is_known_to_a_delivery_that_is_interrupted_before_the_last_row(tmp_path):
    class Interrupted(WandbTracker):
        @trackhub.hookimpl
        def on_run_end(self):
            self.on_early_status("failed")

    target = {
        "mode": "offline",
        "folder": str(tmp_path / "wandb"),
        "base_url": "http://127.0.0.1:1",
        "project": "demo",
    }
    deliver(Interrupted(_target=target), {}, **FIRST)
    assert offline_runs()["job"].exit_code == 1
