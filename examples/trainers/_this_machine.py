"""Keeps the examples on this machine, without telemetry. Import it first. Your own scripts do not need it."""

import os

os.environ.setdefault("WANDB_MODE", "offline")
os.environ.update(
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    DVC_NO_ANALYTICS="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    # PyTorch asks for the name of each rank's address. With this, glibc sends no query to a name server.
    RES_OPTIONS="attempts:0",
)
