"""What a tracker must remember to store each record once, whatever order the attempts arrive in.

Both classes keep their notes in a mapping of JSON values that the tracker saves. Trackers have such notes on
disk, so their keys and values never change meaning.
"""

import math
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any

from trackhub._base.public import public
from trackhub._contract.data import Artifact, Media, RecordId, Row
from trackhub._contract.info import RunInfo
from trackhub._contract.names import merge


@public("trackhub.plugin")
class Positions:
    """Recognises the records that a tracker already holds.

    `saved` is empty for a new run, and is updated in place. Store it in the same write as the records.

        positions = Positions(saved)
        new_rows = [row for row in rows if positions.add(row)]

    `saved` has the highest position per source for rows, and an entry for each rich value and artifact, since those
    can come in any order. A bare `RecordId` counts as a row's, for records that you know to arrive in order.
    """

    def __init__(self, saved: MutableMapping[str, int]) -> None:
        self._saved = saved

    def holds(self, record: Row | Media | Artifact | RecordId) -> bool:
        """Tell whether the record has been added."""
        key, position = _place(record)
        return position <= self._saved.get(key, -1)

    def add(self, record: Row | Media | Artifact | RecordId) -> bool:
        """Note the record as stored, and return whether it is new."""
        key, position = _place(record)
        is_new = position > self._saved.get(key, -1)
        if is_new:
            self._saved[key] = position
        return is_new


def _place(record: Row | Media | Artifact | RecordId) -> tuple[str, int]:
    """Name the sequence in which a record arrives by rising position, and give its position."""
    source, position = record if isinstance(record, RecordId) else record.id
    if isinstance(record, (Media, Artifact)):
        return f"{source}@{position}", position
    return source, position


@public("trackhub.plugin")
class Attempts:
    """Decides between the attempt that is being delivered and the others that a tracker has seen.

    An attempt is late when a newer one reached the tracker first, as when an old machine is synced.

    `saved` is empty for a new run, and is updated in place. Store it in the same write as the records. Its
    key "attempt" has the start of the newest attempt, and "rewinds" has `[start, time, step]` for each rewind.
    """

    def __init__(self, run: RunInfo, saved: MutableMapping[str, Any]) -> None:
        self._started = run.started
        self._saved = saved
        if run.started > saved.get("attempt", -math.inf):
            saved["attempt"] = run.started

    @property
    def is_late(self) -> bool:
        """Whether the tracker has seen a newer attempt, whose status this one must leave alone."""
        return bool(self._saved["attempt"] > self._started)

    def merge(self, stored: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
        """Lay new params or summary values over the stored ones. A late attempt only fills gaps."""
        merged = merge(stored, new)
        return merge(merged, stored) if self.is_late else merged

    def rewind(self, step: int, time: float) -> float | None:
        """Note what `on_rewind` was given, and return a time, or None if this rewind has been noted before.

        The scalars and media after `step` that were logged up to that time are out of date. Unless the attempt
        is late, the time is the largest finite float, so that machines whose clocks differ leave nothing behind. JSON
        and SQL can hold that number, but `datetime` cannot.
        """
        rewinds, rewind = self._saved.get("rewinds", []), [self._started, time, step]
        if rewind in rewinds:
            return None
        self._saved["rewinds"] = [*rewinds, rewind]
        return time if self.is_late else sys.float_info.max

    def is_rewound(self, step: int) -> bool:
        """Tell whether a newer attempt went back to before `step`, so that a value there is out of date."""
        return self.is_late and any(
            started > self._started and step > kept for started, _, kept in self._saved.get("rewinds", ())
        )
