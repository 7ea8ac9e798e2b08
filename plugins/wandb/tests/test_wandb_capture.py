"""`trackhub run` on scripts that were written for W&B."""

import signal
from pathlib import Path

import pytest
from capturing import DISABLED, KILLED, SEVERAL, captured, journals, last_line, only_journal
from cli_support import cli
from wandb_store import offline_runs
from wandb_stub import Stub
from wandb_support import environment, pointing_at

SCRIPT = """
import os, pathlib, wave, numpy as np, wandb
from wandb import init

def write(name, text):
    pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(name).write_text(text)
    return name

run = init(project="vision", name="first", group="g", tags=["a"], notes="Why", config={"opt": {"lr": 0.1}})
wandb.config.update({"late": True})
wandb.config.seed = 1
run.config["depth"] = 2
wandb.define_metric("val/*", step_metric=wandb.define_metric("epoch"))
wandb.define_metric("half", step_metric="progress")
wandb.define_metric("loss", summary="min")

wandb.log({"loss": 1.0, "deep": {"x": np.float32(2)}})
wandb.log({"loss": 0.25}, commit=False)
wandb.log({"rate": 3, "phase": "warm", "nothing": None})
wandb.log({"loss": 0.5}, step=10)
wandb.log({"rate": 4}, step=10)
wandb.log({"epoch": 7, "val/acc": 0.5}, step=20, commit=True)
wandb.log({"val/acc": 0.75}, commit=False)
wandb.log({"epoch": 8})
wandb.log({"val/f1": 0.1, "half": 1, "progress": 0.5})

picture = np.zeros((2, 3, 3), "uint8")
with wave.open("tone.wav", "wb") as file:
    file.setparams((1, 2, 8000, 0, "NONE", ""))
    file.writeframes(bytes(160))
wandb.Image(picture).image.save("clip.gif")
points = wandb.Table(columns=["x", "y"], data=[[0, 1]])
wandb.log({
    "sample": wandb.Image(picture, caption="black"),
    "gallery": [wandb.Image(picture), wandb.Image(picture + 1)],
    "weights": wandb.Histogram(np_histogram=([1, 2], [0, 1, 2])),
    "raw": np.arange(100),
    "scores": wandb.Table(columns=["a", "b"], data=[[1, wandb.Image(picture)]]),
    "curve": wandb.plot.line(points, "x", "y"),
    "tone": wandb.Audio("tone.wav"),
    "clip": wandb.Video("clip.gif"),
    "page": wandb.Html("<b>x</b>"),
}, step=40)

data = wandb.Artifact("data", "dataset", metadata={"rows": 1})
data.add_file(write("a.txt", "a"), name="inner/a.txt")
wandb.log_artifact(data, aliases=["prod"])
run.log_model(write("model.pt", "weights"), name="net")
wandb.save(write("out/log.txt", "early"))
write("out/log.txt", "at the end")
write(os.path.join(run.dir, "kept.txt"), "kept")
run.summary["best"] = 0.9
wandb.summary.update({"verdict": "good"})
run.name, run.tags = "renamed", ["a", "b"]
run.alert("Title", "Text")
wandb.finish(exit_code=3)

with wandb.init(project="vision", name="second") as run:
    run.log({"loss": 9})
wandb.init(project="vision", name="third")
wandb.log({"loss": 10})
is_old = wandb.__version__ == "0.19.0"
wandb.init(project="vision", name="fourth", reinit=True if is_old else "finish_previous")
wandb.log({"loss": 11})
raise KeyError("lost")
"""


@pytest.fixture(
    scope="module", params=["offline", "disabled", pytest.param("online", marks=pytest.mark.slow)]
)
def everything(request, tmp_path_factory):
    stub = Stub()
    # For a table, wandb 0.19.0 asks the server even when it is offline.
    variables = pointing_at(stub) | {"WANDB_MODE": request.param}
    # The disabled run of an old SDK has the temporary folder as its own.
    variables["TMPDIR"] = str(tmp_path_factory.mktemp("temporary"))
    Path(variables["TMPDIR"], "of another program.txt").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("script"))
        try:
            done = captured(
                SCRIPT,
                status=1,
                env=environment(**variables),
                differs=DISABLED if request.param == "disabled" else None,
            )
        finally:
            stub.stop()
        own = [each.rows for each in (offline_runs() | stub.runs).values()]
        return journals(), done, own, request.param


def test_each_init_is_a_run_with_its_own_status(everything):
    runs, *_ = everything
    assert [(run.name, run.status) for run in runs] == [
        ("renamed", "failed"),
        ("second", "finished"),
        ("third", "finished"),
        ("fourth", "failed"),
    ]
    assert [run.series("loss") for run in runs[1:]] == [[(0, 9)], [(0, 10)], [(0, 11)]]
    assert (runs[0].project, runs[0].group, runs[0].tags, runs[0].note) == ("vision", "g", ("a", "b"), "Why")
    assert "KeyError" in runs[3].error


def test_steps_are_those_of_wandb_or_of_a_whole_axis(everything):
    (run, *_), _, own, mode = everything
    assert {name: run.series(name) for name in run.series_names} == {
        "loss": [(0, 1), (1, 0.25), (10, 0.5)],
        "deep/x": [(0, 2)],
        "rate": [(1, 3), (10, 4)],
        "epoch": [(20, 7), (21, 8), (22, 8)],
        "val/acc": [(7, 0.5), (8, 0.75)],
        "val/f1": [(8, 0.1)],
        "half": [(22, 1)],
        "progress": [(22, 0.5)],
    }
    for name, axis in {"loss": "_step", "val/acc": "epoch", "val/f1": "epoch"}.items():
        held = [(row[axis], row[name]) for rows in own[:1] for row in rows if name in row]
        assert held == ([] if mode == "disabled" else run.series(name))


def test_config_and_summary(everything):
    (run, *_), *_ = everything
    assert run.params == {"opt": {"lr": 0.1}, "late": True, "seed": 1, "depth": 2}
    assert run.summary == {"best": 0.9, "verdict": "good", "phase": "warm", "loss/min": 0.25, "val/acc": 0.75}


def test_rich_values(everything):
    (run, *_), *_ = everything
    rich = {each.name: each.value for each in run.media if each.step == 40}
    assert set(rich) == {
        *["sample", "gallery/0", "gallery/1", "weights", "raw", "scores", "curve_table", "tone", "clip"]
    }
    assert (rich["sample"].caption, rich["weights"].counts, sum(rich["raw"].counts)) == ("black", [1, 2], 100)
    assert (rich["curve_table"].rows, rich["scores"].images[0, 1].width) == ([[0, 1]], 3)
    assert (rich["tone"].sample_rate, rich["clip"].format) == (8000, "gif")


def test_files(everything):
    (run, *_), *_ = everything
    files = {each.name: each for each in run.artifacts}
    assert set(files) == {"page", "data", "net", "out/log.txt", "kept.txt"}
    data, net = files["data"], files["net"]
    assert (data.type, tuple(data.aliases), data.metadata) == ("dataset", ("prod",), {"rows": 1})
    assert ((data.path / "inner/a.txt").read_bytes(), net.path.read_bytes(), net.type) == (
        b"a",
        b"weights",
        "model",
    )
    saved = [each.path for each in run.artifacts if each.name == "out/log.txt"]
    assert [path.read_bytes() for path in saved if path and path.exists()] == [b"at the end"]


def test_what_is_left_out_is_named_and_nothing_fails(everything):
    _, done, *_ = everything
    assert "alert()" in last_line(done) and "strings in the history" in last_line(done)
    assert "is not captured" not in done.stderr and "cannot be read" not in done.stderr


def test_a_value_that_cannot_be_converted_costs_itself_and_one_warning():
    script = """
    import os, wandb

    class Odd:
        dtype, shape = None, None

    wandb.init(mode="disabled")
    page = wandb.Image(wandb.util.np.zeros((2, 2)))
    os.remove(page._path)
    for step in range(3):
        wandb.log({"odd": Odd(), "gone": page, "loss": step})
    """
    done = captured(script, env=environment(), differs=DISABLED)
    assert only_journal().series("loss") == [(0, 0), (1, 1), (2, 2)]
    assert (done.stderr.count("'odd'"), done.stderr.count("'gone'")) == (1, 1)


def test_a_kill_loses_no_call_and_a_resume_goes_on_after_it():
    script = """
    import os, sys, wandb
    run = wandb.init(id="job", resume="allow")
    run.define_metric("val", step_metric="epoch")
    run.log({"loss": 1})
    run.log({"loss": 2, "val": 0.5}, commit=False)
    if sys.argv[1:]:
        os.kill(os.getpid(), 9)
    """
    captured(script, arguments=["die"], status=-signal.SIGKILL, env=environment(), differs=KILLED)
    run = only_journal()
    assert (run.series("loss"), run.summary, run.status) == ([(0, 1), (1, 2)], {"val": 0.5}, "killed")
    captured(script, env=environment(WANDB_MODE="disabled"), differs=DISABLED)
    run = only_journal()
    assert (run.series("loss"), run.series("val")) == ([(0, 1), (1, 2), (2, 1), (3, 2)], [(0, 0.5)])


@pytest.mark.slow
def test_an_online_resume_goes_on_at_the_servers_step(stub):
    script = "import wandb\nwith wandb.init(id='job', resume='allow') as run:\n    run.log({'loss': 1})\n"
    for folder in ("one", "two"):
        captured(
            script,
            env=environment(TRACKHUB_DIR=folder),
            differs="each attempt has a folder of journals to itself",
        )
    assert [row["_step"] for row in stub.runs["job"].rows] == [0, 1]
    Path("two").rename(".trackhub")
    assert only_journal().series("loss") == [(1, 1)]


@pytest.mark.slow
def test_watch_tensors_figures_and_sync_tensorboard():
    captured(
        """
        import matplotlib.pyplot as plt, torch, wandb
        wandb.init(sync_tensorboard=True)
        from torch.utils.tensorboard import SummaryWriter
        model, writer = torch.nn.Linear(2, 1), SummaryWriter("events")
        wandb.watch(model, log="all", log_freq=1)
        for step in (100, 200):
            wandb.log({"own": torch.tensor(step / 100, requires_grad=True), "global_step": step})
            model(torch.ones(2)).sum().backward()
            writer.add_scalar("loss", 1, step)
        wandb.log({"figure": wandb.Image(plt)})
        writer.close()
        wandb.finish()
        """,
        env=environment(),
        differs=SEVERAL,
    )
    run = only_journal()
    assert (run.series("loss"), run.series("own")) == ([(100, 1), (200, 1)], [(100, 1), (200, 2)])
    assert {(each.name, each.step) for each in run.media if "bias" not in each.name} == {
        ("figure", 200),
        *((f"{kind}/weight", step) for kind in ("gradients", "parameters") for step in (100, 200)),
    }


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "dir = 'copy'"])
def test_wandb_gets_a_second_copy_only_in_another_place(options):
    Path("pyproject.toml").write_text(f"[tool.trackhub.trackers.wandb]\n{options}\n", encoding="utf-8")
    captured("import wandb\nwandb.init()\nwandb.log({'loss': 1})\n", to=None, env=environment())
    (own,) = offline_runs().values()
    assert [set(row) - {"_step", "_runtime", "_timestamp"} for row in own.rows] == [{"loss"}]
    assert [each.series("loss") for each in offline_runs("copy").values()] == ([[(0, 1)]] if options else [])


def test_axes_and_incremental_tables_are_captured_and_imported():
    captured(
        """
        import wandb
        run = wandb.init(project="p", name="grown")
        run.define_metric("train/*", step_metric="hours")
        table = wandb.Table(columns=["text"], log_mode="INCREMENTAL")
        for hours, texts in [(0.5, "ab"), (1.5, "c")]:
            for text in texts:
                table.add_data(text)
            run.log({"train/loss": 1 / hours, "hours": hours, "said": table})
        run.finish()
        """
    )
    cli("import", "wandb", "--dir", "imported")
    for (run,) in (journals(), journals("imported")):
        assert run.axes == {"train/loss": "hours"}
        assert [each.value.rows for each in run.media] == [[[0, "a"], [0, "b"]], [[1, "c"]]]


def test_a_used_artifact_is_an_input():
    source = "import wandb; run = wandb.init(); run.use_artifact('team/vision/base:v3', type='model'); run.finish()"
    captured(source, env=environment(WANDB_MODE="disabled"), differs=DISABLED)
    (used,) = only_journal().inputs
    assert (used.name, used.type, used.uri) == ("base:v3", "model", "wandb:team/vision/base:v3")


@pytest.mark.slow
def test_an_artifact_that_is_used_online_is_captured_and_imported(stub):
    script = """
    import wandb
    with wandb.init(project="demo", name="first") as run:
        base = run.log_artifact("train.py", name="base", type="model").wait()
    with wandb.init(project="demo", name="second") as run:
        run.use_artifact(base)
    """
    captured(script, env=environment())
    cli("import", "wandb", "--dir", "imported")
    for _, second in (journals(), journals("imported")):
        assert [(each.name, each.type) for each in second.inputs] == [("base:v0", "model")]
