"""In a DVC repository: experiments, pipelines and Studio."""

import base64
import http.server
import json
import math
import shlex
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import PIL.Image
import pytest
from dvc.repo import Repo
from dvclive_helpers import (
    commit,
    contents,
    dvc,
    dvc_repository,
    experiments,
    folders,
    forget_delivery,
    git,
    load_yaml,
    metrics,
    plots,
    start,
    train,
    warnings,
)
from dvclive_store import stored_run
from scripts import command, eventually
from trackhub_dvclive import DVCLiveTracker

import trackhub
from trackhub.plugin import Artifact, RecordId, Row

STAGE = """
import trackhub
from pathlib import Path
Path("model.pt").write_text(Path("params.yaml").read_text())
with trackhub.start("digits", name="staged", trackers=["dvclive"]) as run:
    run.step({"loss": 0.25})
    run.log_artifact("model.pt", type="model")
    with run.child("fold") as child:
        child.step({"loss": 0.75})
"""


@pytest.fixture(autouse=True)
def _repository(_own_folder):
    dvc_repository()


def saved():
    """Return the rows of `dvc exp show`, by experiment name."""
    rows = [row for base in dvc("exp", "show", "--json") for row in base.get("experiments") or []]
    return {row["name"]: row["revs"][0]["data"] for row in rows}


def discovered(monkeypatch):
    """Start a run that finds DVCLive by itself, as if no other tracker were installed."""
    import importlib.metadata

    only = importlib.metadata.entry_points(group="trackhub", name="dvclive")
    with monkeypatch.context() as patch:
        patch.setattr(importlib.metadata, "entry_points", lambda **_: only)
        return trackhub.start("digits", strict=True)


def test_named_runs_become_experiments_and_take_turns_in_one_folder(caplog):
    Path("train.py").write_text("edited\n", encoding="utf-8")
    Path("staged.txt").write_text("staged\n", encoding="utf-8")
    git("add", "staged.txt")
    Path("secret.txt").write_text("untracked\n", encoding="utf-8")
    with start(name="lr 0.1", tags=["a"], config={"lr": 0.1}) as run:
        run.step({"loss": 0.5, "old": 1})
        run.log({"roc": trackhub.Curve([0, 1], [0, 1]), "notes": trackhub.Text("hi")})
        run.log_artifact("train.py")
    Path("dvclive/media/notes/mine.txt").write_text("mine", encoding="utf-8")
    second = train(name="lr 0.1", config={"lr": 0.2})

    assert warnings(caplog) == []
    assert folders() == ["dvclive"]
    now = stored_run("dvclive")
    assert (now.id, list(now.series), now.media, now.files) == (second.id, ["loss"], {}, {})
    assert Path("dvclive/media/notes/mine.txt").exists()
    assert "artifacts" not in load_yaml("dvc.yaml")
    assert git("status", "--porcelain").splitlines() == [
        "A  staged.txt",
        " M train.py",
        "?? dvc.yaml",
        "?? dvclive/",
        "?? secret.txt",
    ]
    assert "secret.txt" not in git("ls-tree", "--name-only", experiments("objectname")[0])

    rows = saved()
    assert sorted(rows) == ["lr-0.1", "lr-0.1-2"]
    assert rows["lr-0.1"]["metrics"]["dvclive/metrics.json"]["data"] == {"loss": 0.5, "old": 1, "step": 1}
    about = rows["lr-0.1"]["params"]["dvclive/run.yaml"]["data"]["run"]
    assert (about["name"], about["tags"], about["status"]) == ("lr 0.1", ["a"], "finished")
    difference = dvc("params", "diff", "lr-0.1", "lr-0.1-2", "--json")["dvclive/params.yaml"]["lr"]
    assert (difference["old"], difference["new"]) == (0.1, 0.2)
    assert list(plots()) == ["dvclive/plots/metrics/loss.tsv"]


def test_a_resumed_run_updates_its_experiment(monkeypatch):
    monkeypatch.setenv("DVC_EXP_NAME", "chosen")
    with start() as run:
        run.step({"loss": 1.0})
        state = run.state_dict()
    with start(resume=state, options={"exp_message": "Longer"}) as run:
        run.step({"loss": 0.5})

    assert experiments() == ["chosen"]
    assert saved()["chosen"]["metrics"]["dvclive/metrics.json"]["data"] == {"loss": 0.5, "step": 2}
    assert experiments("subject") == ["Longer"]


def test_only_what_git_holds_unchanged_is_replaced():
    unsaved = {"options": {"save_dvc_exp": False}}
    with start(name="a", **unsaved) as first:
        first.step({"loss": 1.0})
        state = first.state_dict()
    train(name="b", **unsaved)
    assert folders() == ["dvclive", "dvclive-b"]

    commit()
    series = Path("dvclive/plots/metrics/loss.tsv")
    committed = series.read_bytes()
    series.write_bytes(committed + b"0\t2\t0.5\n")
    train(name="c", **unsaved)
    series.write_bytes(committed)
    fourth = train(name="d", **unsaved)
    assert folders() == ["dvclive", "dvclive-b", "dvclive-c"]

    commit()
    with start(name="a", resume=state, **unsaved) as run:
        run.step({"loss": 0.5})
    assert stored_run("dvclive").id == fourth.id
    assert stored_run("dvclive-a").series == {"loss": [(1, 1.0), (2, 0.5)]}
    assert experiments() == []


def test_saving_spares_a_live_run_whose_files_git_tracks():
    with start(name="live", options={"save_dvc_exp": False}) as live:
        live.step({"loss": 1.0})
        commit()
        live.step({"loss": 0.5})
        train(name="beside")
        live.step({"loss": 0.25})

    assert stored_run("dvclive").series == {"loss": [(1, 1.0), (2, 0.5), (3, 0.25)]}
    assert saved()["beside"]["metrics"]["dvclive-beside/metrics.json"]["data"]["step"] == 3


def test_a_later_sync_saves_no_experiment():
    run = train(name="a", options={"save_dvc_exp": True})
    dvc("exp", "remove", "a")
    forget_delivery(run)
    command("sync")
    with trackhub.start("digits", name="b", trackers=[]) as unsent:
        unsent.step({"loss": 1.0})
    command("sync", unsent.id, "--to", "dvclive")

    assert stored_run("dvclive-b").series == {"loss": [(1, 1.0)]}
    assert experiments() == []


@pytest.mark.parametrize("outputs", [[], ["-o", "dvclive/artifacts", "-M", "dvclive/metrics.json"]])
def test_under_dvc_exp_run(outputs):
    Path("stage.py").write_text(STAGE, encoding="utf-8")
    Path("params.yaml").write_text("lr: 1\n", encoding="utf-8")
    dvc("stage", "add", "-n", "train", "-p", "lr", *outputs, f"{shlex.quote(sys.executable)} stage.py")
    commit()
    train(options={"save_dvc_exp": False})
    dvc("exp", "run", "-n", "piped", "-S", "lr=2")

    assert folders() == ["dvclive", "dvclive-fold"]
    assert experiments() == ["piped"]
    expected = {
        "dvclive/metrics.json": {"loss": 0.25, "step": 1},
        "dvclive-fold/metrics.json": {"loss": 0.75, "step": 1},
    }
    assert {path: each["data"] for path, each in saved()["piped"]["metrics"].items()} == expected == metrics()
    dvc("get", ".", "dvclive/artifacts/model/model.pt", "--rev", "piped", "-o", "fetched")
    assert Path("fetched").read_text(encoding="utf-8") == "lr: 2\n"
    assert stored_run("dvclive").series == {"loss": [(1, 0.25)]}


def test_a_slow_dvc_add_holds_up_nothing_and_the_experiment_has_every_file(monkeypatch):
    began, go_on, add = threading.Event(), threading.Event(), Repo.add

    def slow_add(*arguments, **options):
        began.set()
        go_on.wait()
        add(*arguments, **options)

    monkeypatch.setattr(Repo, "add", slow_add)
    with trackhub.start("digits", name="slow", trackers=[]) as run:
        run.edit_only = False  # Trackers get a `TrackerRun`, which has this.
    tracker = DVCLiveTracker(_live=["save"])
    tracker.on_open(run)
    when = {"step": 1, "time": 1.0}
    monkeypatch.setattr("trackhub_dvclive._store.folder._LARGE_BYTES", 1)
    model = Artifact(id=RecordId("s", 0), name="model", type="model", path=Path("train.py"), **when)
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(tracker.on_artifact, model)
        began.wait()
        try:
            tracker.on_scalars([Row(id=RecordId("s", 1), epoch=None, values={"loss": 1.0}, **when)])
            tracker.on_run_end("finished", True)
            early = stored_run("dvclive")
            assert (early.series, early.status, experiments()) == ({"loss": [(1, 1)]}, "finished", [])
        finally:
            go_on.set()
        upload.result()
    tracker.on_run_end("finished", False)
    tracker.on_close()
    assert "dvclive/artifacts/model/train.py.dvc" in saved_files()
    with pytest.raises(RuntimeError, match="closed"):
        tracker.on_artifact(model)


def saved_files():
    (experiment,) = experiments("objectname")
    return git("ls-tree", "-r", "--name-only", experiment).split()


def test_a_file_that_a_child_stores_after_its_parents_end_joins_the_one_experiment():
    run = start(name="sweep", strict=False, timeout=60)
    child = run.child("trial")
    obstacle = Path("dvclive-trial/artifacts")
    obstacle.touch()
    child.log_artifact("train.py")
    with ThreadPoolExecutor() as pool:
        finished = pool.submit(run.finish)
        eventually(experiments)
        obstacle.unlink()
        finished.result()
    assert experiments() == ["sweep"]
    assert "dvclive-trial/artifacts/train/train.py.dvc" in saved_files()


@pytest.fixture
def studio(monkeypatch):
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("DVC_STUDIO_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("DVC_STUDIO_REPO_URL", "file:///digits")
        monkeypatch.setenv("DVC_STUDIO_TOKEN", "FAKE123")
        yield posts
        server.shutdown()


def test_a_named_tracker_updates_studio(studio):
    picture = trackhub.Image(PIL.Image.new("L", (2, 2)))
    with start(name="a", config={"lr": 1}) as run:
        for step in (1, 2, 3):
            run.step({"loss": 1 / step})
        run.log({"picture": picture, "odd": math.nan})

    plots = {path: plot for post in studio for path, plot in post.get("plots", {}).items()}
    assert base64.b64decode(plots["dvclive/plots/images/picture/3.png"]["image"]) == picture.data
    assert plots["dvclive/plots/metrics/odd.tsv"]["data"][0]["odd"] == "nan"
    last = [post for post in studio if "metrics" in post][-1]
    assert last["params"] == {"dvclive/params.yaml": {"lr": 1}}
    assert last["metrics"] == {"dvclive/metrics.json": {"data": {"loss": 1 / 3, "odd": "nan", "step": 3}}}
    assert [studio[0]["type"], studio[-1]["type"]] == ["start", "done"]
    assert {post["name"] for post in studio} == {"a"}
    assert [studio[-1]["experiment_rev"]] == experiments("objectname")
    loss = "dvclive/plots/metrics/loss.tsv"
    sent = [post["plots"][loss]["data"] for post in studio if loss in post.get("plots", ())]
    assert [(row["step"], row["loss"]) for rows in sent for row in rows] == [(1, 1), (2, 1 / 2), (3, 1 / 3)]


def test_cached_images_stay_out_of_git_and_the_next_run_takes_the_folder(caplog):
    def for_git(name, **options):
        with start(name=name, options=options) as run:
            run.step({name: trackhub.Image(PIL.Image.new("RGB", (2, 2)))})
        return git("ls-files", "--others", "--exclude-standard", "dvclive/plots").split()

    assert for_git("cached", cache_images=True) == ["dvclive/plots/.gitignore", "dvclive/plots/images.dvc"]
    assert Path("dvclive/plots/images/cached/1.png").read_bytes() in contents(".dvc/cache").values()
    assert for_git("plain") == ["dvclive/plots/images/plain/1.png"]
    shown = dvc("plots", "diff", "cached", "plain", "--json")["data"]["dvclive/plots/images/cached/1.png"]
    assert PIL.Image.open(shown[0]["url"]).size == (2, 2)
    assert (folders(), warnings(caplog)) == (["dvclive"], [])


@pytest.mark.parametrize("has_params", [False, True])
def test_with_the_project_as_its_folder_nothing_is_written_outside(has_params):
    outside = set(Path.cwd().parent.iterdir())
    if has_params:
        Path("params.yaml").write_text("mine: 1\n", encoding="utf-8")
        commit()
    train(name="first", options={"dir": ".", "save_dvc_exp": False})
    train(name="second", options={"dir": "."})
    assert set(Path.cwd().parent.iterdir()) == outside and experiments() == ["second"]
    assert stored_run("dvclive-first" if has_params else ".").name == "first"
    assert stored_run("dvclive-second").name == "second"
    assert not has_params or load_yaml("params.yaml") == {"mine": 1}


def test_a_discovered_tracker_saves_and_sends_nothing(studio, monkeypatch):
    with discovered(monkeypatch) as run:
        run.step({"loss": 1.0})

    assert stored_run("dvclive").series == {"loss": [(1, 1.0)]}
    assert (experiments(), studio) == ([], [])


def test_git_add_during_a_save_is_kept_and_the_index_is_never_written():
    """The hook stages a file at the moment when the experiment's ref is written."""
    Path("train.py").write_text("edited\n", encoding="utf-8")
    Path("mine.txt").write_text("mine\n", encoding="utf-8")
    hook = Path(".git/hooks/reference-transaction")
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\ngit add mine.txt && cp .git/index .git/index-then\n", encoding="utf-8")
    hook.chmod(0o755)
    edited = Path("train.py").stat()
    train(name="saved")
    hook.unlink()

    assert Path(".git/index").read_bytes() == Path(".git/index-then").read_bytes()
    assert git("diff", "--cached", "--name-only") == "mine.txt"
    assert Path("train.py").stat().st_mtime_ns == edited.st_mtime_ns
    assert git("show", f"{experiments('objectname')[0]}:train.py") == "edited"


def test_an_experiment_has_what_dvc_exp_save_would_give_it(monkeypatch, tmp_path_factory, caplog):
    Path("data.csv").write_text("old", encoding="utf-8")
    dvc("add", "data.csv")
    Path("dvc.yaml").write_text("metrics: [scores.json]\n", encoding="utf-8")
    commit()
    Path("data.csv").write_text("newer", encoding="utf-8")
    Path("scores.json").write_text('{"mine": 1}', encoding="utf-8")
    remote = str(tmp_path_factory.mktemp("remote"))
    git("init", "-q", "--bare", remote)
    git("remote", "add", "origin", remote)
    dvc("remote", "add", "--default", "--local", "store", str(tmp_path_factory.mktemp("store")))
    with monkeypatch.context() as patch:
        patch.setenv("DVC_EXP_AUTO_PUSH", "true")
        # As in a container, git knows no author.
        git("config", "user.useConfigOnly", "true")
        for name in ("AUTHOR_NAME", "AUTHOR_EMAIL", "COMMITTER_NAME", "COMMITTER_EMAIL"):
            patch.delenv(f"GIT_{name}", raising=False)
        train(name="ours")
    dvc("exp", "save", "--name", "theirs")

    assert warnings(caplog) == []
    assert git("ls-remote", remote).endswith("/ours")
    differing = git("diff", "--name-only", *experiments("objectname"), "--", ":!.dvc").split()
    assert differing == ["dvclive/about/packages.txt", "dvclive/trackhub.json"]
    git("stash", "--include-untracked")
    Path("data.csv").unlink()
    dvc("exp", "apply", "ours")
    assert Path("data.csv").read_text(encoding="utf-8") == "newer"
    assert metrics()["scores.json"] == {"mine": 1}


def test_best_is_the_new_weights_where_dvclive_itself_has_listed_older_ones():
    """These are the calls of Ultralytics' own callback."""
    from dvclive import Live

    Path("best.pt").write_bytes(b"old")
    with Live(save_dvc_exp=True, cache_images=True) as live:
        live.log_metric("loss", 1)
        live.next_step()
        live.log_artifact("best.pt", copy=True, type="model")
    Path("best.pt").write_bytes(b"new")
    with start(options={"save_dvc_exp": False}) as run:
        run.log_artifact("best.pt", type="model", aliases=["best"])

    listed = load_yaml("dvc.yaml")["artifacts"]
    assert {key: Path(each["path"]).read_bytes() for key, each in listed.items()} == {"best": b"new"}
    assert Path("dvclive/artifacts/best.pt").read_bytes() == b"old"
