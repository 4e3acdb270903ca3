"""The table of results."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from bench.curves import Point


@dataclass(frozen=True)
class Figure:
    name: str
    value: float | None  # None: the engine did not reach the recall
    rate: bool = False  # more is better
    curve: Sequence[Point] = ()  # what the value was read from


def number(value: float | None) -> str:
    if value is None:
        return "not reached"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(results: Mapping[str, Sequence[Figure]], ours: Collection[str]) -> str:
    """Markdown, a column an engine. Ours also show how many times better than the best peer."""
    rows: dict[str, dict[str, Figure]] = {}
    for engine, figures in results.items():
        for figure in figures:
            rows.setdefault(figure.name, {})[engine] = figure

    def cell(row: Mapping[str, Figure], engine: str) -> str:
        if engine not in row:
            return ""
        value, peers = row[engine].value, [f.value for e, f in row.items() if e not in ours]
        if engine not in ours or not value or not any(peers):
            return number(value)
        ratio = min(value / peer if row[engine].rate else peer / value for peer in peers if peer)
        return f"{number(value)} ({ratio:.2f}x)"

    lines = [
        ["", *results],
        *([name, *(cell(row, e) for e in results)] for name, row in rows.items()),
    ]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(
        "| " + " | ".join([name.ljust(first), *map(str.rjust, cells, widths)]) + " |"
        for name, *cells in lines
    )
