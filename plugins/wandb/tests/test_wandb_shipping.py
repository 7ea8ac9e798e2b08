"""Inputs and promotion. What the hosted service does with a reference or a link is only the stub's word."""

import copy

import pytest
from cli_support import cli
from wandb_support import INLINE, cursor, file

import trackhub
from trackhub.plugin import digest


@pytest.mark.essential
@pytest.mark.slow
def test_inputs_are_references_in_the_lineage(stub, tmp_path):
    runs = []
    for _ in range(2):
        with trackhub.start("demo", trackers=INLINE) as run:
            run.use_artifact(file("model.pt", "parent"), type="model")
            run.use_artifact(f"{stub.url}/download/corpus", name="corpus")
        runs.append(run)
    cursor(run).unlink()
    assert cli("sync", run.id).status == 0

    assert [sorted(stub.runs[each.id].inputs) for each in runs] == [[0, 1], [0, 1]]
    corpus, parent = sorted(stub.committed(), key=lambda each: each.name)
    assert (parent.name, parent.type, parent.run) == ("input-model-model.pt", "model", None)
    assert parent.manifest["model.pt"]["ref"] == (tmp_path / "model.pt").as_uri()
    assert parent.manifest["model.pt"]["digest"] == digest(tmp_path / "model.pt")
    assert corpus.manifest["corpus"]["ref"] == f"{stub.url}/download/corpus"
    assert (parent.files, corpus.files) == ({}, {})
    assert "download" not in stub.operations

    assert cli("verify", run.id).status == 0
    stub.runs[run.id].inputs.remove(stub.versions.index(corpus))
    assert "it lacks 'corpus'" in cli("verify", run.id).out


@pytest.mark.slow
def test_the_best_weights_are_linked_once_also_after_clean(stub):
    def promote(*name):
        return cli("promote", "winner", *name, "--as", "digits", "--alias", "prod")

    def linked():
        return [
            (stub.versions[at].files["last.pt"], aliases)
            for at, aliases in stub.collections["digits"].items()
        ]

    with trackhub.start("demo", name="winner", trackers=INLINE) as run:
        for loss in (1, 2):
            run.step({"loss": loss})
            run.log_checkpoint(file("last.pt", f"weights {loss}"), metric="loss", mode="min")
    first = promote()
    assert first.out.endswith(" is team/demo/digits:v0 and team/demo/digits:prod\n"), first.err
    assert "freed" in cli("clean", "winner").out
    assert promote().out == first.out
    assert linked() == [(b"weights 1", {"prod"})]

    before = copy.deepcopy((stub.runs, stub.versions, stub.collections))
    stub.fault = lambda operation: 403 if operation == "TrackhubLink" else None
    refused = promote("last")
    assert refused.status == 1
    assert "wandb has not registered" in refused.err
    assert (stub.runs, stub.versions, stub.collections) == before

    stub.fault = lambda operation: None
    assert "digits:v1" in promote("last").out
    assert promote().out == first.out
    assert linked() == [(b"weights 1", {"prod"}), (b"weights 2", set())]
