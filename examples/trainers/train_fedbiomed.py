"""Simulate a Fed-BioMed federation of two hospitals in one process. Run it again to resume it."""

from pathlib import Path
from typing import Any

import _this_machine  # noqa: F401
import torch
from fedbiomed.common.dataloader import PytorchDataLoader
from fedbiomed.common.training_args import TrainingArgs
from fedbiomed.common.training_plans import TorchTrainingPlan
from sklearn.datasets import load_breast_cancer
from torch.utils.data import TensorDataset

from trackhub.integrations.fedbiomed import TrackhubMonitor

features, diagnoses = map(torch.tensor, load_breast_cancer(return_X_y=True))
features = ((features - features.mean(0)) / features.std(0)).float()


class Plan(TorchTrainingPlan):  # type: ignore[misc, unused-ignore]
    def init_model(self) -> torch.nn.Module:
        return torch.nn.Linear(30, 2)

    def init_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.model().parameters(), lr=0.05)

    def training_data(self) -> None:
        """A real node builds its data loaders from this. Here, `plan_for()` sets them directly."""

    def training_step(self, data: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.model()(data), target)


def plan_for(start: int, stop: int) -> Any:
    arguments = {"epochs": 2, "log_interval": 5, "loader_args": {"batch_size": 16}, "random_seed": 0}
    plan = Plan()
    plan.post_init({}, TrainingArgs(arguments, only_required=False))
    train, held_out = slice(start, stop - 50), slice(stop - 50, stop)
    plan.set_data_loaders(
        PytorchDataLoader(TensorDataset(features[train], diagnoses[train]), batch_size=16),
        PytorchDataLoader(TensorDataset(features[held_out], diagnoses[held_out]), batch_size=50),
    )
    return plan


plans = {"north": plan_for(0, 284), "south": plan_for(284, 568)}
last = Path("federation.pt")
first = {name: value.clone() for name, value in plans["north"].model().state_dict().items()}
saved = torch.load(last) if last.exists() else {"weights": first}

with TrackhubMonitor("tumours", resume=saved.get("monitor")) as monitor:
    for _ in monitor.rounds(3):
        for name, plan in plans.items():
            node = monitor.node(name)
            plan.model().load_state_dict(saved["weights"])
            plan.testing_routine(None, {}, node, before_train=True)
            node.train(plan)
            plan.testing_routine(None, {}, node, before_train=False)
        north, south = (plan.model().state_dict() for plan in plans.values())
        weights = {name: (north[name] + south[name]) / 2 for name in north}
        saved = {"weights": weights, "monitor": monitor.state_dict()}
        torch.save(saved, last)
