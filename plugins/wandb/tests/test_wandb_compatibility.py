"""What an earlier release stored, and an SDK that lacks an internal."""

import json
import shutil
from pathlib import Path

import pytest
from fixed_attempts import FIRST, SECOND, THIRD, deliver
from released import unpack
from scripts import command
from trackhub_wandb import WandbTracker
from trackhub_wandb._sdk import artifacts, runs
from wandb_store import offline_runs
from wandb_stub import HostedRun
from wandb_support import INLINE, environment, file, points, steps

import trackhub

FIXTURE = Path(__file__).parent / "fixtures/format-1"


@pytest.mark.parametrize("again", [[], [FIRST, SECOND]])
def test_a_run_of_format_1_goes_on_and_nothing_is_stored_twice(again, tmp_path):
    folder = shutil.copytree(FIXTURE / "store", tmp_path / "wandb")
    target = {"mode": "offline", "folder": str(folder), "base_url": "http://127.0.0.1:1", "project": "demo"}
    state = {} if again else json.loads((FIXTURE / "state.json").read_bytes())
    for attempt in [*again, THIRD]:
        deliver(WandbTracker(_target=target), state, **attempt)

    run = offline_runs()["job"]
    assert run.series("loss") == [(1, 1000), (2, 1000), (3, 1000), (3, 2000), (4, 2000), (5, 3000)]
    assert [step for step, _ in run.series("note")] == [1, 3, 5]
    assert (len(run.versions("live")), len(run.versions("best"))) == (3, 1)
    assert (run.exit_code, run.config["lr"], list(run.header.tags)) == (0, 3000, ["rewound-to-2"])


@pytest.mark.parametrize("unknown", [set(), pytest.param({"TrackhubRun"}, marks=pytest.mark.slow)])
def test_an_online_run_that_a_release_began_is_finished(stub, unknown):
    unpack("online")
    for path in Path(".trackhub").rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"http://127.0.0.1:47000", stub.url.encode()))
    saved = json.loads(Path("hosted.json").read_bytes())
    hosted = stub.runs["job"] = HostedRun(**saved | {"lines": dict(enumerate(saved["lines"]))})
    stub.unknown = unknown
    command("sync", "job", env=environment())
    assert hosted.series("loss") == points(8)
    assert [step for step, _ in hosted.series("note")] == [2, 4, 6, 8]
    assert stub.rows_sent == 3
    # The release has left rows whose files it had not sent.
    assert {cell["path"] for _, cell in hosted.series("note") + hosted.series("table")} <= hosted.files.keys()
    assert hosted.state == "finished"


def test_a_run_arrives_without_the_sdks_private_names(stub, monkeypatch):
    monkeypatch.setattr(runs, "REPORTS_LOST_STREAM", False)
    monkeypatch.setattr(artifacts, "can_upload_apart", lambda: False)
    with trackhub.start("demo", config={"lr": 0.1}, trackers=INLINE, strict=True) as run:
        steps(run, range(1, 4))
        run.log_artifact(file("model.pt", "weights"))
    hosted = stub.runs[run.id]
    assert hosted.series("loss") == points(3)
    assert hosted.config["lr"] == 0.1
    assert hosted.state == "finished"
    assert [each.files for each in stub.committed()] == [{"model.pt": b"weights"}]
    assert json.loads(hosted.files["wandb-metadata.json"])["root"] == str(Path.cwd())
