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
from trackhub_wandb._format.fold import RunContents
from trackhub_wandb._format.names import DIFF, LEDGER, OWN, REQUIREMENTS, given_project, qualified_id
from trackhub_wandb._format.records import records, sound_records
from trackhub_wandb._format.steps import Steps
from trackhub_wandb._format.values import FAULTS, read_json, read_text
from trackhub_wandb._importing.decoder import Decoder, Placer

_DECODED = ("media", "config.yaml", "wandb-summary.json", "wandb-metadata.json", REQUIREMENTS, DIFF)
_CONSOLE = re.compile(r"output\.log|logs/output_.*\.log")


class RunFolder:
    """`parts` has the folders found so far for each run, by their start. This one adds itself."""

    def __init__(
        self, path: Path, inside: Callable[[Path], bool], parts: dict[str, dict[float, RunFolder]]
    ) -> None:
        self._path = path
        self._files = path.parent / "files"
        self._inside = inside
        self._parts = parts
        self._key = ""
        self._started = 0.0

    def find(self) -> FoundRun | LeftOut:
        contents = RunContents()
        for record in sound_records(self._path):
            if record.WhichOneof("record_type") in ("run", "config", "summary"):
                contents.add(record)
                if any(key in tree for key in (OWN, LEDGER) for tree in (contents.config, contents.summary)):
                    return LeftOut("runs that trackhub wrote")
        wandb_id = contents.id or self._path.stem.removeprefix("run-")
        self._key, self._started = f"wandb:{qualified_id(contents.project, wandb_id)}", contents.started
        self._parts.setdefault(self._key, {}).setdefault(self._started, self)
        return FoundRun(
            key=self._key,
            former_keys=[f"wandb:{wandb_id}"],
            part=repr(self._started),
            read=self._read,
            format="W&B",
            origin=self._path.parent,
            name=contents.name or wandb_id,
            project=given_project(contents.project),
            group=contents.group or None,
            tags=contents.tags,
            note=contents.notes or None,
            created=self._started or None,
            environment=self._metadata() | contents.environment,
        )

    def _metadata(self) -> dict[str, str]:
        facts = {}
        with contextlib.suppress(*FAULTS):  # Reading reports it.
            known = self._json("wandb-metadata.json")
            facts = {"program": known.get("program"), "user": known.get("username")}
            facts["git_commit"] = known.get("git", {}).get("commit")
            facts["command"] = shlex.join([known["program"], *known.get("args", ())])
        return {key: str(value) for key, value in facts.items() if value}

    def _json(self, name: str) -> dict[str, Any]:
        return dict(read_json(self._files / name)) if self._inside(self._files / name) else {}

    def _survey(self) -> Placer:
        """Go through the rows once, to learn which axes hold to the end."""
        placer = Placer(Steps())
        for record in sound_records(self._path):
            if record.WhichOneof("record_type") in ("history", "metric"):
                placer.place(record)
        return placer

    def _shift(self, survey: Placer) -> int:
        """Offline, a resumed run counts from 0 again. Like `wandb sync`, put its rows after the earlier ones."""
        earlier = [part for started, part in self._parts[self._key].items() if 0 < started < self._started]
        return max((part.next_step for part in earlier), default=0) if survey.first_row == 0 else 0

    @functools.cached_property
    def next_step(self) -> int:
        survey = self._survey()
        return self._shift(survey) + survey.last_row + 1

    def _read(self) -> Iterator[Item]:
        survey = self._survey()
        placer = Placer(survey.steps.with_hindsight(), self._shift(survey))
        contents, decoder = placer.contents, Decoder(self._path.parent, self._inside, placer)
        # Only config.yaml has what the server added, such as a resumed run's earlier config.
        yield from self._beside("config.yaml", lambda name: contents.config.update(self._config(name)))
        yield from self._beside("wandb-metadata.json", self._json)
        if survey.first_row is None:
            yield from self._beside(
                "wandb-summary.json", lambda name: contents.summary.update(self._json(name))
            )
        consoles = self._consoles()
        for record in records(self._path):
            items = [record] if isinstance(record, Damage) else decoder.decode(record)
            yield from (item for item in items if not (consoles and isinstance(item, Console)))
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
