"""Runs that trackhub stores in trackio's folder, as trackio itself reads them."""

import contextlib
import http.server
import json
import math
import os
import shutil
import sqlite3
import threading
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from cli_support import cli
from importing import report
from scripts import descendants, eventually, python, running

import trackhub
from trackhub.plugin import digest
from trackhub.testing import TrackerConformance

# In a process of its own, since trackio fixes its folder when it is imported.
READ = """
import json, sys, trackio
from trackio import server
from trackio.utils import MEDIA_DIR

def about(run):
    logs = server.get_logs("digits", run.name, run_id=run.id)
    files = [each["file_path"] for row in logs for each in row.values() if isinstance(each, dict) and "caption" in each]
    sizes = [(MEDIA_DIR / each).stat().st_size for each in files]
    about = {"name": run.name, "config": run.config, "alerts": run.alerts(), "logs": logs, "sizes": sizes}
    if hasattr(server, "get_console_output"):
        about["console"] = server.get_console_output("digits", run_id=run.id)["text"]
    return about | {"artifacts": server.get_run_artifacts("digits", run.name, run_id=run.id)["output"]}

exec(sys.argv[1])
print(json.dumps({run.id: about(run) for run in trackio.Api().runs("digits")}))
"""
DOWNLOADS = [
    "net--files--best",
    "net--files--last:last",
    "export--files",
    "export--files:v1",
    "copy.pt--files",
]


def read(folder, first=""):
    done = python("-c", READ, first, env=os.environ | {"TRACKIO_DIR": str(folder)})
    return json.loads(done.stdout.splitlines()[-1])


def series(run, name):
    return [(row["step"], row[name]) for row in run["logs"] if name in row]


def start(folder, project="digits", **arguments):
    return trackhub.start(
        project, trackers={"trackio": {"dir": folder, "inline": True}}, strict=True, **arguments
    )


def written(name, text):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Several runs in one project, and their journals."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("trackio"))
        config = {"opt": {"lr": 0.1}, "_target_": "Net", "trackhub": {"status": "mine"}, "clip": math.inf}
        with start("store", id="tour", name="Tour", group="seeds", tags=["a"], config=config) as run:
            run.step({"loss": 0.5, "time": 3, "__time": 4, "odd": math.nan})
            picture = trackhub.Image(np.zeros((2, 2, 3), np.uint8), caption="dark")
            run.log(
                {
                    "picture": picture,
                    "sound": trackhub.Audio(np.zeros(80), sample_rate=8000),
                    "clip": trackhub.Video(np.zeros((2, 4, 4, 3), np.uint8)),
                    "spread": trackhub.Histogram([1, 2, 2], bins=2),
                    "errors": trackhub.Table([{"n": math.inf, "image": picture}]),
                    "words": trackhub.Text("# <b>as typed"),
                }
            )
            run.log_summary({"test/acc": 0.9})
            run.alert("Too hot\nThe fan has stopped.")
        with contextlib.suppress(ValueError), start("store", id="resumed") as run:
            run.step({"loss": 1})
            state = run.state_dict()
            run.step({"loss": 99, "words": trackhub.Text("lost")})
            raise ValueError
        with start("store", resume=state) as run:
            run.step({"loss": 2})
        with contextlib.suppress(ValueError), start("store", id="empty"):
            raise ValueError("No data")
        with start("store", id="files", console=True, send_console=True) as run:
            print("Loading")
            for loss in (3, 1, 2):
                run.step({"loss": loss})
                run.log_checkpoint(
                    written("net.pt", f"weights {loss}"), metric="loss", mode="min", name="net"
                )
                run.flush()
            for text, aliases in [("A", ["first try", "v1"]), ("B", []), ("A", [])]:
                run.log_artifact(written("export/sub/é.txt", text).parents[1], aliases=aliases)
            # The same bytes as a checkpoint that the next run replaces.
            run.log_artifact(written("copy.pt", "shared"))
        cli("edit", "files", "--name", "Renamed")
        with start("store", id="rewound") as run:
            run.step({"loss": 1})
            state = run.state_dict()
            for text in ("shared", "taken back"):
                run.step({"loss": 1})
                run.log_checkpoint(written("net.pt", text), score=len(text), mode="max", name="net")
                run.flush()
        with start("store", resume=state) as run:
            run.step({"loss": 2})
    return home


@pytest.fixture(scope="module")
def stored(home):
    """trackio also downloads some artifacts. That takes a run of its own, so it gets a copy of the folder."""
    return read(
        shutil.copytree(home / "store", home / "copy"),
        "user = trackio.init('digits', auto_log_cpu=False)\n"
        f"for name in {DOWNLOADS}: user.use_artifact(name).download({str(home)!r} + '/downloads/' + name)\n"
        "trackio.finish()",
    )


@pytest.fixture
def folder(home):
    return Path(shutil.copytree(home / "store", "store")).absolute()


class TestTrackio(TrackerConformance):
    tracker = "trackio"
    worker_kills = 3

    @pytest.mark.slow
    def test_a_worker_is_killed_between_writes(self, _harness):
        super().test_a_worker_is_killed_between_writes(_harness)

    @pytest.fixture(scope="class")
    @staticmethod
    def tracker_options(tmp_path_factory):
        """One folder for all tests, since trackio takes a second to set up a project."""
        return {"dir": str(tmp_path_factory.mktemp("conformance"))}


def test_scalars_are_stored_and_reserved_names_change_as_in_trackio(stored):
    run = stored["tour"]
    assert series(run, "loss") == [(1, 0.5)]
    assert series(run, "__time") == [(1, 3)]
    assert series(run, "____time") == [(1, 4)]
    assert math.isnan(series(run, "odd")[0][1])


def test_the_config_has_the_params_and_what_trackio_has_no_place_for(stored):
    assert stored["tour"]["name"] == "Tour"
    assert (
        stored["tour"]["config"].items()
        >= {
            "_Group": "seeds",
            "opt/lr": 0.1,
            "trackhub/params/_target_": "Net",
            "trackhub/params/trackhub/status": "mine",
            "trackhub/status": "finished",
            "trackhub/tags": ["a"],
            "trackhub/summary/test/acc": 0.9,
        }.items()
    )


def test_rich_values_have_trackios_forms(home, stored):
    run = stored["tour"]
    value = {
        name: series(run, name)[0][1] for name in ("picture", "sound", "clip", "spread", "errors", "words")
    }
    assert (value["picture"]["_type"], value["picture"]["caption"]) == ("trackio.image", "dark")
    assert value["sound"]["_type"] == "trackio.audio"
    assert (value["clip"]["_type"], Path(value["clip"]["file_path"]).suffix) == ("trackio.image", ".gif")
    assert value["spread"] == {"_type": "trackio.histogram", "bins": [1, 1.5, 2], "values": [1, 2]}
    assert value["errors"]["_value"][0]["n"] == "Infinity"
    assert value["errors"]["_value"][0]["image"]["_type"] == "trackio.image"
    assert value["words"]["_type"] == "trackio.html"
    assert (home / "store/media" / value["words"]["file_path"]).read_bytes().endswith(b"# &lt;b&gt;as typed")
    assert list(map(bool, run["sizes"])) == [True] * 4
    assert [(each["title"], each["text"]) for each in run["alerts"]] == [("Too hot", "The fan has stopped.")]


def test_a_resume_takes_back_the_later_points(stored):
    assert series(stored["resumed"], "loss") == [(1, 1), (2, 2)]
    assert series(stored["resumed"], "words") == []
    assert stored["resumed"]["config"]["trackhub/status"] == "finished"


def test_a_run_that_fails_before_its_first_point_is_listed(stored):
    assert stored["empty"]["config"]["trackhub/status"] == "failed"


def test_the_traceback_is_an_alert(stored):
    [alert] = stored["empty"]["alerts"]
    assert (alert["level"], alert["title"]) == ("error", "ValueError: No data")
    assert alert["text"].startswith("Traceback")


def test_trackio_shows_the_console_of_a_renamed_run(stored):
    assert stored["files"]["name"] == "Renamed"
    # The oldest supported trackio has no console.
    assert ("Loading\n" in stored["files"].get("console", "")) == (version("trackio") != "0.43.0")


def test_trackio_downloads_checkpoints_and_artifacts(home, stored):
    files = {
        each.relative_to(home / "downloads").as_posix(): each.read_text(encoding="utf-8")
        for each in (home / "downloads").rglob("*")
        if each.is_file()
    }
    assert files == {
        "net--files--best/net.pt": "weights 1",
        "net--files--last:last/net.pt": "weights 2",
        "export--files/sub/é.txt": "A",
        "export--files:v1/sub/é.txt": "B",
        "copy.pt--files/copy.pt": "shared",
    }


def test_a_run_has_one_version_for_each_slot_and_each_content(stored):
    assert sorted((each["name"], each["type"]) for each in stored["files"]["artifacts"]) == [
        ("copy.pt--files", "file"),
        *[("export--files", "file")] * 2,
        ("net--files--best", "model"),
        ("net--files--last", "model"),
    ]


def test_replaced_and_rewound_checkpoints_take_no_room(home, stored):
    assert stored["rewound"]["artifacts"] == []
    kept = sorted(each.read_bytes() for each in home.glob("store/artifacts/digits/blobs/sha256/*/*"))
    assert kept == [b"A", b"B", b"shared", b"weights 1", b"weights 2"]


def test_verify_notices_a_damaged_file_and_another_sync_mends_it(folder):
    with start(folder, id="damaged") as run:
        run.log_artifact(notes := written("notes.txt", "only here"))
    next(folder.rglob(digest(notes))).write_bytes(b"other")
    assert cli("verify", "damaged")[0] == 1
    assert cli("sync", "damaged", "--again", "--to", "trackio")[0] == 0
    assert cli("verify", "damaged")[0] == 0


def test_verify_reads_the_runs_back(home):
    outcome = cli("verify", "tour", "resumed", "empty", "files", "rewound", "--dir", str(home / ".trackhub"))
    assert (outcome[0], outcome.out.count("matches")) == (0, 5), outcome


def test_trackhubs_own_runs_are_not_imported(folder):
    with start(folder):
        pass
    assert json.loads(cli("import", str(folder), "--json").out)["left_out"] == {"runs that trackhub wrote": 6}


def test_what_the_user_does_in_trackio_is_respected(folder):
    for id in ("renamed", "deleted"):
        with start(folder, id=id) as run:
            run.step({"loss": 1})
            run.log_artifact(written("notes.txt", id))
    read(
        folder,
        "runs = {run.id: run for run in trackio.Api().runs('digits')}\n"
        "runs['renamed'].rename('Best'); runs['deleted'].delete()\n"
        "trackio.init('digits', name='own', auto_log_cpu=False).log({'loss': 7}); trackio.finish()",
    )
    with start(folder, id="renamed") as run:
        run.log({"loss": 2}, step=2)
    assert cli("verify", "deleted")[0] == 1
    Path(".trackhub/deleted/trackers/trackio/cursor.json").unlink()
    assert cli("sync", "deleted")[0] == 0
    stored = read(folder)
    assert (stored["renamed"]["name"], series(stored["renamed"], "loss")) == ("Best", [(1, 1), (2, 2)])
    assert series(stored["deleted"], "loss") == [(1, 1)]
    assert len(stored["deleted"]["artifacts"]) == 1
    assert [run["name"] for run in report(folder)["runs"]] == ["own"]


def test_it_is_discovered_only_with_trackios_variable(folder, monkeypatch):
    def state():
        return next(
            each["state"] for each in json.loads(cli("plugins", "--json").out) if each["name"] == "trackio"
        )

    assert state() == "unset"
    monkeypatch.setenv("TRACKIO_DIR", str(folder))
    assert state() == "ready"
    with start(None, id="found") as run:
        pass
    assert run.links == {"trackio": f"TRACKIO_DIR={folder} trackio show --project=digits"}


@pytest.mark.parametrize("dir", ["", 3, "/dev/null/runs"])
def test_a_dir_that_cannot_work_is_refused_at_the_start(dir):
    with pytest.raises(trackhub.SetupError, match="dir"):
        start(dir)


def test_by_default_a_run_goes_to_trackios_own_folder_and_nothing_is_uploaded(monkeypatch):
    requests = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        addresses = dict.fromkeys(["HF_ENDPOINT", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL"], url)
        names = ["TRACKIO_SPACE_ID", "TRACKIO_DATASET_ID", "TRACKIO_BUCKET_ID", "SPACE_REPO_NAME", "HF_TOKEN"]
        others = {"HF_HUB_OFFLINE": "0", "HF_HOME": os.path.abspath("hub"), "TRACKIO_WRITE_TOKEN": "secret"}
        for name, value in (addresses | dict.fromkeys(names, "someone/there") | others).items():
            monkeypatch.setenv(name, value)
        with trackhub.start("My nets_system", trackers=["trackio"], strict=True) as run:
            run.step({"loss": 0.5})
            run.alert("Done")
        server.shutdown()
    assert requests == []
    # trackio refuses a project whose name ends in _system.
    [database] = Path("hub/trackio").glob("Mynetssystem-*.db")
    assert run.links == {"trackio": f"trackio show --project={database.stem}"}
    with contextlib.closing(sqlite3.connect(database)) as db:
        # A row with a Space's id would be sent by the next `trackio.init()`.
        assert db.execute("SELECT step, space_id FROM metrics").fetchall() == [(1, None)]


@pytest.mark.slow
def test_each_point_is_stored_once_although_the_worker_is_killed(folder):
    def rows():
        with contextlib.closing(sqlite3.connect(folder / "digits.db")) as db:
            return db.execute("SELECT COUNT(*) FROM metrics WHERE run_id = 'killed'").fetchone()[0]

    source = """
        import select
        with trackhub.start("digits", id="killed", trackers={"trackio": {"dir": "store"}}) as run:
            print(flush=True)
            while not select.select([sys.stdin], [], [], 0.02)[0]:
                run.step({"loss": run.global_step + 1})
    """
    with running(source) as trainer:
        for _ in range(3):
            before = rows()
            eventually(lambda before=before: rows() > before + 1)
            [worker] = descendants(trainer.pid)
            worker.kill()
        trainer.stdin.close()
        assert trainer.wait() == 0
    assert series(read(folder)["killed"], "loss") == trackhub.read("killed").series("loss")
