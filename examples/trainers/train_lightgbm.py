"""Classify tumours with LightGBM, and stop when the validation loss no longer falls."""

import _this_machine  # noqa: F401
import lightgbm
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

from trackhub.integrations.lightgbm import TrackhubCallback

x_train, x_val, y_train, y_val = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
train = lightgbm.Dataset(x_train, y_train)

lightgbm.train(
    {"objective": "binary", "learning_rate": 0.2, "verbosity": -1},
    train,
    num_boost_round=100,
    valid_sets=[train, lightgbm.Dataset(x_val, y_val)],
    valid_names=["train", "val"],
    callbacks=[lightgbm.early_stopping(5), TrackhubCallback("tumours")],
)
