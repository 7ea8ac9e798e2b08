"""Values over all ranks, for which no rank waits."""

from __future__ import annotations

from typing import Any

from trackhub._base.public import public
from trackhub._values.reduced import Reduced


@public("trackhub.integrations.torch")
class Mean(Reduced):
    """Log it in place of `value` for the mean over the ranks. `weight` is this rank's, such as its batch size."""

    kind = "mean"

    weight: Any = 1


@public("trackhub.integrations.torch")
class Sum(Reduced):
    """Log it in place of `value` for the sum over the ranks."""

    kind = "sum"


@public("trackhub.integrations.torch")
class Max(Reduced):
    """Log it in place of `value` for the largest of the ranks' values."""

    kind = "max"


@public("trackhub.integrations.torch")
class Min(Reduced):
    """Log it in place of `value` for the smallest of the ranks' values."""

    kind = "min"
