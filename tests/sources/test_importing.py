"""The command and its journals, with a source that yields what each test gives it."""

import os
import shutil
from pathlib import Path

import pytest
from cli_support import cli, install_trackers, write
from importing import all_series, identity, imported, media, records, report, snapshot, times
from scripts import install

import trackhub
from trackhub._journal.folder import RunFolder
from trackhub._journal.records import Kind
from trackhub.sources import (
    Console,
    Damage,
    End,
    File,
    FoundRun,
    LeftOut,
    Params,
    Provenance,
    Restart,
    Summary,
    Values,
)

T0 = 1_600_000_000.0
SOURCE = """
import trackhub

class Source:
    formats = ("acme",)
    runs = []

    @trackhub.hookimpl
    def find_in_folder(self, names):
        if "acme.log" in names:
            names.clear()
            return self.runs

    @trackhub.hookimpl
    def find_at_uri(self, uri):
        return self.runs if uri.startswith("acme://") else None
"""


@pytest.fixture
def offer(tmp_path_factory, monkeypatch):
    """Installs a stranger's source. Calling it sets the runs that the folder `old` holds."""
    site = tmp_path_factory.mktemp("site")
    install(site, "acme", {})
    write(site / "acme-1.0.dist-info/entry_points.txt", "[trackhub.sources]\nacme = acme_source:Source")
    write(site / "acme_source.py", SOURCE)
    install_trackers(site, monkeypatch)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(Path(__file__).parents[1] / "support")]))
    write("old/acme.log", "")
    source = __import__("acme_source").Source
    return lambda *runs: monkeypatch.setattr(source, "runs", runs)


def found(*items, key="a", **fields):
    def read():
        for item in items:
            if isinstance(item, BaseException):
                raise item
            yield item

    fields = {"name": key, "origin": Path("old").resolve()} | fields
    return FoundRun(key=f"acme:{key}", read=read, format="acme", **fields)


def losses(*steps, name="loss"):
    return [Values(step, T0 + step, {name: step / 2}) for step in steps]


def outcomes(*arguments, status=0):
    return [(each["outcome"], each["added"]) for each in report(*arguments, status=status)["runs"]]


def test_everything_that_a_source_yields_carries_over(offer):
    parent = found(key="sweep", created=T0 - 9)
    child = found(
        Params({"opt": {"lr": 0.1}, "api_key": "hunter2"}),
        Values(1, T0, {"loss": 0.5, "note": trackhub.Text("hi"), "word": "text"}),
        Values(-1, T0, {"loss": 1.0}),
        Summary({"best": 0.5}),
        File(
            name="model", content=Path(write("old/weights.pt", "w")).resolve(), type="model", aliases=["best"]
        ),
        File(name="a/b.txt", content=b"bytes"),
        File(name="far.txt", content=lambda target: target.write_text("far")),
        LeftOut("graphs", 2),
        End("failed", T0 + 5),
        project="theirs",
        group="g",
        tags=["t"],
        parent=parent,
        created=T0 - 1,
        origin="acme://me:hunter2@host/1",
        environment={"host": "node"},
    )
    offer(child, parent)
    outcome = cli("import", "old")
    assert (
        outcome.status == 0
        and "failed new: 1 scalar, 1 rich value, 2 params, 1 final value, 3 files" in outcome.lines[2]
    )
    assert "graphs (2), values that are not numbers (1), values at a step" in outcome.out
    sweep, run = imported("acme://host")
    assert (run.project, run.group, run.tags, run.created, run.status) == (
        "theirs",
        "g",
        ("t",),
        T0 - 1,
        "failed",
    )
    assert (all_series(run), times(run, "loss"), run.summary) == ({"loss": [(1, 0.5)]}, [T0], {"best": 0.5})
    assert media(run) == [("note", 1, trackhub.Text("hi"))] and run.params["opt"] == {"lr": 0.1}
    assert [(each.name, each.type, each.aliases, each.path.read_bytes()) for each in run.artifacts] == [
        ("model", "model", ("best",), b"w"),
        ("a/b.txt", "file", (), b"bytes"),
        ("far.txt", "file", (), b"far"),
    ]
    assert identity(run).parent.id == sweep.id and identity(run).environment["host"] == "node"
    assert not any(b"hunter2" in (data or b"") for data in snapshot(".trackhub").values())
    assert "From acme://me:***@host/1" in cli("show", "a").lines


def test_growth_adds_only_what_is_new_and_an_older_copy_nothing(offer):
    fetched = []

    def file(stamp):
        return File(name="f", stamp=stamp, content=lambda path: fetched.append(path.write_text(stamp)))

    nan, note = Values(1, T0, {"odd": float("nan")}), Values(1, T0, {"note": trackhub.Text("hi")})
    early = found(Params({"a": 1}), nan, note, *losses(1), *losses(1, name="acc"), file("1"), End("killed"))
    late = found(
        Params({"a": 2}), nan, note, note, *losses(1, 2), *losses(1, 2, name="acc"), file("1"), file("22")
    )
    offer(early)
    [first] = imported("old")
    offer(late)
    added = {"scalars": 2, "media": 1, "params": 1, "files": 1}
    before = snapshot(".trackhub")
    assert outcomes("old", "--dry-run") == [("grown", added)] and snapshot(".trackhub") == before
    assert outcomes("old") == [("grown", added)]
    before = snapshot(".trackhub")
    for each in (late, early):
        offer(each)
        assert outcomes("old") == [("unchanged", {})] and snapshot(".trackhub") == before
    run = trackhub.read(first.id)
    assert (run.series("loss"), run.params, run.status) == ([(1, 0.5), (2, 1.0)], {"a": 2}, "finished")
    assert fetched == [1, 2]


def test_a_tracker_gets_each_point_once_and_sync_brings_the_rest(offer):
    offer(found(*losses(1, 2)))
    assert report("old", "--to", "store")["runs"][0]["trackers"] == {"store": "delivered"}
    offer(found(*losses(1, 2, 3)))
    [run] = imported("old")
    assert cli("verify", run.id).status == 1 and cli("sync").status == 0
    assert "store: matches (compared 3 points" in cli("verify", run.id).out


def test_runs_that_only_begin_alike_stay_apart(offer):
    offer(found(*losses(1, 2)), found(*losses(1, 3)), found(*losses(1, 2)))
    first = report("old")["runs"]
    assert [each["outcome"] for each in first] == ["new", "new", "unchanged"]
    assert "a run of its own" in first[1]["notes"][0]
    assert [run.series("loss")[-1][0] for run in imported("old")] == [2, 3]
    offer(*(found(*losses(1), key="seeded", name=name, has_times=False) for name in ("v0", "v1", "v0")))
    assert [outcome for outcome, _ in outcomes("old")] == ["new", "new", "unchanged"]


def test_the_parts_of_a_run_join_in_order_however_they_come(offer):
    first = found(Params({"lr": 1}), *losses(1), End("killed"), part="1", created=T0)
    second = found(Params({"lr": 2}), *losses(2), part="2", created=T0 + 2)
    offer(second, first)
    [run] = imported("old")
    assert (run.series("loss"), run.params, run.status) == ([(1, 0.5), (2, 1.0)], {"lr": 2}, "finished")
    for part in (second, first):
        offer(part)
        assert outcomes("old") == [("unchanged", {})]


def test_a_restart_that_shows_late_hides_no_newer_value(offer):
    offer(found(*losses(1, 2, 2)))
    imported("old")
    offer(found(*losses(1, 2), Restart(1, T0), *losses(2, 3)))
    assert [step for step, _ in imported("old")[0].series("loss")] == [1, 2, 2, 3]


def test_ctrl_c_leaves_no_half_run_and_the_same_command_goes_on(offer, monkeypatch):
    offer(found(*losses(1)), found(*losses(1), KeyboardInterrupt(), key="b"))
    assert outcomes("old", status=130) == [("new", {"scalars": 1})]
    assert [each["name"] for each in cli("runs", "--json").json] == ["a"]
    offer(
        found(*losses(1)), found(*losses(1, 2), Restart(1, T0 + 9), *losses(2, 3), Summary({"s": 1}), key="b")
    )
    adopt = RunFolder.adopt_attempt

    def adopt_and_die(folder, segment):
        adopt(folder, segment)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "adopt_attempt", adopt_and_die)
        report("old", status=130)
    write(".trackhub/.import/0.frames", "as a kill would leave it")
    assert outcomes("old") == [("unchanged", {}), ("grown", {"scalars": 2, "summary": 1})]
    run = trackhub.read("b")
    assert ([step for step, _ in run.series("loss")], run.status) == ([1, 2, 3], "finished")
    assert not Path(".trackhub/.import").exists()


def test_damage_costs_only_itself(offer):
    offer(
        found(*losses(1), ValueError("bad bytes"), key="a"),
        found(Damage("x.log is empty."), key="b", created=T0),
        found(*losses(1), Values(1, T0, {"i": trackhub.Image(b"\x89PNG\r\n\x1a\n")}), key="c"),
        found(*losses(1), File(name="gone", content=Path("old/gone").resolve()), key="d"),
        found(Values(1, float("nan"), {"loss": 1.0}), key="e"),
    )
    runs = report("old", status=1)["runs"]
    assert [each["outcome"] for each in runs] == ["new", "unreadable", "new", "new", "new"]
    for run, words in zip(runs, ("bad bytes", "x.log", "cut short", "there is no"), strict=False):
        assert words in run["damage"][0]
    assert runs[-1]["left_out"] == {"impossible times": 1}


def test_no_link_or_path_leads_out_of_the_source(offer):
    write("private/version_0/metrics.csv", "step,secret\n1,1\n")
    write("old/files/own.txt", "own")
    Path("old/files/out").symlink_to(Path("private").resolve())
    Path("old/files/loop").symlink_to(".")
    folder = Path("old").resolve()
    offer(found(File(name="f", content=folder / "files"), File(name="g", content=folder / "../private")))
    [run] = imported("old")
    [files] = run.artifacts
    assert [path.name for path in files.path.iterdir()] == ["own.txt"]
    Path("old/acme.log").unlink()
    os.mkfifo("old/events.out.tfevents.1")
    assert report("old", status=2)["left_out"] == {"links that lead out of the source": 1}


def test_the_project_and_the_refusals(offer):
    offer(found(*losses(1), project="theirs"))
    assert outcomes("old", "--dry-run") == [("new", {"scalars": 1})]
    assert "no file or folder missing" in cli("import", "old", "missing").err
    assert "Did you mean 'store'?" in cli("import", "old", "--to", "stor").err
    assert not Path(".trackhub").exists()
    assert imported("old", "--project", "ours")[0].project == "ours"
    assert "It stays in its project, 'ours'." in cli("import", "old", "--project", "other").out
    shutil.rmtree("old")
    for argument in (".", "other://host"):
        outcome = cli("import", argument)
        assert outcome.status == 2
        assert all(word in outcome.err for word in ("acme", "event files", "trainer_state.json", "by name"))


def test_a_param_that_was_misread_as_yaml_1_1_is_corrected_in_the_same_run(offer):
    for value in (False, "no"):
        offer(found(Params({"save": value}), *losses(1), has_fixed_params=True))
        [run] = imported("old")
    assert run.params == {"save": "no"}
    assert len(list(Path(".trackhub").glob("*/journal"))) == 1


def test_secrets_in_tags_and_params_are_masked(offer):
    offer(found(Params({"api_key": "FAKE123"}), tags=["hf_token=FAKE123", "stage=dev"]))
    [run] = imported("old")
    assert (run.tags, run.params) == (("hf_token=***", "stage=dev"), {"api_key": "***"})


def test_a_secret_in_a_note_is_masked_in_its_artifact_too(offer):
    offer(found(*losses(1), note="Ran with password=hunter2hunter2"))
    [run] = imported("old")
    assert [each.path.read_text() for each in run.artifacts] == ["Ran with password=***"]


def test_console_packages_and_note_arrive_masked_and_once(offer):
    first = [
        Values(0, T0, {"x": 1.0}),
        Console("10%\r100%\npassword=hunter2hunter2\n"),
        Provenance(["a==1"], "+b"),
    ]
    offer(found(*first, note="first try"))
    (run,) = imported("old")
    assert run.console.splitlines() == ["100%", "password=***"]
    assert report("old")["runs"][0]["outcome"] == "unchanged"
    offer(found(*first, Console("more"), note="first try"))
    (run,) = imported("old")
    assert run.console.splitlines() == ["100%", "password=***", "more"] and run.series("x") == [(0, 1.0)]
    assert [each.body["packages"] for each in records(run, Kind.PROVENANCE)] == [["a==1"]]
    assert "+b" in cli("show", run.id, "--all").out
    assert [each.body["note"] for each in records(run, Kind.EDIT)] == ["first try"]
