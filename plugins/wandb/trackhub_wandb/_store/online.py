"""An online run's store: the server, asked through the SDK's own connection."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trackhub.plugin import RunInfo, RunRefused
from trackhub_wandb import _sdk
from trackhub_wandb._destination import Target
from trackhub_wandb._format.names import LEDGER, OWN, RECEIPT
from trackhub_wandb._store import labels as _labels
from trackhub_wandb._store import sdk_transfers
from trackhub_wandb._store.ledger import Held, Labels, Ledger, decode_marks
from trackhub_wandb._store.offline import mark_synced
from trackhub_wandb._store.versions import Version, own_in

# The fields from which the SDK resumes, so that both agree on where the history ends.
_RUN = """query TrackhubRun($entity: String, $project: String, $name: String!) {
  model(name: $project, entityName: $entity) {
    entity { name }
    bucket(name: $name, missingOk: true) {
      id displayName notes state config tags summaryMetrics historyLineCount historyTail
    }
  }
}"""
_FILES = """query TrackhubFiles(
  $entity: String!, $project: String!, $name: String!, $files: [String], $n: Int
) {
  project(name: $project, entityName: $entity) {
    run(name: $name) { files(names: $files, first: $n) { edges { node { name sizeBytes url } } } }
  }
}"""
_HISTORY = """query TrackhubHistory(
  $entity: String!, $project: String!, $name: String!, $first: Int64!, $end: Int64!, $n: Int!
) {
  project(name: $project, entityName: $entity) {
    run(name: $name) { history(minStep: $first, maxStep: $end, samples: $n) }
  }
}"""
_OUTPUTS = """query TrackhubOutputs($entity: String!, $project: String!, $name: String!, $after: String) {
  project(name: $project, entityName: $entity) {
    run(name: $name) {
      outputArtifacts(after: $after, first: 200) {
        pageInfo { hasNextPage endCursor }
        edges { node { id state metadata aliases { alias } } }
      }
    }
  }
}"""
_VERSION = "query TrackhubVersion($id: ID!) { artifact(id: $id) { id state metadata aliases { alias } } }"
_TYPE = """query TrackhubType($entity: String!, $project: String!, $name: String!) {
  project(name: $project, entityName: $entity) { artifact(name: $name) { artifactType { name } } }
}"""
_CONTENTS = """query TrackhubContents($id: ID!, $after: String) {
  artifact(id: $id) {
    files(after: $after, first: 500) {
      pageInfo { hasNextPage endCursor }
      edges { node { name: displayName sizeBytes url } }
    }
  }
}"""
_CONSOLE = """query TrackhubConsole($entity: String!, $project: String!, $name: String!, $n: Int!) {
  project(name: $project, entityName: $entity) {
    run(name: $name) { logLines(last: $n) { edges { node { line } } } }
  }
}"""
# As in the SDK's public API: by the server's own id, which does not count as resuming the run.
_LABEL = """mutation TrackhubLabel($id: String!, $name: String, $tags: [String!], $notes: String) {
  upsertBucket(input: {id: $id, displayName: $name, tags: $tags, notes: $notes}) { bucket { id } }
}"""
_CONSOLE_LINES = 10_000
_FILES_PER_REQUEST = 100
_ROWS_PER_REQUEST = 1000


def connect(run: RunInfo, target: Target) -> OnlineStore:
    """For the first use in a delivery."""
    _sdk.prepare_process(run)
    return OnlineStore(target)


def find(run: RunInfo, target: Target) -> tuple[OnlineStore, Held]:
    """For a run that earlier attempts have made."""
    store = connect(run, target)
    if (held := store.look()).exists:
        return store, held
    if run.state.get("created") == target.id:
        raise RunRefused(f"The W&B run {target.id} has been deleted.")
    raise ConnectionError(f"{target.location} does not show the run {target.id} yet.")


def edit(run: RunInfo, target: Target, name: str, tags: Sequence[str], note: str | None) -> None:
    store, held = find(run, target)
    store.label(_labels.edited(run, target, held.labels, name, tags, note))
    mark_synced(Path(target.folder), str(target.id), run)


class OnlineStore:
    def __init__(self, target: Target) -> None:
        self.server = _sdk.Server(target.base_url)
        self._ask = self.server.ask
        self._path = {"entity": target.entity, "project": target.project, "name": target.id}
        self._summary: dict[str, Any] = {}
        self._last_step = -1
        self._id = ""
        self.state: Any = None

    @property
    def entity(self) -> str | None:
        """The target may leave it to the server, which tells at the first look."""
        return self._path["entity"]

    def look(self) -> Held:
        project = self._ask(_RUN, self._path)["model"]
        if not project or not (run := project["bucket"]):
            return Held()
        self._path["entity"] = project["entity"]["name"]
        self._summary = json.loads(run["summaryMetrics"] or "{}")
        self._id, self.state = run["id"], run["state"]
        tail = json.loads(run["historyTail"] or "[]")
        last_row: dict[str, Any] = json.loads(tail[-1]) if tail else {OWN: None}
        self._last_step = int(last_row.get("_step", -1))
        config = json.loads(run["config"] or "{}")
        return Held(
            ledger=Ledger.decode(self._summary.get(LEDGER)),
            # After a row of the user's own, only the summary still has the last of ours.
            last_row=decode_marks(last_row.get(OWN, self._summary.get(OWN))),
            receipt=self._summary.get(RECEIPT),
            row_count=run["historyLineCount"] or 0,
            config={key: item.get("value") for key, item in config.items() if isinstance(item, dict)},
            labels=Labels(run["displayName"], run["tags"] or [], run["notes"]),
            exists=True,
            running=self.state == "running",
        )

    def summary(self) -> dict[str, Any]:
        return dict(self._summary)

    def label(self, labels: Labels) -> None:
        """Change the run that the last look found, without opening it."""
        self._ask(_LABEL, {"id": self._id, **labels._asdict()})

    def console(self) -> str:
        """Return the end of the Logs tab."""
        edges = self._of_run(_CONSOLE, {"n": _CONSOLE_LINES}, "logLines").get("edges", ())
        return "".join(edge["node"]["line"].removesuffix("\n") + "\n" for edge in edges)

    def text(self, name: str) -> str:
        """Return one of the run's files, or nothing."""
        edges = self._of_run(_FILES, {"files": [name], "n": 1}, "files").get("edges")
        if not edges or not edges[0]["node"]["sizeBytes"]:
            return ""
        with tempfile.TemporaryDirectory() as scratch:
            self.download(edges[0]["node"], Path(scratch, "file"))
            return Path(scratch, "file").read_text("utf-8", "replace")

    def files_of(self, version: Version) -> Iterator[Mapping[str, Any]]:
        page: dict[str, Any] = {"hasNextPage": True, "endCursor": None}
        while page["hasNextPage"]:
            files = self._ask(_CONTENTS, {"id": version.id, "after": page["endCursor"]})["artifact"]["files"]
            yield from (edge["node"] for edge in files["edges"])
            page = files["pageInfo"]

    def download(self, file: Mapping[str, Any], path: Path) -> None:
        sdk_transfers.download(self.server, file["url"], file["sizeBytes"], path.absolute())

    def missing(self, files: set[str]) -> set[str]:
        """Return those of the run's media files that are not stored yet."""
        names, stored = sorted(files), set[str]()
        for first in range(0, len(names), _FILES_PER_REQUEST):
            page = {"files": names[first : first + _FILES_PER_REQUEST], "n": _FILES_PER_REQUEST}
            edges = self._of_run(_FILES, page, "files").get("edges", ())
            stored.update(edge["node"]["name"] for edge in edges if edge["node"]["sizeBytes"])
        return files - stored

    def versions(self, run: RunInfo) -> list[Version]:
        """Return the committed versions that trackhub has logged, under each record that they stand for."""
        found: dict[str, Version | None] = {}
        page: dict[str, Any] = {"after": None}
        while outputs := self._of_run(_OUTPUTS, page, "outputArtifacts"):
            found |= {edge["node"]["id"]: _committed(edge["node"]) for edge in outputs["edges"]}
            if not outputs["pageInfo"]["hasNextPage"]:
                break
            page = {"after": outputs["pageInfo"]["endCursor"]}
        versions = [each for each in found.values() if each and each.own]
        for id, own in run.state.get("merged", {}).values():
            if version := found[id] if id in found else self.committed(id):
                versions.append(version._replace(own=own))
        return versions

    def note_if_merged(
        self, run: RunInfo, own: Mapping[str, Any], shown: Version, before: Sequence[Version]
    ) -> None:
        """W&B makes no second version of the same bytes, and a version's metadata can describe only one record."""
        sharing = [each.own for each in before if each.id == shown.id]
        if sharing or shown.own.get("key") != own["key"]:
            notes = {f"{shown.id} {each['slot']}": [shown.id, dict(each)] for each in [*sharing, own]}
            run.state["merged"] = run.state.get("merged", {}) | notes

    def committed(self, id: str) -> Version | None:
        return _committed(self._ask(_VERSION, {"id": id})["artifact"])

    def type_of(self, name: str) -> str | None:
        project = self._ask(_TYPE, self._path | {"name": f"{name}:latest"})["project"]
        return str(project["artifact"]["artifactType"]["name"]) if project and project["artifact"] else None

    def _of_run(self, query: str, variables: Mapping[str, Any], field: str) -> dict[str, Any]:
        """A new run may not show yet."""
        project = self._ask(query, {**self._path, **variables})["project"]
        return dict(((project or {}).get("run") or {}).get(field) or {})

    def history(self) -> Iterator[dict[str, Any]]:
        """Yield every row, up to where the last look found the end."""
        for first in range(0, self._last_step + 1, _ROWS_PER_REQUEST):
            page = {"first": first, "end": first + _ROWS_PER_REQUEST, "n": _ROWS_PER_REQUEST}
            yield from map(json.loads, self._ask(_HISTORY, self._path | page)["project"]["run"]["history"])


def _committed(node: Mapping[str, Any] | None) -> Version | None:
    if not node or node["state"] != "COMMITTED":
        return None
    return Version(own_in(node["metadata"]), [each["alias"] for each in node["aliases"]], node["id"])
