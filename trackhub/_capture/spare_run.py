"""A temporary journal for values whose run is not known yet. It is deleted later, unless the script is killed."""

from __future__ import annotations

import shutil

from trackhub._base.messages import WarnOnce
from trackhub._journal.records import Kind
from trackhub._run.opening.open_run import Opening
from trackhub._run.opening.request import Request
from trackhub._run.parts import Parts, Setup
from trackhub._run.ranks import detect_rank
from trackhub._setup.discovery import Installed
from trackhub._setup.settings import Settings
from trackhub._values.params import plain_params
from trackhub.sources import Item, Params, Summary, Values


class SpareRun:
    """The `trackhub.sources.SpareRun` that sources get."""

    def __init__(self, settings: Settings) -> None:
        rank = detect_rank(lambda _: None) if settings.rank is None else settings.rank
        records = not (rank or settings.disabled)
        setup = Setup(
            root=settings.dir, rank=rank, records=records, strict=False, timeout=0, trackers=[], context=None
        )
        request = Request(settings, None, None)
        self._parts: Parts = Opening(setup, request, [], Installed(rescan=False), WarnOnce()).parts

    def add(self, item: Item) -> None:
        parts = self._parts
        if isinstance(item, Values):
            parts.timeline.log(item.values, item.step, item.time)
        elif isinstance(item, Params):
            parts.recorder.emit(Kind.PARAMS, plain_params(item.values, parts.warn))
        elif isinstance(item, Summary):
            parts.timeline.summarise(item.values)

    def discard(self) -> None:
        recorder = self._parts.recorder
        if recorder.folder and recorder.is_owner:
            recorder.close("killed")
            shutil.rmtree(recorder.folder.path, ignore_errors=True)
