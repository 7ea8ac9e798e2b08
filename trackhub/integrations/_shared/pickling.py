"""Pickling an adapter. Trainers keep their callbacks inside users' models, so these pickles must load for good."""

from __future__ import annotations

from typing import Any, ClassVar

from trackhub.integrations._shared.criterion import Criterion
from trackhub.integrations._shared.tracking import Tracking


class PicklesPlainly:
    """A base class that pickles `_tracking` and `_criterion` as plain data, so that their classes are free to change.

    The names of the adapter's attributes are in the pickle. Give a new attribute a default on the class.
    """

    _not_pickled: ClassVar[tuple[str, ...]] = ()
    """Attributes that belong to a training under way. They are None in a copy."""

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = vars(self) | dict.fromkeys(self._not_pickled)
        if "_tracking" in state:
            state["_tracking"] = state["_tracking"].for_pickle()
        if state.get("_criterion"):
            state["_criterion"] = tuple(state["_criterion"])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = vars(self)
        own.update(state)
        if isinstance(own.get("_tracking"), dict):
            own["_tracking"] = Tracking.from_pickle(own["_tracking"])
        if "_metric" in own:  # The earliest pickles have the criterion as separate attributes.
            own["_criterion"] = own.pop("_metric"), own.pop("_mode"), own.pop("_keep", 1)
        if own.get("_criterion"):
            own["_criterion"] = Criterion(*own["_criterion"])
