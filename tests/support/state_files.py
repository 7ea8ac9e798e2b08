"""The files that adapters have left beside checkpoints, which every later release must read."""

import shutil
from pathlib import Path


def saved_by(adapter):
    """Return a folder with that adapter's file of format 1."""
    fixture = Path(__file__).parents[1] / "fixtures/format-1/adapters" / adapter
    return shutil.copytree(fixture, Path("saved").absolute())
