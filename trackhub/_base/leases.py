"""Locks that hold among the nodes of a shared disk, even where `flock` is local to each node.

The holder takes the `flock`, and keeps a heartbeat file beside it, which names its node and is touched every few
seconds. Processes on the holder's node check the `flock`. Processes on other nodes watch the heartbeat.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from trackhub._base.locks import Lock

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 30.0
"""A heartbeat has stopped if it does not change while it is watched this long. The nodes' clocks need not agree."""
_SECONDS_PRESUMED_ALIVE = 30 * 60.0
"""A caller that cannot wait takes a heartbeat younger than this for alive. It is long, since clocks may differ."""
_SECONDS_ON_ONE_KERNEL = 10.0
_SECONDS_MAYBE_SUSPENDED = 7 * 24 * 3600.0
"""For this long, a silent holder may be a suspended job that will come back."""

Pulse = Literal["none", "beating", "unsure", "silent"]
"""The state of another node's heartbeat. It is "unsure" until it has changed, or has been watched long enough."""


class _Beat(NamedTuple):
    node: str
    time: float

    @property
    def age(self) -> float:
        return time.time() - self.time


class _Watch(NamedTuple):
    beat: _Beat
    since: float
    has_changed: bool


_watched: dict[Path, _Watch] = {}


@functools.cache
def _this_node() -> str:
    """The host's name, and the kernel's id where there is one. Containers on one kernel share its locks."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()
    except OSError:
        kernel = ""
    return f"{os.uname().nodename!a} {kernel}"


class Lease:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.after_beat: Callable[[], None] = lambda: None
        """Called in the heartbeat's thread."""
        self._lock = Lock(path)
        self._heartbeat = path.with_name(f"{path.name}.beat")
        self._silenced = path.with_name(f"{path.name}.silent")
        self._has_heartbeat = False

    # For the holder

    def acquire(self, patience: float = 0.0) -> bool:
        if self._lock.mine:
            return True
        if not self._lock.acquire(patience):
            return False
        if self._is_held_elsewhere() or not self._claim():
            self._lock.release()
            return False
        _heartbeats.add(self)
        return True

    def release(self) -> None:
        _heartbeats.leases.discard(self)
        if self._lock.mine and self._names_this_node():
            with contextlib.suppress(OSError):
                self._heartbeat.unlink()
        self._lock.release()

    @property
    def is_lost(self) -> bool:
        """Whether the lock file was removed, or another node has given this holder up for dead."""
        if not self._lock.mine:
            return False
        return not self.path.exists() or (self._has_heartbeat and not self._names_this_node())

    def regain(self) -> bool:
        if self.path.exists():
            return self._claim()
        self.release()
        return self.acquire(patience=0.2)

    def beat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._heartbeat)

    # For processes that do not hold the lease

    def is_held(self) -> bool:
        """Answer without waiting. A recent heartbeat from another node counts as held until it is seen to stop."""
        return self._lock.is_held() or self._is_held_elsewhere()

    def doubt(self) -> tuple[str, Path] | None:
        """If a holder on another node may only be suspended, return that node's name and its heartbeat file."""
        for path in (self._heartbeat, self._silenced):
            if (beat := _beat_elsewhere(path)) and beat.age < _SECONDS_MAYBE_SUSPENDED:
                return beat.node.rpartition(" ")[0], path
        return None

    def pulse(self) -> Pulse:
        """What this process has seen so far of a holder on another node."""
        beat = _beat_elsewhere(self._heartbeat)
        watch = _watched.get(self._heartbeat)
        if not beat:
            return "none"
        if not watch or watch.beat != beat:
            watch = _watched[self._heartbeat] = _Watch(beat, time.monotonic(), watch is not None)
        if time.monotonic() - watch.since > SILENCE_SECONDS:
            return "silent"
        return "beating" if watch.has_changed else "unsure"

    def give_up_on_holder(self) -> None:
        with contextlib.suppress(OSError):
            self._heartbeat.replace(self._silenced)

    def beat_for_holder(self) -> None:
        """Beat for a holder on this node, whose own thread may be stuck on the GIL. If it is dead, remove its beat."""
        if not self._names_this_node():
            return
        with contextlib.suppress(OSError):
            if self._lock.is_held():
                self.beat()
            else:
                self._heartbeat.unlink()

    def _is_held_elsewhere(self) -> bool:
        pulse = self.pulse()
        if pulse == "unsure":
            return _watched[self._heartbeat].beat.age < _SECONDS_PRESUMED_ALIVE
        return pulse == "beating"

    def _names_this_node(self) -> bool:
        return (beat := _read(self._heartbeat)) is not None and beat.node == _this_node()

    def _claim(self) -> bool:
        """Create the heartbeat file, or return False if another node was first. A full disk leaves just the `flock`."""
        self._has_heartbeat = False
        try:
            self._silenced.unlink(missing_ok=True)
            if os.path.lexists(self._heartbeat) and not self._is_held_elsewhere():
                self._heartbeat.unlink()
            with self._heartbeat.open("x", encoding="ascii") as file:
                file.write(_this_node())
            self._has_heartbeat = True
        except FileExistsError:
            return False
        except OSError:
            with contextlib.suppress(OSError):
                self._heartbeat.unlink()
        return True


def _read(path: Path) -> _Beat | None:
    # Opened each time, since NFS would answer a bare `stat` from its cache.
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return _Beat(os.read(fd, 500).decode("ascii", "replace"), os.fstat(fd).st_mtime)
        finally:
            os.close(fd)
    except OSError:
        return None


def _beat_elsewhere(path: Path) -> _Beat | None:
    beat = _read(path)
    if not beat or beat.node == _this_node():
        return None
    # Another host name with the same kernel id is usually a container, and the `flock` already covers those. A cloned
    # machine has the same id too, so such a heartbeat counts while it is fresh.
    kernel = _this_node().rpartition(" ")[2]
    return None if kernel and beat.node.endswith(kernel) and beat.age > _SECONDS_ON_ONE_KERNEL else beat


class _HeartbeatThread:
    """One thread that beats for all of this process's leases."""

    def __init__(self) -> None:
        self.leases: set[Lease] = set()
        self._lock = threading.RLock()
        self._is_beating = False

    def add(self, lease: Lease) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            self.leases.add(lease)
            if not self._is_beating:
                threading.Thread(target=self._beat, name="trackhub-heartbeat", daemon=True).start()
                self._is_beating = True

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            with self._lock:
                if not self.leases:
                    self._is_beating = False
                    return
            for lease in list(self.leases):
                lease.beat()
                lease.after_beat()


_heartbeats = _HeartbeatThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=functools.partial(_HeartbeatThread.__init__, _heartbeats))
