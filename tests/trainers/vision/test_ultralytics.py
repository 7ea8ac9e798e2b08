"""Ultralytics in one process: what is logged, stops, failures and resumes."""

import csv
import importlib.metadata
import importlib.util
import logging
import pickle
from pathlib import Path
from types import SimpleNamespace

import dvclive_store
import pytest
import tensorboard_store
import torch
from dvclive_helpers import dvc_repository
from pages import run_page
from pickles import finished_steps, load
from state_files import saved_by
from ultralytics_tiny import (
    CLASSES,
    IS_OLDEST,
    VALIDATION_COUNTS,
    common_arguments,
    dictate_fitness,
    history,
    rounded,
    tiny_model,
    train,
    ultralytics,
)
from which_run import check_which_run

import trackhub
from trackhub.callbacks import EarlyStopping, Limit
from trackhub.integrations.ultralytics import _reports, _resume, _weights, attach
from trackhub.testing import Recorder

DVCLIVE = {"dvclive": {"inline": True}}


def attached(task="classify", **arguments):
    model = tiny_model(task)
    return model, attach(model, "project", **{"trackers": [], **arguments})


def fail_at(model, event, epoch, error=RuntimeError):
    def fail(trainer):
        if trainer.epoch == epoch:
            raise error("on purpose")

    model.add_callback(event, fail)


def steps(run, name="train/loss"):
    return [step for step, _ in trackhub.read(run.id).series(name)]


def media(recorder, name):
    calls = (call.arguments["media"] for call in recorder.calls if call.hook == "on_media")
    return [each for each in calls if each.name == name]


@pytest.fixture(scope="module", params=["detect", "classify"])
def trained(request, tmp_path_factory):
    """Three epochs with plots, of which the second is the best."""
    folder, recorder, warnings = tmp_path_factory.mktemp(request.param), Recorder(), []

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(
            logging.getLogger("trackhub"), "handle", lambda record: warnings.append(record.getMessage())
        )
        trackers = DVCLIVE | {"tensorboard": {"inline": True}}
        model, tracked = attached(request.param, trackers=trackers, plugins=[recorder])
        model.add_callback("on_train_start", lambda trainer: dictate_fitness(trainer, [0.1, 0.9, 0.5]))
        if request.param == "detect":
            model.add_callback("on_train_start", dictate_detections)
        metrics = train(model, plots=True, close_mosaic=1, name="shapes")
    (stored,) = dvclive_store.stored_runs(folder)
    return SimpleNamespace(
        task=request.param,
        folder=folder,
        trainer=model.trainer,
        metrics=metrics,
        run=tracked.run,
        recorder=recorder,
        stored=stored,
        warnings=warnings,
    )


def dictate_detections(trainer):
    """The second epoch's weights take every object for green, and see a blue one in the empty corner."""
    validator, update_metrics = trainer.validator, trainer.validator.update_metrics

    def update(predictions, batch):
        if trainer.epoch == 1 or not validator.training:
            middle = batch["img"].shape[-1] / 2
            boxes = torch.tensor([[middle - 16] * 2 + [middle + 16] * 2, [0, 0, 4, 4]])
            found = {"bboxes": boxes, "cls": torch.tensor([1.0, 0.0]), "conf": torch.tensor([0.9, 0.8])}
            if IS_OLDEST:
                found = torch.column_stack([found["bboxes"], found["conf"], found["cls"]])
            predictions = [found] * len(predictions)
        update_metrics(predictions, batch)

    validator.update_metrics = update


@pytest.mark.essential
def test_the_curves_are_those_of_results_csv(trained):
    expected = history(trained.trainer.save_dir)
    (tensorboard,) = tensorboard_store.stored_runs(trained.folder)
    assert {"lr/pg0", "train/box_loss" if trained.task == "detect" else "train/loss"} <= expected.keys()
    assert trained.stored.series.keys() == tensorboard.series.keys() == {*expected, "epoch", "val/fitness"}
    for name, points in expected.items():
        assert [step for step, _ in points] == [1, 2, 3]
        assert rounded(trained.stored.series[name]) == points
        assert dict(tensorboard.series[name]) == pytest.approx(dict(points), rel=1e-4 if IS_OLDEST else 1e-5)
    assert trained.stored.series["val/fitness"] == [(1, 0.1), (2, 0.9), (3, 0.5)]


@pytest.mark.essential
def test_the_run_has_its_name_arguments_and_status_and_no_warning(trained):
    stored = trained.stored
    assert (stored.name, stored.status, trained.warnings) == ("shapes", "finished", [])
    assert stored.params.keys() == vars(trained.trainer.args).keys()
    assert (stored.params["epochs"], stored.params["imgsz"], stored.params["task"]) == (3, 64, trained.task)
    assert trained.run.extras == {"model": trained.trainer.model, "trainer": trained.trainer}


@pytest.mark.essential
def test_the_final_validation_is_no_epoch(trained):
    events = [hook for hook in trained.recorder.hooks if "train" in hook or "epoch" in hook]
    assert events == [
        "on_pretrain_routine_start",
        "on_pretrain_routine_end",
        "on_train_start",
        *["on_train_epoch_start", "on_fit_epoch_end"] * 3,
        "on_train_end",
    ]
    final = {name: value for name, value in trained.metrics.results_dict.items() if name != "fitness"}
    assert final and final.items() <= trackhub.read(trained.run.dir).summary.items()
    if trained.task == "detect":
        first, second, third = dict(trained.stored.series["metrics/mAP50(B)"]).values()
        assert trained.stored.summary["metrics/mAP50(B)"] == pytest.approx(second, abs=1e-5)
        # 8.3.0 repeats an epoch's metrics when the next one detects nothing.
        assert second > first and (second > third or IS_OLDEST)


@pytest.mark.essential
def test_size_and_speed_are_logged_once(trained):
    summaries = [call.arguments["summary"] for call in trained.recorder.calls if call.hook == "on_summary"]
    (summary,) = [each for each in summaries if "model/parameters" in each]
    assert summary["model/parameters"] == sum(each.numel() for each in trained.trainer.model.parameters())
    assert summary["model/GFLOPs"] > 0 and summary["model/speed_PyTorch(ms)"] > 0
    assert summary.items() <= trained.stored.summary.items()


@pytest.mark.essential
def test_each_plot_is_sent_once_and_batches_share_a_slider(trained):
    stored, folder = trained.stored, trained.trainer.save_dir
    assert stored.media["train/train_batch"] == [0, 1, 2, 3, 4, 5]
    batches = media(trained.recorder, "train/train_batch")
    assert [each.value.caption for each in batches] == [f"train_batch{n}.jpg" for n in (0, 1, 2, 6, 7, 8)]
    assert stored.media["val/val_batch_pred"] == stored.media["val/val_batch_labels"] == [0]
    assert stored.media["train/results"] == stored.media["val/confusion_matrix"] == [0]
    sent = [
        each.value.data
        for name in stored.media
        for each in media(trained.recorder, name)
        if name != "val/confusion"
    ]
    assert sorted(sent) == sorted(
        path.read_bytes() for path in [*folder.glob("*.jpg"), *folder.glob("*.png")]
    )


def stored_confusion(folder, name):
    (path,) = Path(folder, "dvclive/media", name).glob("*.csv")
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def totals(cells, side):
    return {
        cell[side]: sum(int(each["count"]) for each in cells if each[side] == cell[side]) for cell in cells
    }


@pytest.mark.essential
def test_the_confusion_matrix_has_the_known_labels_as_its_true_classes(trained):
    cells = stored_confusion(trained.folder, "val/confusion")
    actual, predicted = totals(cells, "actual"), totals(cells, "predicted")
    labelled = dict(zip(CLASSES, VALIDATION_COUNTS, strict=True))
    if trained.task == "detect":
        assert actual == labelled | {"background": 8}
        assert predicted == {"blue": 8, "green": 8, "red": 0, "background": 0}
    else:
        assert actual == labelled != predicted


@pytest.mark.essential
def test_the_model_is_the_best_weights_and_the_checkpoints_lose_their_optimizer_at_the_end(trained):
    assert set(trained.stored.files["best.pt"]) == {trained.trainer.best.read_bytes()}
    assert trained.stored.files["last.pt"] == [trained.trainer.last.read_bytes()]
    slots = {each.slot: each.step for each in trackhub.read(trained.run.dir).artifacts if each.slot}
    assert slots == {"best": 2, "last": 3}
    assert trained.stored.summary["best_step/val/fitness"] == 2
    (model,) = [
        each for each in trackhub.read(trained.run.dir).artifacts if each.type == "model" and not each.slot
    ]
    for file in "results.csv", "args.yaml":
        assert trained.stored.files[file] == [(trained.trainer.save_dir / file).read_bytes()]
    assert (model.name, model.type, model.aliases) == ("best.pt", "model", ("best",))


def test_a_plot_is_sent_again_only_when_it_has_changed():
    def draw(trainer):
        path = trainer.save_dir / "custom.png"
        path.write_bytes(trackhub.Image(torch.full((2, 2), [0.0, 0.0, 1.0][trainer.epoch])).data)
        trainer.on_plot(path)

    model, _ = attached(trackers=DVCLIVE)
    model.add_callback("on_fit_epoch_end", lambda trainer: trainer.epoch < 3 and draw(trainer))
    train(model)
    assert dvclive_store.stored_runs(".")[0].media["train/custom"] == [1, 3]


@pytest.mark.parametrize("task", ["segment", "pose"])
def test_other_tasks_are_logged_too(task, warnings):
    model, tracked = attached(task)
    train(model, epochs=2)
    recorded, expected = trackhub.read(tracked.run.id), history()
    assert f"metrics/mAP50({'M' if task == 'segment' else 'P'})" in expected
    assert {name: rounded(recorded.series(name)) for name in expected} == expected
    assert (recorded.status, warnings()) == ("finished", [])
    assert "best.pt" in [each.name for each in recorded.artifacts]


def test_the_training_is_the_same_without_trackhub():
    plain = tiny_model("detect")
    train(plain, name="plain")
    model, _ = attached("detect")
    train(model)
    assert history() == history("yolo/plain")
    torch.testing.assert_close(model.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_an_epoch_without_validation_has_no_metrics(warnings):
    model, tracked = attached()
    train(model, val=False)
    assert (steps(tracked.run), steps(tracked.run, "metrics/accuracy_top1")) == ([1, 2, 3], [3])
    assert trackhub.read(tracked.run.id).summary["best_step/val/fitness"] == 3
    assert not warnings()


def test_weights_can_be_left_out():
    model, tracked = attached(checkpoints=False)
    train(model, epochs=1)
    assert {each.name for each in trackhub.read(tracked.run.id).artifacts} == {"results.csv", "args.yaml"}


def test_an_evaluation_adds_to_the_run_and_to_no_curve(warnings):
    model, tracked = attached(trackers=DVCLIVE)
    train(model, epochs=2)
    (before,) = dvclive_store.stored_runs(".")
    metrics = model.val(split="test", plots=False, **common_arguments("classify"))
    (after,) = dvclive_store.stored_runs(".")
    assert (after.id, after.name, after.status, after.series) == (
        before.id,
        "train",
        "finished",
        before.series,
    )
    assert after.summary == before.summary | {f"eval/test/{k}": v for k, v in metrics.results_dict.items()}
    assert (after.params["eval/test/imgsz"], after.media["eval/test/confusion"]) == (64, [0])
    assert totals(stored_confusion(".", "eval/test/confusion"), "actual") == {"blue": 3, "green": 1, "red": 2}
    assert not warnings() and tracked.run.id == after.id


def test_an_evaluation_alone_is_a_run():
    model, tracked = attached("detect")
    metrics = model.val(plots=False, **common_arguments("detect"))
    recorded = trackhub.read(tracked.run.id)
    assert (recorded.status, recorded.series_names) == ("finished", ())
    assert recorded.summary == {f"eval/val/{name}": value for name, value in metrics.results_dict.items()}


@pytest.mark.essential
def test_an_evaluation_begins_the_curves_a_second_training_goes_on_and_there_is_one_best(warnings):
    model, tracked = attached(trackers=DVCLIVE)
    before = model.val(plots=False, **common_arguments("classify")).top1
    model.add_callback("on_train_start", lambda trainer: dictate_fitness(trainer, scores))
    # First a tie, and then a training that is worse than the first.
    for scores, best_step in ([0.9, 0.9], 2), ([0.5, 0.4], 3):
        train(model, epochs=2)
        recorded = trackhub.read(tracked.run.id)
        (checkpoint,) = [each for each in recorded.artifacts if each.slot == "best"]
        assert (recorded.summary["best_step/val/fitness"], checkpoint.metadata["score"]) == (
            best_step,
            scores[0],
        )
        weights = torch.load(checkpoint.path, weights_only=False)["model"].float().state_dict()
        torch.testing.assert_close(weights, model.model.state_dict(), rtol=0, atol=0)
    (stored,) = dvclive_store.stored_runs(".")
    assert set(stored.files["best.pt"]) == {model.trainer.best.read_bytes()} == {checkpoint.path.read_bytes()}
    assert (steps(tracked.run), warnings()) == ([1, 2, 3, 4], [])
    assert stored.series["metrics/accuracy_top1"][0] == (0, before)
    assert steps(tracked.run, "val/fitness") == [0, 1, 2, 3, 4]


def test_attaching_again_replaces_the_first():
    model, first = attached()
    second = attach(model, "other", trackers=[])
    train(model, epochs=2)
    assert first.run is None and (second.run.project, steps(second.run)) == ("other", [1, 2])


def test_wrong_arguments_are_refused_at_once():
    with pytest.raises(trackhub.SetupError, match="got str"):
        attach("project")
    with pytest.raises(trackhub.SetupError, match="trackers"):
        attach(tiny_model(), tracker="mlflow")


@pytest.mark.parametrize("earlier_steps", [0, 10])
def test_the_users_run_stays_open(earlier_steps, warnings):
    with trackhub.start(trackers=[]) as run:
        for _ in range(earlier_steps):
            run.step()
        model = tiny_model()
        assert attach(model, run).run is run
        train(model, epochs=2)
        assert trackhub.read(run.id).status == "running"
    assert (steps(run), warnings()) == ([earlier_steps + 1, earlier_steps + 2], [])


def test_the_users_callbacks_log_within_the_epoch():
    model = tiny_model()
    model.add_callback("on_train_epoch_start", lambda trainer: tracked.run.log({"early": 1}))
    tracked = attach(model, trackers=[], plugins=[EarlyStopping("late", mode="max", patience=1)])
    model.add_callback(
        "on_fit_epoch_end", lambda trainer: trainer.validator.training and tracked.run.log({"late": 1})
    )
    train(model, epochs=5)
    assert steps(tracked.run, "early") == steps(tracked.run, "late") == steps(tracked.run) == [1, 2]


@pytest.mark.essential
def test_a_callback_stops_the_training():
    model, tracked = attached(plugins=[Limit(steps=2)])
    train(model, epochs=5)
    recorded = trackhub.read(tracked.run.id)
    assert (recorded.status, steps(tracked.run), len(history()["train/loss"])) == ("finished", [1, 2], 2)
    assert {"stop_reason", "metrics/accuracy_top1"} <= recorded.summary.keys()
    (last,) = [each for each in recorded.artifacts if each.slot == "last"]
    assert torch.load(last.path, weights_only=False)["optimizer"]


def test_a_stop_within_an_epoch_ends_it_after_the_batch():
    def stop_at_the_fourth(trainer):
        batches.append(trainer.epoch)
        if len(batches) == 4:
            tracked.run.request_stop("enough")

    batches = []
    model, tracked = attached()
    model.add_callback("on_train_batch_end", stop_at_the_fourth)
    train(model)
    assert (batches, steps(tracked.run)) == ([0, 0, 0, 1], [1, 2])
    assert trackhub.read(tracked.run.id).summary["stop_reason"] == "enough"


def test_its_own_patience_is_the_stop_reason():
    with trackhub.start(trackers=[]) as run:
        model = tiny_model()
        attach(model, run)
        model.add_callback("on_train_start", lambda trainer: dictate_fitness(trainer, [0.5, 0.4, 0.3]))
        train(model, epochs=9, patience=2)
        assert not run.stop_requested
    assert steps(run) == [1, 2, 3]
    assert trackhub.read(run.id).summary["stop_reason"] == "fitness did not improve in 2 epochs"


@pytest.mark.parametrize(("error", "status"), [(ValueError, "failed"), (KeyboardInterrupt, "killed")])
def test_the_status_follows_the_error(error, status):
    model, _ = attached(trackers=DVCLIVE)
    fail_at(model, "on_train_batch_end", 1, error)
    with pytest.raises(error, match="on purpose"):
        train(model)
    (stored,) = dvclive_store.stored_runs(".")
    assert (stored.status, rounded(stored.series["train/loss"])) == (status, history()["train/loss"])
    assert set(stored.files["last.pt"]) == {model.trainer.last.read_bytes()}


@pytest.mark.parametrize("event", ["on_train_batch_end", "on_fit_epoch_end"])
def test_a_retry_in_an_except_block_finishes_the_run(event):
    model, tracked = attached()
    fail_at(model, event, 1)
    try:
        train(model)
    except RuntimeError:
        assert steps(tracked.run) == ([1] if event == "on_train_batch_end" else [1, 2])
        model.callbacks[event].pop()
        model.train(resume=str(model.trainer.last))
    recorded = trackhub.read(tracked.run.id)
    assert (recorded.status, steps(tracked.run)) == ("finished", [1, 2, 3])
    assert rounded(recorded.series("train/loss")) == history()["train/loss"]


@pytest.mark.parametrize("earlier", [pytest.param(0, marks=pytest.mark.essential), 2])
def test_a_resume_from_an_older_checkpoint_goes_back(earlier):
    model, first = attached()
    if earlier:
        train(model, epochs=earlier, name="earlier")
    train(model, save_period=1)
    model = ultralytics.YOLO("yolo/train/weights/epoch0.pt")
    second = attach(model, trackers=[])
    model.train(resume=True)
    assert second.run.id == first.run.id and steps(second.run) == list(range(1, earlier + 4))
    values = [value for _, value in rounded(trackhub.read(second.run.id).series("train/loss"))]
    assert values[earlier:] == list(dict(history()["train/loss"]).values())


def test_a_checkpoint_that_is_not_resumed_starts_a_new_run():
    model, first = attached()
    train(model, epochs=1)
    model = ultralytics.YOLO("yolo/train/weights/last.pt")
    second = attach(model, trackers=[])
    train(model, epochs=1, exist_ok=True)
    assert second.run.id != first.run.id and steps(second.run) == [1]


def test_an_epoch_that_ran_out_of_memory_counts_once(warnings):
    def run_out_once(module, inputs):
        hook.remove()
        raise RuntimeError("CUDA out of memory")

    def add_hook(trainer):
        nonlocal hook
        hook = trainer.model.register_forward_pre_hook(run_out_once)

    hook = None
    model, tracked = attached()
    model.add_callback("on_train_start", add_hook)
    train(model, epochs=2)
    assert (steps(tracked.run), trackhub.read(tracked.run.id).params["batch"], warnings()) == ([1, 2], 2, [])


def test_a_fault_of_the_adapters_costs_a_warning_and_only_its_part(monkeypatch, warnings):
    monkeypatch.setattr(_weights.Weights, "log_checkpoint", lambda *_: 1 / 0)
    monkeypatch.setattr(_reports, "get_flops", lambda *_: 1 / 0)
    model, tracked = attached(plugins=[Limit(steps=2)])
    model.add_callback("on_train_start", lambda trainer: trainer.on_plot("missing.png"))
    train(model)
    assert (trackhub.read(tracked.run.id).status, steps(tracked.run)) == ("finished", [1, 2])
    assert [message.split(" is not logged")[0] for message in warnings()] == [
        "trackhub: The model's size",
        "trackhub: missing.png",
        f"trackhub: The adapter failed on ultralytics {ultralytics.__version__} "
        "(ZeroDivisionError: division by zero), so a checkpoint",
    ]


def test_neither_a_pickle_nor_the_weights_hold_the_run():
    model, tracked = attached()
    train(model, epochs=1)
    assert pickle.loads(pickle.dumps(tracked)).run is None
    assert b"trackhub.integrations" not in model.trainer.best.read_bytes()


def test_a_state_file_of_format_1_is_read():
    arguments = SimpleNamespace(resume=saved_by("ultralytics") / "epoch1.pt")
    state, done = _resume.saved_position(SimpleNamespace(start_epoch=2, resume=True, args=arguments))
    assert (state["run"]["id"], state["clock"]["epochs_begun"], done) == ("1132dda1cf64", 2, 2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ultralytics-fresh", [1]),
        ("ultralytics-trained", [2]),
        ("2/ultralytics-trained", [2]),
        ("3/ultralytics-trained", [2]),
    ],
)
def test_a_released_pickle_trains(name, expected):
    # The hooks are bound methods, which is how the DDP launcher hands the callback to its workers.
    (tracked, hooks), model = load(name), tiny_model()
    for event, ours in hooks.items():
        model.callbacks[event][:0] = ours
    train(model, epochs=1)
    assert finished_steps(name, tracked, "train/loss", seed=0) == expected


@pytest.mark.essential
def test_the_page(monkeypatch):
    monkeypatch.setenv("TRACKHUB_TRACKERS", "none")
    # The page's own weights and epochs would take a download and minutes.
    model, small = tiny_model(), common_arguments("classify") | {"plots": False}
    monkeypatch.setattr(ultralytics, "YOLO", lambda _: model)
    model.train = lambda **given: type(model).train(model, **given | small | {"epochs": 1, "amp": False})
    model.val = lambda **given: type(model).val(model, **given | small)
    run = run_page("ultralytics.md")["tracked"].run
    assert (run.project, steps(run)) == ("pets", [1]) and "eval/test/fitness" in trackhub.read(run.id).summary


def test_a_run_of_the_users_that_saves_no_experiment_costs_a_warning(monkeypatch, warnings):
    dvc_repository()
    only = importlib.metadata.entry_points(group="trackhub", name="dvclive")
    monkeypatch.setitem(ultralytics.settings, "dvc", True)
    with monkeypatch.context() as patch:
        patch.setattr(importlib.metadata, "entry_points", lambda **_: only)
        run = trackhub.start()
    with run:
        attach(model := tiny_model(), run)
        train(model, epochs=1)
    assert ["not be saved as a DVC experiment" in each for each in warnings()] == [True]


def test_each_missing_internal_costs_one_warning(monkeypatch, warnings):
    model, utils, find_spec = tiny_model(), ultralytics.utils, importlib.util.find_spec
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    attach(model)
    assert not warnings()
    monkeypatch.delitem(utils.callbacks.base.default_callbacks, "on_model_save")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: not name.endswith(".wb") and find_spec(name)
    )
    monkeypatch.delattr(utils.plotting, "plot_images")
    monkeypatch.setattr(utils.dist, "generate_ddp_file", lambda trainer: "")
    attach(model)
    attach(model)
    for name, warning in zip(("on_model_save", ".wb", "plot_images", "DDP"), warnings(), strict=True):
        assert name in warning and f"ultralytics {ultralytics.__version__}" in warning


def test_a_preempted_job_is_one_run_and_a_branch_is_a_fork():
    def job(**arguments):
        is_resumed = Path("yolo").exists()
        model = ultralytics.YOLO("yolo/train/weights/last.pt") if is_resumed else tiny_model()
        attach(model, checkpoints=False, **arguments)
        model.train(resume=True) if is_resumed else train(model, epochs=4)

    check_which_run(job, "train/loss", preemptions=2, folder="yolo")
