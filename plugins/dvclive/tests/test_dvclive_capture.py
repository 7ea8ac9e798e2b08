"""Scripts that were written for DVCLive, under `trackhub run`."""

import io
import math
import signal
from pathlib import Path

import PIL.Image
from capturing import captured, journals, last_line, only_journal
from dvclive_helpers import load_yaml
from dvclive_store import stored_run
from importing import all_series, imported

TOUR = """
import pickle
from importlib.metadata import version
from pathlib import Path
import numpy as np
from dvclive import Live

with Live(exp_name="tour", exp_message="A first look") as live:
    pickle.dumps(live)
    live.log_param("epochs", 3)
    live.log_params({"opt": {"lr": 0.1}})
    for epoch in range(3):
        live.log_metric("train/loss", np.float32(1 / 2**epoch))
        live.log_metric("scale", val=float("inf"), timestamp=True)
        live.log_image("sample.png", np.full((2, 2, 3), epoch, np.uint8))
        live.next_step()
    live.end()
    live.step = 10
    live.log_metric("train/loss", 0.125)
    live.log_metric("test/accuracy", 0.9, plot=False)
    live.summary["verdict"] = "good"
    live.summary["scale"] = 2.0
    # Later releases take the suffix from the file.
    live.log_image("copies/7.png" if version("dvclive") == "3.4.0" else "copies/7", "dvclive/plots/images/sample.png")
    live.log_sklearn_plot("confusion_matrix", ["a", "b", "b"], ["a", "b", "a"], name="cm.json")
    live.log_plot("sweep", [{"lr": 1, "loss": 4}, {"lr": 2, "loss": 3}], x="lr", y="loss", y_label="Loss")
    live.log_plot("weights", [{"name": "age", "n": 2}], x="n", y="name", template="bar_horizontal")
    Path("model.pt").write_bytes(b"weights")
    live.log_artifact("model.pt", type="model", labels=["good"])
    Path("model.pt").write_bytes(b"overwritten")

for trial in (1, 2):
    Live("trials", dvcyaml=None, exp_name=f"trial-{trial}", report="html").log_metric("score", trial)

try:
    with Live("broken", dvcyaml=None, exp_name="broken") as live:
        live.log_metric("loss", 1)
        raise ValueError("diverged")
except ValueError:
    pass
"""

RESUMING = """
import os, signal, sys
from dvclive import Live

live = Live(resume=True)
for _ in range(2):
    live.log_metric("loss", live.step / 10)
    live.next_step()
if sys.argv[1] == "die":
    live.log_metric("last", 1)
    os.kill(os.getpid(), signal.SIGKILL)
live.end()
"""


def test_every_call_is_recorded_and_the_script_keeps_its_folder():
    settings = '[tool.trackhub.trackers]\ndvclive = { dir = "copy" }\n'
    Path("pyproject.toml").write_text(settings, encoding="utf-8")
    done = captured(
        TOUR, to="dvclive", differs="no file has exp_name, and the second trial overwrites the first"
    )

    tour, *trials, broken = journals()
    assert (tour.name, tour.note, tour.status) == ("tour", "A first look", "finished")
    assert tour.params == {"epochs": 3, "opt": {"lr": 0.1}}
    series = {name: tour.series(name) for name in tour.series_names}
    assert series == {
        "train/loss": [(0, 1), (1, 0.5), (2, 0.25), (10, 0.125)],
        "scale": [(step, math.inf) for step in range(3)],
    }
    assert tour.summary == {"test/accuracy": 0.9, "verdict": "good", "scale": 2.0}

    media = {(each.name, each.step): each.value for each in tour.media}
    images = {key: media.pop(key) for key in [("sample", 0), ("sample", 1), ("sample", 2), ("copies", 7)]}
    assert [PIL.Image.open(io.BytesIO(each.data)).getpixel((0, 0))[0] for each in images.values()] == [
        0,
        1,
        2,
        2,
    ]
    assert list(map(list, media.pop(("cm", 10)).counts)) == [[1, 0], [1, 1]]
    sweep = media.pop(("sweep", 10))
    assert (list(sweep.x), list(sweep.y), sweep.x_label, sweep.y_label) == ([1, 2], [4, 3], "lr", "Loss")
    assert list(map(list, media.pop(("weights", 10)).rows)) == [["age", 2]]
    assert not media
    (model,) = tour.artifacts
    assert (model.name, model.type, tuple(model.aliases), model.step) == ("model", "model", ("good",), 10)
    assert model.path.read_bytes() == b"weights"

    assert [(run.name, run.series("score")) for run in trials] == [
        ("trial-1", [(0, 1)]),
        ("trial-2", [(0, 2)]),
    ]
    assert (broken.status, broken.error.splitlines()[-1]) == ("failed", "ValueError: diverged")
    assert all(kind in last_line(done) for kind in ("DVCLive reports", "templates of plots"))
    assert "capture failed" not in last_line(done)

    assert stored_run("copy").series == series
    assert load_yaml("copy/dvc.yaml")["metrics"] == ["metrics.json"]
    assert "copy" not in Path("dvc.yaml").read_text(encoding="utf-8")
    assert not Path("dvclive/trackhub.json").exists()
    assert [all_series(run) for run in imported("dvclive", "trials")] == [series, all_series(trials[1])]


def test_a_killed_script_loses_nothing_and_resumes_its_run():
    captured(RESUMING, to="dvclive", arguments=["die"], status=-signal.SIGKILL)
    assert (only_journal().status, only_journal().series("last")) == ("killed", [(2, 1)])
    name = only_journal().name
    done = captured(RESUMING, to="dvclive", arguments=["live"])
    assert "dvclive gets no second copy, since the script writes to it itself" in done.stderr

    run = only_journal()
    assert run.name == name == Path.cwd().name
    assert (run.status, run.summary) == ("finished", {})
    assert run.series("loss") == [(step, step / 10) for step in range(4)]
    assert list(Path().rglob("trackhub.json")) == []

    [twin] = imported("dvclive")
    assert twin.name == run.name
    assert twin.series("loss") == run.series("loss")
