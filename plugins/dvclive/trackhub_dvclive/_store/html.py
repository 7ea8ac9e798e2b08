"""A table with its images at full size, as a page that needs no other file."""

from __future__ import annotations

import base64
import html

from trackhub import Table

_HEAD = (
    '<!doctype html><meta charset="utf-8"><style>table{border-collapse:collapse;font-family:sans-serif}'
    "td,th{border:1px solid #ccc;padding:4px 8px;white-space:pre-wrap}"
    "img{display:block;min-width:96px;max-width:512px;image-rendering:pixelated}</style>"
)


def table(value: Table) -> bytes:
    cells = [["" if cell is None else html.escape(str(cell)) for cell in row] for row in value.rows]
    for (row, column), image in value.images.items():
        source = f"data:image/{image.format};base64,{base64.b64encode(image.data).decode()}"
        cells[row][column] = f'<img src="{source}">{html.escape(image.caption or "")}'
    lines = ["".join(f"<th>{html.escape(name)}</th>" for name in value.columns)]
    lines += ("".join(f"<td>{cell}</td>" for cell in row) for row in cells)
    return "\n".join([_HEAD, "<table>", *(f"<tr>{line}</tr>" for line in lines), "</table>\n"]).encode()
