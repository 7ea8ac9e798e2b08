"""Every test runs in a folder and a home of its own, with telemetry off."""

import os
import tempfile

import pytest

# Set at import, so that they hold for module fixtures and before any SDK is imported.
for name in list(os.environ):
    if name.startswith(("TRACKHUB_", "MLFLOW_", "WANDB_", "DVC", "XDG_", "SLURM_", "OMPI_", "PMI_", "GIT_")):
        del os.environ[name]
_home = tempfile.TemporaryDirectory(prefix="trackhub-home-", ignore_cleanup_errors=True)
os.environ.setdefault("TESTS_REAL_HOME", os.path.expanduser("~"))
os.environ.update(
    HOME=_home.name,
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB__DISABLE_STATS="true",
    WANDB__DISABLE_META="true",
    WANDB__DISABLE_MACHINE_INFO="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    DVC_NO_ANALYTICS="1",
    DVC_SITE_CACHE_DIR=os.path.join(_home.name, "dvc-site-cache"),
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    # PyTorch asks for the name of each rank's address. With this, glibc sends no query to a name server.
    RES_OPTIONS="attempts:0",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
    GIT_AUTHOR_NAME="trackhub tests",
    GIT_AUTHOR_EMAIL="tests@trackhub.invalid",
    GIT_COMMITTER_NAME="trackhub tests",
    GIT_COMMITTER_EMAIL="tests@trackhub.invalid",
)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
