"""Turning what a source calls its runs and files into ids and file names."""

import hashlib


def run_id(key: str, ordinal: int = 0) -> str:
    return hashlib.sha256(f"{ordinal}:{key}".encode(errors="backslashreplace")).hexdigest()[:12]


def file_name(name: str) -> str:
    last = name.rpartition("/")[2].replace("\0", "").encode(errors="replace")[-200:].decode(errors="ignore")
    return last if last.strip(".") else "file"
