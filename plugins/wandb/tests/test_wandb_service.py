"""The service as it really is: it lags, limits requests and names, and knows only the SDK's queries for sure."""

import math
import time
from collections import Counter
from pathlib import Path

import PIL.Image
import pytest
import wandb
from scripts import command, eventually
from trackhub_wandb._store import limits
from wandb_stub import Stub
from wandb_support import INLINE, cursor, environment, file, picture, points, steps

import trackhub

OUR_QUERIES = {name[1:] for name in vars(Stub) if name.startswith("_Trackhub")}


@pytest.mark.parametrize("late", [["rows"], ["config"], ["rows", "summary", "files"]], ids="-".join)
def test_what_shows_late_is_sent_once_and_the_run_finishes(stub, monkeypatch, late):
    monkeypatch.setattr(limits, "LAG", 30 if "summary" in late else 0.5)
    stub.lag(**dict.fromkeys(late, math.inf))
    with trackhub.start("demo", trackers=INLINE) as run:
        steps(run, range(1, 116))
        run.log_artifact(file("model.pt", "weights"))
        eventually(lambda: run.wait(0.1) and stub.rows_sent and stub.operations.count("TrackhubRun") > 1)
        state = run.finish()["wandb"].state
    assert stub.rows_sent == 115
    assert stub.runs[run.id].state == "finished"
    assert stub.operations.count("CreateArtifact") == 1
    assert state == "delivered"


def test_a_resume_waits_for_the_rows_that_it_would_overwrite(stub):
    stub.lag(rows=math.inf)
    with trackhub.start("demo", trackers=INLINE) as run:
        steps(run, range(1, 4))
        state = run.state_dict()
    with trackhub.start("demo", trackers=INLINE, resume=state, dir="elsewhere") as run:
        steps(run, range(4, 7))
        assert "earlier rows" in run.wait(0.1)["wandb"].error
        stub.lag()
    assert stub.runs[run.id].series("loss") == points(6)
    assert stub.rows_sent == 6


@pytest.mark.essential
def test_a_server_that_refuses_our_queries_gets_everything_once(stub):
    stub.unknown = OUR_QUERIES
    with trackhub.start("demo", config={"lr": 0.1}, trackers=INLINE) as run:
        steps(run, range(1, 4))
        run.log({"pic": picture()})
        run.log_artifact(file("model.pt", "weights"))
        state = run.state_dict()
    cursor(run).unlink()
    with trackhub.start("demo", trackers=INLINE, resume=state) as run:
        steps(run, range(4, 7))
        assert run.finish()["wandb"].state == "delivered"
    hosted = stub.runs[run.id]
    assert hosted.series("loss") == points(6)
    assert stub.rows_sent == 7
    assert hosted.summary["pic"]["path"] in hosted.files
    assert [each.files for each in stub.committed()] == [{"model.pt": b"weights"}]
    assert hosted.state == "finished"
    assert "unchecked" in command("verify", run.id, env=environment(), status=None).stdout


def test_after_a_crash_the_rows_count_and_not_the_summary(stub, monkeypatch):
    monkeypatch.setattr(limits, "LAG", 0)
    with trackhub.start("demo", trackers=INLINE) as run:
        steps(run, range(1, 6))
    hosted = stub.runs[run.id]
    del hosted.lines[3], hosted.lines[4]
    cursor(run).unlink()
    trackhub.start("demo", id=run.id, trackers=INLINE).finish()
    assert hosted.series("loss") == points(5)


def test_at_the_rate_limit_rows_go_on_and_queries_wait(stub):
    with trackhub.start("demo", trackers=INLINE) as run:
        # Marking the run's first file takes a query, which would otherwise be the one that meets the limit.
        eventually(lambda: run.wait(0.1) and "MarkRunFilesUploaded" in stub.operations)
        stub.use_up_quota(600)
        stub.operations.clear()
        steps(run, range(1, 4))
        eventually(lambda: run.wait(0.1) and "TrackhubRun" in stub.operations)
        steps(run, range(4, 7))
        run.wait(3)
        eventually(lambda: stub.rows_sent == 6)
        assert stub.operations.count("TrackhubRun") == 1
        stub.use_up_quota(0)
    assert stub.runs[run.id].series("loss") == points(6)


def test_long_names_are_repaired(stub):
    trackers = {"wandb": {"inline": True, "job_type": "j" * 100}}
    with trackhub.start("demo", name="n" * 120, trackers=trackers) as run, run.child("fold") as child:
        steps(child, [1])
    hosted = stub.runs[child.id]
    assert hosted.series("loss") == points(1)
    assert hosted.fields["groupName"].startswith("n" * 100)
    assert hosted.fields["jobType"].startswith("j" * 50)


@pytest.mark.slow
def test_the_stop_button_reaches_no_trainer_and_costs_no_row(stub, caplog):
    with trackhub.start("demo", trackers=INLINE) as run:
        stub.runs[run.id].stopped = True
        steps(run, range(1, 4))
        assert run.finish()["wandb"].state == "delivered"
    assert stub.rows_sent == 3


@pytest.mark.slow
def test_steady_logging_makes_few_requests_and_is_acknowledged(stub, monkeypatch):
    """Time runs 15 times as fast: the SDK sends each second, and a minute has four."""
    monkeypatch.setattr(limits, "ASK_EVERY", 4)

    def requests_in_a_minute(log):
        stub.operations.clear()
        deadline = time.monotonic() + 4.5
        while time.monotonic() < deadline:
            log({"loss": 1.0})
            time.sleep(0.1)
        return Counter(stub.operations)

    with wandb.init(dir=Path.cwd(), settings={"console": "off", "silent": True}) as alone:
        theirs = requests_in_a_minute(alone.log)
    with trackhub.start("demo", trackers=INLINE) as run:
        ours = requests_in_a_minute(run.step)
        while not cursor(run).exists():
            run.step({"loss": 1.0})
            time.sleep(0.1)
    assert ours["TrackhubRun"] == 1
    assert ours.total() <= 2 * theirs.total() + 1, (ours, theirs)


@pytest.mark.slow
def test_uploads_make_about_as_many_requests_as_the_sdks(stub):
    images = [PIL.Image.new("L", (2, 2), shade) for shade in range(40)]
    with wandb.init(dir=Path.cwd(), settings={"console": "off", "silent": True}) as alone:
        for image in images:
            alone.log({"pic": wandb.Image(image)})
        for number in range(10):
            alone.log_artifact(file("model.pt", f"{number}"), name=f"theirs-{number}", type="model")
    theirs = Counter(stub.operations)
    stub.operations.clear()
    with trackhub.start("demo", trackers=["wandb"], timeout=120) as run:
        for image in images:
            run.log({"pic": trackhub.Image(image)})
        for number in range(10):
            run.log_artifact(file("model.pt", f"{number}"), name=f"ours-{number}", type="model")
    ours = Counter(stub.operations)
    print(ours, theirs)
    assert len(stub.committed("ours-")) == 10
    assert sum(name.startswith("media/") for name in stub.runs[run.id].files) == 40
    assert ours.total() <= 1.5 * theirs.total(), (ours, theirs)
    # The files themselves go to a bucket, and count against no limit.
    assert ours.total() - ours["upload"] <= 1.5 * (theirs.total() - theirs["upload"]), (ours, theirs)
