"""Sound from files and arrays."""

from __future__ import annotations

import io
import re
import wave
from typing import Any, Literal

from trackhub._base.public import public
from trackhub._values.base import Content, Value, refuse_past
from trackhub._values.files import MAX_BYTES, caption_text, file_content
from trackhub._values.inputs import as_stacked_array, plain

Format = Literal["wav", "mp3", "flac", "ogg", "m4a"]

MAX_SAMPLES = 100_000_000
_MAX_CHANNELS = 8
_MAX_RATE = 10_000_000
_TOO_BIG = "Log a part of it, or pass its file to run.log_artifact()."
_SIGNATURES: dict[Format, bytes] = {
    "wav": rb"RIFF....WAVE",
    "mp3": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "m4a": rb"....ftyp",
}


class AudioContent(Content, frozen=True):
    data: bytes
    format: Format
    sample_rate: int | None
    caption: str | None

    def __post_init__(self) -> None:
        if _identify(self.data) != self.format:
            raise ValueError("its data is not of the format that it states.")
        if self.sample_rate is not None:
            _rate(self.sample_rate)
        refuse_past(MAX_BYTES, len(self.data), "bytes", _TOO_BIG)


@public("trackhub")
class Audio(Value):
    """A sound from a file, or from an array or tensor of samples.

    A WAV, MP3, FLAC, Ogg or M4A file, given as a path, bytes or a `BytesIO`, is stored as it is.

    Samples have the shape (samples,), (samples, channels) or (channels, samples). They need `sample_rate`, and
    become a 16-bit WAV. Full volume is 1 for floats and 32,767 for integers; `uint8` is centred on 128. A louder
    sound is turned down, not clipped. NaN is silence.
    """

    __content_type__ = AudioContent

    def __init__(self, data: Any, *, sample_rate: int | None = None, caption: str | None = None) -> None:
        self._fill(_convert, data, sample_rate, caption)

    @property
    def _own(self) -> AudioContent:
        content: AudioContent = self._checked()
        return content

    @property
    def data(self) -> bytes:
        """The content of a file in `format`."""
        return self._own.data

    @property
    def format(self) -> Format:
        """The file's suffix: "wav", "mp3", "flac", "ogg" or "m4a"."""
        return self._own.format

    @property
    def sample_rate(self) -> int | None:
        """The samples per second: from the header of a WAV file, otherwise the `sample_rate` that was passed."""
        return self._own.sample_rate

    @property
    def caption(self) -> str | None:
        return self._own.caption

    def _describe(self) -> str:
        return f"{len(self.data):,} bytes of {self.format}"


def _convert(source: Any, sample_rate: Any, caption: Any) -> AudioContent:
    rate = None if sample_rate is None else _rate(sample_rate)
    data = file_content(source, "a sound file", _TOO_BIG)
    if data is None:
        data = _wav(_channels_last(source), rate)
    format = _identify(data)
    if format == "wav":
        rate = _rate_of_wav(data)
    return AudioContent(data=data, format=format, sample_rate=rate, caption=caption_text(caption))


def _identify(data: bytes) -> Format:
    for format, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return format
    raise ValueError("its file is no WAV, MP3, FLAC, Ogg or M4A. Save it as one, or pass the samples.")


def _rate(given: Any) -> int:
    rate = plain(given)
    if not isinstance(rate, (int, float)) or not 1 <= rate <= _MAX_RATE:
        raise ValueError(f"sample_rate is {given!r:.40}. Pass the samples per second, such as 16000.")
    return round(rate)


def _rate_of_wav(data: bytes) -> int:
    # The header is read by hand, since the wave module cannot open a file of float samples.
    at = data.find(b"fmt ", 12)
    if at < 0 or data.find(b"data", at) < 0:
        raise ValueError("its WAV data is cut short. Log the file once it is written and closed.")
    return int.from_bytes(data[at + 12 : at + 16], "little")


def _channels_last(source: Any) -> Any:
    array = as_stacked_array(source)
    if array is None:
        raise ValueError(f"its input is of type {type(source).__name__}. Pass a path, an array or a tensor.")
    if array.dtype.kind not in "iuf":
        raise ValueError(f"its array holds {array.dtype}. Pass real numbers.")
    refuse_past(MAX_SAMPLES, array.size, "samples", _TOO_BIG)
    samples = array.squeeze()
    samples = samples.reshape(-1, 1) if samples.ndim < 2 else samples
    if samples.ndim > 2 or not 0 < min(samples.shape) <= _MAX_CHANNELS:
        raise ValueError(
            f"its array has shape {array.shape}. Pass one sound as (samples,), (samples, channels) or "
            f"(channels, samples), with up to {_MAX_CHANNELS} channels."
        )
    return samples.T if samples.shape[0] < samples.shape[1] else samples


def _wav(samples: Any, rate: int | None) -> bytes:
    if rate is None:
        raise ValueError("an array does not say how fast it plays. Pass sample_rate=, such as 16000.")
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(samples.shape[1])
        file.setsampwidth(2)
        file.setframerate(rate)
        file.writeframes(_sixteen_bits(samples).tobytes())
    return buffer.getvalue()


def _sixteen_bits(samples: Any) -> Any:
    import numpy as np

    if samples.dtype == np.int16:
        return samples
    if samples.dtype == np.uint8:
        return (samples.astype(np.int16) - 128) * 256
    levels = samples.astype(np.float64 if samples.dtype.itemsize > 4 else np.float32)
    np.nan_to_num(levels, copy=False, posinf=0, neginf=0)
    # A sound that is too loud is turned down, since clipping would distort it.
    levels *= 32767 / max(levels.max(), -levels.min(), 1 if samples.dtype.kind == "f" else 32767)
    return np.rint(levels, out=levels).astype(np.int16)
