"""Values that are reduced over all ranks, without any rank waiting for another."""

from __future__ import annotations

from typing import Any

from trackhub._base.public import public
from trackhub._values.reduced import Reduced


@public("trackhub.integrations.torch")
class Mean(Reduced):
    """Log `Mean(value)` to get the mean over the ranks. `weight` is this rank's weight, such as its batch size."""

    kind = "mean"

    weight: Any = 1


@public("trackhub.integrations.torch")
class Sum(Reduced):
    """Log `Sum(value)` to get the sum over the ranks."""

    kind = "sum"


@public("trackhub.integrations.torch")
class Max(Reduced):
    """Log `Max(value)` to get the largest of the ranks' values."""

    kind = "max"


@public("trackhub.integrations.torch")
class Min(Reduced):
    """Log `Min(value)` to get the smallest of the ranks' values."""

    kind = "min"
