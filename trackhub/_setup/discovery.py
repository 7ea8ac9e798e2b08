"""Finding installed plugins through their entry points, without importing any SDK."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from trackhub._base.errors import SetupError
from trackhub._base.messages import describe, suggest
from trackhub._contract.hooks import Hooks, register

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


class Plugin(Struct, frozen=True, kw_only=True):
    name: str
    entry_point: Any = None
    state: Literal["ready", "unset", "missing", "outdated", "broken"]
    problem: str | None = None
    kind: str = "tracker"
    requires: tuple[str, ...] = ()
    cls: Any = None

    @property
    def package(self) -> str:
        return str(self.entry_point.dist.name) if self.entry_point and self.entry_point.dist else ""

    def preload(self) -> None:
        """Import the SDK, in a process that is about to use it."""
        modules = () if self.problem else getattr(self.cls, "preloads", self.requires)
        for module in (modules,) if isinstance(modules, str) else modules:
            importlib.import_module(module)

    def build(self, options: Mapping[str, Any]) -> Hooks:
        """Make an instance and check its hooks, or raise `SetupError` with the fix."""
        return register([self.instantiate(options)])[0]

    def instantiate(self, options: Mapping[str, Any]) -> object:
        if self.problem:
            raise SetupError(f"Cannot use {self.name}: {self.problem}")
        parameters = inspect.signature(self.cls).parameters.values()
        # The core acts on `files`. A plugin with an option of that name gets it too.
        if self.kind == "tracker" and "files" in options and all(each.name != "files" for each in parameters):
            if isinstance(options["files"], bool):
                options = {key: value for key, value in options.items() if key != "files"}
            elif all(each.kind is not each.VAR_KEYWORD for each in parameters):
                raise SetupError(f"The option 'files' of {self.name} must be True or False.")
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            known = {parameter.name for parameter in parameters}
            if unknown := sorted(options.keys() - known):
                public = {name for name in known if not name.startswith("_")}
                hint = suggest(unknown[0], public | {"inline", "plugin", "files"})
                raise SetupError(f"{self.name} has no option {unknown[0]!r}. {hint}")
        try:
            return self.cls(**options)
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(f"Cannot set up {self.name}: {describe(error)}") from error


class Installed:
    """The installed plugins. One is imported only when it is asked for."""

    def __init__(self, *, rescan: bool = True) -> None:
        if rescan:
            _entry_points.cache_clear()
            _version.cache_clear()

    def all(self) -> list[Plugin]:
        return [self.get(name) for name in sorted(_entry_points())]

    def get(self, name: str) -> Plugin:
        if not (entry_point := _own_entry_points().get(name) or _entry_points().get(name)):
            raise SetupError(f"No tracker called {name!r} is installed. {suggest(name, _entry_points())}")
        try:
            cls = entry_point.load()
            kind, requires = getattr(cls, "kind", "tracker"), getattr(cls, "requires", ())
            requires = (requires,) if isinstance(requires, str) else tuple(requires)
            if not isinstance(cls, type):
                raise SetupError(f"{entry_point.value} is not a class")
            if kind not in ("tracker", "callback"):
                raise SetupError(f'its kind is {kind!r}, not "tracker" or "callback"')
            missing = [module for module in requires if not _is_installed(module)]
            too_old = _too_old(getattr(cls, "min_versions", {}))
            variable = getattr(cls, "discovered_by", None)
            is_unset = bool(variable and not os.environ.get(variable, "").strip())
        except (Exception, SystemExit) as error:
            return Plugin(name=name, entry_point=entry_point, state="broken", problem=describe(error))
        return Plugin(
            name=name,
            entry_point=entry_point,
            state="missing" if missing else "outdated" if too_old else "unset" if is_unset else "ready",
            problem=_how_to_install(entry_point, missing[0].partition(".")[0]) if missing else too_old,
            kind=kind,
            requires=requires,
            cls=cls,
        )


@functools.cache
def _own_entry_points() -> dict[str, EntryPoint]:
    """The trackers that come with trackhub. A run that names only these need not read every distribution."""
    from importlib.metadata import distributions

    return {
        entry_point.name: entry_point
        for distribution in distributions(name="trackhub-ml")
        for entry_point in distribution.entry_points.select(group="trackhub")
    }


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    """Cached, since this reads a file of every distribution, which is too slow for each trial of a sweep."""
    from importlib.metadata import entry_points

    found: dict[str, EntryPoint] = {}
    for entry_point in entry_points(group="trackhub"):
        found.setdefault(entry_point.name.lower(), entry_point)
    return found


@functools.cache
def _version(distribution: str) -> str | None:
    """`importlib.metadata.version` would also parse the description, which is 50 kB for MLflow."""
    from importlib.metadata import distributions

    for found in distributions(name=distribution):
        line = re.search(r"^Version: *(\S+)", found.read_text("METADATA") or "", re.MULTILINE)
        return line[1] if line else found.version
    return None


def _too_old(min_versions: Mapping[str, str]) -> str | None:
    for distribution, least in min_versions.items():
        if (found := _version(distribution)) and _release(found) < _release(least):
            return (
                f"{distribution} {found} is installed, and this tracker needs {least} or later. "
                f'Run: pip install "{distribution}>={least}"'
            )
    return None


def _release(version: str) -> list[int]:
    return [int(part) for part in [*re.findall(r"\d+", version), "0", "0"][:3]]


def _is_installed(module: str) -> bool:
    # Only the top level, since finding a submodule imports its parent.
    top, dotted, _ = module.partition(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:
        return True
    # A tracker's output folder, such as ./wandb, passes for a namespace package of the same name.
    return spec is not None and (spec.origin is not None or (bool(dotted) and _has_submodule(spec, module)))


def _has_submodule(spec: Any, module: str) -> bool:
    from importlib.machinery import PathFinder

    return PathFinder.find_spec(module.split(".")[1], list(spec.submodule_search_locations)) is not None


def _how_to_install(entry_point: EntryPoint, module: str) -> str:
    extras = entry_point.dist.metadata.get_all("Provides-Extra", []) if entry_point.dist else []
    if entry_point.dist and entry_point.name in extras:
        clone = f"In your clone of {entry_point.dist.name}"
        return f'{module} is not installed. {clone}, run: pip install ".[{entry_point.name}]"'
    return f"{module} is not installed. Install the package that provides it."
