"""Artifacts and checkpoints as trackio's artifacts: a row for each version, and its files under their SHA-256.

trackio's own call cannot delete a checkpoint that a rewind takes back, or put a version that comes late in its place.
"""

from __future__ import annotations

import hashlib
import json
import re
import shutil
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec

from trackhub.plugin import Artifact, RecordRejected, copy, digest, locked, rank_version, safe_name
from trackhub_trackio import _format

# A version's metadata has what trackio has no place for under this key.
_FACTS = "trackhub/version"
_VERSIONS = """
    SELECT versions.id, manifest, metadata,
        (SELECT json_group_array(alias) FROM artifact_aliases WHERE artifact_version_id = versions.id) AS aliases
    FROM artifact_versions AS versions JOIN artifacts ON artifacts.id = artifact_id WHERE
"""
_OF_RUN = "versions.id IN (SELECT artifact_version_id FROM run_artifact_links WHERE run_id = ?)"

Transaction = Callable[[], AbstractContextManager[sqlite3.Connection]]
Version = dict[str, Any]


class Artifacts:
    def __init__(self, database: Path, run: str) -> None:
        self._database, self._run = database, run

    def add(self, artifact: Artifact, transaction: Transaction) -> None:
        """The files are copied before the transaction, so that a large one holds up no other writer."""
        # The draft has a fixed name, so the next artifact clears away what a killed worker has left.
        draft = self._database.parent / "artifacts/.trackhub" / _legal(f"{self._database.stem}--{self._run}")
        draft.parent.mkdir(parents=True, exist_ok=True)
        with locked(draft.with_name(f"{draft.name}.lock")):
            shutil.rmtree(draft, ignore_errors=True)
            try:
                copy(artifact.path, staged := draft / artifact.path.name, share=artifact.is_snapshot)
                root = staged if staged.is_dir() else draft
                files = {
                    each.relative_to(root).as_posix(): each for each in root.rglob("*") if each.is_file()
                }
                manifest: list[dict[str, Any]] = [
                    {"digest": digest(file), "path": name, "size": file.stat().st_size}
                    for name, file in sorted(files.items())
                ]
                facts: Version = {"name": artifact.name, "slot": artifact.slot, "order": artifact.order}
                facts |= {"step": artifact.step, "is_folder": root is staged}
                facts["digest"] = digest(staged) if root is staged else manifest[0]["digest"]
                with transaction() as db:
                    replaced = self._add_version(db, artifact, manifest, facts, files)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        self._free(replaced, transaction)

    def remove(self, checkpoints: Sequence[Sequence[str]], before: float, transaction: Transaction) -> None:
        """Empty these slots, unless an attempt that started at `before` or later has filled them."""
        with transaction() as db:
            held = [each for name, slot in checkpoints for each in self._named(db, name, slot)]
            _delete(db, rewound := [each for each in held if each["order"][0] < before])
        self._free(rewound, transaction)

    def fetch(self, db: sqlite3.Connection, name: str, slot: str | None, path: Path) -> bool:
        versions = self._named(db, name, slot)
        if not versions or not all(self._blob(each).is_file() for each in versions[-1]["manifest"]):
            return False
        if is_folder := versions[-1]["is_folder"]:
            path.mkdir()
        for entry in versions[-1]["manifest"]:
            copy(self._blob(entry), _format.member(path, entry["path"]) if is_folder else path)
        return True

    def read_back(self, db: sqlite3.Connection) -> dict[str, Any]:
        """Return `ReadBack`'s `artifacts` and `versions`. A version with a lost or changed file does not count."""
        newest, versions = {}, dict[str, list[str]]()
        for each in _versions(db, _OF_RUN, self._run):
            blobs = map(self._blob, each["manifest"])
            if all(blob.is_file() and digest(blob) == blob.name for blob in blobs):
                newest[each["name"], each["slot"]] = each["digest"]
                if not each["slot"]:
                    versions.setdefault(each["name"], []).append(each["digest"])
        return {"artifacts": newest, "versions": versions}

    def _add_version(
        self,
        db: sqlite3.Connection,
        artifact: Artifact,
        manifest: list[dict[str, Any]],
        facts: dict[str, Any],
        files: dict[str, Path],
    ) -> list[Version]:
        """Return the versions that this one has replaced. As in trackio, the same files twice are one version."""
        peers, time = self._named(db, artifact.name, artifact.slot), _format.timestamp(artifact.time)
        artifact = msgspec.structs.replace(artifact, aliases=list(map(_legal, artifact.aliases)))
        rank = rank_version(artifact, [(each["order"], each["aliases"]) for each in peers])
        if artifact.slot and not rank.is_newest:
            return []
        try:
            listing = json.dumps(manifest, separators=(",", ":"), ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise RecordRejected(f"a file's name in {artifact.name!r} is not valid Unicode") from None
        for entry in manifest:
            (blob := self._blob(entry)).parent.mkdir(parents=True, exist_ok=True)
            files[entry["path"]].replace(blob)
        row = {
            "name": self._name(artifact.name, artifact.slot),
            "type": artifact.type,
            "time": time,
            "run": self._run,
            "manifest": listing.decode(),
            "digest": hashlib.sha256(listing).hexdigest(),
            "size": sum(entry["size"] for entry in manifest),
            "metadata": json.dumps({**_format.storable(artifact.metadata), _FACTS: facts}),
        }
        db.execute(
            "INSERT OR IGNORE INTO artifacts (name, type, created_at) VALUES (:name, :type, :time)", row
        )
        [row["artifact"]] = db.execute("SELECT id FROM artifacts WHERE name = :name", row).fetchone()
        [row["run_name"]] = db.execute("SELECT run_name FROM configs WHERE run_id = :run", row).fetchone()
        db.execute(
            "INSERT OR IGNORE INTO artifact_versions (artifact_id, version, manifest_digest, manifest, metadata,"
            " size_bytes, producer_run_id, producer_run_name, created_at)"
            " SELECT :artifact, COALESCE(MAX(version) + 1, 0), :digest, :manifest, :metadata, :size, :run,"
            " :run_name, :time FROM artifact_versions WHERE artifact_id = :artifact",
            row,
        )
        find = "SELECT id FROM artifact_versions WHERE artifact_id = :artifact AND manifest_digest = :digest"
        [row["version"]] = db.execute(find, row).fetchone()
        if any(each["id"] == row["version"] and tuple(each["order"]) <= artifact.order for each in peers):
            db.execute(
                "UPDATE artifact_versions SET metadata = :metadata, producer_run_id = :run,"
                " producer_run_name = :run_name WHERE id = :version",
                row,
            )
        db.execute(
            "INSERT OR IGNORE INTO run_artifact_links (run_id, run_name, artifact_version_id, direction, created_at)"
            " VALUES (:run, :run_name, :version, 'output', :time)",
            row,
        )
        for alias in [*rank.aliases, "latest"] if rank.is_newest else rank.aliases:
            db.execute(
                "REPLACE INTO artifact_aliases (artifact_id, alias, artifact_version_id) VALUES (?, ?, ?)",
                (row["artifact"], alias, row["version"]),
            )
        _delete(db, replaced := [each for each in peers if artifact.slot and each["id"] != row["version"]])
        return replaced

    def _free(self, deleted: list[Version], transaction: Transaction) -> None:
        """Delete the files that no version has any more, once the rows are known to be gone."""
        if blobs := {self._blob(entry) for each in deleted for entry in each["manifest"]}:
            with transaction() as db:
                for blob in blobs:
                    uses = db.execute(
                        "SELECT 1 FROM artifact_versions WHERE instr(manifest, ?)", (blob.name,)
                    )
                    if not uses.fetchone():
                        blob.unlink(missing_ok=True)

    def _name(self, name: str, slot: str | None) -> str:
        """In trackio a name belongs to the whole project, and has one type and one `latest`."""
        return _legal("--".join(filter(None, [name, self._run, slot])))

    def _named(self, db: sqlite3.Connection, name: str, slot: str | None) -> list[Version]:
        return _versions(db, "name = ?", self._name(name, slot))

    def _blob(self, entry: dict[str, Any]) -> Path:
        return self._database.parent / _format.blob(self._database.stem, entry["digest"])


def _versions(db: sqlite3.Connection, condition: str, value: str) -> list[Version]:
    """The versions that trackhub has written, oldest first."""
    versions = [
        facts | {"id": id, "manifest": json.loads(manifest), "aliases": json.loads(aliases)}
        for id, manifest, metadata, aliases in db.execute(_VERSIONS + condition, (value,))
        if (facts := json.loads(metadata or "{}").get(_FACTS))
    ]
    return sorted(versions, key=lambda each: each["order"])


def _delete(db: sqlite3.Connection, versions: list[Version]) -> None:
    ids = [(each["id"],) for each in versions]
    db.executemany("DELETE FROM artifact_aliases WHERE artifact_version_id = ?", ids)
    db.executemany("DELETE FROM run_artifact_links WHERE artifact_version_id = ?", ids)
    db.executemany("DELETE FROM artifact_versions WHERE id = ?", ids)


def _legal(name: str) -> str:
    """trackio takes few characters in a name or an alias, and keeps `v0`, `v1`... for its versions."""
    return safe_name(name, lambda name: re.sub(r"[^A-Za-z0-9._-]|(?<=^v)(?=\d+$)", "_", name), max_bytes=200)
