"""Rich values, as the files that MLflow's page looks for.

`log_image` names its files at random and `log_table` appends, so both would duplicate a value that is
delivered again. Here each file is named after its record.
"""

from __future__ import annotations

import io
import itertools
import json
import math
import posixpath
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import trackhub
from trackhub.plugin import Media, NameMap, as_csv, as_image, as_table, digest
from trackhub_mlflow._format import decoder, names, tags
from trackhub_mlflow._store.files import Entry, Files
from trackhub_mlflow._store.run import StoredRun

_LOGGED_IMAGES = "mlflow.loggedImages"
_PREVIEW = "+compressed.webp"
_PREVIEW_PIXELS = 640
_PREVIEW_FRAMES = 100
_STEP_AND_TIME = re.compile(r"step\+(-?\d+)\+timestamp\+(\d+)\+")
_WHOLE_TABLE = re.compile(r"tables/(.+?)(?:\.(\d+))?\.csv")
_FILE = re.compile(rf"\w+/([^/+]+)[/+]{_STEP_AND_TIME.pattern}[0-9a-f]{{10}}\.(\w+)")


class Stored(NamedTuple):
    name: str
    step: int
    milliseconds: int


def has_any(run_tags: Mapping[str, str]) -> bool:
    return any(tag in run_tags for tag in (_LOGGED_IMAGES, names.TABLES, tags.HAS_MEDIA))


def stored(files: Files) -> Iterator[Stored]:
    for folder in ("images", "tables", "text", "audio", "video"):
        paths = files.below(folder)
        for found in filter(None, map(_FILE.fullmatch, paths)):
            if found[4] != "png" or found[0].removesuffix(".png") + _PREVIEW in paths:
                yield Stored(found[1].replace("~", "/"), int(found[2]), int(found[3]))


def table_digests(files: Files) -> dict[str, str]:
    """Return the digest of each growing table's file."""
    with tempfile.TemporaryDirectory() as scratch:
        return {
            name: digest(files.fetch(path, entry, Path(scratch, name)))
            for name, (_, path, entry) in _newest_tables(files).items()
        }


def _newest_tables(files: Files) -> dict[str, tuple[int, str, Entry]]:
    """A store that replaces no file has `<name>.csv`, then `<name>.2.csv` and so on."""
    newest: dict[str, tuple[int, str, Entry]] = {}
    for path, entry in files.entries("tables").items():
        if not entry.is_folder and (found := _WHOLE_TABLE.fullmatch(path)):
            name, version = f"{found[1]}.csv", (int(found[2] or 1), path, entry)
            newest[name] = max(version, newest.get(name, version))
    return newest


def note_outdated(run: StoredRun, step: int, time: float) -> None:
    """Tag the run as rewound if it has rich values after `step` from before `time`."""
    run.refresh()
    values = stored(run.files) if has_any(run.tags) else ()
    if any(each.step > step and each.milliseconds < names.milliseconds(time) for each in values):
        run.note_outdated(step)


class MediaFiles:
    """The file by which a value is counted goes last, so that a value that is listed is whole."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._put = run.files.put
        # Step, time and record share the 255 bytes of a file's name.
        self._key = NameMap(run.info, _repair, max_bytes=150)
        # The page leaves a column empty if its name has a dot.
        self._column = NameMap(run.info, lambda name: name.replace(".", "_"))

    def log(self, media: Media) -> None:
        value = media.value
        self._run.note_step(media.step)
        if isinstance(value, trackhub.Image | trackhub.Audio | trackhub.Video) and value.caption:
            self._put(value.caption.encode(), self._path("captions", media, "txt"))
        if isinstance(value, trackhub.Image):
            self._log_image(media, *_png_and_preview(value))
        elif isinstance(value, trackhub.Audio | trackhub.Video):
            folder = "audio" if isinstance(value, trackhub.Audio) else "video"
            self._put(value.data, self._path(folder, media, value.format))
            self._run.set_tags({tags.HAS_MEDIA: "true"})
        elif isinstance(value, trackhub.Histogram | trackhub.ConfusionMatrix | trackhub.Curve):
            self._put(as_csv(as_table(value)).encode(), self._path("charts", media, "csv"))
            # Browsers go by a picture's content, and a chart is as small as its preview would be.
            drawn = as_image(value).data
            self._log_image(media, drawn, drawn)
        elif isinstance(value, trackhub.Table):
            self._log_table(media, value)
        elif isinstance(value, trackhub.Text):
            self._put(value.text.encode(), self._path("text", media, "txt"))
            self._run.set_tags({tags.HAS_MEDIA: "true"})

    def log_whole_table(self, path: Path) -> None:
        files, name = self._run.files, path.name
        if not files.can_replace and (newest := _newest_tables(files).get(name)):
            name = f"{path.stem}.{newest[0] + 1}.csv"
        files.put_files({f"tables/{name}": path}, share=False, replacing=True)

    def _name(self, media: Media) -> str:
        return self._key(media.name).replace("/", "~")

    def _path(self, folder: str, media: Media, suffix: str) -> str:
        return f"{folder}/{self._name(media)}/{_stamp(media, digits=8)}.{suffix}"

    def _log_image(self, media: Media, full: bytes, preview: bytes) -> None:
        stem = f"images/{self._name(media)}+{_stamp(media)}"
        self._put(preview, stem + _PREVIEW)
        self._put(full, f"{stem}.png")
        self._run.set_tags({_LOGGED_IMAGES: "True"})

    def _log_table(self, media: Media, table: trackhub.Table) -> None:
        path = self._path("tables", media, "json")
        # A browser cannot parse NaN or Infinity.
        rows: list[list[object]] = [
            [str(cell) if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in row]
            for row in table.rows
        ]
        images = table.images
        counts = Counter(column for _, column in images)
        for (row, column), image in images.items():
            file = self._path("table_images", media, f"{row}-{column}.{image.format}")
            self._put(image.data, file)
            cell = {"type": "image", "filepath": file, "compressed_filepath": file}
            # The page shows images only in a column that has nothing else.
            caption = {"caption": image.caption} if image.caption else {}
            rows[row][column] = (
                cell | caption if counts[column] == len(rows) else f"{rows[row][column]} {file}"
            )
        self._put(
            json.dumps({"columns": list(map(self._column, table.columns)), "data": rows}).encode(), path
        )
        self._run.refresh()
        listed = decoder.listed_tables(self._run.tags)
        if (entry := {"path": path, "type": "table"}) not in listed:
            listed.append(entry)
        while (length := len(json.dumps(listed))) > self._run.tag_length(length):
            listed.remove(_least_needed(listed))
        self._run.set_tags({names.TABLES: json.dumps(listed)})


def _least_needed(listed: list[dict[str, str]]) -> dict[str, str]:
    """Return the oldest of our tables, sparing each name's newest while there are others."""
    ours = [entry for entry in listed if _STEP_AND_TIME.search(entry["path"])]
    newest = {posixpath.dirname(entry["path"]): entry for entry in ours}
    return next((entry for entry in ours if entry not in newest.values()), (ours or listed)[0])


def _stamp(media: Media, digits: int = 1) -> str:
    time, record = names.milliseconds(media.time), names.short_hash(media.id)
    return f"step+{media.step:0{digits}}+timestamp+{time}+{record}"


def _repair(name: str) -> str:
    """The page splits a file's name at "+" or "%", and reads "~" and "#" as "/"."""
    return names.repair_key(name.replace(":", "_"))


def _png_and_preview(image: trackhub.Image) -> tuple[bytes, bytes]:
    """The page shows a WebP in its charts, opens a PNG on a click, and knows no other format."""
    import PIL.Image
    import PIL.ImageSequence

    full, preview = io.BytesIO(), io.BytesIO()
    with PIL.Image.open(io.BytesIO(image.data)) as opened:
        mode = "RGBA" if opened.has_transparency_data else "RGB"
        if image.format != "png":
            opened.convert(mode).save(full, "PNG")
        scale = _PREVIEW_PIXELS / max(opened.size)
        # A browser would blur a small image, such as an 8x8 digit, when it enlarges it.
        enlarge = scale >= 2
        size = max(1, round(opened.width * scale)), max(1, round(opened.height * scale))
        resampling = PIL.Image.Resampling.NEAREST if enlarge else PIL.Image.Resampling.LANCZOS
        frames, durations = [], []
        for frame in itertools.islice(PIL.ImageSequence.Iterator(opened), _PREVIEW_FRAMES):
            picture = frame.convert(mode)
            frames.append(picture.resize(size, resampling) if enlarge or scale < 1 else picture)
            durations.append(round(frame.info.get("duration", 0)))
    moving = {"save_all": True, "append_images": frames[1:], "duration": durations} if frames[1:] else {}
    frames[0].save(preview, "WEBP", lossless=enlarge, quality=90, method=0, **moving)
    return full.getvalue() or image.data, preview.getvalue()
