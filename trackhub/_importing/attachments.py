"""Copying a found run's files as snapshots. The source is untrusted, so links that leave it are not followed."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from trackhub._base import files
from trackhub._importing.draft import Draft, is_time
from trackhub._importing.imported import STAMP
from trackhub._importing.names import file_name
from trackhub._importing.search import explain
from trackhub._journal.snapshots import StoredFile
from trackhub._values.params import plain_params, text_of
from trackhub._values.scalars import whole_number
from trackhub.sources import File

_LINKS = "links that lead out of the source"


def new_files(
    draft: Draft, root: Path | None, imported: set[tuple[str, str]], now: float, *, copy: bool
) -> Iterator[dict[str, Any]]:
    """Yield a record for each file that the journal lacks. With `copy`, also copy it to `files/` in the scratch."""
    for file in draft.files:
        name, content, token = text_of(file.name), file.content, os.urandom(8).hex()
        filename = file_name(text_of(content.name) if isinstance(content, Path) else name)
        target = draft.scratch / "files" / token / filename
        try:
            members = _members(content, root, draft) if isinstance(content, Path) else None
            stamp = file.stamp if members is None else _digest(members)
            if members == {} or (name, stamp) in imported:
                continue
            if copy:
                target.parent.mkdir(parents=True)
                for inner, path in (members or {}).items():
                    files.copy(path, target / inner)
                if callable(content):
                    content(target)
            size = files.size(target) if copy else 0
        except Exception as error:
            shutil.rmtree(target.parent, ignore_errors=True)
            draft.note_damage(explain(f"{name} of {draft.run.origin}", error))
            continue
        imported.add((name, stamp))
        yield {**msgspec.to_builtins(_stored(file, draft, token, filename, size, now)), STAMP: stamp}


def _stored(file: File, draft: Draft, token: str, filename: str, size: int, now: float) -> StoredFile:
    step = whole_number(file.step)
    return StoredFile(
        token=token,
        filename=filename,
        size=size,
        name=text_of(file.name),
        type=text_of(file.type),
        step=draft.last_step if step is None else step,
        time=float(file.time) if file.time and is_time(file.time) else now,
        aliases=tuple(map(text_of, file.aliases)),
        metadata=plain_params(file.metadata, draft.note_damage),
    )


def _members(path: Path, root: Path | None, draft: Draft) -> dict[str, Path]:
    """The regular files at or below `path`, by their relative paths."""
    if root is None or path.is_relative_to(draft.scratch):
        root = path.resolve()
    if not os.path.lexists(path):
        raise FileNotFoundError(f"there is no {path}")
    members, ahead = {}, [path]
    while ahead:
        each = ahead.pop()
        if not files.is_inside(root, each):
            draft.left_out[_LINKS] += 1
        elif each.is_file():
            members[each.relative_to(path).as_posix()] = each
        elif each is path or not each.is_symlink():
            ahead += sorted(each.iterdir(), reverse=True)
        else:
            draft.left_out["links to folders"] += 1
    return members


def _digest(members: dict[str, Path]) -> str:
    listing = b"".join(os.fsencode(f"{inner}\0{files.digest(path)}") for inner, path in members.items())
    return hashlib.sha256(listing).hexdigest()[:32]
