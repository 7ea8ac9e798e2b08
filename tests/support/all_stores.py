"""Reading all four trackers back, each by its own means."""

from pathlib import Path

import dvclive_store
import mlflow_store
import tensorboard_store
import wandb_store

STORES = {
    "dvclive": dvclive_store,
    "mlflow": mlflow_store,
    "tensorboard": tensorboard_store,
    "wandb": wandb_store,
}


def stored_runs(folder="."):
    """Each tracker's runs, by trackhub id. Two runs with one id are a failure."""
    found = {}
    for tracker, store in STORES.items():
        runs = store.stored_runs(Path(folder).absolute())
        found[tracker] = {run.id: run for run in runs}
        assert len(found[tracker]) == len(runs), f"{tracker} holds a run twice"
    return found


def only_run(folder="."):
    found = stored_runs(folder)
    assert {tracker: len(runs) for tracker, runs in found.items()} == dict.fromkeys(STORES, 1)
    return {tracker: next(iter(runs.values())) for tracker, runs in found.items()}
