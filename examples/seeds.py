"""A sweep of 12 settings with 3 seeds each, for trying out comparisons. It fits a softmax classifier to noisy data.

Afterwards, try:

    trackhub runs --group-by lr --group-by batch_size --sort val/loss
    trackhub report --group-by lr --group-by batch_size --sort val/loss --out sweep.html
    trackhub export --out sweep.parquet
"""

import itertools

import _this_machine  # noqa: F401
import numpy as np
from numpy.typing import NDArray

import trackhub

CLASSES, FEATURES, TRAIN, STEPS = 10, 30, 500, 200

data = np.random.default_rng(0)
labels = data.integers(CLASSES, size=2 * TRAIN)
inputs = 0.5 * data.normal(size=(CLASSES, FEATURES))[labels] + data.normal(size=(len(labels), FEATURES))


def predict(weights: NDArray[np.float64], rows: NDArray[np.int64]) -> tuple[NDArray[np.float64], float]:
    """The probability of each class, and the loss."""
    scores = np.exp(inputs[rows] @ weights)
    shares = scores / scores.sum(axis=1, keepdims=True)
    return shares, -np.log(shares[np.arange(len(rows)), labels[rows]]).mean()


def train(lr: float, batch_size: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    weights = random.normal(scale=0.2, size=(FEATURES, CLASSES))
    held_out = np.arange(TRAIN, len(labels))
    config = {"model": "softmax", "steps": STEPS, "lr": lr, "batch_size": batch_size, "seed": seed}
    with trackhub.start("seeds", name=f"lr{lr}-b{batch_size}-s{seed}", config=config, trackers=[]) as run:
        # Steps are not comparable across batch sizes, so the training loss is plotted against the samples seen.
        run.define_axis("train/*", "samples")
        for step in range(1, STEPS + 1):
            batch = random.integers(TRAIN, size=batch_size)
            shares, loss = predict(weights, batch)
            weights -= lr * inputs[batch].T @ (shares - np.eye(CLASSES)[labels[batch]]) / batch_size
            run.step({"train/loss": loss, "samples": step * batch_size})
            if step % 10 == 0:
                shares, loss = predict(weights, held_out)
                run.log({"val/loss": loss, "val/acc": np.mean(shares.argmax(axis=1) == labels[held_out])})


if __name__ == "__main__":
    for setting in itertools.product((0.01, 0.03, 0.1, 0.3), (16, 32, 64), range(3)):
        train(*setting)
