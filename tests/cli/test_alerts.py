"""`run.alert()`, and how the commands show alerts and a live run's silence."""

import json
import os
import time

import pytest

import trackhub
from trackhub._cli import main
from trackhub.testing import Recorder


def test_an_alert_reaches_the_hook_masked_and_cut(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "swordfish")
    recorder = Recorder()
    with trackhub.start(trackers=[], plugins=[recorder]) as run:
        run.step(step=4)
        run.alert("swordfish " + "x" * 5000)
    [alert] = [call.arguments for call in recorder.calls if call.hook == "on_alert"]
    assert (alert["step"], alert["text"]) == (4, f"*** {'x' * 1993}...")


def test_the_commands_show_alerts_and_the_silence_of_a_live_run(capsys, monkeypatch):
    def printed(*arguments):
        monkeypatch.setattr("sys.argv", ["trackhub", *arguments])
        with pytest.raises(SystemExit, match=r"^0$"):
            main()
        return capsys.readouterr().out

    with trackhub.start(trackers=[]) as run:
        run.alert("the [red]disk[/red]\nis full")
        assert "silent" not in printed("runs")
        os.utime(run.dir / "journal/0001.journal", (time.time() - 610,) * 2)
        with trackhub.join(run.id, role="actor") as actor:
            actor.log({"reward": 1.0})
        assert "running, silent for 10 min" in printed("runs")
        assert "silent for 10 min" in printed("show", run.id)
    assert "step 0: the [red]disk[/red] is full" in printed("show", run.id)
    assert "step 0: the [red]disk[/red] is full" in printed("show", run.id, "--all")
    [shown] = json.loads(printed("show", run.id, "--json"))
    assert shown["silent_for"] is None
    assert shown["alerts"][0]["text"] == "the [red]disk[/red]\nis full"
