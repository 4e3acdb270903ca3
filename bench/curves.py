"""Recall against speed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


def recall(found: Iterable[Iterable[int]], truth: Iterable[Sequence[int]]) -> float:
    shares = [len(set(ids) & set(true)) / len(true) for ids, true in zip(found, truth, strict=True)]
    return sum(shares) / len(shares)


@dataclass(frozen=True)
class Point:
    recall: float
    speed: float


def sweep(steps: Iterable[T], measure: Callable[[T], Point], until: float) -> list[Point]:
    """Raises the effort step by step until the recall is reached."""
    curve = []
    for step in steps:
        curve.append(measure(step))
        if curve[-1].recall >= until:
            break
    return curve


def speed_at(curve: Sequence[Point], target: float) -> float | None:
    """Interpolated in log space; None where the curve never gets there."""
    for below, above in zip([curve[0], *curve], curve, strict=False):
        if below.recall >= target:
            return below.speed
        if above.recall >= target:
            share = (target - below.recall) / (above.recall - below.recall)
            return float(below.speed * (above.speed / below.speed) ** share)
    return None
