"""The contract between a run and its plugins.

Mark an implementation with `trackhub.hookimpl` and take only the arguments you want. Callbacks are called
one at a time, in the order given, unless `tryfirst`, `trylast` or `wrapper` says otherwise, as in pytest.
Whatever the trainer leaves out, each attempt arrives in this order:

    on_open
      on_pretrain_routine_start
      on_pretrain_routine_end
      on_train_start
        on_train_epoch_start, on_train_batch_end..., on_fit_epoch_end    (steps may also lie outside epochs)
      on_train_end
      on_run_end
    on_flush, on_close

A failed or killed attempt goes from wherever it is straight to `on_run_end`. The data hooks fire anywhere
between `on_pretrain_routine_start` and `on_run_end`. A tracker can take its uploads out of this order with
`trackhub.plugin.background`.

A callback gets each hook once, and its `run` is the live `trackhub.Run`. A tracker gets each hook at least
once: after a crash or an exception, a new instance is opened and gets everything since the last
acknowledged `on_flush` again. Arguments are shared among plugins, so do not change them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pluggy

from trackhub._contract.data import Artifact, Batch, Destination, Input, Media, ReadBack, Row, Status
from trackhub._contract.info import RunInfo

_hookspec = pluggy.HookspecMarker("trackhub")


# The lifecycle


@_hookspec
def on_pretrain_routine_start(run: RunInfo) -> None:
    """Fires once per attempt, as its first event. A resumed run is a new attempt with the same `run.id`."""


@_hookspec
def on_pretrain_routine_end(run: RunInfo) -> None:
    """Fires once per attempt, when model and data are ready, and always before `on_train_start`."""


@_hookspec
def on_train_start(run: RunInfo, params: Mapping[str, Any]) -> None:
    """Fires once per attempt, before its first epoch or step. `params` is the whole config so far."""


@_hookspec
def on_train_epoch_start(run: RunInfo, epoch: int) -> None:
    """Fires at the start of each epoch, counted from 0. The epoch before it has been closed."""


@_hookspec
def on_train_batch_end(run: RunInfo, step: int, metrics: Mapping[str, float]) -> None:
    """Fires after each optimizer step, counted from 1. `metrics` has already passed `on_scalars`."""


@_hookspec
def on_fit_epoch_end(run: RunInfo, epoch: int, step: int, metrics: Mapping[str, float]) -> None:
    """Fires once per epoch, after validation, but not for an epoch that a failure cut short.

    `metrics` has the last value of each scalar logged in the epoch; all have passed `on_scalars`.
    """


@_hookspec
def on_train_end(run: RunInfo, summary: Mapping[str, float | str]) -> None:
    """Fires once, at a clean finish, a requested stop included. `summary` is the whole summary.

    What a callback logs here still reaches the trackers.
    """


@_hookspec
def on_run_end(run: RunInfo, status: Status, time: float, uploading: bool) -> None:
    """Fires last in every attempt. `status` is "finished", "failed" or "killed".

    `time` is when the attempt ended, in Unix seconds. A tracker gets "killed" even after `kill -9`. An
    old attempt can be synced after a newer one: compare `run.started` before overwriting a status.

    This hook does not wait for `background` uploads. `uploading` is true while some are under way, and the hook
    fires again when none is. If a failed upload succeeds later, the hook fires once more.
    """


@_hookspec
def on_early_status(run: RunInfo, status: Status, time: float) -> None:
    """For trackers: tells how an attempt has ended, while many of its records are still to come.

    The hook fires if the attempt failed or was killed, or if the worker is about to be killed. Store the status
    at once, since `on_run_end` follows only if the worker lives to deliver the rest.
    """


# The data, in batches


@_hookspec
def on_batch(run: RunInfo, batch: Batch) -> None:
    """Fires about once a second with the new scalars, params, summary and status. Return once they are stored.

    trackhub has buffered them, and left out rows that the tracker holds and whatever a newer attempt has replaced.
    For that it needs `batch.bookmark` back: store it in the same transaction as the rest. Without transactions,
    store each row under its `id`, so that writing it twice does no harm, and store the bookmark last.

    A tracker with this hook also gets `on_edit`, `on_error`, `on_provenance` and `on_axes` only if no newer attempt
    has been through that hook, so it can always overwrite.

    If you raise `RecordRejected`, store nothing. The batch comes again in parts, and only what is refused alone
    is passed over.
    """


@_hookspec
def on_read_bookmark(run: RunInfo) -> str | None:
    """Fires after `on_open` and before each `on_batch`. Return the run's last stored `batch.bookmark`, or None.

    Keep the bookmark with the run's data, so that it goes when a user deletes the run. Otherwise
    `trackhub sync --again` could not fill the run again.
    """


# The data, event by event


@_hookspec
def on_params(run: RunInfo, params: Mapping[str, Any]) -> None:
    """Fires for the config and for each `log_params()`, with that call's params only.

    They are nested JSON values with secrets masked. A key can come again with another value.
    """


@_hookspec
def on_scalars(run: RunInfo, rows: Sequence[Row]) -> None:
    """Fires with one or more rows, in the order logged. Every scalar is in exactly one row.

    Steps can repeat and come in any order. Values can be NaN or infinite.
    """


@_hookspec
def on_media(run: RunInfo, media: Media) -> None:
    """Fires once for each rich value: an image, sound, video, histogram, table, confusion matrix, curve or text.

    Later releases may add kinds of value, so pass over those that you do not know.
    """


@_hookspec
def on_table(run: RunInfo, name: str, path: Path) -> None:
    """Fires for trackers only, with the whole of a growing table as a CSV file, valid until the hook returns.

    The hook fires whenever the table has grown by half, after a rewind, and before `on_run_end`. Store the file
    under `path.name`, which is safe anywhere, in place of the earlier file. The hook can be `background`.

    Each call's own rows come to `on_media` at once, as a `Table` with a `step` column.
    """


@_hookspec
def on_axes(run: RunInfo, axes: Mapping[str, str]) -> None:
    """Fires for each `define_axis()`, with all patterns so far and the axis of each. Steps stay as they are.

    `trackhub.plugin.axis_of()` gives a series' axis. An axis holds for the earlier points too. For a tracker with
    this hook, a row waits up to 15 seconds for its axis to reach the row's step.
    """


@_hookspec
def on_artifact(run: RunInfo, artifact: Artifact) -> None:
    """Fires once for each file or folder. Its path is valid until the hook returns: read it, never move it.

    Each new best checkpoint arrives during training, unless a better one has replaced it by then. The
    last and the runners-up arrive just before the attempt ends, however it ends.
    """


@_hookspec
def on_input(run: RunInfo, input: Input) -> None:
    """Fires for each `use_artifact()`, once its digest is known, or without one if the attempt is cut short.

    A resumed run gives its inputs again. Keep one entry for each name and digest.
    """


@_hookspec
def on_summary(run: RunInfo, summary: Mapping[str, float | str], step: int, time: float) -> None:
    """Fires for each `log_summary()`, with that call's values only. They belong on no curve."""


@_hookspec
def on_rewind(run: RunInfo, step: int, time: float, checkpoints: Sequence[tuple[str, str]]) -> None:
    """Fires when training goes on from `step`, and the run may hold something later, as after a resume.

    Scalars and media that the tracker holds for later steps are out of date, though it may hold none. A `step` of
    -1 takes back everything. `checkpoints` has the `(name, slot)` of each checkpoint that is taken back. A slot
    that is filled again comes to `on_artifact`.
    """


@_hookspec
def on_alert(run: RunInfo, text: str, step: int, time: float) -> None:
    """Fires for each `run.alert()`, with secrets masked and at most 2,000 characters.

    An alert that comes again has the same `time` and `text`, so store it under those.
    """


@_hookspec
def on_silence(run: RunInfo, seconds: float) -> None:
    """For trackers in a worker: fires about once a second while the trainer lives and the tracker is up to date.

    `seconds` have passed since the trainer or a copy of its run last logged. Joined processes do not count.
    `on_flush` follows only if there were new records.
    """


@_hookspec
def on_error(run: RunInfo, traceback: str, step: int, time: float) -> None:
    """Fires before `on_run_end` of an attempt that an exception ended, with secrets masked and at most 20 kB.

    With several ranks, it fires again if a failure is reported that came before the last one.
    """


@_hookspec
def on_console(run: RunInfo, text: str, new: str, position: int, since: float, time: float) -> None:
    """Fires for the trackers of a run with `send_console=True`, every 5 to 60 seconds and before `on_run_end`.

    To overwrite a file, take `text`: the console of the attempts from the one that started at `since`, cut to
    its head and tail, about 1 MB at most. If `since` is not `run.created`, the run began on another machine,
    so write another file.

    To append, take `new`: this attempt's finished lines since the last call that was acknowledged. It can be
    empty. It ends at byte `position` of the attempt's output: store that to recognise lines that come again.

    Mark the hook `background` if it can be slow or fail.
    """


@_hookspec
def on_provenance(run: RunInfo, packages: Sequence[str], dirty: bool | None, diff: str | None) -> None:
    """Fires for trackers only, once in an attempt that trains, a moment after its start.

    `packages` are `name==version`, sorted. `dirty` tells whether tracked files differ from the commit, and is
    None outside a git repository. `diff` is None unless there is one and the run has `send_diff=True`.
    """


@_hookspec
def on_edit(run: RunInfo, name: str, tags: Sequence[str], note: str | None) -> None:
    """Fires when the run is renamed, tagged or annotated. `name` and `tags` are the whole new values.

    A `note` of None leaves the note as it is, and "" removes it.

    `trackhub edit` adds an attempt in which `run.edit_only` is true. Its only events are this hook and
    `on_run_end`, with the earlier status and time: leave those and the environment as they are. A tracker without
    this hook is not opened for such an attempt.
    """


# The plugin instance


@_hookspec
def on_configure(run: RunInfo, named: bool) -> Destination | None:
    """Fires for trackers only, inside `start()` or `trackhub sync --to`, on an instance made for this call.

    Turn options, variables and relative paths into a `Destination`, and raise `SetupError` for what cannot
    work. This is the training process: import no SDK and contact no server. `named` is false when the
    tracker was only discovered, and should then keep the run on this machine. For a child run, the
    instance has the options of its parent's `Destination`.
    """


@_hookspec
def on_open(run: RunInfo) -> str | None:
    """Fires once per instance, before any event. Return a link to the run, or the command that shows it.

    A tracker can be opened in the middle of an attempt. `run.state` is then as of the last acknowledged
    flush, and the tracker may hold more than that. The state is empty when delivery starts over, as it
    does for a moved run, so find the run by `run.id`.
    """


@_hookspec
def on_deferred(run: RunInfo, work: Mapping[str, Any]) -> None:
    """Fires for what a tracker has given to `run.defer()`, once no file or rich value is pending.

    The hook runs and is retried like a `background` hook, so work can come again, also to a later attempt's instance.
    """


@_hookspec
def on_flush(run: RunInfo) -> bool | None:
    """Fires about once a second while a tracker gets data, and at the end. Store what you have buffered.

    Returning acknowledges everything so far, and `run.state` is saved with the cursor. Return False instead
    while data is still on its way: delivery goes on, and the hook is called again. If your SDK is always some
    seconds behind, use `run.acknowledge_later()`. `run.is_awaited` tells whether somebody is waiting.

    For a callback, the hook fires at `run.flush()` and at the end.
    """


@_hookspec
def on_close(run: RunInfo) -> None:
    """Fires once per instance, last, also after a hook has raised. Release what `on_open` took.

    The hook can fire although `on_run_end` has not.
    """


@_hookspec
def on_read_back(run: RunInfo) -> ReadBack | None:
    """Fires for `trackhub verify` and the conformance suite, on an instance that is never opened. Change nothing.

    Return what the tracker holds for the run, under the names as logged, or None if it has no such run.
    """


@_hookspec
def on_fetch(run: RunInfo, name: str, slot: str | None, path: Path) -> bool | None:
    """Fires for `trackhub fetch`, on a tracker instance that is never opened. Change nothing in the tracker.

    Write the newest version of that artifact or checkpoint slot, a file or a folder, to `path` and return True.
    `path` does not exist yet, and its parent does. trackhub checks the digest.
    """


@_hookspec
def on_promote(run: RunInfo, artifact: Artifact, model: str, alias: str | None) -> str | None:
    """Fires for `trackhub promote`, on a tracker instance that is never opened and has been given the whole run.

    Make the tracker's own copy of `artifact` a version of the registered `model`, unless it is one already, and
    point `alias` at it. `artifact.path` is only the file's name, since the snapshot may have been freed.
    Return how the user refers to the version, or None if there is no registry. If you raise, leave nothing behind.
    """
