"""`trackhub new-plugin`."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from trackhub._base.errors import SetupError

_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")
_LONGEST_NAME = 40
_RESERVED = {"ml": "trackhub-ml is trackhub itself", "none": "TRACKHUB_TRACKERS=none means no tracker"}
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "gitignore": ".gitignore",
    "tracker.py": "$module/__init__.py",
    "tests.py": "tests/test_$module.py",
}


def new_plugin(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The tracker's name, such as acme.")],
) -> None:
    """Write trackhub-NAME/: a package with a working tracker and its tests."""
    name = _checked(name)
    words = re.split("[-_]", name)
    fields = {
        "name": name,
        "package": "-".join(["trackhub", *words]),
        "module": "_".join(["trackhub", *words]),
        "Tracker": "".join(word.capitalize() for word in words) + "Tracker",
    }
    folder = Path(fields["package"])
    if os.path.lexists(folder):
        raise SetupError(f"{folder} already exists. Move it away, or choose another name.")
    folder.mkdir()
    try:
        for template, target in _FILES.items():
            text = (Path(__file__).parent / "templates" / f"{template}.tmpl").read_text(encoding="utf-8")
            path = folder / Template(target).substitute(fields)
            path.parent.mkdir(exist_ok=True)
            path.write_text(Template(text).substitute(fields), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    print(f'Wrote {folder}/. Next:\n\n  cd {folder}\n  pip install -e ".[test]"\n  pytest')


def _checked(given: str) -> str:
    from importlib.metadata import entry_points

    name = re.sub("^trackhub[-_]", "", given.lower())
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise SetupError(
            f"{given!r:.80} cannot name a plugin. Use up to {_LONGEST_NAME} letters and digits, a letter first, "
            "with - or _ between words."
        )
    if name in _RESERVED:
        raise SetupError(f"{name!r} cannot name a plugin, because {_RESERVED[name]}.")
    if name in {each.name.lower() for each in entry_points(group="trackhub")}:
        raise SetupError(f"A plugin called {name!r} is already installed. Choose another name.")
    return name
