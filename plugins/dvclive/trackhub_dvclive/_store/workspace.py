"""Which folder a run gets, among the jobs that share a working folder."""

import contextlib
import glob
import json
import os
import re
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TypedDict

from trackhub.plugin import RunInfo, locked, write_atomically
from trackhub_dvclive._store import ledger
from trackhub_dvclive._store.saved import is_saved

# What becomes of an earlier run in the main folder: it stays unless saved, is replaced, or is added to.
Mode = Literal["spare", "replace", "continue"]

scripts_dvcyamls: set[Path] = set()
"""The dvc.yaml of each `Live` that a captured script has made in this process."""


class Claim(TypedDict):
    """Holds a folder from `start()` until the attempt is delivered."""

    id: str
    mode: Mode
    journal: str
    started: float
    host: str
    pid: int


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def dvc_root(folder: Path) -> Path | None:
    for each in (folder, *folder.parents):
        if (each / ".dvc").is_dir():
            return each
        if os.path.ismount(each):
            break
    return None


class Workspace:
    def __init__(self, main: Path, dvcyaml: Path | None, home: Path) -> None:
        self.main = main
        self.home = home
        """Holds the other runs' folders. It is the main folder's parent, unless that is outside the project."""
        self._stem = "dvclive" if home == main else main.name
        self.dvcyaml = dvcyaml
        self.root = dvc_root(home)
        self._claims_file = _private(home) / "claims.json"
        self.dvcyaml_folder = dvcyaml.parent if dvcyaml else home
        self._private = sorted({_private(home), _private(self.dvcyaml_folder)})
        self._locked = False
        self.one_thread = threading.RLock()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Hold this for every write: jobs share dvc.yaml, and an experiment must not have half of a write."""
        with self.one_thread, contextlib.ExitStack() as stack:
            was_locked = self._locked
            for folder in () if was_locked else self._private:
                stack.enter_context(_locked_in(folder, "files.lock"))
            self._locked = True
            try:
                yield
            finally:
                self._locked = was_locked

    def cache_lock(self) -> contextlib.AbstractContextManager[None]:
        """Hold this to change artifacts or to use DVC, and take it before `lock()`.

        Caching can take an hour, so no hook that delivers points may wait for it.
        """
        return _locked_in(self._claims_file.parent, "cache.lock")

    def dvcyaml_of(self, folder: Path) -> Path | None:
        """A folder beside the main one has its own dvc.yaml, so that deleting it leaves nothing stale."""
        return self.dvcyaml if self.dvcyaml is None or folder == self.main else folder / "dvc.yaml"

    def folders(self) -> list[Path]:
        return [self.main, *sorted(self.home.glob(f"{glob.escape(self._stem)}-*"))]

    def find(self, run_id: str) -> Path | None:
        return next((folder for folder in self.folders() if ledger.holder(folder) == run_id), None)

    def ended_family(self, run_id: str) -> Path | None:
        """Return a run's folder if it and its children have ended. Otherwise the last to end will save them."""
        folder = self.find(run_id)
        if folder is None or ledger.status(folder) == "running":
            return None
        children = (each for each in map(ledger.read, self.folders()) if each and each["parent"] == run_id)
        return None if any(each["run"].get("status") == "running" for each in children) else folder

    def claim(self, run: RunInfo, mode: Mode) -> Path:
        # A lock of its own, so that `start()` does not wait while another job caches or saves.
        with _locked_in(self._claims_file.parent, "claims.lock"):
            claims = self._claims()
            other = claims.get(str(self.main))
            busy = other is not None and other["id"] != run.id and _is_alive(other)
            if run.parent or busy:
                mode = "spare"
            folder = self._choose(run, claims) if mode == "spare" else self.main
            claims = {path: claim for path, claim in claims.items() if claim["id"] != run.id}
            claims[str(folder)] = Claim(
                id=run.id,
                mode=mode,
                journal=str(run.dir),
                started=run.started,
                host=socket.gethostname(),
                pid=os.getpid(),
            )
            self._store(claims)
            return folder

    def settle(self, run: RunInfo) -> tuple[Path, Mode]:
        """Return the folder to write to now. It differs from the claim if another program has filled that."""
        claims = self._claims()
        claim = claims.get(str(self.main))
        if claim and claim["id"] == run.id and claim["mode"] != "spare":
            return self.main, claim["mode"]
        return self._choose(run, claims), "spare"

    def release(self, run: RunInfo) -> None:
        with _locked_in(self._claims_file.parent, "claims.lock"):
            claims = self._claims().items()
            self._store({p: c for p, c in claims if c["id"] != run.id or c["started"] > run.started})

    def _choose(self, run: RunInfo, claims: dict[str, Claim]) -> Path:
        taken = {path for path, claim in claims.items() if claim["id"] != run.id}
        own = self.find(run.id)
        if own and str(own) not in taken:
            return own
        claimed = [Path(path) for path, claim in claims.items() if claim["id"] == run.id]
        for folder in claimed:
            if self.home in (folder, folder.parent) and self._is_available(folder, run):
                return folder
        candidates = (folder for folder in self._candidates(run) if str(folder) not in taken)
        return next(folder for folder in candidates if self._is_available(folder, run))

    def _candidates(self, run: RunInfo) -> Iterator[Path]:
        if run.parent is None:
            yield self.main
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", run.name)[:60].strip("-") or run.id
        yield self.home / f"{self._stem}-{name}"
        for number in range(1, 1_000_000):
            yield self.home / f"{self._stem}-{name}-{run.id}{f'-{number}' if number > 1 else ''}"

    def _is_available(self, folder: Path, run: RunInfo) -> bool:
        if not folder.is_dir():
            return not os.path.lexists(folder)
        if folder != self.main:
            # A child reuses the folder of an earlier run's child of that name, so DVC can compare the two.
            earlier = ledger.read(folder)
            if not (run.parent and earlier and earlier["parent"] not in (None, run.parent.id)):
                # A crash can leave the draft of the first ledger.
                return all(path.match(".*.tmp") for path in folder.iterdir())
        elif not ledger.run_files(folder) and not (folder / ledger.FILE).exists():
            return True
        elif folder == self.home and not (folder / ledger.FILE).exists():
            return False  # The params.yaml here is the project's own.
        # A resumed run that has lost its folder needs a new location, which makes its delivery start over.
        return run.created == run.started and self.root is not None and is_saved(folder)

    def _claims(self) -> dict[str, Claim]:
        try:
            claims: dict[str, Claim] = json.loads(self._claims_file.read_bytes())
        except (OSError, ValueError):
            return {}
        return {path: claim for path, claim in claims.items() if _holds(claim, Path(path))}

    def _store(self, claims: dict[str, Claim]) -> None:
        write_atomically(self._claims_file, json.dumps(claims).encode())


def _private(folder: Path) -> Path:
    root = dvc_root(folder)
    return root / ".dvc/tmp/trackhub" if root else folder / ".trackhub-dvclive"


def _locked_in(private: Path, name: str) -> contextlib.AbstractContextManager[None]:
    if not (private / ".gitignore").exists():
        private.mkdir(parents=True, exist_ok=True)
        write_atomically(private / ".gitignore", b"*\n")
    return locked(private / name)


def _holds(claim: Claim, folder: Path) -> bool:
    held = ledger.read(folder) if ledger.holder(folder) == claim["id"] else None
    if held and held["attempt"] >= claim["started"] and held["run"].get("status") != "running":
        return False
    # Without a journal, as after a `start()` that failed, nothing is left to deliver.
    return os.path.isdir(claim["journal"])


def _is_alive(claim: Claim) -> bool:
    if claim["host"] != socket.gethostname():
        # A process on another host cannot be checked, and this job may be its restart.
        return False
    try:
        os.kill(claim["pid"], 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
