"""What `trackhub promote` decides before it asks a registry. Each plugin tests its own."""

from pathlib import Path

import pytest
from cli_support import cli

import trackhub
from trackhub._journal.folder import RunFolder
from trackhub._maintenance.promoting import chosen
from trackhub._reading.outline import outline_of


@pytest.fixture(autouse=True)
def _runs():
    Path("last.pt").write_bytes(b"weights")
    with trackhub.start("demo", name="winner", trackers={"tensorboard": {"inline": True}}) as run:
        run.log({"note": trackhub.Text("hello")})
        run.log_checkpoint("last.pt")
    trackhub.start("demo", name="empty", trackers=[]).finish()


def test_a_tracker_without_a_registry_says_so():
    done = cli("promote", "winner", "--as", "digits")
    assert (done.status, done.lines) == (1, ["tensorboard: it has no model registry"])
    assert "Nothing is registered" in done.err


def test_bad_input_is_refused():
    refusals = {
        ("loser", "--as", "digits"): "loser",
        ("empty", "--as", "digits"): "no checkpoint or model",
        ("winner", "modle", "--as", "digits"): "no file or rich value 'modle'",
        ("winner", "note", "--as", "digits"): "Name a model or a checkpoint",
        ("winner", "--as", "a/b"): "--as takes",
        ("winner", "--as", "digits", "--alias", "latest"): "for themselves",
        ("live", "--as", "digits"): "still running",
    }
    with trackhub.start("demo", name="live", trackers=[]):
        for arguments, words in refusals.items():
            assert cli("promote", *arguments).is_refusal(words), arguments


def trained(*, exports_at, metric="loss"):
    """The best of three steps is the second."""
    with trackhub.start("demo", trackers=[]) as run:
        for step, loss in enumerate((3, 1, 2), 1):
            run.step({"loss": loss})
            Path("net.pt").write_bytes(b"%d" % loss)
            run.log_checkpoint("net.pt", **({"metric": metric, "mode": "min"} if metric else {}))
            if step in exports_at:
                run.log_artifact("net.pt", name="model", type="model", metadata={"exported_with": "torch"})
    return run


@pytest.mark.parametrize(
    ("arguments", "slot", "step"),
    [
        ({"exports_at": []}, "best", 2),
        ({"exports_at": [1, 2, 3]}, None, 2),
        ({"exports_at": [1, 3], "metric": None}, None, 3),
    ],
)
def test_the_default_is_the_best_weights_as_they_were_exported(arguments, slot, step):
    logged = chosen(outline_of(RunFolder(trained(**arguments).dir)), None)
    assert (logged.slot, logged.file.step) == (slot, step)


def test_an_export_from_another_step_than_the_best_must_be_named():
    done = cli("promote", trained(exports_at=[3]).id, "--as", "digits")
    assert done.is_refusal("Name one: model, which loads anywhere, or checkpoint-loss-min:best")
