"""The real client against a loopback stub that refuses files, is slow, lags, or wants another key."""

import os
import re
import threading
from pathlib import Path

import pytest
import wandb
from scripts import command, eventually
from wandb_support import INLINE, environment, failing, file, picture, points, steps

import trackhub

NEW_KEY = "9876543210" * 4


def contents(stub, name):
    return [(*each.files.values(), each.aliases - {"latest"}) for each in stub.committed(name)]


@pytest.mark.early_provenance
def test_refused_files_stay_pending_by_themselves_and_sync_sends_them_once(stub, caplog):
    run = trackhub.start("demo", trackers=INLINE, timeout=1)
    eventually(lambda: run.wait(1) and "requirements.txt" in stub.runs[run.id].files)
    stub.fault = lambda operation: 400 if operation in ("CreateArtifact", "upload") else None
    run.log_artifact(file("model.pt", "weights"), type="model")
    run.log({"pic": picture(), "table": trackhub.Table({"x": [1]})})
    steps(run, range(1, 61))
    run.log_params({"lr": 0.1})
    run.finish(status="failed")
    hosted = stub.runs[run.id]
    assert (hosted.series("loss"), hosted.config["lr"], hosted.state) == (points(60), 0.1, "failed")
    assert (
        caplog.text.count("model.pt is not stored yet")
        == caplog.text.count("pic at step 0 is not stored")
        == 1
    )

    stub.fault = failing({})
    command("sync", env=environment())
    assert contents(stub, "model.pt") == [(b"weights", set())]
    assert (len(hosted.rows), hosted.state) == (62, "failed")
    assert hosted.files[hosted.summary["pic"]["path"]].startswith(b"\x89PNG")
    # The row was logged by one process, and the artifact that it refers to was sent by another.
    (table,) = stub.committed("run-")
    assert hosted.summary["table"]["artifact_path"].split("/")[2] in table.client_ids


@pytest.mark.slow
def test_slow_files_hold_up_no_point_param_or_status(stub):
    release = threading.Event()

    def hold_uploads(operation):
        if operation == "upload":
            release.wait()
        elif operation == "CreateRunFiles" and finishing.is_alive():
            release.wait(4)  # The SDK then needs over ten seconds to finish, which must not restart it.

    run = trackhub.start("demo", trackers=["wandb"], timeout=120)
    run.wait(120)  # Files go one at a time, and the overview's would hold up the two below.
    finishing = threading.Thread(target=run.finish)
    stub.fault = hold_uploads
    try:
        run.log_artifact(file("model.pt", "weights"), type="model")
        run.log({"table": trackhub.Table({"x": [1]})})
        eventually(lambda: stub.operations.count("CreateArtifactFiles") == 2)
        steps(run, range(1, 4))
        run.log_params({"lr": 0.1})
        finishing.start()
        hosted = stub.runs[run.id]
        eventually(lambda: hosted.state == "finished")
        assert (hosted.series("loss"), hosted.config["lr"], stub.committed()) == (points(3), 0.1, [])
    finally:
        release.set()
    finishing.join()
    assert contents(stub, "model.pt") == [(b"weights", set())]
    assert hosted.summary["table"]["path"] in hosted.files
    assert (stub.operations.count("CreateArtifact"), hosted.state) == (2, "finished"), stub.operations
    assert stub.operations.count("RunResumeStatus") == 1


@pytest.mark.parametrize(
    "source", ["variable", *(pytest.param(each, marks=pytest.mark.slow) for each in ("netrc", "token file"))]
)
@pytest.mark.slow
def test_renewed_credentials_reach_the_sdk(stub, monkeypatch, caplog, source):
    def give(key):
        if source == "variable":
            monkeypatch.setenv("WANDB_API_KEY", key)
        elif source == "netrc":
            host = stub.url.removeprefix("http://")
            monkeypatch.setenv(
                "NETRC", os.path.abspath(file("netrc", f"machine {host} login u password {key}\n"))
            )
        else:
            monkeypatch.setenv("WANDB_IDENTITY_TOKEN_FILE", os.path.abspath(file("token", key)))
            monkeypatch.setenv("WANDB_CREDENTIALS_FILE", os.path.abspath("credentials.json"))
            Path("credentials.json").unlink(
                missing_ok=True
            )  # The SDK keeps an access token until it expires.

    monkeypatch.delenv("WANDB_API_KEY")
    give(stub.key)
    with trackhub.start("demo", trackers=["wandb"], timeout=120) as run:
        steps(run, [1])
        run.wait(120)
        stub.key = NEW_KEY
        steps(run, [2])
        eventually(lambda: run.wait(0.2)["wandb"].error)
        give(NEW_KEY)
        steps(run, [3])
        run.log_artifact(file("model.pt", "weights"))
        assert run.wait(120)["wandb"].state == "delivered"
    assert (stub.runs[run.id].series("loss"), stub.runs[run.id].state) == (points(3), "finished")
    assert contents(stub, "model.pt") == [(b"weights", set())]
    assert caplog.text.count("refuses your credentials") == 1


@pytest.mark.essential
def test_rows_go_on_after_one_refusal_that_no_query_met(stub, impatient):
    with trackhub.start("demo", trackers=INLINE, timeout=20) as run:
        stub.fault = failing({"stream": [401]})
        steps(run, range(1, 4))
    assert (stub.runs[run.id].series("loss"), stub.runs[run.id].state) == (points(3), "finished")


def test_verify_notices_deletions_and_sync_again_restores_them(stub, monkeypatch):
    stub_home = Path(file("a-file", ""), "home").absolute()
    monkeypatch.setenv("HOME", str(stub_home))  # Nobody can write below a file.
    with trackhub.start("demo", trackers=INLINE, strict=True) as run:
        run.step({"loss": 1, "pic": picture(), "pr": trackhub.Curve([0, 1], [1, 0])})
        run.log({"pr_table": trackhub.Table({"x": [1]}), "hist": trackhub.Histogram([1, 2])}, step=2)
        run.log_summary({"score": 0.5, "verdict": "NaN"})
        for text, aliases in [("a", ["baseline", "prod"]), ("b", ["prod"]), ("c", []), ("b", [])]:
            run.log_artifact(file("model.pt", text), type="model", aliases=aliases)
        # The best and the last are the same bytes, of which W&B keeps one version.
        run.log_checkpoint(file("last.pt", "weights"), metric="loss", mode="min")
    hosted = stub.runs[run.id]
    del hosted.files[hosted.summary["pic"]["path"]], hosted.summary["score"]
    stub.committed("model.pt")[0].deleted = True
    report = command("verify", run.id, env=environment(), status=1).stdout
    found = re.findall(
        r"^ +(missing|different|extra|unchecked) .*?(score|pic|model.pt|$)", report, re.MULTILINE
    )
    assert sorted(found) == [("missing", "model.pt"), ("missing", "pic"), ("missing", "score")], report

    command("sync", run.id, "--to", "wandb", "--again", env=environment())
    assert contents(stub, "model.pt") == [(b"b", {"prod"}), (b"c", set()), (b"a", {"baseline"})]
    assert contents(stub, "checkpoint") == [(b"weights", {"best", "last"})]
    report = command("verify", run.id, env=environment()).stdout
    assert "matches" in report and "unchecked" not in report


def test_a_joined_run_gets_files(stub):
    with (
        wandb.init(dir=Path.cwd(), project="theirs") as users,
        trackhub.start("demo", trackers=["wandb"], strict=True) as run,
    ):
        run.log({"pic": picture()})
        run.log_artifact(file("model.pt", "weights"))
    hosted = stub.runs[users.id]
    assert hosted.summary["pic"]["path"] in hosted.files
    assert [each.run for each in stub.committed("model.pt")] == [users.id]
