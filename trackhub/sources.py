"""What a source of runs implements and yields. Sources are found in the entry points `trackhub.sources`.

A source is a class without arguments, and marks its hooks with `trackhub.hookimpl`.

For `trackhub import`, it names what it reads in `formats`, a tuple of strings. It only reads: it changes no byte, makes
no file, and unpickles nothing.

For `trackhub run`, it names the modules that it wraps in `captures`, a tuple of strings, and imports none of them
itself. Its entry point has the name of the tracker that those modules write to.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Protocol

import pluggy
from msgspec import Struct

from trackhub._base.files import is_inside
from trackhub._base.yaml_files import read_yaml
from trackhub._contract.data import Input, Status
from trackhub._run.opening.which_run import starts_over

__all__ = [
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
    "StepWas",
    "Stream",
    "Summary",
    "Values",
    "is_inside",
    "read_yaml",
    "starts_over",
]


StepWas = Literal["given", "counted", "missing"]
"""Where a captured step comes from: the script, the SDK's own count of rows, or nowhere, so that it is 0."""


class Values(Struct, frozen=True):
    """Numbers and rich values at one step, as for `run.log()`. `time` is in Unix seconds."""

    step: int
    time: float
    values: Mapping[str, Any]


class Params(Struct, frozen=True):
    """Params, nested or not, laid over the earlier ones."""

    values: Mapping[str, Any]


class Summary(Struct, frozen=True):
    """Final numbers and strings, laid over the earlier ones."""

    values: Mapping[str, Any]


class Axes(Struct, frozen=True):
    """Patterns and their axes, as for `run.define_axis()`, laid over the earlier ones."""

    values: Mapping[str, str]


class File(Struct, frozen=True, kw_only=True):
    """A file or folder, which becomes an artifact. One that comes again with other content is a new version."""

    name: str
    content: Path | bytes | Callable[[Path], object]
    """A function writes the file or folder to the path that it is given. It is called after the run has been read."""
    stamp: str = ""
    """For a function: anything that changes with the content, such as its size. It is called once per stamp."""
    type: str = "file"
    aliases: Sequence[str] = ()
    metadata: Mapping[str, Any] = {}
    step: int | None = None
    time: float | None = None
    replaces: bool = False
    """The SDK keeps one file under this name, so capture too keeps only the newest, in the slot "newest"."""


class Restart(Struct, frozen=True):
    """Training went back: all values so far at steps after `step`, which can be -1, are out of date."""

    step: int
    time: float


class End(Struct, frozen=True):
    """How the run ended, and when. Without one, it finished with its last value."""

    status: Status
    time: float | None = None


class Console(Struct, frozen=True):
    """More of what the run printed. Only import takes it, since a captured run records its own."""

    text: str


class Provenance(Struct, frozen=True):
    """The packages as `name==version`, and the work tree's diff. Only import takes it."""

    packages: Sequence[str]
    diff: str | None = None


class LeftOut(Struct, frozen=True):
    """Something sound that is not carried over. `kind` is a plural, such as "graphs", and the report counts by it."""

    kind: str
    count: int = 1


class Damage(Struct, frozen=True):
    """Something that cannot be read. The message names the file and the cause."""

    message: str


Item = (
    Values | Params | Summary | Axes | File | Input | Restart | End | Console | Provenance | LeftOut | Damage
)


class FoundRun(Struct, frozen=True, kw_only=True):
    """A run that a source has found, and not yet read."""

    key: str
    """The run's id follows from it. It begins with the source's name, and stays when the run moves or grows."""
    former_keys: Sequence[str] = ()
    """The keys under which earlier releases of the source found its values, so that those are not imported again."""
    part: str = ""
    """Tells apart the pieces of one key, such as a resumed run's folders. They are joined in order of `created`."""
    read: Callable[[], Iterable[Item]]
    """Streams the run. When the run has grown, each name's values must come as before, followed by the new ones."""
    format: str
    """One of the source's `formats`."""
    origin: Path | str
    """Where it is: a path or a URI."""
    name: str
    project: str | None = None
    group: str | None = None
    tags: Sequence[str] = ()
    note: str | None = None
    """Becomes the note at the first import, and the artifact `notes.md`, which also gets later changes."""
    parent: "FoundRun | None" = None
    created: float | None = None
    """In Unix seconds. By default, the time of the first value."""
    has_times: bool = True
    """False if the format has no times, so that a file's own time stands in."""
    has_fixed_params: bool = False
    """True if a run keeps its params as it grows. Another value then marks another training that begins alike."""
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

        A point that goes through two SDKs gets the better of its two steps, by `step_was`.
        """

    def add(self, item: Item) -> None:
        """A `File` is copied before this returns. `End` closes the stream, and `Damage` is a warning."""

    def describe(
        self, *, name: str | None = None, tags: Sequence[str] | None = None, note: str | None = None
    ) -> None:
        """Replace what is given."""

    def close(self, status: Status | None = None) -> None:
        """Without a status, an exception that is on its way decides. Later calls add to the same run."""


class Capture(Protocol):
    """What a source records a running script with."""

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
            id: The SDK's id of the run, if no other run anywhere has it. One that comes again continues its run.
            former_id: What earlier releases of the source gave as `id`. Its run is continued if it has this project.
            folder: Where the SDK writes, if it has no such id.
            resumes: Continue the run that last wrote to `folder`.
            name_is_made_up: The script did not choose `name`, so it names only a new run.
            parent: Makes this a child run.
            is_run: Whether the SDK calls it a run, so that two of them are never one. A mere writer becomes part
                of the run that is under way. Otherwise each folder is a run, which all processes share.
            points_elsewhere: Whether the tracker, given these options, would store the run in another place.
            flush: Adds what the source has not yet seen. It is called if the stream is open when the script ends.
        """

    def expect(
        self,
        tracker: str,
        *,
        points_elsewhere: Callable[[Mapping[str, Any]], bool] | None = None,
        flush: Callable[[], object] | None = None,
    ) -> None:
        """Say that the script has opened a writer, if only its first values will tell which run that is.

        The arguments are those of `open()`, but `flush` is always called when the script ends.
        """

    @property
    def is_in_run(self) -> bool:
        """Whether an SDK's run or a framework's training is under way, of which a mere writer would be part."""

    def wrap(self, owner: object, name: str, after: Callable[..., object]) -> None:
        """Have `after(result, *args, **kwargs)` called, guarded, whenever this function or method has returned.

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

    Remove from `names` what you take or pass over: no other source then sees it, and the search stays out of it.
    Open any path that is not in `names` only if `inside(path)`: it is a file or folder, and no link leads it out.
    """


@_hookspec
def find_at_uri(uri: str) -> Iterable[FoundRun | LeftOut | Damage] | None:
    """Fires for an argument that is no path on this machine. Yield nothing unless it is of your kind."""


@_hookspec
def on_import(module: ModuleType, capture: Capture) -> None:
    """Fires once for each module in the source's `captures`, as soon as the captured script has imported it.

    Let the SDK do its work first, and record what it took.
    """
