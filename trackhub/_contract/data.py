"""The plain data that hooks carry."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from trackhub._base.public import public
from trackhub._values.base import Value

Status = Literal["finished", "failed", "killed"]


@public("trackhub.plugin")
class RecordId(NamedTuple):
    """Identifies a record within its run, the same in every delivery. `str()` of it is safe in file names.

    Each process that writes to a run is a `source`, and its records arrive by rising `position`. So the
    highest position per source is all that a tracker needs to recognise a record that comes again. The
    exception is artifacts: checkpoints can be held back, so recognise those by the whole id.
    """

    source: str
    position: int

    def __str__(self) -> str:
        return f"{self.source}-{self.position}"


@public("trackhub.plugin")
class Row(Struct, frozen=True, kw_only=True):
    """The scalars of one logging call. `time` is that of the call, in Unix seconds."""

    id: RecordId
    step: int
    epoch: int | None
    time: float
    values: Mapping[str, float]
    """Floats, and ints of up to 64 bits."""
    late_axes: Mapping[str, float] = {}
    """The values at this step of axes whose own rows are still to come. `AxisValues` reads them; do not store them."""


@public("trackhub.plugin")
class Rewind(NamedTuple):
    """What a resume takes back: the stored points and rich values with `step > after_step and time <= until`.

    `until` is a real time in Unix seconds, near that of the rewind or of a stored point. The limit spares a newer
    attempt's points, if their times are stored to the millisecond.
    """

    after_step: int
    until: float


@public("trackhub.plugin")
class Batch(Struct, frozen=True, kw_only=True):
    """The changes that a tracker should make to a run. Any part but the bookmark can be empty."""

    rows: Sequence[Row] = ()
    """To add, in the order logged. The tracker holds none of them yet."""
    params: Mapping[str, Any] = {}
    """JSON values to set, over any stored under the same keys. Nested keys are joined with "/"."""
    summary: Mapping[str, float | str] = {}
    """To set, like `params`. They belong on no curve. A value that a rewind takes back comes as NaN."""
    status: Status | Literal["running"] | None = None
    """To set. None leaves the status as it is."""
    status_time: float | None = None
    """With a `status`: when the attempt started, for "running", or else when it ended. In Unix seconds."""
    rewind: Rewind | None = None
    """To delete. It comes in a batch of its own. A tracker that cannot delete declares the limit "no-rewind"."""
    bookmark: str
    """trackhub's notes on what the tracker holds once it has this batch, for `on_read_bookmark` to return.

    The string is one line of ASCII. It grows by about 13 bytes for each param and summary key, 150 for each
    attempt, and 40 for each rewind and each further process that logs to the run.
    """


@public("trackhub.plugin")
class Media(Struct, frozen=True, kw_only=True):
    """One rich value."""

    id: RecordId
    step: int
    epoch: int | None
    time: float
    name: str
    value: Value


@public("trackhub.plugin")
class Artifact(Struct, frozen=True, kw_only=True):
    """A file or folder. A later artifact with the same `name` and `slot` is a newer version of it."""

    id: RecordId
    step: int
    time: float
    name: str
    type: str
    """"model" for models and checkpoints; otherwise the user's word, "file" by default."""
    path: Path
    """The path's last part is the name that the user's file or folder had."""
    aliases: Sequence[str] = ()
    """An alias belongs to one version of `name` at a time: the last that arrived with it."""
    metadata: Mapping[str, Any] = {}
    slot: str | None = None
    """A new version replaces the one in its slot. Checkpoints have "best", "last", "top-2", "top-3"..., and a file
    that a captured script can overwrite has "newest". The slot is among the aliases too."""
    order: tuple[float, int] = (0.0, 0)
    """Higher for a newer version: its attempt's `started`, and a number that rises within the attempt. Compare
    this and not `time`, since a machine's clock can step back."""
    is_snapshot: bool = False
    """Whether `path` is trackhub's own copy, which never changes, and not the user's file. See `copy()`."""


@public("trackhub.plugin")
class Input(Struct, frozen=True, kw_only=True):
    """Data or a model that the run has read. trackhub holds no copy of it."""

    name: str
    type: str
    """"dataset" by default, "model" for a parent model, or the user's word."""
    uri: str
    """An absolute path or a URI, with secrets masked. Do not open it: it may be another machine's."""
    digest: str | None = None
    """The `digest()` of a path, or what the user gave. None if there is neither."""


@public("trackhub.plugin")
class Destination(Struct, frozen=True, kw_only=True):
    """Where a tracker will put a run."""

    location: str
    """An absolute path or a URI, shown to the user. When it changes, the run is delivered from its start."""
    options: Mapping[str, Any] = {}
    """JSON values that are added to the tracker's options, and kept for `trackhub sync`."""
    live_options: Mapping[str, Any] = {}
    """Options that hold for this attempt's own delivery only. They are never stored."""
    inline: bool = False
    """Run the tracker in the training process, as it must to join a run that the user has opened there."""


@public("trackhub.plugin")
class ReadBack(Struct, frozen=True, kw_only=True):
    """What a tracker holds for a run. None means that the tracker cannot tell."""

    series: Mapping[str, Sequence[tuple[int, float]]] | None = None
    """Every stored (step, value) per name, duplicates included."""
    params: Mapping[str, Any] | None = None
    """Flattened with "/". A value may be given as its `str()`."""
    status: Status | Literal["running"] | None = None
    artifacts: Mapping[tuple[str, str | None], str | None] | None = None
    """The `digest()` of the newest version per (name, slot), or None for one whose bytes cannot be read."""
    limits: frozenset[str] = frozenset()
    """What the tracker is known to change or lose:

    - "float32": it rounds values to single precision.
    - "no-infinity": it stores infinity as the largest float.
    - "no-repeats": it stores points with the same step, value and millisecond once.
    - "last-per-step": it shows only the last value at a step.
    - "no-times": it does not store when a point was logged.
    - "no-rewind": it keeps the points that a rewind puts out of date.
    - "no-attempt-order": an old attempt that is synced late overwrites the status, params, summary or checkpoints.
    - "no-killed": it stores the status "killed" as "failed".
    - "no-old-files", "no-old-models": it keeps an older version of a file, or of a model, only while that has an alias.
    - "outbox": this copy only waits to be uploaded, so `trackhub clean` does not count on it.
    """
    kinds: frozenset[str] | None = None
    """What the tracker stores, if that is not everything. Nothing else is then expected of it.

    Choose among "scalars", "params", "summary", "status", "artifacts", and the rich values "image", "audio", "video",
    "histogram", "table", "confusion_matrix", "curve" and "text"."""
    latest_time: float | None = None
    """The latest time that the tracker has for any point, in Unix seconds. The conformance suite checks it."""
    summary: Mapping[str, float | str] | None = None
    """The newest value of each key. Other keys, such as a series' last value, may be among them."""
    media: Sequence[tuple[str, int]] | None = None
    """The (name, step) of each rich value whose data is there, duplicates included."""
    versions: Mapping[str, Sequence[str | None]] | None = None
    """For each artifact that is no checkpoint, the `digest()` of every version, or None where it cannot be read."""
    name: str | None = None
    tags: Sequence[str] | None = None
    note: str | None = None
    """In `note` and the fields after it, "" or () means that the tracker holds none."""
    error: str | None = None
    """The newest traceback."""
    console: str | None = None
    packages: Sequence[str] | None = None
    """As `on_provenance` last gave them."""
    axes: Mapping[str, str] | None = None
    """As `on_axes` last gave them."""
    tables: Mapping[str, str] | None = None
    """The `digest()` of each file that `on_table` gave, by the file's name."""
    inputs: Sequence[tuple[str, str | None]] | None = None
    """The (name, digest) of each input."""
