"""Importing an SDK in a worker. Optional libraries that it does not need are hidden, and the import can pause."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Collection

from trackhub._setup.discovery import Plugin


def import_sdk(plugin: Plugin, pause: Callable[[], None]) -> None:
    """`pause` is called before each module, where no SDK is in the middle of a request or a transaction."""
    unused = getattr(plugin.cls, "unused_imports", ())
    packages = {name.partition(".")[0] for name in plugin.requires}
    finder = _ImportFilter(packages, (unused,) if isinstance(unused, str) else unused, pause)
    before = set(sys.modules)
    sys.meta_path.insert(0, finder)
    try:
        plugin.preload()
        return
    except Exception:
        if not finder.has_hidden:
            raise
    finally:
        sys.meta_path.remove(finder)
    # This release of the SDK does need a hidden library, so import it again with nothing hidden.
    for name in sys.modules.keys() - before:
        if name.partition(".")[0] in packages:
            del sys.modules[name]
    plugin.preload()


class _ImportFilter:
    def __init__(self, packages: set[str], unused: Collection[str], pause: Callable[[], None]) -> None:
        self._packages = packages
        self.has_hidden = False
        self._unused = unused
        self._pause = pause
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if threading.get_ident() != self._thread:
            return
        self._pause()
        if name in self._unused and self._is_only_the_sdk_asking():
            self.has_hidden = True
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def _is_only_the_sdk_asking(self) -> bool:
        """Libraries are hidden only from the SDK. Code that it loads, such as a user's own store, may need them."""
        frame = inspect.currentframe()
        while frame and frame.f_code is not import_sdk.__code__:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in self._packages and package not in (
                "importlib",
                "_frozen_importlib",
                "trackhub",
            ):
                return False
            frame = frame.f_back
        return True
