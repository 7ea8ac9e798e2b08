"""Every test runs in a folder and a home of its own, with telemetry off."""

import os
import runpy
import signal
import tempfile

import pytest

_TRACKERS = ("TRACKHUB_", "MLFLOW_", "WANDB_", "DVC", "TRACKIO_")
# Set at import, so that they hold for module fixtures and before any SDK is imported.
for name in list(os.environ):
    if name.startswith((*_TRACKERS, "XDG_", "SLURM_", "OMPI_", "PMI_", "GIT_")):
        del os.environ[name]
# readline sets these, and the command lays out its output by them.
for name in ("COLUMNS", "LINES"):
    os.environ.pop(name, None)
# A shell starts a background job with SIGINT ignored, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_path(os.path.join(os.path.dirname(__file__), "examples/_this_machine.py"))
_home = tempfile.TemporaryDirectory(prefix="trackhub-home-", ignore_cleanup_errors=True)
os.environ.setdefault("TESTS_REAL_HOME", os.path.expanduser("~"))
os.environ.update(
    HOME=_home.name,
    HYPOTHESIS_STORAGE_DIRECTORY=os.path.join(_home.name, "hypothesis"),
    DVC_SITE_CACHE_DIR=os.path.join(_home.name, "dvc-site-cache"),
    GIT_AUTHOR_NAME="trackhub tests",
    GIT_AUTHOR_EMAIL="tests@trackhub.invalid",
    GIT_COMMITTER_NAME="trackhub tests",
    GIT_COMMITTER_EMAIL="tests@trackhub.invalid",
)


@pytest.fixture(autouse=True, scope="session")
def _away_from_the_checkout(tmp_path_factory):
    """Fixtures that several tests share run before `_own_folder`, and an SDK may write where it is imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("session"))
        yield


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sending_the_console(monkeypatch):
    monkeypatch.setenv("TRACKHUB_SEND_CONSOLE", "true")


@pytest.fixture(autouse=True)
def _secrets_of_its_own(monkeypatch):
    """A process remembers each secret, so one test's password would be masked in the next test's text."""
    from trackhub._base import secrets

    monkeypatch.setattr(secrets, "_known", secrets._KnownSecrets())


@pytest.fixture(autouse=True)
def _provenance_comes_last(request, monkeypatch):
    """Otherwise its record lands at a random point of a test that looks at a live run."""
    if not request.node.get_closest_marker("early_provenance"):
        monkeypatch.setattr("trackhub._run.context.provenance.DELAY_SECONDS", 3600)
