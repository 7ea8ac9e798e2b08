"""A script that writes to several real trackers at once."""

from pathlib import Path

import pytest
from all_stores import STORES
from capturing import SEVERAL, captured, last_line, only_journal
from scripts import command


@pytest.mark.slow
def test_three_sdks_are_one_run_that_only_the_fourth_tracker_gets():
    source = """
        import mlflow, pathlib, wandb
        from tensorboardX import SummaryWriter

        wandb.init(project="pets", name="both", config={"lr": 0.1})
        writer = SummaryWriter("board")
        with mlflow.start_run():
            for step in range(5):
                loss = 1 / (step + 3)
                wandb.log({"loss": loss})
                writer.add_scalar("loss", loss, step)
                mlflow.log_metrics({"loss": loss, "only_here": 1.0}, step)
                for name, save in (("last.pt", wandb.save), ("notes.bin", mlflow.log_artifact)):
                    pathlib.Path(name).write_text(f"weights of {name} at {step}")
                    save(name)
        print("about to fail")
        raise ValueError("no luck")
    """
    done = captured(source, to=None, status=1, differs=SEVERAL)
    run, loss = only_journal(), [(step, 1 / (step + 3)) for step in range(5)]
    assert (run.project, run.name, run.status, run.params) == ("pets", "both", "failed", {"lr": 0.1})
    assert run.series("loss") == loss and len(run.series("only_here")) == 5
    assert "about to fail" in run.console and "ValueError: no luck" in run.error
    assert last_line(done) == "captured 1 run from mlflow, tensorboard, wandb: 1 param, 10 values, 10 files."
    assert {path.name for path in run.dir.glob("trackers/*")} == {
        "dvclive",
        "probe",
    }  # The second is the tests' own.
    (stored,) = STORES["dvclive"].stored_runs(Path.cwd())
    assert (stored.series["loss"], stored.status) == (loss, "failed")
    for folder in (run.dir, Path("dvclive")):
        contents = (path.read_bytes() for path in folder.rglob("*") if path.is_file())
        kept = {each for each in contents if each.startswith(b"weights of")}
        assert kept == {b"weights of last.pt at 4", b"weights of notes.bin at 4"}
    command("verify", run.id)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calls", "trackers", "stores"),
    [
        (
            "import wandb; wandb.init(mode='disabled'); save = lambda path: wandb.save(path.replace('/', '/*'))",
            "mlflow",
            ["mlartifacts"],
        ),
        ("import mlflow; save = mlflow.log_artifact", "wandb,tensorboard", ["wandb", "runs"]),
    ],
    ids=["wandb.save", "mlflow.log_artifact"],
)
def test_each_store_keeps_only_the_newest_of_what_is_saved_again(calls, trackers, stores):
    source = f"""
        import contextlib, pathlib, time
        {calls}

        def has(store, text):
            with contextlib.suppress(OSError):
                return any(each.is_file() and each.read_text() == text for each in pathlib.Path(store).rglob("*.pt"))

        pathlib.Path("state").mkdir()
        for epoch in range(2):
            for given, name in (("last.pt", "last.pt"), ("state/", "state/adam.pt")):
                pathlib.Path(name).write_text(text := f"weights of {{name}} at {{epoch}}")
                save(given)
                # A version that is replaced before its turn would never reach the stores.
                deadline = time.monotonic() + 240
                while not all(has(store, text) for store in {stores}):
                    assert time.monotonic() < deadline, f"The {{text}} did not arrive."
                    time.sleep(0.1)
    """
    captured(source, to=trackers, differs="it logs only files")
    for store in (".trackhub", *stores):
        contents = (path.read_bytes() for path in Path(store).rglob("*") if path.is_file())
        kept = sorted(each for each in contents if each.startswith(b"weights of"))
        assert kept == [b"weights of last.pt at 1", b"weights of state/adam.pt at 1"], store
