"""Event files as a source, written by the real writers and compared with TensorBoard's own reader."""

import shutil
from pathlib import Path

import all_stores
import numpy as np
import pytest
import released
from cli_support import cli
from importing import all_series, identity, imported, media, report, sample, snapshot, times
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

import trackhub

T0 = 1_600_000_000.0


def session(folder, began, purge_step=None, **series):
    """One writer, whose values are the steps plus a fraction that tells the session."""
    with SummaryWriter(folder, purge_step=purge_step) as writer:
        for name, steps in series.items():
            for step in steps:
                writer.add_scalar(name, step + began / 8, step, walltime=T0 + began * 1000 + step)


def points(steps, began):
    return [(step, step + began / 8) for step in steps]


def test_pytorch_s_writer_gives_one_run_with_its_times_and_rich_values():
    clip = trackhub.Video(np.arange(72, dtype=np.uint8).reshape(2, 2, 6, 3)).data
    with SummaryWriter("logs/first") as writer:
        for step in range(3):
            writer.add_scalar("loss", 1 / (step + 3), step, walltime=T0 + step)
            writer.add_scalar("exact", 0.1, step, new_style=True, double_precision=True)
            writer.add_scalars("acc/top", {"a": step, "b/c": -step}, step)
        writer.add_image("picture", np.zeros((3, 4, 6)), 1)
        writer.add_text("note", "hello", 2)
        writer.add_histogram("weights", np.linspace(-1, 3, 5000), 2)
        writer.add_pr_curve("pr", np.array([0, 1, 1]), np.array([0.1, 0.6, 0.9]), 2, num_thresholds=3)
        writer.add_audio("tone", np.zeros(8), 2)
        # What add_video() writes, which itself needs moviepy.
        video = Summary(value=[{"tag": "clip", "image": {"encoded_image_string": clip}}])
        writer.file_writer.add_summary(video, 2)
        writer.add_hparams({"lr": 0.1, "batch": 32, "act": "relu"}, {"best": 0.5})
    before = snapshot("logs")
    [run] = imported("logs")
    theirs = EventAccumulator("logs/first").Reload().Scalars("loss")
    assert all_series(run) == {
        "loss": [(each.step, each.value) for each in theirs],
        "exact": [(0, 0.1), (1, 0.1), (2, 0.1)],
        "acc/top/a": [(0, 0), (1, 1), (2, 2)],
        "acc/top/b/c": [(0, 0), (1, -1), (2, -2)],
    }
    assert times(run, "loss") == [T0, T0 + 1, T0 + 2]
    assert (run.name, run.status, run.summary) == ("first", "finished", {"best": 0.5})
    assert repr(run.params) == repr({"act": "relu", "batch": 32, "lr": 0.1})
    rich = {name: value for name, _, value in media(run)}
    assert (rich["picture"].width, rich["note"].text, sum(rich["weights"].counts)) == (6, "hello", 5000)
    assert (rich["weights"].min, rich["weights"].max) == (-1, 3)
    assert (rich["pr"].x[-1], rich["pr"].y[-1]) == pytest.approx((1, 2 / 3))
    assert (rich["tone"].format, rich["tone"].sample_rate) == ("wav", 44100)
    assert rich["clip"] == trackhub.Video(clip)
    assert identity(run).environment["imported_from"] == str(Path("logs/first").resolve())
    assert snapshot("logs") == before
    shutil.move("logs/first", "elsewhere")
    assert [(each["id"], each["outcome"]) for each in report("elsewhere")["runs"]] == [(run.id, "unchanged")]


def test_tensorflow_keras_and_tensorboardx():
    one, two, keras, x = imported(*map(sample, ("tensorflow-1", "tensorflow-2", "keras", "tensorboardX")))
    halves = [(1, 0.5), (2, 0.25), (3, 0.125)]
    assert all_series(one) == all_series(two) == {"loss": halves}
    rich = {(name, step): value for name, step, value in media(one)}
    assert [rich["note", step].text for step in (1, 2, 3)] == ["hello"] * 3
    assert (sum(rich["weights", 3].counts), rich["digits/image/0", 3].height) == (4, 4)
    rich = {name: value for name, _, value in media(two)}
    assert (rich["weights"].counts, rich["weights"].edges) == ([1, 2, 0, 1], [1, 2, 3, 4, 5])
    assert (rich["constant"].counts, rich["digits/1"].width, len(rich["grid"].rows)) == ([2], 6, 2)
    assert two.params == {"lr": 0.1, "units": 8, "act": "relu", "bias": True}
    assert rich["tone"].format == "wav"
    assert keras.series("train/epoch_loss") == [(0, 1.0), (1, 0.9215999841690063), (2, 0.8493465185165405)]
    assert keras.series("validation/epoch_loss")[-1] == (2, 3.5522301197052)
    assert (x.series("loss/train"), x.params, x.summary) == (halves, {"lr": 0.1}, {"best": 0.75})
    assert report("tensorflow-1")["left_out"] == {"graphs": 2}


def test_several_calls_of_add_hparams_are_a_sweep_and_other_sub_folders_are_runs_of_their_own():
    with SummaryWriter("sweep") as writer:
        for lr in (0.25, 0.5):
            writer.add_hparams({"lr": lr}, {"acc": lr}, run_name=f"lr-{lr}")
    session("sweep/other", 0, loss=[1])
    runs = {run.name: run for run in imported("sweep")}
    assert sorted(runs) == ["lr-0.25", "lr-0.5", "other", "sweep"]
    assert (runs["lr-0.5"].params, runs["lr-0.5"].summary) == ({"lr": 0.5}, {"acc": 0.5})
    assert identity(runs["lr-0.5"]).parent.id == runs["sweep"].id and not identity(runs["other"]).parent


def test_a_file_without_a_suffix_can_be_given_by_name_and_validation_may_come_later():
    session("job/learn", 0, loss=[0, 1])
    file = next(Path("job/learn").iterdir()).rename("job/learn/events.out.tfevents")
    [first] = imported("job")
    session("job/test", 1, loss=[1])
    [run] = imported("job")
    assert run.id == first.id and all_series(run) == {
        "learn/loss": points([0, 1], 0),
        "test/loss": points([1], 1),
    }
    assert all_series(imported(file)[0]) == {"loss": points([0, 1], 0)}


@pytest.mark.parametrize("one_by_one", [False, True])
def test_restarts_with_overlapping_steps_are_attempts_that_rewind(one_by_one):
    # Twice from the checkpoint at step 4. The second session dies before it validates.
    for began, loss, val in ((0, range(9), [4, 8]), (1, range(5, 10), [8]), (2, range(5, 13), [8, 12])):
        session("job", began, loss=loss, val=val)
        if one_by_one:
            imported("job")
    [run] = imported("job")
    assert all_series(run) == {
        "loss": points(range(5), 0) + points(range(5, 13), 2),
        "val": points([4], 0) + points([8, 12], 2),
    }
    assert len(list(run.dir.glob("journal/*.journal"))) == 3 and len(times(run, "loss")) == 9 + 5 + 8


def test_a_restart_hides_nothing_that_is_not_replaced():
    session("two-axes", 0, loss=range(10, 80, 10), acc=[1, 2, 3])
    session("two-axes", 1, loss=range(50, 100, 10), acc=[3, 4])
    session("tested", 0, loss=range(5), epoch=range(5))
    session("tested", 1, epoch=[0], test=[0])
    session("scored", 0, loss=range(9))
    session("scored", 1, loss=[4])
    session("purged", 0, loss=range(8))
    session("purged", 1, purge_step=3, loss=[6])
    axes, tested, scored, purged = imported("two-axes", "tested", "scored", "purged")
    assert axes.series("loss") == points(range(10, 50, 10), 0) + points(range(50, 100, 10), 1)
    assert axes.series("acc") == points([1, 2, 3], 0) + points([3, 4], 1)
    assert tested.series("loss") == points(range(5), 0)
    assert sorted(scored.series("loss")) == sorted(points(range(9), 0) + points([4], 1))
    assert purged.series("loss") == points(range(3), 0) + points([6], 1)


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "purge_step"),
    [
        (range(1000), [0, 1], None),
        (range(3), range(6), None),
        (range(32, 320, 32), range(64, 320, 64), None),
        ([12, 30, 9000], [40, 55], None),
        ([0], [0], None),
        (range(3), range(3), 0),
    ],
)
def test_logs_that_start_over_are_another_run(first, second, purge_step, one_by_one):
    session("logs", 0, loss=first)
    if one_by_one:
        imported("logs")
    session("logs", 10, purge_step, loss=second)
    assert [run.series("loss") for run in imported("logs")] == [points(first, 0), points(second, 10)]
    assert [each["outcome"] for each in report("logs")["runs"]] == ["unchanged"] * 2


def test_what_the_release_imported_is_not_imported_again_and_can_grow():
    released.unpack("imported")
    before = snapshot(".trackhub")
    assert {each["outcome"] for each in report("logs")["runs"]} == {"unchanged"}
    assert snapshot(".trackhub") == before
    for folder in ("logs/reused", "logs/exp/train"):
        with SummaryWriter(folder) as writer:
            writer.add_scalar("loss", 7, 3)
    changed = [each for each in report("logs")["runs"] if each["outcome"] != "unchanged"]
    assert [(each["outcome"], each["added"]) for each in changed] == [("grown", {"scalars": 1})] * 2
    assert trackhub.read("reused").series("loss") == [(0, 2), (1, 2), (3, 7)]
    assert trackhub.read("exp").series("train/loss")[-1] == (3, 7)
    assert {each["outcome"] for each in report("logs")["runs"]} == {"unchanged"}


def test_a_torn_damaged_or_empty_file_costs_only_itself_and_is_named():
    for name in ("flipped", "torn", "whole"):
        session(f"logs/{name}", 0, loss=range(10))
    flipped, torn = (next(Path("logs", name).iterdir()) for name in ("flipped", "torn"))
    data = bytearray(flipped.read_bytes())
    data[-100] ^= 1
    flipped.write_bytes(data)
    whole = torn.read_bytes()
    torn.write_bytes(whole[:-5])
    Path("logs/whole/events.out.tfevents.1.empty").touch()
    outcome = cli("import", "logs")
    assert outcome.status == 1
    assert all(name in outcome.err for name in (flipped.name, torn.name, "tfevents.1.empty is empty"))
    assert [len(trackhub.read(name).series("loss")) for name in ("flipped", "torn", "whole")] == [9, 9, 10]
    torn.write_bytes(whole)
    assert report("logs/torn")["runs"][0]["added"] == {"scalars": 1}


def test_what_trackhub_wrote_is_passed_over():
    with trackhub.start("demo", trackers={"tensorboard": {"inline": True}}) as run:
        run.step({"loss": 1.0})
        run.log_artifact(sample("transformers"))
    shutil.rmtree("transformers")
    found = report(".", status=2)
    assert (found["runs"], found["left_out"]) == ([], {"runs that trackhub wrote": 1})


@pytest.mark.slow
def test_a_run_arrives_whole_in_every_tracker_and_later_only_what_is_new():
    with SummaryWriter("logs") as writer:
        writer.add_image("picture", np.zeros((3, 4, 6)), 1, walltime=T0)
        writer.add_hparams({"lr": 0.1}, {"best": 0.5})
        for step in range(3):
            writer.add_scalar("loss", step, step, walltime=T0 + step)
    everywhere = [word for tracker in all_stores.STORES for word in ("--to", tracker)]
    imported("logs", *everywhere)
    session("logs", 1, loss=[3, 4])
    imported("logs", *everywhere)
    for tracker, stored in all_stores.only_run().items():
        assert stored.series["loss"] == points(range(3), 0) + points([3, 4], 1), tracker
        assert (float(stored.params["lr"]), stored.summary["best"]) == (0.1, 0.5), tracker
        assert (stored.media["picture"], stored.status) == ([1], "finished"), tracker
    session("logs", 2, loss=[0, 1])
    first, second = imported("logs", *everywhere)
    for tracker, store in all_stores.STORES.items():
        lengths = {each.id: len(each.series["loss"]) for each in store.stored_runs(Path.cwd())}
        assert lengths == {first.id: 5, second.id: 2}, tracker
    verified = cli("verify", first.id)
    assert verified.status == 0, verified.out
