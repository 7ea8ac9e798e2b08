"""Two AdaNet iterations in one run, with a loss curve for each candidate."""

import _this_machine  # noqa: F401

# isort: split
from typing import Any

import adanet
import numpy
import tensorflow as tf

from trackhub.callbacks import Limit, NanGuard
from trackhub.integrations.estimator import TrackhubHook

inputs = numpy.random.default_rng(0).normal(size=(256, 2)).astype("float32")
targets = inputs[:, :1] * inputs[:, 1:] + inputs[:, :1]


def training_data() -> Any:
    return tf.data.Dataset.from_tensor_slices(({"x": inputs[:192]}, targets[:192])).repeat().batch(16)


def validation_data() -> Any:
    return tf.data.Dataset.from_tensors(({"x": inputs[192:]}, targets[192:]))


head = tf.estimator.RegressionHead()
columns = [tf.feature_column.numeric_column("x", shape=(2,))]
estimator = adanet.AutoEnsembleEstimator(
    head=head,
    candidate_pool=lambda config: {
        "linear": tf.estimator.LinearEstimator(head, columns, config=config),
        "dnn": tf.estimator.DNNEstimator(head, [8], columns, config=config),
    },
    max_iteration_steps=10,
    model_dir="adanet-model",
)

hook = TrackhubHook("adanet", plugins=[NanGuard(), Limit(seconds=3600)])
hook.train(estimator, training_data, max_steps=20)
hook.evaluate(estimator, validation_data)
