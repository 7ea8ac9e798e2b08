"""DVCLive and TensorBoard, which keep runs in folders: faults of the disk, of the clock and of the user."""

import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import PIL.Image
import pytest
from all_stores import STORES
from cli_support import cli, write
from scripts import eventually
from trackhub_dvclive import DVCLiveTracker
from trackhub_tensorboard import TensorBoardTracker

import trackhub
from trackhub.plugin import Artifact, RecordId, Row, digest, locked

FOLDERS = {"dvclive": Path("dvclive"), "tensorboard": Path("runs/demo/job@job")}

pytestmark = pytest.mark.parametrize("tracker", FOLDERS)


def start(tracker, *, inline=True, **arguments):
    return trackhub.start("demo", id="job", trackers={tracker: {"inline": inline}}, **arguments)


def stored(tracker):
    [run] = STORES[tracker].stored_runs(Path.cwd())
    return run


def faults():
    [run] = cli("verify", "job", "--json").json
    [report] = run["trackers"].values()
    return sorted((each["kind"], each["part"], each["name"]) for each in report["findings"])


def test_a_slow_copy_holds_up_no_point_param_or_status(tracker):
    lock = {"dvclive": ".trackhub-dvclive/cache.lock", "tensorboard": "runs/demo/job@job/.artifacts.lock"}
    with start(tracker, inline=False, timeout=200) as run:
        run.wait()
        with locked(Path(lock[tracker])):
            run.log_artifact(write("model.pt", "weights"))
            run.log_params({"lr": 0.5})
            run.step({"loss": 1.0})
            finishing = threading.Thread(target=run.finish)
            finishing.start()
            eventually(lambda: stored(tracker).status == "finished")
            early = stored(tracker)
        finishing.join()
    assert (early.series, early.params, early.files) == ({"loss": [(1, 1.0)]}, {"lr": 0.5}, {})
    assert stored(tracker).files == {"model.pt": [b"weights"]}


def test_a_file_that_cannot_be_copied_stays_pending_by_itself(tracker, warnings):
    run = start(tracker, timeout=0.2)
    obstacle = Path(write(FOLDERS[tracker] / "artifacts", ""))
    for number in (1, 2):
        run.log_artifact(write("model.pt", "weights"), name=f"epoch/{number}")
    run.step({"loss": 1.0})
    assert run.finish()[tracker].pending_uploads == 2
    assert (stored(tracker).series, stored(tracker).status) == ({"loss": [(1, 1.0)]}, "finished")
    assert sum("is not stored yet" in each for each in warnings()) == 1

    obstacle.unlink()
    assert cli("sync").status == 0
    assert stored(tracker).files == {"model.pt": [b"weights"] * 2}
    assert sum("Other such names" in each for each in warnings()) == 1


def test_the_journal_decides_when_the_clock_steps_back(tracker, monkeypatch):
    real, offset = time.time, [0]
    monkeypatch.setattr(time, "time", lambda: real() - offset[0])
    with start(tracker) as run:
        for number in (1, 2):
            run.log({"loss": number}, step=5)
            run.log_summary({"score": number, "verdict": f"take {number}"})
            run.log_artifact(write("model.pt", f"model {number}"), aliases=["live"])
            run.log_checkpoint(write("last.pt", f"checkpoint {number}"), score=number, mode="max")
            offset[0] += 900
        run.log({"loss": 0}, step=1)
    held = stored(tracker)
    assert [value for step, value in held.series["loss"] if step == 5] == [1, 2]
    assert (held.summary["score"], held.summary["verdict"]) == (2, "take 2")
    assert (held.files["model.pt"][-1], set(held.files["last.pt"])) == (b"model 2", {b"checkpoint 2"})


def delete_picture_and_summary(tracker):
    folder = FOLDERS[tracker]
    if tracker == "dvclive":
        (folder / "plots/images/picture/2.png").unlink()
        (folder / "metrics.json").write_text('{"loss": 1.0}', encoding="utf-8")
        return
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.summary.writer.record_writer import RecordWriter

    path = max(folder.glob("*tfevents*"))
    events = list(LegacyEventFileLoader(str(path)).Load())
    with path.open("wb") as file:
        for event in events:
            tag = "".join(value.tag for value in event.summary.value)
            if "summary" not in tag and (tag, event.step) != ("picture", 2):
                RecordWriter(file).write(event.SerializeToString())


def test_what_is_deleted_in_the_tracker_is_noticed_kept_and_restored(tracker):
    with start(tracker) as run:
        for step in (1, 2, 3):
            picture = trackhub.Image(PIL.Image.new("L", (2, 2), step))
            run.step({"loss": 1.0, "picture": picture, "matrix": trackhub.ConfusionMatrix([0, 1], [0, 1])})
            run.log_artifact(write("model.pt", f"{step}"), type="model", aliases=["first"] * (step == 1))
        run.log_summary({"test/acc": 0.5, "verdict": "a | b\n"})
    whole, folder = stored(tracker), FOLDERS[tracker]

    delete_picture_and_summary(tracker)
    next(folder.glob("media/matrix/*3*.csv" if tracker == "dvclive" else "media/matrix/step-3-*")).unlink()
    [first] = (path for path in folder.rglob("model.pt") if path.is_file() and path.read_bytes() == b"1")
    shutil.rmtree(first.parent)
    assert faults() == [
        ("missing", "media", "matrix"),
        ("missing", "media", "picture"),
        ("missing", "summary", "test/acc"),
        ("missing", "summary", "verdict"),
        ("missing", "versions", "model.pt from step 1"),
    ]
    assert cli("clean", "job").status == 0
    snapshots = {path.read_bytes() for path in run.dir.glob("files/*/model.pt")}
    assert b"1" in snapshots and b"3" not in snapshots

    assert cli("sync", "job", "--to", tracker, "--again").status == 0
    assert stored(tracker) == whole
    # The snapshots that were freed could not be sent again.
    assert set(faults()) <= {("unchecked", "run", None)}


def test_versions_that_format_1_stored_are_ranked_with_those_that_come_later(tracker):
    """Its last attempt stored a model and a best checkpoint at step 4, at the times 2004 and 2005."""
    store = Path(__file__).parents[2] / f"plugins/{tracker}/tests/fixtures/format-1/store"
    shutil.copytree(store, FOLDERS[tracker].parts[0])
    run = SimpleNamespace(id="job", project="demo", name="job", group=None, tags=(), parent=None, state={})
    vars(run).update(created=1000.0, started=2000.0, environment={}, warn=print, edit_only=False)
    instance = {"dvclive": DVCLiveTracker, "tensorboard": TensorBoardTracker}[tracker]()
    instance.on_open(run)

    def newest_after(text, name, slot, id, **when):
        file = {"type": "model", "path": Path(write("weights.pt", text)), "order": (2000.0, 10**10 + 1)}
        artifact = Artifact(id=RecordId(*id), name=name, slot=slot, **file, **when)
        instance.on_artifact(*([run] if tracker == "tensorboard" else []), artifact)
        return instance.on_read_back(run).artifacts[name, slot] == digest(file["path"])

    assert not newest_after("comes again", "checkpoint", "best", ("a.best", 0), step=3, time=2002.0)
    # The rest of the attempt, after the clock has stepped back.
    assert newest_after("better", "checkpoint", "best", ("b.best", 0), step=5, time=1106.0)
    assert newest_after("newer", "model", None, ("s2000", 9), step=5, time=1107.0)
    assert not newest_after("2000", "model", None, ("s2000", 3), step=4, time=2004.0)
    instance.on_close()


def test_an_early_status_is_stored_at_once_and_points_can_follow(tracker):
    run = SimpleNamespace(id="job", project="demo", name="job", group=None, tags=(), parent=None, state={})
    vars(run).update(created=1000.0, started=1000.0, environment={}, warn=print, edit_only=False)
    instance = {"dvclive": DVCLiveTracker, "tensorboard": TensorBoardTracker}[tracker]()
    instance.on_open(run)
    instance.on_early_status("killed", *([1002.0] if tracker == "tensorboard" else []))
    assert stored(tracker).status == "killed"
    instance.on_scalars([Row(id=RecordId("s", 0), step=1, epoch=None, time=1001.0, values={"loss": 1.0})])
    instance.on_flush()
    instance.on_close()
    assert (stored(tracker).status, stored(tracker).series) == ("killed", {"loss": [(1, 1.0)]})


def test_a_rewind_takes_back_the_checkpoints_of_later_steps(tracker):
    run = start(tracker)
    run.step({"loss": 1.0})
    state = run.state_dict()
    run.step({"loss": 0.5})
    run.log_checkpoint(write("last.pt", "rewound"), score=0.5, mode="min")
    run.finish("killed")
    assert stored(tracker).files == {"last.pt": [b"rewound"] * 2}
    with start(tracker, resume=state) as run:
        run.step({"loss": 2.0})
        run.wait()
        assert stored(tracker).files == {}
        run.log_checkpoint(write("last.pt", "worse"), score=2.0, mode="min")
    assert cli("sync", "job", "--to", tracker, "--again").status == 0
    assert stored(tracker).files == {"last.pt": [b"worse"] * 2}
