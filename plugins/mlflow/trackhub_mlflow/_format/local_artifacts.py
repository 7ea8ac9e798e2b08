"""Artifacts on this machine."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from trackhub.sources import File, LeftOut
from trackhub_mlflow._format.decoder import DEEPEST, MOST_BYTES

Inside = Callable[[Path], bool]
ELSEWHERE = "artifact folders that are not in the source"


class LocalFolder:
    def __init__(self, top: Path, inside: Inside) -> None:
        self._top = top
        self._inside = inside

    def names(self, path: str) -> list[str]:
        folder = self._top / path
        return sorted(os.listdir(folder)) if self._inside(folder) and folder.is_dir() else []

    def read(self, path: str) -> bytes:
        if not self._inside(self._top / path):
            raise ValueError("the source has no such file")
        return content(self._top / path)

    def file(self, path: str, name: str, type: str) -> File | LeftOut:
        if not self._inside(self._top / path):
            return LeftOut("links that lead out of the source")
        return File(name=name, content=self._top / path, type=type)


def content(path: Path, limit: int = MOST_BYTES) -> bytes:
    if path.stat().st_size > limit:
        raise ValueError(f"it is larger than {limit // 10**6} MB")
    return path.read_bytes()


def locate(uri: str, id: str, base: Path, inside: Inside) -> Path | None:
    """Find the artifacts of a run or a model, whose `uri` is from another machine, by the end of that path.

    `base` is the folder that has the store.
    """
    parts = [part for part in re.split(r"[/\\]", unquote(uri))[-DEEPEST:] if part not in ("", ".", "..")]
    if id not in parts:
        return None
    ends = [Path(*parts[start:]) for start in range(parts.index(id) + 1)]
    places = [top / end for top in (base, base / "mlartifacts", base / "mlruns") for end in ends]
    return next((path for path in (*places, Path("/", *parts)) if inside(path) and path.is_dir()), None)


def is_below(uri: str, base: Path) -> bool:
    """Whether the artifacts would be in `base`, so that a run without a folder has none."""
    return Path(unquote(re.sub("^file:(//)?", "", uri))).is_relative_to(base)
