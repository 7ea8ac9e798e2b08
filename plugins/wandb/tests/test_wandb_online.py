"""The real client against a loopback stub."""

import math
from pathlib import Path

import PIL.Image
import pytest
import wandb
from scripts import command, eventually, python
from trackhub_wandb._store import limits
from wandb_support import INLINE, as_if_synced, cursor, environment, failing, points, steps

import trackhub
from trackhub._delivery import back_off


@pytest.mark.essential
@pytest.mark.slow
def test_a_worker_acknowledges_only_what_the_server_has(stub):
    Path("model.pt").write_bytes(b"weights")
    with trackhub.start("demo", name="one", config={"lr": 0.1}, tags=["t"], trackers=["wandb"]) as run:
        steps(run, range(1, 51))
        run.log({"pic": trackhub.Image(PIL.Image.new("L", (2, 2))), "pr": trackhub.Curve([0, 1], [1, 0])})
        run.log({"nan": math.nan, "a*b": 1})
        run.log_artifact("model.pt", type="model", aliases=["prod"], metadata={"acc": 0.9})
        run.log_summary({"verdict": "good"})
        assert run.wait(120)["wandb"].state == "delivered"
        hosted = stub.runs[run.id]
        assert (hosted.series("loss"), hosted.state) == (points(50), "running")
        assert (hosted.config["lr"], hosted.summary["verdict"]) == (0.1, "good")
        assert hosted.files[hosted.summary["pic"]["path"]].startswith(b"\x89PNG")
        assert hosted.summary["pr_table"]["path"] in hosted.files
        (table,) = stub.committed("run-")
        assert hosted.summary["pr_table"]["artifact_path"] in {
            f"wandb-client-artifact://{id}/{name}" for id in table.client_ids for name in table.files
        }
        assert "pr" in hosted.config["_wandb"]["visualize"]
        (model,) = stub.committed("model.pt")
        assert (model.type, model.files, model.metadata["acc"]) == ("model", {"model.pt": b"weights"}, 0.9)
        assert "prod" in model.aliases
    assert (hosted.state, hosted.fields["displayName"], hosted.fields["tags"]) == ("finished", "one", ["t"])
    assert "wandb-metadata.json" in hosted.files
    assert hosted.summary["pic"]["path"] in stub.marked
    command("verify", run.dir, env=environment())


def test_resume_without_the_journal_and_starting_over(stub):
    with trackhub.start("demo", config={"epochs": 5}, tags=["t"], trackers=INLINE) as run:
        steps(run, range(1, 11))
        state = run.state_dict()
        steps(run, range(11, 16))
        run.finish(status="killed")
    hosted = stub.runs[run.id]
    assert hosted.state == "killed"
    with trackhub.start("demo", config={"epochs": 8}, trackers=INLINE, resume=state, dir="new") as resumed:
        steps(resumed, range(11, 21))
    cursor(run).unlink()
    command("sync", str(run.dir), env=environment())
    assert hosted.series("loss") == points(15) + points(20)[10:]
    assert [row["_step"] for row in hosted.rows] == list(range(25))
    assert (hosted.state, hosted.fields["tags"]) == ("finished", ["t", "rewound-to-10"])
    assert (hosted.config["epochs"], hosted.config["_trackhub"]["earlier"]) == (8, {"epochs": [5]})


def test_an_offline_run_is_delivered_afresh_to_a_server_and_wandb_sync_adds_nothing(stub):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        with trackhub.start("demo", trackers=INLINE, dir="other-machine") as earlier:
            steps(earlier, range(1, 4))
            state = earlier.state_dict()
        with trackhub.start("demo", trackers=INLINE, resume=state) as run:
            steps(run, range(4, 6))
    assert not stub.runs
    command("sync", run.id, "--to", "wandb", env=environment())
    assert (stub.runs[run.id].series("loss"), stub.runs[run.id].state) == (points(5)[3:], "finished")
    # Only the folder of the attempt that this journal lacks is left to upload.
    python("-m", "wandb", "sync", "wandb", env=environment())
    assert sorted(stub.runs[run.id].series("loss")) == points(5)


@pytest.mark.slow
def test_an_offline_folder_with_a_files_last_copy_is_not_marked_as_synced(stub):
    Path("model.pt").write_bytes(b"weights")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        with trackhub.start("demo", trackers=INLINE) as run:
            steps(run, range(1, 4))
            run.log_artifact("model.pt")
        assert "only waits to be uploaded" in command("clean", env=environment()).stdout
        with as_if_synced():
            assert "freed 1 snapshot" in command("clean", env=environment()).stdout
    assert "not marked as synced" in command("sync", run.id, "--to", "wandb", env=environment()).stderr
    assert stub.runs[run.id].series("loss") == points(3)
    assert not list(Path("wandb").glob("offline-run-*/*.synced"))


@pytest.mark.slow
def test_a_slow_and_flaky_server_gets_everything_once(stub):
    stub.delay = 0.05
    stub.fault = failing(
        {"TrackhubRun": [503], "UpsertBucket": ["lost"], "stream": [503, "lost"], "CommitArtifact": ["lost"]}
    )
    Path("model.pt").write_bytes(b"weights")
    with trackhub.start("demo", trackers=INLINE, timeout=120) as run:
        steps(run, range(1, 21))
        run.log_artifact("model.pt", type="model")
    assert (stub.runs[run.id].series("loss"), stub.runs[run.id].state) == (points(20), "finished")
    assert [version.files for version in stub.versions] == [{"model.pt": b"weights"}]


@pytest.mark.essential
def test_a_delivery_that_is_interrupted_goes_on_with_the_run_running(stub, monkeypatch):
    with trackhub.start("demo", trackers=INLINE) as run:
        steps(run, [1])
        with monkeypatch.context() as patch:
            patch.setattr(run.native("wandb"), "log", lambda _: 1 / 0)
            steps(run, [2])
        run.wait(120)
        assert stub.runs[run.id].state == "running"
    assert stub.runs[run.id].series("loss") == points(2)
    assert stub.rows_sent == 2


def test_the_id_can_be_used_after_a_failed_init(stub):
    stub.fault = lambda operation: 400 if operation == "RunResumeStatus" else None
    with trackhub.start("demo", trackers=INLINE, timeout=120) as run:
        assert not stub.runs
        stub.fault = failing({})
        steps(run, range(1, 4))
    assert stub.runs[run.id].series("loss") == points(3)


@pytest.mark.slow
def test_rows_that_do_not_arrive_are_not_acknowledged(stub, impatient, caplog):
    with trackhub.start("demo", trackers=INLINE, timeout=120) as run:
        stub.fault = lambda operation: 503 if operation == "stream" else None
        steps(run, range(1, 11))
        eventually(lambda: run.wait(0.3)["wandb"].state != "pending" or "nothing new" in caplog.text)
        assert run.wait(0.1)["wandb"].state == "pending"
        stub.fault = failing({})
    assert stub.runs[run.id].series("loss") == points(10)
    assert stub.operations.count("RunResumeStatus") == 1


@pytest.mark.slow
def test_a_server_that_never_answers_leaves_the_run_pending(stub, impatient, monkeypatch, caplog):
    monkeypatch.setattr(limits, "PATIENCE", 1)
    stub.fault = lambda operation: None if operation == "Viewer" else "hang"
    run = trackhub.start("demo", trackers=INLINE, timeout=0.1)
    assert run.finish()["wandb"].state == "pending"
    assert "trackhub sync" in caplog.text


def test_wrong_credentials_are_given_up_after_the_run(stub, monkeypatch):
    monkeypatch.setattr(back_off, "_FIRST_WHEN_DENIED", 0.01)
    monkeypatch.setenv("WANDB_API_KEY", "9" * 40)
    state = trackhub.start("demo", trackers=INLINE).finish()["wandb"]
    assert (state.state, "credentials" in state.error) == ("refused", True)


@pytest.mark.slow
def test_a_deleted_run_is_not_retried(stub, impatient):
    run = trackhub.start("demo", trackers=INLINE, timeout=120)
    assert run.wait(120)["wandb"].state == "delivered"
    stub.delete(run.id)
    steps(run, [1])
    first = run.finish()["wandb"]
    second = trackhub.start("demo", id=run.id, dir="new", trackers=INLINE).finish()["wandb"]
    assert [(state.state, "deleted" in state.error) for state in (first, second)] == [("refused", True)] * 2


def test_an_online_run_of_the_user_is_joined(stub):
    with wandb.init(dir=Path.cwd(), project="theirs") as users:
        with trackhub.start("demo", trackers=["wandb"], strict=True) as run:
            steps(run, range(1, 4))
        assert stub.runs[users.id].state == "running"
    assert list(stub.runs) == [users.id]
    assert stub.runs[users.id].series("loss") == points(3)


def test_an_axis_and_a_growing_table(stub):
    with trackhub.start("demo", trackers=INLINE) as run:
        run.define_axis("loss", "tokens")
        run.step({"loss": 2.0, "tokens": 10, "said": trackhub.Table({"text": ["a"]}, append=True)})
        run.step({"loss": 1.0, "said": trackhub.Table({"text": ["b"]}, append=True)})
    assert stub.runs[run.id].series("tokens") == [(1, 10), (2, 10)]
    assert stub.runs[run.id].files["tables/said.csv"] == b"step,text\r\n1,a\r\n2,b\r\n"
    command("verify", run.dir, env=environment())
