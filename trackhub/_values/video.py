"""Videos from files and arrays."""

from __future__ import annotations

import io
import re
from itertools import pairwise
from typing import Any, Literal

from trackhub._base.public import public
from trackhub._values.base import Content, Value, refuse_past
from trackhub._values.files import MAX_BYTES, UNFINISHED, caption_text, file_content
from trackhub._values.inputs import as_stacked_array, plain
from trackhub._values.pixels import MAX_FRAMES, MAX_MOVING_PIXELS, channels_last, grid, grid_size, to_bytes

Format = Literal["gif", "mp4", "mov", "webm", "mkv", "avi", "ogv"]

_DEFAULT_FPS = 4.0
# Browsers slow a faster GIF down to 10 frames a second.
_FASTEST_GIF = 50
_LONGEST_SIDE = 65_535
_TOO_BIG = "Scale it down, log a part of it, or pass its file to run.log_artifact()."
# The order matters, since the first signature that matches decides the format.
_SIGNATURES: dict[Format, bytes] = {
    "gif": rb"GIF8[79]a",
    "mov": rb"....ftypqt  ",
    "mp4": rb"....ftyp",
    "webm": rb"\x1a\x45\xdf\xa3.{0,64}webm",
    "mkv": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "ogv": rb"OggS",
}


class VideoContent(Content, frozen=True):
    data: bytes
    format: Format
    fps: float | None
    caption: str | None

    def __post_init__(self) -> None:
        if _identify(self.data) != self.format:
            raise ValueError("its data is not of the format that it states.")
        if self.fps is not None:
            _fps(self.fps)
        refuse_past(MAX_BYTES, len(self.data), "bytes", _TOO_BIG)


@public("trackhub")
class Video(Value):
    """A video from a file, or from frames.

    A GIF, MP4, MOV, WebM, MKV, AVI or Ogg file, given as a path, bytes or a `BytesIO`, is stored as it is and
    plays at its own speed.

    Frames are a list, or an array or tensor of shape (T, H, W), (T, H, W, C) or (T, C, H, W), and are scaled as
    for `Image`. A further axis in front is a batch, and gives a grid. Frames become a looping GIF, which needs no
    ffmpeg. The GIF has 256 colours a frame and no transparency, and plays at `fps`: 4 by default, 50 at most.
    For a long or large clip, pass an MP4 file.
    """

    __content_type__ = VideoContent

    def __init__(self, data: Any, *, fps: float | None = None, caption: str | None = None) -> None:
        self._fill(_convert, data, fps, caption)

    @property
    def _own(self) -> VideoContent:
        content: VideoContent = self._checked()
        return content

    @property
    def data(self) -> bytes:
        """The content of a file in `format`."""
        return self._own.data

    @property
    def format(self) -> Format:
        """The file's suffix: "gif", "mp4", "mov", "webm", "mkv", "avi" or "ogv"."""
        return self._own.format

    @property
    def fps(self) -> float | None:
        """The frames per second. None for a file that was passed without `fps`."""
        return self._own.fps

    @property
    def caption(self) -> str | None:
        return self._own.caption

    def _describe(self) -> str:
        return f"{len(self.data):,} bytes of {self.format}"


def _convert(source: Any, given_fps: Any, caption: Any) -> VideoContent:
    fps = None if given_fps is None else _fps(given_fps)
    data = file_content(source, "a video", _TOO_BIG)
    if data is None:
        fps = min(fps or _DEFAULT_FPS, _FASTEST_GIF)
        data = _gif(_frames(source), fps)
    return VideoContent(data=data, format=_identify(data), fps=fps, caption=caption_text(caption))


def _identify(data: bytes) -> Format:
    for format, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            # An encoder writes an MP4's index and a GIF's last two bytes on closing, so an unfinished file lacks them.
            end = {"gif": b"\0;", "mp4": b"moov", "mov": b"moov"}.get(format, b"")
            if data.rfind(end, -1024 if format == "gif" else 0) < 0:
                raise ValueError(f"its {format.upper()} data is cut short. {UNFINISHED}")
            return format
    raise ValueError(
        "its file is no GIF, MP4, MOV, WebM, MKV, AVI or Ogg. Save it as one, or pass the frames."
    )


def _fps(given: Any) -> float:
    fps = plain(given)
    if not isinstance(fps, (int, float)) or not 0.01 <= fps <= 100_000:
        raise ValueError(f"fps is {given!r:.40}. Pass the frames per second, such as 30.")
    return float(fps)


def _frames(source: Any) -> Any:
    """Return the frames as a `uint8` array of shape (T, H, W, C)."""
    if isinstance(source, (list, tuple)):
        refuse_past(MAX_FRAMES, len(source), "frames", _TOO_BIG)
    array = as_stacked_array(source)
    if array is None:
        raise ValueError(
            f"its input is of type {type(source).__name__}. Pass a path, an array, a tensor or a list of frames."
        )
    videos = array[..., None] if array.ndim == 3 else channels_last(array) if array.ndim in (4, 5) else None
    if videos is None or not videos.size:
        raise ValueError(
            f"its array has shape {array.shape}. Pass frames as (T, H, W), (T, H, W, C) or (T, C, H, W), "
            "with 1, 3 or 4 channels."
        )
    videos = videos if videos.ndim == 5 else videos[None]
    count, frames, height, width, _ = videos.shape
    width, height = grid_size(count, width, height)
    refuse_past(MAX_FRAMES, frames, "frames", _TOO_BIG)
    refuse_past(MAX_MOVING_PIXELS, frames * width * height, "pixels in all its frames", _TOO_BIG)
    refuse_past(_LONGEST_SIDE, max(width, height), "pixels on a side", _TOO_BIG)
    return grid(to_bytes(videos[..., :3]))


def _gif(frames: Any, fps: float) -> bytes:
    from PIL import Image as Pillow

    pictures = (
        Pillow.fromarray(frame[..., 0])
        if frame.shape[2] == 1
        else Pillow.fromarray(frame).quantize(method=Pillow.Quantize.FASTOCTREE)
        for frame in frames
    )
    # A GIF counts in hundredths of a second. Round each frame's start, not its length, so errors do not add up.
    starts = [10 * int(100 * index / fps + 0.5) for index in range(len(frames) + 1)]
    lengths = [end - start for start, end in pairwise(starts)]
    buffer = io.BytesIO()
    next(pictures).save(
        buffer,
        "GIF",
        save_all=True,
        append_images=pictures,
        duration=lengths if len(set(lengths)) > 1 else lengths[0],
        loop=0,
        optimize=False,
    )
    return buffer.getvalue()
