"""Resume, rewind, and delivery that is cut short or starts over."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
from dvclive_helpers import contents, folders, forget_delivery, load_yaml, plots, start, train
from dvclive_store import stored_run, stored_runs
from scripts import command, eventually, running
from trackhub_dvclive import DVCLiveTracker
from trackhub_dvclive._store import ledger

import trackhub
from trackhub.plugin import Artifact, Media, RecordId, Row, digest


def first_attempt(**arguments):
    Path("data.csv").write_bytes(b"first")
    with start(config={"epochs": 5}, **arguments) as run:
        run.log_artifact("data.csv")
        for step in range(1, 16):
            run.step({"loss": 1.0} | ({"late": 1.0} if step > 10 else {}))
            if step % 5 == 0:
                run.log({"notes": trackhub.Text("old"), "roc": trackhub.Curve([0, 1], [0, step])})
            if step == 10:
                state = run.state_dict()
        run.log({"late-curve": trackhub.Curve([0, 1], [0, 1])})
    return run, state


def second_attempt(state, **arguments):
    with (
        pytest.raises(ValueError, match="diverged"),
        start(resume=state, id=state["run"]["id"], config={"epochs": 8}, **arguments) as run,
    ):
        for step in range(11, 21):
            run.step({"loss": 2.0})
            if step == 15:
                run.log({"notes": trackhub.Text("new")})
        raise ValueError("diverged")


def assert_resumed(folder):
    run = stored_run(folder)
    assert {name: sorted(points) for name, points in run.series.items()} == {
        "loss": [(step, 1.0 if step <= 10 else 2.0) for step in range(1, 21)]
    }
    assert run.summary == {"loss": 2.0, "step": 20}
    assert run.media == {"notes": [5, 10, 15], "roc": [5, 10]}
    assert Path(folder, "media/notes/15.txt").read_bytes() == b"new"
    assert (run.status, run.params, run.files) == ("failed", {"epochs": 8}, {"data.csv": [b"first"]})
    assert sorted(load_yaml(f"{folder}/run.yaml")["run"]["changed_params"]["epochs"]) == [5, 8]


@pytest.mark.parametrize("keep_journal", [True, False])
def test_a_resume_trims_its_own_folder_and_forgets_nothing(keep_journal):
    train(name="other")
    _, state = first_attempt(name="a")
    if not keep_journal:
        shutil.rmtree(".trackhub")
    second_attempt(state)

    assert folders() == ["dvclive", "dvclive-a"]
    assert_resumed("dvclive-a")
    assert list(load_yaml("dvclive-a/dvc.yaml")["artifacts"]) == ["data"]
    curves = {name: plot for name, plot in plots().items() if "custom" in name}
    assert list(curves) == ["dvclive-a/plots/custom/roc.json"]
    (curve,) = curves.values()
    assert curve["anchor_definitions"]["<DVC_METRIC_DATA>"][-1]["y"] == 10


def test_delivery_that_starts_over_changes_nothing():
    run, state = first_attempt()
    second_attempt(state)
    before = contents("dvclive"), Path("dvc.yaml").read_bytes()
    forget_delivery(run)
    command("sync")

    assert Path(run.dir, "trackers/dvclive/cursor.json").exists()
    assert (contents("dvclive"), Path("dvc.yaml").read_bytes()) == before
    held = DVCLiveTracker().on_read_back(run)
    assert (held.series, held.params, held.status) == (stored_run("dvclive").series, {"epochs": 8}, "failed")


def test_an_old_attempt_synced_late_spares_the_newer_one():
    run, state = first_attempt(dir="old-machine")
    shutil.rmtree("dvclive")
    second_attempt(state)
    forget_delivery(run)
    command("sync", str(run.dir))

    assert folders() == ["dvclive"]
    assert_resumed("dvclive")


def test_an_upload_after_the_end_joins_the_run():
    run = train()
    Path("report.txt").write_bytes(b"late")
    with start(id=run.id) as again:
        again.log_artifact("report.txt")

    stored = stored_run("dvclive")
    assert (len(stored.series["loss"]), stored.files) == (3, {"report.txt": [b"late"]})


def test_a_point_arrives_in_silence_and_a_killed_trainer_is_marked():
    source = """
    run = trackhub.start("digits", trackers=["dvclive"])
    run.step({"loss": 1.0})
    print(flush=True)
    input()
    """
    with running(source):
        eventually(lambda: [run.series for run in stored_runs(".")] == [{"loss": [(1, 1.0)]}])
    eventually(lambda: stored_run("dvclive").status == "killed")


class Crash(BaseException):
    pass


def deliver(run, folder):
    """Play one attempt into a new instance, as a restarted worker would."""
    tracker = DVCLiveTracker(dir=folder / "dvclive", dvcyaml=folder / "dvc.yaml")
    ids = (RecordId("source", position) for position in itertools.count())
    tracker.on_open(run)
    for step in (1, 2, 3):
        when = {"step": step, "time": 1000.0 + step}
        tracker.on_scalars([Row(id=next(ids), epoch=None, values={"a": step, "b/c": 0.5}, **when)])
        curve = trackhub.Curve([0, 1], [0, step])
        tracker.on_media(Media(id=next(ids), epoch=None, name="roc", value=curve, **when))
        if step < 3:
            path = Path(f"epoch={step}.pt")
            path.write_bytes(b"%d" % step)
            best = Artifact(
                id=next(ids),
                name="net",
                type="model",
                path=path,
                slot="best",
                order=(run.started, step),
                **when,
            )
            tracker.on_artifact(best)
        tracker.on_flush()
    tracker.on_rewind(2, 1004.0, [])
    tracker.on_scalars([Row(id=next(ids), epoch=None, values={"a": 9}, step=3, time=1005.0)])
    tracker.on_run_end("finished", False)
    return tracker


def test_a_backlog_goes_to_the_files_between_flushes_and_is_stored_once():
    with trackhub.start("digits", trackers=[]) as run:
        run.edit_only = False
    steps = range(1, 60_001)
    rows = [
        Row(id=RecordId("source", step), epoch=None, values={"a": 1}, step=step, time=1.0) for step in steps
    ]

    def deliver_backlog():
        tracker = DVCLiveTracker()
        tracker.on_open(run)
        for first in range(0, len(rows), 10_000):
            tracker.on_scalars(rows[first : first + 10_000])
        return tracker

    deliver_backlog()
    assert len(stored_run("dvclive").series["a"]) == 50_000
    deliver_backlog().on_flush()
    assert stored_run("dvclive").series["a"] == [(step, 1) for step in steps]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_crash_at_any_write_leaves_everything_stored_once(monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(ledger, "_SMALL_BYTES", 0)
    with trackhub.start("digits", trackers=[]) as run:
        run.edit_only = False  # Trackers get a `TrackerRun`, which has this.
    read_back = deliver(run, Path("whole").absolute()).on_read_back(run)
    assert read_back.series == {"a": [(1, 1), (2, 2), (3, 9)], "b/c": [(1, 0.5), (2, 0.5)]}
    assert (read_back.status, read_back.artifacts) == (
        "finished",
        {("net", "best"): digest(Path("epoch=2.pt"))},
    )

    def outcome(folder):
        files = {name.partition("/")[2]: data for name, data in contents(folder).items() if "/." not in name}
        declared = load_yaml(f"{folder}/dvc.yaml")
        return files | {"dvc.yaml": declared | {"plots": sorted(declared["plots"], key=str)}}

    replace, append = os.replace, ledger.Ledger._append
    for fatal in itertools.count():
        writes = itertools.count()

        def crashing(source, target, fatal=fatal, writes=writes):
            if next(writes) == fatal:
                raise Crash
            replace(source, target)

        def tearing(self, line, fatal=fatal, writes=writes):
            if next(writes) == fatal:
                append(self, line[:-9])
                raise Crash
            append(self, line)

        folder = Path(f"cut-{fatal}")
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", crashing)
            patch.setattr(ledger.Ledger, "_append", tearing)
            try:
                deliver(run, folder.absolute())
                break
            except Crash:
                pass
        deliver(run, folder.absolute())
        assert outcome(folder) == outcome("whole"), fatal
    assert fatal > 30


@pytest.mark.parametrize("steps", [[1, 2, 2, 3, 3, 40], [3, 2, 40, 1, 2], [3, 4], [1, 2]])
def test_a_rewind_keeps_exactly_the_earlier_steps(steps):
    with start() as run:
        run.step(step=2)
        state = run.state_dict()
        for number, step in enumerate(steps):
            run.log({"a": number}, step=step)
    with start(resume=state) as run:
        run.step(step=1)
        kept = [(step, number) for number, step in enumerate(steps) if step <= 2]
        assert stored_run("dvclive").summary.get("a") == (max(kept)[1] if kept else None)
        run.step({"a": 9}, step=3)

    assert stored_run("dvclive").series == {"a": [*kept, (3, 9)]}
