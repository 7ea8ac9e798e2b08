"""Scripts that were written for trackio, captured by `trackhub run`, and their databases imported."""

import contextlib
import json
import math
import os
import shutil
import sqlite3
import time
from pathlib import Path

import pytest
from capturing import captured, journals, last_line
from cli_support import cli
from importing import all_series, imported, media, report, snapshot, times

import trackhub

TOUR = """
import numpy as np, PIL.Image, pathlib, wave
import trackio as wandb

run = wandb.init(project="digits", name="tour", group="seeds", config={"opt": {"lr": 0.1}}, auto_log_cpu=True)
wandb.config.update({"epochs": 3})
for epoch in range(3):
    wandb.log({"loss": np.float32(1 / 2**epoch), "time": epoch, "val": {"acc": epoch / 2}})
run.log({"loss": float("nan"), "__x": float("-inf")}, step=10)
picture = np.zeros((2, 2, 3), np.uint8)
PIL.Image.fromarray(picture).save("clip.gif")
run.log({
    "picture": wandb.Image(picture, caption="dark"),
    "sound": wandb.Audio(np.zeros(80, np.float32), sample_rate=8000),
    "clip": wandb.Video("clip.gif"),
    "spread": wandb.Histogram([1, 2, 2], num_bins=2),
    "notes": wandb.Markdown("# Good"),
    "errors": wandb.Table(columns=["n", "image"], data=[[1, wandb.Image(picture)]]),
    "page": wandb.Html("<p>Hello</p>"),
})
wandb.log_system({"fan": 7})
wandb.alert("Hot", "The fan has stopped.")
pathlib.Path("model/sub").mkdir(parents=True)
pathlib.Path("model/sub/weights.pt").write_bytes(b"weights")
run.log_artifact("model", type="model", aliases=["good"])
run.log_artifact("clip.gif")
wandb.finish()

config = {"opt": {"lr": 0.1}, "epochs": 3, "more": True}
wandb.init(project="digits", name="tour", group="seeds", resume="must", config=config, auto_log_cpu=False)
wandb.log({"loss": 0.125})
wandb.log_system({"fan": 8})
# The same name, but another run. It is left open, and ends with the script.
wandb.init(project="digits", name="tour", auto_log_cpu=False).log({"loss": 9})
"""


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    """`captured` also checks that an import gives the same runs, names, steps and values."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("tour"))
        patch.setenv("TRACKIO_DIR", str(folder / "trackio"))
        return folder, captured(TOUR, to="trackio")


@pytest.fixture
def folder(tour):
    return Path(shutil.copytree(tour[0] / "trackio", "trackio"))


@pytest.fixture(params=["captured", "imported"])
def runs(request, tour, folder):
    if request.param == "imported":
        return imported(folder)
    shutil.copytree(tour[0] / ".trackhub", ".trackhub")
    return journals()


def change(database, statements):
    with contextlib.closing(sqlite3.connect(database)) as db:
        db.executescript(statements)


def test_scalars_keep_their_names_and_steps_through_a_resume(runs):
    first, second = map(all_series, runs)
    assert str(first["loss"]) == "[(0, 1.0), (1, 0.5), (2, 0.25), (10, nan), (12, 0.125)]"
    assert first["time"] == [(0, 0), (1, 1), (2, 2)]
    assert first["__x"] == [(10, -math.inf)]
    assert first["val/acc"] == [(0, 0), (1, 0.5), (2, 1)]
    assert first["system/fan"] == [(0, 7), (1, 8)]
    assert second == {"loss": [(0, 9)]}


def test_the_run_is_described_as_in_trackio(runs):
    run = runs[0]
    assert (run.project, run.name, run.group, run.status) == ("digits", "tour", "seeds", "finished")
    assert run.params == {"opt": {"lr": 0.1}, "epochs": 3, "more": True}
    assert time.time() - 3600 < times(run, "loss")[0] < time.time()


def test_rich_values_and_artifacts_carry_over(runs):
    values = {name: value for name, step, value in media(runs[0]) if step == 11}
    assert values.keys() == {"picture", "sound", "clip", "spread", "notes", "errors"}
    assert values["picture"].caption == "dark"
    assert (values["sound"].format, values["clip"].format) == ("wav", "gif")
    assert values["spread"].counts == [1, 2]
    assert values["notes"].text == "# Good"
    assert values["errors"].rows == [[1, "[image]"]]
    model, clip = runs[0].artifacts
    assert (model.name, model.type, list(model.aliases)) == ("model", "model", ["good"])
    assert (model.path / "sub/weights.pt").read_bytes() == b"weights"
    assert clip.path.read_bytes().startswith(b"GIF")


def test_an_alert_carries_over_once(runs, folder):
    report(folder)
    alerts = json.loads(cli("show", runs[0].id, "--json").out)[0]["alerts"]
    assert [(each["text"], each["step"]) for each in alerts] == [("Hot\nThe fan has stopped.", 11)]


def test_what_is_left_out_is_named(tour, folder):
    assert "HTML pages and figures (1)" in last_line(tour[1])
    assert report(folder)["left_out"] == {"HTML pages and figures": 1}


def test_capture_sends_no_second_copy_to_the_scripts_own_database(folder):
    with contextlib.closing(sqlite3.connect(folder / "digits.db")) as db:
        assert db.execute("SELECT COUNT(DISTINCT run_id) FROM metrics").fetchone() == (2,)


def test_an_import_changes_nothing_and_happens_once(folder):
    before = snapshot(folder)
    report(folder / "digits.db")
    assert snapshot(folder) == before
    assert [run["outcome"] for run in report(folder.rename("moved"))["runs"]] == ["unchanged"] * 2


def test_a_captured_run_is_not_imported_beside_itself(tour, folder):
    shutil.copytree(tour[0] / ".trackhub", ".trackhub")
    before = list(map(all_series, journals()))
    report(folder)
    assert str(list(map(all_series, journals()))) == str(before)


def test_a_database_from_before_run_ids_is_upgraded_for_a_new_run_and_not_imported_again():
    change(
        "old.db",
        """CREATE TABLE metrics (id INTEGER PRIMARY KEY, timestamp, run_name, step, metrics, log_id);
        INSERT INTO metrics VALUES (1, '2025-08-01T10:00:00', 'early', 3, '{"loss": 0.5}', NULL);
        INSERT INTO metrics VALUES (2, '2026-02-01T10:00:00', 'with row ids', 4, '{"loss": 0.25}', 'a1');""",
    )
    early, later = imported("old.db")
    assert (early.name, all_series(early), times(early, "loss")) == (
        "early",
        {"loss": [(3, 0.5)]},
        [1754042400],
    )
    with trackhub.start(
        "old", id="new", trackers={"trackio": {"dir": ".", "inline": True}}, strict=True
    ) as run:
        run.step({"loss": 1})
    assert cli("verify", "new")[0] == 0
    assert [each["outcome"] for each in report("old.db")["runs"]] == ["unchanged"] * 2
    assert {each.id for each in trackhub.runs()} == {early.id, later.id, "new"}


def test_a_later_layout_is_named_in_the_report(folder):
    change(folder / "digits.db", "PRAGMA user_version = 3")
    assert "of a later trackio" in str(report(folder))


def test_a_view_is_never_run():
    change("view.db", "CREATE VIEW metrics AS SELECT 1 AS id, 'a' AS run_name, 0 AS step, '{}' AS metrics")
    assert "no such table: metrics" in str(cli("import", "view.db"))


def test_a_database_that_is_cut_short_is_named(folder):
    os.truncate(folder / "digits.db", 8192)
    assert "digits.db cannot be read" in str(cli("import", str(folder)))


def test_damage_is_named_and_costs_only_what_is_damaged(folder):
    Path("secret.png").write_bytes(next(folder.rglob("*.png")).read_bytes())
    outside = '{"picture": {"_type": "trackio.image", "file_path": "../../secret.png"}}'
    change(
        folder / "digits.db",
        f"UPDATE metrics SET metrics = '{{' WHERE id = 1; UPDATE metrics SET metrics = '{outside}' WHERE id = 2",
    )
    (folder / "broken.db").write_bytes(os.urandom(4096))
    (folder / "broken.lock").touch()
    (folder / "inbox/writer").mkdir(parents=True)
    (folder / "inbox/writer/00000000.jsonl").touch()
    said = str(report(folder, status=1))
    assert "row 1 of the table metrics is damaged" in said
    assert "has no file media/../../secret.png" in said
    assert "broken.db cannot be read" in said
    assert "Run `trackio show` once" in said
    assert journals()[0].series("time") == [(2, 2)]
