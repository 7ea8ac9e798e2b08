"""What an online run holds, as the server tells. Delivery goes on without any of these answers."""

from __future__ import annotations

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trackhub.plugin import AccessDenied, RunInfo, RunRefused
from trackhub_wandb._destination import Target
from trackhub_wandb._format.names import OWN
from trackhub_wandb._store import limits
from trackhub_wandb._store.ledger import Labels, Receipt, StoredRun, decode_marks
from trackhub_wandb._store.server import Server
from trackhub_wandb._store.versions import Version, own_in

# The SDK asks this when it resumes. So every server answers it, and both agree on where the history ends.
_RUN = """query RunResumeStatus($project: String, $entity: String, $name: String!) {
  model(name: $project, entityName: $entity) {
    entity { name }
    bucket(name: $name, missingOk: true) { id displayName notes config tags summaryMetrics historyTail }
  }
}"""
_STATE = """query TrackhubState($entity: String!, $project: String!, $name: String!) {
  project(name: $project, entityName: $entity) { run(name: $name) { state stopped } }
}"""
_FEATURES = "query ServerFeaturesQuery { serverInfo { features { name isEnabled } } }"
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
_ARTIFACTS = """query TrackhubArtifacts($entity: String!, $project: String!, $name: String!, $after: String) {
  project(name: $project, entityName: $entity) {
    run(name: $name) {
      artifacts: %s(after: $after, first: 200) {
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


class OnlineStore:
    def __init__(self, target: Target, *, patient: bool) -> None:
        """`patient`: whether to wait for the rate limit."""
        self.server = Server(target.base_url)
        self._patient = patient
        self._path = {"entity": target.entity, "project": target.project, "name": target.id}
        self._next_step = 0
        self._id = ""

    @property
    def entity(self) -> str | None:
        """The target may leave it to the server, which tells at the first look."""
        return self._path["entity"]

    def look(self) -> StoredRun:
        project = self._ask(_RUN, self._path)["model"]
        if not project or not (run := project["bucket"]):
            return StoredRun()
        self._path["entity"], self._id = project["entity"]["name"], run["id"]
        summary = json.loads(run["summaryMetrics"] or "{}")
        tail = json.loads(run["historyTail"] or "[]")
        last_row: dict[str, Any] = json.loads(tail[-1]) if tail else {OWN: None}
        self._next_step = int(last_row.get("_step", -1)) + 1
        config = json.loads(run["config"] or "{}")
        return StoredRun(
            # After a row of the user's own, only the summary still has the last of ours.
            last_row=decode_marks(last_row.get(OWN, summary.get(OWN))),
            next_step=self._next_step,
            summary=summary,
            config={key: item.get("value") for key, item in config.items() if isinstance(item, dict)},
            labels=Labels(run["displayName"], run["tags"] or [], run["notes"]),
            exists=True,
        )

    def state(self) -> tuple[str | None, bool]:
        """Return the state of the run that the last look found, and whether its stop button was pressed."""
        with contextlib.suppress(ConnectionError):
            run = (self._ask(_STATE, self._path)["project"] or {}).get("run") or {}
            return run.get("state"), bool(run.get("stopped"))
        return None, False

    def features(self) -> set[str]:
        return {
            each["name"] for each in self._ask(_FEATURES, {})["serverInfo"]["features"] if each["isEnabled"]
        }

    def label(self, labels: Labels) -> None:
        """Change the run that the last look found, without opening it."""
        self._ask(_LABEL, {"id": self._id, **labels._asdict()})

    def console(self) -> str:
        """Return the end of the Logs tab."""
        edges = self._of_run(_CONSOLE, {"n": _CONSOLE_LINES}, "logLines").get("edges", ())
        return "".join(edge["node"]["line"].removesuffix("\n") + "\n" for edge in edges)

    def text(self, name: str) -> str:
        return self.content(name).decode(errors="replace")

    def content(self, name: str) -> bytes:
        """Return one of the run's files, or nothing."""
        edges = self._of_run(_FILES, {"files": [name], "n": 1}, "files").get("edges")
        if not edges or not edges[0]["node"]["sizeBytes"]:
            return b""
        with tempfile.TemporaryDirectory() as scratch:
            self.download(edges[0]["node"], Path(scratch, "file"))
            return Path(scratch, "file").read_bytes()

    def files_of(self, version: Version) -> Iterator[Mapping[str, Any]]:
        page: dict[str, Any] = {"hasNextPage": True, "endCursor": None}
        while page["hasNextPage"]:
            files = self._ask(_CONTENTS, {"id": version.id, "after": page["endCursor"]})["artifact"]["files"]
            yield from (edge["node"] for edge in files["edges"])
            page = files["pageInfo"]

    def download(self, file: Mapping[str, Any], path: Path) -> None:
        self.server.download(file["url"], path)

    def missing(self, files: set[str]) -> set[str]:
        """Return those of the run's media files that are not stored yet."""
        names, stored = sorted(files), set[str]()
        for first in range(0, len(names), _FILES_PER_REQUEST):
            page = {"files": names[first : first + _FILES_PER_REQUEST], "n": _FILES_PER_REQUEST}
            edges = self._of_run(_FILES, page, "files").get("edges", ())
            stored.update(edge["node"]["name"] for edge in edges if edge["node"]["sizeBytes"])
        return files - stored

    def _artifacts(self, field: str) -> Iterator[dict[str, Any]]:
        """Yield the committed versions among the run's `inputArtifacts` or `outputArtifacts`."""
        page: dict[str, Any] = {"after": None}
        while found := self._of_run(_ARTIFACTS % field, page, "artifacts"):
            yield from (edge["node"] for edge in found["edges"] if edge["node"]["state"] == "COMMITTED")
            if not found["pageInfo"]["hasNextPage"]:
                break
            page = {"after": found["pageInfo"]["endCursor"]}

    def inputs(self) -> list[tuple[str, str | None]]:
        """Return the name and digest of each input that trackhub has put into the run's lineage."""
        notes = (
            (json.loads(each["metadata"] or "{}") or {}).get(OWN)
            for each in self._artifacts("inputArtifacts")
        )
        return [(own["name"], own.get("digest")) for own in notes if own]

    def versions(self, run: RunInfo) -> list[Version]:
        """Return the committed versions that trackhub has logged, under each record that they stand for."""
        found = {each["id"]: _version(each) for each in self._artifacts("outputArtifacts")}
        versions = [each for each in found.values() if each.own]
        for id, own in run.state.get("merged", {}).values():
            if version := found.get(id) or self.committed(id):
                versions.append(version._replace(own=own_in(json.dumps({OWN: own}))))
        return versions

    def committed(self, id: str) -> Version | None:
        node = self._ask(_VERSION, {"id": id})["artifact"]
        return _version(node) if node and node["state"] == "COMMITTED" else None

    def type_of(self, name: str) -> str | None:
        project = self._ask(_TYPE, self._path | {"name": f"{name}:latest"})["project"]
        return str(project["artifact"]["artifactType"]["name"]) if project and project["artifact"] else None

    def _ask(self, query: str, variables: Mapping[str, Any]) -> Any:
        return self.server.ask(query, variables, patient=self._patient)

    def _of_run(self, query: str, variables: Mapping[str, Any], field: str) -> dict[str, Any]:
        """A new run may not show yet."""
        project = self._ask(query, {**self._path, **variables})["project"]
        return dict(((project or {}).get("run") or {}).get(field) or {})

    def history(self) -> Iterator[dict[str, Any]]:
        """Yield every row, up to where the last look found the end."""
        for first in range(0, self._next_step, _ROWS_PER_REQUEST):
            page = {"first": first, "end": first + _ROWS_PER_REQUEST, "n": _ROWS_PER_REQUEST}
            yield from map(json.loads, self._ask(_HISTORY, self._path | page)["project"]["run"]["history"])


def try_look(run: RunInfo, target: Target, store: OnlineStore) -> StoredRun | None:
    """Return None if the server does not say."""
    try:
        held = store.look()
    except (ConnectionError, AccessDenied):
        return None
    note_existence(run, target, held)
    return held


def note_existence(run: RunInfo, target: Target, held: StoredRun) -> None:
    if held.exists:
        run.state["created"] = target.id
    elif run.state.get("created") == target.id:
        raise RunRefused(f"The W&B run {target.id} has been deleted.")


def is_catching_up(run: RunInfo, held: StoredRun) -> bool:
    """Tell whether rows that were sent a moment ago do not show yet."""
    receipts = (held.receipt, Receipt.decode(run.state.get("receipt")))
    return any(each.next_step > held.next_step and time.time() - each.time < limits.LAG for each in receipts)


def _version(node: Mapping[str, Any]) -> Version:
    return Version(own_in(node["metadata"]), [each["alias"] for each in node["aliases"]], node["id"])
