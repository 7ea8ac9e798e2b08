"""DVCLive's TSV files as points. No file stays open, since a run can have thousands."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trackhub.sources import Damage

LONGEST_LINE = 100_000
_CHUNK = 8192


class Point(NamedTuple):
    step: int
    time: float | None
    name: str
    value: float | str


def has_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(20).startswith((b"step\t", b"timestamp\tstep", b"step\n", b"step\r"))


def points(path: Path, name: str, size: float = math.inf) -> Iterator[Point | Damage]:
    """Read the first `size` bytes. `name` is the file's path below the folder of series, without its suffix."""
    columns: list[str] | None = None
    in_text = False
    number = 0
    try:
        for number, line in enumerate(_lines(path, size), 1):
            if len(line) > LONGEST_LINE:
                yield Damage(f"{path}, line {number}: it is longer than {LONGEST_LINE:,} bytes.")
                continue
            if not line.endswith(b"\n"):
                yield Damage(f"{path}, line {number}: it is cut short.")
                continue
            text = line.decode(errors="replace").rstrip("\r\n")
            if columns is None:
                columns = text.removeprefix("\ufeff").split("\t")
                if "step" not in columns:
                    yield Damage(f"{path}, line 1: it is no header of DVCLive's.")
                # Before 1.0, a file's name lost what followed a dot in the series' name.
                if (last := columns[-1].rpartition("/")[2]).startswith(f"{path.stem}."):
                    name += last.removeprefix(path.stem)
                continue
            try:
                point = decode(text, name, columns, number - 2)
            except ValueError:
                # A logged string can span lines, between quotes.
                if text and not in_text:
                    yield Damage(f"{path}, line {number}: it is no step and value.")
                in_text = in_text and not text.count('"') % 2
            else:
                in_text = isinstance(point.value, str) and bool(text.count('"') % 2)
                yield point
    except OSError as error:
        yield Damage(f"{path} cannot be read: {error.strerror}")
    else:
        if not number:
            yield Damage(f"{path} is empty.")


def decode(line: str, name: str, columns: list[str], index: int) -> Point:
    """Rows go by their own width, since a resumed run can add or drop the timestamp below the same header."""
    cells = line.partition('"')[0].split("\t")
    if '"' in line:
        cells[-1] = line[line.index('"') :]
    # A series with the name of a column overwrites that column.
    base = name.rpartition("/")[2]
    if base == "step" and columns.count("step") == 1:
        cells.insert(-1, str(index))
    elif base == "timestamp" and columns == ["timestamp", "step"]:
        cells.reverse()
    *stamp, step, value = cells
    if len(stamp) > 1 or not value:
        raise ValueError(line)
    return Point(int(step), int(stamp[0][:20]) / 1000 if stamp else None, name, value_of(value))


def value_of(text: str) -> float | str:
    if text in ("True", "False"):
        return int(text == "True")
    try:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:
        return text


def _lines(path: Path, size: float) -> Iterator[bytes]:
    """Only the start of a line that is too long is kept."""
    offset, rest = 0, b""
    while True:
        with path.open("rb") as file:
            file.seek(offset)
            chunk = file.read(int(min(_CHUNK, size - offset)))
        if not chunk:
            break
        offset += len(chunk)
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line + b"\n" for line in lines)
        rest = rest[: LONGEST_LINE + 1]
    if rest:
        yield rest
