"""Reading from Linux's /proc who is running and who waits for a core. Other systems always seem to have a free core."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_SHORTEST_WINDOW, _LONGEST_WINDOW = 0.2, 3.0
# The cgroup's own folder, as a container sees it, in version 2 and version 1.
_QUOTAS = ("sys/fs/cgroup/cpu.stat", "sys/fs/cgroup/cpu/cpu.stat")


def is_runnable(pid: int) -> bool:
    """Whether any of a process's threads computes, or waits for a core."""
    return any(_status(thread)[:1] == [b"R"] for thread in _threads(pid))


def seconds_waited(pid: int) -> dict[str, float]:
    """How long each of a process's threads has waited for a core so far."""
    return {thread.name: _waited(thread) for thread in _threads(pid)}


class _Totals(NamedTuple):
    """Running totals, of which only differences matter. The last two count a CPU quota's periods, the rest seconds."""

    time: float
    idle: float
    low_priority: float
    trainer_ran: float
    trainer_waited: float
    periods: float
    throttled: float


class Cores:
    """Tells whether the cores are so busy that a worker's CPU time would slow the trainer down."""

    def __init__(
        self,
        trainer: int,
        *,
        root: Path = Path("/"),
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._root, self._clock, self._sleep = root, clock, sleep
        self._trainer = root / "proc" / str(trainer)
        self._before: _Totals | None = None
        self._are_taken = False

    def forget(self) -> None:
        """Discard the last measurement. One that was taken while the trainer waited says nothing about its training."""
        self._before = None

    def are_taken(self) -> bool:
        if not self._before or self._clock() - self._before.time > _LONGEST_WINDOW:
            self._before, self._are_taken = self._totals(), False
            if not self._before or _status(self._trainer)[:1] != [b"R"]:
                return False
            self._sleep(_SHORTEST_WINDOW)
        elif self._clock() - self._before.time < _SHORTEST_WINDOW:
            return self._are_taken
        before, self._before = self._before, self._totals()
        self._are_taken = self._before is not None and _were_taken(before, self._before)
        return self._are_taken

    def _totals(self) -> _Totals | None:
        status = _status(self._trainer)
        if len(status) < 17:
            return None
        tick = 1 / os.sysconf("SC_CLK_TCK")
        ours = {b"cpu%d" % core for core in os.sched_getaffinity(0)}
        lines = map(bytes.split, _read(self._root / "proc/stat").partition(b"\nintr")[0].splitlines())
        cores = [list(map(int, line[1:6])) for line in lines if line and line[0] in ours]
        if not any(map(any, cores)):  # Some sandboxes make up a file of zeros.
            return None
        ran = (int(status[11]) + int(status[12])) * tick
        quota = b"".join(_read(self._root / path) for path in _QUOTAS).split()
        counts = dict(zip(quota[::2], quota[1::2], strict=False))
        return _Totals(
            time=self._clock(),
            idle=sum(core[3] + core[4] for core in cores) * tick,
            low_priority=sum(core[1] for core in cores) * tick - (ran if int(status[16]) > 0 else 0),
            trainer_ran=ran,
            trainer_waited=_waited(self._trainer),
            periods=int(counts.get(b"nr_periods", 0)),
            throttled=int(counts.get(b"nr_throttled", 0)),
        )


def _were_taken(before: _Totals, after: _Totals) -> bool:
    seconds = after.time - before.time
    rate = _Totals(*((now - then) / seconds for now, then in zip(after, before, strict=True)))
    # A trainer that mostly sleeps loses little to a worker.
    if rate.trainer_ran + rate.trainer_waited < 0.5:
        return False
    # Under a quota, cores that stand idle are not ours to use.
    if rate.throttled > rate.periods / 2:
        return True
    # Time at low priority is the workers' own. It was spare, unless the trainer had to wait for it.
    return rate.idle + (rate.low_priority if rate.trainer_waited < 0.2 else 0) < 0.5


def _threads(pid: int) -> list[Path]:
    try:
        return list(Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return []


def _status(task: Path) -> list[bytes]:
    """The fields of proc_pid_stat(5), from the third on."""
    return _read(task / "stat").rpartition(b")")[2].split()


def _waited(task: Path) -> float:
    fields = _read(task / "schedstat").split()
    return int(fields[1]) / 1e9 if len(fields) > 1 else 0.0


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
