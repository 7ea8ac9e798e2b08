"""What every benchmark needs in order to stay on this machine."""

import os

TRACKERS = ["dvclive", "mlflow", "tensorboard", "wandb"]


def keep_to_this_machine() -> None:
    for name in list(os.environ):
        if name.startswith(("TRACKHUB_", "MLFLOW_", "WANDB_", "DVC")):
            del os.environ[name]
    os.environ.update(
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB__DISABLE_STATS="true",
        WANDB__DISABLE_META="true",
        WANDB__DISABLE_MACHINE_INFO="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        DVC_NO_ANALYTICS="1",
        MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
    )
