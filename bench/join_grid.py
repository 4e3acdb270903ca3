"""Times knn_join over sizes and k: `auto` against the forced methods and one search a query."""

import itertools
from collections.abc import Iterator

import numpy as np

from bench.client import load, timed, value
from bench.datasets import Dataset
from bench.scratch import chosen_set, database_with, print_table
from scripts.cluster import Connection

QUERIES = (1, 30, 1000, 10_000, 100_000)
TARGETS = (100, 10_000, 1_000_000)
KS = (1, 10, 100)
CHECKED = 300
# A forced method is left out where it is sure to take many times as long as `auto`.
MOST_PAIRS = 2e9


def cells(db: Connection, data: Dataset, queries: int, targets: int, k: int) -> Iterator[str]:
    where = f"WHERE id < {targets}" if targets < len(data.base) else ""
    target_side = f"SELECT id, v FROM items {where}"

    def join(count: int, method: str) -> str:
        query_side = f"SELECT id, v FROM queries WHERE id < {count}"
        return (
            f"knn_join('{query_side}', '{target_side}', {k}, '{data.metric}', method => '{method}')"
        )

    def seconds(query: str) -> float:
        first, _ = timed(lambda: db.execute(query))
        return first if first > 0.3 else min(first, timed(lambda: db.execute(query), 3)[0])

    auto = seconds(f"SELECT count(*) FROM {join(queries, 'auto')}")
    small = queries * min(targets, len(data.base)) <= MOST_PAIRS
    methods = ["exact"] * small + ["pq_verify"] * (queries * k <= 100_000 and auto < 1)
    rivals = {
        method: seconds(f"SELECT count(*) FROM {join(queries, method)}") for method in methods
    }
    if value(db, "SELECT to_regclass('nearest') IS NOT NULL") == "True":
        some = min(queries, 30)
        rivals["searches"] = (queries / some) * seconds(
            f"""SELECT count(*) FROM queries q, LATERAL
                ({target_side} ORDER BY v {data.operator} q.v LIMIT {k}) t WHERE q.id < {some}"""
        )
    checked = min(queries, CHECKED)
    found = f"(SELECT * FROM {join(queries, 'auto')} WHERE query_id < {checked}) found"
    recall = value(
        db,
        f"""SELECT round(avg((found.rank IS NOT NULL)::int), 3) FROM {join(checked, "exact")} truth
            LEFT JOIN {found} USING (query_id, target_id)""",
    )
    best = min(rivals, key=lambda name: rivals[name], default=None)
    yield from (
        f"{1000 * auto:,.1f}",
        recall,
        f"{auto / rivals[best]:.2f} ({best})" if best else "",
    )


def rows(db: Connection, data: Dataset) -> Iterator[list[object]]:
    for index in ("none", "ivfpq"):
        if index != "none":
            db.execute(f"CREATE INDEX nearest ON items USING {index} (v vector_{data.metric}_ops)")
        for targets, queries, k in itertools.product(TARGETS, QUERIES, KS):
            if queries * k <= 1_000_000:
                size = min(targets, len(data.base))
                yield [index, size, queries, k, *cells(db, data, queries, targets, k)]


def main() -> None:
    data = chosen_set(__doc__, "sift-128")
    with database_with(data) as db:
        load(db, "queries", np.resize(data.queries, (max(QUERIES), data.queries.shape[1])))
        db.execute("CREATE INDEX ON queries (id); SET vector_ann.enable_knn_join = off")
        heads = ["index", "targets", "queries", "k", "ms", "recall", "time over the best other"]
        print_table(heads, rows(db, data))


if __name__ == "__main__":
    main()
