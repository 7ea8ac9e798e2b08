"""The store's rows beside trackio's own, other layouts of the database, and what an earlier trackhub has stored."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from cli_support import cli
from scripts import eventually, running

import trackhub

# This script logs the same as `twin()`, and then keeps on logging until its input ends.
OWN = """
    import select, numpy as np, trackio
    from pathlib import Path

    sys.stdout = sys.stderr

    def start(project, **arguments):
        return trackio.init(project, auto_log_cpu=False, auto_log_gpu=False, **arguments)

    run = start("own", name="twin", group="seeds", config={"lr": 0.1, "sizes": [1, 2], "net": "é"})
    run.log({"loss": 0.5, "count": 3, "time": 4, "odd": float("nan"), "low": float("-inf")}, step=1)
    picture = np.zeros((2, 2, 3), np.uint8)
    for values in [
        {"picture": trackio.Image(picture, caption="dark")},
        {"sound": trackio.Audio(np.zeros(80, np.float32), sample_rate=8000)},
        {"clip": trackio.Video("clip.mp4")},
        {"spread": trackio.Histogram([1, 2, 2], num_bins=2)},
        {"errors": trackio.Table(columns=["n", "image"], data=[[1, trackio.Image(picture)]])},
        {"words": trackio.Html("<p>Hello</p>")},
    ]:
        run.log(values, step=1)
    run.alert("Hot", "The fan has stopped.")
    for text in ("first", "second"):
        Path("export/sub/é.txt").write_text(text)
        artifact = trackio.Artifact("export--twin", type="model", metadata={"text": text})
        artifact.add_dir("export")
        run.log_artifact(artifact, aliases=[text])
    run.finish()

    run, steps = start("own", name="live"), 0
    print(file=sys.__stdout__, flush=True)
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        run.log({"loss": steps})
        steps += 1
    run.finish()
    Path("steps.txt").write_text(str(steps))
"""
TABLES = [
    "metrics",
    "configs",
    "alerts",
    "artifacts",
    "artifact_versions",
    "artifact_aliases",
    "run_artifact_links",
]


def start(project, **arguments):
    trackers = {"trackio": {"dir": "store", "inline": True}}
    return trackhub.start(project, trackers=trackers, strict=True, **arguments)


def query(project, statement, *values):
    with closing(sqlite3.connect(f"store/{project}.db", timeout=30)) as db, db:
        db.row_factory = sqlite3.Row
        return list(map(dict, db.execute(statement, values)))


def losses(project, name):
    rows = query(project, "SELECT step, metrics FROM metrics WHERE run_name = ? ORDER BY id", name)
    return [(row["step"], values["loss"]) for row in rows if "loss" in (values := json.loads(row["metrics"]))]


def twin():
    config = {"lr": 0.1, "sizes": [1, 2], "net": "é"}
    with start("ours", id="twin", name="twin", group="seeds", config=config) as run:
        run.step({"loss": 0.5, "count": 3, "time": 4, "odd": float("nan"), "low": float("-inf")})
        run.flush()
        picture = np.zeros((2, 2, 3), np.uint8)
        run.log(
            {
                "picture": trackhub.Image(picture, caption="dark"),
                "sound": trackhub.Audio(np.zeros(80), sample_rate=8000),
                "clip": trackhub.Video("clip.mp4"),
                "spread": trackhub.Histogram([1, 2, 2], bins=2),
                "errors": trackhub.Table([{"n": 1, "image": trackhub.Image(picture)}]),
                "words": trackhub.Text("Hello"),
            }
        )
        run.alert("Hot\nThe fan has stopped.")
        for text in ("first", "second"):
            Path("export/sub/é.txt").write_text(text, encoding="utf-8")
            run.log_artifact("export", type="model", aliases=[text], metadata={"text": text})


def comparable(key, value):
    """What must differ between two runs, such as an id, is reduced to its form."""
    if isinstance(value, dict):
        return {key: comparable(key, each) for key, each in value.items() if not key.startswith("trackhub/")}
    if isinstance(value, list):
        return [comparable(None, each) for each in value]
    if key in ("metrics", "config", "metadata"):
        return type(value), comparable(None, json.loads(value))
    if key == "manifest":
        return type(value), json.loads(value)
    if key in ("timestamp", "created_at", "_Created"):
        return datetime.fromisoformat(value).utcoffset() == timedelta(0)
    if key == "file_path":
        return Path(value).suffix, Path("store/media", value).is_file()
    if key in ("id", "log_id", "alert_id", "run_id", "producer_run_id"):
        return type(value)
    return value


def rows(project, table):
    found = [comparable(None, row) for row in query(project, f"SELECT * FROM {table}")]
    for row in found if table == "configs" else ():
        # trackio's other keys describe the process, which is not the same.
        for key in [
            key for key in row["config"][1] if key.startswith("_") and key not in ("_Created", "_Group")
        ]:
            del row["config"][1][key]
    found = [row for row in found if row.get("run_name", "twin") == "twin"]
    return sorted(found, key=lambda row: row["alias"]) if table == "artifact_aliases" else found


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("twins"))
        patch.setenv("TRACKIO_DIR", str(home / "store"))
        Path("export/sub").mkdir(parents=True)
        Path("clip.mp4").write_bytes(b"\0\0\0\x10ftypmp42\0\0\0\0\0\0\0\x08moov\0\0\0\x08mdat")
        with running(OWN) as script:
            with start("own", name="beside") as run:

                def log_until_both_have_written():
                    run.step({"loss": run.global_step + 1})
                    run.flush()
                    names = [
                        row["run_name"] for row in query("own", "SELECT run_name FROM metrics ORDER BY id")
                    ]
                    return list(pairwise(names)).count(("beside", "live")) >= 3

                eventually(log_until_both_have_written)
            script.stdin.close()
            assert script.wait() == 0
        twin()
    return home


@pytest.fixture
def store(home):
    shutil.copytree(home / "store", "store")


@pytest.mark.parametrize("table", TABLES)
def test_the_rows_are_those_that_trackio_writes(store, table):
    assert rows("ours", table) == rows("own", table) != []


def test_trackio_writes_to_no_other_table(store):
    tables = [row["name"] for row in query("own", "SELECT name FROM sqlite_master WHERE type = 'table'")]
    filled = {table for table in tables if query("own", f"SELECT 1 FROM {table}")}
    assert filled - {"sqlite_sequence", "project_metadata"} == set(TABLES)


def test_an_artifacts_files_lie_where_trackio_puts_them(store):
    def blobs(project):
        root = Path("store/artifacts", project)
        return {each.relative_to(root): each.read_bytes() for each in root.rglob("*") if each.is_file()}

    assert blobs("ours") == blobs("own") != {}


def test_a_trackio_script_and_trackhub_write_one_project_at_the_same_time(home, store):
    assert losses("own", "live") == [(step, step) for step in range(int((home / "steps.txt").read_text()))]
    [beside] = [run for run in trackhub.runs(dir=home / ".trackhub") if run.name == "beside"]
    assert losses("own", "beside") == beside.series("loss")


def test_a_later_layout_gets_nothing_and_the_run_waits_for_a_sync(store):
    with trackhub.start(
        "ours", id="long", name="long", trackers={"trackio": {"dir": "store", "inline": True}}
    ) as run:
        run.step({"loss": 1})
        run.flush()
        query("ours", "PRAGMA user_version = 3")
        run.step({"loss": 2})
    assert "has trackio's layout 3" in str(cli("sync", "long"))
    assert losses("ours", "long") == [(1, 1)]
    query("ours", "PRAGMA user_version = 2")
    assert cli("sync", "long")[0] == 0
    assert losses("ours", "long") == [(1, 1), (2, 2)]


def test_a_stored_run_is_resumed_synced_again_and_read_back():
    with tarfile.open(Path(__file__).parent / "fixtures/format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    # A row would be doubled now, if the stored bookmark were not understood.
    query("demo", "UPDATE metrics SET log_id = NULL WHERE json_extract(CAST(metrics AS TEXT), '$.loss')")
    with start("demo", id="job") as run:
        run.log({"loss": 5}, step=5)
    assert losses("demo", run.name) == [(1, 9), (2, 8), (3, 7), (4, 6), (5, 5)]
    assert cli("verify", "job")[0] == 0
    with start("demo", resume=json.loads(Path("state.json").read_text(encoding="utf-8"))) as run:
        run.step({"loss": 0})
    assert cli("sync", "job", "--again", "--to", "trackio")[0] == 0
    assert losses("demo", run.name) == [(1, 9), (2, 8), (3, 0)]
    assert len(query("demo", "SELECT * FROM alerts")) == 1
    assert "trackio: matches" in cli("verify", "job").out
