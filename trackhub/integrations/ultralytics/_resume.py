"""Lining a run up with an Ultralytics checkpoint, which has no room for the run's state."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ultralytics.utils import RANK

from trackhub._run.opening.resume import read_state
from trackhub._run.run import Run
from trackhub.integrations._shared import state_file
from trackhub.integrations._shared.tracking import State, moved


class _Saved(state_file.Saved):
    epochs: int
    """The trainer's count of finished epochs. It differs from the run's count in a second training."""


def save(run: Run, trainer: Any, *, epoch_done: bool) -> None:
    if RANK <= 0:  # A copy of the user's run has the launcher's rank in every worker.
        content = _Saved(run.state_dict(epoch_done=epoch_done), trainer.epoch + epoch_done)
        state_file.write(run, trainer.wdir / state_file.NAME, content)


def saved_state(folder: Path) -> State | None:
    saved = state_file.read_as(_Saved, folder / state_file.NAME)
    return saved.trackhub if saved else None


def saved_position(trainer: Any) -> tuple[State | None, int]:
    """Return the state to resume from, and how many of the trainer's epochs the run has at that state."""
    done: int = trainer.start_epoch
    if not trainer.resume:
        return None, done
    if not (saved := state_file.read_as(_Saved, Path(trainer.args.resume).with_name(state_file.NAME))):
        return None, done
    state, logged = saved.trackhub, saved.epochs
    if logged <= done:
        return state, logged
    # The checkpoint is older than the state, as those from `save_period` can be, so move the state back.
    clock, undone = read_state(state).clock, logged - done
    return moved(state, step=max(0, clock.step - undone), epoch=clock.epochs_begun - undone), done


def settings_of(trainer: Any) -> dict[str, Any]:
    """The arguments, without those that every resume changes."""
    return {name: value for name, value in vars(trainer.args).items() if name not in ("model", "resume")}


def epochs_since(logged: int, trainer: Any) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the epochs in results.csv that the run lacks, as when a job was killed right after saving."""
    if logged >= trainer.start_epoch:
        return
    columns = trainer.read_results_csv()
    # If an epoch was repeated, its last row counts.
    rows = {number: row for row, number in enumerate(columns.get("epoch", ()))}
    names = [name for name in columns if name not in ("epoch", "time")]
    for epoch in range(logged, trainer.start_epoch):
        row = rows.get(epoch + 1)
        yield epoch, {} if row is None else {name: columns[name][row] for name in names}
