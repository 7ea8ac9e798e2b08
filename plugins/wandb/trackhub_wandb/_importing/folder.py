"""One run folder: its run file, and what lies beside that in `files/`."""

from __future__ import annotations

import contextlib
import functools
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trackhub.sources import Console, Damage, File, FoundRun, Item, LeftOut, Provenance, read_yaml
from trackhub_wandb._format.decoder import Decoder, seconds
from trackhub_wandb._format.names import DIFF, LEDGER, OWN, REQUIREMENTS
from trackhub_wandb._format.records import records
from trackhub_wandb._format.steps import Steps
from trackhub_wandb._format.values import FAULTS, key_of, read_json, read_text

_DECODED = ("media", "config.yaml", "wandb-summary.json", "wandb-metadata.json", REQUIREMENTS, DIFF)
_CONSOLE = re.compile(r"output\.log|logs/output_.*\.log")


class RunFolder:
    """`parts` has the folders found so far for each id, by their start. This one adds itself."""

    def __init__(
        self, path: Path, inside: Callable[[Path], bool], parts: dict[str, dict[float, RunFolder]]
    ) -> None:
        self._path = path
        self._files = path.parent / "files"
        self._inside = inside
        self._parts = parts
        self._id = path.stem.removeprefix("run-")
        self._started = 0.0

    def find(self) -> FoundRun | LeftOut:
        # A later record can rename the run, or change its tags.
        fields: dict[str, Any] = {}
        for record in records(self._path):
            kind = None if isinstance(record, Damage) else record.WhichOneof("record_type")
            if kind == "run":
                fields |= {field.name: value for field, value in record.run.ListFields()}
                self._started = self._started or seconds(record.run.start_time)
            if kind in ("run", "config", "summary"):
                items = (record.run.config if kind == "run" else getattr(record, kind)).update
                if any(key_of(item)[0] in (OWN, LEDGER) for item in items):
                    return LeftOut("runs that trackhub wrote")
        self._id = fields.get("run_id", self._id)
        self._parts.setdefault(self._id, {}).setdefault(self._started, self)
        return FoundRun(
            key=f"wandb:{self._id}",
            part=repr(self._started),
            read=self._read,
            format="W&B",
            origin=self._path.parent,
            name=fields.get("display_name", self._id),
            project=fields.get("project"),
            group=fields.get("run_group") or fields.get("sweep_id"),
            tags=list(fields.get("tags", ())),
            note=fields.get("notes"),
            created=self._started or None,
            environment=self._environment(fields),
        )

    def _environment(self, fields: dict[str, Any]) -> dict[str, str]:
        facts = {
            "host": fields.get("host"),
            "git_commit": fields["git"].commit if "git" in fields else None,
            "python": fields["telemetry"].python_version if "telemetry" in fields else None,
            "job_type": fields.get("job_type"),
        }
        with contextlib.suppress(*FAULTS):  # Reading reports it.
            known = self._json("wandb-metadata.json")
            facts |= {"program": known.get("program"), "user": known.get("username")}
            facts["git_commit"] = facts["git_commit"] or known.get("git", {}).get("commit")
            facts["command"] = shlex.join([known["program"], *known.get("args", ())])
        return {key: str(value) for key, value in facts.items() if value}

    def _json(self, name: str) -> dict[str, Any]:
        return dict(read_json(self._files / name)) if self._inside(self._files / name) else {}

    def _steps(self) -> Steps:
        steps = Steps()
        for record in records(self._path):
            if not isinstance(record, Damage):
                steps.follow(record)
        return steps

    def _shift(self, steps: Steps) -> int:
        """Offline, a resumed run counts from 0 again. Like `wandb sync`, put its rows after the earlier ones."""
        earlier = [part for started, part in self._parts[self._id].items() if 0 < started < self._started]
        return max((part.next_step for part in earlier), default=0) if steps.first == 0 else 0

    @functools.cached_property
    def next_step(self) -> int:
        steps = self._steps()
        return self._shift(steps) + steps.last + 1

    def _read(self) -> Iterator[Item]:
        steps = self._steps()
        decoder = Decoder(self._path.parent, self._inside, steps, self._shift(steps))
        # Only config.yaml has what the server added, such as a resumed run's earlier config.
        yield from self._beside("config.yaml", lambda name: decoder.config.update(self._config(name)))
        yield from self._beside("wandb-metadata.json", self._json)
        if steps.first is None:
            yield from self._beside(
                "wandb-summary.json", lambda name: decoder.summary.update(self._json(name))
            )
        consoles = self._consoles()
        for record in records(self._path):
            if isinstance(record, Damage):
                yield record
            elif (kind := record.WhichOneof("record_type")) in ("output", "output_raw", "output_logger"):
                if not consoles:
                    yield Console(getattr(record, kind).line)
            else:
                yield from decoder.decode(record)
        for path in consoles:
            with path.open(encoding="utf-8", errors="replace", newline="") as file:
                yield from map(Console, iter(functools.partial(file.read, 1 << 20), ""))
        texts: dict[str, str] = {}
        for name in filter(lambda name: self._inside(self._files / name), (REQUIREMENTS, DIFF)):
            yield from self._beside(name, lambda name: texts.update({name: read_text(self._files / name)}))
        if texts:
            yield Provenance(sorted(texts.get(REQUIREMENTS, "").splitlines()), texts.get(DIFF))
        yield from self._saved_files(self._files)
        yield from decoder.finish()

    def _beside(self, name: str, take: Callable[[str], object]) -> Iterator[Damage]:
        try:
            take(name)
        except FAULTS as error:
            place = str(self._files / name)
            yield Damage(str(error) if place in str(error) else f"{place} cannot be read: {error}")

    def _config(self, name: str) -> dict[str, Any]:
        entries = read_yaml(self._files / name) if self._inside(self._files / name) else None
        return {key: entry["value"] for key, entry in (entries or {}).items() if key != "wandb_version"}

    def _consoles(self) -> list[Path]:
        """With `console_multipart`, there are several in `logs/`."""
        paths = sorted([*self._files.glob("output.log"), *self._files.glob("logs/output_*.log")])
        return [path for path in paths if self._inside(path) and path.is_file()]

    def _saved_files(self, folder: Path) -> Iterator[Item]:
        if not (self._inside(folder) and folder.is_dir()):
            return
        for path in sorted(folder.iterdir()):
            name = path.relative_to(self._files).as_posix()
            if name in _DECODED or _CONSOLE.fullmatch(name):
                continue
            if "tfevents" in name:
                yield LeftOut("copies of event files")
            elif path.match("*diff*.patch"):
                yield LeftOut("diffs against other commits")
            elif name == "logs" and any(path.glob("output_*.log")):
                yield from self._saved_files(path)
            else:
                yield File(name=name, content=path)
