"""The tracker's options and DVC's variables, and the folder that they give a run."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from trackhub.plugin import Destination, RunInfo, SetupError, writable_folder
from trackhub_dvclive._store.workspace import Mode, Workspace, absolute, scripts_dvcyamls

LiveAction = Literal["save", "stage", "studio"]
_FIX = 'Choose another place with trackers={"dvclive": {"dir": ..., "dvcyaml": ...}}.'


class Options(Struct, frozen=True, kw_only=True):
    dir: str | os.PathLike[str]
    dvcyaml: str | os.PathLike[str] | bool
    save_dvc_exp: bool | None
    exp_name: str | None
    exp_message: str | None
    cache_images: bool
    home: str | None
    """Set if `dir` is the project's own folder, which must then hold the other runs' folders too."""
    live: Sequence[LiveAction]
    """Saving or staging an experiment and posting to Studio happen during training, never in a later sync."""

    def workspace(self) -> Workspace:
        main = absolute(self.dir)
        home = main if self.home == str(main) else main.parent
        if isinstance(self.dvcyaml, str | os.PathLike):
            return Workspace(main, absolute(self.dvcyaml), home)
        if not self.dvcyaml:
            return Workspace(main, None, home)
        return Workspace(main, (Path.cwd() if main.is_relative_to(Path.cwd()) else home) / "dvc.yaml", home)


def destination(run: RunInfo, options: Options, *, named: bool) -> Destination:
    _check(options)
    if options.home is None and _is_project(main := absolute(options.dir)):
        options = replace(options, home=str(main))
    workspace = options.workspace()
    # Beside a captured script's own `Live`, this is a second copy, which leaves the repository to the script.
    named = named and not scripts_dvcyamls
    if workspace.dvcyaml in scripts_dvcyamls:
        workspace = replace(options, dvcyaml=workspace.main / "dvc.yaml").workspace()
    for folder in (workspace.main, workspace.home, workspace.dvcyaml_folder):
        writable_folder(folder, fix=_FIX)
    return Destination(
        location=str(workspace.claim(run, _mode())),
        options={
            "dir": str(workspace.main),
            "dvcyaml": str(workspace.dvcyaml) if workspace.dvcyaml else False,
            **({"_home": options.home} if options.home else {}),
        },
        live_options={
            "_live": _live_actions(options, named=named) if workspace.root else [],
            "exp_name": options.exp_name or os.environ.get("DVC_EXP_NAME"),
        },
    )


def _in_stage() -> bool:
    return bool(os.environ.get("DVC_ROOT"))


def _mode() -> Mode:
    if re.search("1|y|true", os.environ.get("DVCLIVE_RESUME", ""), re.IGNORECASE):
        return "continue"
    return "replace" if _in_stage() else "spare"


def _live_actions(options: Options, *, named: bool) -> list[LiveAction]:
    actions: list[LiveAction] = []
    if _in_stage() and os.environ.get("DVC_EXP_BASELINE_REV"):
        actions.append("stage")
    if (named if options.save_dvc_exp is None else options.save_dvc_exp) and not _in_stage():
        actions.append("save")
    if named or options.save_dvc_exp:
        actions.append("studio")
    return actions


def _check(options: Options) -> None:
    folder, dvcyaml = options.dir, options.dvcyaml
    if not isinstance(folder, str | os.PathLike) or not absolute(folder).name or not str(folder):
        raise SetupError(f"DVCLive's dir must name a folder, such as 'dvclive', not {folder!r}.")
    is_path = isinstance(dvcyaml, str | os.PathLike) and Path(dvcyaml).name == "dvc.yaml"
    if not is_path and dvcyaml not in (True, False, None):
        raise SetupError(f"DVCLive's dvcyaml must be False or a path that ends in dvc.yaml, not {dvcyaml!r}.")
    for option, value in (("exp_name", options.exp_name), ("exp_message", options.exp_message)):
        if not isinstance(value, str | None):
            raise SetupError(f"DVCLive's {option} must be a string, not {value!r}.")
    for option, flag in (("save_dvc_exp", options.save_dvc_exp), ("cache_images", options.cache_images)):
        if not isinstance(flag, bool | None):
            raise SetupError(f"DVCLive's {option} must be True or False, not {flag!r}.")


def _is_project(folder: Path) -> bool:
    """As with dir=".", where a folder beside this one would lie outside the project."""
    return Path.cwd().is_relative_to(folder) or (folder / ".dvc").is_dir()
