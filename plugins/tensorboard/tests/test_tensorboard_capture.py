"""Scripts that write with PyTorch's writer or tensorboardX, below `trackhub run`."""

import signal
from pathlib import Path

import pytest
from capturing import KILLED, SEVERAL, captured, journals, last_line, only_journal
from importing import all_series, identity, imported
from tensorboard_store import stored_runs

# Without PyTorch it starts in a fraction of the time. It must not need the others either.
X = """
    import os, shutil, sys
    sys.modules.update(dict.fromkeys(["torch", "tensorboard", "google_crc32c"]))
    from tensorboardX import SummaryWriter

    def session(folder, fraction, purge_step=None, **series):
        # Within one second, tensorboardX would overwrite its earlier file.
        with SummaryWriter(folder, purge_step=purge_step, filename_suffix=f".{fraction}") as writer:
            for step, name in sorted((step, name) for name, steps in series.items() for step in steps):
                writer.add_scalar(name, step + fraction, step)
"""


def by_name():
    runs = journals()
    assert len({run.name for run in runs}) == len(runs)
    return {run.name: run for run in runs}


def content(run):
    rich = sorted(((each.name, each.step, each.value) for each in run.media), key=lambda each: each[:2])
    return all_series(run), rich, run.params, run.summary


def points(steps, fraction):
    return [(step, step + fraction) for step in steps]


def test_every_call_of_pytorch_s_writer_gives_what_an_import_gives():
    done = captured("""
        import io, numpy as np, torch, PIL.Image
        from tensorboard.compat.proto.summary_pb2 import Summary
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter("logs/first")
        for step in range(3):
            writer.add_scalar("loss", torch.tensor(1 / (step + 3)), step)
            writer.add_scalar("exact", 0.1, step, new_style=True, double_precision=True)
            writer.add_scalars("acc/top", {"a": step, "b/c": -step}, step)
            writer.flush()
        writer.add_image("picture", np.zeros((3, 4, 6)), 1)
        writer.add_images("batch", np.zeros((2, 3, 4, 6)), 1)
        writer.add_text("note", "hello", 2)
        writer.add_histogram("weights", np.linspace(-1, 3, 500), 2)
        writer.add_pr_curve("pr", np.array([0, 1, 1]), np.array([0.1, 0.6, 0.9]), 2, num_thresholds=3)
        writer.add_audio("tone", np.zeros(8), 2)
        PIL.Image.new("P", (2, 2)).save(gif := io.BytesIO(), "GIF")
        for name, data in {"clip": gif.getvalue(), "broken": b"no image"}.items():
            writer.file_writer.add_summary(Summary(value=[{"tag": name, "image": {"encoded_image_string": data}}]))
        writer.add_hparams({"lr": 0.1, "batch": 32}, {"best": 0.5})
        writer.add_custom_scalars_multilinechart(["loss"])
        writer.add_embedding(np.zeros((2, 2)))
        writer.close()
        writer.add_scalar("loss", 0.125, 3)
        writer.close()
    """)
    run = only_journal()
    assert (run.name, run.status, run.params, run.summary) == (
        "first", "finished", {"batch": 32, "lr": 0.1}, {"best": 0.5}
    )  # fmt: skip
    assert run.series("acc/top/b/c") == [(0, 0), (1, -1), (2, -2)] and run.series("loss")[-1] == (3, 0.125)
    assert {each.name: type(each.value).__name__ for each in run.media} == {
        "picture": "Image",
        "batch": "Image",
        "note": "Text",
        "weights": "Histogram",
        "pr": "Curve",
        "tone": "Audio",
        "clip": "Video",
    }
    assert done.stderr.count("'broken'") == 1
    assert "dashboard layouts" in last_line(done) and "embeddings" in last_line(done)
    assert content(run) == content(imported("logs", status=1)[0])


def test_which_writers_are_one_run():
    captured(
        X
        + """
    with SummaryWriter("sides/train") as train, SummaryWriter("sides/val") as val:
        train.add_scalars("acc", {"top": 1}, 0)
        for number, writer in enumerate([train, val]):
            writer.add_scalar("loss", number, 0)
    with SummaryWriter("logs/student") as one, SummaryWriter("logs/teacher") as other:
        other.add_scalar("loss", 2, 0)
        one.add_scalar("loss", 1, 0)
    for side in [SummaryWriter(f"exp/{name}") for name in ("train_inner", "train", "valid")]:
        side.add_scalar("loss", 1, 0)
    import threading
    kept, together = [], threading.Barrier(3)
    def train(kind, number, wait=lambda: None):
        kept.append(writer := SummaryWriter(f"{kind}-{number}"))
        for step in range(2):
            wait()
            writer.add_scalar("loss", number, step)
    for number in range(3):
        train("kept", number)
    threads = [threading.Thread(target=train, args=("thread", n, together.wait)) for n in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for trial in range(2):
        writer = SummaryWriter(f"dropped-{trial}")
        writer.add_scalars("loss", {"a": trial}, 0)
    del writer
    for step in range(3):
        session("reopened", step, loss=[step])
    with SummaryWriter("sweep") as writer:
        for lr in (0.25, 0.5, 0.75):
            writer.add_hparams({"lr": lr}, {"acc": lr}, name=f"lr-{lr}")
    """
    )
    runs = by_name()
    sweep = runs.pop("sweep")
    for lr in (0.25, 0.5, 0.75):
        child = runs.pop(f"lr-{lr}")
        assert (child.params, child.summary, child.status) == ({"lr": lr}, {"acc": lr}, "finished")
        assert identity(child).parent.id == sweep.id
    assert {name: all_series(run) for name, run in runs.items()} == {
        "sides": {"train/acc/top": [(0, 1)], "train/loss": [(0, 0)], "val/loss": [(0, 1)]},
        "student": {"loss": [(0, 1)]},
        "teacher": {"loss": [(0, 2)]},
        "exp": {f"{side}/loss": [(0, 1)] for side in ("train_inner", "train", "valid")},
        **{f"{kind}-{n}": {"loss": [(0, n), (1, n)]} for kind in ("kept", "thread") for n in range(3)},
        "dropped-0": {"loss/a": [(0, 0)]},
        "dropped-1": {"loss/a": [(0, 1)]},
        "reopened": {"loss": [(0, 0), (1, 2), (2, 4)]},
    }


SESSIONS = {
    "checkpoint": ("loss=range(9), val=[4, 8]", "loss=range(5, 13), val=[8, 12]"),
    "far-back": ("loss=range(3000), val=[100, 200]", "loss=range(50, 300), val=[100, 200]"),
    "dies-early": ("loss=range(9), val=[4, 8]", "loss=range(5, 7)"),
    "two-axes": ("loss=range(10, 80, 10), acc=[1, 2, 3]", "loss=range(50, 100, 10), acc=[3, 4]"),
    "tested": ("loss=range(5), epoch=range(5)", "epoch=[0], final=[0]"),
    "scored": ("loss=range(9)", "loss=[4]"),
    "constant": ("size=[0], loss=range(9)", "size=[0], loss=range(5, 12)"),
    "purged": ("loss=range(8)", "purge_step=3, loss=[6]"),
    "goes-on": ("loss=range(3)", "loss=range(3, 5)"),
}


@pytest.mark.parametrize("processes", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_folder_that_is_written_again_rewinds_as_in_an_import(processes):
    calls = [
        [f"    session('logs/{name}', {index / 2}, {each})\n" for index, each in enumerate(pair)]
        for name, pair in SESSIONS.items()
    ]
    for parts in [map("".join, calls)] if processes == 1 else zip(*calls, strict=True):
        captured(X + "".join(parts))
    runs = {name: all_series(run) for name, run in by_name().items()}
    assert runs["checkpoint"]["val"] == points([4], 0) + points([8, 12], 0.5)
    assert runs["far-back"]["loss"] == points(range(50), 0) + points(range(50, 300), 0.5)
    assert runs["tested"]["loss"] == points(range(5), 0)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_folder_that_is_trained_in_twice_from_scratch_has_two_runs(processes):
    source = """
    for lr in map(float, sys.argv[1:]):
        with SummaryWriter("logs", filename_suffix=f".{lr}") as writer:
            writer.add_text("config", f"lr={lr}")
            for step in range(4):
                writer.add_scalar("loss", lr, step)
            writer.add_hparams({"lr": lr}, {"score": lr})
    """
    for arguments in [[0.5, 0.25]] if processes == 1 else [[0.5], [0.25]]:
        captured(X + source, arguments=arguments)
    assert [(run.params, run.summary, run.series("loss"), run.media[0].value.text) for run in journals()] == [
        ({"lr": lr}, {"score": lr}, [(step, lr) for step in range(4)], f"lr={lr}") for lr in (0.5, 0.25)
    ]


@pytest.mark.slow
def test_folds_within_one_wandb_run_have_a_series_each():
    source = """
    import wandb
    with wandb.init(mode="disabled"):
        for fold in range(3):
            session(f"fold{fold}", fold / 4, loss=range(2))
    """
    captured(X + source, differs=SEVERAL)
    names = ["loss", "fold1/loss", "fold2/loss"]
    assert all_series(only_journal()) == {name: points(range(2), fold / 4) for fold, name in enumerate(names)}


def test_the_tasks_of_a_pool_are_finished_and_counted():
    source = """
    import multiprocessing
    def task(number):
        session(f"task-{number}", 0, loss=range(3))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(task, range(4))
    """
    done = captured(X + source)
    assert [(run.status, len(run.series("loss"))) for run in journals()] == [("finished", 3)] * 4
    assert last_line(done) == "captured 4 runs from tensorboard: 12 values."


def test_a_spawned_child_adds_to_the_run_of_its_parent():
    source = """
    import multiprocessing
    def evaluate():
        for folder in ("same", "exp/eval", "early"):
            session(folder, 0.5, score=[0, 1])
    if __name__ == "__main__":
        writers = [SummaryWriter(folder) for folder in ("same", "exp/train", "early")]
        for writer in writers[:2]:
            writer.add_scalar("loss", 0, 0)
        child = multiprocessing.get_context("spawn").Process(target=evaluate)
        child.start(), child.join()
        for writer in writers:
            writer.add_scalar("loss", 1, 1)
            writer.close()
    """
    captured(X + source)
    loss, score = points([0, 1], 0), points([0, 1], 0.5)
    assert {name: (run.status, all_series(run)) for name, run in by_name().items()} == {
        "same": ("finished", {"loss": loss, "score": score}),
        "exp": ("finished", {"train/loss": loss, "eval/score": score}),
        "early": ("finished", {"loss": loss[1:], "score": score}),
    }


def test_a_folder_that_was_deleted_is_a_new_run_and_a_kill_loses_nothing():
    source = """
    session("job", 0, loss=range(3))
    shutil.rmtree("job")
    writer = SummaryWriter("job", filename_suffix=".new")
    for step in range(2):
        writer.add_scalar("loss", step + 0.5, step)
    os.kill(os.getpid(), 9)
    """
    captured(X + source, status=-signal.SIGKILL, differs=KILLED)
    assert [(run.status, run.series("loss")) for run in journals()] == [
        ("finished", points(range(3), 0)),
        ("killed", points(range(2), 0.5)),
    ]


def test_a_kill_before_a_used_folder_shows_which_run_this_is_leaves_a_run_of_its_own():
    source = """
    session("job", 0, loss=range(3))
    session("job", 0.25, loss=range(2, 5))
    writer = SummaryWriter("job", filename_suffix=".new")
    writer.add_scalar("loss", 0.5, 0)
    writer.add_text("note", "hello", 0)
    os.kill(os.getpid(), 9)
    """
    captured(X + source, status=-signal.SIGKILL, differs=KILLED)
    earlier, killed = journals()
    assert earlier.series("loss") == points(range(2), 0) + points(range(2, 5), 0.25)
    assert (killed.name, killed.status, killed.series("loss")) == ("job", "killed", [(0, 0.5)])
    assert [each.value.text for each in killed.media] == ["hello"]


@pytest.mark.slow
def test_tensorboard_gets_a_copy_only_in_another_place():
    source = (
        X.replace(', "tensorboard", "google_crc32c"', "")
        + '    session("runs/own", 0, loss=[1])\n    1 / 0\n'
    )
    done = captured(source, to="tensorboard", status=1)
    assert only_journal().status == "finished"  # Its writer was closed.
    assert not stored_runs(Path())
    assert "tensorboard gets no second copy, since the script writes to it itself" in done.stderr
    Path("pyproject.toml").write_text(
        '[tool.trackhub.trackers]\ntensorboard = {dir = "team/runs"}', encoding="utf-8"
    )
    captured(source.replace("own", "second"), to=None, status=1)
    assert [run.series for run in stored_runs(Path("team"))] == [{"loss": [(1, 1)]}]
