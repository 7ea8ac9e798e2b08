"""A run in a notebook: how it is shown, and how it ends when a cell leaves it open."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trackhub._base.messages import describe, say, warn
from trackhub._base.secrets import mask_location
from trackhub._contract.data import Status
from trackhub._contract.info import RunInfo
from trackhub._journal.status import status_after
from trackhub._run.context.run_context import traceback_of
from trackhub._run.parts import Parts

_open: dict[Path, _Cells] = {}


class _Cells:
    """Follows the cells in which one run starts or trains."""

    def __init__(self, shell: Any, parts: Parts, finish: Callable[[Status], object]) -> None:
        self.finish = finish
        self.ending: Status | None = None
        """How the last such cell ended, or None while the first is still running."""
        self.traceback: str | None = None
        self.parts = parts
        self._events = shell.events
        self._position: object = None
        self._events.register("post_run_cell", self._after_cell)

    def stop(self) -> None:
        self._events.unregister("post_run_cell", self._after_cell)

    def _after_cell(self, result: Any) -> None:
        clock = self.parts.recorder.clock
        if (position := (clock.step, clock.epochs_begun)) != self._position:
            error = getattr(result, "error_in_exec", None)
            self._position, self.ending, self.traceback = position, status_after(error), traceback_of(error)


def watch(parts: Parts, finish: Callable[[Status], object]) -> None:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if parts.recorder.folder and get_shell and (shell := get_shell()):
        _open[parts.dir] = _Cells(shell, parts, finish)


def forget(parts: Parts) -> None:
    if (cells := _open.get(parts.dir)) and cells.parts is parts:
        _open.pop(parts.dir).stop()


def status_at_exit(parts: Parts, status: Status) -> Status:
    """The run is "killed" if its last cell was interrupted. An error does not count: it may follow the training."""
    cells = _open.get(parts.dir)
    return "killed" if status == "finished" and cells and cells.ending == "killed" else status


def traceback_in_cell(parts: Parts) -> str | None:
    """Return the traceback of the last cell in which the run started or trained."""
    cells = _open.get(parts.dir)
    return cells.traceback if cells and cells.parts is parts else None


def finish_left_open(run_dir: Path) -> None:
    """End the attempt that an earlier cell left open, so that the cell can be run again."""
    cells = _open.get(run_dir)
    if cells and cells.ending and cells.parts.recorder.is_owner:
        say(f"an earlier cell left {run_dir.name} open, and that attempt ends as {cells.ending}")
        try:
            cells.finish(cells.ending)
        except Exception as error:
            warn(f"Finishing the earlier attempt failed ({describe(error)}).")


def as_html(run: RunInfo, links: Mapping[str, str]) -> str:
    import html

    items = []
    for name, link in links.items():
        shown = html.escape(mask_location(link))
        is_url = link.startswith(("http://", "https://"))
        items.append(
            f"<li>{name}: " + (f'<a href="{shown}">{shown}</a>' if is_url else f"<code>{shown}</code>")
        )
    return f"<b>{html.escape(run.project)} / {html.escape(run.name)}</b> ({run.id})<ul>{''.join(items)}</ul>"
