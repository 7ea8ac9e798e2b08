"""Checking plugins against the hook specification, and calling them one at a time."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import pluggy

from trackhub import hookspecs
from trackhub._base.errors import SetupError
from trackhub._base.messages import suggest
from trackhub._base.public import public

if TYPE_CHECKING:
    from trackhub._contract.batching import Batcher

hookimpl = pluggy.HookimplMarker("trackhub")
"""Marks a plugin's method as the implementation of a hook in `trackhub.hookspecs`."""

_F = TypeVar("_F", bound=Callable[..., Any])


@public("trackhub.plugin")
def background(method: _F) -> _F:
    """Let a tracker's `on_artifact`, `on_media`, `on_table` or `on_console` run apart from its other hooks.

    The hook then runs in a thread of its own, at any time after `on_open`, and can outlast `on_close`. Return
    once the tracker is seen to hold the item. If it raises, only that item stays pending, and comes again.
    Versions of one artifact keep their order; rich values come in any order.

        @trackhub.hookimpl
        @background
        def on_artifact(self, artifact): ...
    """
    # On the method, so that a subclass that overrides it gets the usual order unless it asks too.
    vars(method)["trackhub_background"] = True
    return method


HOOK_NAMES = tuple(name for name in vars(hookspecs) if name.startswith("on_"))


class Hooks:
    """One plugin's hooks, apart from the others', since in pluggy's own call one exception skips the rest."""

    def __init__(self, plugin: object, callers: dict[str, pluggy.HookCaller]) -> None:
        self.plugin = plugin
        self._callers = callers
        self.batcher: Batcher | None = None
        """For a plugin with `on_batch`. The batcher's hooks count as the plugin's own."""

    def take_callers(self, manager: pluggy.PluginManager) -> None:
        """Find the plugin's hooks in a manager that has other plugins too."""
        own = [each for each in (self.plugin, self.batcher) if each is not None]
        others = [other for _, other in manager.list_name_plugin() if all(other is not each for each in own)]
        names = {caller.name for each in own for caller in manager.get_hookcallers(each) or ()}
        self._callers = {name: manager.subset_hook_caller(name, others) for name in names}

    def has(self, hook: str) -> bool:
        return hook in self._callers

    def in_background(self, hook: str) -> bool:
        return all(_is_background(each) for each in self._callers[hook].get_hookimpls() if not each.wrapper)

    def part(self, hook: str, *, background: bool) -> Hooks | None:
        """Return only those methods of `hook` that are marked `background`, or only the others, plus any wrappers."""
        methods = self._callers[hook].get_hookimpls()
        chosen = [each for each in methods if each.wrapper or _is_background(each) == background]
        if all(each.wrapper for each in chosen) and (background or len(chosen) < len(methods)):
            return None
        return Hooks(self.plugin, {hook: caller_of(hook, chosen)})

    def argument_names(self) -> set[str]:
        """The names of the arguments that any of the plugin's hooks takes."""
        methods = [each for caller in self._callers.values() for each in caller.get_hookimpls()]
        return {name for each in methods for name in (*each.argnames, *each.kwargnames)}

    def call(self, hook: str, **arguments: Any) -> Any:
        results = self._callers[hook](**arguments) if hook in self._callers else None
        return results[0] if results else None

    def methods(self, hook: str) -> list[pluggy.HookImpl]:
        """The plugin's implementations of `hook`, in the order in which pluggy calls them."""
        return self._callers[hook].get_hookimpls()[::-1] if self.has(hook) else []


def caller_of(hook: str, methods: Sequence[pluggy.HookImpl]) -> pluggy.HookCaller:
    """Return a caller of these methods alone. pluggy calls them from the last to the first."""
    manager = pluggy.PluginManager("trackhub")
    manager.add_hookspecs(hookspecs)
    for position, each in enumerate(methods):
        manager.register(SimpleNamespace(**{hook: each.function}), name=str(position))
    caller: pluggy.HookCaller = getattr(manager.hook, hook)
    return caller


def _is_background(method: pluggy.HookImpl) -> bool:
    return getattr(method.function, "trackhub_background", False)


def register(plugins: Sequence[object]) -> list[Hooks]:
    """Give the plugins a manager of their own, or raise `SetupError` for the first mistake in one."""
    if not plugins:
        return []
    manager = pluggy.PluginManager("trackhub")
    manager.add_hookspecs(hookspecs)
    for position, plugin in enumerate(plugins):
        if isinstance(plugin, type):
            raise SetupError(f"plugins= takes objects, not classes. Write {plugin.__name__}().")
        if isinstance(plugin, str):
            raise SetupError(
                f"plugins= takes objects. To name an installed plugin, write trackers=[{plugin!r}]."
            )
        check(plugin)
        try:
            manager.register(plugin, name=str(position))
        except (pluggy.PluginValidationError, ValueError) as error:
            raise SetupError(f"{_label(plugin)} cannot be registered: {error}") from None
    all_hooks = [Hooks(plugin, {}) for plugin in plugins]
    for hooks in all_hooks:
        if any(each.plugin is hooks.plugin for each in manager.hook.on_batch.get_hookimpls()):
            from trackhub._contract.batching import Batcher  # Here, since most starts need none.

            hooks.batcher = Batcher(hooks.call)
            manager.register(hooks.batcher)
    for hooks in all_hooks:
        hooks.take_callers(manager)
    return all_hooks


def only_hook(plugin: object, hook: str) -> Hooks:
    """Check all of a plugin's hooks, but register only this one. That is quicker, if it gets one call."""
    methods = {name: getattr(plugin, name) for name, each in check(plugin).items() if each == hook}
    manager = pluggy.PluginManager("trackhub")
    manager.register(SimpleNamespace(**methods))
    return Hooks(plugin, {hook: getattr(manager.hook, hook)} if methods else {})


def check(plugin: object) -> dict[str, str]:
    """Check a plugin or its class, and return each marked method's hook.

    pluggy would find the same mistakes, but not suggest the fix.
    """
    manager = pluggy.PluginManager("trackhub")
    names = (name for name in dir(plugin) if not name.startswith("__"))
    marked = {name: options for name in names if (options := manager.parse_hookimpl_opts(plugin, name))}
    if not marked:
        raise SetupError(f"{_label(plugin)} has no hooks. Mark each one with @trackhub.hookimpl.")
    hooks = {method: options.get("specname") or method for method, options in marked.items()}
    for method, hook in hooks.items():
        if hook not in HOOK_NAMES:
            if marked[method].get("optionalhook"):
                continue
            raise SetupError(f"{_label(plugin)}.{method} is not a hook. {suggest(hook, HOOK_NAMES)}")
        offered = [name for name in getattr(hookspecs, hook).__annotations__ if name != "return"]
        for name, parameter in inspect.signature(getattr(plugin, method)).parameters.items():
            if (
                name not in (*offered, "self")
                and parameter.default is parameter.empty
                and "*" not in str(parameter)
            ):
                raise SetupError(
                    f"{_label(plugin)}.{method} has no argument {name!r}. {suggest(name, offered)}"
                )
    if "on_batch" in hooks.values() and "on_read_bookmark" not in hooks.values():
        raise SetupError(
            f"{_label(plugin)} has on_batch, so it needs on_read_bookmark, which returns the last "
            "batch.bookmark that it has stored for the run."
        )
    return hooks


def _label(plugin: object) -> str:
    return str(getattr(plugin, "__name__", type(plugin).__name__))
