"""The sources that capture: those that are installed, and the frameworks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from pluggy import HookImpl

from trackhub._capture import frameworks
from trackhub._importing.installed import load_sources
from trackhub.sources import Capture


class Source(NamedTuple):
    tracker: str
    """The name of the tracker that these modules write to."""
    modules: tuple[str, ...]
    on_import: Callable[[ModuleType, Capture], object]


@functools.cache
def installed_sources() -> list[Source]:
    manager = load_sources()
    found = [Source("", tuple(frameworks.MODULES), frameworks.attach)]
    for hook in manager.hook.on_import.get_hookimpls():

        def call(module: ModuleType, capture: Capture, hook: HookImpl = hook) -> None:
            hook.function(*({"module": module, "capture": capture}[name] for name in hook.argnames))

        found.append(Source(hook.plugin_name, tuple(getattr(hook.plugin, "captures", ())), call))
    return found
