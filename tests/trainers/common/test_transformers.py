"""The Transformers adapter, on a real Trainer."""

import copy
import json
import math
import os
import shutil
import sys
from pathlib import Path

import dvclive_store
import pytest
import tensorboard_store
import torch
import transformers
from any_adapter import break_, check_version_warning, check_what_passes_the_guard, from_yaml
from internals import rename
from pages import run_page
from pickles import finished_steps, load
from scripts import python, script, two_ranks
from transformers import BertForSequenceClassification, EarlyStoppingCallback, TrainerCallback
from transformers_tiny import SAMPLES, After, crash_after, history, model, trainer
from which_run import check_which_run

import trackhub
from trackhub.callbacks import EarlyStopping, Limit, NanGuard
from trackhub.integrations.transformers import TrackhubCallback, _models, _reports
from trackhub.testing import Recorder

ROOT = Path(__file__).parents[3]
SAVING = {"save_strategy": "steps", "save_steps": 3}
# The loss falls, so with this ranking the first checkpoint stays the best.
FIRST_IS_BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_strategy": "steps",
    "save_steps": 2,
    "metric_for_best_model": "loss",
    "greater_is_better": True,
    "load_best_model_at_end": True,
}


@pytest.fixture(autouse=True)
def _children_find_the_model(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # Transformers 4.46 cannot otherwise load its own checkpoints with this PyTorch.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


def own(*plugins, **options):
    return TrackhubCallback("project", trackers=[], plugins=plugins, **options)


def steps(run, name):
    return [step for step, _ in trackhub.read(run.id).series(name)]


def checkpoints():
    return sorted(int(path.name.split("-")[1]) for path in Path("output").glob("checkpoint-*"))


def models(run):
    """The checkpoints by their slot, and the final model by its name and alias."""
    artifacts = [each for each in trackhub.read(run.id).artifacts if each.type == "model" and each.aliases]
    return {each.slot or f"{each.name}@{each.aliases[0]}": each for each in artifacts}


def holds(artifact, network):
    loaded = BertForSequenceClassification.from_pretrained(artifact.path)
    return torch.equal(loaded.classifier.weight, network.classifier.weight)


@pytest.mark.essential
def test_a_tracker_holds_the_trainers_history(warnings):
    callback = TrackhubCallback("project", trackers={"dvclive": {"inline": True}})
    assert callback.run is None
    training = trainer(
        callback,
        run_name="first",
        hub_token="FAKE123",
        logging_steps=2,
        save_total_limit=1,
        include_num_input_tokens_seen="all",
        **FIRST_IS_BEST,
    )
    result = training.train()
    (stored,) = dvclive_store.stored_runs(".")
    assert (stored.name, stored.status, warnings()) == ("first", "finished", [])
    names = {"loss": "train/loss", "grad_norm": "train/grad_norm", "learning_rate": "lr"}
    for key, name in (names | {"eval_loss": "eval/loss", "eval_accuracy": "eval/accuracy"}).items():
        assert stored.series[name] == history(training, key)
    assert stored.series["train/epoch"] == [(2, 0.5), (4, 1.0), (6, 1.5), (8, 2.0)]
    assert stored.series["train/num_input_tokens_seen"] == [(2, 64), (4, 128), (6, 192), (8, 256)]
    logs = [each for each in training.state.log_history if {"loss", "train_tokens_per_second"} <= each.keys()]
    speeds = [(each["step"], each["train_tokens_per_second"]) for each in logs]  # Transformers 4.46 has none.
    assert stored.series.get("train/tokens_per_second", []) == speeds
    assert not [name for name in stored.series if name.startswith("eval/train")]
    assert stored.series["epoch"] == [(4, 0), (8, 1)]
    assert (stored.params["gradient_accumulation_steps"], stored.params["model_config/hidden_size"]) == (2, 8)
    assert stored.params["parameters/total"] == training.model.num_parameters()

    recorded, state = trackhub.read(callback.run.id), training.state
    assert recorded.summary["train/runtime"] == result.metrics["train_runtime"]
    assert recorded.summary["train/mean_loss"] == result.training_loss
    assert recorded.summary["best/eval/loss"] == state.best_metric
    assert recorded.summary["best_step/eval/loss"] == 2 and state.best_model_checkpoint.endswith("-2")
    assert stored.files.keys() == {"config.json", "model.safetensors"}
    logged = models(callback.run)
    assert {key: each.step for key, each in logged.items()} == {"best": 2, "last": 8, "model@best": 2}
    assert [holds(each, training.model) for each in logged.values()].count(True) == 2
    assert not holds(logged["last"], training.model)

    assert stored.params["hub_token"] == "***"
    files = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "output"]
    assert not [path for path in files if b"FAKE123" in path.read_bytes()]


@pytest.mark.essential
def test_an_epoch_ends_after_its_evaluations_and_training_is_unchanged(warnings):
    recorder = Recorder()
    callback = own(recorder)
    options = {"eval_strategy": "epoch", "eval_dataset": {"a": SAMPLES[:4], "b": SAMPLES[4:8]}}
    training = trainer(callback, **options)
    training.train()
    lifecycle = [hook for hook in recorder.hooks if "train" in hook or "epoch" in hook]
    epoch = ["on_train_epoch_start", *["on_train_batch_end"] * 4, "on_fit_epoch_end"]
    assert lifecycle[1:] == ["on_pretrain_routine_end", "on_train_start", *epoch, *epoch, "on_train_end"]
    ends = [call.arguments for call in recorder.calls if call.hook == "on_fit_epoch_end"]
    assert [(end["step"], end["metrics"]["eval/b_loss"]) for end in ends] == history(training, "eval_b_loss")
    assert callback.run.extras == {"model": training.model, "trainer": training}
    assert warnings() == []
    plain = trainer(**options)
    plain.train()
    assert history(plain, "loss") == history(training, "loss")


@pytest.mark.essential
def test_evaluations_outside_training_go_to_the_summary(warnings):
    callback = own()
    training = trainer(callback, eval_strategy="epoch")
    before = training.evaluate()
    assert trackhub.read(callback.run.id).summary["eval/loss"] == before["eval_loss"]
    training.train()
    curve = [(0, before["eval_loss"]), *history(training, "eval_loss")]
    assert trackhub.read(callback.run.id).summary["eval/loss"] == curve[-1][1]
    after, predicted = training.evaluate(SAMPLES[8:]), training.predict(SAMPLES)
    recorded = trackhub.read(callback.run.id)
    assert recorded.series("eval/loss") == curve and "test/loss" not in recorded.series_names
    assert recorded.summary["eval/loss"] == after["eval_loss"]
    assert recorded.summary["test/accuracy"] == predicted.metrics["test_accuracy"]
    assert (recorded.status, len(list(Path(".trackhub").glob("*/"))), warnings()) == ("finished", 1, [])


@pytest.mark.essential
@pytest.mark.parametrize("comes_first", [True, False])
@pytest.mark.parametrize("strategy", ["epoch", "steps"])
def test_a_callbacks_evaluation_of_the_training_set_is_a_curve_of_its_own(strategy, comes_first, warnings):
    class OnTheTrainingSet(TrainerCallback):
        def on_step_end(self, args, state, control, **objects):
            if control.should_evaluate:
                before = copy.copy(control)
                scores = training.evaluate(SAMPLES, metric_key_prefix="train")
                curve.append((state.global_step, scores["train_loss"]))
                return before

        on_epoch_end = on_step_end

    curve, recorder = [], Recorder()
    callbacks = [callback := own(recorder), OnTheTrainingSet()]
    training = trainer(*callbacks[:: -1 if comes_first else 1], eval_strategy=strategy, eval_steps=4)
    result = training.train()
    recorded = trackhub.read(callback.run.id)
    assert recorded.series("eval/train_loss") == curve and [step for step, _ in curve] == [4, 8]
    assert recorded.series("train/loss") == history(training, "loss")
    assert recorder.hooks.count("on_train_batch_end") == 8
    ends = [call.arguments for call in recorder.calls if call.hook == "on_fit_epoch_end"]
    assert [(end["step"], end["metrics"]["eval/loss"]) for end in ends] == history(training, "eval_loss")
    after = training.evaluate(SAMPLES, metric_key_prefix="train")
    summary = trackhub.read(callback.run.id).summary
    assert (summary["eval/train_loss"], summary["train/mean_loss"]) == (
        after["train_loss"],
        result.training_loss,
    )
    assert (summary["train/runtime"], warnings()) == (result.metrics["train_runtime"], [])


@pytest.mark.essential
def test_what_is_logged_within_a_final_evaluation_is_in_the_summary(warnings):
    def compute_metrics(prediction):
        count = len(prediction.label_ids)
        callback.run.log_summary({f"direct_{count}": 1.0})
        training.log({f"inner_{count}": 2.0})
        return {}

    class AtTheEnd(TrainerCallback):
        def on_train_end(self, *arguments, **objects):
            training.evaluate(SAMPLES[:4])

        def on_evaluate(self, *arguments, metrics, **objects):
            callback.run.log_summary({"in_callback": metrics["eval_loss"]})

    callback = own()
    training = trainer(AtTheEnd(), callback, num_train_epochs=1)
    training.compute_metrics = compute_metrics
    training.train()
    training.evaluate()
    training.predict(SAMPLES)
    recorded = trackhub.read(callback.run.id)
    for count in (4, 8, 32):
        assert (recorded.summary[f"direct_{count}"], recorded.summary[f"inner_{count}"]) == (1, 2)
    assert recorded.summary["in_callback"] == training.state.log_history[-2]["eval_loss"]
    assert "eval/loss" not in recorded.series_names and (recorded.status, warnings()) == ("finished", [])


@pytest.mark.essential
def test_the_best_model_survives_a_crash_and_is_always_the_trainers(warnings):
    inline = {"tensorboard": {"inline": True}}
    with pytest.raises(RuntimeError), trackhub.start("project", trackers=inline) as run:
        trainer(TrackhubCallback(run), crash_after(5), **FIRST_IS_BEST).train()
    (stored,) = tensorboard_store.stored_runs(".")
    saved = [Path(f"output/checkpoint-{step}/model.safetensors").read_bytes() for step in (2, 4)]
    assert (stored.status, sorted(stored.files["model.safetensors"])) == ("failed", sorted(saved))
    assert {key: each.step for key, each in models(run).items()} == {"best": 2, "last": 4}

    training = trainer(own(), **FIRST_IS_BEST)
    training.train(resume_from_checkpoint=True)
    assert {key: each.step for key, each in models(run).items()} == {"best": 2, "last": 8, "model@best": 2}

    first_score = training.state.best_metric
    training.args.output_dir = "second"
    training.train()
    logged, summary = models(run), trackhub.read(run.id).summary
    assert summary["best/eval/loss"] == training.state.best_metric < first_score
    assert summary["best_step/eval/loss"] == logged["best"].step == logged["model@best"].step > 8
    assert holds(logged["best"], training.model) and holds(logged["model@best"], training.model)
    assert warnings() == []


def test_a_second_training_adds_to_the_run_and_a_new_callback_does_not():
    callback, other = own(), own()
    for each in (callback, callback, other):
        trainer(each, num_train_epochs=1, **SAVING).train()
    assert steps(callback.run, "train/loss") == [*range(1, 9)]
    assert trackhub.read(callback.run.id).series("epoch") == [(4, 0), (8, 1)]
    assert steps(other.run, "train/loss") == [1, 2, 3, 4]


@pytest.mark.parametrize(("checkpoints", "aliases"), [(True, [("last",)]), (False, [])])
def test_the_users_run_stays_open(checkpoints, aliases):
    with trackhub.start(trackers=[]) as run:
        training = trainer(TrackhubCallback(run, checkpoints=checkpoints), num_train_epochs=1, **SAVING)
        training.train()
        training.evaluate()
        assert trackhub.read(run.id).status == "running"
    assert [artifact.aliases for artifact in trackhub.read(run.id).artifacts] == aliases


@pytest.mark.parametrize(
    "options",
    [
        SAVING,
        {"save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps", "eval_on_start": True},
        {"save_strategy": "epoch", "eval_strategy": "epoch", "restore_callback_states_from_checkpoint": True},
    ],
    ids=["in an epoch", "at an epoch's last step", "after an epoch"],
)
@pytest.mark.essential
def test_a_resumed_training_continues_the_run(options, warnings):
    with pytest.raises(RuntimeError), trackhub.start("project", trackers=[]) as first:
        trainer(TrackhubCallback(first), crash_after(5), **options).train()
    callback = own()
    training = trainer(callback, **options)
    training.train(resume_from_checkpoint=True)
    recorded = trackhub.read(first.id)
    assert (callback.run.id, recorded.status, warnings()) == (first.id, "finished", [])
    assert recorded.series("train/loss") == history(training, "loss")
    assert steps(first, "train/loss") == [*range(1, 9)]
    assert recorded.series("epoch") == [(4, 0), (8, 1)]
    if "eval_strategy" in options:
        assert recorded.series("eval/loss") == sorted(dict(history(training, "eval_loss")).items())


@pytest.mark.parametrize(("step", "epochs_done"), [(2, 0), (4, 1), (5, 1)])
@pytest.mark.essential
def test_a_state_that_is_saved_without_notice_is_up_to_date(step, epochs_done):
    def saved():
        state = json.loads(Path("output/trainer_state.json").read_text(encoding="utf-8"))
        return state["stateful_callbacks"]["trackhub"]

    copies = []
    save = After(step, lambda _: (copies.append(copy.deepcopy(training.state)), training.save_state()))
    training = trainer(own(), save)
    training.train()
    assert (saved()["clock"]["step"], saved()["clock"]["epochs_begun"]) == (step, epochs_done)
    assert saved()["latest"]["train/loss"] == history(training, "loss")[step - 1][1]
    assert copies[0].stateful_callbacks["trackhub"] == saved()
    training.save_state()
    assert (saved()["clock"]["step"], saved()["clock"]["epochs_begun"]) == (8, 2)


def test_a_checkpoint_from_before_trackhub_begins_a_run_at_its_step():
    trainer(**SAVING).train()
    callback = own()
    trainer(callback, **SAVING).train(resume_from_checkpoint="output/checkpoint-6")
    assert steps(callback.run, "train/loss") == [7, 8]
    assert trackhub.read(callback.run.id).series("epoch") == [(8, 1)]


@pytest.mark.parametrize(("error", "status"), [("RuntimeError", "failed"), ("KeyboardInterrupt", "killed")])
def test_a_job_that_dies_has_that_status_and_goes_on_in_another_process(error, status):
    script(
        f"""
        from transformers_tiny import crash_after, trainer
        from trackhub.integrations.transformers import TrackhubCallback

        trainer(TrackhubCallback(trackers=[], name="job"), crash_after(5, {error}), **{SAVING}).train()
        """,
        status=None,
    )
    assert trackhub.read("job").status == status
    training = trainer(TrackhubCallback(trackers=[]), **SAVING)
    training.train(resume_from_checkpoint=True)
    assert trackhub.read("job").series("train/loss") == history(training, "loss")


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
@pytest.mark.essential
def test_a_stop_comes_in_the_epoch_with_a_checkpoint_to_go_on_from(strategy):
    callback = own(Limit(steps=2))
    trainer(callback, save_strategy=strategy).train()
    assert (steps(callback.run, "train/loss"), checkpoints()) == ([1, 2], [2])
    assert "stop_reason" in trackhub.read(callback.run.id).summary
    trainer(own(), save_strategy=strategy).train(resume_from_checkpoint=True)
    assert steps(callback.run, "train/loss") == [*range(1, 9)]
    assert trackhub.read(callback.run.id).series("epoch")[-2:] == [(4, 0), (8, 1)]


def test_early_stopping_stops_at_the_epochs_end_and_keeps_its_count_over_a_resume():
    def stopper():
        return own(EarlyStopping("eval/loss", mode="min", patience=2, min_delta=10))

    options = {"num_train_epochs": 9, "eval_strategy": "epoch", "save_strategy": "epoch"}
    trainer(stopper(), **options).train()
    assert checkpoints() == [4, 8, 12]
    shutil.rmtree("output/checkpoint-12")
    assert trainer(stopper(), **options).train(resume_from_checkpoint=True).global_step == 12


def test_the_trainers_own_early_stopping_finishes_the_run():
    callback = own()
    options = {"eval_strategy": "steps", "metric_for_best_model": "loss"}
    trainer(callback, EarlyStoppingCallback(2, 10), **options).train()
    assert (steps(callback.run, "eval/loss"), trackhub.read(callback.run.id).status) == (
        [1, 2, 3],
        "finished",
    )


@pytest.mark.parametrize(("options", "kept"), [(SAVING, 3), ({"save_strategy": "epoch"}, 4)])
def test_weights_that_stopped_the_training_replace_no_checkpoint(options, kept):
    callback = own(NanGuard())
    poison = After(5, lambda model: model.classifier.bias.data.fill_(math.nan))
    training = trainer(callback, poison, logging_nan_inf_filter=False, save_total_limit=1, **options)
    assert (training.train().global_step, checkpoints()) == (6, [kept])
    assert trackhub.read(callback.run.id).artifacts[0].metadata == {"checkpoint": f"checkpoint-{kept}"}


def test_a_checkpoint_that_is_gone_costs_a_warning(warnings):
    callback = own(Limit(steps=4))
    training = trainer(callback, **SAVING)
    training.pop_callback(callback)
    remover = type("Remover", (After,), {"on_train_end": lambda *_, **__: shutil.rmtree("output")})
    for each in (remover(None, None), callback):
        training.add_callback(each)
    training.train()
    assert trackhub.read(callback.run.id).status == "finished"
    assert ["checkpoint-4 is not logged" in warning for warning in warnings()] == [True]


def test_without_the_trainer_on_the_stack_the_curves_remain(monkeypatch, warnings):
    rename(monkeypatch, transformers.Trainer.train, "train")
    training = trainer(callback := own(), eval_strategy="epoch")
    training.train()
    assert trackhub.read(callback.run.id).series("eval/loss") == history(training, "eval_loss")
    (warning,) = warnings()
    assert f"transformers {transformers.__version__}" in warning and 'extras["trainer"]' in warning


def test_the_adapters_own_faults_cost_warnings_and_a_stop_still_arrives(monkeypatch, warnings):
    def train(plugins=(), **options):
        training = trainer(callback := own(Limit(steps=3), *plugins, **options), **FIRST_IS_BEST)
        training.train()
        return callback.run

    break_(monkeypatch, _reports, "log_params")
    break_(monkeypatch, _models, "_model_files")
    run = train()
    assert (steps(run, "train/loss"), trackhub.read(run.id).status) == ([1, 2, 3], "finished")
    assert ["ZeroDivisionError" in warning for warning in warnings()] == [True]
    check_what_passes_the_guard(train)


def test_an_unsupported_release_costs_one_warning(monkeypatch, warnings):
    check_version_warning(monkeypatch, warnings, sys.modules["transformers"], TrackhubCallback)


def test_an_adapter_from_yaml_trains():
    trainer(callback := from_yaml(TrackhubCallback), max_steps=1).train()
    assert (callback.run.project, callback.run.tags, steps(callback.run, "train/loss")) == (
        "yaml",
        ("a",),
        [1],
    )


@pytest.mark.essential
def test_the_page(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "tensorboard")
    plain = trainer(max_steps=2)
    page = run_page("transformers.md", model=plain.model, args=plain.args, data=SAMPLES)
    (stored,) = tensorboard_store.stored_runs(".")
    assert dict(stored.series["train/loss"]) == pytest.approx(dict(history(page["trainer"], "loss")))
    assert (stored.status, len(stored.series["train/loss"])) == ("finished", 2)


def test_each_trial_of_a_search_is_a_child_run():
    with trackhub.start("search", trackers=[]) as run:
        training = trainer(TrackhubCallback(run), model_init=model, num_train_epochs=1)
        best = training.hyperparameter_search(
            hp_space=lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.001, 0.1)},
            compute_objective=lambda metrics: metrics["eval_loss"],
            backend="optuna",
            n_trials=2,
        )
    trials = [trackhub.read(f"trial-{number}") for number in range(2)]
    assert [(trial.status, len(trial.series("train/loss"))) for trial in trials] == [("finished", 4)] * 2
    winner = trials[int(best.run_id)]
    assert winner.summary["eval/loss"] == best.objective
    assert winner.params["learning_rate"] == best.hyperparameters["learning_rate"]


def test_two_ranks_give_one_run_and_stop_together_within_the_epoch():
    two_ranks(
        """
        import json
        from transformers_tiny import After, history, trainer
        from trackhub.integrations.transformers import TrackhubCallback

        rank = os.environ["RANK"]
        callback = TrackhubCallback(trackers={"tensorboard": {"inline": True}})
        asker = After(3, lambda model: rank == "1" and callback.run.request_stop("rank 1 is done"))
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
        training = trainer(callback, asker, ddp_backend="gloo", save_strategy="steps", **options)
        training.train()
        training.evaluate()
        with open(f"rank-{rank}.json", "w") as file:
            json.dump([training.state.max_steps, history(training, "loss")], file)

        # Rank 0 hears of the lost connection before rank 1 has said why.
        def crash(model):
            if rank == "1":
                raise ValueError("the shard is damaged")

        callback = TrackhubCallback(trackers=[], name="crash", dir="other")
        training = trainer(callback, After(2, crash), ddp_backend="gloo", save_strategy="no", **options)
        try:
            training.train()
        finally:
            training.end()
    """,
        [1, 1],
    )
    crash = trackhub.read("crash", dir="other")
    assert crash.status == "failed"
    assert crash.error.startswith("Rank 1 failed first:")
    assert "ValueError: the shard is damaged" in crash.error
    first, second = (json.loads(Path(f"rank-{rank}.json").read_bytes()) for rank in "01")
    (stored,) = tensorboard_store.stored_runs(".")
    assert first == second and (first[0], len(first[1]), checkpoints()) == (16, 10, [10])
    assert dict(stored.series["train/loss"]) == pytest.approx(dict(first[1]))
    assert (stored.status, stored.summary["stop_reason"]) == ("finished", "rank 1 is done")
    assert "eval/loss" in stored.summary


def test_the_example_reaches_a_tracker_through_its_worker():
    done = python(
        ROOT / "examples/trainers/train_transformers.py", env=os.environ | {"TRACKHUB_TRACKERS": "dvclive"}
    )
    (stored,) = dvclive_store.stored_runs(".")
    assert stored.status == "finished", done.stderr
    assert [step for step, _ in stored.series["eval/accuracy"]] == [16, 32, 48]
    assert "test/accuracy" in stored.summary and "model.safetensors" in stored.files


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("transformers-fresh", [1, 2, 3, 4]),
        ("transformers-trained", [5, 6, 7, 8]),
        ("2/transformers-trained", [5, 6, 7, 8]),
    ],
)
def test_a_released_pickle_trains(name, expected):
    trainer(adapter := load(name), num_train_epochs=1).train()
    assert finished_steps(name, adapter, "train/loss", seed=42) == expected


@pytest.mark.essential
def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    def job(**arguments):
        training = trainer(TrackhubCallback(**arguments), max_steps=12, save_strategy="steps", save_steps=1)
        training.train(resume_from_checkpoint=bool(checkpoints()) or None)

    check_which_run(job, "train/loss", folder="output")


@pytest.mark.essential
@pytest.mark.parametrize("run_name", ["low-lr", None])
def test_a_new_run_name_or_output_dir_forks_a_finished_run(run_name):
    saving = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    trainer(first := own(), run_name="base", output_dir="base", **saving).train()
    before = trackhub.read(first.run.id).series("train/loss")
    branch = trainer(second := own(), run_name=run_name, output_dir="branch", **saving)
    branch.train(resume_from_checkpoint="base/checkpoint-2")
    base, fork = trackhub.read(first.run.id), trackhub.read(second.run.id)
    assert (base.name, base.params["output_dir"], base.series("train/loss")) == ("base", "base", before)
    assert (fork.forked_from, fork.name == "low-lr") == ((base.id, 2), bool(run_name))
    assert fork.series("train/loss") == history(branch, "loss")


@pytest.mark.essential
def test_a_run_name_that_is_the_output_folder_neither_forks_nor_renames():
    """Transformers 4 fills it in so."""
    saving = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    with pytest.raises(RuntimeError):
        trainer(first := own(), crash_after(3), run_name="job-1", output_dir="job-1", **saving).train()
    first.run.finish("killed")
    trainer(second := own(), run_name="job-2", output_dir="job-2", **saving).train("job-1/checkpoint-2")
    assert (second.run.id, second.run.name, steps(second.run, "train/loss")) == (
        first.run.id,
        "job-1",
        [1, 2, 3, 4],
    )
