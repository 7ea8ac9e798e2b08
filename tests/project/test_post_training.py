"""Axes and a growing table, as each of the four real trackers stores them."""

from pathlib import Path

import pytest
from all_stores import STORES, only_run
from cli_support import cli, start
from dvc.repo import Repo
from trackhub_wandb._format.fold import RunContents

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
