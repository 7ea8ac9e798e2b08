"""A tf.estimator that is evaluated at each checkpoint. Run it again with more steps, and its run goes on."""

import _this_machine  # noqa: F401

# isort: split
import sys
from typing import Any

import numpy
import tensorflow as tf

from trackhub.callbacks import NanGuard
from trackhub.integrations.estimator import TrackhubHook

inputs = numpy.random.default_rng(0).normal(size=(256, 2)).astype("float32")
targets = inputs @ numpy.array([[2.0], [-1.0]], "float32")


def training_data() -> Any:
    return tf.data.Dataset.from_tensor_slices((inputs[:192], targets[:192])).repeat().batch(16)


def validation_data() -> Any:
    return tf.data.Dataset.from_tensors((inputs[192:], targets[192:]))


def model_fn(features: Any, labels: Any, mode: str, params: dict[str, float]) -> Any:
    weights = tf.compat.v1.get_variable("weights", initializer=tf.zeros((2, 1)))
    loss = tf.reduce_mean(tf.square(features @ weights - labels))
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(params["lr"])
    train_op = optimizer.minimize(loss, tf.compat.v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


config = tf.estimator.RunConfig(model_dir="estimator-model", save_checkpoints_steps=10)
estimator = tf.estimator.Estimator(model_fn, config=config, params={"lr": 0.05})

hook = TrackhubHook("estimator", metric="val/loss", mode="min", plugins=[NanGuard()])
hook.train_and_evaluate(
    estimator,
    tf.estimator.TrainSpec(training_data, max_steps=int(sys.argv[1]) if sys.argv[1:] else 30),
    tf.estimator.EvalSpec(validation_data, throttle_secs=0),
)
