"""A tiny MindSpore classifier, and a callback that watches and disturbs its training."""

import mindspore
import numpy as np
from mindspore import nn
from mindspore.dataset import GeneratorDataset
from mindspore.train import Callback, CheckpointConfig, Model, ModelCheckpoint


def data(batches=4):
    """Of 8 samples each."""
    features = np.random.default_rng(0).normal(size=(batches, 8, 3)).astype(np.float32)
    pairs = [(each, (each[:, 0] > 0).astype(np.int32)) for each in features]
    return GeneratorDataset(pairs, ["x", "y"], shuffle=False)


def network():
    mindspore.set_seed(0)
    return nn.Dense(3, 2)


def model(rate=0.5, metrics=("accuracy",)):
    net = network()
    return Model(net, nn.CrossEntropyLoss(), nn.SGD(net.trainable_params(), rate), metrics=set(metrics))


def saver(prefix="net", steps=4, **options):
    return ModelCheckpoint(prefix, "saved", CheckpointConfig(save_checkpoint_steps=steps, **options))


class Watch(Callback):
    def __init__(self, at=None, action=None):
        self.losses, self.metrics = [], []
        self._at, self._action = at, action

    def on_train_step_end(self, run_context):
        outputs = run_context.original_args().net_outputs
        self.losses.append(float((outputs[0] if isinstance(outputs, tuple) else outputs).asnumpy().mean()))
        if len(self.losses) == self._at:
            self._action()

    def on_eval_end(self, run_context):
        self.metrics.append(run_context.original_args().metrics)


def raising(error, at):
    def fail():
        raise error

    return Watch(at, fail)
