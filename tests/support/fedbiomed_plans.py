"""Tiny Fed-BioMed training plans. A node gets a plan's source alone, so each imports what it uses."""

import numpy as np
import torch
from fedbiomed.common.dataloader import PytorchDataLoader, SkLearnDataLoader
from fedbiomed.common.datamanager import DataManager
from fedbiomed.common.dataset import TabularDataset
from fedbiomed.common.optimizers import Optimizer
from fedbiomed.common.training_args import TrainingArgs
from fedbiomed.common.training_plans import FedSGDClassifier, TorchTrainingPlan


class TorchPlan(TorchTrainingPlan):
    def init_dependencies(self):
        return ["from fedbiomed.common.dataset import TabularDataset"]

    def init_model(self):
        return torch.nn.Linear(3, 2)

    def init_optimizer(self):
        return torch.optim.SGD(self.model().parameters(), lr=0.1)

    def training_data(self):
        return DataManager(TabularDataset(["a", "b", "c"], ["label"]))

    def training_step(self, data, target):
        return torch.nn.functional.cross_entropy(self.model()(data), target.long().flatten())

    def testing_step(self, data, target):
        return {"right": (self.model()(data).argmax(1) == target.flatten()).float().mean().item()}


class DeclearnPlan(TorchPlan):
    def init_optimizer(self):
        return Optimizer(lr=0.2)


class SklearnPlan(FedSGDClassifier):
    def training_data(self):
        """The loaders are handed over."""


def samples(count, seed=0):
    features = np.random.default_rng(seed).normal(size=(count, 3))
    return features, (features[:, 0] > 0).astype(np.int64)


def plan_of(kind, size=26, held_out=10, **arguments):
    """With batches of 4. `plan.updates` has the size of each batch that it has trained on."""
    defaults = {"loader_args": {"batch_size": 4}, "log_interval": 1, "random_seed": 0}
    plan = {"torch": TorchPlan, "declearn": DeclearnPlan, "sklearn": SklearnPlan}[kind]()
    model_args = {"n_features": 3, "n_classes": 2, "verbose": 0}
    plan.post_init(model_args, TrainingArgs(defaults | arguments, only_required=False))
    loaders = []
    for features, labels in samples(size), samples(held_out, seed=1):
        if kind != "sklearn":
            pairs = list(zip(torch.tensor(features).float(), torch.tensor(labels), strict=True))
            loaders.append(PytorchDataLoader(pairs, batch_size=4))
        else:
            loaders.append(SkLearnDataLoader(list(zip(features, labels[:, None], strict=True)), batch_size=4))
    plan.set_data_loaders(*loaders)
    plan.updates, train = [], plan._train_over_batch

    def counting(data, *others):
        result = train(data, *others)
        plan.updates.append(len(data))
        return result

    plan._train_over_batch = counting
    return plan
