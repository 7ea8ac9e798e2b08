"""Printing figures, and holding them against their targets."""

from collections.abc import Iterable


class Report:
    def __init__(self) -> None:
        self.missed: list[str] = []

    def table(self, header: Iterable[str], rows: Iterable[Iterable[str | float]]) -> None:
        """In Markdown, for docs/performance.md."""
        names = list(header)
        print(f"\n| {' | '.join(names)} |\n|---|{'--:|' * (len(names) - 1)}")
        for row in rows:
            print(f"| {' | '.join(cell if isinstance(cell, str) else rounded(cell) for cell in row)} |")
        print(flush=True)

    def at_most(self, what: str, value: float, limit: float) -> None:
        self._judge(f"{what}: {rounded(value)} (at most {limit:,.4g})", value <= limit)

    def at_least(self, what: str, value: float, limit: float) -> None:
        self._judge(f"{what}: {rounded(value)} (at least {limit:,})", value >= limit)

    def _judge(self, line: str, is_met: bool) -> None:
        print("met   " if is_met else "MISSED", line, flush=True)
        if not is_met:
            self.missed.append(line)


def rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
