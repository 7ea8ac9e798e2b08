"""What the MLflow tests share."""

import functools
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import mlflow_store
from mlflow import MlflowClient
from trackhub_mlflow import MLflowTracker

import trackhub
from trackhub._delivery.cursor import Cursor
from trackhub._delivery.delivery import Delivery
from trackhub._journal.folder import RunFolder
from trackhub._maintenance import editing, promoting
from trackhub._maintenance.comparison import Expected
from trackhub._reading.outline import outline_of
from trackhub._setup.targets import saved_targets
from trackhub._workers.questions import packed
from trackhub.plugin import RunInfo, RunRefused


@functools.cache
def _empty_database():
    folder = tempfile.TemporaryDirectory()
    MlflowClient(f"sqlite:///{folder.name}/mlflow.db")
    return folder


def new_database(folder):
    """MLflow takes seconds to create a database, so most tests copy one."""
    shutil.copy(Path(_empty_database().name, "mlflow.db"), folder)
    return f"sqlite:///{folder}/mlflow.db"


class Place:
    """One test's project in a tracking store."""

    def __init__(self, uri, project):
        self.uri, self.project = uri, project
        self.client = MlflowClient(uri, uri)

    def start(self, options=(), **arguments):
        options = {"tracking_uri": self.uri, "inline": True, **dict(options)}
        return trackhub.start(self.project, trackers={"mlflow": options}, **arguments)

    def runs(self):
        experiment = self.client.get_experiment_by_name(self.project)
        return (
            self.client.search_runs([experiment.experiment_id], order_by=["start_time"]) if experiment else []
        )

    @property
    def run(self):
        (run,) = self.runs()
        return run

    def stored(self):
        return mlflow_store.read(self.client, self.run)

    def paths(self, folder=None):
        return mlflow_store.paths(self.client, self.run.info.run_id, folder)

    def content(self, path):
        return mlflow_store.content(self.client, self.run.info.run_id, path)

    def versions(self):
        found = self.client.search_model_versions(f"run_id = '{self.run.info.run_id}'")
        return sorted(found, key=lambda version: (version.name, int(version.version)))


def file(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def forget_delivery(run):
    (run.dir / "trackers" / "mlflow" / "cursor.json").unlink()


def forget_sent(place):
    """As if each request had died between its points and its tag."""
    place.client.delete_tag(place.run.info.run_id, "mlflow.trackhub.sent")


def paused():
    """Keep inline trackers from delivering, as if the store were out of reach."""
    return mock.patch("trackhub_mlflow._store.writers.Store", side_effect=RunRefused("Paused by the test"))


def sync(run):
    """Like `trackhub sync`, without a new process that must import MLflow. Return whether all arrived."""
    folder, target = _target(run)
    delivery = Delivery(folder, target, mock.Mock(hook_deadline=None), for_trainer=False)
    while delivery.advance():
        pass
    delivery.close()
    print(delivery.progress)
    return delivery.progress.done and not delivery.progress.rejected


def deliver_a_little(run):
    """Like a trainer's worker that is killed after a few records."""
    host = mock.Mock(hook_deadline=None, is_terminating=False)
    delivery = Delivery(*_target(run), host, for_trainer=True, has_done_enough=lambda step: step > 2)
    delivery.advance()
    delivery.close()


def deliver_again(run):
    """Start delivery over with an empty state, as for a moved run."""
    forget_delivery(run)
    assert sync(run)


def edit(run, name=None, tag=(), untag=(), note=None):
    """Like `trackhub edit`, without a new process."""
    outline = outline_of(folder := RunFolder(run.dir))
    editing.apply(folder, outline, editing.planned(outline, name, tag, untag, note))
    assert sync(run)


def read_back(run):
    tracker, info = _unopened(run)
    return tracker.on_read_back(info)


def fetch(run, name, slot, path):
    tracker, info = _unopened(run)
    return tracker.on_fetch(info, name, slot, path)


def promote(run, name, model, alias):
    logged = promoting.chosen(outline_of(RunFolder(run.dir)), name)
    artifact = logged.file.as_artifact(logged.id, Path(logged.file.filename), logged.slot, logged.order)
    tracker, info = _unopened(run)
    return tracker.on_promote(info, artifact, model, alias)


def _unopened(run):
    folder, target = _target(run)
    info = RunInfo(folder.identity(target.last_attempt), run.dir, Cursor.load(folder, target).state, print)
    return MLflowTracker(**target.options), info


def findings(run):
    """What `trackhub verify` would find, without a new process."""
    folder = RunFolder(run.dir)
    return list(Expected(folder, outline_of(folder)).compare(packed(read_back(run))))


def differences(run):
    return [(each.part, each.name) for each in findings(run)]


def _target(run):
    folder = RunFolder(run.dir)
    (target,) = (each for each in saved_targets(folder, print) if each.name == "mlflow")
    return folder, target
