"""The tracker's one option."""

from __future__ import annotations

import os

from trackhub.plugin import Destination, SetupError, writable_folder

_FIX = 'Choose another with trackers={"tensorboard": {"dir": ...}}.'


def destination(folder: object) -> Destination:
    if not isinstance(folder, (str, os.PathLike)) or "://" in str(folder):
        raise SetupError(f"TensorBoard's dir must be the path of a folder on a mounted disk. {_FIX}")
    root = str(writable_folder(folder, fix=_FIX))
    return Destination(location=root, options={"dir": root})
