"""One server for all the files that need one."""

import os

import pytest


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    from mlflow_servers import Server

    with Server(tmp_path_factory.mktemp("server"), os.environ.get("TESTS_MLFLOW_SERVER_PYTHON")) as server:
        yield server


@pytest.fixture
def gateway(mlflow_server):
    from mlflow_gateway import Gateway

    with Gateway(mlflow_server.port) as gateway:
        yield gateway


@pytest.fixture
def mlflow_without_pauses(monkeypatch):
    """Inline, MLflow's own retries would take minutes."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    for module in ("_store.refusals", "_store.files"):
        monkeypatch.setattr(f"trackhub_mlflow.{module}.PAUSES", (0,) * 5)
