"""Record a run's data, and log a model that loads without its class. Then register and serve it:

trackhub promote winner --as digits --alias prod
python -c "import mlflow; print(mlflow.pyfunc.load_model('models:/digits@prod'))"
"""

import _this_machine  # noqa: F401
import numpy as np
import torch
from sklearn.datasets import load_digits

import trackhub
from trackhub.integrations.torch import log_model


class Net(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = torch.nn.Linear(64, 32)
        self.dropout = torch.nn.Dropout(0.1)
        self.out = torch.nn.Linear(32, 10)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.out(self.dropout(self.hidden(pixels).relu()))
        return scores


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16).float(), torch.tensor(digits)
    np.savez("digits.npz", x=x.numpy(), y=y.numpy())

    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with trackhub.start("digits", name="winner", config={"lr": 0.02}, trackers=["mlflow"]) as run:
        run.use_artifact("digits.npz")
        for _ in range(60):
            loss = torch.nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.step({"train/loss": loss})

        log_model(run, model, x[:2])
        scores = model.eval()(x).detach()
        run.log_summary({"train/acc": (scores.argmax(dim=1) == y).float().mean()})
    np.save("scores.npy", scores.numpy())  # To compare with what the served model predicts.


if __name__ == "__main__":
    main()
