"""Inputs and promotion. What the hosted service does with a link is only the stub's word."""

import pytest
from cli_support import cli
from trackhub_wandb._format.names import OWN
from wandb_support import INLINE, file

import trackhub
from trackhub.plugin import digest


def train():
    with trackhub.start("demo", name="winner", trackers=INLINE) as run:
        run.use_artifact(file("train.csv", "1,2"))
        for loss in (1, 2):
            run.step({"loss": loss})
            run.log_checkpoint(file("last.pt", f"weights {loss}"), metric="loss", mode="min")
    return run


@pytest.mark.slow
def test_the_best_weights_are_linked_into_a_collection(stub, tmp_path):
    train()
    (hosted,) = stub.runs.values()
    (stored,) = hosted.config[OWN]["inputs"]
    assert (stored["name"], stored["digest"]) == ("train.csv", digest(tmp_path / "train.csv"))

    stub.fault = lambda operation: 403 if operation == "TrackhubLink" else None
    refused = cli("promote", "winner", "--as", "digits", "--alias", "prod")
    assert refused.status == 1
    assert "wandb has not registered" in refused.err

    stub.fault = lambda operation: None
    done = cli("promote", "winner", "--as", "digits", "--alias", "prod")
    assert done.out.endswith(" is team/demo/digits:v0 and team/demo/digits:prod\n"), done.err
    ((number, aliases),) = stub.collections["digits"].items()
    assert (stub.versions[number].files["last.pt"], aliases) == (b"weights 1", ["prod"])
