"""The rich values that `run.log()` takes."""

from trackhub._values.base import Value
from trackhub._values.codec import decode, encode
from trackhub._values.confusion import ConfusionMatrix
from trackhub._values.curve import Curve
from trackhub._values.drawing import as_image
from trackhub._values.histogram import Histogram
from trackhub._values.image import Image
from trackhub._values.table import Table
from trackhub._values.tabular import as_csv, as_markdown, as_table
from trackhub._values.text import Text

__all__ = [
    "ConfusionMatrix",
    "Curve",
    "Histogram",
    "Image",
    "Table",
    "Text",
    "Value",
    "as_csv",
    "as_image",
    "as_markdown",
    "as_table",
    "decode",
    "encode",
]
