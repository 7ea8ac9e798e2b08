"""A tracker that writes down every hook call, and fails when a file in its folder tells it to."""

import json
import os
import sys
import time
from pathlib import Path

import trackhub
from trackhub.plugin import (
    AccessDenied,
    AxisValues,
    Destination,
    RecordRejected,
    RunRefused,
    background,
    copy,
    locked,
    writable_folder,
)


class Probe:
    def __init__(self, *, out="probe", token=None, uri=None):
        self._out = Path(out)
        self._secrets = [token, uri]
        self._buffer = []
        self.native = self

    def _note(self, run, hook, **facts):
        if (self._out / "down").exists():
            raise ConnectionError(f"no route to {self._secrets[1]}")
        if (self._out / "refuse").exists():
            raise RunRefused("Wrong credentials.")
        token = self._out / "token"
        if token.exists() and token.read_text(encoding="utf-8") != os.environ.get("PROBE_TOKEN"):
            raise AccessDenied("The token has expired.")
        if (pause := self._out / f"pause-{hook}").exists():
            seconds = float(pause.read_text(encoding="utf-8"))
            pause.unlink()
            time.sleep(seconds)
        if (lock := self._out / f"lock-{hook}").exists():
            (self._out / "locking").touch()
            with locked(lock):
                pass
        for fault in ("hang", "die"):
            trigger = self._out / f"{fault}-{hook}"
            if trigger.exists():
                if trigger.read_text(encoding="utf-8") == "once":
                    trigger.unlink()
                time.sleep(3600) if fault == "hang" else os._exit(3)
        self._buffer.append({"run": run.id, "hook": hook, "pid": os.getpid(), **facts})

    @trackhub.hookimpl
    def on_configure(self):
        out = writable_folder(self._out, fix="Choose another out.")
        return Destination(location=str(out), options={"out": out})

    @trackhub.hookimpl
    def on_open(self, run):
        self._out.mkdir(exist_ok=True)
        self._file = self._out / f"{run.id}.jsonl"
        # Cutting back to the acknowledged size makes each call appear once.
        self._file.touch()
        os.truncate(self._file, min(run.state.get("size", 0), self._file.stat().st_size))
        facts = {"name": run.name, "project": run.project, "group": run.group, "tags": run.tags}
        facts |= {"parent": run.parent and run.parent.id, "environment": dict(run.environment)}
        facts |= {"secrets": [secret and secret[::-1] for secret in self._secrets], "nice": os.nice(0)}
        self._note(run, "open", main=getattr(sys.modules["__main__"], "__file__", None), **facts)
        return f"probe://{run.id}"

    @trackhub.hookimpl
    def on_pretrain_routine_start(self, run):
        self._note(run, "pretrain_routine_start")

    @trackhub.hookimpl
    def on_pretrain_routine_end(self, run):
        self._note(run, "pretrain_routine_end")

    @trackhub.hookimpl
    def on_train_start(self, run, params):
        self._note(run, "train_start", params=params)

    @trackhub.hookimpl
    def on_train_epoch_start(self, run, epoch):
        self._note(run, "train_epoch_start", epoch=epoch)

    @trackhub.hookimpl
    def on_train_batch_end(self, run, step, metrics):
        self._note(run, "train_batch_end", step=step, metrics=metrics)

    @trackhub.hookimpl
    def on_fit_epoch_end(self, run, epoch, step, metrics):
        self._note(run, "fit_epoch_end", epoch=epoch, step=step, metrics=metrics)

    @trackhub.hookimpl
    def on_train_end(self, run, summary):
        self._note(run, "train_end", summary=summary)

    @trackhub.hookimpl
    def on_run_end(self, run, status, uploading):
        self._note(run, "run_end", status=status, uploading=uploading)

    @trackhub.hookimpl
    def on_params(self, run, params):
        self._note(run, "params", params=params)

    @trackhub.hookimpl
    def on_scalars(self, run, rows):
        if any("poison" in row.values for row in rows):
            raise RecordRejected("poison is no metric")
        for row in rows:
            self._note(run, "row", id=str(row.id), step=row.step, time=row.time, values=row.values)

    @trackhub.hookimpl
    def on_media(self, run, media):
        self._note(run, "media", name=media.name, step=media.step, kind=type(media.value).__name__)

    @trackhub.hookimpl
    def on_artifact(self, run, artifact):
        path = artifact.path
        files = sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]
        content = {str(file.relative_to(path.parent)): file.read_text(encoding="utf-8") for file in files}
        facts = {field: getattr(artifact, field) for field in ("name", "type", "slot", "aliases", "metadata")}
        self._note(run, "artifact", content=content, **facts)

    @trackhub.hookimpl
    def on_summary(self, run, summary):
        self._note(run, "summary", summary=summary)

    @trackhub.hookimpl
    def on_rewind(self, run, step):
        self._note(run, "rewind", step=step)

    @trackhub.hookimpl
    def on_flush(self, run):
        if (self._out / "withhold").exists():
            return False
        with self._file.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(call) + "\n" for call in self._buffer)
        self._buffer.clear()
        run.state["size"] = self._file.stat().st_size
        return None


class Uploader(Probe):
    """Uploads in the background, to the folder `uploads`. A file there named after an item delays or breaks it."""

    def _upload(self, name, content):
        while Path("uploads", f"slow-{name}").exists():
            Path("uploads", f"began-{name}").touch()
            time.sleep(0.02)
        if Path("uploads", f"broken-{name}").exists():
            raise PermissionError("the bucket is not writable")
        with Path("uploads", "stored").open("a", encoding="utf-8") as file:
            file.write(f"{name}: {content}\n")

    @trackhub.hookimpl
    @background
    def on_media(self, media):
        self._upload(f"{media.name}@{media.step}", media.value.text)

    @trackhub.hookimpl
    @background
    def on_artifact(self, artifact):
        self._upload(artifact.slot or artifact.name, artifact.path.read_text(encoding="utf-8"))


class Deferrer(Uploader):
    """Uploads an index of the run at its end."""

    _has_ended = False

    @trackhub.hookimpl(specname="on_run_end")
    def defer_the_index(self, run, status):
        if not self._has_ended:
            self._has_ended = True
            run.defer("the index", {"status": status})

    @trackhub.hookimpl
    def on_deferred(self, work):
        self._upload("index", work["status"])


class NotingUploader(Uploader):
    @trackhub.hookimpl(specname="on_media")
    def note_media(self, run):
        self._note(run, "noted")


class ReleasedSubclass(Uploader):
    """Overrides a hook, and knows nothing of uploads in the background."""

    @trackhub.hookimpl
    def on_artifact(self, run, artifact):
        super().on_artifact(artifact)
        self._note(run, "artifact", order=artifact.order)


class Laggard(Probe):
    """Needs more time for a long backlog than a scheduler grants."""

    @trackhub.hookimpl
    def on_scalars(self, run, rows):
        time.sleep(0.4)
        self._note(run, "rows", count=len(rows))

    @trackhub.hookimpl
    def on_early_status(self, run, status):
        self._note(run, "early_status", status=status)


class Copier(Probe):
    """Keeps files as a local tracker does, in the folder `store`."""

    @trackhub.hookimpl
    def on_artifact(self, artifact):
        copy(artifact.path, Path("store", artifact.name), share=artifact.is_snapshot)


class Seen:
    """What a probe wrote down about one run."""

    def __init__(self, run_id=None, out="probe"):
        [file] = Path(out).glob(f"{run_id or '*'}.jsonl")
        lines = file.read_text(encoding="utf-8").splitlines(keepends=True)
        self.calls = [json.loads(line) for line in lines if line.endswith("\n")]

    def of(self, hook):
        return [call for call in self.calls if call["hook"] == hook]

    def series(self, name):
        return [(row["step"], row["values"][name]) for row in self.of("row") if name in row["values"]]

    @property
    def names(self):
        return {name for row in self.of("row") for name in row["values"]}

    @property
    def statuses(self):
        return [call["status"] for call in self.of("run_end")]

    @property
    def summary(self):
        return {key: value for call in self.of("summary") for key, value in call["summary"].items()}

    @property
    def lifecycle(self):
        data = ("open", "row", "params", "summary", "media", "artifact", "rewind")
        return [call["hook"] for call in self.calls if call["hook"] not in data]

    @property
    def slots(self):
        """The text of the newest one-file artifact in each (name, slot)."""
        return {
            (each["name"], each["slot"]): "".join(each["content"].values()) for each in self.of("artifact")
        }


class AlwaysBehind:
    """Like an SDK that sends in the background: each flush finds stored only what came before the last one."""

    def __init__(self):
        self.awaited = []
        self.native = self
        self._acknowledge = lambda: None

    @trackhub.hookimpl
    def on_flush(self, run):
        self.awaited.append(run.is_awaited)
        self._acknowledge()
        self._acknowledge = run.acknowledge_later()
        return False


class AlongAxes:
    """Keeps the step of each point of `loss`, with the value of `tokens` that it is drawn against."""

    def __init__(self):
        self.points = []
        self.native = self
        self._axes = AxisValues({})

    @trackhub.hookimpl
    def on_axes(self, axes):
        self._axes.define(axes)

    @trackhub.hookimpl
    def on_scalars(self, rows):
        for row in rows:
            along = self._axes.follow(row)
            if "loss" in row.values:
                self.points.append((row.step, along.get("tokens")))
