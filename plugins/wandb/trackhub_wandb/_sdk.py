"""Opens and ends SDK runs. Every use of the SDK's internals is in this file or in `_sdk_files`."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb
from wandb.errors import AuthenticationError

from trackhub.plugin import AccessDenied, RunInfo, RunRefused, Status
from trackhub_wandb._destination import Target
from trackhub_wandb._format.protos import pb
from trackhub_wandb._store import limits
from trackhub_wandb._store.ledger import Labels
from trackhub_wandb._store.outlet import EXIT_CODES, environment_record, row_items

try:
    from wandb.apis.public.service_api import ServiceApi
    from wandb.proto import wandb_server_pb2
    from wandb.sdk import wandb_setup as wandb_setup
    from wandb.sdk.lib import wbauth
    from wandb.sdk.lib.service.service_connection import WandbApiFailedError
except ImportError as error:
    raise RunRefused(f"trackhub cannot use wandb {wandb.__version__}: {error}. Install another.") from error

server_pb: Any = wandb_server_pb2

_QUIET: dict[str, Any] = {
    # These would describe the worker, and not the trainer.
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "label_disable": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "sync_tensorboard": False,
    "sagemaker_disable": True,
    "silent": True,
}
_PROMPT: dict[str, Any] = {
    "x_transaction_log_flush_interval": 0.2,  # Each tick costs CPU time, also in an idle run.
    "x_file_stream_transmit_interval": 1,  # Less than a whole second means the default, 15.
    "x_file_stream_retry_wait_min_seconds": 0.5,
    "x_file_stream_retry_wait_max_seconds": 4,
    "x_file_transfer_retry_max": 3,
    "x_file_transfer_retry_wait_min_seconds": 0.5,
    "x_file_transfer_retry_wait_max_seconds": 2,
    "x_graphql_retry_max": 2,
    "x_graphql_retry_wait_min_seconds": 0.2,
    "x_graphql_retry_wait_max_seconds": 1,
}
# The exit code waits for the SDK's own files, such as a copy of the config. Inline, the user may add large ones.
_ONLY_SMALL_FILES: dict[str, Any] = {"x_file_transfer_timeout_seconds": 3, "x_file_transfer_retry_max": 1}
# The SDK would read these from the variables of the delivering process, and send the run elsewhere.
_REDIRECTING: dict[str, Any] = {"launch": False} | dict.fromkeys(
    ["sweep_id", "fork_from", "resume_from", "entity", "run_group", "run_job_type", "run_notes"]
)
_DENIAL = re.compile(
    r"(error|http|status|code)\W{1,3}40[13]\b|40[13] (unauthorized|forbidden)|permission denied",
    re.IGNORECASE,
)


@contextlib.contextmanager
def _internal(run: RunInfo, loss: str) -> Iterator[None]:
    """Go on with a warning if the block uses something that this version of the SDK lacks."""
    try:
        yield
    except AttributeError as error:
        run.warn(f"wandb {wandb.__version__} has no {error.name}, so {loss}.")


def prepare_process(run: RunInfo) -> None:
    if not limits.in_worker():
        return
    os.environ["WANDB_SILENT"] = "true"
    with _internal(run, "delivery may need `trackhub sync` if a wandb-core process dies"):
        connection = wandb_setup.singleton()._connection  # noqa: SLF001
        if connection is None:
            # The trainer's wandb-core would die with the trainer.
            os.environ.pop("WANDB_SERVICE", None)
        elif connection._proc and connection._proc._process.poll() is not None:  # noqa: SLF001
            # The SDK never restarts a wandb-core that has died.
            with contextlib.suppress(Exception, SystemExit):
                wandb.teardown()


def _login(base_url: str) -> Any:
    try:
        login = wbauth.authenticate_session(
            host=base_url, source="trackhub", prompt=False, update_session=False
        )
    except AuthenticationError as error:
        raise AccessDenied(f"W&B cannot use your credentials: {error}") from None
    # Without a login for this server, the SDK offers the one that it last used for another.
    if login is None or not login.host.is_same_url(base_url):
        raise AccessDenied(f"You are not logged in to {base_url}. Run `wandb login`, or set WANDB_API_KEY.")
    return login


def is_denial(message: str) -> bool:
    """wandb-core reports most faults as text only."""
    return bool(_DENIAL.search(message))


class Server:
    """A connection through wandb-core, with the credentials of the moment at which it is made."""

    def __init__(self, base_url: str) -> None:
        self.settings = wandb_setup.singleton().settings.model_copy()
        self.settings.update_from_dict(
            {**_QUIET, **_PROMPT, "mode": "online", "x_graphql_timeout_seconds": limits.REQUEST_TIMEOUT}
        )
        wbauth.set_auth_settings(self.settings, _login(base_url))
        self.api = ServiceApi(self.settings, timeout=limits.REQUEST_TIMEOUT)

    def ask(self, query: str, variables: Mapping[str, Any]) -> Any:
        with self.faults():
            return self.api.execute_graphql(query, variables)

    @contextlib.contextmanager
    def faults(self) -> Iterator[None]:
        try:
            yield
        except WandbApiFailedError as error:
            status = error.response.http_status if error.response is not None else 0
            if status in (401, 403) or is_denial(str(error)):
                raise denied(self.settings.base_url) from None
            raise ConnectionError(f"A request to {self.settings.base_url} failed: {error}") from None


def denied(base_url: str) -> AccessDenied:
    return AccessDenied(
        f"{base_url} refuses your credentials. Renew WANDB_API_KEY, or run `wandb login --relogin`."
    )


class RowStream:
    """After a refusal wandb-core sends no more rows for the run, and says so only in its log."""

    def __init__(self, native: Any) -> None:
        self._settings = native.settings
        self._offset = 0

    def check(self) -> None:
        news = b""
        with contextlib.suppress(OSError), open(self._settings.log_internal, "rb") as log:
            log.seek(self._offset)
            news = log.read().rpartition(b"\n")[0]
        self._offset += len(news)
        if fatal := re.search(r'filestream: fatal error: ((?:\\.|[^"])*)', news.decode(errors="replace")):
            if is_denial(fatal[1]):
                raise denied(self._settings.base_url)
            raise ConnectionError(f"{self._settings.base_url} takes no more rows: {fatal[1]}")


def open_run(run: RunInfo, target: Target, config: dict[str, Any], labels: Labels) -> Any:
    folder = Path(target.folder)
    settings = wandb.Settings(
        **_QUIET,
        **(_PROMPT | _ONLY_SMALL_FILES if limits.in_worker() else _PROMPT),
        use_dot_wandb=folder.name == ".wandb",
        base_url=target.base_url,
        api_key=getattr(_login(target.base_url), "api_key", None) if target.mode == "online" else None,
        sweep_id=target.sweep,
        host=run.environment.get("host"),
        program=run.environment.get("program"),
        git_commit=run.environment.get("git_commit"),
        init_timeout=limits.PATIENCE,
        finish_timeout=limits.REQUEST_TIMEOUT if target.mode == "online" else 0,
        finish_timeout_raises=True,
        x_graphql_timeout_seconds=limits.REQUEST_TIMEOUT,
        # The default interrupts the main thread, which serves other runs too.
        stop_fn=lambda: run.warn("A stop was requested in W&B. It does not reach the trainer."),
    )
    try:
        with _not_redirected(target), _login_not_kept(target):
            return wandb.init(
                id=target.id,
                dir=folder.parent,
                mode="online" if target.mode == "online" else "offline",
                entity=target.entity,
                project=target.project,
                name=labels.name,
                group=target.group,
                job_type=target.job_type,
                notes=labels.notes,
                tags=labels.tags,
                config=config,
                resume="allow",
                reinit="create_new",
                settings=settings,
            )
    except Exception as error:
        if "is in use" not in str(error):
            _free_id(run, str(target.id))
        if "and deleted" in str(error):
            raise RunRefused(f"W&B refuses the run {target.id}: {error}") from None
        if target.mode == "online" and (isinstance(error, AuthenticationError) or is_denial(str(error))):
            raise AccessDenied(f"W&B refuses your credentials for the run {target.id}: {error}") from None
        raise


@contextlib.contextmanager
def _not_redirected(target: Target) -> Iterator[None]:
    setup = wandb_setup.singleton()
    changes: list[tuple[object, str, Any]] = [(setup.settings, *each) for each in _REDIRECTING.items()]
    if not target.sweep:
        # The SDK lays a sweep's config over that of every run of the process.
        changes += [(setup.settings, "sweep_param_path", None), (setup, "_sweep_config", None)]
    with contextlib.ExitStack() as undo:
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name, None))
            setattr(owner, name, value)
        yield


@contextlib.contextmanager
def _login_not_kept(target: Target) -> Iterator[None]:
    """`wandb.init()` logs the process in, and the SDK would then never read a renewed key."""
    is_ours = target.mode == "online" and wbauth.session_credentials(host=target.base_url) is None
    try:
        yield
    finally:
        if is_ours:
            wbauth.unauthenticate_session(update_settings=False)


def _free_id(run: RunInfo, wandb_id: str) -> None:
    """After a failure the id stays "in use", and the public remedy would end every run of the process."""
    with contextlib.suppress(Exception), _internal(run, "a run that failed may need `trackhub sync`"):
        wandb_setup.singleton().assert_service().inform_finish(wandb_id)


def log_together(native: Any, rows: Sequence[dict[str, Any]]) -> bool:
    """Do what `log()` does, in one trip to the SDK's thread and not one for each row. False if this SDK cannot."""
    requests = []
    try:
        interface = native._interface  # noqa: SLF001
        run_in_thread, publish = interface._asyncer.run, interface._client.publish  # noqa: SLF001
    except AttributeError:
        return False
    stream = native.id
    for row in rows:
        requests.append(request := server_pb.ServerRequest())
        request.record_publish._info.stream_id = stream  # noqa: SLF001
        request.record_publish.request.partial_history.MergeFromString(row_items(row))

    async def send() -> None:
        for request in requests:
            await publish(request)

    run_in_thread(send)
    return True


def describe_trainer(native: Any, run: RunInfo) -> None:
    with _internal(run, "the overview page lacks the command and the host"):
        native._interface.publish_environment(environment_record(run))  # noqa: SLF001


def show_chart(native: Any, run: RunInfo, key: tuple[str, ...], panel: Mapping[str, Any]) -> None:
    with _internal(run, "a chart is stored as a table, without its panel"):
        native._config_callback(key=key, val=panel)  # noqa: SLF001


def add_file(native: Any, path: str) -> None:
    native._publish_file(path)  # noqa: SLF001


def end_run(native: Any, run: RunInfo, status: Status | None) -> None:
    """End the SDK's run. Without a status the run is not over, which `finish()` alone cannot say."""
    if status is None:
        with _internal(run, "a run shows as finished while its delivery is interrupted"):
            interface = native._interface  # noqa: SLF001
            # Reading it first raises if it is gone, which assigning would not.
            _, interface._make_exit = interface._make_exit, lambda _: pb.RunExitRecord(not_complete=True)  # noqa: SLF001
    wandb_id = native.id
    try:
        native.finish(exit_code=EXIT_CODES[status or "finished"])
    except TimeoutError:
        raise
    except Exception:
        _free_id(run, wandb_id)
        raise
