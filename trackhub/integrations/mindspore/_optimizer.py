"""Reading a MindSpore optimizer: how many updates it has made, and at which rates."""

from __future__ import annotations

from typing import Any

import mindspore
from mindspore import nn

from trackhub._base.messages import describe
from trackhub._run.run import Run


class OptimizerReader:
    def __init__(self, params: Any) -> None:
        # A model that was given a whole training cell has no optimizer of its own.
        given = params.get("optimizer")
        self.optimizer: Any = getattr(params.train_network, "optimizer", None) if given is None else given
        self._counts = any(
            kind is not nn.Optimizer
            and issubclass(kind, nn.Optimizer)
            and kind.__module__.startswith("mindspore.")
            for kind in type(self.optimizer).__mro__
        )
        sources = _rate_sources(self.optimizer)
        named = {"lr" if len(sources) == 1 else f"lr/{index}": each for index, each in enumerate(sources)}
        self._schedules = {name: each for name, each in named.items() if isinstance(each, nn.Cell)}
        self._settings = {name: each for name, each in named.items() if name not in self._schedules}

    def updates(self) -> int | None:
        """Return the optimizer's count of updates, which checkpoints restore. A user's own optimizer may keep none."""
        return int(self.optimizer.global_step.item()) if self._counts else None

    def unscheduled_rates(self) -> dict[str, float]:
        """Return the learning rates that follow no schedule. Callbacks assign them, so read them before the step."""
        return {
            name: float(each.item() if isinstance(each, mindspore.Tensor) else each)
            for name, each in self._settings.items()
        }

    def scheduled_rates(self, run: Run) -> dict[str, float]:
        """Return the scheduled learning rates that the latest update used."""
        if not self._schedules:
            return {}
        try:
            index = self.optimizer.global_step - 1
            # Calling the cell itself would compile a graph in graph mode.
            return {name: float(each.construct(index).item()) for name, each in self._schedules.items()}
        except Exception as error:
            self._schedules = {}
            run.warn(f"The learning rate is not logged, as its schedule failed ({describe(error)}).")
            return {}


def _rate_sources(optimizer: Any) -> list[Any]:
    if groups := getattr(optimizer, "param_groups", None):
        return [group["lr"] for group in groups if group.get("lr") is not None]
    rates = getattr(optimizer, "learning_rate", None)
    if getattr(optimizer, "is_group_lr", False):
        # `group_lr` has an entry per parameter, and the parameters of a group share one object.
        return list({id(each): each for each in optimizer.group_lr}.values())
    return [rates] if isinstance(rates, (nn.Cell, mindspore.Tensor, float)) else []
