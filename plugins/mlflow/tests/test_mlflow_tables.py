"""A growing table in an artifact store that replaces no file."""

from pathlib import Path

from cli_support import cli, start
from trackhub_mlflow._store import services

import trackhub


def test_each_version_gets_a_name_of_its_own(monkeypatch):
    monkeypatch.setattr(services, "replaces_files", lambda *_: False)
    with start(trackers=["mlflow"]) as run:
        for text in "ab":
            run.step({"said": trackhub.Table({"text": [text]}, append=True)})
    assert {path.name: path.read_bytes() for path in Path().rglob("tables/*.csv")} == {
        "said.csv": b"step,text\r\n1,a\r\n",
        "said.2.csv": b"step,text\r\n1,a\r\n2,b\r\n",
    }
    assert cli("verify", "one").status == 0
