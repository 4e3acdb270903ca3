"""The benchmark's arithmetic."""

import numpy as np
import pytest

from bench.curves import Point, recall, speed_at
from bench.datasets import Dataset
from bench.report import Figure, table
from bench.turns import TURNS, medians, side_by_side


def test_recall_counts_true_neighbours_in_any_order():
    assert recall([[2, 1], [3, 9], []], [[1, 2], [3, 4], [5, 6]]) == 0.5


def test_speed_is_interpolated_and_never_extrapolated():
    curve = [Point(0.9, 1000), Point(0.98, 10)]
    assert speed_at(curve, 0.94) == pytest.approx(100)
    assert speed_at(curve, 0.5) == 1000
    assert speed_at(curve, 0.99) is None


@pytest.mark.parametrize(("metric", "nearest"), [("l2", 0), ("cosine", 1), ("ip", 2)])
def test_the_oracle_follows_the_metric(metric, nearest):
    base = np.array([[1, 0.5], [5, 0], [9, 9], [-1, 0]], np.float32)
    data = Dataset("tiny", metric, base, np.array([[1, 0]], np.float32))
    assert data.exact(1, 1).tolist() == [[nearest]]
    assert data.exact(1, 1, range(2, 4)).tolist() == [[3 if metric == "l2" else 2]]


def test_ratios_are_against_the_best_peer():
    def figures(seconds, speed):
        return [Figure("s", seconds), Figure("q/s", speed, rate=True)]

    results = {"us": figures(2, 300), "a": figures(10, None), "b": figures(8, 600)}
    _, _, seconds, speed = table(results, ["us"]).splitlines()
    assert "2 (4.00x)" in seconds
    assert "300 (0.50x)" in speed
    assert "not reached" in speed


def test_engines_share_the_machines_drift():
    clock = iter(range(100))

    def run():
        yield "built"
        yield (yield from medians([lambda: next(clock)]))

    middle = 2 * (TURNS // 2)
    assert list(side_by_side({"a": run(), "b": run()})) == [
        ("a", "built"),
        ("b", "built"),
        ("a", [middle]),
        ("b", [middle + 1]),
    ]
