"""The line at the end of a pytest session that says what the conformance suite could not check."""

from __future__ import annotations

from collections import defaultdict

import pytest

_PLUGIN_NAME = "trackhub-unchecked"
_NEVER_CHECKED = ["how rich values look", "uploads in threads"]


class UncheckedReport:
    """A pytest plugin that the suite registers as it runs, so that no other test session has to load trackhub."""

    def __init__(self) -> None:
        self.unchecked: dict[str, set[str]] = defaultdict(set)
        self.limits: dict[str, set[str]] = defaultdict(set)

    @classmethod
    def of(cls, config: pytest.Config) -> UncheckedReport:
        report = config.pluginmanager.get_plugin(_PLUGIN_NAME)
        if not isinstance(report, cls):
            config.pluginmanager.register(report := cls(), _PLUGIN_NAME)
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for tracker, unchecked in self.unchecked.items():
            listed = ", ".join([*sorted(unchecked), *_NEVER_CHECKED])
            limits = ", ".join(sorted(self.limits[tracker]))
            terminalreporter.write_line(
                f"Not checked for {tracker}: {listed}." + f" Its declared limits: {limits}." * bool(limits)
            )
