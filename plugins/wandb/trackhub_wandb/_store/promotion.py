"""`trackhub promote`: the version is linked into a collection of the run's project, as `Artifact.link()` does."""

from __future__ import annotations

from trackhub.plugin import Artifact, RunInfo, SetupError
from trackhub_wandb._destination import Target
from trackhub_wandb._store.online import OnlineStore
from trackhub_wandb._store.versions import key_of

_LINK = (
    """mutation TrackhubLink($input: LinkArtifactInput!) { linkArtifact(input: $input) { versionIndex } }"""
)


def promote(run: RunInfo, target: Target, artifact: Artifact, model: str, alias: str | None) -> str:
    store, key = OnlineStore(target, patient=True), key_of(run, artifact)
    held = store.versions(run) if store.look().exists else []
    if not (version := next((each for each in held if each.own["key"] == key), None)):
        raise SetupError("W&B does not have the model's files.")
    link = {
        "artifactID": version.id,
        "artifactPortfolioName": model,
        "entityName": store.entity,
        "projectName": target.project,
        "aliases": [{"artifactCollectionName": model, "alias": alias}] if alias else [],
    }
    number = store.server.ask(_LINK, {"input": link})["linkArtifact"]["versionIndex"]
    collection = f"{store.entity}/{target.project}/{model}"
    return f"{collection}:v{number}" + (f" and {collection}:{alias}" if alias else "")
