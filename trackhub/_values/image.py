"""Pictures from files, arrays, Pillow and matplotlib."""

from __future__ import annotations

import io
import zlib
from typing import Any

from trackhub._base.public import public
from trackhub._values.base import Content, Value, refuse_past
from trackhub._values.files import MAX_BYTES, caption_text, file_content
from trackhub._values.image_files import Format, identify
from trackhub._values.inputs import as_stacked_array
from trackhub._values.pixels import MAX_FRAMES, MAX_MOVING_PIXELS, channels_last, grid, grid_size, to_bytes

MAX_PIXELS = 50_000_000
_TOO_BIG = "Scale it down, or pass its file to run.log_artifact()."


class ImageContent(Content, frozen=True):
    data: bytes
    format: Format
    width: int
    height: int
    caption: str | None

    def __post_init__(self) -> None:
        if identify(self.data) != (self.format, self.width, self.height):
            raise ValueError("its data is not of the format and size that it states.")
        _check_size(self.width, self.height)
        refuse_past(MAX_BYTES, len(self.data), "bytes", _TOO_BIG)


@public("trackhub")
class Image(Value):
    """A picture from a path, a file's bytes, a Pillow image, a matplotlib figure or axes, or an array or tensor.

    An array has the shape (H, W), (H, W, C) or (C, H, W), with 1, 3 or 4 channels. Where both orders fit, the
    channels are taken to be last. A batch, (N, H, W, C) or (N, C, H, W), becomes a grid that is filled row by
    row, with one scale of brightness. NaN is black. The range from black to white is:

    - 0 to 255 for `uint8`;
    - 0 to 1 for booleans, and for numbers within 0 to 1 (give or take 0.01);
    - 0 to 255 for numbers within that range whose highest is 32 or more;
    - the lowest to the highest value for anything else, such as a normalised input or class ids.

    PNG and JPEG files are stored as they are, and everything else as PNG. A file can also be a BMP, GIF, PPM,
    TIFF or WebP. An animated GIF or WebP becomes an animated PNG, which browsers play. `Video` stores a GIF as
    it is, which takes less room.
    """

    __content_type__ = ImageContent

    def __init__(self, image: Any, *, caption: str | None = None) -> None:
        self._fill(_convert, image, caption)

    @property
    def _own(self) -> ImageContent:
        content: ImageContent = self._checked()
        return content

    @property
    def data(self) -> bytes:
        """The content of a file in `format`."""
        return self._own.data

    @property
    def format(self) -> Format:
        """The kind of file: "png" or "jpeg"."""
        return self._own.format

    @property
    def width(self) -> int:
        return self._own.width

    @property
    def height(self) -> int:
        return self._own.height

    @property
    def caption(self) -> str | None:
        return self._own.caption

    def _describe(self) -> str:
        return f"{self.width}x{self.height} {self.format}"


def is_picture(item: Any) -> bool:
    """Whether `item` is a Pillow image, a figure or axes. Only its type is inspected, so none of its code runs."""
    return any(hasattr(type(item), method) for method in ("getbands", "savefig", "imshow"))


def _check_size(width: int, height: int) -> None:
    if not width or not height:
        raise ValueError(f"it is {width} by {height} pixels. Pass a picture that is not empty.")
    refuse_past(MAX_PIXELS, width * height, "pixels", _TOO_BIG)


def _convert(image: Any, caption: Any) -> ImageContent:
    caption = caption_text(caption)
    data = _file_content(image)
    found = identify(data)
    if found is None:
        return _convert(_open_with_pillow(data), caption)
    return ImageContent(data=data, format=found[0], width=found[1], height=found[2], caption=caption)


def _file_content(image: Any) -> bytes:
    if (data := file_content(image, "a picture", _TOO_BIG)) is not None:
        return data
    if hasattr(image, "getbands"):
        return _from_pillow(image)
    # pyplot itself and seaborn's grids have savefig too; axes know their figure.
    figure = image if hasattr(image, "savefig") else getattr(image, "figure", None)
    if hasattr(figure, "savefig"):
        return _from_figure(figure)
    array = as_stacked_array(image)
    if array is None:
        raise ValueError(
            f"its input is of type {type(image).__name__}. "
            "Pass a path, a Pillow image, an array, a tensor or a matplotlib figure."
        )
    from PIL import Image as Pillow

    pixels = grid(to_bytes(_batch(array)))
    return _from_pillow(Pillow.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def _open_with_pillow(data: bytes) -> Any:
    from PIL import Image as Pillow

    try:
        return Pillow.open(io.BytesIO(data), formats=("BMP", "GIF", "PPM", "TIFF", "WEBP"))
    except OSError:
        raise ValueError("its file is no PNG, JPEG, BMP, GIF, PPM, TIFF or WebP. Save it as one.") from None


def _from_pillow(image: Any) -> bytes:
    _check_size(*image.size)
    # If the user has moved an animation to a later frame with `seek()`, only that frame is stored.
    if image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False) and not image.tell():
        return _animated_png(image)
    if image.mode == "F" or image.mode.startswith("I"):
        import numpy as np

        return _file_content(np.asarray(image))
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA"):
        image = image.convert("RGBA" if image.mode in ("PA", "RGBa") else "RGB")
    buffer = io.BytesIO()
    # Compress lightly, since this runs in the training process.
    image.save(buffer, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    return buffer.getvalue()


def _animated_png(image: Any) -> bytes:
    """Encode an animation as a PNG. Browsers play it, and viewers that know only plain PNG show its first frame."""
    from PIL import ImageSequence

    fix = "Pass its file to trackhub.Video(), which stores it as it is."
    frames, lengths = [], []
    try:
        refuse_past(MAX_FRAMES, image.n_frames, "frames", fix)
        refuse_past(MAX_MOVING_PIXELS, image.n_frames * image.width * image.height, "pixels in all", fix)
        for frame in ImageSequence.Iterator(image):
            frames.append(frame.convert("RGBA"))
            frames[-1].info.clear()
            lengths.append(frame.info.get("duration") or 100)
    finally:
        image.seek(0)
    buffer = io.BytesIO()
    frames[0].save(buffer, "PNG", save_all=True, append_images=frames[1:], duration=lengths, compress_level=1)
    return buffer.getvalue()


def _from_figure(figure: Any) -> bytes:
    if hasattr(figure, "get_size_inches"):
        _check_size(*(int(inches * figure.dpi) for inches in figure.get_size_inches()))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _batch(array: Any) -> Any:
    """Return the array with the shape (N, H, W, C)."""
    batch = array[..., None] if array.ndim == 2 else channels_last(array) if array.ndim in (3, 4) else None
    if batch is None:
        raise ValueError(
            f"its array has shape {array.shape}. Pass one picture as (H, W), (H, W, C) or (C, H, W), "
            "or a batch as (N, H, W, C) or (N, C, H, W), with 1, 3 or 4 channels."
        )
    batch = batch if batch.ndim == 4 else batch[None]
    count, height, width, _ = batch.shape
    _check_size(*((width, height) if count == 1 else grid_size(count, width, height)))
    return batch
