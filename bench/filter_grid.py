"""Times searches under filters: the strategy that is chosen against each one forced."""

from collections.abc import Iterator

import numpy as np

from bench.client import run_prepared
from bench.curves import recall
from bench.datasets import Dataset
from bench.scratch import chosen_set, database_with, print_table
from scripts.cluster import Connection

QUERIES = 60
SHARES = (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.5, 1.0)
FORCED = ("index", "bitmap", "exact")


def cells(db: Connection, data: Dataset, column: str, share: float) -> Iterator[str]:
    where = f"{column} < {round(share * len(data.base))}"
    search = f"SELECT id FROM items WHERE {where} ORDER BY v {data.operator} $1::vector LIMIT 10"
    runs = {}
    for strategy in ("auto", *FORCED):
        db.execute(f"SET vector_ann.filter_strategy = {strategy}")
        # Going through the index for a handful of rows takes too long to be a rival.
        if share >= 0.001 or strategy in ("auto", "exact"):
            runs[strategy] = run_prepared(db, search, data.queries[:QUERIES])
    speed, found = runs["auto"]
    best = max(FORCED, key=lambda strategy: runs.get(strategy, [0])[0])
    yield f"{speed:,.0f}"
    yield f"{recall(found, runs['exact'][1]):.3f}"
    yield f"{runs[best][0] / speed:.2f} ({best})"


def rows(db: Connection, data: Dataset) -> Iterator[list[str]]:
    for method in ("ivfpq", "hnsw"):
        db.execute(f"CREATE INDEX nearest ON items USING {method} (v vector_{data.metric}_ops)")
        for column in ("random", "random_with_btree", "correlated"):
            for share in SHARES:
                yield [method, column, f"{share:.2%}", *cells(db, data, column, share)]
        db.execute("DROP INDEX nearest")


def main() -> None:
    data = chosen_set(__doc__, "text-384:100000")
    with database_with(data) as db:
        # The correlated filter keeps the rows that lie farthest in one direction.
        order = np.argsort(np.argsort(data.scaled(data.base) @ data.queries[-1])).tolist()
        shuffled = np.random.default_rng(0).permutation(len(order)).tolist()
        db.execute("ALTER TABLE items RENAME TO loaded")
        db.execute(
            """CREATE TABLE items AS
               SELECT id, random, random AS random_with_btree, correlated, v FROM loaded
               JOIN unnest(%s::int[], %s::int[]) WITH ORDINALITY s (random, correlated, n)
               ON n = id + 1 ORDER BY id""",
            [shuffled, order],
        )
        db.execute("CREATE INDEX ON items (random_with_btree)")
        db.execute("VACUUM ANALYZE items")
        heads = ["index", "filter", "passing", "searches/s", "recall", "time over the best forced"]
        print_table(heads, rows(db, data))


if __name__ == "__main__":
    main()
