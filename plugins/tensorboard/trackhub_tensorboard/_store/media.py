"""Rich values as TensorBoard's images, histograms and text."""

from __future__ import annotations

import html
import re
import struct
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import summary_pb2, types_pb2

from trackhub import Audio, ConfusionMatrix, Curve, Histogram, Image, Table, Text, Video
from trackhub.plugin import Media, as_csv, as_image, as_markdown, as_table, write_atomically
from trackhub_tensorboard._store.folders import file_name

# The server turns Markdown into HTML at each request, which takes seconds for more than this.
_SHOWN_ROWS, _SHOWN_COLUMNS, _SHOWN_CELL_CHARACTERS = 100, 30, 1_000
_SHOWN_CHARACTERS = 100_000


def render(media: Media, folder: Path) -> list[tuple[str, Any]]:
    """Return the kind and the untagged summary value of each part. What does not fit goes to a file."""
    value = media.value
    if isinstance(value, Histogram):
        return [("histogram", _histogram(value))]
    if isinstance(value, (Image, Audio, Video)):
        caption = [("caption", text_value(paragraph(value.caption)))] if value.caption else []
        return [_playable(value, media, folder), *caption]
    if isinstance(value, (ConfusionMatrix, Curve)):
        path = _save(media, folder, "csv", as_csv(as_table(value)))
        return [("image", _with_file(_image(as_image(value)), path))]
    if isinstance(value, Table):
        shown = _corner(value)
        path = _save(media, folder, "csv", as_csv(value))
        note = (
            f"\n\nA part of {len(value.rows):,} rows and {len(value.columns):,} columns. All is in `{path}`."
        )
        is_all = (shown.columns, shown.rows) == (value.columns, value.rows)
        parts = [("text", _with_file(text_value(as_markdown(shown) + ("" if is_all else note)), path))]
        # The Text page drops an image that is not at a URL.
        if images := value.images:
            for (row, column), image in images.items():
                _save(media, folder, f"row-{row}-column-{column}.{image.format}", image.data)
            parts.append(("images", _image(as_image(value))))
        return parts
    if isinstance(value, Text):
        markdown = paragraph(value.text[:_SHOWN_CHARACTERS])
        if len(value.text) <= _SHOWN_CHARACTERS:
            return [("text", text_value(markdown))]
        path = _save(media, folder, "txt", value.text)
        return [("text", _with_file(text_value(f"{markdown}\n\nThe whole text is in `{path}`."), path))]
    return []


def text_value(markdown: str, tag: str = "") -> Any:
    value = summary_pb2.Summary.Value(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.tensor_shape.SetInParent()
    value.tensor.string_val.append(markdown.encode(errors="replace"))
    return value


def is_whole(value: Any, folder: Path) -> bool:
    return not value.node_name or (folder / value.node_name).is_file()


def _with_file(value: Any, path: str) -> Any:
    """Name the file that has a value's data, in a field that TensorBoard ignores where there is a tag."""
    value.node_name = path
    return value


def paragraph(text: str) -> str:
    """Keep text as it is, in raw HTML: the page would not wrap the long lines of a fenced block."""
    lines = html.escape(text, quote=False).expandtabs(4).splitlines()
    return "<p><code>" + "<br>".join(re.sub("(?<![^ ]) ", "&nbsp;", line) for line in lines) + "</code></p>"


def _playable(value: Image | Audio | Video, media: Media, folder: Path) -> tuple[str, Any]:
    if isinstance(value, Image):
        return "image", _image(value)
    if value.format == "gif":
        width, height = struct.unpack_from("<HH", value.data, 6)
        picture = {"width": width, "height": height, "encoded_image_string": value.data}
        return "image", summary_pb2.Summary.Value(image=picture)
    if isinstance(value, Audio) and value.format == "wav":
        sound = {
            "sample_rate": value.sample_rate,
            "content_type": "audio/wav",
            "encoded_audio_string": value.data,
        }
        return "audio", summary_pb2.Summary.Value(audio=sound)
    path = _save(media, folder, value.format, value.data)
    return "text", _with_file(
        text_value(f"TensorBoard cannot play {value.format} files. It is in `{path}`."), path
    )


def _image(image: Image) -> Any:
    picture = summary_pb2.Summary.Image(
        width=image.width, height=image.height, encoded_image_string=image.data
    )
    return summary_pb2.Summary.Value(image=picture)


def _histogram(histogram: Histogram) -> Any:
    return summary_pb2.Summary.Value(
        histo=summary_pb2.HistogramProto(
            min=histogram.min,
            max=histogram.max,
            num=sum(histogram.counts),
            sum=histogram.sum,
            sum_squares=histogram.sum_squares,
            bucket_limit=histogram.edges[1:],
            bucket=histogram.counts,
        )
    )


def _corner(table: Table) -> Table:
    limit = _SHOWN_CELL_CHARACTERS
    rows = [
        [f"{cell[:limit]}..." if isinstance(cell, str) and len(cell) > limit else cell for cell in row]
        for row in (whole[:_SHOWN_COLUMNS] for whole in table.rows[:_SHOWN_ROWS])
    ]
    return Table(rows, columns=table.columns[:_SHOWN_COLUMNS])


def _save(media: Media, folder: Path, suffix: str, content: str | bytes) -> str:
    # The record's id in the name makes a second delivery write the same file.
    relative = f"media/{file_name(media.name)}/step-{media.step}-{media.id}.{suffix}"
    path = folder / relative
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.encode() if isinstance(content, str) else content)
    return relative
