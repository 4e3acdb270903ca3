"""Times searches and joins of three shards, beside one server and beside postgres_fdw alone.

Every server is on this machine, so this measures what sharding costs, and not what it gains.
"""

import contextlib
from collections.abc import Iterator

from bench.client import load, run_prepared, timed, value
from bench.curves import recall
from bench.datasets import Dataset
from bench.scratch import chosen_set, print_table
from scripts.cluster import Connection
from scripts.fleet import Citus, Fleet, Foreign

SEARCHES, SLOW_SEARCHES, JOINED = 500, 20, 5000
Row = list[object]


def measure(db: Connection, data: Dataset, name: str, table: str, is_slow: bool = False) -> Row:
    count, rounds = (SLOW_SEARCHES, 1) if is_slow else (SEARCHES, 3)
    # A volatile LIMIT or filter leaves the work to postgres_fdw. A search's shards still sort.
    limit = "10 + (0 * random())::int" if is_slow else "10"
    search = f"SELECT id FROM {table} ORDER BY v {data.operator} $1 LIMIT {limit}"
    speed, found = run_prepared(db, search, data.queries[:count], rounds=rounds)
    targets = f"SELECT id, v FROM {table}{' WHERE random() < 2' if is_slow else ''}"
    call = f"knn_join('SELECT id, v FROM queries', '{targets}', 5, '{data.metric}')"
    seconds, _ = timed(lambda: value(db, f"SELECT count(*) FROM {call}"), rounds)
    sample = f"""SELECT array_agg(target_id) FROM {call} WHERE query_id < {SEARCHES}
                 GROUP BY query_id ORDER BY query_id"""
    joined = [row[0] for row in db.execute(sample)]
    recalls = (
        recall(found, data.exact(SEARCHES, 10)[:count]),
        recall(joined, data.exact(SEARCHES, 5)),
    )
    return [name, f"{1000 / speed:.2f}", f"{recalls[0]:.3f}", f"{seconds:.3f}", f"{recalls[1]:.3f}"]


def index_of(data: Dataset) -> str:
    return f"USING ivfpq (v vector_{data.metric}_ops)"


def fill(fleet: Fleet, data: Dataset) -> None:
    with fleet.connect() as db:
        load(db, "whole", data.base)
        load(db, "queries", data.queries[:JOINED])
    columns = f"id int, tag int, v vector({data.base.shape[1]})"
    fleet.spread("items", columns, "whole", index_of(data))


def compare(fleet: Fleet, data: Dataset) -> Iterator[Row]:
    with fleet.connect() as db:
        yield measure(db, data, fleet.engine, "items")
        if isinstance(fleet, Foreign):
            db.execute(f"CREATE INDEX ON whole {index_of(data)}")
            yield measure(db, data, "one server", "whole")
            yield measure(db, data, "postgres_fdw's ordinary plan", "items", is_slow=True)


def rows(data: Dataset) -> Iterator[Row]:
    settings = {"shared_buffers": f"{128 + 2 * data.base.nbytes // 2**20}MB", "fsync": "off"}
    for engine in (Foreign, Citus):
        if engine.is_installed():
            with contextlib.ExitStack() as stack:
                fleet = engine(stack, settings)
                fill(fleet, data)
                yield from compare(fleet, data)


if __name__ == "__main__":
    heads = ["", "ms a search", "recall", "seconds a join", "recall"]
    print_table(heads, rows(chosen_set(__doc__, "text-384")))
