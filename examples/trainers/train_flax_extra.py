"""flax-extra's loops with a trackhub stage. Run it again with more steps, and its run goes on."""

# ruff: noqa: E402

import _this_machine  # noqa: F401

# isort: split
import itertools
import sys
from typing import Any

import jax
import numpy
import optax
from flax import linen

# flax-extra imports this name from where JAX used to have it.
vars(jax.interpreters.xla).update(Device=jax.Device)

from flax_extra.checkpoint import CheckpointFileReader, CheckpointFileWriter
from flax_extra.evaluation import EvalLoop, EvalTask
from flax_extra.training import TrainLoop, TrainTask

from trackhub.callbacks import NanGuard
from trackhub.integrations.flax_extra import TrackhubWriter

FOLDER = "flax-extra-checkpoints"
inputs = numpy.random.default_rng(0).normal(size=(256, 2)).astype("float32")
targets = inputs @ numpy.array([[2.0], [-1.0]], "float32")


def squared_error(outputs: Any, expected: Any) -> Any:
    return ((outputs - expected) ** 2).mean()


model = linen.Dense(1)
train_loop = TrainLoop(
    init=CheckpointFileReader(FOLDER, target=model.init),
    task=TrainTask(
        model.apply, optax.sgd(0.05), squared_error, itertools.repeat((inputs[:192], targets[:192]))
    ),
    rnkey=jax.random.PRNGKey(0),
    n_steps_per_checkpoint=10,
    n_steps=int(sys.argv[1]) if sys.argv[1:] else 30,
)
evaluate = EvalLoop(
    EvalTask(model.apply, {"loss": squared_error}, itertools.repeat((inputs[192:], targets[192:]))),
    rnkey=jax.random.PRNGKey(1),
)
save = CheckpointFileWriter(FOLDER)

with TrackhubWriter(
    "flax-extra", output_dir=FOLDER, metric="eval/loss", mode="min", plugins=[NanGuard()]
) as track:
    for checkpoint in track.follow(train_loop):
        track(save(evaluate(checkpoint)))
