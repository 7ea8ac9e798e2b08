"""Finding the installed sources, for import and for capture."""

from __future__ import annotations

from importlib.metadata import entry_points

import pluggy

from trackhub import sources
from trackhub._base.messages import describe, say


def load_sources() -> pluggy.PluginManager:
    """Load the installed sources. Each is registered under its entry point's name, in the order of those names."""
    manager = pluggy.PluginManager("trackhub")
    manager.add_hookspecs(sources)
    for name, entry in sorted({each.name: each for each in entry_points(group="trackhub.sources")}.items()):
        try:
            manager.register(entry.load()(), name)
        except Exception as error:
            say(f"The source {name} cannot be used ({describe(error)}).")
    return manager
