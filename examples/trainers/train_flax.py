"""A Flax NNX loop with Orbax checkpoints. Run it again with more steps, and its run goes on."""

import _this_machine  # noqa: F401

# isort: split
import sys
from pathlib import Path
from typing import Any

import numpy
import optax
import orbax.checkpoint as ocp
from flax import nnx

from trackhub.callbacks import NanGuard
from trackhub.integrations.flax import TrackhubCheckpointer

STEPS = int(sys.argv[1]) if sys.argv[1:] else 30
inputs = numpy.random.default_rng(0).normal(size=(256, 2)).astype("float32")
targets = inputs @ numpy.array([[2.0], [-1.0]], "float32")


def loss_of(model: Any, x: Any, y: Any) -> Any:
    return ((model(x) - y) ** 2).mean()


def update(model: Any, optimizer: Any, x: Any, y: Any) -> Any:
    loss, gradients = nnx.value_and_grad(loss_of)(model, x, y)
    optimizer.update(model, gradients)
    return loss


model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
trained, train_step = (model, optimizer), nnx.jit(update)

options = ocp.CheckpointManagerOptions(max_to_keep=2)
manager = ocp.CheckpointManager(Path("flax-checkpoints").absolute(), options=options)
checkpointer = TrackhubCheckpointer(
    "flax", manager=manager, metric="val/loss", mode="min", config={"lr": 0.1}, plugins=[NanGuard()]
)

with manager, checkpointer as run:
    if manager.latest_step() is not None:
        nnx.update(trained, manager.restore(None, args=ocp.args.StandardRestore(nnx.state(trained))))
    for step in range(run.global_step + 1, STEPS + 1):
        batch = slice(step % 12 * 16, step % 12 * 16 + 16)
        run.step({"train/loss": train_step(model, optimizer, inputs[batch], targets[batch])})
        if checkpointer.should_stop():
            break
        if step % 10 == 0:
            run.log({"val/loss": loss_of(model, inputs[192:], targets[192:])})
            checkpointer.save(step, args=ocp.args.StandardSave(nnx.state(trained)))
