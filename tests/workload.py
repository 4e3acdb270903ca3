"""A table with an index of each method, a brute-force oracle for it, and a mixed load."""

import os
import random
import re
import threading
from pathlib import Path

import numpy as np
import psycopg
from asking import one, plan

# Each is also the name of a column, and of its index.
METHODS = ["ivfpq", "hnsw"]
# With the column whose ivfpq index has product codes alone, under a learned rotation.
INDEXES = [*METHODS, "compact"]
ROWS = 2500
PAGE = 8192


def amount(quick, full):
    """`make soak` sets SOAK to the share of the full amount that it wants."""
    return max(quick, round(full * float(os.environ.get("SOAK", 0))))


def define_spot(db):
    """`spot(n)` is a vector that looks random, and is the same each time."""
    db.execute("""
        CREATE FUNCTION spot(n bigint, dimensions int DEFAULT 8) RETURNS vector
        IMMUTABLE PARALLEL SAFE RETURN
        ARRAY(SELECT hashint8(n * 997 + i) / 2e9::real FROM generate_series(1, dimensions) i)
        ::vector
    """)


def create_items(db, rows=ROWS, kind=""):
    define_spot(db)
    db.execute(f"""
        CREATE {kind} TABLE items (
            id bigserial PRIMARY KEY, version int DEFAULT 0, ivfpq vector(8), hnsw vector(8),
            compact vector(8) GENERATED ALWAYS AS (ivfpq) STORED
        ) WITH (fillfactor = 80)
    """)
    add_items(db, rows)
    for method in METHODS:
        db.execute(f"CREATE INDEX {method} ON items USING {method} ({method} vector_l2_ops)")
    options = "refine = off, rotation = learned, code_bytes = 4"
    db.execute(f"CREATE INDEX compact ON items USING ivfpq (compact) WITH ({options})")
    db.execute("ANALYZE items")


def add_items(db, rows, first=0):
    """A few of the vectors are NULL, and a few are all the same."""
    db.execute(f"""
        INSERT INTO items (ivfpq, hnsw) SELECT v, v
        FROM generate_series({first}, {first + rows - 1}) n,
        LATERAL (SELECT CASE n % 50 WHEN 7 THEN NULL WHEN 9 THEN spot(9) ELSE spot(n) END) _ (v)
    """)


def load(db, vectors):
    """Copies numbered vectors into a table `t (n int, v vector)`."""
    count, dimensions = vectors.shape
    fields = ">i2, >i4, >i4, >i4, >i2, >i2"
    rows = np.zeros(count, [("head", fields), ("elements", ">f4", dimensions)])
    rows["head"] = (2, 4, 0, 4 + 4 * dimensions, dimensions, 0)
    rows["head"]["f2"], rows["elements"] = np.arange(count), vectors
    with db.cursor().copy("COPY t FROM STDIN (FORMAT binary)") as copy:
        copy.write(b"PGCOPY\n\xff\r\n" + bytes(9) + rows.tobytes() + b"\xff\xff")


def search_of(method, query, k, where="true"):
    distance = f"{method} <-> spot({query})"
    return f"SELECT id, version, {distance} FROM items WHERE {where} ORDER BY 3 LIMIT {k}"


def truth_of(db, method, query, where="true"):
    """Every row that passes, nearest first. No index can serve a query without an order."""
    rows = db.execute(f"SELECT id, version, {method} <-> spot({query}) FROM items WHERE {where}")
    return sorted(rows, key=lambda row: (row[2] is None, row[2]))


def judge(found, truth, k, exact=False):
    """Returns the recall of an answer that is right in every other way."""
    distances, best = [row[2] for row in found], [row[2] for row in truth[:k]]
    assert len(found) == len(best), "the answer is short"
    assert len({row[0] for row in found}) == len(found), "a row came twice"
    assert set(found) <= set(truth), "a row is not the snapshot's"
    assert distances == sorted(distances, key=lambda each: (each is None, each))
    assert not exact or distances == best
    return sum(each in best for each in distances) / len(best) if best else 1


def verify_search(db, method, query, k=10, where="true", exact=False):
    with db.transaction():
        db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        db.execute(f"SET LOCAL vector_ann.target_recall = {1 if exact else 0.95}")
        found = db.execute(search_of(method, query, k, where)).fetchall()
        return judge(found, truth_of(db, method, query, where), k, exact)


def faults(db, index):
    return db.execute("SELECT * FROM vector_ann_check(%s)", [index]).fetchall()


def assert_sound(db):
    for method in INDEXES:
        assert faults(db, method) == []
        assert f"Index Name: {method}" in plan(db, search_of(method, 1, 10))
        verify_search(db, method, -1, exact=True)
        assert sum(verify_search(db, method, -query) for query in range(10)) >= 8


def file_of(cluster, db, relation):
    return cluster.data / one(db, "SELECT pg_relation_filepath(%s)", relation)


def status(db, field):
    text = Path(f"/proc/{db.info.backend_pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", text)[1])


def cpu_seconds(db):
    """What the backend of `db` has used, with its threads."""
    fields = Path(f"/proc/{db.info.backend_pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def limit(admin, db, option):
    """Limits the backend of `db`, as `ulimit` would. Its own user needs no privilege for that."""
    admin.execute(
        f"COPY (SELECT WHERE false) TO PROGRAM 'prlimit --pid {db.info.backend_pid} {option}'"
    )


def lost_pages(cluster, db, index):
    """How many pages the allocator has handed out that nothing accounts for."""
    db.execute("CHECKPOINT")
    with file_of(cluster, db, index).open("rb") as file:
        file.seek(PAGE + 36)
        handed_out = int.from_bytes(file.read(4), "little")
    parts = "SELECT sum(value::bigint) FROM vector_ann_info(%s) WHERE starts_with(name, 'bytes: ')"
    fixed_pages_and_centre = 7
    return handed_out - fixed_pages_and_centre - one(db, parts, index) // PAGE


class Load:
    """Repeats each action on a connection of its own, until the `with` block ends.

    Any failure is raised there. With `crashing`, an action just ends when its server does.
    """

    def __init__(self, actions, seed=0, crashing=False):
        self.crashing, self.failures, self.ending = crashing, [], threading.Event()
        self.rounds = [0] * len(actions)
        self.threads = [
            threading.Thread(target=self._repeat, args=(at, *action, random.Random(f"{seed} {at}")))
            for at, action in enumerate(actions)
        ]

    def _repeat(self, at, connect, action, rng):
        try:
            with connect() as db:
                while not self.ending.is_set():
                    action(db, rng)
                    self.rounds[at] += 1
        except BaseException as failure:
            is_cut_off = isinstance(failure, psycopg.OperationalError) and (
                failure.sqlstate is None or failure.sqlstate.startswith("57P")
            )
            if not (self.crashing and is_cut_off):
                self.failures.append(failure)
                self.ending.set()

    def run_for(self, seconds, rounds=1):
        """Also waits until every action has made that many rounds, however slow the machine."""
        self.ending.wait(seconds)
        while min(self.rounds) < rounds and not self.ending.wait(0.02):
            pass

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.ending.set()
        for thread in self.threads:
            thread.join()
        if self.failures:
            raise self.failures[0]


def writer(share, shares):
    """Each writer changes its own share of the rows, so that none waits for another's."""

    def write(db, rng):
        def some(count):
            order = f"hashint8(id + {rng.randrange(1 << 30)})"
            own = f"SELECT id FROM items WHERE id % {shares} = {share}"
            return f"id IN ({own} ORDER BY {order} LIMIT {count})"

        with db.transaction(force_rollback=rng.random() < 0.1):
            deleted = db.execute(f"DELETE FROM items WHERE {some(rng.randrange(60))}").rowcount
            add_items(db, deleted, rng.randrange(1 << 20))
            with db.transaction(force_rollback=rng.random() < 0.3):
                moved = f"spot(id + {rng.randrange(1 << 20)})"
                changes = f"version = version + 1, ivfpq = {moved}, hnsw = {moved}"
                db.execute(f"UPDATE items SET {changes} WHERE {some(5)}")
            db.execute(f"UPDATE items SET version = version + 1 WHERE {some(10)}")

    return write


def vacuum(db, _):
    db.execute("VACUUM (INDEX_CLEANUP ON) items")


def refine(db, rng):
    queries = f"SELECT spot(-n) FROM generate_series(1, {rng.randrange(1, 20)}) n"
    db.execute("SELECT vector_ann_refine('compact', %s, %s)", [queries, rng.random() ** 2])


def upkeep(db, rng):
    rng.choice([vacuum, vacuum, refine])(db, rng)


def search(db, rng):
    where = rng.choice(["true", "true", "id % 10 = 3", "version > 0", "id < 200"])
    query, k = rng.choice([9, -rng.randrange(1000)]), rng.choice([1, 10, 100, 3000])
    method = rng.choice(INDEXES)
    where += rng.choice(["", "", f" AND {method} <-> spot({query}) < 0.9"])
    verify_search(db, method, query, k, where, exact=rng.random() < 0.3)


def join(db, rng):
    method, where = rng.choice(INDEXES), rng.choice(["true", "id % 4 = 1"])
    queries = f"SELECT -n, spot(-n) FROM generate_series(1::bigint, {rng.choice([3, 300])}) n"
    sides = [queries, f"SELECT id, {method} FROM items WHERE {where}"]
    exact = rng.random() < 0.3
    with db.transaction():
        db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        answers = "SELECT * FROM knn_join(%s, %s, 5, recall => %s) ORDER BY query_id, rank"
        answers = db.execute(answers, [*sides, 1 if exact else 0.95]).fetchall()
        for query in (-1, -2, -3):
            truth = [(row[0], 0, row[2]) for row in truth_of(db, method, query, where)]
            judge([(row[1], 0, row[2]) for row in answers if row[0] == query], truth, 5, exact)


def lateral_join(db, rng):
    """Under a threshold that some queries do not fill their LIMIT within."""
    method, radius = rng.choice(INDEXES), rng.choice([0.7, 0.9, 9])
    near = f"SELECT id, version, {method} <-> q d FROM items WHERE {method} <-> q < {radius}"
    queries = "(SELECT -n id, spot(-n) q FROM generate_series(1::bigint, 30) n OFFSET 0) queries"
    answers = f"SELECT queries.id, _.* FROM {queries}, LATERAL ({near} ORDER BY d LIMIT 5) _"
    with db.transaction():
        db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        answers = db.execute(answers).fetchall()
        for query in (-1, -2, -3):
            truth = truth_of(db, method, query, f"{method} <-> spot({query}) < {radius}")
            judge([row[1:] for row in answers if row[0] == query], truth, 5)


def check(db, rng):
    assert faults(db, rng.choice(INDEXES)) == []
