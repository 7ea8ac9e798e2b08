"""A training plan's learning rate, which is often in its code and in none of its arguments."""

from __future__ import annotations

from typing import Any

from fedbiomed.common.optimizers import Optimizer

from trackhub.integrations.torch import learning_rates


def rates_of(plan: Any) -> dict[str, float]:
    """Return `lr`, or `lr/<group>`, of a PyTorch, declearn or scikit-learn plan."""
    optimizer = getattr(plan.optimizer(), "optimizer", None)
    if hasattr(optimizer, "param_groups"):
        return learning_rates(optimizer)
    if isinstance(optimizer, Optimizer):
        return {"lr": optimizer.get_state()["config"]["lrate"]}
    model = plan.model()
    # With the schedule "optimal", scikit-learn ignores `eta0`.
    return {"lr": model.eta0} if getattr(model, "learning_rate", "optimal") != "optimal" else {}
