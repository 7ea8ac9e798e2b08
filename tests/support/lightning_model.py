"""A tiny LightningModule that remembers what it logged, and a quiet Trainer."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def batches(count=4):
    inputs = torch.randn(2 * count, 3, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=2)


def trainer(logger, **options):
    return lightning.Trainer(logger=logger, **QUIET | {"max_epochs": 3, "log_every_n_steps": 1} | options)


class Model(lightning.LightningModule):
    """`at` maps a step to a function of the model, which is called in that step's batch."""

    def __init__(self, lr=0.05, at=None, scores=(0.5, 0.9, 0.7, 0.6, 0.4)):
        super().__init__()
        self.save_hyperparameters("lr")
        self.layer = torch.nn.Linear(3, 1)
        self.at, self.scores = at or {}, scores
        self.losses = {}

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def training_step(self, batch):
        step = self.global_step + 1
        self.at.get(step, id)(self)
        loss = self.loss(batch)
        self.losses[step] = loss.item()
        self.log("loss", loss)
        self.log("epoch_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log_dict({"val_loss": self.loss(batch), "val_acc": self.scores[self.current_epoch]})

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.lr)
        halving = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return [optimizer], [{"scheduler": halving, "interval": "step"}]


def crash(model):
    raise RuntimeError("out of memory")


def steps_of(recorded, name):
    return [step for step, _ in recorded.series(name)]
