"""What the trainers of TRL add to a `Trainer`: a count of tokens, and completions."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trackhub._run.controls import controls
from trackhub._run.run import Run
from trackhub._values.table import Table

# The count has the second name when the script's own W&B or TensorBoard logging is captured.
_TOKENS = ("num_tokens", "train/num_tokens")


class Tokens:
    def __init__(self, run: Run, resumed_trainer: Any) -> None:
        self._controls = controls(run)
        # `SFTTrainer` keeps its count in no checkpoint, so the curve would go back to 0 at each resume.
        own = getattr(resumed_trainer, "_total_train_tokens", None)
        logged = max(self._controls.latest.get(name, 0) for name in _TOKENS)
        self._offset = logged - own if own is not None and logged else 0

    def count(self, values: dict[str, Any]) -> None:
        """Add the tokens from before a resume to a log's count, and suggest the count as the losses' x axis."""
        for name in _TOKENS:
            if name in values:
                values[name] += self._offset
                self._controls.suggest_axis("train/loss", name)
                self._controls.suggest_axis("eval/loss", name)


class Completions:
    """Logs TRL's completions. No callback gets them, but `log_completions=True` writes a file after each log."""

    def __init__(self, run: Run, args: Any) -> None:
        self._run = run
        self._is_on = bool(getattr(args, "log_completions", False)) and not args.process_index
        self._folder = Path(args.output_dir or "", "completions")
        self._expected: tuple[str, Path, int] | None = None
        self._latest: list[dict[str, Any]] = []

    def expect(self, trainer_step: int, *, is_evaluation: bool) -> None:
        if self._is_on:
            name = "eval/completions" if is_evaluation else "completions"
            self._expected = (
                name,
                self._folder / f"completions_{trainer_step:05d}.parquet",
                self._run.global_step,
            )

    def collect(self) -> None:
        """Log the file that TRL wrote after the last log, before an evaluation at the same step overwrites it."""
        expected, self._expected = self._expected, None
        if not expected:
            return
        name, path, step = expected
        if not path.exists():
            return self._run.warn(
                f"The completions are not logged: this trainer writes none to {self._folder}."
            )
        import pyarrow.parquet  # TRL requires it.

        rows = [
            {column: _readable(cell) for column, cell in row.items() if column != "step"}
            for row in pyarrow.parquet.read_table(path).to_pylist()
        ]
        # TRL writes its newest batch at each log, even if it is unchanged. Compare as text, since NaN != NaN.
        if repr(rows) != repr(self._latest):
            self._latest = rows
            self._run.log({name: Table(rows, append=True)}, step=step)


def _readable(cell: Any) -> Any:
    """Turn a conversation of plain messages into one line per message. Any other cell is returned unchanged."""
    if isinstance(cell, list) and all(map(_is_plain_message, cell)):
        return "\n".join(f"{message['role']}: {message['content']}" for message in cell)
    return cell


def _is_plain_message(message: Any) -> bool:
    filled = {key for key in message if message[key] is not None} if isinstance(message, dict) else set()
    return filled == {"role", "content"} and isinstance(message["content"], str)
