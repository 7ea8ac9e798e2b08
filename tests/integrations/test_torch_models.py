"""`log_model()`. The MLflow plugin's tests serve the example's model."""

import json
from collections import OrderedDict

import mlflow
import numpy as np
import pytest
import torch

import trackhub
from trackhub.integrations.torch import log_model

pytestmark = pytest.mark.slow


class Output(OrderedDict):
    """As Transformers' models return."""


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4)

    def forward(self, ids, mask):
        hidden = self.norm((self.embed(ids) * mask[..., None]).sum(1))
        return Output(scores=hidden, label=hidden.argmax(1))


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize("by_name", [True, False])
def test_several_inputs_and_outputs_and_the_model_stays_as_it_is(by_name):
    model, batch = Tagger(), {"ids": torch.arange(9).view(3, 3), "mask": torch.ones(3, 3)}
    example = {name: each[:1] for name, each in batch.items()}
    before = torch.get_rng_state()
    with trackhub.start("demo", trackers=[]) as run:
        log_model(
            run, torch.nn.DataParallel(model), example if by_name else tuple(example.values()), name="net"
        )
    assert model.training
    assert model.norm.num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), before)

    (logged,) = trackhub.read(run.id).artifacts
    assert (logged.name, logged.type) == ("net", "model")
    outputs = json.loads(json.loads((logged.path / "MLmodel").read_bytes())["signature"]["outputs"])
    assert {each["name"]: each["tensor-spec"]["shape"] for each in outputs} == {
        "scores": [-1, 4],
        "label": [-1],
    }

    served = mlflow.pyfunc.load_model(str(logged.path))
    predicted = served.predict({name: each.numpy() for name, each in batch.items()})
    np.testing.assert_allclose(predicted["scores"], model.eval()(**batch)["scores"].detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "example"),
    [(Branching(), torch.ones(2, 3)), (torch.nn.Linear(4, 1), torch.ones(2, 3)), (Branching(), "text")],
)
def test_a_model_that_cannot_be_exported_is_not_logged(model, example):
    with (
        trackhub.start("demo", trackers=[]) as run,
        pytest.raises(trackhub.SetupError, match="cannot be exported"),
    ):
        log_model(run, model, example)
    assert trackhub.read(run.id).artifacts == ()
