"""The console, the traceback, the packages and the diff, for a tracker that keeps them as files."""

import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct

from trackhub._base.public import public
from trackhub._contract.info import RunInfo


@public("trackhub.plugin")
class TextFiles(Struct, frozen=True, kw_only=True):
    """Turns what `on_console`, `on_error` and `on_provenance` get into files, and the files into a `ReadBack`.

    The fields are the files' names. Each `for_` method returns the content by name, and the tracker stores it.
    Empty content means that there is no such file.
    """

    console: str = "console.log"
    error: str = "error.txt"
    packages: str = "packages.txt"
    diff: str = "diff.patch"
    console_suffix: Callable[[float], str] = "-{:.3f}".format
    """Marks a console that began on another machine, given `since`. A later one must sort last."""

    def for_console(self, run: RunInfo, text: str, since: float) -> dict[str, bytes]:
        """A machine that lacks the earlier attempts' journal gets a file of its own, so as not to overwrite theirs."""
        stem, extension = posixpath.splitext(self.console)
        suffix = "" if since == run.created else self.console_suffix(since)
        return {stem + suffix + extension: _encoded(text)}

    def for_error(self, traceback: str) -> dict[str, bytes]:
        return {self.error: _encoded(traceback)}

    def for_provenance(self, packages: Sequence[str], diff: str | None) -> dict[str, bytes]:
        lines = "".join(f"{package}\n" for package in packages)
        return {self.packages: _encoded(lines), self.diff: _encoded(diff or "")}

    def read_back(self, paths: Iterable[str], read: Callable[[str], bytes]) -> dict[str, Any]:
        """Return `ReadBack`'s `console`, `error` and `packages`, from the paths that the tracker holds.

        A tracker may put each attempt's files in a folder of its own. The folder that sorts last then counts.
        """
        ordered = sorted(paths, key=lambda path: posixpath.splitext(path)[0])

        def text(path: str) -> str:
            return read(path).decode(errors="replace")

        def newest(name: str) -> str:
            return next((text(path) for path in reversed(ordered) if f"/{path}".endswith(f"/{name}")), "")

        stem, extension = posixpath.splitext(self.console)
        is_console = re.compile(rf"(^|/){re.escape(stem)}[^/]*{re.escape(extension)}$").search
        return {
            "console": "".join(map(text, filter(is_console, ordered))),
            "error": newest(self.error),
            "packages": newest(self.packages).splitlines(),
        }


@public("trackhub.plugin")
def error_message(traceback: str) -> str:
    """Return the end of a traceback: the exception and its message, which can have several lines."""
    # The members of an exception group stand behind a bar, and between rules.
    plain = re.sub(r"(?m)^ +(\| ?|\+-.*\n?)", "", traceback)
    return re.split(r'(?m)^  File ".*\n(?:  .*\n)*', plain)[-1].strip() or traceback


def _encoded(text: str) -> bytes:
    # A program can print a file name that is not valid Unicode.
    return text.encode(errors="backslashreplace")
