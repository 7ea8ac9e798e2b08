"""Fit a small MindSpore classifier on the digits, keep its best checkpoint, and test it."""

import _this_machine  # noqa: F401
import mindspore
import numpy as np
from mindspore import nn
from mindspore.dataset import GeneratorDataset
from mindspore.train import CheckpointConfig, Model, ModelCheckpoint
from sklearn.datasets import load_digits

from trackhub.integrations.mindspore import TrackhubCallback

mindspore.set_seed(0)
images, labels = load_digits(return_X_y=True)


def batches(start: int, stop: int) -> GeneratorDataset:
    pairs = [
        ((images[at : at + 100] / 16).astype(np.float32), labels[at : at + 100].astype(np.int32))
        for at in range(start, stop, 100)
    ]
    return GeneratorDataset(pairs, ["image", "label"])


network = nn.SequentialCell(nn.Dense(64, 32), nn.ReLU(), nn.Dense(32, 10))
optimizer = nn.Adam(network.trainable_params(), nn.CosineDecayLR(0.001, 0.02, decay_steps=36))
model = Model(network, nn.CrossEntropyLoss(), optimizer, metrics={"accuracy"})

saver = ModelCheckpoint("digits", "checkpoints", CheckpointConfig(save_checkpoint_steps=12))
tracking = TrackhubCallback("digits", metric="val/accuracy", mode="max")
model.fit(3, batches(0, 1200), batches(1200, 1500), callbacks=[saver, tracking])
print(model.eval(batches(1500, 1700), callbacks=[tracking]))
