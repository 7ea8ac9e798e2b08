"""Axes and a growing table, as each of the four real trackers stores them."""

import re
from pathlib import Path

import pytest
from all_stores import STORES, only_run
from capturing import captured
from cli_support import cli, start
from dvc.repo import Repo
from mlflow_support import new_database
from trackhub_wandb._format.fold import RunContents
from wandb_support import environment

import trackhub


@pytest.mark.slow
def test_an_axis_and_a_growing_table_in_every_tracker():
    with start(trackers=list(STORES)) as run:
        run.define_axis("*/loss", "tokens")
        for step in range(1, 6):
            # At even steps, the axis has no value of its own.
            run.step({"train/loss": 1 / step} | ({"tokens": 100 * step} if step % 2 else {}))
            run.log({"said": trackhub.Table([{"text": f"={step}"}], append=True)})
        run.log({"eval/loss": 0.5}, step=4)
    along = [100, 100, 300, 300, 500]
    whole = b"step,text\r\n" + b"".join(b"%d,'=%d\r\n" % (step, step) for step in range(1, 6))
    copies = {path.parts[0]: path for path in Path().rglob("tables/said.csv")}
    assert [path.read_bytes() for path in copies.values()] == [whole] * 4

    assert set(only_run()["mlflow"].series["trackhub.axis/tokens"]) == set(enumerate(along, 1))

    wandb = RunContents()
    rows = list(wandb.rows(Path("wandb").glob("offline-run-*/*.wandb")))
    assert [row["tokens"] for row in rows if "train/loss" in row] == along
    assert [row["tokens"] for row in rows if "eval/loss" in row] == [300]
    assert wandb.axes["train/loss"] == "tokens"

    with Repo.init(no_scm=True) as repository:
        plots = repository.plots.show()["workspace"]
    plot = "dvclive/plots/custom/~axes/train/loss.tsv"
    assert plots["definitions"]["data"]["dvc.yaml"]["data"][plot]["x_label"] == "tokens"
    assert [int(point["x"]) for point in plots["sources"]["data"][plot]["data"]] == along

    copies["runs"].write_bytes(whole[:-7])
    report = cli("verify", run.id).out
    assert report.count("matches") == 3
    assert "'said.csv' is not as in the journal" in report


@pytest.mark.slow
@pytest.mark.parametrize("inline", [True, False], ids=["inline", "workers"])
def test_an_axis_that_comes_after_its_series(inline):
    with start(trackers={name: {"inline": inline} for name in ("mlflow", "wandb")}) as run:
        run.define_axis("train/*", "tokens")
        for step in range(1, 7):
            if step <= 4:
                run.step({"train/loss": 1 / step})
            if step > 2:
                run.log({"tokens": 100 * (step - 2)}, step=step - 2)
    along = [100, 200, 300, 400]
    (in_mlflow,) = STORES["mlflow"].stored_runs(Path.cwd())
    assert set(in_mlflow.series["trackhub.axis/tokens"]) == set(enumerate(along, 1))
    wandb = RunContents()
    rows = list(wandb.rows(Path("wandb").glob("offline-run-*/*.wandb")))
    assert [row["tokens"] for row in rows if "train/loss" in row] == along
    assert wandb.axes["train/loss"] == "tokens"
    assert cli("verify", run.id).status == 0


WANDB_SCRIPT = """
import wandb
run = wandb.init(name="axes")
run.define_metric("acc", step_metric="epoch")
run.define_metric("loss", step_metric="hours")
run.define_metric("rate", step_metric="_step")
for index in range(3):
    run.log({"acc": index / 4, "loss": 3 - index, "rate": 1, "epoch": 7 + index, "hours": 0.5 + index})
run.finish()
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["capture", "import"])
def test_the_axes_of_a_wandb_script_are_shown_by_their_names(way):
    Path("script").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("script")
        captured(WANDB_SCRIPT, env=environment())
    if way == "capture":
        Path("script/.trackhub").rename(".trackhub")
    else:
        cli("import", "script/wandb")
    new_database(Path.cwd())
    assert cli("sync", "axes", "--to", "mlflow", "--to", "dvclive", "--to", "wandb").status == 0
    run = trackhub.read("axes")
    assert run.series("acc") == [(7, 0), (8, 0.25), (9, 0.5)]
    assert run.series("rate") == [(0, 1), (1, 1), (2, 1)]
    assert cli("verify", "axes").status == 0

    for options in ([], ["--x", "epoch"]):
        assert re.search(r"epoch 7 +9\n", cli("show", "axes", "--metric", "acc", *options).out)
    cli("report", "axes", "--out", "report.html")
    assert re.search(r'"name": ?"acc", ?"axis": ?"epoch"', Path("report.html").read_text("utf-8"))

    (in_mlflow,) = STORES["mlflow"].stored_runs(Path.cwd())
    assert in_mlflow.series["trackhub.axis/epoch"] == [(7, 7), (8, 8), (9, 9)]
    assert set(in_mlflow.series["trackhub.axis/hours"]) == {(0, 0.5), (1, 1.5), (2, 2.5)}

    wandb = RunContents()
    rows = list(wandb.rows(Path("wandb").glob("offline-run-*/*.wandb")))
    assert (wandb.axes["acc"], wandb.axes["loss"]) == ("epoch", "hours")
    assert [row["epoch"] for row in rows if "acc" in row] == [7, 8, 9]
    assert [row["hours"] for row in rows if "loss" in row] == [0.5, 1.5, 2.5]

    plot = Path("dvclive/plots/custom/~axes/acc.tsv").read_text("utf-8")
    assert [float(each) for each in plot.split()[2:]] == [7, 0, 8, 0.25, 9, 0.5]
    assert "x_label: epoch" in Path("dvc.yaml").read_text("utf-8")
