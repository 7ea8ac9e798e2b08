"""`trackhub plugins`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import msgspec

from trackhub._base.errors import SetupError
from trackhub._base.messages import printable
from trackhub._cli._options import Json

if TYPE_CHECKING:
    from trackhub._setup.discovery import Plugin

_STATES = {
    "ready": "ready",
    "unset": "not set up",
    "missing": "SDK missing",
    "outdated": "SDK too old",
    "broken": "broken",
}


def plugins(as_json: Json = False) -> None:
    """List the installed plugins, and what each still needs to work."""
    from trackhub._setup.discovery import Installed

    found = [_with_hooks_checked(plugin) for plugin in Installed().all()]
    if as_json:
        fields = ("name", "kind", "package", "state", "problem")
        print(json.dumps([{field: getattr(plugin, field) for field in fields} for plugin in found], indent=2))
        return
    width = max((len(plugin.name) for plugin in found), default=0)
    for plugin in found:
        note = f"Set {plugin.cls.discovered_by}." if plugin.state == "unset" else plugin.problem or ""
        line = f"{plugin.name:{width}}  {plugin.kind:8}  {_STATES[plugin.state]:11}  {note}"
        print(printable(line.rstrip()))


def _with_hooks_checked(plugin: Plugin) -> Plugin:
    from trackhub._contract.hooks import check

    # The class is checked, since building an instance may need options.
    try:
        if plugin.cls:
            check(plugin.cls)
    except SetupError as error:
        return msgspec.structs.replace(plugin, state="broken", problem=str(error))
    return plugin
