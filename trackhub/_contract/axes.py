"""Which series a series is drawn against."""

from __future__ import annotations

import re
from collections.abc import Mapping

from trackhub._base.public import public


@public("trackhub.plugin")
def axis_of(name: str, axes: Mapping[str, str]) -> str | None:
    """Return the axis of the series `name`, or None for the step. `axes` is what `on_axes` gets.

    The series' own name decides before a pattern, and a longer pattern before a shorter one.
    """
    matching = [each for each in axes if re.fullmatch(".*".join(map(re.escape, each.split("*"))), name, re.S)]
    closest = max(matching, key=lambda each: (each == name, len(each.replace("*", "")), each), default=None)
    return None if closest is None or axes[closest] in (name, "step") else axes[closest]
