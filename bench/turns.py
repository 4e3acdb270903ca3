"""Engines take turns, so that a machine whose speed drifts treats them alike."""

import statistics
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
TURNS = 5

# A run yields None to let the others go on.
Turns = Generator[None, None, T]


def medians(measures: Sequence[Callable[[], float]]) -> Turns[list[float]]:
    """Takes every measure once in each turn."""
    turns = []
    for _ in range(TURNS):
        yield None
        turns.append([measure() for measure in measures])
    yield None
    return [statistics.median(values) for values in zip(*turns, strict=True)]


def side_by_side(runs: Mapping[str, Iterator[T | None]]) -> Iterator[tuple[str, T]]:
    """All that the runs yield, each with its run's name."""
    waiting = list(runs.items())
    while waiting:
        name, run = waiting.pop(0)
        for result in run:
            if result is None:
                waiting.append((name, run))
                break
            yield name, result
