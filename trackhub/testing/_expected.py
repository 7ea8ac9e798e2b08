"""What a tracker should hold after the calls that a recorder saw, and how its read-back differs."""

from __future__ import annotations

import math
import struct
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trackhub._maintenance.findings import KINDS
from trackhub.plugin import ReadBack, flatten, merge
from trackhub.testing._recorder import Call

_LIMITS = {
    "float32",
    "no-infinity",
    "no-rewind",
    "no-killed",
    "no-repeats",
    "last-per-step",
    "no-old-files",
    "no-old-models",
    "outbox",
    "no-times",
    "no-attempt-order",
}
_MOST_SHOWN = 5
# Some trackers store whole seconds.
_TIME_TOLERANCE = 1.0

_Point = tuple[int, float]
_Slot = tuple[str, str | None]


def declaration_problems(back: ReadBack) -> list[str]:
    return [
        *(f"ReadBack.limits has the unknown limit {each!r}." for each in sorted(set(back.limits) - _LIMITS)),
        *(f"ReadBack.kinds has the unknown kind {each!r}." for each in sorted(set(back.kinds or ()) - KINDS)),
    ]


def series_problems(calls: Sequence[Call], back: ReadBack) -> list[str]:
    held, limits = back.series or {}, back.limits
    current, outdated = _logged(calls)
    problems = []
    for name in sorted(current.keys() | held.keys()):
        allowed = _counted(current[name], limits)
        required = _counted(dict(current[name]).items(), limits) if "last-per-step" in limits else allowed
        if "no-repeats" in limits:
            required = Counter(set(required))
        stale, stored = _counted(outdated[name], limits), _counted(held.get(name, ()), limits)
        extra = stored - allowed
        if missing := required - stored:
            hint = "" if name in held else " No series has this name: read names back as they were logged."
            problems.append(f"{name!r:.60} lacks {_listed(missing)}.{hint}")
        if extra & stale and "no-rewind" not in limits:
            problems.append(
                f"{name!r:.60} still has {_listed(extra & stale)} from before the rewind. Delete them at "
                'batch.rewind or in on_rewind, or declare the limit "no-rewind".'
            )
        extra -= stale
        if repeated := [point for point in extra if point in allowed + stale]:
            problems.append(
                f"{name!r:.60} has {_listed(repeated)} more often than logged. Rows can come again: return "
                "the stored bookmark from on_read_bookmark, or pass over each row.id that the tracker holds."
            )
        if foreign := [point for point in extra if point not in repeated]:
            hint = ' If values are rounded, declare the limit "float32".' * (bool(missing) and not limits)
            problems.append(f"{name!r:.60} has {_listed(foreign)}, which was never logged.{hint}")
    return problems


def time_problems(calls: Sequence[Call], back: ReadBack) -> list[str]:
    fix = 'Store row.time, or declare the limit "no-times".'
    if back.latest_time is None:
        return [f"on_read_back reports no latest_time. {fix}"]
    logged = max(row.time for call in calls if call.hook == "on_scalars" for row in call.arguments["rows"])
    if abs(offset := back.latest_time - logged) > _TIME_TOLERANCE:
        return [f"The latest point's time is {offset:+,.0f} seconds from when it was logged. {fix}"]
    return []


def param_problems(calls: Sequence[Call], back: ReadBack) -> list[str]:
    logged: dict[str, Any] = {}
    for call in calls:
        if call.hook == "on_params":
            logged = merge(logged, call.arguments["params"])
    held, problems = back.params or {}, []
    for name, value in flatten(logged).items():
        if name not in held:
            problems.append(
                f'The param {name!r} is missing. Flatten with "/", and keep those of earlier calls.'
            )
        elif held[name] != value and str(held[name]) != str(value):
            problems.append(f"The param {name!r} is {held[name]!r}, but {value!r} was logged.")
    return problems + [
        f"The param {name!r} was never logged." for name in held.keys() - flatten(logged).keys()
    ]


def status_problems(calls: Sequence[Call], back: ReadBack) -> list[str]:
    status = [call.arguments["status"] for call in calls if call.hook == "on_run_end"][-1]
    if back.status == status or (
        "no-killed" in back.limits and (status, back.status) == ("killed", "failed")
    ):
        return []
    hint = ' Store it, or leave "status" out of ReadBack.kinds.' * (back.status in (None, "running"))
    return [f"The status is {back.status!r}, but the run ended as {status!r}.{hint}"]


def artifact_problems(digests: Mapping[_Slot, str], back: ReadBack) -> list[str]:
    held, problems = back.artifacts or {}, []
    for slot, digest in digests.items():
        if slot not in held:
            problems.append(f"The artifact (name, slot) = {slot} is missing. The tracker has {list(held)}.")
        elif held[slot] not in (digest, None):
            problems.append(
                f"The artifact {slot} does not have the bytes of its newest version. Copy artifact.path before "
                "on_artifact returns, and let a later version replace an earlier one."
            )
    return problems


def _logged(calls: Sequence[Call]) -> tuple[dict[str, list[_Point]], dict[str, list[_Point]]]:
    """Return the points that are current, and those that a rewind has put out of date."""
    current: dict[str, list[_Point]] = defaultdict(list)
    outdated: dict[str, list[_Point]] = defaultdict(list)
    for hook, arguments in calls:
        if hook == "on_scalars":
            for row in arguments["rows"]:
                for name, value in row.values.items():
                    current[name].append((row.step, value))
        elif hook == "on_rewind":
            for name, points in current.items():
                outdated[name] += [point for point in points if point[0] > arguments["step"]]
                points[:] = [point for point in points if point[0] <= arguments["step"]]
    return current, outdated


def _counted(points: Iterable[_Point], limits: frozenset[str]) -> Counter[tuple[int, str]]:
    # As text, since NaN does not equal itself.
    return Counter((step, repr(_within(limits, float(value)))) for step, value in points)


def _within(limits: frozenset[str], value: float) -> float:
    largest = 3.4028234663852886e38 if "float32" in limits else sys.float_info.max
    if abs(value) >= largest and ("no-infinity" in limits or "float32" in limits):
        return math.copysign(largest if "no-infinity" in limits else math.inf, value)
    return float(struct.unpack("f", struct.pack("f", value))[0]) if "float32" in limits else value


def _listed(points: Iterable[tuple[int, str]]) -> str:
    ordered = sorted(points)
    shown = ", ".join(f"{value} at step {step}" for step, value in ordered[:_MOST_SHOWN])
    return shown + (f" and {len(ordered) - _MOST_SHOWN} more" if len(ordered) > _MOST_SHOWN else "")
