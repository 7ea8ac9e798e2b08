"""Logs as people have them: other trainers' tables, and what the trackers' pages download."""

import csv
import io
import json
from datetime import datetime
from pathlib import Path

import pytest
from cli_support import cli
from importing import all_series, imported, report, times
from released import unpack

EXPORT = """\
"Step","red - loss","red - loss__MIN","red - loss__MAX","b - 2 - loss","b - 2 - loss__MIN","b - 2 - loss__MAX"
"0","1.5","1.5","1.5","","",""
"10","0.5","0.5","0.5","0.25","0.25","0.25"
"""


def as_written(text):
    return text


def as_in_a_german_spreadsheet(text):
    rows = [
        [cell if ":" in cell else cell.replace(".", ",") for cell in row]
        for row in csv.reader(io.StringIO(text))
    ]
    return "\ufeffTitel\r\n\r\n" + "".join(";".join(row) + ";\r\n" for row in rows)


@pytest.fixture(params=[as_written, as_in_a_german_spreadsheet])
def save(request):
    return lambda name, text: write(name, request.param(text))


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


@pytest.mark.parametrize("name", ["training.log", "history", "scores.json"])
def test_a_table_is_read_whatever_its_suffix(save, name):
    [run] = imported(save(name, "epoch,loss\n0,0.5\n1,0.25\n"))
    assert all_series(run) == {"loss": [(0, 0.5), (1, 0.25)]}


def test_a_file_that_is_no_table_is_refused_with_the_cause():
    Path("model.pt").write_bytes(b"PK\x03\x04\0\x80\xff" * 9)
    assert "not UTF-8 text" in report("model.pt", status=1)["damage"][0]


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("time/iterations,loss,time/total_timesteps\n1,0.5,2048\n2,0.25,4096\n", [2048, 4096]),
        ("epoch,global_step,loss\n0,10,0.5\n0,20,0.25\n", [10, 20]),
        ("epoch,iter,loss\n1,50,0.5\n2,10,0.25\n", [1, 2]),
        ("epoch,steps,loss\n1,100,0.5\n2,100,0.25\n", [1, 2]),
    ],
)
def test_the_usual_step_columns_are_known(save, text, steps):
    [run] = imported(save("progress.csv", text))
    assert run.series("loss") == list(zip(steps, [0.5, 0.25], strict=True))


def test_json_lines_with_iteration():
    [run] = imported(write("metrics.log", '{"iteration": 19, "loss": 2}\n{"iteration": 39, "loss": 1}\n'))
    assert all_series(run) == {"loss": [(19, 2), (39, 1)]}


def test_a_json_list_of_objects_and_json_lines_below_a_remark():
    [run] = imported(write("a.json", json.dumps([{"step": 5, "loss": 2}], indent=2)))
    assert all_series(run) == {"loss": [(5, 2)]}
    [run] = imported(write("b.json", '# seed 1\n{"step": 6, "loss": 2, "acc": 1}\n'), status=1)
    assert all_series(run) == {"loss": [(6, 2)], "acc": [(6, 1)]}


def test_where_row_numbers_stand_in_the_report_names_the_likely_column(save):
    out = cli("import", save("log.csv", "seed,loss,frames\n7,0.5,100\n7,0.25,200\n")).out
    assert "the rows' numbers stand in. If 'frames' has the steps, give --step 'frames'." in out
    assert report("log.csv", "--step", "frames")["runs"][0]["notes"] == []


@pytest.mark.parametrize(
    "names",
    [
        {"a/progress.csv": "a", "b/progress.csv": "b"},
        {"a/logs/training.log": "a/logs", "b/resnet.csv": "resnet"},
        {"a/resnet.csv": "a/resnet", "b/resnet.csv": "b/resnet"},
        {"a/progress.csv": "a/progress", "a/history.csv": "a/history"},
    ],
)
def test_a_table_is_named_by_its_folder_where_its_own_name_does_not_tell(names):
    runs = imported(*(write(path, "step,loss\n1,2\n") for path in names))
    assert [run.name for run in runs] == list(names.values())


def test_tensorboards_json_download_is_one_series():
    points = [[1_600_000_000.5, 100, 0.5], [1_600_000_001.5, 200, "Infinity"]]
    [run] = imported(write("run-exp-tag-train_loss.json", json.dumps(points)))
    assert all_series(run) == {"train_loss": [(100, 0.5), (200, float("inf"))]}
    assert times(run, "train_loss") == [1_600_000_000.5, 1_600_000_001.5]
    [run] = imported(write("exp.json", json.dumps([[1_700_000_000, 1, 2.5], [1, 2]], indent=2)), status=1)
    assert all_series(run) == {"value": [(1, 2.5)]}


def test_tensorboards_csv_download_is_one_series(save):
    [run] = imported(save("run-exp-tag-loss.csv", "Wall time,Step,Value\n1600000000.5,100,0.5\n"))
    assert all_series(run) == {"loss": [(100, 0.5)]}


def test_wandbs_chart_export_is_a_run_for_each_line(save):
    runs = imported(save("chart.csv", EXPORT))
    assert {run.name: all_series(run) for run in runs} == {
        "red": {"loss": [(0, 1.5), (10, 0.5)]},
        "b - 2": {"loss": [(10, 0.25)]},
    }
    assert [each["outcome"] for each in report(write("again.csv", EXPORT))["runs"]] == ["unchanged"] * 2


@pytest.mark.parametrize(("axis", "step"), [("tokens\n500", 500), ("Relative Time (Process)\n0.5", 7)])
def test_an_export_over_another_axis(save, axis, step):
    name, value = axis.split("\n")
    [run] = imported(save("wandb_export_1.csv", f"{name},red - _step,red - loss\n{value},7,0.25\n"))
    assert run.series("loss") == [(step, 0.25)]


def test_an_export_whose_columns_were_moved_and_added_to():
    text = "Remarks,red - loss,red - loss__MIN,Step\nchecked,0.25,0.25,7\n"
    assert all_series(imported(write("chart.csv", text))[0]) == {"loss": [(7, 0.25)]}


def test_the_spread_of_a_group_of_runs_is_counted_as_left_out():
    found = report(write("chart.csv", EXPORT.replace('"1.5","1.5","1.5"', '"1.5","1","2"')))
    assert found["left_out"] == {"minima and maxima around a chart's lines": 2}


@pytest.mark.parametrize(
    "cells",
    [
        ("04.03.2026 10:02", "14.03.2026 22:02"),
        ("3/4/2026 10:02", "3/14/2026 10:02 PM"),
        ("04/03/26 10:02:00", "14/03/26 22:02:00"),
        ("4 Mar 2026 10:02", "2026-03-14T22:02:00"),
    ],
)
def test_dates_as_spreadsheets_show_them(save, cells):
    [run] = imported(save("log.csv", "step,timestamp,loss\n1,{},0.5\n2,{},0.25\n".format(*cells)))
    assert times(run, "loss") == [
        datetime(2026, 3, 4, 10, 2).timestamp(),
        datetime(2026, 3, 14, 22, 2).timestamp(),
    ]


@pytest.mark.parametrize(
    ("cell", "note"),
    [
        (
            "3/4/2026 10:02",
            "In '3/4/2026 10:02' under 'timestamp', either of the first two numbers may be the day",
        ),
        ("46095.5", "46095.5 under 'timestamp' is no date"),
        ("10:02", "'10:02' under 'timestamp' is no date"),
    ],
)
def test_a_date_that_is_ambiguous_or_unreadable_gets_a_message(save, cell, note):
    out = cli("import", save("log.csv", f"step,timestamp,loss\n1,{cell},0.5\n")).out
    assert f"{note}, so the file's own time stands in." in out
    assert imported("log.csv")[0].series("loss") == [(1, 0.5)]


def test_tables_that_the_first_release_read_otherwise_are_not_imported_again():
    unpack("imported-tables")
    assert [each["outcome"] for each in report(*Path("logs").iterdir())["runs"]] == ["unchanged"] * 4
