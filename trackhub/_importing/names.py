"""Turning what a source calls its runs and files into ids and names."""

import hashlib
import re
from pathlib import Path

_VAGUE = re.compile(r"logs?|tb|tb_logs|tensorboard|summaries|events|version_\d+")


def run_id(key: str, ordinal: int = 0) -> str:
    return hashlib.sha256(f"{ordinal}:{key}".encode(errors="backslashreplace")).hexdigest()[:12]


def folder_name(folder: Path) -> str:
    """Return the name of the run in a folder. A vague name such as `logs` gets the parent folder's name in front."""
    above = folder.parent
    is_vague = _VAGUE.fullmatch(folder.name) and above != Path.cwd() and above.name != "lightning_logs"
    return f"{above.name}/{folder.name}" if is_vague else folder.name


def file_name(name: str) -> str:
    last = name.rpartition("/")[2].replace("\0", "").encode(errors="replace")[-200:].decode(errors="ignore")
    return last if last.strip(".") else "file"
