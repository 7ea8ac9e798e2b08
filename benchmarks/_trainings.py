"""A tiny real training on each framework. Each tells a `Meter` which of the adapter's methods a step calls."""

import os
import sys
from collections.abc import Callable
from typing import Any

from _meter import STEPS, Meter

from trackhub import Run


def _lightning(run: Run, meter: Meter) -> None:
    import torch
    from lightning.pytorch import LightningModule, Trainer

    from trackhub.integrations.lightning import TrackhubLogger
    from trackhub.integrations.lightning._trainer import TrackhubHooks

    class Line(LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch: Any) -> Any:
            loss = self.layer(batch).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.01)

    meter.watch(TrackhubHooks, "on_train_batch_start", "_end_batch")
    meter.watch(TrackhubLogger, "log_metrics")
    samples: Any = torch.randn(8 * STEPS, 4)
    Trainer(
        logger=TrackhubLogger(run),
        max_epochs=1,
        log_every_n_steps=1,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Line(), torch.utils.data.DataLoader(samples, batch_size=8))


def _transformers(run: Run, meter: Meter) -> None:
    import torch
    from transformers import Trainer, TrainingArguments

    from trackhub.integrations.transformers import TrackhubCallback

    class Line(torch.nn.Linear):
        def forward(self, x: Any) -> Any:
            return {"loss": super().forward(x).square().mean()}

    meter.watch(TrackhubCallback, "on_step_end", "on_log")
    tracking = TrackhubCallback(run)
    arguments = TrainingArguments(
        "output", max_steps=STEPS, logging_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    samples = [{"x": x} for x in torch.randn(8 * STEPS, 4)]
    Trainer(Line(4, 1), arguments, train_dataset=samples, callbacks=[tracking]).train()


def _accelerate(run: Run, meter: Meter) -> None:
    import torch
    from accelerate import Accelerator

    from trackhub.integrations.accelerate import TrackhubTracker, _OptimizerSteps

    meter.watch(_OptimizerSteps, "_count")
    meter.watch(TrackhubTracker, "log")
    accelerator = Accelerator(log_with=TrackhubTracker(run), cpu=True)
    accelerator.init_trackers("benchmark")
    line = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(line, torch.optim.SGD(line.parameters(), lr=0.01))
    for x in torch.randn(STEPS, 8, 4):
        loss = model(x).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.log({"loss": loss.item()})
    accelerator.end_training()


def _keras(run: Run, meter: Meter) -> None:
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    from trackhub.integrations.keras import TrackhubCallback

    meter.watch(TrackhubCallback, "on_train_batch_end")
    tracking = TrackhubCallback(run, every=1)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(*_table(8 * STEPS), batch_size=8, verbose=0, callbacks=[tracking])


def _ultralytics(run: Run, meter: Meter) -> None:
    sys.path.append(os.path.join(os.path.dirname(__file__), "../tests/support"))
    from ultralytics_tiny import data_set, tiny_model  # type: ignore[import-not-found]

    from trackhub.integrations.ultralytics import TrackhubCallback, attach

    meter.watch(TrackhubCallback, "_on_train_batch_end")
    model = tiny_model("detect")
    attach(model, run, checkpoints=False)
    # Twelve batches an epoch. The adapter logs epochs, and at a batch only looks for a stop request.
    quiet = {"val": False, "plots": False, "amp": False, "workers": 0, "project": os.getcwd()}
    model.train(data=data_set("detect"), epochs=10, batch=1, imgsz=64, device="cpu", **quiet)


def _xgboost(run: Run, meter: Meter) -> None:
    import xgboost

    from trackhub.integrations.xgboost import TrackhubCallback

    meter.watch(TrackhubCallback, "before_iteration", "after_iteration")
    data = xgboost.DMatrix(*_table(200))
    options = {"evals": [(data, "train")], "verbose_eval": False, "callbacks": [TrackhubCallback(run)]}
    xgboost.train({"max_depth": 2, "nthread": 1}, data, STEPS, **options)


def _lightgbm(run: Run, meter: Meter) -> None:
    import lightgbm

    from trackhub.integrations.lightgbm import TrackhubCallback

    meter.watch(TrackhubCallback, "__call__")
    data = lightgbm.Dataset(*_table(200))
    params = {"num_leaves": 4, "num_threads": 1, "verbosity": -1, "metric": "l2"}
    lightgbm.train(params, data, STEPS, valid_sets=[data], callbacks=[TrackhubCallback(run)])


def _table(rows: int) -> tuple[Any, Any]:
    import numpy

    x = numpy.random.default_rng(0).normal(size=(rows, 4)).astype("float32")
    return x, x.sum(axis=1)


TRAININGS: dict[str, Callable[[Run, Meter], None]] = {
    "Lightning": _lightning,
    "Transformers": _transformers,
    "Accelerate": _accelerate,
    "Keras": _keras,
    "Ultralytics": _ultralytics,
    "XGBoost": _xgboost,
    "LightGBM": _lightgbm,
}
