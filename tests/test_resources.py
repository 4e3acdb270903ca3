"""Memory and threads end with their statement, and running out is an error."""

import time

import numpy as np
import psycopg
import pytest
from workload import METHODS, amount, create_items, limit, load, one, status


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
