"""Keras 3 on any backend: KERAS_BACKEND=jax python train_keras.py"""

import _this_machine  # noqa: F401
import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from trackhub.integrations.keras import TrackhubCallback

keras.utils.set_random_seed(0)
images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, train_size=1600, random_state=0)

model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, "softmax")])
model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy", metrics=["accuracy"])

tracking = TrackhubCallback("digits", every=10)
best = keras.callbacks.ModelCheckpoint("checkpoints/best.keras", monitor="val_accuracy", save_best_only=True)
model.fit(x, y, epochs=3, validation_split=0.2, callbacks=[tracking, best])
model.evaluate(x_test, y_test, callbacks=[tracking])
