"""Which run a state leads to, and what a fork holds."""

import errno
import os
import pickle
import shutil
from pathlib import Path

import pytest
from all_stores import STORES, stored_runs
from cli_support import cli
from probe import Seen

import trackhub
from trackhub import SetupError
from trackhub._journal import past
from trackhub._journal.folder import RunFolder
from trackhub._run.opening.resume import StateWithParams
from trackhub._setup.settings import MadeUpName


def begin(**arguments):
    return trackhub.start("project", **{"trackers": [], "console": False, **arguments})


def train(run, steps, value):
    """Return the state after each step, by that step."""
    states = {}
    for _ in range(steps):
        run.step({"loss": value})
        states[run.global_step] = run.state_dict()
    return states


def losses(run):
    return [value for _, value in trackhub.read(run.id).series("loss")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def base():
    with begin(name="base", config={"lr": 0.1}) as run:
        run.states = train(run, 6, 1)
        run.log_summary({"test": 0.9})
        run.log_checkpoint(__file__, metric="loss", mode="min")
    return run


@pytest.mark.parametrize(
    ("argument", "others", "reason"),
    [
        ("fork", {}, None),
        ("resume", {"name": "finetune"}, "it has another name"),
        ("resume", {"id": "finetune"}, "it has another id"),
        ("resume", {"config": {"lr": 0.01}}, "that run has finished, with another lr"),
    ],
    ids=["asked for", "a name", "an id", "a param"],
)
def test_a_fork_has_its_parents_past_and_its_own_future(base, capsys, argument, others, reason):
    before = contents(base.dir)
    with begin(**{argument: base.states[2]}, **others) as fork:
        train(fork, 2, 2)
    recorded = trackhub.read(fork.id)
    assert recorded.series("loss") == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert recorded.forked_from == (base.id, 2)
    assert (recorded.params, recorded.summary, recorded.artifacts) == (others.get("config", {}), {}, ())
    assert contents(base.dir) == before
    notice = f"is a fork of base at step 2: {reason}. To continue base instead, pass id={base.id!r}."
    notices = [line for line in capsys.readouterr().err.splitlines() if "is a fork" in line]
    assert notices == ([f"trackhub: run {fork.name} {notice}"] if reason else [])
    shown = cli("show", fork.id).out
    assert f"base ({base.id}) at step 2" in " ".join(shown.split())
    assert "resumed" not in shown


@pytest.mark.slow
def test_each_tracker_has_a_forks_past_and_names_its_parent():
    with begin(name="base", trackers=list(STORES)) as base:
        states = train(base, 4, 1)
    with begin(name="low-lr", fork=states[2], trackers=list(STORES)) as fork:
        train(fork, 1, 2)
    for tracker, runs in stored_runs().items():
        assert runs[base.id].series["loss"] == [(1, 1), (2, 1), (3, 1), (4, 1)], tracker
        assert runs[fork.id].series["loss"] == [(1, 1), (2, 1), (3, 2)], tracker
    naming = [str(path) for path, data in contents(Path()).items() if b"forked_from" in data]
    for store in ("dvclive", "mlflow.db", "runs/", "wandb/"):
        assert any(path.startswith(store) for path in naming), store
    assert cli("verify", fork.id).status == 0


def test_the_id_of_the_state_continues_whatever_else_differs(base):
    with begin(resume=base.states[2], id=base.id, name="renamed", config={"lr": 0.01}) as run:
        train(run, 1, 2)
    assert (losses(base), trackhub.read(base.id).name) == ([1, 1, 2], "renamed")


def test_a_finished_run_goes_on_from_its_end_under_new_params(base):
    with begin(resume=base.states[6], config={"lr": 0.01}) as run:
        assert run.id == base.id


def test_a_job_that_stopped_within_an_epoch_goes_on_under_a_new_job_id():
    with begin(config={"job": 1}) as run:
        for _ in run.epochs(2):
            state = run.state_dict(epoch_done=False)
    with begin(resume=state, config={"job": 2}) as relaunched:
        assert relaunched.id == run.id


def test_the_params_that_an_adapter_logs_later_count_too(base):
    with begin(resume=StateWithParams(base.states[2], {"lr": 0.01})) as run:
        assert run.id != base.id


def test_a_made_up_name_neither_forks_nor_renames(base):
    with begin(resume=base.states[6], name=MadeUpName("sunny-sky-7")) as run:
        assert (run.id, run.name) == (base.id, "base")
    with begin(fork=base.states[6], name=MadeUpName("sunny-sky-8")) as run:
        assert run.name == "sunny-sky-8"


def test_a_name_that_the_run_has_had_continues_it_on_any_machine(base):
    cli("edit", base.id, "--name", "better")
    with begin(resume=base.states[6], name="base") as run:
        state = run.state_dict()
    assert (run.id, run.name) == (base.id, "better")
    with begin(resume=state, name="base", dir="elsewhere") as run:
        assert (run.id, run.name) == (base.id, "better")


@pytest.mark.parametrize("is_fork", [False, True])
def test_a_job_that_is_preempted_ten_times_is_one_run(base, is_fork):
    state, ids = None, set()
    for job in range(11):
        config = {"lr": 0.3, "job_id": job, "output_dir": f"/scratch/{job}"}
        fork = base.states[2] if is_fork else None
        run = begin(name=MadeUpName(f"job-{job}"), config=config, resume=state, fork=fork)
        state = min(train(run, 2, 2).items())[1]
        run.finish("killed" if job < 10 else "finished")
        ids.add(run.id)
    assert len(ids) == 1
    assert losses(run) == [1, 1] * is_fork + [2] * 12
    assert run.environment.get("forked_from") == (base.id if is_fork else None)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_fork_stays_whole_without_its_parent(base, site, monkeypatch, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    with begin(fork=base.states[2]) as fork:
        states = train(fork, 3, 2)
    with begin(fork=states[4]) as second:
        train(second, 1, 3)
    shutil.rmtree(base.dir)
    shutil.rmtree(fork.dir)
    assert cli("sync", second.id, "--to", "probe").status == 0
    assert Seen().series("loss") == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 3)]
    assert len(Seen().of("train_batch_end")) == 1


def test_without_the_parents_journal_a_fork_begins_at_the_step(base):
    with begin(fork=base.states[2], dir="elsewhere") as fork:
        train(fork, 1, 2)
    recorded = trackhub.read(fork.dir)
    assert (recorded.series("loss"), recorded.forked_from) == ([(3, 2)], (base.id, 2))


def test_a_fork_has_the_values_that_led_to_its_state(base):
    with begin(resume=base.states[2]) as run:
        states = train(run, 4, 2)
        pickle.loads(pickle.dumps(run)).log({"late": 1}, step=3)
    with begin(fork=base.states[4]) as of_first, begin(fork=states[4]) as of_second:
        pass
    assert losses(of_first) == [1, 1, 1, 1]
    assert losses(of_second) == [1, 1, 2, 2]
    assert trackhub.read(of_second.id).series("late") == [(3, 1)]


def test_a_fork_has_the_axes_of_its_past():
    with begin() as parent:
        parent.define_axis("loss", "tokens")
        parent.step({"loss": 1.0, "tokens": 10})
        state = parent.state_dict()
        parent.step({"loss": 1.0, "tokens": 20})
        parent.define_axis("loss", "step")
    with begin(fork=state) as fork:
        pass
    assert trackhub.read(fork.id).axes == {"loss": "tokens"}


def test_a_fork_of_a_live_run_gets_nothing_that_comes_later():
    with begin() as run, begin(fork=train(run, 2, 1)[2]) as fork:
        run.log({"loss": 5}, step=1)
    assert losses(fork) == [1, 1]


def test_a_run_that_only_gives_steps_can_be_forked_and_resumed():
    with begin() as run:
        run.log({"loss": 1}, step=1)
        run.log({"loss": 1}, step=2)
        state = run.state_dict()
        run.log({"loss": 1}, step=3)
    for argument in ("fork", "resume"):
        with begin(**{argument: state}) as other:
            other.log({"loss": 2}, step=3)
        assert losses(other) == [1, 1, 2], argument


def test_the_children_of_a_fork_leave_those_of_its_parent_alone():
    with begin() as run, run.child("node") as child:
        childs_state, state = train(child, 3, 1)[1], run.state_dict()
    with begin(fork=state) as fork, fork.child("node", resume=childs_state) as forks_child:
        train(forks_child, 1, 2)
    assert (losses(child), losses(forks_child)) == ([1, 1, 1], [1, 2])


def test_a_fork_never_takes_the_id_of_another_run(base):
    begin(id="other").finish()
    for id, message in ((base.id, "an id of its own"), ("other", "another run has the id")):
        with pytest.raises(SetupError, match=message):
            begin(fork=base.states[2], id=id)
    with pytest.raises(SetupError, match="fork= is not a trackhub state"):
        begin(fork=base.id)


def test_a_fork_that_is_launched_again_under_its_id_starts_over_from_its_parent(base):
    for value in (2, 3):
        with begin(fork=base.states[2], id="finetune") as fork:
            train(fork, 2, value)
    assert losses(fork) == [1, 1, 3, 3]


def test_a_fork_with_no_epoch_left_says_so(warnings):
    with begin() as run:
        list(run.epochs(7))
        state = run.state_dict()
    with begin(resume=state) as run:
        assert (list(run.epochs(7)), warnings()) == ([], [])
    with begin(resume=state, id="other") as fork:
        assert list(fork.epochs(3)) == []
    [warning] = warnings()
    assert "epochs(3) has no epoch left" in warning
    assert "for 3 more, ask for 10" in warning


def test_a_delivery_can_go_on_from_anywhere_in_the_past(base, monkeypatch):
    monkeypatch.setattr(past, "_BYTES_BETWEEN_MARKS", 50)
    with begin(resume=base.states[2]) as run:
        states = train(run, 3, 2)
    with begin(fork=states[4]) as fork:
        pass
    folder = RunFolder(fork.dir)
    sizes = {past.SEGMENT: folder.segments()[1][past.SEGMENT]}

    def steps(entries):
        return [record.step for record, *_ in entries if record.body]

    entries = list(folder.read(sizes, {}, pytest.fail))
    assert steps(entries) == [1, 2, 3, 4]
    assert entries[-1][3] == sizes[past.SEGMENT]
    for number, (*_, end) in enumerate(entries, 1):
        assert steps(folder.read(sizes, {past.SEGMENT: end}, pytest.fail)) == steps(entries[number:])


def test_a_damaged_past_is_reported(base, warnings):
    with begin(fork=base.states[2]) as fork:
        train(fork, 1, 2)
    (fork.dir / "journal/past/index.json").write_bytes(b"[")
    assert losses(fork) == [2]
    assert "lacks its parent's scalars" in warnings()[0]
