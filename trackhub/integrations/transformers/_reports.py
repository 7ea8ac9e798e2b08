"""Translating a Transformers `Trainer`'s logs and arguments into trackhub's names and params."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping
from typing import Any

from transformers.trainer_pt_utils import get_model_param_count

from trackhub._run.run import Run

_NAMES = {"loss": "train/loss", "grad_norm": "train/grad_norm", "learning_rate": "lr"}
# The Trainer adds these to every log, so they would repeat at a step that also evaluates.
_COUNTERS = ("epoch", "num_input_tokens_seen")
_PER_LAUNCH = ("logging_dir", "resume_from_checkpoint", "local_rank")


def name_of(key: str) -> str:
    group, _, rest = key.partition("_")
    return f"{group}/{rest}" if rest and group in ("train", "eval", "test") else _NAMES.get(key, key)


def are_final_figures(logs: Container[str]) -> bool:
    return "train_runtime" in logs and "total_flos" in logs


def values_of(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: logs[key] for name, key in _keys_by_name(*logs).items()}


@functools.lru_cache(maxsize=64, typed=True)
def _keys_by_name(*keys: Any) -> dict[str, Any]:
    # Detect `evaluate(metric_key_prefix="train")`, whose loss is not the training loss. A training log has
    # `train_runtime` too if the Trainer counts tokens, but only a training log has `loss`.
    on_training_set = "train_runtime" in keys and "loss" not in keys and not are_final_figures(keys)
    found = {
        name_of(f"eval_{key}" if on_training_set and str(key).startswith("train_") else str(key)): key
        for key in keys
        if key not in _COUNTERS
    }
    if "loss" in keys:
        found |= {f"train/{key}": key for key in _COUNTERS if key in keys}
    return found


def settings_of(args: Any) -> dict[str, Any]:
    """The arguments without those that differ between two launches of one script."""
    return {name: value for name, value in args.to_dict().items() if name not in _PER_LAUNCH}


def log_params(run: Run, args: Any, model: Any) -> None:
    if run.rank:
        return
    run.log_params(args.to_dict())
    params: dict[str, Any] = {
        "parameters/total": get_model_param_count(model),
        "parameters/trainable": get_model_param_count(model, trainable_only=True),
    }
    if config := getattr(model, "config", None):
        fields = config.to_dict() if hasattr(config, "to_dict") else config
        # Leave out the label maps, since two params per class would bury the rest.
        params["model_config"] = {key: fields[key] for key in fields if key not in ("id2label", "label2id")}
    if adapters := getattr(model, "peft_config", None):
        params["peft_config"] = adapters
    run.log_params(params)
