"""`trackhub import` of DVCLive's folders."""

import math
import shutil
import subprocess
import zipfile
from pathlib import Path

import all_stores
import numpy as np
import pytest
from cli_support import cli
from dvclive import Live
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from importing import imported, media, report, snapshot, times
from mlflow_support import new_database
from trackhub_dvclive._format.series import LONGEST_LINE, Point, points

import trackhub
from trackhub.sources import Damage


def write(name, text, top="src"):
    path = Path(top, "dvclive/plots/metrics", f"{name}.tsv")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


@pytest.fixture
def written():
    # Outside a repository, DVCLive lists no artifact.
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    Path("vision").mkdir()
    Path("vision/model.pt").write_bytes(b"weights")
    with Live("vision/dvclive", save_dvc_exp=False, dvcyaml="vision/dvc.yaml") as live:
        live.log_params({"opt": {"lr": 0.1}})
        for step in range(3):
            live.step = 10 * step
            live.log_metric("train/loss", 1 / 2**step, timestamp=True)
            live.log_metric("step", 100.0 + step)
            live.log_metric("phase", f'a "b"\n\tc {step}')
            live.log_image(f"sample/{live.step}.png", np.zeros((2, 3, 3), "uint8"))
        live.log_metric("best", 0.5, plot=False)
        live.log_plot("scores", [{"a": 1, "b": 2}], x="a", y="b")
        live.log_sklearn_plot("roc", [0, 1], [0.25, 0.75], drop_intermediate=False)
        live.log_sklearn_plot("confusion_matrix", [0, 1, 1], [0, 1, 0])
        live.log_artifact("vision/model.pt", type="model", name="net", labels=["best"], cache=False)
    return Path("vision")


def test_a_run_of_todays_sdk_is_read_whole_and_left_as_it_was(written):
    before = snapshot(written)
    [run] = imported(written)
    assert snapshot(written) == before
    assert (run.name, run.params) == ("vision", {"opt": {"lr": 0.1}})
    assert run.summary == {"best": 0.5, "phase": 'a "b"\n\tc 2'}
    assert {name: run.series(name) for name in run.series_names} == {
        "train/loss": [(0, 1), (10, 0.5), (20, 0.25)],
        "step": [(0, 100), (1, 101), (2, 102)],
    }
    lines = (written / "dvclive/plots/metrics/train/loss.tsv").read_text(encoding="utf-8").splitlines()
    assert times(run, "train/loss") == [int(line.split()[0]) / 1000 for line in lines[1:]]
    assert [step for name, step, _ in media(run) if name == "sample"] == [0, 10, 20]
    rich = {name: value for name, _, value in media(run)}
    assert (rich["scores"].rows, rich["roc"].y) == ([[1, 2]], [0, 1, 1])
    assert rich["confusion_matrix"].counts == [[1, 0], [1, 1]]
    [model] = run.artifacts
    assert (model.name, model.type, model.path.read_bytes()) == ("net", "model", b"weights")
    [again] = report(written / "dvclive")["runs"]
    assert (again["outcome"], again["left_out"]) == ("unchanged", {"values that are not numbers": 3})


@pytest.mark.slow
def test_it_arrives_in_the_other_trackers(written):
    new_database(Path.cwd())
    [run] = imported(written, "--to", "mlflow", "--to", "wandb", "--to", "tensorboard")
    for tracker in ("mlflow", "wandb", "tensorboard"):
        [stored] = all_stores.STORES[tracker].stored_runs(Path.cwd())
        assert all(stored.series[name] == run.series(name) for name in run.series_names)
        assert (float(stored.params["opt/lr"]), stored.media["sample"]) == (0.1, [0, 10, 20])
        assert tracker == "tensorboard" or b"weights" in stored.files["model.pt"]
    assert cli("verify", run.id).status == 0


@pytest.mark.parametrize(("release", "images"), [("0.4.0", []), ("0.10.0", [10, 20])])
def test_the_layouts_of_old_releases(release, images):
    zipfile.ZipFile(Path(__file__).parent / f"fixtures/importing/dvclive-{release}.zip").extractall("src")
    [run] = imported("src")
    assert run.series("val/loss") == [(0, 1), (10, 1 / 2), (20, 1 / 3)]
    assert run.series("acc") == [(0, 0), (10, 0.25), (20, 0.5)]
    assert not run.summary
    assert [(name, step) for name, step, _ in media(run)] == [("sample", step) for step in images]
    assert [each["outcome"] for each in report("src/dvclive")["runs"]] == ["unchanged"]


def test_a_run_that_grew_and_moved_adds_only_what_is_new():
    write("loss", "step\tloss\n0\t3\n1\t2.")
    [first] = report("src", status=1)["runs"]
    assert first["damage"][0].endswith("loss.tsv, line 3: it is cut short.")
    shutil.move("src", "moved")
    write("loss", "step\tloss\n0\t3\n1\t2.5\n1600000000000\t2\tnan\n", "moved")
    write("acc", "step\tacc\n2\tTrue\n", "moved")
    [second] = report("moved")["runs"]
    assert (second["id"], second["added"]) == (first["id"], {"scalars": 3})
    *numbers, (_, last) = trackhub.read(first["id"]).series("loss")
    assert numbers == [(0, 3), (1, 2.5)] and math.isnan(last)


def test_a_longer_training_with_the_same_seed_is_a_run_of_its_own():
    def train(epochs):
        with Live("src/dvclive", save_dvc_exp=False, dvcyaml=None) as live:
            live.log_params({"epochs": epochs, "lr": 1e-5, "note": "1e-05", "hf_token": "FAKE123456"})
            for epoch in range(epochs):
                live.log_metric("loss", 1 / (epoch + 1))
                live.next_step()
            live.log_metric("score", epochs / 10, plot=False)

    train(2)
    [short] = imported("src")
    train(3)
    [long] = imported("src")
    short = trackhub.read(short.id)
    assert [(run.params["epochs"], len(run.series("loss")), run.summary) for run in (short, long)] == [
        (2, 2, {"score": 0.2}),
        (3, 3, {"score": 0.3}),
    ]
    assert (long.params["lr"], long.params["note"]) == (1e-5, "1e-05")
    assert [(each["id"], each["outcome"]) for each in report("src")["runs"]] == [(long.id, "unchanged")]


def test_damaged_files_and_links_that_lead_out_cost_only_themselves():
    path = write("loss", f"step\tloss\n0\t{'1' * LONGEST_LINE}\n1\t2\n")
    write("empty", "")
    path.with_name("far.tsv").symlink_to(write("far", "step\tfar\n0\t1\n", "outside").absolute())
    Path("src/dvclive/metrics.json").write_text("[" * 100_000, encoding="utf-8")
    Path("src/dvclive/params.yaml").write_text("a: [", encoding="utf-8")
    listing = "metrics: [dvclive/metrics.json]\nartifacts: {a: {path: ../outside}}"
    Path("src/dvc.yaml").write_text(listing, encoding="utf-8")
    [found] = report("src", status=1)["runs"]
    assert found["added"] == {"scalars": 1}
    assert found["left_out"] == {"artifacts whose files are not in the source": 1}
    for name in ("empty.tsv", "loss.tsv", "metrics.json", "params.yaml"):
        assert sum(name in message for message in found["damage"]) == 1


def test_params_are_read_as_the_yaml_that_dvclive_writes():
    params = {"save": "no", "amp": "On", "limit": "1:30", "fast": False, "lr": 1e-5, "code": "007"}
    with Live("src/dvclive", save_dvc_exp=False, dvcyaml=None) as live:
        live.log_params(params)
        live.log_metric("loss", 1)
    [run] = imported("src")
    assert run.params == params
    with trackhub.start(config=params, trackers=["dvclive"]) as own:
        own.log({"loss": 1})
    assert cli("verify", own.id, "--strict").status == 0


def test_what_trackhub_wrote_is_passed_over():
    run = trackhub.start(trackers=["dvclive"])
    run.log({"loss": 1})
    run.finish()
    write("loss", "step\tloss\n0\t3\n")
    found = report(".")
    assert (len(found["runs"]), found["left_out"]["runs that trackhub wrote"]) == (1, 1)


POINTS = [Point(step, 1_600_000_000 + step, "loss", step / 8) for step in range(6)]
DATA = b"timestamp\tstep\tloss\n" + "".join(f"{p.time}000\t{p.step}\t{p.value}\n" for p in POINTS).encode()
SEEDED = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def read(data):
    Path("loss.tsv").write_bytes(data)
    found = list(points(Path("loss.tsv"), "loss"))
    return [each for each in found if isinstance(each, Point)], any(isinstance(e, Damage) for e in found)


@SEEDED
@given(st.integers(0, len(DATA)))
def test_a_cut_costs_only_the_lines_after_it(size):
    data = DATA[:size]
    assert read(data) == (POINTS[: max(data.count(b"\n") - 1, 0)], not data.endswith(b"\n"))


@SEEDED
@given(st.integers(0, len(DATA) - 1), st.integers(0, 255) | st.sampled_from(b'\t\n"'))
def test_an_altered_byte_costs_only_the_lines_that_it_touches(at, byte):
    data = bytearray(DATA)
    data[at] = byte
    first, last = DATA[:at].count(b"\n") - 1, DATA[: at + 1].count(b"\n") - 1
    assert {point for point in POINTS if not first <= point.step <= last} <= set(read(data)[0])
