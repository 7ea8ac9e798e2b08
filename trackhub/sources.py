"""What a source of runs implements and yields. Sources are found in the entry points `trackhub.sources`.

A source is a class that takes no arguments, and marks its hooks with `trackhub.hookimpl`.

For `trackhub import`, a source names the formats that it reads in `formats`, a tuple of strings. It must only read: it
changes no file, creates none, and unpickles nothing.

For `trackhub run`, a source names the modules that it wraps in `captures`, a tuple of strings, and must not import them
itself. Its entry point has the name of the tracker that those modules write to.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Protocol

import pluggy
from msgspec import Struct

from trackhub._base.databases import open_database_copy
from trackhub._base.files import is_inside
from trackhub._base.yaml_files import read_yaml
from trackhub._contract.data import Input, Status
from trackhub._run.opening.which_run import starts_over

__all__ = [
    "Alert",
    "Axes",
    "Capture",
    "Console",
    "Damage",
    "End",
    "File",
    "FoundRun",
    "Item",
    "LeftOut",
    "Params",
    "Provenance",
    "Restart",
    "SpareRun",
    "StepWas",
    "Stream",
    "Summary",
    "Values",
    "is_inside",
    "open_database_copy",
    "read_yaml",
    "starts_over",
]


StepWas = Literal["given", "counted", "missing"]
"""Where a captured step comes from: the script gave it, the SDK counted rows, or there is none and it is 0."""


class Values(Struct, frozen=True):
    """Numbers and rich values at one step, as for `run.log()`. `time` is in Unix seconds."""

    step: int
    time: float
    values: Mapping[str, Any]


class Params(Struct, frozen=True):
    """Params, nested or not. They are merged into the earlier params."""

    values: Mapping[str, Any]


class Summary(Struct, frozen=True):
    """Final numbers and strings. They are merged into the earlier summary."""

    values: Mapping[str, Any]


class Axes(Struct, frozen=True):
    """Patterns and their axes, as for `run.define_axis()`. They are merged into the earlier axes."""

    values: Mapping[str, str]


class File(Struct, frozen=True, kw_only=True):
    """A file or folder, which becomes an artifact. The same name with other content makes a new version."""

    name: str
    content: Path | bytes | Callable[[Path], object]
    """A path, the bytes, or a function that writes to the path it is given. That is called after the run is read."""
    stamp: str = ""
    """Text that changes with the content, such as its size. A `content` function is called once for each stamp."""
    type: str = "file"
    aliases: Sequence[str] = ()
    metadata: Mapping[str, Any] = {}
    step: int | None = None
    time: float | None = None
    replaces: bool = False
    """True if the SDK keeps only the newest file of this name. Capture then does the same, in the slot "newest"."""


class Alert(Struct, frozen=True):
    """A message, as for `run.alert()`. Without a step or a time, and always in capture, it gets the run's latest."""

    text: str
    step: int | None = None
    time: float | None = None


class Restart(Struct, frozen=True):
    """Training went back: all values so far at steps after `step`, which can be -1, are out of date."""

    step: int
    time: float


class End(Struct, frozen=True):
    """How the run ended, and when. A run without an `End` counts as finished at the time of its last value."""

    status: Status
    time: float | None = None


class Console(Struct, frozen=True):
    """The next piece of what the run printed. Only import takes this, since a captured run records its own console."""

    text: str


class Provenance(Struct, frozen=True):
    """The packages as `name==version`, and the work tree's diff. Only import takes it."""

    packages: Sequence[str]
    diff: str | None = None


class LeftOut(Struct, frozen=True):
    """Undamaged data that is not carried over. The report counts these by `kind`, a plural such as "graphs"."""

    kind: str
    count: int = 1


class Damage(Struct, frozen=True):
    """Something that cannot be read. The message names the file and the cause."""

    message: str


Item = (
    Values
    | Params
    | Summary
    | Axes
    | File
    | Input
    | Alert
    | Restart
    | End
    | Console
    | Provenance
    | LeftOut
    | Damage
)


class FoundRun(Struct, frozen=True, kw_only=True):
    """A run that a source has found, and not yet read."""

    key: str
    """Determines the run's id. Begin it with the source's name, and keep it the same when the run moves or grows."""
    former_keys: Sequence[str] = ()
    """The keys that earlier releases of the source gave this run, so that its values are not imported twice."""
    key_before_upgrade: str | None = None
    """The run's key before its tool upgraded the files. A run that was imported under this key keeps it."""
    part: str = ""
    """Tells apart the pieces of one key, such as a resumed run's folders. They are joined in order of `created`."""
    read: Callable[[], Iterable[Item]]
    """Streams the run. When the run has grown, each name's values must come as before, followed by the new ones."""
    format: str
    """One of the source's `formats`."""
    origin: Path | str
    """Where the run was found: a path or a URI."""
    name: str
    project: str | None = None
    group: str | None = None
    tags: Sequence[str] = ()
    note: str | None = None
    """Becomes the note at the first import, and the artifact `notes.md`, which also gets later changes."""
    parent: "FoundRun | None" = None
    created: float | None = None
    """When the run began, in Unix seconds. By default, the time of the first value."""
    has_times: bool = True
    """False if the format stores no times, and the source gives the file's modification time instead."""
    has_fixed_params: bool = False
    """True if a run's params never change. Other params under the same key then mean that it is another training."""
    environment: Mapping[str, str] = {}
    """What is known of the trainer, under the keys of `RunInfo.environment`."""
    remarks: Sequence[str] = ()
    """Sentences for the import's report, such as what the source had to assume."""


class Stream(Protocol):
    """What a script sends through one of its SDK's runs or writers. Each call is in the journal when it returns."""

    @property
    def last_step(self) -> int:
        """The highest step that the run holds, or -1. It reads the journal, so ask only at a resume."""

    def log(
        self, values: Mapping[str, Any], step: int, time: float | None = None, *, step_was: StepWas = "given"
    ) -> None:
        """The quick way to add `Values`. Without `time`, they are from now.

        If two SDKs log the same point, `step_was` decides whose step it gets: "given", then "counted", then "missing".
        """

    def add(self, item: Item) -> None:
        """Record an item. A `File` is copied at once, `End` closes the stream, and `Damage` becomes a warning."""

    def describe(
        self, *, name: str | None = None, tags: Sequence[str] | None = None, note: str | None = None
    ) -> None:
        """Set the run's name, tags or note. An argument that is None changes nothing."""

    def close(self, status: Status | None = None) -> None:
        """End the stream. Without a status, any exception in flight decides it. Later values still go to this run."""


class SpareRun(Protocol):
    """A new run in no tracker. If the script is killed before `discard()`, it stays, and nothing is lost."""

    def add(self, item: Item) -> None:
        """Record `Values`, `Params` or a `Summary`. Other items are left out."""

    def discard(self) -> None:
        """Delete the run. Call it once its items have gone to their real stream."""


class Capture(Protocol):
    """The object through which a source records a running script. `on_import` is given one."""

    def open(
        self,
        *,
        tracker: str,
        id: str | None = None,
        former_id: str | None = None,
        folder: Path | None = None,
        resumes: bool = False,
        name: str | None = None,
        name_is_made_up: bool = False,
        project: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        parent: Stream | None = None,
        is_run: bool = True,
        points_elsewhere: Callable[[Mapping[str, Any]], bool] | None = None,
        flush: Callable[[], object] | None = None,
    ) -> Stream:
        """Announce a run or a writer of the script's. Streams that are open at the same time become one run.

        Args:
            tracker: The tracker that the script writes to, which gets no second copy.
            id: The SDK's id of the run, if no other run anywhere has it. A known id continues its run.
            former_id: What earlier releases of the source gave as `id`. Its run is continued if it has this project.
            folder: Where the SDK writes, if it has no such id.
            resumes: Continue the run that last wrote to `folder`.
            name_is_made_up: The script did not choose `name`, so it names only a new run.
            parent: Makes this a child run.
            is_run: True if the SDK calls it a run. Two such streams are never merged. With False it is only a writer,
                and joins the run that is under way. If there is none, its folder is a run that all processes share.
            points_elsewhere: Whether the tracker, given these options, would store the run in another place.
            flush: Called if the stream is still open when the script ends, to add what the SDK has buffered.
        """

    def expect(
        self,
        tracker: str,
        *,
        points_elsewhere: Callable[[Mapping[str, Any]], bool] | None = None,
        flush: Callable[[], object] | None = None,
    ) -> None:
        """Announce a writer that cannot be opened yet, because only its first values will tell which run it is.

        The arguments are those of `open()`, but `flush` is always called when the script ends.
        """

    def spare_run(self, folder: Path) -> SpareRun:
        """Make a place for the items that you hold back while it is unclear which of a folder's runs they are of."""

    @property
    def is_in_run(self) -> bool:
        """Whether an SDK's run or a framework's training is under way. A stream with `is_run=False` would join it."""

    def wrap(self, owner: object, name: str, after: Callable[..., object]) -> None:
        """Call `after(result, *args, **kwargs)`, inside `guard()`, each time that `owner.name` has returned.

        `args` begin with the instance for a method, and with the class for a class method.
        """

    def guard(self, what: str) -> AbstractContextManager[None]:
        """Turn an exception in the `with` into one warning that `what` is not captured."""

    def leave_out(self, kind: str) -> None:
        """Count a `LeftOut` that belongs to no stream."""


_hookspec = pluggy.HookspecMarker("trackhub")


@_hookspec
def find_in_folder(
    folder: Path, names: list[str], inside: Callable[[Path], bool]
) -> Iterable[FoundRun | LeftOut | Damage] | None:
    """Fires for each folder, from the top down. For a file that the user named, `names` has that file alone.

    Remove from `names` each entry that you read or want skipped. Other sources and the search then leave it alone.
    Before you open any other path, check `inside(path)`. It is false if a link leads out of the searched folder.
    """


@_hookspec
def find_at_uri(uri: str) -> Iterable[FoundRun | LeftOut | Damage] | None:
    """Fires for an argument that is no path on this machine. Yield nothing for a URI that you do not know."""


@_hookspec
def on_import(module: ModuleType, capture: Capture) -> None:
    """Fires once for each module in the source's `captures`, as soon as the captured script has imported it.

    Wrap the module's functions here. Let the SDK do its work first, and then record what it accepted.
    """
