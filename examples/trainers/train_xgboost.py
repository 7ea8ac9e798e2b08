"""Classify tumours with XGBoost, and stop when the validation loss no longer falls."""

import _this_machine  # noqa: F401
import xgboost
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

from trackhub.integrations.xgboost import TrackhubCallback

data = load_breast_cancer()
x_train, x_val, y_train, y_val = train_test_split(data.data, data.target, random_state=0)
train = xgboost.DMatrix(x_train, y_train, feature_names=list(data.feature_names))
val = xgboost.DMatrix(x_val, y_val, feature_names=list(data.feature_names))

xgboost.train(
    {"objective": "binary:logistic", "max_depth": 3},
    train,
    num_boost_round=100,
    evals=[(train, "train"), (val, "val")],
    early_stopping_rounds=5,
    verbose_eval=10,
    callbacks=[TrackhubCallback("tumours")],
)
