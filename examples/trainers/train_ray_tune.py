"""A Ray Tune experiment with a child run per trial."""

import _this_machine  # noqa: F401
from _ray_on_this_machine import local_ray

# isort: split
from pathlib import Path

import numpy as np
from ray import tune

from trackhub.callbacks import NanGuard
from trackhub.integrations.ray import TrackhubCallback


def train(config: dict[str, float]) -> None:
    inputs = np.random.default_rng(0).normal(size=(64, 4))
    weights = np.zeros(4)
    for _ in range(5):
        errors = inputs @ weights - inputs.sum(1)
        weights -= config["lr"] * 2 * inputs.T @ errors / len(inputs)
        tune.report({"train/loss": np.mean(errors**2)})


with local_ray(cpus=1):
    callback = TrackhubCallback("regression", metric="train/loss", mode="min", trial_plugins=[NanGuard()])
    tune.Tuner(
        train,
        param_space={"lr": tune.grid_search([0.01, 0.1])},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(Path("ray_results").absolute()), callbacks=[callback]),
    ).fit()
