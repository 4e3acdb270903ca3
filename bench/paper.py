"""Repeats the join experiments of Günther, Thiele and Lehner (BTW 2019), and plots them."""

from typing import Any

from bench.client import load, timed, value
from bench.curves import recall
from bench.datasets import TAGS, Dataset
from bench.plots import drawing
from bench.scratch import chosen_set, database_with
from scripts.cluster import Connection

QUERIES, CHECKED, K, TARGETS = 5000, 500, 5, 50_000


class Experiments:
    def __init__(self, db: Connection, data: Dataset) -> None:
        self.db, self.data = db, data

    def tags(self, targets: int) -> int:
        return max(1, min(TAGS, round(TAGS * targets / len(self.data.base))))

    def arguments(self, targets: int, controls: str, queries: int = QUERIES) -> str:
        query_side = f"SELECT id, v FROM queries WHERE id < {queries}"
        target_side = f"SELECT id, v FROM items WHERE tag < {self.tags(targets)}"
        return f"('{query_side}', '{target_side}', {K}, '{self.data.metric}', {controls})"

    def seconds(self, arguments: str) -> float:
        return timed(lambda: self.db.execute(f"SELECT count(*) FROM knn_join{arguments}"), 2)[0]

    def time_against_precision(self, axes: Any) -> None:
        truth = self.data.exact(CHECKED, K, range(self.tags(TARGETS))).tolist()
        alphas = (30, 100, 300, 1000, 3000)
        curves = {
            "exact": ["method => 'exact'"],
            "PQ": [f"method => 'pq', alpha => {alpha}" for alpha in alphas],
            "PQ, pvf 4": [f"alpha => {alpha}, pvf => 4" for alpha in alphas],
            "PQ, pvf 20": [f"alpha => {alpha}, pvf => 20" for alpha in alphas],
            "auto": [f"recall => {target}" for target in (0.7, 0.8, 0.9, 0.95, 0.99)],
        }
        for name, steps in curves.items():
            points = []
            for controls in steps:
                arguments = self.arguments(TARGETS, controls)
                found = self.db.execute(f"""
                    SELECT array_agg(target_id) FROM knn_join{arguments}
                    WHERE query_id < {CHECKED} GROUP BY query_id ORDER BY query_id""")
                points.append((recall((row[0] for row in found), truth), self.seconds(arguments)))
            plot(axes, name, points)
        axes.set(xlabel="precision", ylabel="seconds", title="Time against precision")

    def long_against_short(self, axes: Any) -> None:
        for codes in ("long", "short"):
            controls = f"method => 'pq', alpha => 1000000, codes => '{codes}'"
            sizes = (1000, 3000, 10_000, 30_000)
            points = [(size, self.seconds(self.arguments(size, controls, 1000))) for size in sizes]
            plot(axes, codes.upper(), points)
        axes.set(xscale="log", xlabel="targets, all compared with 1,000 queries")
        axes.set(ylabel="seconds", title="LONG against SHORT tables")

    def confidence(self, axes: Any) -> None:
        for targets in (1000, 10_000):
            points = []
            for predicted in (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.99):
                controls = f"method => 'pq', alpha => 10, confidence => {predicted}"
                arguments = self.arguments(targets, controls)
                short = int(
                    value(self.db, f"SELECT queries_short FROM knn_join_explain{arguments}")
                )
                points.append((predicted, 1 - short / QUERIES))
            plot(axes, f"{targets:,} targets", points)
        axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
        axes.set(xlabel="predicted", ylabel="observed", title="Confidence of enough targets")


def plot(axes: Any, name: str, points: list[tuple[Any, float]]) -> None:
    print(name, [(round(x, 3), round(y, 3)) for x, y in points], flush=True)
    axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.legend()


def main() -> None:
    data = chosen_set(__doc__, "words-300")
    with database_with(data) as db, drawing("join", panels=3) as axes:
        load(db, "queries", data.queries[:QUERIES])
        db.execute(f"CREATE INDEX ON items USING ivfpq (v vector_{data.metric}_ops)")
        experiments = Experiments(db, data)
        experiments.time_against_precision(axes[0])
        experiments.long_against_short(axes[1])
        experiments.confidence(axes[2])


if __name__ == "__main__":
    main()
