"""Finding a training plan's learning rate, which is often set in its code and not in its arguments."""

from __future__ import annotations

import copy
import inspect
from typing import Any

from fedbiomed.common.optimizers import Optimizer
from fedbiomed.common.training_plans import BaseTrainingPlan, TorchTrainingPlan

from trackhub.integrations.torch import learning_rates


def rates_of(plan: Any, training_args: Any) -> dict[str, float]:
    """Return `lr`, or `lr/<group>`, of a PyTorch, declearn or scikit-learn plan."""
    optimizer = getattr(plan.optimizer(), "optimizer", None)
    if optimizer is None and isinstance(plan, TorchTrainingPlan):
        # Only the nodes build the optimizer. Build one here on a copy of the plan, since doing so may change the plan.
        build, arguments = copy.copy(plan).init_optimizer, training_args["optimizer_args"]
        if inspect.signature(build).parameters:
            optimizer = build(arguments)
        elif arguments == BaseTrainingPlan.optimizer_args(
            plan
        ):  # Otherwise the plan's copy of them is stale.
            optimizer = build()
    if optimizer is not None and hasattr(optimizer, "param_groups"):
        return learning_rates(optimizer)
    if isinstance(optimizer, Optimizer):
        return {"lr": optimizer.get_state()["config"]["lrate"]}
    model = plan.model()
    # With the schedule "optimal", scikit-learn ignores `eta0`.
    return {"lr": model.eta0} if getattr(model, "learning_rate", "optimal") != "optimal" else {}
