"""Turning what a program writes to a terminal into the plain lines that stay on it."""

from __future__ import annotations

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TOKEN = re.compile(
    r"(\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|\x08+|[\x00-\x08\n-\x1f\x7f-\x9f])"
)
_CUT_SEQUENCE = re.compile(r"\x1b(\[[0-?]{0,30})?\Z")
_MOST_ROWS = 50
_MOST_COLUMNS = 1000


class Terminal:
    """Knows the few cursor movements that progress bars use, and drops every other control code."""

    def __init__(self) -> None:
        self.rows = [""]
        """The rows that can still change."""
        self.is_redrawing = False
        self.row = 0
        """The row that the cursor is in."""
        self._column = 0
        self._rows_up = 0
        """How many rows the cursor has lately gone up."""
        self._lines_since_redraw = 0
        """How many lines have ended since the cursor last moved back."""
        self._partial_escape = ""
        """The beginning of an escape sequence whose rest is in the next write."""

    def write(self, text: str) -> str:
        """Take more output, and return the lines that can no longer change."""
        if self._partial_escape:
            text, self._partial_escape = self._partial_escape + text, ""
        if "\x1b" in text:
            text = _COLOUR.sub("", text)
        if self.is_redrawing and text[:1] == "\r" and (bar := text[1:]).isprintable():
            self._column, self._lines_since_redraw = len(bar), 0
            self.rows[self.row] = bar + self.rows[self.row][self._column :]
            return ""
        if self.is_redrawing or (not text.removesuffix("\n").isprintable() and _CONTROL.search(text)):
            return self._draw(text)
        finished, newline, self.rows[0] = (self.rows[0] + text).rpartition("\n")
        return finished + newline

    def settle(self) -> str:
        """Finish the rows above a cursor that rests on a new line, as it does after a bar has closed."""
        if not self.is_redrawing or self._column or "".join(self.rows[self.row :]).strip():
            return ""
        self.rows[self.row :] = [""]
        self.is_redrawing, self._rows_up = False, 0
        return self._take(self.row)

    def replace_row(self, text: str) -> None:
        self.rows[self.row], self._column = text, len(text)

    def _draw(self, text: str) -> str:
        if "\x1b" in text and (cut := _CUT_SEQUENCE.search(text)):
            text, self._partial_escape = text[: cut.start()], cut[0]
        rows = self.rows
        if not self.is_redrawing:
            self._column = len(rows[0])
        for position, token in enumerate(_TOKEN.split(text.replace("\r\n", "\n"))):
            if position % 2:
                self._obey(token)
            elif token:
                row, column = rows[self.row], self._column
                self._column += len(token)
                rows[self.row] = row[:column].ljust(column) + token + row[self._column :]
        if (
            self._lines_since_redraw > self._rows_up + 1
            and self.row == len(rows) - 1
            and self._column == len(rows[-1])
        ):
            self.is_redrawing, self._rows_up = False, 0
        # Keep one row more than the cursor has gone up, since a display of several bars grows by one at a time.
        kept = self._rows_up + 1 if self.is_redrawing else 0
        return self._take(min(self.row, len(rows) - 1 - kept))

    def _obey(self, token: str) -> None:
        if token == "\n":
            self._lines_since_redraw += 1
            self._go(self.row + 1, 0)
        elif token == "\r":
            self._go_back(self.row, 0)
        elif token[0] == "\b":
            self._go_back(self.row, self._column - len(token))
        elif token.startswith("\x1b["):
            command, digits = token[-1], token[2:-1]
            number = int(digits) if digits.isdecimal() and len(digits) < 6 else 0
            count = number or 1
            if command in "AF":
                self._go_back(self.row - min(count, _MOST_ROWS), self._column if command == "A" else 0)
            elif command in "BE":
                self._go(self.row + min(count, _MOST_ROWS), self._column if command == "B" else 0)
            elif command in "DG":
                column = self._column - count if command == "D" else min(count - 1, _MOST_COLUMNS)
                self._go_back(self.row, column)
            elif command == "K" and number != 1:
                self.rows[self.row] = "" if number else self.rows[self.row][: self._column]
                self._go_back(self.row, self._column)

    def _go(self, row: int, column: int) -> None:
        self.rows += [""] * (row + 1 - len(self.rows))
        self.row, self._column = row, max(column, 0)

    def _go_back(self, row: int, column: int) -> None:
        if row < 0:  # Finished rows cannot be taken back, so they are drawn anew.
            self.rows[:0] = [""] * min(-row, max(_MOST_ROWS - len(self.rows), 0))
        self._go(max(row, 0), column)
        self._rows_up = min(max(self._rows_up, len(self.rows) - 1 - self.row), _MOST_ROWS)
        self.is_redrawing, self._lines_since_redraw = True, 0

    def _take(self, count: int) -> str:
        if count <= 0:
            return ""
        finished, self.rows[:count] = self.rows[:count], []
        self.row -= count
        return "".join(f"{row.rstrip()}\n" for row in finished)
