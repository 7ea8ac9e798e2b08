"""A run's inputs, as MLflow's datasets. MLflow links a name and digest to a run once, however often it is told."""

from __future__ import annotations

import json

from mlflow.entities import Dataset, DatasetInput, InputTag, Run

from trackhub.plugin import Input, RecordRejected
from trackhub_mlflow._format import names, uris
from trackhub_mlflow._store.run import StoredRun

_CONTEXT = "mlflow.data.context"
_DIGEST = "trackhub.digest"
"""The whole digest, or "none"."""
_DIGEST_LENGTH = 36


def log(run: StoredRun, input: Input) -> None:
    scheme = uris.scheme(input.uri)
    if scheme in ("http", "https"):
        kind, source = "http", {"url": input.uri}
    else:
        kind, source = scheme[:_DIGEST_LENGTH] or "local", {"uri": input.uri}
    # MLflow tells datasets apart by their digests, so those that are too long must not merely be cut.
    digest = input.digest or names.short_hash(input.uri)
    if len(digest) > _DIGEST_LENGTH:
        digest = f"{digest[:12]}-{names.short_hash(digest)}"
    tags = [InputTag(_CONTEXT, input.type), InputTag(_DIGEST, input.digest or "none")]
    dataset = DatasetInput(Dataset(input.name, digest, kind, json.dumps(source)), tags)
    if error := run.refusals.insist(lambda: run.client.log_inputs(run.id, [dataset])):
        raise RecordRejected(f"MLflow does not take the input {input.name}. ({error})")


def stored(run: Run) -> list[tuple[str, str | None]]:
    return [
        (each.dataset.name, None if tag.value == "none" else tag.value)
        for each in (run.inputs.dataset_inputs if run.inputs else ())
        for tag in each.tags
        if tag.key == _DIGEST
    ]
