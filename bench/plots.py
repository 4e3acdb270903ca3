"""Draws the plots in docs/plots."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from bench.curves import Point

FOLDER = Path("docs/plots")


@contextlib.contextmanager
def drawing(name: str, panels: int = 1) -> Iterator[Any]:
    """The axes of a plot, which is saved afterwards. The same figures give the same file."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "vector_ann"})
    figure, axes = plt.subplots(1, panels, figsize=(4.3 * panels, 3.6), layout="constrained")
    yield axes
    figure.savefig(FOLDER / f"{name}.svg", metadata={"Date": None})


def recall_against_speed(name: str, curves: Mapping[str, Sequence[Point]]) -> None:
    with drawing(name) as axes:
        for engine, curve in curves.items():
            axes.plot([p.recall for p in curve], [p.speed for p in curve], ".-", label=engine)
        axes.set(
            xlim=(0.8, 1), xlabel="recall", yscale="log", ylabel="searches a second", title=name
        )
        axes.legend()
