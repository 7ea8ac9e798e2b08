"""Opens and ends the SDK's runs."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import wandb
from wandb.errors import AuthenticationError, UsageError
from wandb.proto import wandb_internal_pb2

from trackhub.plugin import AccessDenied, RunInfo, RunRefused, Status, in_worker
from trackhub_wandb._destination import Target, api_key, open_runs
from trackhub_wandb._store import limits
from trackhub_wandb._store.ledger import Labels

pb: Any = wandb_internal_pb2

# 255 is what the SDK itself reports after Ctrl-C.
EXIT_CODES: dict[Status, int] = {"finished": 0, "failed": 1, "killed": 255}

_KNOWN = wandb.Settings.model_fields
RUNS_SIDE_BY_SIDE = "create_new" in str(_KNOWN["reinit"].annotation)
REPORTS_LOST_STREAM = "stop_on_fatal_error" in _KNOWN
"""After a refusal, wandb-core sends no more rows. Older releases tell that only to the terminal."""

_QUIET: dict[str, Any] = {
    # What these settings record would describe the worker, and not the trainer.
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "label_disable": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "sync_tensorboard": False,
    "sagemaker_disable": True,
    "silent": True,
}
# The SDK would read these from the variables of the delivering process, and send the run elsewhere.
_REDIRECTING: dict[str, Any] = {"launch": False} | dict.fromkeys(
    [
        "sweep_id",
        "fork_from",
        "resume_from",
        "entity",
        "run_name",
        "run_tags",
        "run_group",
        "run_job_type",
        "run_notes",
    ]
)
_DENIAL = re.compile(
    r"(error|http|status|code)\W{1,3}40[13]\b|40[13] (unauthorized|forbidden)|permission denied",
    re.IGNORECASE,
)


def is_denial(message: str) -> bool:
    """wandb-core reports most faults as text only."""
    return bool(_DENIAL.search(message))


def process() -> Any:
    """The SDK's state for this process. The first call starts wandb-core."""
    _leave_the_trainers_core()
    return wandb.setup()


@functools.cache
def _leave_the_trainers_core() -> None:
    if in_worker():
        os.environ.pop("WANDB_SERVICE", None)  # The trainer's wandb-core would die with the trainer.
        os.environ["WANDB_SILENT"] = "true"


def settings_for(target: Target, **more: Any) -> dict[str, Any]:
    """Return the settings that this release knows. The SDK retries as often as it always does, but sooner."""
    wanted = _QUIET | {
        "base_url": target.base_url,
        "api_key": api_key(target.base_url) if target.mode == "online" else None,
        "x_file_stream_retry_wait_min_seconds": 0.5,
        "x_file_stream_retry_wait_max_seconds": 10,
        "x_graphql_retry_wait_min_seconds": 0.5,
        "x_file_transfer_retry_wait_min_seconds": 0.5,
        "x_file_transfer_retry_wait_max_seconds": 2,
    }
    return {name: value for name, value in (wanted | more).items() if name in _KNOWN}


def open_run(run: RunInfo, target: Target, labels: Labels, on_stop: Callable[[], None]) -> Any:
    """Labels that are empty leave those of a resumed run as they are."""
    folder, wandb_id, online = Path(target.folder), str(target.id), target.mode == "online"
    # A trainer must not wait for ever in `finish()`. A worker lets a thread wait.
    bounded = {"finish_timeout": limits.PATIENCE, "finish_timeout_raises": True}
    if "finish_timeout" not in _KNOWN:
        bounded = {"x_file_stream_retry_max": 5, "x_graphql_retry_max": 3}
    settings = settings_for(
        target,
        sweep_id=target.sweep,
        host=run.environment.get("host"),
        program=run.environment.get("program"),
        git_commit=run.environment.get("git_commit"),
        init_timeout=limits.PATIENCE,
        x_transaction_log_flush_interval=limits.WRITE_EVERY,
        stop_on_fatal_error=True,
        # The default interrupts the main thread. A lambda, since the SDK deep-copies its settings.
        stop_fn=lambda: on_stop(),
        # The exit code waits for the SDK's own files, such as its config. Inline, the user may add large ones.
        **({"x_file_transfer_timeout_seconds": 3, "x_file_transfer_retry_max": 1} if in_worker() else {}),
        # Once the SDK has given up on the config, it still reports the run as finished.
        **({"x_graphql_retry_max": 10_000} if in_worker() else bounded if online else {}),
    )
    if "use_dot_wandb" in _KNOWN and (folder.name == ".wandb") != folder.with_name(".wandb").exists():
        settings["use_dot_wandb"] = folder.name == ".wandb"
    if "x_sync_dir_suffix" not in _KNOWN and any(
        folder.glob(f"*run-{time.strftime('%Y%m%d_%H%M%S')}-{wandb_id}")
    ):
        time.sleep(1)  # Older releases name a folder by the second, and would reuse this one.
    try:
        with _not_redirected(target):
            native = wandb.init(
                id=wandb_id,
                dir=str(folder.parent),
                mode="online" if online else "offline",
                entity=target.entity,
                project=target.project,
                name=labels.name,
                group=target.group,
                job_type=target.job_type,
                notes=labels.notes,
                tags=labels.tags or None,
                resume="allow" if online or hasattr(pb.RunRecord(), "resume") else None,
                reinit="create_new" if RUNS_SIDE_BY_SIDE else None,
                settings=wandb.Settings(**settings),
            )
    except Exception as error:
        if "is in use" not in str(error):
            _free_id(wandb_id)
        if "and deleted" in str(error):
            raise RunRefused(f"W&B refuses the run {wandb_id}: {error}") from None
        if online and (isinstance(error, AuthenticationError) or is_denial(str(error))):
            raise AccessDenied(f"W&B refuses your credentials for the run {wandb_id}: {error}") from None
        raise
    open_runs[wandb_id] = native
    return native


@contextlib.contextmanager
def _not_redirected(target: Target) -> Iterator[None]:
    setup = process()
    changes: list[tuple[object, str, Any]] = [(setup.settings, *each) for each in _REDIRECTING.items()]
    if not target.sweep:
        # `_sweep_config`: the SDK lays a sweep's config over that of every run of the process, a child's too.
        changes += [(setup.settings, "sweep_param_path", None), (setup, "_sweep_config", None)]
    with contextlib.ExitStack() as undo:
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name, None))
            setattr(owner, name, value)
        yield


def _free_id(wandb_id: str) -> None:
    """After a failure the id stays "in use", and the SDK never restarts a wandb-core that has died."""
    with contextlib.suppress(Exception, SystemExit):
        if in_worker() and not any(map(_is_core_alive, list(open_runs.values()))):
            wandb.teardown()
        else:
            # `inform_finish`: the public remedy above would end every other run of the process.
            process().assert_service().inform_finish(wandb_id)


def _is_core_alive(native: Any) -> bool:
    try:
        native.status()
    except UsageError:  # The run is being finished.
        return True
    except Exception:
        return False
    return True


def finish(native: Any, status: Status | None) -> bool:
    """Wait until the SDK has sent everything or has given up. Return True if it is known to have succeeded.

    The SDK cannot end without a status, so a run whose delivery is interrupted is killed until it is opened again.
    """
    wandb_id, stopped = native.id, list[bool]()
    if REPORTS_LOST_STREAM and not native.offline:
        _note_whether_stopped(native, stopped)
    try:
        native.finish(exit_code=EXIT_CODES[status or "killed"])
    except Exception as error:
        open_runs.pop(wandb_id, None)
        if not isinstance(error, TimeoutError):
            _free_id(wandb_id)
        raise
    open_runs.pop(wandb_id, None)
    return stopped == [False]


def _note_whether_stopped(native: Any, answers: list[bool]) -> None:
    """`finish()` returns normally after a refusal, and calls no `stop_fn`. Without these names, the server is asked."""
    with contextlib.suppress(ImportError, AttributeError):
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        interface = native._interface  # noqa: SLF001

        def ask() -> None:
            with contextlib.suppress(Exception):
                question = interface._deliver(pb.Record(request={"stop_status": {}}))  # noqa: SLF001
                result = question.wait_or(timeout=limits.PATIENCE)
                answers.append(result.response.stop_status_response.run_should_stop)

        native._teardown_hooks.append(TeardownHook(ask, TeardownStage.LATE))  # noqa: SLF001


def write_console(native: Any, text: str) -> None:
    if hasattr(native, "write_logs"):
        native.write_logs(text)
    else:
        native._console_raw_callback("stdout", text)  # noqa: SLF001 - older releases have no public call


def show_chart(native: Any, run: RunInfo, chart: Any) -> None:
    """Add a chart's panel. `log()` would too, but it would also upload the chart's table ahead of the exit code."""
    try:
        native._config_callback(key=chart.spec.config_key, val=chart.spec.config_value)  # noqa: SLF001
    except AttributeError as error:
        run.warn(
            f"wandb {wandb.__version__} has no {error.name}, so a chart is stored as a table, without its panel."
        )
