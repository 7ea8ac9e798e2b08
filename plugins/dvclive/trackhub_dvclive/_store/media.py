"""Rich values: a picture per step for DVC's slider, and the data beside it."""

from __future__ import annotations

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

from trackhub import Audio, ConfusionMatrix, Curve, Histogram, Image, Table, Text, Video
from trackhub.plugin import Media, Positions, RunInfo, as_csv, as_image, as_table, write_atomically
from trackhub_dvclive._store import html, svg
from trackhub_dvclive._store.ledger import Gallery, Ledger, media_files, remove
from trackhub_dvclive._store.paths import Paths

_PICTURES = ("png", "jpg", "gif", "svg")
_RECORDINGS = ("wav", "mp3", "flac", "ogg", "m4a", "mp4", "mov", "webm", "mkv", "avi", "ogv")
# Every value has a file of one of these kinds.
_LEADING = (*_PICTURES, *_RECORDINGS, "json")
_SUFFIXES = (*_LEADING, "csv", "html", "txt")
_TOPS = ("plots/images", "media")
_MOST_SAMPLES = 100_000
_MOST_BYTES_WAITING = 8_000_000


def render(value: object) -> dict[str, bytes]:
    """Return a value's files by suffix; none for a kind that this release does not know."""
    if isinstance(value, Image | Audio | Video):
        caption = {"txt": value.caption.encode()} if value.caption else {}
        files = {"jpg" if value.format == "jpeg" else value.format: value.data, **caption}
        if value.format in _RECORDINGS:
            # DVC's page cannot play it, and would otherwise give no sign of it.
            place = f"{type(value).__name__}: the .{value.format} file of this name and step is in media/"
            files["svg"] = svg.text(f"{place}\n{value.caption or ''}")
        return files
    if isinstance(value, Histogram | ConfusionMatrix):
        # DVC has no template for histograms.
        files = {"png": as_image(value).data, "csv": as_csv(as_table(value)).encode()}
        if isinstance(value, ConfusionMatrix) and any(map(any, value.counts)):
            files["json"] = json.dumps({"labels": value.labels, "cells": _cells(value)}).encode()
        return files
    if isinstance(value, Table) and value.images:
        return {"png": as_image(value).data, "csv": as_csv(value).encode(), "html": html.table(value)}
    if isinstance(value, Table):
        return {"svg": svg.table(value), "csv": as_csv(value).encode()}
    if isinstance(value, Text):
        return {"svg": svg.text(value.text), "txt": value.text.encode()}
    if isinstance(value, Curve):
        curve = {"x_label": value.x_label, "y_label": value.y_label, "x": list(value.x), "y": list(value.y)}
        return {"json": json.dumps(curve).encode()}
    return {}


def whole_steps(folder: Path, gallery: Gallery) -> list[int]:
    """Return the step of each value that has all of its files."""
    values: dict[tuple[str, int], set[str]] = {}
    for path in media_files(folder, gallery["stored"]):
        repeat = path.parent.name if path.parent.name.startswith("~") else ""
        values.setdefault((repeat, int(path.stem)), set()).add(path.suffix[1:])
    return [
        step
        for (_, step), found in values.items()
        if found.issuperset(gallery.get("suffixes", ()))
        and (
            found & {"png", "jpg", "gif", *_RECORDINGS}
            or found == {"json"}
            or ("svg" in found and len(found) > 1)
        )
    ]


class MediaWriter:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._folder = ledger.folder
        self._galleries = ledger.contents["media"]
        self._paths = Paths(each["stored"] for each in self._galleries.values())
        # A commit takes time for every name in the ledger, so several values share one.
        self._waiting: dict[str, tuple[Media, dict[str, bytes]]] = {}
        self._bytes_waiting = 0
        self._matched: set[str] = set()

    @property
    def is_full(self) -> bool:
        return self._bytes_waiting > _MOST_BYTES_WAITING

    def holds(self, media: Media) -> bool:
        gallery = self._galleries.get(media.name)
        return gallery is not None and Positions(gallery["positions"]).holds(media.id)

    def new_stem(self, run: RunInfo, media: Media) -> str:
        """Return the path, less top folder and suffix, for a value that comes for the first time."""
        if media.name not in self._galleries:
            stored = self._paths.for_media(run, media.name)
            self._galleries[media.name] = Gallery(stored=stored, positions={}, curve_step=None)
        return self._free_stem(self._galleries[media.name]["stored"], media.step)

    def gap_for(self, media: Media, files: dict[str, bytes]) -> str | None:
        """For a value that comes again, return the stem to restore it to, or None if it is all there."""
        stored = self._galleries[media.name]["stored"]
        # A drawing differs from one machine's fonts to another's, so the data is what identifies a value.
        data = "csv" if "csv" in files else next(suffix for suffix in files if suffix != "svg")
        repeats = {path.name for top in _TOPS for path in (self._folder / top / stored).glob("~*")}
        places = [stored, *(f"{stored}/{name}" for name in sorted(repeats))]
        remains = None
        for stem in (f"{place}/{media.step}" for place in places):
            found = {suffix for suffix in _SUFFIXES if (self._folder / _path(stem, suffix)).is_file()}
            if stem in self._matched or not found or not found <= files.keys():
                continue
            if data not in found:
                remains = remains or stem
            # Git may have changed the line ends.
            elif (self._folder / _path(stem, data)).read_bytes().splitlines() == files[data].splitlines():
                self._matched.add(stem)
                return None if found == files.keys() else stem
        stem = remains or self._free_stem(stored, media.step)
        self._matched.add(stem)
        return stem

    def add(self, media: Media, files: dict[str, bytes], stem: str) -> None:
        self._waiting[stem] = media, files
        self._bytes_waiting += sum(map(len, files.values()))

    def write(self) -> list[Path]:
        """Store the waiting values and return their pictures. They count once the ledger is committed."""
        waiting, self._waiting, self._bytes_waiting = self._waiting, {}, 0
        if not waiting:
            return []
        self._ledger.announce(_path(stem, suffix) for stem, (_, files) in waiting.items() for suffix in files)
        pictures, curves = [], {}
        for stem, (media, files) in waiting.items():
            gallery = self._galleries[media.name]
            usual = gallery.get("suffixes", []) if gallery["positions"] else files
            gallery["suffixes"] = [suffix for suffix in usual if suffix in files]
            for suffix, data in files.items():
                path = self._folder / _path(stem, suffix)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
                self._ledger.unsynced.add(str(path))
                os.utime(path, (media.time, media.time))
                pictures += [path] if suffix in _PICTURES else []
            if "json" in files and media.step >= (gallery["curve_step"] or 0):
                gallery["curve_step"], curves[media.name] = media.step, stem
            Positions(gallery["positions"]).add(media.id)
        for name, stem in curves.items():
            self._plot(self._galleries[name], self._folder / _path(stem, "json"))
        self._ledger.contents["loose"] = []
        return pictures

    def trim(self, step: int, logged_before: float) -> None:
        for gallery in self._galleries.values():
            for path in list(media_files(self._folder, gallery["stored"])):
                if int(path.stem) > step and path.stat().st_mtime <= logged_before:
                    remove(self._folder, path.relative_to(self._folder).as_posix())
            if (gallery["curve_step"] or 0) > step:
                curves = [p for p in media_files(self._folder, gallery["stored"]) if p.suffix == ".json"]
                if curves:
                    self._plot(gallery, max(curves, key=lambda p: (int(p.stem), p.stat().st_mtime)))
                else:
                    plot = f"plots/custom/{gallery['stored']}.json"
                    remove(self._folder, plot)
                    self._ledger.contents["plots"].pop(plot, None)
                    gallery["curve_step"] = None

    def _free_stem(self, stored: str, step: int) -> str:
        # `dvc plots` fails on a folder that mixes numbered images with others, so repeats go a level down.
        repeats = (f"{stored}/~{number}/{step}" for number in itertools.count(2))
        return next(
            stem
            for stem in itertools.chain([f"{stored}/{step}"], repeats)
            if stem not in self._waiting
            and not any((self._folder / _path(stem, suffix)).exists() for suffix in _LEADING)
        )

    def _plot(self, gallery: Gallery, source: Path) -> None:
        value = json.loads(source.read_bytes())
        points, style = _confusion_plot(value) if "cells" in value else _curve_plot(value)
        plot = f"plots/custom/{gallery['stored']}.json"
        (self._folder / plot).parent.mkdir(parents=True, exist_ok=True)
        # A line for each point keeps git's diffs readable.
        write_atomically(
            self._folder / plot, ("[\n" + ",\n".join(map(json.dumps, points)) + "\n]\n").encode()
        )
        self._ledger.contents["plots"][plot] = {**style, "title": gallery["stored"]}
        gallery["curve_step"] = int(source.stem)


def _curve_plot(curve: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    points = [{"x": x, "y": y} for x, y in zip(curve["x"], curve["y"], strict=True)]
    labels = {name: inert(curve[name]) for name in ("x_label", "y_label")}
    # The default template smooths, which rounds off the corners of a ROC curve.
    return points, {"x": "x", "y": "y", "template": "simple", **labels}


def _cells(matrix: ConfusionMatrix) -> list[tuple[int, int, float]]:
    """The true class, the predicted class and the count of each cell that is not zero."""
    rows = enumerate(matrix.counts)
    return [(true, predicted, count) for true, row in rows for predicted, count in enumerate(row) if count]


def _confusion_plot(matrix: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """DVC's template counts a point per sample, and shows each true class's shares. Scaling a class keeps those."""
    labels, cells = list(map(inert, matrix["labels"])), matrix["cells"]
    totals = [0.0] * len(labels)
    for true, _, count in cells:
        totals[true] += count
    is_whole = all(count == int(count) for *_, count in cells)
    is_exact, per_class = is_whole and sum(totals) <= _MOST_SAMPLES, min(1000, _MOST_SAMPLES // len(labels))
    points, sums = [], [0.0] * len(labels)
    for true, predicted, count in cells:
        if not (is_exact or (is_whole and totals[true] <= per_class)):
            count = count / totals[true] * per_class
        # Rounding the running sum keeps a class's total, however thinly it is spread.
        before, sums[true] = sums[true], sums[true] + count
        points += [{"actual": labels[true], "predicted": labels[predicted]}] * (
            round(sums[true]) - round(before)
        )
    return points, {"x": "predicted", "y": "actual", "template": "confusion_normalized"}


def _path(stem: str, suffix: str) -> str:
    return f"{'plots/images' if suffix in _PICTURES else 'media'}/{stem}.{suffix}"


def inert(label: str) -> str:
    """DVC puts labels into a <script> unescaped. A zero-width space keeps them from closing it."""
    return re.sub(r"<(?=[/!]|DVC_)", "<\u200b", label)
