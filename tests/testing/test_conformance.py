import pytest

from trackhub.testing import TrackerConformance


@pytest.fixture(scope="module")
def mlflow_uri(tmp_path_factory):
    """One store for all tests, since MLflow takes seconds to create one."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'mlflow.db'}"


class Bundled(TrackerConformance):
    worker_kills = 3

    @pytest.mark.slow
    def test_a_worker_is_killed_between_writes(self, _harness):
        super().test_a_worker_is_killed_between_writes(_harness)


class TestDVCLive(Bundled):
    tracker = "dvclive"


class TestMLflow(Bundled):
    tracker = "mlflow"

    @pytest.fixture
    def tracker_options(self, mlflow_uri):
        return {"tracking_uri": mlflow_uri}


class TestTensorBoard(Bundled):
    tracker = "tensorboard"


class TestWandb(Bundled):
    tracker = "wandb"
