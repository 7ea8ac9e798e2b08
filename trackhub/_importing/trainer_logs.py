"""The logs that trainers keep by themselves: those of Lightning, Transformers and Ultralytics."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from trackhub._contract.hooks import hookimpl
from trackhub._importing.sheets import Line, Sheet, Unreadable
from trackhub._importing.tables import first_values, key_of, rows
from trackhub._values.image import Image
from trackhub.sources import (
    Damage,
    End,
    File,
    FoundRun,
    Item,
    LeftOut,
    Params,
    Restart,
    Summary,
    Values,
    read_yaml,
)

LIGHTNING, TRANSFORMERS, ULTRALYTICS = "Lightning", "Transformers", "Ultralytics"
_STATE = "trainer_state.json"
_MOST_STATE_BYTES = 100_000_000
_CHECKPOINT = re.compile(r"checkpoint-\d+")
_CAPITALS = re.compile(r"(?<=^metrics/m)ap(?=50)|\([bmp]\)$")
_STATE_PARAMS = (
    "max_steps",
    "num_train_epochs",
    "train_batch_size",
    "logging_steps",
    "eval_steps",
    "save_steps",
)
_STATE_SUMMARY = ("best_metric", "best_global_step", "best_model_checkpoint")

Inside = Callable[[Path], bool]


class TrainerLogs:
    formats = (f"{LIGHTNING}'s metrics.csv", f"{TRANSFORMERS}' {_STATE}", f"{ULTRALYTICS}' results.csv")

    @hookimpl
    def find_in_folder(self, folder: Path, names: list[str], inside: Inside) -> Iterator[FoundRun | Damage]:
        for name, find in (("metrics.csv", _lightning), ("results.csv", _ultralytics)):
            if name in names and (folder / name).is_file():
                try:
                    found: FoundRun | Damage | None = find(folder, inside)
                except (Unreadable, OSError) as error:
                    found = Damage(f"{folder / name} cannot be read: {error}")
                if found:
                    names.remove(name)
                    yield found
        yield from _transformers(folder, names, inside)


def _params(path: Path, inside: Inside) -> Iterator[Params | Damage]:
    try:
        if inside(path) and isinstance(params := read_yaml(path), dict):
            yield Params(params)
    except ValueError as error:
        yield Damage(str(error))


def _lightning(folder: Path, inside: Inside) -> FoundRun | None:
    if not (inside(folder / "hparams.yaml") or re.fullmatch(r"version_\d+", folder.name)):
        return None
    sheet = Sheet(folder / "metrics.csv")
    if "step" not in sheet.names:
        raise Unreadable("it has no column 'step'.")

    def read() -> Iterator[Item]:
        yield from _params(folder / "hparams.yaml", inside)
        yield from rows(sheet.path, sheet.lines(), "step")
        if inside(folder / "checkpoints") and (count := len(list(folder.glob("checkpoints/*.ckpt")))):
            yield LeftOut("checkpoints", count)

    params = [each.values for each in _params(folder / "hparams.yaml", inside) if isinstance(each, Params)]
    key = key_of("lightning", first_values(sheet.lines()), params)
    return FoundRun(key=key, read=read, format=LIGHTNING, origin=folder, name=folder.name, has_times=False)


def _ultralytics(folder: Path, inside: Inside) -> FoundRun | None:
    settings = next((folder / name for name in ("args.yaml", "opt.yaml") if inside(folder / name)), None)
    try:
        sheet = Sheet(folder / "results.csv")
    except Unreadable:
        if settings:
            raise
        return None
    has_its_names = any(name.lower().startswith(("lr/pg", "x/lr", "metrics/")) for name in sheet.names)
    if "epoch" not in sheet.names or not has_its_names:
        return None

    # A spreadsheet may have changed the case of names such as metrics/mAP50(B).
    sheet.names = [_CAPITALS.sub(lambda match: match[0].upper(), name) for name in sheet.names]

    def read() -> Iterator[Item]:
        params = list(_params(settings, inside)) if settings else []
        yield from params
        last = Values(0, sheet.path.stat().st_mtime, {})
        for item in _epochs(sheet):
            if isinstance(item, Values):
                if 0 < item.step <= last.step:
                    yield Restart(item.step - 1, item.time)
                last = item
            yield item
        pictures = [
            path for path in sorted(folder.iterdir()) if path.suffix in (".png", ".jpg") and inside(path)
        ]
        yield from (Values(last.step, last.time, {path.stem: Image(path)}) for path in pictures)
        for alias in ("best", "last"):
            if inside(weights := folder / "weights" / f"{alias}.pt"):
                yield File(name=weights.name, content=weights, type="model", aliases=[alias])
        # Ultralytics draws results.png when it ends, also after an early stop, so a killed training has none.
        planned = next((each.values.get("epochs") for each in params if isinstance(each, Params)), None)
        if isinstance(planned, int) and last.step < planned and not inside(folder / "results.png"):
            yield End("killed")

    key = key_of("ultralytics", first_values(sheet.lines()))
    return FoundRun(key=key, read=read, format=ULTRALYTICS, origin=folder, name=folder.name, has_times=False)


def _epochs(sheet: Sheet) -> Iterator[Item]:
    """Yield the rows, with epochs counted from 1. The column `time` has the seconds since the last start or resume."""
    clock = next((name for name in sheet.names if name.lower() == "time"), "")

    def timed() -> Iterator[tuple[Item, float]]:
        total = before = 0.0
        for item in rows(sheet.path, sheet.lines(), "epoch"):
            if (
                isinstance(item, Values)
                and isinstance(now := item.values.get(clock), (int, float))
                and now < 1e9
            ):
                total, before = total + (now - before if now >= before else now), now
            yield item, total

    duration = max((elapsed for _, elapsed in timed()), default=0.0)
    shift = next((line.values.get("epoch") == 0 for line in sheet.lines() if isinstance(line, Line)), False)
    for item, elapsed in timed():
        if isinstance(item, Values):
            values = {name: value for name, value in item.values.items() if name != clock}
            item = Values(item.step + shift, item.time - duration + elapsed, values)
        yield item


def _transformers(folder: Path, names: list[str], inside: Inside) -> Iterator[FoundRun | Damage]:
    saved = [name for name in names if _CHECKPOINT.fullmatch(name) and inside(folder / name / _STATE)]
    paths = [folder / name / _STATE for name in saved] + [folder / _STATE] * (_STATE in names)
    names[:] = [name for name in names if name not in (*saved, _STATE)]
    states = []
    for path in paths:
        try:
            states.append(_SavedState(path))
        except (OSError, ValueError, RecursionError) as error:
            yield Damage(f"{path} cannot be read: {error}")
    # Each checkpoint repeats the history, so a training is read from its longest. The others are counted.
    trainings: dict[_SavedState, int] = {}
    for state in sorted(states, key=lambda each: (len(each.trained), each.length), reverse=True):
        if state.length or len(paths) == 1:
            longest = next((each for each in trainings if state.leads_to(each)), state)
            trainings[longest] = trainings.get(longest, 0) + (state.path.parent != folder)
    for state in sorted(trainings, key=lambda each: each.saved):
        # With the same seed, two trainings that differ only in their length can have the same history.
        is_rerun = any(state.begins(each) for each in trainings if each is not state)
        yield FoundRun(
            key=key_of("transformers", state.first, *[state.plan] * is_rerun),
            read=partial(_history, state.path, trainings[state]),
            format=TRANSFORMERS,
            origin=folder,
            name=folder.parent.name if _CHECKPOINT.fullmatch(folder.name) else folder.name,
            has_times=False,
        )


class _SavedState:
    """The parts of a trainer_state.json that show which training it is from."""

    def __init__(self, path: Path) -> None:
        state = _state(path)
        history = state["log_history"]
        self.path, self.saved = path, path.stat().st_mtime
        self.first, self.length = history[:1], len(history)
        self.plan = [state.get(key) for key in _STATE_PARAMS]
        # Compare only up to the final figures, which a training that was extended from its last checkpoint lacks.
        entries = takewhile(lambda entry: not (isinstance(entry, dict) and "train_runtime" in entry), history)
        self.trained = [hash(repr(entry)) for entry in entries]

    def begins(self, longer: _SavedState) -> bool:
        return longer.trained[: len(self.trained)] == self.trained

    def leads_to(self, longer: _SavedState) -> bool:
        """Whether `longer` continues this training. If a resume changed the plan, `longer` must be the newer file."""
        return self.begins(longer) and (self.plan == longer.plan or self.saved <= longer.saved)


def _state(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_STATE_BYTES:
        raise ValueError(f"it is larger than {_MOST_STATE_BYTES // 10**6} MB.")
    state = json.loads(path.read_bytes())
    if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
        raise ValueError("it has no log_history.")
    return state


def _history(path: Path, checkpoints: int) -> Iterator[Item]:
    state, time, has_ended = _state(path), path.stat().st_mtime, False
    yield Params({key: state[key] for key in _STATE_PARAMS if state.get(key) is not None})
    if isinstance(state.get("trial_params"), dict):
        yield Params(state["trial_params"])
    for position, entry in enumerate(state["log_history"], 1):
        if not isinstance(entry, dict) or "step" not in entry:
            yield Damage(f"{path}: entry {position} of its log_history has no step.")
            continue
        values = {name: value for name, value in entry.items() if name != "step"}
        has_ended = "train_runtime" in values or (has_ended and "loss" not in values)
        yield Summary(values) if "train_runtime" in values else Values(entry["step"], time, values)
    yield Summary({key: state[key] for key in _STATE_SUMMARY if state.get(key) is not None})
    if checkpoints:
        yield LeftOut("checkpoints", checkpoints)
    done, planned = state.get("global_step"), state.get("max_steps")
    if not has_ended and isinstance(done, int) and isinstance(planned, int) and done < planned:
        yield End("killed")
