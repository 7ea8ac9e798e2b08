"""A tiny model for tf.estimator, hooks that watch or break its training, and clusters on this machine."""

import contextlib
import json
import socket

import numpy
import tensorflow as tf

INPUTS = numpy.random.default_rng(0).normal(size=(8, 2)).astype("float32")
TARGETS = INPUTS @ numpy.array([[2.0], [-1.0]], "float32")


def data():
    return tf.data.Dataset.from_tensors((INPUTS, TARGETS)).repeat()


def model_fn(features, labels, mode, params):
    """At the step `breaks_at`, the loss is `broken_loss`. The global step moves at every `accumulate`-th batch."""
    step = tf.compat.v1.train.get_global_step()
    weights = tf.compat.v1.get_variable("weights", initializer=tf.zeros((2, 1)))
    errors = tf.square(features @ weights - labels)
    tf.compat.v1.losses.add_loss(errors)
    loss = tf.reduce_mean(errors)
    if mode == tf.estimator.ModeKeys.EVAL:
        metrics = {
            "distance": tf.compat.v1.metrics.mean(tf.cast(tf.abs(step - 4), tf.float32)),
            "errors": tf.compat.v1.metrics.mean_tensor(errors),
        }
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    if "breaks_at" in params:
        loss += tf.where(tf.equal(step + 1, params["breaks_at"]), params["broken_loss"], 0.0)
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(params["lr"])
    if "accumulate" in params:
        batches = tf.compat.v1.get_variable("batches", initializer=tf.constant(0, tf.int64)).assign_add(1)
    with tf.control_dependencies([loss]):
        if "accumulate" in params:
            train_op = tf.group(optimizer.minimize(loss), step.assign(batches // params["accumulate"]))
        else:
            train_op = optimizer.minimize(loss, step)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def estimator(model_dir="model", config=None, **params):
    config = tf.estimator.RunConfig(**{"model_dir": model_dir, "save_checkpoints_steps": 2, **(config or {})})
    return tf.estimator.Estimator(model_fn, config=config, params={"lr": 0.1, **params})


class Losses(tf.estimator.SessionRunHook):
    """Keeps the loss that the estimator's own loop fetches."""

    def __init__(self):
        self.values = []

    def before_run(self, run_context):
        return tf.estimator.SessionRunArgs(run_context.original_args.fetches[1])

    def after_run(self, run_context, run_values):
        self.values.append(float(run_values.results))


class Raise(tf.estimator.SessionRunHook):
    def __init__(self, error, after):
        self.error, self.left = error, after

    def after_run(self, run_context, run_values):
        self.left -= 1
        if self.left == 0:
            raise self.error


def cluster(**sizes):
    with contextlib.ExitStack() as stack:

        def address():
            return f"127.0.0.1:{stack.enter_context(socket.create_server(('127.0.0.1', 0))).getsockname()[1]}"

        return {job: [address() for _ in range(size)] for job, size in sizes.items()}


def tf_config(jobs, job, index=0):
    return json.dumps({"cluster": jobs, "task": {"type": job, "index": index}})


def steps(recorded, name="train/loss"):
    return [step for step, _ in recorded.series(name)]
