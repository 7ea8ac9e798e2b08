"""Fabric: the logger is saved with the model, so the script continues its run if it was interrupted."""

from pathlib import Path
from typing import Any

import _this_machine  # noqa: F401
import torch
from lightning import Fabric
from sklearn.datasets import load_digits

from trackhub.integrations.lightning import TrackhubLogger

logger = TrackhubLogger("digits", config={"lr": 0.03})
fabric = Fabric(loggers=logger, devices=1)
images, labels = fabric.to_device([torch.tensor(each) for each in load_digits(return_X_y=True)])
layer = torch.nn.Linear(64, 10)
model, optimizer = fabric.setup(layer, torch.optim.Adam(layer.parameters(), lr=0.03))

state: dict[str, Any] = {"model": model, "optimizer": optimizer, "step": 0, "trackhub": logger}
if Path("last.ckpt").exists():
    fabric.load("last.ckpt", state)

while state["step"] < 50:
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images.float() / 16), labels)
    fabric.backward(loss)
    optimizer.step()
    state["step"] += 1
    fabric.log_dict({"train/loss": loss}, step=state["step"])
    if state["step"] % 10 == 0:
        fabric.save("last.ckpt", state)
        logger.experiment.log_checkpoint("last.ckpt")
