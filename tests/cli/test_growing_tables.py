import csv
from pathlib import Path

from cli_support import cli, start

from trackhub import Table
from trackhub.testing import Recorder


def fetched(name):
    outcome = cli("fetch", "one", name)
    assert outcome.status == 0, outcome.err
    with Path(outcome.out.strip()).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_fetch_gives_the_whole_and_text_stays_text():
    with start() as run:
        run.step({"said": Table([{"text": "=1+1"}, {"text": 'two\n"lines", é'}], append=True)})
        run.step({"said": Table([], append=True)})
        run.step({"said": Table([{"reward": -1.5, "text": "b"}], append=True)})
    assert fetched("said") == [
        ["step", "text", "reward"],
        ["1", "'=1+1", ""],
        ["1", 'two\n"lines", é', ""],
        ["3", "b", "-1.5"],
    ]
    assert fetched("said:3") == [["step", "reward", "text"], ["3", "-1.5", "b"]]


def test_a_rewind_takes_rows_back():
    with start() as run:
        for text in ("kept", "taken back"):
            state = run.state_dict()
            run.step({"said": Table({"text": [text]}, append=True)})
    with start(resume=state) as run:
        run.step({"said": Table({"text": ["again"]}, append=True)})
    assert fetched("said") == [["step", "text"], ["1", "kept"], ["2", "again"]]


def test_a_plugin_gets_only_the_new_rows_with_their_step():
    with start(plugins=[recorder := Recorder()]) as run:
        run.step({"said": Table([["a"]], columns=["text"], append=True)})
        run.step({"said": Table([["b", 7]], columns=["text", "step"], append=True)})
    tables = [each.arguments["media"].value for each in recorder.calls if each.hook == "on_media"]
    assert [each.rows for each in tables] == [[[1, "a"]], [["b", 7]]]
