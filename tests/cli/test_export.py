"""`trackhub export`, and what it shares with `trackhub report`."""

import errno
import math
import os
import sys
import time
from pathlib import Path

import duckdb
import pandas
import pytest
from cli_support import cli, files_in, flip_a_byte, start, write

import trackhub

READERS = {
    "points.parquet": pandas.read_parquet,
    "points.csv": lambda path: pandas.read_csv(path, parse_dates=["time"]),
}


@pytest.fixture
def two_runs():
    for id in ("one", "two"):
        with start(id, config={"id": id}, tags=[id]) as run:
            run.step({"loss": 1 / 3, 'é, "x"': 2**60})
            run.step({"loss": -math.inf})
            run.log({"loss": math.nan}, step=2**40)


@pytest.mark.parametrize("out", READERS)
def test_pandas_and_duckdb_read_every_point(two_runs, out, monkeypatch):
    monkeypatch.setattr("trackhub._cli._point_files._ROW_GROUP", 3)
    assert "wrote 8 points of 2 runs" in cli("export", "one", "two", "one", "--out", out).err
    own = [("loss", 1, 1 / 3), ('é, "x"', 1, 2.0**60), ("loss", 2, -math.inf), ("loss", 2**40, math.nan)]
    expected = repr([(id, *point) for id in ("one", "two") for point in own])
    assert repr(duckdb.sql(f"select run, name, step, value from '{out}'").fetchall()) == expected
    frame = READERS[out](out)
    assert list(frame) == ["run", "name", "step", "time", "value"]
    assert repr(list(frame.drop(columns="time").itertuples(index=False, name=None))) == expected
    assert all(trackhub.read("one").created <= each.timestamp() <= time.time() for each in frame["time"])


def exported(*arguments):
    assert cli("export", *arguments, "--out", "points.csv").status == 0
    frame = pandas.read_csv("points.csv")
    os.remove("points.csv")
    return frame


def test_the_filters_of_runs_apply(two_runs):
    assert set(exported()["run"]) == {"one", "two"}
    assert set(exported("--where", "id = two")["run"]) == {"two"}
    assert set(exported("one", "two", "--tag", "one")["run"]) == {"one"}


def test_rewound_points_are_left_out_and_a_fork_has_its_past():
    with pytest.raises(ZeroDivisionError), start() as run:
        run.step({"loss": 1})
        saved = run.state_dict()
        run.step({"loss": 2})
        run.step({"loss": 3})
        raise ZeroDivisionError
    with start(resume=saved) as run:
        run.step({"loss": 4})
    with start("fork", fork=saved) as run:
        run.step({"loss": 5})
    assert list(exported("one")["value"]) == [1, 4]
    assert list(exported("fork")["value"]) == [1, 5]


def test_a_name_is_no_formula_in_a_sheet():
    with start() as run:
        run.step({"=1+1": 1})
    assert list(exported()["name"]) == ["'=1+1"]


def test_a_run_without_points_gives_an_empty_table():
    start().finish()
    cli("export", "--out", "points.parquet")
    assert pandas.read_parquet("points.parquet").shape == (0, 5)


def test_damage_is_reported():
    with start() as run:
        for step in range(10):
            run.step({"loss": step})
    flip_a_byte()
    outcome = cli("export", "--out", "points.csv")
    assert "damaged" in outcome.err
    assert "wrote 9 points" in outcome.err


@pytest.mark.parametrize(("command", "out"), [("export", "new.parquet"), ("report", "new.html")])
def test_bad_input_changes_nothing(two_runs, command, out, monkeypatch):
    taken = write(out.replace("new", "taken"), "mine")
    before = files_in(".")
    assert cli(command, "--out", taken).is_refusal("exists")
    assert cli(command, "--out", "new.txt").is_refusal("must end in")
    assert cli(command, "--out", f"nowhere/{out}").is_refusal("no folder nowhere")
    assert cli(command, "on3", "--out", out).is_refusal("There is no run 'on3'")
    assert cli(command, "--where", "lr < 1", "--out", out).is_refusal("has a param or metric 'lr'")
    assert cli(command, "--project", "other", "--out", out).is_refusal("There are no such runs")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert cli(command, "--out", out).is_refusal('pip install ".[report]"')
    assert files_in(".") == before


def test_a_failure_leaves_no_part_of_a_file(two_runs, monkeypatch):
    def fill_the_disk(path, runs):
        write(path, "run,name")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("trackhub._cli._point_files.write_csv", fill_the_disk)
    assert cli("export", "--out", "points.csv").is_refusal("No space left")
    assert os.listdir() == [".trackhub"]


def test_a_recorded_run_has_its_parent_and_environment():
    with start() as run, run.child("fold") as child:
        pass
    assert trackhub.read(child.id).parent == "one"
    assert trackhub.read("one").parent is None
    assert trackhub.read("one").environment["cwd"] == str(Path.cwd())
