"""What `trackhub promote` decides before it asks a registry. Each plugin tests its own."""

from pathlib import Path

import pytest
from cli_support import cli

import trackhub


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
