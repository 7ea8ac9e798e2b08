"""Transformers: a callback for each new Trainer."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from transformers.trainer_callback import TrainerCallback

from trackhub._capture import session
from trackhub._capture.frameworks.shared import SharedTracking
from trackhub.integrations.transformers import TrackhubCallback, _defaults
from trackhub.integrations.transformers._reports import are_final_figures, name_of, values_of
from trackhub.sources import Capture


def wrap(module: ModuleType, capture: Capture) -> None:
    train = module.Trainer.train

    # The Trainer tells its callbacks of no exception.
    @functools.wraps(train)
    def watched(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return train(trainer, *args, **kwargs)
        except BaseException as error:
            with capture.guard("The end of a training"):
                for callback in trainer.callback_handler.callbacks:
                    if isinstance(callback, AttachedCallback):
                        callback.fail(error)
            raise

    module.Trainer.train = watched
    capture.wrap(module.Trainer, "__init__", _attach)


def _attach(_: None, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    callbacks = trainer.callback_handler.callbacks
    if any(isinstance(each, TrackhubCallback) for each in callbacks):
        session.launched().stop_capturing()
    else:
        # Stay behind the Trainer's first callback, which sets the flags that all others read.
        callbacks.insert(1, attached := AttachedCallback())
        callbacks.append(BeginAfterIntegrations(attached))


def _as_in_own_tracker(key: str) -> str:
    """Name a key as the W&B, TensorBoard and trackio callbacks do: all but evaluations go below `train/`."""
    is_placed = name_of(key).startswith(("train/", "eval/", "test/")) or key in (
        "epoch",
        "num_input_tokens_seen",
    )
    return key if is_placed else f"train_{key}"


class AttachedCallback(TrackhubCallback):
    """Comes before the Trainer's own integrations, to claim each value before they log it."""

    def __init__(self) -> None:
        super().__init__()
        self._tracking = self._shared = SharedTracking("Transformers")

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        saved = getattr(state, "stateful_callbacks", {}).get("trackhub")
        captured = self._shared.announce(lambda: saved, **_defaults(args)).captured
        if not captured.run:
            captured.postponed = captured.postponed or []

    def begin(self, *arguments: Any, **objects: Any) -> None:
        super().on_train_begin(*arguments, **objects)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        super().on_step_end(args, state, control, **objects)
        self._shared.reach(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **objects: Any) -> None:
        logs = logs or {}
        if self._training:
            self._shared.claim([*logs, *values_of(logs), *(f"train/{key}" for key in logs)])
            if getattr(args, "log_completions", False):
                self._shared.claim(["completions"])
            if {"wandb", "tensorboard", "trackio"} & set(args.report_to or ()) and not are_final_figures(
                logs
            ):
                logs = {_as_in_own_tracker(key): value for key, value in logs.items()}
        super().on_log(args, state, control, logs, **objects)

    def fail(self, error: BaseException) -> None:
        if not self._trial:  # A search goes on after a trial that was pruned.
            self._training = None
            self._shared.close(error)


class BeginAfterIntegrations(TrainerCallback):  # type: ignore[misc]
    """Begins the training after the Trainer's own integrations, so that the run gets their project and name."""

    def __init__(self, attached: AttachedCallback) -> None:
        self._attached = attached

    def on_train_begin(self, *arguments: Any, **objects: Any) -> None:
        self._attached.begin(*arguments, **objects)
