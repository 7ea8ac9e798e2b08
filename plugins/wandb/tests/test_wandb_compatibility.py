"""What an earlier release stored, and an SDK that lacks an internal."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import wandb
from fixed_attempts import FIRST, SECOND, THIRD, deliver
from scripts import eventually
from trackhub_wandb import WandbTracker, _sdk
from trackhub_wandb._store import sdk_files
from wandb_store import offline_runs

from trackhub.plugin import RunRefused

FIXTURE = Path(__file__).parent / "fixtures/format-1"


@pytest.mark.parametrize("in_worker", ["0", "1"])
@pytest.mark.parametrize("again", [[], [FIRST, SECOND]])
def test_a_run_of_format_1_goes_on_and_nothing_is_stored_twice(again, in_worker, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKHUB_WORKER", in_worker)
    folder = shutil.copytree(FIXTURE / "store", tmp_path / "wandb")
    target = {"mode": "offline", "folder": str(folder), "base_url": "http://127.0.0.1:1", "project": "demo"}
    state = {} if again else json.loads((FIXTURE / "state.json").read_bytes())
    for attempt in [*again, THIRD]:
        deliver(WandbTracker(_target=target), state, **attempt)

    run = offline_runs()["job"]
    assert run.series("loss") == [(1, 1000), (2, 1000), (3, 1000), (3, 2000), (4, 2000), (5, 3000)]
    assert [step for step, _ in run.series("note")] == [1, 3, 5]
    assert (len(run.versions("live")), len(run.versions("best"))) == (3, 1)
    assert (run.exit_code, run.config["lr"], list(run.header.tags)) == (0, 3000, ["rewound-to-2"])


class Without:
    """An object of the SDK as the plugin would see it without one attribute. The SDK itself still needs it."""

    def __init__(self, real, hidden):
        vars(self).update(real=real, hidden=hidden)

    def __getattr__(self, name):
        if name == self.hidden:
            raise AttributeError(name)
        return getattr(self.real, name)


def test_without_an_internal_the_run_goes_on_and_the_loss_is_named(monkeypatch):
    warnings = []
    run = SimpleNamespace(warn=warnings.append, environment={}, created=1.0)

    def assert_named(name, loss):
        assert f"wandb {wandb.__version__} has no {name}, so" in warnings[0] and loss in warnings.pop()
        assert not warnings

    native = wandb.init(id="job", dir=Path.cwd(), reinit="create_new")
    _sdk.describe_trainer(Without(native, "_interface"), run)
    assert_named("_interface", "overview page")

    _sdk.show_chart(Without(native, "_config_callback"), run, ("_wandb", "visualize", "chart"), {})
    assert_named("_config_callback", "panel")

    assert not _sdk.log_together(Without(native, "_interface"), [{"loss": 1}])

    singleton = _sdk.wandb_setup.singleton()
    with monkeypatch.context() as patch:
        patch.setenv("TRACKHUB_WORKER", "1")
        patch.setenv("WANDB_SILENT", "true")
        patch.setattr(
            _sdk, "wandb_setup", SimpleNamespace(singleton=lambda: Without(singleton, "_connection"))
        )
        _sdk.prepare_process(run)
        assert_named("_connection", "wandb-core")

        patch.setattr(_sdk.wandb_setup, "singleton", lambda: Without(singleton, "assert_service"))
        _sdk._free_id(run, "job")
        assert_named("assert_service", "trackhub sync")

    ending = SimpleNamespace(
        id="job", finish=native.finish, _interface=Without(native._interface, "_make_exit")
    )
    _sdk.end_run(ending, run, None)
    assert_named("_make_exit", "shows as finished")
    # wandb 0.31 completes the file only after finish() has returned.
    eventually(lambda: [each.exit_code for each in offline_runs().values()] == [0])


def test_without_a_module_that_is_needed_the_run_is_refused(monkeypatch):
    monkeypatch.delattr("wandb.sdk.data_types.utils.val_to_json")
    with pytest.raises(RunRefused, match=f"wandb {wandb.__version__}.*val_to_json"):
        runpy.run_path(sdk_files.__file__)
