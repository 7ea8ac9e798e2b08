"""Two sound trackers, and subclasses that each have one bug for the conformance suite to find."""

import math
import pickle
import re
import struct
import sys
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from trackhub import Image, SetupError, hookimpl
from trackhub.plugin import (
    Attempts,
    Destination,
    Positions,
    ReadBack,
    digest,
    flatten,
    rank_version,
    write_atomically,
)


def load(run):
    empty = {"points": [], "params": {}, "summary": {}, "media": {}, "artifacts": {}, "status": None}
    empty |= {"positions": {}, "attempts": {}, "bookmark": None}
    path = Path(f"{run.id}.pickle")
    return pickle.loads(path.read_bytes()) if path.exists() else SimpleNamespace(**empty)


def save(run, stored):
    write_atomically(Path(f"{run.id}.pickle"), pickle.dumps(stored))


class Readable:
    limits = frozenset()
    kinds = None

    @hookimpl
    def on_read_back(self, run):
        stored, series = load(run), defaultdict(list)
        for name, step, value, _ in stored.points:
            series[name].append((step, value))
        fields = {
            "series": series,
            "latest_time": max((time for *_, time in stored.points), default=None),
            "params": stored.params,
            "summary": stored.summary,
            "status": stored.status,
            "artifacts": {key: found for key, (_, found) in stored.artifacts.items()},
        }
        return ReadBack(**fields | self.more(stored), limits=self.limits, kinds=self.kinds)

    def more(self, stored):
        return {}


class Sound(Readable):
    """Takes each record in a hook of its own."""

    @hookimpl
    def on_open(self, run):
        self.stored = self.find(run)
        self.positions = Positions(self.stored.positions)
        self.attempts = Attempts(run, self.stored.attempts)

    def find(self, run):
        return load(run)

    @hookimpl
    def on_scalars(self, rows):
        for row in filter(self.is_new, rows):
            for name, value in row.values.items():
                self.keep(row, name, value)

    def is_new(self, row):
        return self.positions.add(row) and not self.attempts.is_rewound(row.step)

    def keep(self, row, name, value):
        self.stored.points.append((name, row.step, value, row.time))

    @hookimpl
    def on_rewind(self, step, time):
        if (until := self.attempts.rewind(step, time)) is not None:
            self.stored.points = [each for each in self.stored.points if each[1] <= step or each[3] > until]

    @hookimpl
    def on_params(self, params):
        self.stored.params = self.attempts.merge(self.stored.params, flatten(params))

    @hookimpl
    def on_summary(self, summary):
        self.stored.summary = self.attempts.merge(self.stored.summary, summary)

    @hookimpl
    def on_artifact(self, artifact):
        older = self.stored.artifacts.get(key := (artifact.name, artifact.slot))
        if rank_version(artifact, [(older[0], ())] if older else []).is_newest:
            self.stored.artifacts[key] = artifact.order, digest(artifact.path)

    @hookimpl
    def on_run_end(self, status):
        if not self.attempts.is_late:
            self.stored.status = status

    @hookimpl
    def on_flush(self, run):
        save(run, self.stored)

    @hookimpl
    def on_promote(self, run, artifact, model):
        stored = load(run)
        if (artifact.name, artifact.slot) not in stored.artifacts:
            self.refuse(run, stored, model)
        versions = vars(stored).setdefault(model, [])
        if artifact.id not in versions:
            versions.append(artifact.id)
        save(run, stored)
        return f"{model} v{versions.index(artifact.id) + 1}"

    def refuse(self, run, stored, model):
        raise SetupError("The tracker lacks it.")


class SoundBatches(Readable):
    kinds = frozenset({"scalars", "params", "summary", "status"})

    @hookimpl
    def on_read_bookmark(self, run):
        return load(run).bookmark

    @hookimpl
    def on_batch(self, run, batch):
        stored = load(run)
        if batch.rewind:
            self.rewind(stored, *batch.rewind)
        for row in batch.rows:
            stored.points += [(name, row.step, value, row.time) for name, value in row.values.items()]
        stored.params |= batch.params
        stored.summary |= batch.summary
        stored.status = batch.status or stored.status
        self.commit(run, stored, batch.bookmark)

    def rewind(self, stored, step, until):
        stored.points = [each for each in stored.points if each[1] <= step or each[3] > until]

    def commit(self, run, stored, bookmark):
        stored.bookmark = bookmark
        save(run, stored)


class ImagesOnly:
    kinds = frozenset({"image"})

    @hookimpl
    def on_media(self, run, media):
        if isinstance(media.value, Image):
            stored = load(run)
            stored.media[media.id] = media.name, media.step
            save(run, stored)

    @hookimpl
    def on_read_back(self, run):
        return ReadBack(media=list(load(run).media.values()), kinds=self.kinds)


class BookmarkAfterThePoints(SoundBatches):
    def commit(self, run, stored, bookmark):
        save(run, stored)
        super().commit(run, stored, bookmark)


class BookmarkBeforeThePoints(SoundBatches):
    def commit(self, run, stored, bookmark):
        super().commit(run, load(run), bookmark)
        super().commit(run, stored, bookmark)


class ForgetsTheBookmark(SoundBatches):
    @hookimpl
    def on_read_bookmark(self):
        return None


class IgnoresTheBatchsRewind(SoundBatches):
    def rewind(self, stored, step, until):
        pass


class Repeats(Sound):
    def is_new(self, row):
        return True


class TrustsItsState(Sound):
    @hookimpl
    def on_open(self, run):
        super().on_open(run)
        self.positions = Positions(run.state)


class StartsAfresh(Sound):
    def find(self, run):
        Path(f"{run.id}.pickle").unlink(missing_ok=True)
        return load(run)


class RewindsEachTime(Sound):
    """It knows its rows by their ids, and a rewind that comes again deletes the rows after it."""

    @hookimpl
    def on_rewind(self, step):
        self.stored.points = [each for each in self.stored.points if each[1] <= step]


class KeepsRowsByIdAlone(Sound):
    """A rewind deletes a row's id with the row, so the row counts as new when it comes again."""

    def is_new(self, row):
        return all(time != row.time for *_, time in self.stored.points)


class MergesNames(Sound):
    def keep(self, row, name, value):
        super().keep(row, re.sub("[@#]", "_", name), value)


class Escapes(Sound):
    @hookimpl
    def on_configure(self):
        return Destination(location=str(Path.cwd()))

    def keep(self, row, name, value):
        if name == "../escaped":
            Path(name).touch()


class ChokesOnNan(Sound):
    def keep(self, row, name, value):
        super().keep(row, name, int(value))


class DropsLateSteps(Sound):
    def keep(self, row, name, value):
        if all(each[1] <= row.step for each in self.stored.points):
            super().keep(row, name, value)


class TakesOneRow(Sound):
    @hookimpl
    def on_scalars(self, rows):
        super().on_scalars(rows[:1])


class Rounds(Sound):
    def keep(self, row, name, value):
        super().keep(row, name, struct.unpack("f", struct.pack("f", value))[0])


class ClipsInfinity(Sound):
    def keep(self, row, name, value):
        super().keep(row, name, math.copysign(sys.float_info.max, value) if math.isinf(value) else value)


class OnePerStep(Sound):
    def keep(self, row, name, value):
        self.stored.points = [each for each in self.stored.points if each[:2] != (name, row.step)]
        super().keep(row, name, value)


class ADayOff(Sound):
    def keep(self, row, name, value):
        self.stored.points.append((name, row.step, value, row.time + 86400))


class StampsOnArrival(Sound):
    def keep(self, row, name, value):
        self.stored.points.append((name, row.step, value, time.time()))


class TellsNoTime(Sound):
    def more(self, stored):
        return {"latest_time": None}


class IgnoresRewind(Sound):
    on_rewind = None


class StoresNoStatus(Sound):
    on_run_end = None


class NeverKilled(Sound):
    @hookimpl
    def on_run_end(self, status):
        super().on_run_end("failed" if status == "killed" else status)


class LateStatusWins(Sound):
    @hookimpl
    def on_run_end(self, status):
        self.stored.status = status


class LateParamsWin(Sound):
    @hookimpl
    def on_params(self, params):
        self.stored.params |= flatten(params)


class LateSummaryWins(Sound):
    @hookimpl
    def on_summary(self, summary):
        self.stored.summary |= summary


class LateCheckpointWins(Sound):
    @hookimpl
    def on_artifact(self, artifact):
        self.stored.artifacts[artifact.name, artifact.slot] = artifact.order, digest(artifact.path)


class LateRowsComeBack(Sound):
    def is_new(self, row):
        return self.positions.add(row)


class PlotsTheSummary(Sound):
    @hookimpl
    def on_summary(self, summary, step, time):
        self.stored.points.append(("val/acc", step, summary["val/acc"], time))


class ForgetsParams(Sound):
    @hookimpl
    def on_params(self, params):
        self.stored.params = flatten(params)


class KeepsTheFirstVersion(Sound):
    @hookimpl
    def on_artifact(self, artifact):
        if (artifact.name, artifact.slot) not in self.stored.artifacts:
            super().on_artifact(artifact)


class CannotBeRead(Sound):
    on_read_back = None


class CannotTell(Sound):
    def more(self, stored):
        return {"params": None}


class RepeatsTheConsole(Sound):
    @hookimpl
    def on_console(self, new):
        self.stored.console = getattr(self.stored, "console", "") + new

    def more(self, stored):
        return {"console": stored.console}


class DropsTheNote(Sound):
    @hookimpl
    def on_edit(self, note):
        self.stored.note = note or ""

    def more(self, stored):
        return {"note": stored.note}


class KeepsTheFirstAxes(Sound):
    @hookimpl
    def on_axes(self, axes):
        vars(self.stored).setdefault("axes", dict(axes))

    def more(self, stored):
        return {"axes": stored.axes}


class KeepsTheFirstTable(Sound):
    @hookimpl
    def on_table(self, path):
        vars(self.stored).setdefault("tables", {path.name: digest(path)})

    def more(self, stored):
        return {"tables": stored.tables}


class RepeatsInputs(Sound):
    @hookimpl
    def on_input(self, input):
        vars(self.stored).setdefault("inputs", []).append((input.name, input.digest))

    def more(self, stored):
        return {"inputs": stored.inputs}


class FetchesTheLast(Sound):
    @hookimpl
    def on_fetch(self, path):
        return bool(path.write_text("weights 2", encoding="utf-8"))


class PromotesAnew(Sound):
    @hookimpl
    def on_promote(self, model):
        with Path("registry").open("a", encoding="utf-8") as registry:
            registry.write(".")
            return f"{model} v{registry.tell()}"


class PromotesAnything(Sound):
    def refuse(self, run, stored, model):
        pass


class RefusesTooLate(Sound):
    def refuse(self, run, stored, model):
        setattr(stored, model, ["a version without files"])
        save(run, stored)
        super().refuse(run, stored, model)


class HasNoRegistry(Sound):
    @hookimpl
    def on_promote(self):
        return None
