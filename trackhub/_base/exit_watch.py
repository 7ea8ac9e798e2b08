"""Learning the code with which a script exits, which Python does not tell `atexit` handlers.

From Python 3.12 on, `sys.monitoring` shows the `SystemExit` that leaves the script. Before that, only a stand-in
for `exit()` can see the code. Every process under `trackhub run` loads this module, so it imports little.
"""

from __future__ import annotations

import builtins
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

_SPARE_TOOL_IDS = (4, 3)
"""The tool ids that `sys.monitoring` has not set aside for debuggers, profilers and the like."""


class _StandIn:
    def __init__(self, original: Callable[..., Any], note: Callable[[Any], None]) -> None:
        self.original = original
        self._note = note

    def __call__(self, *arguments: Any) -> Any:
        self._note(SystemExit(*arguments).code)
        return self.original(*arguments)

    def __repr__(self) -> str:
        return repr(self.original)


class ExitWatch:
    def __init__(self) -> None:
        self._exit: tuple[SystemExit, FrameType | None] | None = None
        """The last `SystemExit`. If the script may have caught it, also the script's outermost frame."""
        self._replaced: list[tuple[dict[str, Any], str, _StandIn]] = []
        self._monitoring: Any = getattr(sys, "monitoring", None)
        self._tool: int | None = None

    def install(self) -> None:
        if self._replaced or self._tool is not None:
            return
        self._exit = None
        if monitoring := self._monitoring:
            self._tool = next((id for id in _SPARE_TOOL_IDS if not monitoring.get_tool(id)), None)
        if self._tool is not None:
            monitoring.use_tool_id(self._tool, "trackhub")
            monitoring.register_callback(self._tool, monitoring.events.PY_UNWIND, self._note_unwinding)
            monitoring.set_events(self._tool, monitoring.events.PY_UNWIND)
            return
        places = [(vars(builtins), name) for name in ("exit", "quit") if hasattr(builtins, name)]
        for namespace, name in [*places, *_bindings_of(sys.exit)]:
            if not isinstance(namespace[name], _StandIn):
                namespace[name] = stand_in = _StandIn(namespace[name], self._note_call)
                self._replaced.append((namespace, name, stand_in))

    def install_before_script(self) -> None:
        """`install()` comes too late for `sys.exit(main())`, which looks up `exit` before `main()` starts a run."""
        if self._monitoring:
            return
        sys.exit = _StandIn(sys.exit, self._note_call)
        if _only_raises_system_exit(sys.argv[0]):
            vars(sys.modules["__main__"])["SystemExit"] = _StandIn(SystemExit, self._note_call)

    def uninstall(self) -> None:
        if self._tool is not None:
            self._monitoring.set_events(self._tool, 0)
            self._monitoring.free_tool_id(self._tool)
        replaced, self._replaced, self._tool = self._replaced, [], None
        for namespace, name, stand_in in replaced:
            if namespace.get(name) is stand_in:
                namespace[name] = stand_in.original

    def ending(self) -> SystemExit | None:
        """Return the `SystemExit` that ended the script, if one did. Call this from an `atexit` handler."""
        from dis import opname

        if not self._exit:
            return None
        error, script = self._exit
        # If the script's outermost frame ran on to its `return`, something caught the `SystemExit`.
        was_caught = script and opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN_")
        return None if was_caught else error

    def _note_call(self, code: Any) -> None:
        if _is_main_thread():
            self._exit = SystemExit(code), _stack()[-1]

    def _note_unwinding(self, code: object, offset: int, error: BaseException) -> None:
        if isinstance(error, SystemExit) and _is_main_thread() and not sys._getframe(1).f_back:  # noqa: SLF001
            self._exit = error, None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _only_raises_system_exit(script: str) -> bool:
    """A stand-in is no class, so a script that catches or extends `SystemExit` must keep the real one."""
    source = b""
    if os.path.isfile(script):  # A pipe could be read only once.
        with contextlib.suppress(OSError), open(script, "rb") as file:
            source = file.read()
    return source.count(b"SystemExit") == source.count(b"raise SystemExit(") > 0


def _stack() -> list[FrameType]:
    frames = [sys._getframe(1)]  # noqa: SLF001
    while caller := frames[-1].f_back:
        frames.append(caller)
    return frames


def _bindings_of(exit: object) -> Iterator[tuple[dict[str, Any], str]]:
    """Find the names bound to `exit`: "exit" in any module, and any name in the modules on the call stack."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not `vars()`, which would make a lazy module load.
            namespace = object.__getattribute__(module, "__dict__")
            if namespace.get("exit") is exit:
                yield namespace, "exit"
    for frame in _stack():
        yield from ((frame.f_globals, name) for name, value in list(frame.f_globals.items()) if value is exit)


exit_watch = ExitWatch()
