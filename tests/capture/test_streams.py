"""Which of a script's streams are one run, and what that run holds."""

import signal
import textwrap
from pathlib import Path

import pytest
from capturing import TOY, captured, journals, last_line, only_journal
from importing import media
from probe import Seen
from scripts import eventually, script

import trackhub

HEAD = (
    "import os, sys\nfrom pathlib import Path\nfrom toy_sdk import Writer\nfrom trackhub.sources import *\n"
)


def toy(source, *flags, **options):
    return captured(HEAD + textwrap.dedent(source), *flags, differs=TOY, **options)


def by_name():
    return {run.name: run for run in journals()}


def test_everything_that_a_source_decodes_arrives_and_is_counted():
    done = toy("""
        import trackhub
        writer = Writer(project="pets", name="first", group="g", tags=["a"])
        assert writer.log({"loss": 0.5, "note": trackhub.Text("hi")}, 0) == "logged"
        writer.send(Params({"opt": {"lr": 0.1}}))
        writer.send(Values(5, 1e9, {"loss": 0.9}))
        writer.send(Restart(0, 0.0))
        writer.log({"loss": 0.25}, 4)
        writer.send(Summary({"best": 0.25}))
        Path("model.bin").write_text("one")
        writer.send(File(name="model", content=Path("model.bin"), type="model"))
        Path("model.bin").write_text("changed later")
        writer.send(File(name="notes/a.txt", content=b"bytes"))
        writer.send(File(name="b.txt", content=lambda path: path.write_text("written")))
        writer.send(LeftOut("graphs", 2))
        writer.stream.describe(name="renamed", tags=["b"])
        writer.send(End("finished"))
    """)
    run = only_journal()
    assert (run.project, run.name, run.group, run.tags) == ("pets", "renamed", "g", ("b",))
    assert run.series("loss") == [(0, 0.5), (4, 0.25)] and run.status == "finished"
    assert (run.params, run.summary) == ({"opt": {"lr": 0.1}}, {"best": 0.25})
    assert {each.name: (each.path.read_text(), each.step) for each in run.artifacts} == {
        "model": ("one", 4),
        "notes/a.txt": ("bytes", 4),
        "b.txt": ("written", 4),
    }
    amounts = "4 values, 1 param, 1 summary value, 3 files"
    assert last_line(done) == f"captured 1 run from toy: {amounts}. Not captured: graphs (2)."


def test_flags_beat_the_script_and_the_script_beats_the_projects_file():
    Path("pyproject.toml").write_text("[tool.trackhub]\nproject = 'file'\ngroup = 'file'", encoding="utf-8")
    source = """
        os.mkdir("elsewhere"), os.chdir("elsewhere")
        writer = Writer(project="own", name="own", tags=["own"])
        writer.log({"loss": 1.0}, 0)
        writer.stream.describe(name="later", tags=["later"])
    """
    toy(source, "--name", "flag", "--tag", "a", "--tag", "b")
    run = only_journal()
    assert (run.project, run.group, run.name, run.tags) == ("own", "file", "flag", ("a", "b"))


def test_runs_in_turn_or_side_by_side_are_several_and_each_has_its_own_status():
    done = toy(
        """
        Writer(name="empty").close()
        one, two = Writer(name="one"), Writer(name="two")
        one.log({"x": 1.0}, 0), two.log({"x": 2.0}, 0)
        one.close(), two.close("killed")
        try:
            caught = Writer(name="caught")
            1 / 0
        except ZeroDivisionError:
            caught.close()
        parent = Writer(name="parent")
        child = Writer(name="child", parent=parent)
        child.log({"x": 3.0}, 0)
        child.close()
        Writer(name="open child", parent=parent)
        raise ValueError("out of luck")
        """,
        status=1,
    )
    runs = by_name()
    assert {name: run.status for name, run in runs.items()} == {
        "empty": "finished",
        "one": "finished",
        "two": "killed",
        "caught": "failed",
        "parent": "failed",
        "child": "finished",
        "open child": "failed",
    }
    assert [runs[name].series("x") for name in ("one", "two", "child")] == [[(0, x)] for x in (1, 2, 3)]
    assert "ValueError: out of luck" in runs["parent"].error and "ZeroDivisionError" in runs["caught"].error
    assert last_line(done).startswith("captured 7 runs")


def test_streams_that_are_open_together_are_one_run_with_each_point_once():
    toy("""
        import struct
        single = lambda value: struct.unpack("f", struct.pack("f", value))[0]
        board = Writer(tracker="board", name="folder", is_run=False)
        own = Writer(name="chosen", project="pets")
        for step in range(3):
            own.log({"loss": 0.1 * step, "counted": 0.1 * step, "differs": 1.0, "lr": 0.5}, step)
            board.log({"loss": single(0.1 * step), "differs": 2.0, "lr": 0.5}, step)
            board.log({"counted": single(0.1 * step)}, step * 100)
            own.log({"late": float(step)}, step)
        for step in range(4):
            board.log({"late": float(step)}, step)
        own.close()
        board.log({"after": 1.0}, 9)
    """)
    run = only_journal()
    assert (run.name, run.project) == ("chosen", "pets")
    assert run.series("loss") == run.series("counted") == [(step, 0.1 * step) for step in range(3)]
    assert run.series("lr") == [(step, 0.5) for step in range(3)] and len(run.series("differs")) == 6
    assert run.series("late") == [(step, step) for step in range(4)] and run.series("after") == [(9, 1)]


def test_a_writer_that_is_closed_each_epoch_stays_open_and_the_next_folder_is_another_run():
    toy(
        """
        for folder in ("a", "b"):
            for epoch in range(3):
                writer = Writer(folder=Path(folder), name=folder, resumes=True, is_run=False)
                writer.log({"x": float(epoch)}, epoch)
                writer.close()
        Writer(folder=Path("unused"), is_run=False).close()
        """
    )
    runs = by_name()
    assert list(runs) == ["a", "b"]
    for run in runs.values():
        assert len(run.series("x")) == 3
        assert len(list(run.dir.glob("journal/*.journal"))) == 2


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ("id='abc'", "id='abc'", 1),
        ("folder=Path('out')", "folder=Path('out'), resumes=True", 1),
        ("folder=Path('out')", "folder=Path('out')", 2),
    ],
)
def test_a_script_that_resumes_its_run_resumes_ours(first, second, count):
    toy(f"Writer({first}).log({{'x': 1.0}}, 0); sys.exit(1)", status=1)
    toy(f"Writer({second}).log({{'x': 2.0}}, 1)")
    runs = journals()
    assert [point for run in runs for point in run.series("x")] == [(0, 1), (1, 2)]
    assert [run.status for run in runs] == ["failed", "finished"][-count:]


@pytest.mark.parametrize(
    ("calls", "status"),
    [
        ("Writer(tracker='other'); Writer().close(); 1 / 0", "failed"),
        ("Writer(tracker='board', is_run=False); Writer().close(); 1 / 0", "finished"),
        (
            "Writer(id='a').close('failed'); w = Writer(id='a'); w.log({'x': 1.0}, 0); w.close()",
            "finished",
        ),
    ],
)
def test_the_sdk_run_that_ends_last_gives_the_status(calls, status):
    toy(calls, status=None)
    assert only_journal().status == status


def test_writers_in_turn_within_one_run_have_a_series_each():
    toy("""
        run = Writer(name="folds")
        for fold in range(3):
            board = Writer(tracker="board", folder=Path(f"fold{fold}/logs"), name="logs", is_run=False)
            board.log({"loss": float(fold)}, 0)
            board.close()
    """)
    run = only_journal()
    series = {name: run.series(name) for name in run.series_names}
    assert series == {"loss": [(0, 0)], "fold1/loss": [(0, 1)], "fold2/loss": [(0, 2)]}


def test_a_stream_that_is_used_after_its_end_adds_to_its_run():
    toy("writer = Writer(); writer.log({'x': 1.0}, 0); writer.close(); writer.log({'x': 2.0}, 1)")
    assert only_journal().series("x") == [(0, 1), (1, 2)]


def test_a_fault_in_capture_costs_one_warning_and_never_reaches_the_script():
    done = toy("""
        writer = Writer()
        for step in range(3):
            assert writer.log(None, step) == "logged"
            writer.log({"good": 1.0, "bad": object()}, step)
    """)
    assert len(only_journal().series("good")) == 3
    assert done.stderr.count("Writer.log is not captured") == done.stderr.count("'bad' is left out") == 1
    assert last_line(done).endswith("Not captured: calls that capture failed on (3).")


def test_a_run_that_cannot_start_leaves_the_script_alone():
    Path(".trackhub").touch()
    done = toy("writer = Writer()\nfor step in range(3): writer.log({'x': 1.0}, step)\nprint('done')")
    assert done.stdout == "done\n" and done.stderr.count("A run is not captured") == 1
    assert last_line(done).endswith("Not captured: runs that could not be started (1).")


def test_only_rank_zero_records(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    done = toy("writer = Writer(); writer.log({'x': 1.0}, 0); writer.send(File(name='f', content=b''))")
    assert not journals() and last_line(done).startswith("nothing was captured")


def test_a_fork_logs_to_the_run_that_it_inherits_and_begins_runs_of_its_own():
    done = toy("""
        import multiprocessing
        writer = Writer(name="main")
        writer.log({"x": 0.0}, 0)
        def work():
            writer.log({"x": 1.0}, 1)
            Writer(name="forked").log({"x": 2.0}, 2)
        process = multiprocessing.get_context("fork").Process(target=work)
        process.start(), process.join()
    """)
    assert {name: (run.status, run.series("x")) for name, run in by_name().items()} == {
        "main": ("finished", [(0, 0), (1, 1)]),
        "forked": ("finished", [(2, 2)]),
    }
    assert last_line(done) == "captured 2 runs from toy: 3 values."


def test_the_command_waits_for_the_delivery_of_a_pool_s_runs():
    source = """
        import multiprocessing
        def task(number):
            writer = Writer(folder=Path(str(number)), is_run=False)
            writer.log({"x": 0.0}, 0), writer.log({"x": 1.0}, 1)
            writer.close()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(task, range(3))
    """
    toy(source, to="probe")
    assert [[each["status"] for each in Seen(run.id).of("run_end")] for run in journals()] == [
        ["finished"]
    ] * 3


def test_a_script_that_reaps_all_its_children_ends():
    source = """
        writer = Writer()
        writer.log({"x": 0.0}, 0), writer.log({"x": 1.0}, 1)
        if not os.fork():
            os._exit(0)
        try:
            while True:
                os.wait()
        except ChildProcessError:
            pass
    """
    toy(source, to="probe", timeout=120)
    assert [each["status"] for each in Seen(only_journal().id).of("run_end")] == ["finished"]


@pytest.mark.parametrize(("project", "count"), [("pets", 1), ("cars", 2)])
def test_a_run_that_was_captured_under_a_former_id_goes_on_in_its_project(project, count):
    toy("Writer(id='job', project='pets').log({'x': 1.0}, 0)")
    toy(f"Writer(id='{project}/job', former_id='job', project='{project}').log({{'x': 1.0}}, 1)")
    assert len(journals()) == count


@pytest.mark.parametrize("imports", ["import toy_sdk, trackhub", "import trackhub"])
def test_a_script_that_calls_start_just_gets_the_settings(imports):
    source = f"""
        {imports}
        with trackhub.start() as run:
            import toy_sdk
            toy_sdk.Writer().log({{"theirs": 1.0}}, 0)
            run.step({{"ours": 1.0}})
    """
    done = captured(source, "--project", "flag", to="probe", differs=TOY)
    run = only_journal()
    assert (run.project, run.series_names) == ("flag", ("ours",)) and Seen(run.id).of("run_end")
    assert last_line(done) == "nothing was captured, since the script logs through trackhub itself."


class TestTheScriptsOwnTracker:
    TRAINS = "for step in range(3): writer.log({'x': 1.0}, step)\n"

    def test_it_gets_no_second_copy_even_if_it_joins_after_the_run_has_opened(self):
        toy(
            f"writer = Writer(); writer.send(Params({{'a': 1}})); Writer(tracker='probe')\n{self.TRAINS}",
            to="probe",
        )
        assert only_journal().params == {"a": 1} and not Path("probe").exists()

    def test_it_gets_the_whole_run_if_the_script_only_imports_its_sdk(self):
        toy(f"writer = Writer(); writer.send(Params({{'a': 1}}))\n{self.TRAINS}", to="probe")
        id = only_journal().id
        assert len(Seen(id).of("row")) == 3 and Seen(id).of("params") and Seen(id).of("run_end")

    @pytest.mark.parametrize(("out", "copies"), [("own", 0), ("other", 1)])
    def test_options_that_point_elsewhere_ask_for_a_copy(self, out, copies):
        Path("pyproject.toml").write_text(f"[tool.trackhub.trackers.probe]\nout = '{out}'", encoding="utf-8")
        opens = "writer = Writer(tracker='probe', points_elsewhere=lambda options: options['out'] != 'own')"
        toy(f"{opens}\n{self.TRAINS}", to="probe")
        assert len(list(Path(out).glob("*.jsonl"))) == copies


def test_capture_does_the_same_for_the_rest_of_a_process():
    done = script("""
        from toy_sdk import Writer
        Writer(name="before").log({"x": 1.0}, 0)
        trackhub.capture("pets", trackers=[], tags=["given"], config={"lr": 0.1})
        Writer(name="first", project="own").log({"x": 1.0}, 0)
        trackhub.capture(trackers=[])
        Writer(name="second", project="own").log({"x": 2.0}, 0)
    """)
    assert [(run.name, run.project, run.tags, run.params, run.series("x")) for run in journals()] == [
        ("first", "pets", ("given",), {"lr": 0.1}, [(0, 1)]),
        ("second", "own", (), {}, [(0, 2)]),
    ]
    assert last_line(done) == "captured 2 runs from toy: 2 values."


@pytest.mark.parametrize("arguments", [{"tracker": "mlflow"}, {"trackers": "mlfow"}])
def test_capture_refuses_a_mistyped_argument_at_once(arguments):
    with pytest.raises(trackhub.SetupError, match="Did you mean"):
        trackhub.capture(**arguments)


def test_a_file_that_is_saved_again_replaces_its_snapshot_also_after_a_resume():
    source = """
        writer = Writer(id="job")
        for epoch in range(3):
            Path("last.pt").write_text(f"{sys.argv[1]} {epoch}")
            writer.send(File(name="last.pt", content=Path("last.pt"), replaces=True))
    """
    for attempt in ("first", "second"):
        toy(source, arguments=[attempt])
    run = only_journal()
    assert [path.read_text() for path in run.dir.glob("files/*/*")] == ["second 2"]
    assert [(each.name, each.path.read_text()) for each in run.artifacts] == [("last.pt", "second 2")]


def test_a_rich_value_is_freed_once_it_is_stored_and_its_echo_is_still_known():
    toy("""
        import trackhub
        first, text = Writer().stream, trackhub.Text("hi")
        references = sys.getrefcount(text)
        first.log({"sample": text}, 0)
        assert sys.getrefcount(text) == references
        Writer(tracker="board", is_run=False).stream.log({"sample": text}, 0)
    """)
    assert media(only_journal()) == [("sample", 0, trackhub.Text("hi"))]


def test_a_point_that_goes_through_two_sdks_gets_the_better_step_in_either_order():
    toy("""
        one, other = Writer().stream, Writer(tracker="board", is_run=False).stream
        for row in range(3):
            for name, step, was in (("given", 1000 * row, "given"), ("missing", 0, "missing")):
                one.log({f"{name} last": row / 2}, row + 5, step_was="counted")
                other.log({f"{name} last": row / 2, f"{name} first": row / 2}, step, step_was=was)
                one.log({f"{name} first": row / 2}, row + 5, step_was="counted")
            one.log({"alone": row / 2}, row + 5, step_was="counted")
    """)
    run = only_journal()
    given, counted = [(0, 0), (1000, 0.5), (2000, 1)], [(5, 0), (6, 0.5), (7, 1)]
    assert {name: run.series(name) for name in run.series_names} == {
        **dict.fromkeys(["given first", "given last"], given),
        **dict.fromkeys(["missing first", "missing last", "alone"], counted),
    }


def test_a_kill_loses_no_number_that_waits_for_its_copy():
    source = """
        import trackhub
        one, other = Writer().stream, Writer(tracker="board", is_run=False).stream
        for step in (1, 2):  # The tracker waits for the second step.
            other.log({"loss": 1.0}, step)
        one.log({"echoed": 1.0, "waits": 2.0}, 0, step_was="counted")
        other.log({"echoed": 1.0}, 100)
        assert "waits" not in trackhub.runs()[0].series_names
        os.kill(os.getpid(), 9)
    """
    toy(source, to="probe", status=-signal.SIGKILL)
    run = only_journal()
    assert (run.series("echoed"), run.series("waits")) == ([(100, 1)], [(0, 2)])
    assert eventually(lambda: Seen(run.id).of("run_end"))
    assert Seen(run.id).series("waits") == [(0, 2)]
