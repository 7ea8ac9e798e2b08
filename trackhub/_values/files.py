"""What images, audio and video share: an encoded file, and a caption."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

from trackhub._base.messages import encodable
from trackhub._base.secrets import mask_text
from trackhub._values.base import refuse_past

MAX_BYTES = 220_000_000
UNFINISHED = "Log the file once it is written and closed."
_MAX_CAPTION = 100_000


def file_content(source: Any, what: str, too_big: str) -> bytes | None:
    """Return the bytes of a path, a buffer or bytes. Return None for anything else."""
    if isinstance(source, (str, os.PathLike)):
        path = Path(source).expanduser()
        if not os.path.isfile(path):
            raise ValueError(f"there is no file {os.path.abspath(path):.300}. Pass the path of {what}.")
        refuse_past(MAX_BYTES, path.stat().st_size, "bytes", too_big)
        return path.read_bytes()
    if isinstance(source, io.BytesIO):
        return source.getvalue()
    return bytes(source) if isinstance(source, (bytes, bytearray)) else None


def caption_text(caption: Any) -> str | None:
    if caption is None:
        return None
    text = mask_text(encodable(str(caption)))
    refuse_past(_MAX_CAPTION, len(text), "characters of caption", "Log them as a Text.")
    return text
