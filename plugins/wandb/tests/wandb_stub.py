"""A loopback stand-in for the W&B service, with faults. It keeps what the real client sends it."""

import base64
import contextlib
import copy
import gzip
import json
import math
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote

API_KEY = "0123456789" * 4
PROJECT = {"id": "p", "internalId": "p", "name": "demo", "entity": {"id": "e", "name": "team"}}

LONGEST = {"name": 128, "project": 128, "groupName": 128, "jobType": 64}
# The parts of a run that travel apart, and so can show at different times.
PARTS = {
    "config": ["fields"],
    "rows": ["lines"],
    "summary": ["summary", "state", "console"],
    "files": ["files", "inputs"],
}


class Refusal(Exception):
    pass


@dataclass
class HostedRun:
    fields: dict = field(default_factory=dict)  # as upserted
    lines: dict = field(default_factory=dict)  # history, by the offset that the client gave
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    console: dict = field(default_factory=dict)  # by offset, like the history
    inputs: list = field(default_factory=list)  # the numbers of the versions that it has used
    state: str = "running"
    stopped: bool = False

    @property
    def rows(self):
        return [json.loads(line) for _, line in sorted(self.lines.copy().items())]

    @property
    def config(self):
        return {key: item["value"] for key, item in json.loads(self.fields.get("config", "{}")).items()}

    @property
    def logs(self):
        """The lines of the Logs tab. The client puts the level and the time before each."""
        lines = (line for _, line in sorted(self.console.copy().items()))
        return [re.sub(r"^(ERROR )?\d{4}-\S+ ", "", line) for line in lines]

    def series(self, name):
        return [(row["trainer/global_step"], row[name]) for row in self.rows if name in row]


@dataclass
class Version:
    name: str
    type: str
    digest: str
    metadata: dict
    aliases: set
    files: dict = field(default_factory=dict)
    manifest: dict = field(default_factory=dict)
    committed: bool = False
    deleted: bool = False
    run: str | None = None
    client_ids: set = field(default_factory=set)


class Stub:
    """`fault(operation)` may return an HTTP status, "hang", or "lost" (do the work, then answer 504).

    A query that it does not know is refused, and so is each operation in `unknown`.
    """

    def __init__(self):
        self.runs = {}
        self.versions = []
        self.collections = {}  # each linked version's aliases, by its number
        self.deleted = set()
        self.marked = set()
        self.fault = lambda operation: None
        self.delay = 0
        self.unknown = set()
        self.key = API_KEY
        self.operations = []
        self.rows_sent = 0
        self._lags = {}
        self._past = []
        self._quota_returns_at = 0
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self):
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    def lag(self, **seconds):
        """Answer queries about each of these `PARTS` from how it stood that long ago. Without any, catch up."""
        with self._lock:
            self._lags, self._past = seconds, [(-math.inf, *copy.deepcopy((self.runs, self.versions)))]

    def use_up_quota(self, seconds):
        """Answer each query with 429 for that long."""
        self._quota_returns_at = time.monotonic() + seconds

    def headers(self, status):
        if status != 429:
            return {}
        reset = max(math.ceil(self._quota_returns_at - time.monotonic()), 1)
        return {"RateLimit-Limit": "100", "RateLimit-Remaining": "0", "RateLimit-Reset": str(reset)}

    def delete(self, name):
        self.deleted.add(name)
        del self.runs[name]

    def committed(self, prefix=""):
        return [
            each
            for each in self.versions
            if each.committed and not each.deleted and each.name.startswith(prefix)
        ]

    def answer(self, path, headers, body):
        kind = None
        if path == "/graphql":
            request = json.loads(body)
            kind, operation = re.search(r"(query|mutation) (\w+)", request["query"]).groups()
            if operation == "RunResumeStatus" and "wandbConfig" not in request["query"]:
                operation = "TrackhubRun"  # So that a test can tell the plugin's from the SDK's.
            if operation == "TrackhubArtifacts":
                operation = "TrackhubInputs" if "inputArtifacts" in request["query"] else "TrackhubOutputs"
            view = self._lagging() if kind == "query" and self._lags else self
            work = self._refuse if operation in self.unknown else getattr(view, "_" + operation, self._refuse)
            arguments = [request.get("variables") or {}]
            if types := re.findall(
                r"(\w+): *__type\(", request["query"]
            ):  # Older releases ask what there is.
                work, arguments = dict.fromkeys, [types, {"fields": [], "inputFields": []}]
        elif path.endswith("/file_stream"):
            operation, work, arguments = "stream", self._stream, [path.split("/")[-2], json.loads(body)]
        elif path.startswith("/upload/"):
            operation, work, arguments = "upload", self._upload, [*path.split("/", 4)[2:], body]
        elif path.startswith("/download/"):
            operation, work, arguments = "download", self._download, path.split("/", 4)[2:]
        elif path == "/oidc/token":
            known = parse_qs(body.decode())["assertion"] == [self.key]
            return (200, {"access_token": self.key, "expires_in": 3600}) if known else (401, {})
        else:
            return 404, {}
        key = base64.b64encode(f"api:{self.key}".encode()).decode()
        if operation != "upload" and headers.get("Authorization") not in (
            f"Basic {key}",
            f"Bearer {self.key}",
        ):
            return 401, {"errors": [{"message": "user is not logged in"}]}
        self.operations.append(operation)
        time.sleep(self.delay)
        if kind == "query" and time.monotonic() < self._quota_returns_at:
            return 429, {"errors": [{"message": "rate limit exceeded"}]}
        fault = self.fault(operation)
        if fault == "hang":
            self._stopped.wait()
            return 503, {}
        if isinstance(fault, int):
            return fault, {}
        try:
            with self._lock:
                result = work(*arguments)
                if self._lags and kind != "query":
                    self._past.append((time.monotonic(), *copy.deepcopy((self.runs, self.versions))))
        except Refusal as refusal:
            return refusal.args[0], {"errors": [{"message": refusal.args[1]}]}
        if operation == "download":
            return 200, result
        if fault == "lost":
            return 504, {}
        return 200, {"data": result} if path == "/graphql" else result or {}

    def _refuse(self, _):
        raise Refusal(400, "Cannot query this field")

    def _lagging(self):
        def then(part):
            moment = time.monotonic() - self._lags.get(part, 0)
            return next(each for each in reversed(self._past) if each[0] <= moment)

        view = copy.copy(self)
        view.runs, view.versions = {name: HostedRun() for name in then("config")[1]}, then("files")[2]
        for part, attributes in PARTS.items():
            for name, run in then(part)[1].items():
                for attribute in attributes if name in view.runs else ():
                    setattr(view.runs[name], attribute, getattr(run, attribute))
        return view

    def _stream(self, name, request):
        if name not in self.runs:
            raise Refusal(404, "run not found")
        run, files = self.runs[name], request.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run.lines.update(enumerate(history["content"], history["offset"]))
            self.rows_sent += len(history["content"])
        if console := files.get("output.log"):
            run.console.update(enumerate(console["content"], console["offset"]))
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        if request.get("complete"):
            run.state = {0: "finished", 255: "killed"}.get(request.get("exitcode", 0), "failed")
        return {"stopped": run.stopped}

    def _upload(self, kind, owner, name, body):
        if kind == "manifest":
            self.versions[int(owner)].manifest = json.loads(body)["contents"]
        else:
            (self.runs[owner] if kind == "run" else self.versions[int(owner)]).files[name] = body

    def _download(self, kind, owner, name):
        return (self.runs[owner] if kind == "run" else self.versions[int(owner)]).files[name]

    def _file(self, kind, owner, name, files):
        link = self._link(kind, owner, name, "download")
        return {"node": {"name": name, "sizeBytes": len(files.get(name, b"")), "url": link}}

    def _link(self, kind, owner, name, way="upload"):
        return f"{self.url}/{way}/{kind}/{owner}/{quote(name)}"

    def _Viewer(self, _):
        viewer = {"id": "v", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer}

    def _ServerFeaturesQuery(self, _):
        return {"serverInfo": {"features": [{"name": "MARK_RUN_FILES_UPLOADED", "isEnabled": True}]}}

    def _UpsertBucket(self, variables):
        name = variables.get("name") or variables["id"]
        if name in self.deleted:
            raise Refusal(409, f"run {name} was previously created and deleted; try a new run id")
        too_long = [key for key, most in LONGEST.items() if len(variables.get(key) or "") > most]
        if too_long or any(len(tag) > 64 for tag in variables.get("tags") or ()):
            raise Refusal(400, f"{too_long or 'a tag'} exceeds the limit on its length")
        inserted = name not in self.runs
        run = self.runs.setdefault(name, HostedRun())
        run.fields.update({key: value for key, value in variables.items() if value is not None})
        if not variables.get("id"):
            run.state = "running"
        project = {**PROJECT, "name": run.fields["project"]}
        return {"upsertBucket": {"bucket": {**self._bucket(name), "project": project}, "inserted": inserted}}

    def _bucket(self, name):
        if (run := self.runs.get(name)) is None:
            return None
        return {
            "id": name,
            "name": name,
            "displayName": run.fields.get("displayName"),
            "notes": run.fields.get("notes"),
            "config": run.fields.get("config", "{}"),
            "tags": run.fields.get("tags", []),
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.lines),
            "historyTail": json.dumps([run.lines[max(run.lines)]] if run.lines else []),
            "logLineCount": len(run.console),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }

    def _RunResumeStatus(self, variables):
        return {"model": {**PROJECT, "bucket": self._bucket(variables["name"])}}

    _TrackhubRun = _RunResumeStatus

    def _TrackhubState(self, variables):
        run = self.runs.get(variables["name"])
        return {"project": {"run": run and {"state": run.state, "stopped": run.stopped}}}

    def _TrackhubFiles(self, variables):
        if variables["name"] not in self.runs:
            return {"project": {"run": None}}
        run = variables["name"]
        edges = [self._file("run", run, name, self.runs[run].files) for name in variables["files"]]
        return {"project": {"run": {"files": {"edges": edges}}}}

    def _TrackhubContents(self, variables):
        files, first = self.versions[int(variables["id"])].files, int(variables.get("after") or 0)
        edges = [self._file("artifact", variables["id"], name, files) for name in files][first : first + 1]
        page = {"hasNextPage": first + 1 < len(files), "endCursor": str(first + 1)}
        return {"artifact": {"files": {"pageInfo": page, "edges": edges}}}

    def _TrackhubConsole(self, variables):
        lines = self.runs[variables["name"]].logs[-variables["n"] :]
        return {"project": {"run": {"logLines": {"edges": [{"node": {"line": line}} for line in lines]}}}}

    def _TrackhubLabel(self, variables):
        fields = {"displayName": variables["name"], "tags": variables["tags"], "notes": variables["notes"]}
        self.runs[variables["id"]].fields.update({key: new for key, new in fields.items() if new is not None})
        return {"upsertBucket": {"bucket": {"id": variables["id"]}}}

    def _TrackhubLink(self, variables):
        link = variables["input"]
        members = self.collections.setdefault(link["artifactPortfolioName"], {})
        aliases = {each["alias"] for each in link["aliases"]}
        for others in members.values():
            others -= aliases
        members.setdefault(number := int(link["artifactID"]), set()).update(aliases)
        return {"linkArtifact": {"versionIndex": list(members).index(number)}}

    def _TrackhubHistory(self, variables):
        rows = self.runs[variables["name"]].rows
        page = [json.dumps(row) for row in rows if variables["first"] <= row["_step"] < variables["end"]]
        return {"project": {"run": {"history": page}}}

    def _node(self, number):
        if number >= len(self.versions) or (version := self.versions[number]).deleted:
            return None
        return {
            "id": str(number),
            "state": "COMMITTED" if version.committed else "PENDING",
            "metadata": json.dumps(version.metadata),
            "aliases": [{"alias": alias} for alias in version.aliases],
        }

    def _TrackhubVersion(self, variables):
        return {"artifact": self._node(int(variables["id"]))}

    def _ArtifactByID(self, variables):
        version = self.versions[int(variables["id"])]
        empty = ("description", "historyStep", "commitHash", "updatedAt", "digestAlgorithm")
        artifact = dict.fromkeys(empty) | self._node(int(variables["id"]))
        artifact |= {
            "versionIndex": 0,
            "ttlIsInherited": True,
            "ttlDurationSeconds": -1,
            "size": 0,
            "fileCount": len(version.files),
        }
        artifact |= {"digest": version.digest, "createdAt": "2026-01-01T00:00:00", "tags": [], "aliases": []}
        project = PROJECT | {"entityName": "team"}
        artifact["artifactSequence"] = {
            "__typename": "ArtifactSequence",
            "name": version.name,
            "project": project,
        }
        return {"artifact": artifact | {"__typename": "Artifact", "artifactType": {"name": version.type}}}

    _ArtifactByIDShort = _ArtifactByID

    def _TrackhubOutputs(self, variables):
        numbers = [at for at, each in enumerate(self.versions) if each.run == variables["name"]]
        return self._page_of_versions(numbers, variables)

    def _TrackhubInputs(self, variables):
        return self._page_of_versions(self.runs[variables["name"]].inputs, variables)

    def _page_of_versions(self, numbers, variables):
        nodes, first = list(filter(None, map(self._node, numbers))), int(variables.get("after") or 0)
        page = {"hasNextPage": first + 3 < len(nodes), "endCursor": str(first + 3)}
        edges = [{"node": node} for node in nodes[first : first + 3]]
        return {"project": {"run": {"artifacts": {"pageInfo": page, "edges": edges}}}}

    def _UseArtifact(self, variables):
        given = variables.get("input", variables)
        if (number := int(given["artifactID"])) not in (inputs := self.runs[given["runName"]].inputs):
            inputs.append(number)
        return {"useArtifact": {"artifact": {"id": given["artifactID"]}}}

    def _RunStoppedStatus(self, variables):
        return {"project": {"run": {"stopped": self.runs.get(variables["runId"], HostedRun()).stopped}}}

    def _MarkRunFilesUploaded(self, variables):
        self.marked.update(variables["files"])
        return {"markRunFilesUploaded": {"success": True}}

    def _CreateRunFiles(self, variables):
        run = variables["run"]
        files = [{"name": name, "uploadUrl": self._link("run", run, name)} for name in variables["files"]]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": files}}

    def _CreateArtifact(self, variables):
        given = variables["input"]
        name, digest = given["artifactCollectionName"], given["digest"]
        # Like the service, it makes no second version of the same bytes.
        kept = [each for each in self.versions if not each.deleted]
        version = next((each for each in kept if (each.name, each.digest) == (name, digest)), None)
        if version is None:
            metadata = json.loads(given.get("metadata") or "{}")
            version = Version(
                name, given["artifactTypeName"], digest, metadata, set(), run=given.get("runName")
            )
            self.versions.append(version)
        version.client_ids.add(given["clientID"])
        aliases = {alias["alias"] for alias in given["aliases"]}
        for other in self.versions:
            if other.name == name:
                other.aliases -= aliases
        version.aliases |= aliases
        artifact = {
            "id": str(self.versions.index(version)),
            "state": "COMMITTED" if version.committed else "PENDING",
            "artifactSequence": {"latestArtifact": None},
        }
        return {"createArtifact": {"artifact": artifact}}

    def _CreateArtifactManifest(self, variables):
        given = variables.get("input", variables)
        number = given.get("artifactID") or given["artifactManifestID"]
        file = {"id": "f", "uploadUrl": self._link("manifest", number, "manifest"), "uploadHeaders": []}
        manifest = {"artifactManifest": {"id": number, "file": file}}
        return {"createArtifactManifest": manifest, "updateArtifactManifest": manifest}

    _UpdateArtifactManifest = _CreateArtifactManifest

    def _CreateArtifactFiles(self, variables):
        nodes = [
            {
                "uploadUrl": self._link("artifact", file["artifactID"], file["name"]),
                "uploadHeaders": [],
                "artifact": {"id": file["artifactID"]},
            }
            for file in variables.get("input", variables)["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def _CommitArtifact(self, variables):
        self.versions[int(variables["artifactID"])].committed = True
        return {"commitArtifact": {"artifact": {"id": variables["artifactID"], "digest": ""}}}

    def _ArtifactType(self, variables):
        name = variables["name"].split(":")[0]
        found = [{"artifactType": {"name": each.type}} for each in self.committed() if each.name == name]
        return {"project": {"artifact": found[0] if found else None}}

    _TrackhubType = _ArtifactType


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, answer = self.server.stub.answer(unquote(self.path), self.headers, body)
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            for name, value in self.server.stub.headers(status).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass
