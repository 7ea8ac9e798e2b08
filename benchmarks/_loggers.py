"""The ways to log that are compared. Each writes below the current folder, and imports its SDK when opened."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from _offline import TRACKERS

DATABASE = "sqlite:///mlflow.db"


class Logger:
    trackers: Sequence[str] = TRACKERS

    def log(self, values: Mapping[str, Any], step: int) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Wait for work in the background, so that it does not slow the next case."""

    def close(self) -> None:
        raise NotImplementedError


class Trackhub(Logger):
    def __init__(self, **arguments: Any) -> None:
        import trackhub

        self.run = trackhub.start("benchmark", **{"trackers": TRACKERS, **arguments})

    def log(self, values: Mapping[str, Any], step: int) -> None:
        self.run.step(values)

    def settle(self) -> None:
        self.run.wait()

    def close(self) -> None:
        self.run.finish()


class Lightning(Logger):
    def __init__(self, *, tuned: bool) -> None:
        if tuned:
            os.environ["MLFLOW_ASYNC_LOGGING_BUFFERING_SECONDS"] = "1"
        from dvclive.lightning import DVCLiveLogger
        from lightning.pytorch import loggers

        self._tuned = tuned
        self._mlflow = loggers.MLFlowLogger("benchmark", tracking_uri=DATABASE, synchronous=not tuned)
        self._wandb = loggers.WandbLogger(project="benchmark")
        tensorboard = loggers.TensorBoardLogger("runs", **({"max_queue": 10_000} if tuned else {}))
        self._all = [self._mlflow, self._wandb, tensorboard, DVCLiveLogger(save_dvc_exp=False)]
        for logger in self._all:
            _ = logger.experiment

    def log(self, values: Mapping[str, Any], step: int) -> None:
        for logger in self._all:
            logger.log_metrics(values, step)

    def settle(self) -> None:
        if self._tuned:
            self._mlflow.experiment._tracking_client.store.flush_async_logging()  # noqa: SLF001

    def close(self) -> None:
        self.settle()
        for logger in self._all:
            logger.finalize("success")
        self._wandb.experiment.finish()


class Accelerate(Logger):
    def __init__(self) -> None:
        os.environ["MLFLOW_TRACKING_URI"] = DATABASE
        from accelerate import Accelerator

        self._accelerator = Accelerator(log_with=TRACKERS, project_dir="runs")
        self._accelerator.init_trackers("benchmark", init_kwargs={"dvclive": {"save_dvc_exp": False}})

    def log(self, values: Mapping[str, Any], step: int) -> None:
        self._accelerator.log(values, step=step)

    def close(self) -> None:
        self._accelerator.end_training()


class DVCLive(Logger):
    """Without `next_step()`, which rewrites the summary and reports."""

    trackers = ("dvclive",)

    def __init__(self) -> None:
        from dvclive.live import Live

        self._live = Live(f"dvclive-{time.time_ns()}", save_dvc_exp=False, dvcyaml=False)

    def log(self, values: Mapping[str, Any], step: int) -> None:
        self._live.step = step
        for name, value in values.items():
            self._live.log_metric(name, value)

    def close(self) -> None:
        self._live.end()


class MLflow(Logger):
    """`log_batch` of 1,000 points, the most that it takes."""

    trackers = ("mlflow",)

    def __init__(self) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Metric

        self._metric = Metric
        self._client = MlflowClient(DATABASE)
        self._id = self._client.create_run("0").info.run_id
        self._points: list[Metric] = []

    def log(self, values: Mapping[str, Any], step: int) -> None:
        now = int(time.time() * 1000)
        self._points += [self._metric(name, value, now, step) for name, value in values.items()]
        if len(self._points) >= 1000:
            self.settle()

    def settle(self) -> None:
        if self._points:
            self._client.log_batch(self._id, self._points)
            self._points = []

    def close(self) -> None:
        self.settle()
        self._client.set_terminated(self._id)


class TensorBoard(Logger):
    """One event a step, into a large queue."""

    trackers = ("tensorboard",)

    def __init__(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event = Event
        self._writer = EventFileWriter(f"runs/{time.time_ns()}", max_queue_size=100_000)

    def log(self, values: Mapping[str, Any], step: int) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)

    def settle(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class Wandb(Logger):
    trackers = ("wandb",)

    def __init__(self) -> None:
        import wandb

        quiet = wandb.Settings(console="off", silent=True, disable_git=True, x_save_requirements=False)
        self._run = wandb.init(project="benchmark", settings=quiet)

    def log(self, values: Mapping[str, Any], step: int) -> None:
        self._run.log(dict(values), step=step, commit=True)

    def close(self) -> None:
        self._run.finish()


class Trackio(Logger):
    """A call only queues its values in memory. A thread writes them to SQLite twice a second."""

    trackers = ("trackio",)

    def __init__(self) -> None:
        os.environ["TRACKIO_DIR"] = os.path.abspath("trackio")
        import trackio

        self._run: Any = trackio.init("benchmark", auto_log_gpu=False, auto_log_cpu=False)

    def log(self, values: Mapping[str, Any], step: int) -> None:
        self._run.log(values, step=step)

    def settle(self) -> None:
        time.sleep(0.6)

    def close(self) -> None:
        self._run.finish()


class AllSDKs(Logger):
    def __init__(self) -> None:
        self._all = [DVCLive(), MLflow(), TensorBoard(), Wandb()]

    def log(self, values: Mapping[str, Any], step: int) -> None:
        for logger in self._all:
            logger.log(values, step)

    def close(self) -> None:
        for logger in self._all:
            logger.close()


PEERS: dict[str, Callable[[], Logger]] = {
    "Lightning's four loggers": partial(Lightning, tuned=False),
    "Lightning's four, tuned": partial(Lightning, tuned=True),
    "Accelerate's four trackers": Accelerate,
    "DVCLive alone": DVCLive,
    "MLflow alone": MLflow,
    "TensorBoard alone": TensorBoard,
    "W&B alone": Wandb,
    "trackio": Trackio,
}
LOGGERS: dict[str, Callable[[], Logger]] = {"trackhub": Trackhub, "The four SDKs": AllSDKs, **PEERS}
