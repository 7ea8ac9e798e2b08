"""A Trainer's settings: its arguments, the hyperparameters in use, and the file that LightningCLI saves."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from typing import Any

_ARGUMENTS = (
    "max_epochs", "min_epochs", "max_steps", "min_steps", "accumulate_grad_batches", "gradient_clip_val",
    "gradient_clip_algorithm", "precision", "num_nodes", "num_devices", "limit_train_batches",
    "limit_val_batches", "val_check_interval", "check_val_every_n_epoch", "log_every_n_steps",
)  # fmt: skip


def arguments_of(trainer: Any) -> dict[str, Any]:
    return {name: getattr(trainer, name, None) for name in _ARGUMENTS} | {
        "accelerator": type(trainer.accelerator).__name__,
        "strategy": type(trainer.strategy).__name__,
        "checkpoint_dir": getattr(trainer.checkpoint_callback, "dirpath", None),
    }


def as_tuned(params: Mapping[str, Any], trainer: Any) -> dict[str, Any]:
    """Lightning logs the initial hyperparameters. Put in the rate or the batch size that its Tuner has set."""
    tuned = dict(params)
    for owner in (trainer.lightning_module, trainer.datamodule):
        for name, value in getattr(owner, "hparams", {}).items():
            logged = params.get(name, "")
            are_numbers = isinstance(value, (int, float)) and isinstance(logged, (int, float, type(None)))
            if are_numbers and value != logged and logged == owner.hparams_initial.get(name):
                tuned[name] = value
    return tuned


def move_saved_config(trainer: Any, folder: str) -> None:
    """Have LightningCLI save its config in `folder`. In the Trainer's root, an existing config stops a second launch.

    A callback that was told to overwrite its file, or given a path, is left alone.
    """
    import fsspec  # Lightning depends on it, and its root can be a URL.

    for saver in trainer.callbacks:
        if not any(kind.__name__ == "SaveConfigCallback" for kind in type(saver).__mro__):
            continue
        if saver.overwrite or not saver.save_to_log_dir or os.path.dirname(saver.config_filename):
            continue
        storage, path = fsspec.core.url_to_fs(os.path.join(trainer.default_root_dir, folder))
        storage.makedirs(path, exist_ok=True)
        # Each launch of a job with an id keeps its own config.
        stem, suffix = os.path.splitext(saver.config_filename)
        names = (f"{stem}-{n}{suffix}" if n > 1 else f"{stem}{suffix}" for n in itertools.count(1))
        name = next(name for name in names if not storage.exists(f"{path}/{name}"))
        saver.config_filename, saver.overwrite = os.path.join(folder, name), True
