"""Names as file paths, that are safe on every file system and in the page of `dvc plots show`."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Iterable

from trackhub.plugin import NameMap, RunInfo

# DVC puts paths into HTML and JavaScript as they are, and expands "${...}" in dvc.yaml.
_ILLEGAL = re.compile(r"""[\x00-\x1f\x7f-\x9f\u2028\u2029\\:*?"<>|'$]""")
# DVCLive's own columns, and those that `dvc plots` adds to every point.
_COLUMNS = {"step", "timestamp", "rev", "filename", "field"}


class Paths:
    """Gives each new name a path that no earlier one has, also on a disk that ignores case."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(map(_folded, taken))

    def for_series(self, run: RunInfo, name: str) -> str:
        return self._unique(run, name, _repair_series, max_bytes=240)

    def for_media(self, run: RunInfo, name: str) -> str:
        # `dvc plots` copies an image to a file that is named after its revision and its whole path.
        return self._unique(run, name, _repair_media, max_bytes=110)

    def _unique(self, run: RunInfo, name: str, repair: Callable[[str], str], max_bytes: int) -> str:
        clash = _folded(name) in self._taken
        path = NameMap(run, lambda name: repair(name) + "_" * clash, max_bytes=max_bytes)(name)
        self._taken.add(_folded(path))
        return path


def _folded(name: str) -> str:
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def _repair_series(name: str) -> str:
    *folders, last = _parts(name)
    return "/".join([*map(_repair_folder, folders), f"{last}_" if last in _COLUMNS else last])


def _repair_media(name: str) -> str:
    # Image links are not quoted, "~" marks repeats of a step, and DVCLive deletes ".json" from a plot's name.
    name = re.sub(r"[#%&~]|\.(?=json)", "_", name)
    return "/".join(map(_repair_folder, _parts(name)))


def _repair_folder(part: str) -> str:
    """Keep a folder from having the name of a file that belongs to another series or to DVC."""
    is_file_name = re.fullmatch(r".*\.(tsv|dvc)|\d+\.[a-z]+|dvc\.(yaml|lock)", part, re.IGNORECASE)
    return part.replace(".", "_") if is_file_name else part


def _parts(name: str) -> list[str]:
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        name = name.encode("ascii", "replace").decode()
    return [re.sub(r"^[. ]+|[. ]+$", "_", part) or "_" for part in _ILLEGAL.sub("_", name).split("/")]
