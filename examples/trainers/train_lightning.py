"""Lightning: one logger gives curves, params, the best checkpoint and the test's scores."""

import _this_machine  # noqa: F401
import lightning
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split

from trackhub.integrations.lightning import TrackhubLogger


class Classifier(lightning.LightningModule):  # type: ignore[misc, unused-ignore]
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(64, 10)

    def score(self, batch: list[torch.Tensor], split: str) -> torch.Tensor:
        images, labels = batch
        logits = self.layer(images)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        self.log_dict({f"{split}/loss": loss, f"{split}/acc": (logits.argmax(1) == labels).float().mean()})
        return loss

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.score(batch, "train")

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.score(batch, "val")

    def test_step(self, batch: list[torch.Tensor]) -> None:
        self.score(batch, "test")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams["lr"])


lightning.seed_everything(0)
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
train, val, test = (DataLoader(part, batch_size=32) for part in random_split(digits, [0.7, 0.15, 0.15]))

trainer = lightning.Trainer(
    logger=TrackhubLogger("digits"),
    callbacks=[ModelCheckpoint(monitor="val/acc", mode="max"), LearningRateMonitor()],
    max_epochs=3,
    log_every_n_steps=10,
    devices=1,
)
trainer.fit(Classifier(lr=0.03), train, val)
trainer.test(dataloaders=test, ckpt_path="best")
