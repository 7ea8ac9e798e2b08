"""Small trackers for the command line's tests."""

import json
import os
import time
from pathlib import Path

from trackhub import hookimpl
from trackhub.plugin import Destination, NameMap, ReadBack, RecordRejected, RunRefused, digest, flatten


class Store:
    """Keeps each run as ./<dir>/<id>.json, which tests edit to tamper with it."""

    def __init__(self, *, dir="store", rewinds=True, rejects_files=False):
        self._dir = Path(os.path.abspath(dir))
        self._rewinds = rewinds
        self._rejects_files = rejects_files

    @hookimpl
    def on_configure(self):
        return Destination(location=str(self._dir), options={"dir": str(self._dir)})

    @hookimpl
    def on_open(self, run):
        if (self._dir / "down").exists():
            raise RunRefused("the store is down")
        self._dir.mkdir(exist_ok=True)
        self._held = self._load(run) or {"series": {}, "params": {}, "artifacts": [], "limits": []}
        self._held = {"summary": {}, "media": []} | self._held
        self._names = NameMap(run, lambda name: name.replace("@", "_"))
        return f"open {self._dir.name}/{run.id}.json"

    @hookimpl
    def on_params(self, params):
        self._held["params"] |= flatten(params)

    @hookimpl
    def on_scalars(self, rows):
        for row in rows:
            for name, value in row.values.items():
                self._held["series"].setdefault(self._names(name), []).append([row.step, value])

    @hookimpl
    def on_summary(self, summary):
        self._held["summary"].update(summary)

    @hookimpl
    def on_media(self, media):
        self._held["media"].append([media.name, media.step])

    @hookimpl
    def on_rewind(self, step):
        if not self._rewinds:
            self._held["limits"] = ["no-rewind"]
            return
        for points in self._held["series"].values():
            points[:] = [point for point in points if point[0] <= step]
        self._held["media"] = [each for each in self._held["media"] if each[1] <= step]

    @hookimpl
    def on_artifact(self, artifact):
        if self._rejects_files:
            raise RecordRejected("no files, please")
        self._held["artifacts"].append([artifact.name, artifact.slot, digest(artifact.path)])

    @hookimpl
    def on_run_end(self, status):
        self._held["status"] = status

    @hookimpl
    def on_flush(self, run):
        (self._dir / f"{run.id}.json").write_text(json.dumps(self._held), encoding="utf-8")

    @hookimpl
    def on_read_back(self, run):
        print("An SDK's chatter")
        if (self._dir / "down").exists():
            raise ConnectionError("no answer from http://user:FAKE123@localhost")
        if (self._dir / "hung").exists():
            time.sleep(600)
        if (self._dir / "crashed").exists():
            os._exit(7)
        if not (held := self._load(run)):
            return None
        original = NameMap(run, str).original
        series, artifacts = held["series"], held["artifacts"]
        return ReadBack(
            series=series and {original(name): points for name, points in series.items()},
            params=held["params"],
            status=held.get("status", "running"),
            artifacts=None if artifacts is None else {(name, slot): each for name, slot, each in artifacts},
            limits=frozenset(held["limits"]),
            kinds=held.get("kinds"),
            summary=held["summary"],
            media=held["media"],
            versions=None
            if artifacts is None
            else {
                name: [each for other, slot, each in artifacts if other == name and not slot]
                for name, *_ in artifacts
            },
        )

    def _load(self, run):
        path = self._dir / f"{run.id}.json"
        return json.loads(path.read_bytes()) if path.exists() else None


class ScalarsOnly:
    @hookimpl
    def on_scalars(self, rows):
        pass


class WriteOnly(ScalarsOnly):
    @hookimpl
    def on_artifact(self, artifact):
        pass
