"""Further writers of a run: joined processes, and copies that outlive the trainer."""

import contextlib
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest
from probe import Seen
from scripts import command, eventually, running, script, write_script

import trackhub
from trackhub._base import files
from trackhub._workers import guest_delivery

pytestmark = pytest.mark.usefixtures("site")


def saved(text):
    path = Path(f"{text}.pt")
    path.write_text(text, encoding="utf-8")
    return path


def train(run, steps):
    for _ in range(steps):
        run.step({"loss": 1.0})


def slots(id="run"):
    return {each.slot: each.path.read_text(encoding="utf-8") for each in trackhub.read(id).artifacts}


def test_a_live_runs_tracker_has_what_was_joined_by_the_end_of_the_with():
    with trackhub.start(name="learner", trackers=["probe"]) as owner:
        train(owner, 2)
        with trackhub.join("learner", role="evaluator") as run:
            train(owner, 1)
            run.log({"now": 1.0})
            run.log({"then": 2.0}, step=1)
            run.log_summary({"verdict": "good"})
            run.log_artifact(saved("report"), name="report")
        seen = Seen()
        assert (seen.series("now"), seen.series("then")) == ([(3, 1.0)], [(1, 2.0)])
        assert seen.summary == {"verdict": "good"}
        assert seen.slots == {("report", None): "report"}
        assert seen.statuses == []
        assert pickle.loads(pickle.dumps(owner)) is owner


def test_joining_changes_neither_step_params_status_nor_duration(start, warnings):
    with contextlib.suppress(ZeroDivisionError), start(id="run", config={"lr": 1}) as owner:
        train(owner, 2)
        raise ZeroDivisionError
    before = trackhub.read("run")
    with trackhub.join("run", role="actor") as run:
        assert run.config == {"lr": 1}
        for _ in run.epochs(2):
            run.step({"reward": 1.0})
        run.epoch_start()
        run.epoch_end()
        run.log_params({"lr": 2})
        run.request_stop()
    after, seen = trackhub.read("run"), Seen()
    assert seen.series("reward") == [(3, 1.0), (4, 1.0)]
    assert (after.status, after.error, set(seen.statuses)) == ("failed", before.error, {"failed"})
    assert (after.params, after.summary, after.series_names) == ({"lr": 1}, {}, ("loss", "reward"))
    assert after._outline.last_time == before._outline.last_time
    assert ["cannot change its params" in each for each in warnings()] == [True]
    with start(id="run") as again:
        assert (again.global_step, again.epoch) == (2, None)


def test_a_joined_process_goes_along_when_the_owner_ends_and_is_resumed():
    owner = trackhub.start(id="run", trackers=["probe"])
    train(owner, 2)
    state = owner.state_dict()
    with trackhub.join("run", role="evaluator") as run:
        run.log({"score": 1.0})
        train(owner, 3)
        run.log({"score": -1.0})
        owner.finish("killed")
        run.log({"score": 2.0}, step=1)
        owner = trackhub.start(resume=state, trackers=["probe"])
        train(owner, 1)
        run.log({"score": 3.0})
    assert Seen().series("score") == [(2, 1.0), (5, -1.0), (1, 2.0), (3, 3.0)]
    assert trackhub.read("run").series("score") == [(1, 2.0), (2, 1.0), (3, 3.0)]
    assert owner.finish()["probe"].state == "delivered"


def state_before_the_end():
    with trackhub.start(id="run", trackers=[]) as owner:
        train(owner, 2)
        state = owner.state_dict()
        train(owner, 3)
    return state


def test_what_actors_log_between_a_resume_and_its_first_step_stays():
    state = state_before_the_end()
    with trackhub.join("run", role="actor") as old, trackhub.start(resume=state, trackers=[]) as owner:
        old.log({"old": 1.0})
        old.log({"taken_back": 1.0}, step=4)
        with trackhub.join("run", role="actor") as new:
            new.log({"new": 1.0})
            new.step({"counted": 1.0})
            new.step({"counted": 2.0})
        train(owner, 1)
    recorded = trackhub.read("run")
    assert recorded.series("old") == [(2, 1.0)]
    assert recorded.series("new") == [(2, 1.0)]
    assert recorded.series("counted") == [(3, 1.0), (4, 2.0)]
    assert "taken_back" not in recorded.series_names


def test_after_an_attempt_that_only_scores_a_joined_process_is_at_the_runs_step_again():
    state = state_before_the_end()
    with trackhub.join("run", role="actor") as old:
        with trackhub.start(resume=state, trackers=[]):
            old.log({"old": 1.0})
        old.log({"old": 2.0})
    with trackhub.join("run", role="actor") as new:
        new.log({"new": 1.0})
    assert trackhub.read("run").series("old") == [(2, 1.0), (5, 2.0)]
    assert trackhub.read("run").series("new") == [(5, 1.0)]
    assert len(trackhub.read("run").series("loss")) == 5


def test_the_owner_finishes_while_an_actor_logs_on_and_killing_that_leaves_the_status():
    source = """
        run = trackhub.join("run", role="actor")
        print(flush=True)
        while True:
            run.log({"reward": 1.0})
            time.sleep(0.002)
    """
    owner = trackhub.start(id="run", trackers=["probe"])
    with running(source):
        assert owner.finish()["probe"].state == "delivered"
        assert trackhub.read("run").roles["actor"].statuses == ("running",)
        assert "has joined it is still running" in command("clean", "run").stdout
    assert trackhub.read("run").roles["actor"].statuses == ("killed",)
    assert (trackhub.read("run").status, set(Seen().statuses)) == ("finished", {"finished"})


def test_two_joined_processes_end_at_the_same_moment(start):
    start(id="run").finish()
    name = write_script("""
        with trackhub.join("run", role="actor") as run:
            for step in range(100):
                run.log({sys.argv[1]: 1.0}, step=step)
            for step in range(int(sys.argv[1]), 20, 2):
                with open(sys.argv[1], "w") as file:
                    file.write(str(step))
                run.log_checkpoint(sys.argv[1], score=-abs(step - 7.1), mode="max", keep=2, step=step)
            print(flush=True)
            sys.stdin.read()
    """)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        actors = [stack.enter_context(subprocess.Popen([sys.executable, name, n], **pipes)) for n in "01"]
        for actor in actors:
            actor.stdout.readline()
        for actor in actors:
            actor.stdin.close()
    seen = Seen()
    assert seen.series("0") == seen.series("1") == [(step, 1.0) for step in range(100)]
    assert {slot: text for (_, slot), text in seen.slots.items()} == {"best": "7", "top-2": "8", "last": "19"}
    assert (seen.summary["best_step/score"], len(list(Path(".trackhub/run/files").iterdir()))) == (7, 3)


@pytest.mark.parametrize("copy", ["pickle", "fork"])
def test_what_a_copy_logs_after_the_end_arrives_once(copy):
    script(
        """
        import multiprocessing

        def late(run, has_ended):
            run.log({"late": 1.0})
            has_ended.wait()
            run.log({"late": 2.0}, step=5)

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            has_ended = context.Event()
            with trackhub.start(trackers=["probe"]) as run:
                process = context.Process(target=late, args=(run, has_ended))
                process.start()
            has_ended.set()
            process.join()
        """,
        "spawn" if copy == "pickle" else copy,
    )
    assert (Seen().series("late"), set(Seen().statuses)) == ([(0, 1.0), (5, 2.0)], {"finished"})


def test_a_process_that_outlives_the_trainer_delivers_as_it_goes(start, monkeypatch):
    monkeypatch.setattr(guest_delivery, "CATCH_UP_SECONDS", 0.1)
    start(id="run").finish()
    with trackhub.join("run", role="evaluator") as run:
        run.log({"score": 1.0})
        assert eventually(lambda: Seen().series("score")) == [(0, 1.0)]


@pytest.mark.slow
def test_a_busy_delivery_of_the_owner_is_waited_for(monkeypatch, warnings):
    Path("probe").mkdir()
    Path("probe/pause-open").write_text("9", encoding="utf-8")
    with trackhub.start(id="run", trackers=["probe"]):
        eventually(lambda: not Path("probe/pause-open").exists())
        monkeypatch.setenv("TRACKHUB_TIMEOUT", "5")
        with trackhub.join("run", role="evaluator") as run:
            run.log({"score": 1.0})
        assert (Seen().series("score"), warnings()) == ([(0, 1.0)], [])


def test_in_an_outage_a_joined_process_leaves_and_names_the_command(start, monkeypatch, warnings):
    start(id="run").finish()
    Path("probe/down").touch()
    monkeypatch.setenv("TRACKHUB_TIMEOUT", "0.5")
    with trackhub.join("run", role="evaluator") as run:
        run.log({"score": 1.0})
    assert warnings()[-1].endswith("run: trackhub sync run")
    Path("probe/down").unlink()
    monkeypatch.delenv("TRACKHUB_TIMEOUT")
    command("sync", "run")
    assert Seen().series("score") == [(0, 1.0)]


def test_one_criterion_has_one_best_whichever_process_logs_it():
    criterion = {"metric": "acc", "mode": "max"}
    with trackhub.start(id="run", trackers=[]) as owner, trackhub.join("run", role="evaluator") as run:
        owner.step({"acc": 0.5}, step=30)
        owner.log_checkpoint(saved("30"), **criterion)
        for step, accuracy in ((10, 0.9), (20, 0.1)):
            run.log({"acc": accuracy}, step=step)
        for step in (10, 20):
            run.log_checkpoint(saved(str(step)), step=step, **criterion)
        assert slots() == {"best": "10", "last": "30"}
        owner.step({"acc": 0.7}, step=40)
        owner.log_checkpoint(saved("40"), **criterion)
    assert slots() == {"best": "10", "last": "40"}
    assert trackhub.read("run").summary == {"best/acc": 0.9, "best_step/acc": 10}
    Path(".trackhub/run/rankings.cache").unlink()
    with trackhub.join("run", role="evaluator") as run:
        run.log_checkpoint(saved("35"), score=0.8, step=35, **criterion)
    assert slots() == {"best": "10", "last": "40"}
    assert len(list(Path(".trackhub/run/files").iterdir())) == 2


def test_a_rewind_takes_back_the_checkpoint_of_an_evaluator():
    with trackhub.start(id="run", trackers=[]) as owner:
        train(owner, 1)
        state = owner.state_dict()
        train(owner, 2)
    with trackhub.join("run", role="evaluator") as run, trackhub.start(resume=state, trackers=[]) as owner:
        run.log_checkpoint(saved("3"), score=0.9, mode="max", step=3)
        train(owner, 1)
        run.log_checkpoint(saved("2"), score=0.1, mode="max", step=2)
    assert slots() == {"best": "2", "last": "2"}


def test_the_best_holds_for_an_evaluator_on_a_machine_without_the_old_journal():
    with trackhub.start(id="run", trackers=[], dir="old") as owner:
        with trackhub.join("run", role="evaluator", dir="old") as run:
            run.log_checkpoint(saved("0"), score=0.9, mode="max")
        state = owner.state_dict()
    with trackhub.start(resume=state, trackers=[]), trackhub.join("run", role="evaluator") as run:
        run.log_checkpoint(saved("1"), score=0.1, mode="max")
    assert slots() == {"last": "1"}


def test_the_console_and_the_traceback_are_kept_under_the_role():
    with trackhub.start(id="run", trackers=[]):
        print("training")
    script("trackhub.join('run', role='evaluator'); print('scoring'); 1 / 0", status=1)
    with trackhub.join("run", role="evaluator"):
        pass
    recorded = trackhub.read("run")
    assert (recorded.status, recorded.error, recorded.console) == ("finished", None, "training\n")
    assert recorded.roles["evaluator"].statuses == ("failed", "finished")
    assert command("logs", "run").stdout.startswith("training\n\n==> evaluator <==\nscoring\n")
    printed = command("logs", "run", "--role", "evaluator").stdout
    assert printed.startswith("scoring\n") and printed.count("ZeroDivisionError") == 1
    shown = command("show", "run").stdout
    assert "evaluator (1 failed, 1 finished)" in shown and "ZeroDivisionError" in shown


def test_a_pools_worker_keeps_one_file_open_for_all_of_its_tasks():
    script("""
        import multiprocessing, os

        def task(run, step):
            run.log({"score": 1.0}, step=step)
            return len(os.listdir("/dev/fd"))

        with multiprocessing.get_context("fork").Pool(1) as pool, trackhub.start(id="run", trackers=[]) as run:
            open_files = [pool.apply(task, (run, step)) for step in range(5)]
        assert len(set(open_files)) == 1, open_files
    """)
    assert trackhub.read("run").series("score") == [(task, 1.0) for task in range(5)]


def test_the_end_of_the_with_waits_for_the_digest_of_an_input(monkeypatch):
    Path("data").mkdir()
    monkeypatch.setattr(files, "digest", lambda _: time.sleep(0.2) or "abc")
    trackhub.start(id="run", trackers=[]).finish()
    with trackhub.join("run", role="evaluator") as run:
        run.use_artifact("data")
    assert [each.digest for each in trackhub.read("run").inputs] == ["abc"]


def test_a_child_in_a_joined_process_keeps_no_console_if_that_is_switched_off(monkeypatch):
    trackhub.start(id="run", trackers=[]).finish()
    monkeypatch.setenv("TRACKHUB_CONSOLE", "0")
    with trackhub.join("run", role="evaluator") as run, run.child("trial") as child:
        print("private")
    assert not trackhub.read(child.id).console


def test_the_end_of_a_joined_process_ends_its_open_children():
    trackhub.start(id="run", trackers=[]).finish()
    with contextlib.suppress(ZeroDivisionError), trackhub.join("run", role="evaluator") as run:
        run.child("done").finish()
        child = run.child("trial")
        raise ZeroDivisionError
    assert trackhub.read(child.id).status == "failed"
    assert trackhub.read("done").status == "finished"


def test_mistakes_name_their_cause():
    with trackhub.start(id="run", trackers=[]) as owner:
        with pytest.raises(trackhub.SetupError, match=r"trackhub\.join\('run', role="):
            trackhub.start(id="run", trackers=[])
        with pytest.raises(trackhub.SetupError, match="There is no run 'other'"):
            trackhub.join("other", role="actor")
        with pytest.raises(trackhub.SetupError, match="role= takes"):
            trackhub.join("run", role="actor/1")
        with pytest.raises(ValueError, match="step= must be"):
            owner.log_checkpoint(saved("a"), step=-1)


def test_any_rank_can_join_and_a_disabled_process_stores_nothing(monkeypatch):
    trackhub.start(id="run", trackers=[]).finish()
    for variables in ({"RANK": "1", "WORLD_SIZE": "2"}, {"TRACKHUB_DISABLED": "1"}):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with trackhub.join("run", role="actor") as run:
            run.log({"reward": 1.0})
    assert trackhub.read("run").series("reward") == [(0, 1.0)]
