"""Times each way in to an index beside pgvector's hnsw, all at recall 0.95 or more."""

import argparse
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator

import numpy as np
from pgvector.psycopg import register_vector

from bench.client import load, run_prepared, timed, value, wire
from bench.curves import recall
from bench.datasets import TAGS, Dataset, open_dataset, set_argument
from bench.engines import OURS, engine
from bench.report import Figure, table
from bench.sources import Array
from scripts.cluster import Cluster, Connection, connect

QUERIES, WRITES, PARTITIONS, RECALL = 200, 200, 8, 0.95


def literal(vector: Array) -> str:
    return f"[{','.join(map(str, vector))}]"


class Ways:
    """One engine's tables, in a schema of their own. Those that an earlier run left are kept."""

    def __init__(self, name: str, dsn: str, data: Dataset, simd: str) -> None:
        self.name, self.data, self.engine = name, data, engine(name, data, threads=2)
        schema = f"ways_{name}_{data.name.replace('-', '_')}_{len(data.base)}"
        self.settings = {"search_path": f"{schema},public", "synchronous_commit": "off"}
        if name in OURS:
            self.settings["vector_ann.simd"] = simd
        self.dsn, self.queries = dsn, data.queries[:QUERIES]
        self.db = self.connect()
        if value(self.db, "SELECT to_regclass('queries')") == "None":
            self.db.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE; CREATE SCHEMA {schema}")
            self.make_tables()

    def connect(self) -> Connection:
        options = " ".join(f"-c {name}={setting}" for name, setting in self.settings.items())
        return connect(self.dsn, options=options)

    def make_tables(self) -> None:
        load(self.db, "items", self.data.base)
        self.db.execute("CREATE TABLE parts (LIKE items) PARTITION BY HASH (id)")
        for part in range(PARTITIONS):
            bounds = f"WITH (MODULUS {PARTITIONS}, REMAINDER {part})"
            self.db.execute(f"CREATE TABLE part_{part} PARTITION OF parts FOR VALUES {bounds}")
        self.db.execute(f"""
            INSERT INTO parts TABLE items; ALTER TABLE items ADD PRIMARY KEY (id);
            SET maintenance_work_mem = '2GB';
            CREATE INDEX ON items {self.engine.index}; CREATE INDEX ON parts {self.engine.index}""")
        self.db.execute("VACUUM ANALYZE parts")
        load(self.db, "queries", self.queries)

    def search(self, query: str, source: str = "items", k: int = 10, columns: str = "id") -> str:
        return f"SELECT {columns} FROM {source} ORDER BY v {self.data.operator} {query} LIMIT {k}"

    def tune(self, source: str = "items", k: int = 10, tags: range = range(TAGS)) -> None:
        """Gives pgvector the least effort that reaches the recall. Ours has nothing set."""
        if self.name in OURS:
            return
        truth = self.data.exact(QUERIES, k, tags)
        scan = "relaxed_order" if len(tags) < TAGS else "off"
        for step in self.engine.steps:
            self.settings[self.engine.knob] = str(step)
            self.db.execute(f"SET {self.engine.knob} = {step}; SET hnsw.iterative_scan = {scan}")
            found = run_prepared(self.db, self.search("$1", source, k), self.queries, rounds=1)[1]
            if recall(found, truth) >= RECALL:
                return

    def prepared(self, statement: str, count: int = QUERIES) -> float:
        with on_one_core(self.db):
            return run_prepared(self.db, statement, self.queries[:count], rounds=3)[0]

    def literally(self, source: str = "items", columns: str = "id") -> float:
        texts = [self.search(f"'{literal(q)}'", source, 10, columns).encode() for q in self.queries]
        with on_one_core(self.db):
            return rate(QUERIES, lambda: [self.db.pgconn.exec_(text) for text in texts])

    def on_new_connections(self) -> float:
        def visit(query: str) -> object:
            with self.connect() as db:
                return db.execute(self.search("%s::vector"), [query]).fetchall()

        texts = [literal(query) for query in self.queries[:30]]
        return rate(len(texts), lambda: [visit(text) for text in texts])

    def through_psycopg(self) -> float:
        with self.connect() as db, on_one_core(db):
            db.prepare_threshold = 5
            register_vector(db)
            search = self.search("%s")
            return rate(QUERIES, lambda: [db.execute(search, [q]).fetchall() for q in self.queries])

    def statement(self, text: str, count: int = 1) -> float:
        # Only a batch of many queries starts threads.
        with on_one_core(self.db) if count < QUERIES else contextlib.nullcontext():
            return rate(count, lambda: self.db.execute(text))

    def searches(self) -> Iterator[tuple[str, float]]:
        self.tune()
        yield "prepared", self.prepared(self.search("$1"))
        yield "literal SQL", self.literally()
        yield "literal SQL, returning the vectors", self.literally(columns="*")
        yield "psycopg", self.through_psycopg()
        yield "a new connection each", self.on_new_connections()
        like_a_row = self.search("(SELECT v FROM items WHERE id = 7)")
        yield "like a stored row", self.statement(like_a_row)
        for count in (QUERIES, 10, 1):
            lateral = f"SELECT count(*) FROM queries q, LATERAL ({self.search('q.v')}) t"
            yield f"LATERAL of {count}", self.statement(f"{lateral} WHERE q.id < {count}", count)
        for k in (1, 100):
            self.tune(k=k)
            yield f"LIMIT {k}", self.prepared(self.search("$1", k=k))
        filtered = f"items WHERE tag < {TAGS // 10}"
        self.tune(filtered, tags=range(TAGS // 10))
        yield "10% pass a filter", self.prepared(self.search("$1", filtered))
        yield "a filter, literal SQL", self.literally(filtered)
        yield "100 rows by their key", self.prepared(self.search("$1", "items WHERE id < 100"))
        self.tune("parts")
        yield f"{PARTITIONS} partitions", self.prepared(self.search("$1", "parts"))
        yield "partitions, literal SQL", self.literally("parts")
        unindexed = "SELECT id FROM items ORDER BY v <+> $1 LIMIT 10"
        yield "a distance with no index", self.prepared(unindexed, 2)

    def writes(self) -> Iterator[tuple[str, float]]:
        """They are rolled back. Each run takes other rows, since a copy is quicker to add."""
        fresh = np.random.default_rng().permutation(self.data.queries[QUERIES:])[: 2 * WRITES]

        def copy() -> None:
            with self.db.cursor().copy("COPY items FROM STDIN (FORMAT binary)") as rows:
                rows.set_types(["int4", "int4", "bytea"])
                for at, vector in enumerate(fresh[WRITES:]):
                    rows.write_row((-1 - at, 0, wire(vector)))

        insert = "INSERT INTO items SELECT max(id) + 1, 0, $1 FROM items"
        update = f"UPDATE items SET id = id + 10000000 WHERE id BETWEEN 0 AND {WRITES - 1}"
        with self.db.transaction(force_rollback=True):
            yield "INSERT", run_prepared(self.db, insert, fresh[:WRITES], rounds=1)[0]
            yield "COPY", WRITES / timed(copy)[0]
            yield "UPDATE of the key", WRITES / timed(lambda: self.db.execute(update))[0]

    def figures(self) -> Iterator[Figure]:
        for name, speed in itertools.chain(self.searches(), self.writes()):
            yield Figure(name, speed, rate=True)


@contextlib.contextmanager
def on_one_core(db: Connection) -> Iterator[None]:
    """Waking another core takes as long as a short search, and whether one is woken is chance."""
    processes, cores = (0, db.info.backend_pid), os.sched_getaffinity(0)
    for process in processes:
        os.sched_setaffinity(process, {min(cores)})
    yield
    for process in processes:
        os.sched_setaffinity(process, cores)


def rate(count: int, run: Callable[[], object]) -> float:
    return count / timed(run, rounds=3)[0]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.ways", description=__doc__)
    sizes = [set_argument(f"sift-128:{rows}") for rows in (1000, 100_000, 1_000_000)]
    add = parser.add_argument
    add("sets", nargs="*", type=set_argument, default=sizes, metavar="SET[:ROWS]")
    add("--simd", choices=("auto", "avx2"), default="auto")
    add("--ours", metavar="DSN", help="a local database with vector_ann; it keeps the tables")
    add("--pgvector", metavar="DSN", help="the same for pgvector")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if not (options.ours and options.pgvector):
            cluster = stack.enter_context(
                Cluster({"shared_buffers": "8GB", "max_wal_size": "16GB"})
            )
        ours = options.ours or cluster.create_database("ours", "vector_ann")
        pgvector = options.pgvector or cluster.create_database("pgvector", "vector")
        for name, rows in options.sets:
            data = open_dataset(name).first(rows)
            dsns = dict.fromkeys(OURS, ours) | {"pgvector": pgvector}
            runs = [Ways(e, dsn, data, options.simd).figures() for e, dsn in dsns.items()]
            # The engines take turns, so that the machine's drift is the same for all.
            results = dict(zip(dsns, zip(*zip(*runs, strict=True), strict=True), strict=True))
            print(f"\n## {name}: {len(data.base):,} rows, searches or rows a second\n")
            print(table(results, OURS), flush=True)


if __name__ == "__main__":
    main()
