import pytest
import wandb
from trackhub_wandb._store import limits
from wandb_stub import Stub
from wandb_support import pointing_at


@pytest.fixture
def stub(monkeypatch):
    wandb.teardown()  # The SDK reads its variables once.
    server = Stub()
    for name, value in pointing_at(server).items():
        monkeypatch.setenv(name, value)
    yield server
    server.stop()
    wandb.teardown()


@pytest.fixture
def impatient(monkeypatch):
    """Shortens the deadlines of inline trackers. On a slow machine that only causes more retries."""
    monkeypatch.setattr(limits, "PATIENCE", 6)
    monkeypatch.setattr(limits, "LAG", 2.5)
    monkeypatch.setattr(limits, "REQUEST_TIMEOUT", 1.5)
