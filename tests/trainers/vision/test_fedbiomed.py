"""The Fed-BioMed monitor, on real plans, and on a real researcher with two nodes on loopback."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tensorboard_store
import torch
from fedbiomed.node.history_monitor import HistoryMonitor
from fedbiomed_plans import TorchPlan, plan_of, samples
from pages import run_page
from pickles import finished_steps, load
from scripts import eventually, python
from state_files import saved_by
from which_run import check_which_run

import trackhub
from trackhub.callbacks import EarlyStopping, Limit, NanGuard
from trackhub.integrations.fedbiomed import TrackhubMonitor
from trackhub.testing import Recorder

ROOT = Path(__file__).parents[3]
LOSS = {"torch": "train/Loss", "sklearn": "train/Loss hinge"}
KINDS = pytest.mark.parametrize("kind", LOSS)


@pytest.fixture(autouse=True)
def _no_warnings(caplog):
    """A test that expects one clears it."""
    yield
    assert [each.getMessage() for each in caplog.get_records("call") if each.name == "trackhub"] == []


def tracked(**arguments):
    return TrackhubMonitor("project", **{"trackers": [], **arguments})


def runs():
    """By name, without the end of a node's id. The federation's own is "parent"."""
    found = [trackhub.read(each) for each in Path(".trackhub").glob("[!.]*/")]
    named = {"parent" if each.name[0].isdigit() else each.name.split("-")[0]: each for each in found}
    assert len(named) == len(found)
    return named


def steps(run, name="train/Loss"):
    return [step for step, _ in run.series(name)]


def values(run, name):
    return [value for _, value in run.series(name)]


def one_round(monitor, name, plan, **options):
    node = monitor.node(name, **options)
    plan.testing_routine(None, {}, node, before_train=True)
    node.train(plan)
    plan.testing_routine(None, {}, node, before_train=False)


def real_monitor(send):
    return HistoryMonitor("node", "north", "experiment", "researcher", lambda message: send(message.scalar))


@KINDS
@pytest.mark.parametrize(
    "arguments",
    [{"epochs": 2}, {"num_updates": 10}, {"num_updates": 14}, {"epochs": 3, "batch_maxnum": 5}],
    ids=str,
)
def test_the_step_is_the_true_count_of_updates(kind, arguments):
    plans = {name: plan_of(kind, size, log_interval=4, **arguments) for name, size in [("a", 26), ("b", 9)]}
    truth = {name: [] for name in plans}
    with tracked() as monitor:
        for _ in monitor.rounds(2):
            for name, plan in plans.items():

                def note(scalar, plan=plan, seen=truth[name]):
                    seen.append((len(plan.updates), sum(plan.updates), *scalar.metric.values()))

                plan.training_routine(monitor.node(name, forward_to=real_monitor(note)))
    for name, plan in plans.items():
        run = runs()[name]
        assert run.series(LOSS[kind]) == [(step, loss) for step, _, loss in truth[name]]
        assert run.series("samples/train") == [(step, count) for step, count, _ in truth[name]]
        assert run.series("epoch") == [(len(plan.updates) // 2, 0), (len(plan.updates), 1)]
    assert len(truth["a"]) < len(plans["a"].updates)


@pytest.mark.parametrize(
    "arguments", [{"epochs": 2}, {"num_updates": 3}, {"epochs": 1, "dry_run": True}], ids=str
)
def test_a_node_that_opens_the_run_for_each_routine_adds_to_it(arguments):
    plan = plan_of("torch", **arguments)
    for _ in range(2):
        with tracked(id="1") as monitor:
            for _ in range(2):
                plan.training_routine(monitor.node("a"))
    assert steps(runs()["a"]) == list(range(1, len(plan.updates) + 1))
    assert values(runs()["a"], "samples/train")[-1] == sum(plan.updates)


@KINDS
def test_the_nodes_own_monitor_gets_what_it_would_get_alone(kind):
    alone, forwarded = [], []
    plan, history = plan_of(kind, epochs=1), real_monitor(alone.append)
    plan.testing_routine(None, {}, history, before_train=True)
    plan.training_routine(history)
    plan.testing_routine(None, {}, history, before_train=False)
    with tracked() as monitor:
        one_round(monitor, "a", plan_of(kind, epochs=1), forward_to=real_monitor(forwarded.append))
    assert forwarded == alone and len(alone) == 13


@pytest.mark.parametrize(("kind", "rate"), [("torch", 0.1), ("sklearn", 0.05), ("declearn", 0.2)])
def test_a_plans_source_and_learning_rate_are_logged(kind, rate):
    plan = plan_of(kind, num_updates=1)
    if kind == "sklearn":
        plan.model().set_params(learning_rate="constant", eta0=rate)
    with tracked() as monitor:
        for _ in monitor.rounds(2):
            monitor.node("a").train(plan)
    assert runs()["a"].params["lr"] == rate
    [source] = runs()["parent"].artifacts
    assert f"class {type(plan).__name__}(" in source.path.read_text("utf-8")


def accuracy(plan, rows):
    features, labels = samples(len(plan.testing_data_loader.dataset), seed=1)
    if isinstance(plan, TorchPlan):
        predicted = plan.model()(torch.tensor(features).float()).argmax(1).numpy()
    else:
        predicted = plan.model().predict(features)
    return pytest.approx((predicted == labels)[rows].mean())


@KINDS
@pytest.mark.parametrize(("interval", "rows"), [(1, [*range(21)]), (3, [0, 1, 2, 3, 8, 9, 10, 11, 20])])
def test_validation_is_weighted_by_the_size_of_each_reported_batch(kind, interval, rows, caplog, warnings):
    plan = plan_of(kind, held_out=21, epochs=1, log_interval=interval)
    with tracked() as monitor:
        node = monitor.node("a")
        plan.testing_routine(None, {}, node, before_train=True)
        before = accuracy(plan, rows)
        node.train(plan)
        plan.testing_routine(None, {}, node, before_train=False)
    run, metric = runs()["a"], "right" if kind == "torch" else "ACCURACY"
    assert run.series(f"val/global/{metric}") == [(0, before)]
    assert run.series(f"val/local/{metric}") == [(7, accuracy(plan, rows))]
    assert run.series("samples/val_local") == [(7, len(rows))]
    assert ["Set log_interval=1" in each for each in warnings()] == [True] * (interval > 1)
    caplog.clear()


def test_a_federation_reaches_a_tracker():
    plans = {"a": plan_of("torch", epochs=1), "b": plan_of("torch", 8, held_out=5, epochs=1)}
    recorder = Recorder()
    with tracked(trackers={"tensorboard": {"inline": True}}, name="all", plugins=[recorder]) as monitor:
        for _ in monitor.rounds(2):
            for name, plan in plans.items():
                one_round(monitor, name, plan)
        for name, plan in plans.items():
            plan.testing_routine(None, {}, monitor.node(name), before_train=True)
    stored = {each.name: each for each in tensorboard_store.stored_runs(Path())}
    assert {name: each.status for name, each in stored.items()} == dict.fromkeys(
        ["all", "a", "b"], "finished"
    )
    whole, a, b = stored["all"], stored["a"], stored["b"]
    assert [step for step, _ in a.series["val/global/right"]] == [0, 7]
    assert [step for step, _ in b.series["val/local/right"]] == [2, 4]
    pairs = zip(a.series["val/local/right"], b.series["val/local/right"], strict=True)
    means = [pytest.approx((10 * first + 5 * second) / 15) for (_, first), (_, second) in pairs]
    assert whole.series["val/local/right"] == list(enumerate(means, 1))
    assert whole.summary["final/global/right"] == means[-1]
    assert a.summary["final/global/right"] == accuracy(plans["a"], slice(None))
    assert whole.series["nodes"] == [(1, 2), (2, 2)]
    assert {"training_plan": "TorchPlan", "training_args/epochs": 1}.items() <= a.params.items()
    events = [
        hook for hook in recorder.hooks if "epoch" in hook or hook in ("on_train_start", "on_train_end")
    ]
    assert events == ["on_train_start", *["on_train_epoch_start", "on_fit_epoch_end"] * 2, "on_train_end"]


@pytest.mark.parametrize(("error", "status"), [(ValueError, "failed"), (KeyboardInterrupt, "killed")])
def test_the_status_follows_the_error(error, status):
    with pytest.raises(error), tracked() as monitor:
        for _ in monitor.rounds(2):
            one_round(monitor, "a", plan_of("torch", epochs=1))
            raise error
    assert [each.status for each in runs().values()] == [status, status]


def test_the_users_run_stays_open_and_nodes_keep_their_runs():
    plan = plan_of("torch", epochs=1)
    with trackhub.start(trackers=[]) as run:
        monitor = TrackhubMonitor(run)
        for count in 1, 2:
            with monitor:
                for _ in monitor.rounds(count):
                    one_round(monitor, "a", plan)
        assert (runs()["parent"].status, runs()["a"].status) == ("running", "finished")
    assert (steps(runs()["parent"]), steps(runs()["a"])) == ([1, 2], list(range(1, 15)))


def test_it_must_be_open():
    with pytest.raises(trackhub.SetupError, match="with block"):
        tracked().node("a")


@KINDS
def test_a_nodes_stop_ends_its_routine_and_no_other(kind):
    stopped, other = plan_of(kind, epochs=50), plan_of(kind, epochs=2)
    with tracked() as monitor:
        for _ in range(2):
            counts = [
                monitor.node("a", plugins=[Limit(steps=9)]).train(stopped),
                monitor.node("b").train(other),
            ]
            assert counts in ([34, 52], [0, 52])
    assert (len(stopped.updates), len(other.updates)) == (9, 28)
    assert runs()["a"].status == "finished" and "9 steps" in runs()["a"].summary["stop_reason"]
    assert not getattr(stopped.model(), "verbose", 0)


def test_the_federations_stop_ends_the_routine_and_the_rounds():
    plan = plan_of("torch", epochs=50)
    with tracked() as monitor:
        stopper = real_monitor(lambda scalar: scalar.iteration == 3 and monitor.run.request_stop())
        for _ in monitor.rounds(5):
            monitor.node("a", forward_to=stopper).train(plan)
    assert (len(plan.updates), steps(runs()["parent"])) == (3, [1])


def test_callbacks_judge_the_rounds(caplog):
    plan = plan_of("torch", epochs=1)
    with tracked(plugins=[EarlyStopping("train/Loss", mode="max", patience=2)]) as monitor:
        assert len([one_round(monitor, "a", plan) for _ in monitor.rounds(9)]) == 3
    plan.model().weight.data.fill_(math.nan)
    with tracked(plugins=[NanGuard()]) as monitor:
        assert len([one_round(monitor, "a", plan) for _ in monitor.rounds(9)]) == 1
    caplog.clear()


def test_a_resume_leaves_out_the_round_that_broke_off():
    plan = plan_of("torch", epochs=1)
    with pytest.raises(ValueError), tracked() as monitor:
        for number in monitor.rounds(3):
            one_round(monitor, "a", plan)
            if number == 1:
                one_round(monitor, "late", plan)
                raise ValueError
            saved = json.dumps(monitor.state_dict())
    with tracked(resume=json.loads(saved)) as monitor:
        for _ in monitor.rounds(3):
            one_round(monitor, "a", plan)
            one_round(monitor, "late", plan)
    found = runs()
    assert steps(found["parent"]) == [1, 2, 3]
    assert (steps(found["a"]), steps(found["late"])) == (list(range(1, 22)), list(range(1, 15)))
    assert steps(found["a"], "val/global/right") == [0, 7, 14]
    assert steps(found["late"], "val/global/right") == [0, 7]
    assert found["a"].series("samples/train")[-1] == (21, 78)
    assert {each.status for each in found.values()} == {"finished"}


def test_rounds_under_an_id_alone_start_over():
    for rounds in 2, 1:
        with tracked(id="1") as monitor:
            for _ in monitor.rounds(rounds):
                one_round(monitor, "a", plan_of("torch", epochs=1))
    found = runs()
    assert (steps(found["parent"]), steps(found["a"])) == ([1], list(range(1, 8)))
    assert values(found["a"], "samples/train")[-1] == 26


def test_the_example_and_its_resume_in_a_new_process(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    example = ROOT / "examples/trainers/train_fedbiomed.py"
    python(example)
    with TrackhubMonitor(resume=torch.load("federation.pt")["monitor"]) as monitor:
        for _ in monitor.rounds(4):
            monitor.node("north").train(plan_of("torch", epochs=1))
    stored = {each.name: each for each in tensorboard_store.stored_runs(Path())}
    assert [each.status for each in stored.values()] == ["finished"] * 3
    north = [step for step, _ in stored["north"].series["train/Loss"]]
    assert north == sorted(set(north)) and north[-8:] == list(range(90, 98))
    whole = stored[monitor.run.name]
    assert whole.series["nodes"] == [(1, 2), (2, 2), (3, 2), (4, 1)]
    assert whole.series["val/global/ACCURACY"][-1][1] > 0.8


@pytest.fixture(scope="module")
def new_experiment(tmp_path_factory):
    """The nodes hold 30 and 15 samples to train on, in 6 and 3 batches."""
    folder = tmp_path_factory.mktemp("federation")
    with socket.socket() as probe, pytest.MonkeyPatch.context() as patch:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
        probe.close()
        patch.chdir(folder)
        patch.setenv("PYTHONPATH", str(ROOT / "tests/support"))
        patch.setenv("FBM_RESEARCHER_COMPONENT_ROOT", str(folder / "researcher"))
        for side in "SERVER", "RESEARCHER":
            patch.setenv(f"FBM_{side}_PORT", port)
        for variable in "FBM_SERVER_HOST", "FBM_RESEARCHER_IP":
            patch.setenv(variable, "localhost")
        with subprocess.Popen([sys.executable, "-m", "fedbiomed_nodes"], start_new_session=True) as nodes:
            try:
                from fedbiomed.researcher.config import config
                from fedbiomed.researcher.federated_workflows import Experiment
                from fedbiomed.researcher.requests import Requests

                eventually(lambda: len(Requests(config=config).search(["tiny"])) == 2)
                arguments = {
                    "epochs": 2,
                    "log_interval": 4,
                    "loader_args": {"batch_size": 5},
                    "test_ratio": 0.25,
                    "test_on_global_updates": True,
                    "test_on_local_updates": True,
                }
                yield lambda **options: Experiment(
                    tags=["tiny"], training_plan_class=TorchPlan, training_args=arguments, **options
                )
            finally:
                os.killpg(nodes.pid, signal.SIGKILL)


def test_a_researchers_experiment(new_experiment):
    experiment = new_experiment(round_limit=2)
    tracked().attach(experiment)
    assert experiment.run() == 2
    found = runs()
    assert [each.status for each in found.values()] == ["finished"] * 3
    for name, updates in ("north", 12), ("south", 6):
        run = found[name]
        own = experiment.monitor()._metric_store[run.params["node_id"]]
        reported = [value for each in own["training"]["Loss"].values() for value in each["values"]]
        assert values(run, "train/Loss") == reported
        assert run.series("samples/train")[-1] == (2 * updates, 10 * updates)
        assert steps(run, "val/global/right") == [0, updates]
        assert steps(run, "val/local/right") == [updates, 2 * updates]
        assert run.summary["final/global/right"] == own["testing_global_updates"]["right"][3]["values"][0]
    parent = found["parent"]
    assert steps(parent, "val/local/right") == [1, 2] and "final/global/right" in parent.summary
    assert (parent.params["aggregator"], parent.params["training_args"]["epochs"]) == ("FedAverage", 2)
    assert parent.params["lr"] == 0.1
    source, model = sorted(parent.artifacts, key=lambda each: each.type)
    assert source.path.read_text("utf-8") == experiment.training_plan().source()
    assert torch.equal(torch.load(model.path)["weight"], experiment.training_plan().model().weight)


def test_an_experiment_stops_and_goes_on_from_a_breakpoint(new_experiment):
    experiment = new_experiment(round_limit=3, save_breakpoints=True)
    tracked(plugins=[Limit(steps=2)]).attach(experiment)
    assert (experiment.run(), experiment.round_current()) == (2, 2)
    assert "2 steps" in runs()["parent"].summary["stop_reason"]
    loaded = type(experiment).load_breakpoint(f"{experiment.experimentation_path()}/breakpoint_0000")
    tracked().attach(loaded)
    assert loaded.run(2) == 2
    found = runs()
    assert steps(found["parent"]) == [1, 2, 3]
    assert steps(found["north"], "val/global/right") == [0, 12, 24]
    assert steps(found["north"]) == [12 * done + each for done in range(3) for each in (1, 4, 6, 7, 8, 12)]


@pytest.mark.parametrize(("error", "status"), [(ValueError, "failed"), (KeyboardInterrupt, "killed")])
def test_an_experiment_that_broke_off_is_run_again(new_experiment, monkeypatch, error, status):
    def fail(*args, **kwargs):
        raise error

    experiment = new_experiment(round_limit=2)
    monitor = tracked(checkpoints=False).attach(experiment)
    experiment.run_once()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(experiment.aggregator(), "aggregate", fail)
        experiment.run()
    assert [each.status for each in runs().values()] == [status] * 3
    with monitor:
        experiment.run()
        monitor.run.log_summary({"test/right": 1.0})
    found = runs()
    assert found["parent"].status == "finished"
    assert {each.name for each in found["parent"].artifacts} == {"TorchPlan.py"}
    assert (steps(found["parent"]), steps(found["south"], "val/local/right")) == ([1, 2], [6, 12])
    assert steps(found["south"], "val/global/right") == [0, 6]


def test_a_fault_of_the_adapters_does_not_end_a_routine(monkeypatch, caplog, warnings):
    monkeypatch.setattr("trackhub.integrations.fedbiomed._node.Node.add_validation", lambda *_, **__: 1 / 0)
    with TrackhubMonitor(project="p", trackers=[]) as monitor:
        one_round(monitor, "a", plan_of("torch", num_updates=2))
    [warning] = warnings()
    assert (monitor.run.project, steps(runs()["a"])) == ("p", [1, 2]) and "ZeroDivisionError" in warning
    with pytest.raises(ZeroDivisionError), tracked(strict=True) as monitor:
        one_round(monitor, "a", plan_of("torch", num_updates=2))
    caplog.clear()


def test_the_page(new_experiment, monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "none")
    plans = {"a": plan_of("torch", num_updates=1)}
    run_page("fedbiomed.md", experiment=new_experiment(round_limit=1), plans=plans, saved=None)
    found = {each.name.split("-")[0]: each for each in map(trackhub.read, Path(".trackhub").glob("[!.]*/"))}
    assert steps(found["a"]) == list(range(1, 11)) and steps(found["south"])[-1] == 6


def hide(experiment, name, monkeypatch):
    """The experiment keeps its method, but not in the class, where the adapter looks."""
    setattr(experiment, name, getattr(experiment, name))
    for kind in type(experiment).__mro__:
        if name in vars(kind):
            monkeypatch.delattr(kind, name)


@pytest.mark.parametrize(("name", "logged"), [("run", [1]), ("run_once", []), ("__wrapped__", [1])])
def test_a_round_is_trained_without(name, logged, new_experiment, monkeypatch, caplog, warnings):
    experiment = new_experiment(round_limit=1)
    if name == "__wrapped__":
        monkeypatch.delattr(type(experiment).run_once, name)
    else:
        hide(experiment, name, monkeypatch)
    tracked().attach(experiment)
    assert experiment.run() == 1
    parent = runs()["parent"]
    assert (parent.status, steps(parent) if parent.series_names else []) == ("finished", logged)
    [warning] = warnings()
    assert f".{name}," in warning and "fedbiomed 6." in warning
    caplog.clear()


def test_each_missing_internal_costs_one_warning(new_experiment, monkeypatch, caplog, warnings):
    experiment = new_experiment(round_limit=1)
    for name in "breakpoint", "commit_experiment_history":
        hide(experiment, name, monkeypatch)
    monkeypatch.delattr("fedbiomed.researcher.federated_workflows._federated_workflow.exp_exceptions")
    tracked().attach(experiment)
    assert experiment.run() == 1
    assert (runs()["parent"].status, steps(runs()["parent"])) == ("finished", [1])
    for name, warning in zip(("commit_experiment", "breakpoint", "exp_exceptions"), warnings(), strict=True):
        assert name in warning and "fedbiomed 6." in warning
    caplog.clear()


def test_a_state_file_of_format_1_is_read():
    saved = json.loads((saved_by("fedbiomed") / "trackhub-state.json").read_bytes())
    with tracked(resume=saved) as monitor:
        node = monitor.node("NODE_27a88921-90b0-499a-aacb-5fffb52e7fdb").run
        assert (monitor.run.id, next(monitor.rounds(3))) == ("3e75b6330ac8", 1)
        assert (node.id, node.global_step) == ("2df78b195503", 12)


@pytest.mark.parametrize(
    ("name", "updates"),
    [("fedbiomed-fresh", [1, 2, 3]), ("fedbiomed-trained", [4, 5, 6]), ("2/fedbiomed-trained", [4, 5, 6])],
)
def test_a_released_pickle_trains(name, updates):
    done = int(name.endswith("trained"))
    with load(name) as monitor:
        for _ in monitor.rounds(done + 1):
            monitor.node("a").train(plan_of("torch", num_updates=3))
    assert finished_steps(name, monitor, "epoch") == [done + 1]
    assert steps(runs()["a"]) == updates


def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    def job(**arguments):
        Path("saved").mkdir(exist_ok=True)
        file = Path("saved/monitor.json")
        with tracked(resume=json.loads(file.read_bytes()) if file.exists() else None, **arguments) as monitor:
            for _ in monitor.rounds(12):
                monitor.node("a").train(plan_of("torch", num_updates=1))
                file.write_text(json.dumps(monitor.state_dict()), encoding="utf-8")

    check_which_run(job, "train/Loss")
    nodes = [each for each in map(trackhub.read, Path(".trackhub").glob("[!.]*/")) if each.name == "a"]
    assert [steps(each) for each in nodes] == [list(range(1, 13))] * 3
