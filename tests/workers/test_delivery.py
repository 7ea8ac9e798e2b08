"""Workers: faults, restarts, reuse and deadlines."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from probe import Seen
from scripts import command, eventually, have_ended, script, write_script

import trackhub
from trackhub import DeliveryError, SetupError
from trackhub._base.locks import Lock
from trackhub._delivery import back_off
from trackhub._workers import handles, pool
from trackhub._workers.credentials import renewed

pytestmark = pytest.mark.usefixtures("site")


def fault(name, text=""):
    Path("probe").mkdir(exist_ok=True)
    Path("probe", name).write_text(text, encoding="utf-8")
    return Path("probe", name)


def steps(run, count=5):
    for _ in range(count):
        run.step({"loss": float(run.global_step + 1)})


def line(count):
    return [(step, float(step)) for step in range(1, count + 1)]


def test_a_worker_an_inline_tracker_and_a_later_sync_get_the_same_calls():
    Path("pyproject.toml").write_text(
        "[tool.trackhub.trackers.later]\nplugin='probe'\nout='later'", encoding="utf-8"
    )
    trackers = {"probe": {}, "inline": {"plugin": "probe", "out": "inline", "inline": True}}
    with trackhub.start(trackers=trackers, config={"lr": 0.1}) as run:
        for _ in run.epochs(2):
            steps(run)
            run.log({"note": trackhub.Text("hello")})
        run.log_artifact("pyproject.toml")
        assert run.native("inline").__class__.__name__ == "Probe"
        with pytest.raises(SetupError, match='"inline": True'):
            run.native("probe")
    command("sync", run.id, "--to", "later")
    by_worker, inline, later = (
        [{**call, "pid": None} for call in Seen(out=out).calls if call["hook"] != "open"]
        for out in ("probe", "inline", "later")
    )
    assert by_worker == inline == later
    assert Seen().series("loss") == line(10)
    opened = Seen().of("open")[0]
    assert opened["nice"] > os.nice(0) and opened["main"] is None


def test_one_point_arrives_with_no_further_call():
    with trackhub.start(trackers=["probe"]) as run:
        steps(run, 1)
        assert eventually(lambda: Seen().series("loss")) == line(1)


@pytest.mark.parametrize("inline", [False, True])
def test_an_outage_holds_up_only_its_tracker_and_everything_arrives_once(warnings, inline):
    with trackhub.start(
        trackers={"probe": {"inline": inline}, "other": {"plugin": "probe", "out": "other"}}
    ) as run:
        steps(run)
        assert {each.state for each in run.wait().values()} == {"delivered"}
        outage = fault("down")
        steps(run)
        eventually(lambda: run.wait(0.1)["probe"].error and run.wait(0.1)["other"].state == "delivered")
        state = run.wait(0)["probe"]
        assert state.state == "pending" and state.pending_bytes > 0 and "ConnectionError" in state.error
        outage.unlink()
    assert Seen().series("loss") == Seen(out="other").series("loss") == line(10)
    assert len(warnings()) == 1
    assert "no route" in (run.dir / "trackers/probe/worker.log").read_text(encoding="utf-8")


def test_a_later_outage_gets_a_warning_of_its_own(warnings, monkeypatch):
    monkeypatch.setattr(handles, "_QUIET_SECONDS", 0.0)
    with trackhub.start(trackers={"probe": {"inline": True}}) as run:
        for _ in range(2):
            outage = fault("down")
            steps(run)
            outage.unlink()
            assert run.wait()["probe"].state == "delivered"
    assert (len(warnings()), Seen().series("loss")) == (2, line(10))


def test_finish_gives_up_on_a_tracker_that_never_answers_and_sync_completes_it(warnings):
    silence = fault("hang-train_batch_end")
    run = trackhub.start(trackers=["probe"], timeout=0.5)
    worker = psutil.Process(eventually(lambda: Seen().of("open"))[0]["pid"])
    steps(run)
    assert run.finish()["probe"].state == "pending"
    assert have_ended([worker])
    assert str(run.dir) in warnings()[-1] and f"trackhub sync {run.id}" in warnings()[-1]
    assert "still lacks" in command("sync", "--timeout", "0.5", status=1).stderr
    silence.unlink()
    command("sync")
    assert (Seen().series("loss"), Seen().statuses) == (line(5), ["finished"])


@pytest.mark.parametrize("how", ["die", "hang"])
def test_a_worker_that_dies_or_hangs_is_restarted(monkeypatch, how):
    monkeypatch.setattr(pool, "HOOK_DEADLINE", 3.0)
    with trackhub.start(trackers=["probe"], timeout=200) as run:
        steps(run)
        run.wait()
        fault(f"{how}-train_batch_end", "once")
        steps(run)
    assert Seen().series("loss") == line(10)
    assert len({call["pid"] for call in Seen().of("row")}) == 2


def test_a_frozen_worker_is_replaced(monkeypatch):
    monkeypatch.setattr(pool, "HOOK_DEADLINE", 2.0)
    with trackhub.start(trackers=["probe"], timeout=200) as run:
        run.wait()
        os.kill(Seen().of("open")[-1]["pid"], signal.SIGSTOP)
        steps(run)
    assert Seen().series("loss") == line(5)


def test_a_refusal_is_reported_and_not_retried(warnings):
    refusal = fault("refuse")
    run = trackhub.start(trackers=["probe"], timeout=1000)
    steps(run)
    state = run.finish()["probe"]
    assert (state.state, state.error) == ("refused", "Wrong credentials.")
    assert "Delivery has stopped" in warnings()[0]
    refusal.unlink()
    command("sync")
    assert Seen().series("loss") == line(5)


def test_refused_credentials_are_tried_again_with_the_trainers_new_token(warnings, monkeypatch):
    monkeypatch.setenv("PROBE_TOKEN", "first-token")
    with trackhub.start(trackers=["probe"], timeout=200) as run:
        steps(run)
        run.wait()
        fault("token", "second-token")
        steps(run)
        assert eventually(lambda: run.wait(0.1)["probe"].error) == "The token has expired."
        monkeypatch.setenv("PROBE_TOKEN", "second-token")
        assert run.wait()["probe"].state == "delivered"
    assert (Seen().series("loss"), len(warnings())) == (line(10), 1)


def test_credentials_that_stay_wrong_are_a_refusal_once_the_run_has_ended(monkeypatch):
    monkeypatch.setattr(back_off, "_FIRST_WHEN_DENIED", 0.0)
    fault("token", "unknown")
    run = trackhub.start(trackers={"probe": {"inline": True}}, timeout=1000)
    steps(run, 10)
    assert run.wait(0)["probe"].state == "pending"
    assert run.finish()["probe"].state == "refused"


def test_a_token_for_another_server_is_not_passed_on():
    before = {"A_TRACKING_URI": "one", "A_TOKEN": "old", "B_API_KEY": "old", "EPOCH": "1"}
    now = {"A_TRACKING_URI": "two", "A_TOKEN": "new", "B_API_KEY": "new", "EPOCH": "2"}
    assert renewed(before, now) == {"B_API_KEY": "new"}


def test_waiting_for_a_worker_that_is_busy_with_another_run_is_no_stall():
    busy, waiting = (trackhub.start(trackers=["probe"], timeout=timeout) for timeout in (200, 0.2))
    waiting.wait(200)
    fault("pause-params", "2")
    busy.log_params({"lr": 0.1})
    eventually(lambda: not Path("probe/pause-params").exists())
    steps(waiting)
    assert waiting.finish()["probe"].state == busy.finish()["probe"].state == "delivered"


def test_waiting_for_a_lock_that_another_job_holds_is_no_stall():
    fault("lock-open", "")
    lock = Lock(Path("probe/lock-open"))
    lock.acquire()
    run = trackhub.start(trackers=["probe"], timeout=1)
    steps(run)
    eventually(Path("probe/locking").exists)
    threading.Timer(3, lock.release).start()
    assert run.finish()["probe"].state == "delivered"


def test_closed_standard_streams_cost_nothing():
    train = write_script("""
        with trackhub.start(trackers=["probe"]) as run:
            os.write(1, b"stray output")
            run.step({"loss": 1.0})
    """)
    subprocess.run(["sh", "-c", f'exec "$0" {train} <&- >&- 2>&-', sys.executable], check=True)
    assert (Seen().series("loss"), Seen().statuses) == (line(1), ["finished"])


def test_a_worker_survives_a_sigterm_that_comes_as_it_starts():
    script(
        """
        import psutil, signal
        run = trackhub.start(trackers=["probe"])
        run.step({"loss": 1.0})
        for process in [*psutil.Process().children(), psutil.Process()]:
            process.terminate()
        """,
        status=-signal.SIGTERM,
    )
    assert eventually(lambda: Seen().statuses) == ["killed"] and Seen().series("loss") == line(1)


def test_a_rejected_record_is_set_aside_and_holds_up_nothing(warnings):
    run = trackhub.start(trackers=["probe"])
    steps(run)
    run.log({"poison": 1.0})
    steps(run)
    state = run.finish()["probe"]
    assert (state.state, state.rejected, state.link) == ("delivered", 1, f"probe://{run.id}")
    assert Seen().series("loss") == line(10)
    assert ["poison is no metric" in each for each in warnings()] == [True]


def test_only_a_flush_that_acknowledges_moves_the_cursor():
    withheld = fault("withhold")
    with trackhub.start(trackers=["probe"]) as run:
        steps(run)
        assert run.wait(1)["probe"].state == "pending"
        assert not (run.dir / "trackers/probe/cursor.json").exists()
        withheld.unlink()
        assert run.wait()["probe"].state == "delivered"
    assert Seen().series("loss") == line(5)


@pytest.mark.parametrize("inline", [False, True])
def test_strict_raises_a_trackers_fault_in_the_trainer(inline):
    run = trackhub.start(trackers={"probe": {"inline": inline}}, strict=True)
    with pytest.raises(DeliveryError, match="probe: Wrong credentials"), run:
        fault("refuse")
        steps(run)


def test_runs_share_a_worker_until_the_environment_changes(monkeypatch):
    def worker_of(run):
        steps(run)
        run.finish()
        assert Seen(run.id).series("loss") == line(5)
        return Seen(run.id).of("open")[0]["pid"]

    at_once = [trackhub.start(trackers=["probe"]) for _ in range(2)]
    [pid] = {worker_of(run) for run in [*at_once, trackhub.start(trackers=["probe"])]}
    worker = psutil.Process(pid)
    monkeypatch.setenv("SOME_VARIABLE", "changed")
    assert worker_of(trackhub.start(trackers=["probe"])) != pid
    eventually(lambda: have_ended([worker]))


def test_children_have_their_own_clock_status_and_stop_and_share_the_worker():
    with trackhub.start("sweep", trackers=["probe"], group="g") as parent:
        with pytest.raises(FloatingPointError), parent.child("trial", config={"lr": 9}) as failed:
            steps(failed, 2)
            raise FloatingPointError
        stopped, left_open = parent.child("trial"), parent.child("other")
        stopped.request_stop()
        assert list(stopped.epochs(3)) == [] and not parent.stop_requested and not left_open.stop_requested
        steps(left_open, 3)
        grandchild = left_open.child("fold")
    runs = (parent, failed, stopped, left_open, grandchild)
    seen = [Seen(run.id) for run in runs]
    assert [each.statuses for each in seen] == [["finished"], ["failed"], *[["finished"]] * 3]
    assert [each.series("loss") for each in seen] == [[], line(2), [], line(3), []]
    assert [each.of("open")[0]["parent"] for each in seen] == [None, *[parent.id] * 3, left_open.id]
    assert len({each.of("open")[0]["pid"] for each in seen}) == 1


def test_a_notebook_shows_links_and_names_as_text():
    with trackhub.start(name="<script>", trackers=["probe"]) as run:
        run.wait()
        assert f"probe://{run.id}" in run._repr_html_()
        assert "<script>" not in run._repr_html_()


def test_a_worker_reads_ahead_for_the_listing_commands(site):
    with trackhub.start(trackers=["probe"]) as run:
        for step in range(300):
            run.step({f"{'long' * 200}/{number}": float(step) for number in range(10)})
        eventually((run.dir / "outline.cache").exists)
        run.step({"late": 1.0})
    recorded = trackhub.read(run.id)
    assert len(recorded.series(f"{'long' * 200}/0")) == 300 and recorded.series("late") == [(301, 1.0)]
