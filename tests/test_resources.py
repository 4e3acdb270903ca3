"""Memory, threads, and numbers at the edges of what a float holds."""

import re
import time
from pathlib import Path

import numpy as np
import psycopg
import pytest
from workload import METHODS, Load, amount, create_items, faults, limit, one, plan_of


def status(db, field):
    text = Path(f"/proc/{db.info.backend_pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", text)[1])


@pytest.fixture(scope="module")
def items_db(module_db):
    create_items(module_db)
    return module_db


def assert_flat(db, repeat, times, kilobytes):
    repeat(max(times // 10, 5))
    before = status(db, "RssAnon")
    repeat(times)
    assert status(db, "RssAnon") - before < kilobytes
    # A thread that has finished takes a moment to leave the list.
    assert any(status(db, "Threads") == 1 or time.sleep(0.02) for _ in range(500))


@pytest.mark.parametrize("method", METHODS)
def test_searches_leave_no_memory_behind(items_db, method):
    nearest = f"SELECT id FROM items ORDER BY {method} <-> q LIMIT 1"

    def repeat(times):
        loop = f"FOR n IN 1..{times} LOOP q := spot(n); PERFORM ({nearest}); END LOOP"
        items_db.execute(f"DO 'DECLARE q vector; BEGIN {loop}; END'")

    assert_flat(items_db, repeat, amount(3000, 1_000_000), kilobytes=512)


@pytest.mark.parametrize("method", METHODS)
def test_failed_and_cancelled_joins_leave_nothing_behind(items_db, method):
    queries = "SELECT n, ivfpq FROM items, generate_series(1, 100) n"
    stops = {"1 / (id - 2000) = 0": "22012", "pg_cancel_backend(pg_backend_pid())": "57014"}

    def repeat(times):
        for stop, sqlstate in list(stops.items()) * times:
            where = f"CASE WHEN id < 2000 THEN true ELSE {stop} END"
            sides = [f"{queries} WHERE id < 5", f"SELECT id, {method} FROM items WHERE {where}"]
            with pytest.raises(psycopg.Error) as failure:
                items_db.execute("SELECT count(*) FROM knn_join(%s, %s, 5)", sides)
            assert failure.value.sqlstate == sqlstate

    assert_flat(items_db, repeat, amount(30, 500), kilobytes=2048)


JOBS = [
    "CREATE INDEX ON t USING ivfpq (v vector_l2_ops)",
    "CREATE INDEX ON t USING hnsw (v vector_l2_ops)",
    "SELECT count(*) FROM knn_join('SELECT n, v FROM t LIMIT 3000', 'TABLE t', 200)",
]


@pytest.mark.parametrize("job", JOBS)
def test_running_out_of_memory_is_an_error(db, connect, job):
    """Raises a cap on the backend's address space step by step, until the job fits."""
    db.execute("CREATE TABLE t (n int, v vector(256))")
    load(db, np.random.default_rng(1).normal(size=(amount(4000, 100_000), 256)))
    refusals, step = 0, 1024 if amount(0, 100) else 3072
    for headroom in [8 << 10, *range(64 << 10, 1 << 20, step)]:
        with connect() as capped:
            capped.execute("SELECT vector_ann_simd()")
            limit(db, capped, f"--as={(status(capped, 'VmSize') + headroom) << 10}")
            try:
                capped.execute(job)
                break
            except (psycopg.errors.OutOfMemory, psycopg.errors.InsufficientResources):
                refusals += 1
                assert one(capped, "SELECT 1") == 1
    assert refusals >= 2


@pytest.mark.skipif(not amount(0, 100), reason="for make soak")
@pytest.mark.parametrize("method", METHODS)
def test_builds_scale(db, connect, method):
    """Prints each build's time and its peak of private memory, which must follow the setting."""
    rng, rows, megabytes = np.random.default_rng(3), 0, 256
    axes, peak = rng.normal(size=(16, 128)), [0]

    def watch(_, __):
        peak[0] = max(peak[0], status(db, "RssAnon") >> 10)
        time.sleep(0.02)

    db.execute("CREATE UNLOGGED TABLE t (n int, v vector(128))")
    db.execute(f"SET maintenance_work_mem = '{megabytes}MB'; SET statement_timeout = 0")
    for wanted in (amount(0, 1_000_000), amount(0, 10_000_000)):
        while rows < wanted:
            load(db, rng.normal(size=(10_000, 16)) @ axes + 0.3 * rng.normal(size=(10_000, 128)))
            rows += 10_000
        start = time.monotonic()
        with Load([(connect, watch)]):
            db.execute(f"CREATE INDEX i ON t USING {method} (v vector_l2_ops)")
        print(f"{method}: {rows:,} rows in {time.monotonic() - start:.1f} s and {peak[0]} MB")
        assert peak[0] < 1.25 * megabytes
        db.execute("DROP INDEX i")


def load(db, vectors):
    with db.cursor().copy("COPY t FROM STDIN (FORMAT binary)") as copy:
        head = np.array([vectors.shape[1], 0], ">u2").tobytes()
        copy.set_types(["int4", "bytea"])
        for row in enumerate(vectors.astype(">f4")):
            copy.write_row([row[0], head + row[1].tobytes()])


def with_first(vectors, value):
    vectors[0] = value
    return vectors


ODD = {
    "denormals": lambda x: x * 1e-42,
    "near the limit": lambda x: x.clip(-3, 3) * 1e38,
    "constant dimensions": lambda x: x * (np.arange(12) < 2) + 5,
    "all equal": lambda x: x * 0 + 1,
    "all zero": lambda x: x * 0,
    "an outlier first": lambda x: with_first(x, 1e30),
    "a tiny row first": lambda x: with_first(x, 1e-30),
    "a common offset": lambda x: x + 1e6,
    "every magnitude": lambda x: x * 10.0 ** (np.arange(len(x))[:, None] % 70 - 35),
}
OPERATORS = {"l2": "<->", "cosine": "<=>", "ip": "<#>"}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", ODD)
def test_odd_numbers(module_db, method, shape):
    """The quick form takes one metric and one way of building for each case; the long, all."""
    cases = [(metric, grown) for grown in (False, True) for metric in OPERATORS]
    turn = (list(ODD).index(shape) + 3 * METHODS.index(method)) % len(cases)
    for metric, grown in cases if amount(0, 100) else [cases[turn]]:
        db = module_db
        db.execute("DROP TABLE IF EXISTS t; CREATE TABLE t (n int, v vector(12))")
        index = f"CREATE INDEX i ON t USING {method} (v vector_{metric}_ops)"
        db.execute(index if grown else "SELECT")
        load(db, ODD[shape](np.random.default_rng(2).normal(size=(2100, 12))))
        db.execute("VACUUM (INDEX_CLEANUP ON) t" if grown else index)
        db.execute("ANALYZE t")
        assert faults(db, "i") == []
        hits = 0
        for (query,) in db.execute("SELECT v::text FROM t WHERE n % 211 = 0").fetchall():
            distances = f"SELECT v {OPERATORS[metric]} '{query}' FROM t"
            search = f"{distances} ORDER BY 1 LIMIT 10"
            truth = np.sort([row[0] for row in db.execute(distances)])[:10]
            db.execute("SET vector_ann.target_recall = 1")
            np.testing.assert_array_equal([row[0] for row in db.execute(search)], truth)
            db.execute("RESET vector_ann.target_recall")
            found = np.array([row[0] for row in db.execute(search)])
            assert len(found) == 10 and "Seq Scan" not in plan_of(db, search)
            hits += (~(found > truth[-1])).sum()
        assert hits >= 85, (metric, grown)
