"""What the suite's tests log."""

from pathlib import Path

from trackhub import Run


def train(run: Run, steps: int) -> None:
    for _ in range(steps):
        run.step({"loss": 1 / (run.global_step + 1)})


def write_file(name: str, text: str) -> Path:
    path = Path("outputs", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path
