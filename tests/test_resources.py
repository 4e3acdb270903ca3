"""Memory and threads end with their statement, and running out is an error."""

import time

import numpy as np
import psycopg
import pytest
from asking import one, plan
from workload import METHODS, Load, amount, create_items, limit, load, search_of, status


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
    for headroom in [8 << 10, *range(56 << 10, 1 << 20, step)]:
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


def capped_outcomes(db, connect, statement, headrooms):
    """Whether `statement` succeeds with each number of kilobytes of address space to spare."""
    for headroom in headrooms:
        with connect() as capped:
            capped.execute("SET jit = off; SET enable_seqscan = off")
            capped.execute(f"EXPLAIN {statement}")
            limit(db, capped, f"--as={(status(capped, 'VmSize') + headroom) << 10}")
            try:
                yield bool(capped.execute(statement))
            except psycopg.errors.OutOfMemory:
                yield False


@pytest.mark.parametrize("method", METHODS)
def test_a_search_under_a_memory_cap_never_aborts(cluster, items_db, method):
    def connect():
        return cluster.connect(items_db.info.dbname)

    headrooms = [*range(0, 1024, 16 if amount(0, 100) else 128), 1 << 16]
    *_, with_room = capped_outcomes(items_db, connect, search_of(method, -1, 2400), headrooms)
    assert with_room


@pytest.mark.skipif(not amount(0, 100), reason="for make soak")
@pytest.mark.parametrize("method", METHODS)
def test_a_search_keeps_to_its_memory(db, connect, method):
    db.execute("CREATE UNLOGGED TABLE t (n int, v vector(8)); SET maintenance_work_mem = '1GB'")
    load(db, np.random.default_rng(1).normal(size=(amount(0, 1_000_000), 8)))
    db.execute(f"CREATE INDEX ON t USING {method} (v vector_l2_ops); ANALYZE t")
    db.execute("CREATE TABLE nothing AS SELECT -1 n")
    order = "ORDER BY v <-> '[1,0,0,0,0,0,0,0]' LIMIT"
    for rest in [
        f"{order} 15000",
        f"{order} 100000000",
        f"WHERE n + 0 < 0 {order} 10",
        f"WHERE (SELECT t.n) IN (TABLE nothing) {order} 10",
    ]:
        statement = f"SELECT count(*) FROM (SELECT FROM t {rest}) _"
        assert any(list(capped_outcomes(db, connect, statement, [0, 1 << 10, 1 << 12, 1 << 18])))
        with connect() as searcher:
            searcher.execute("SET vector_ann.search_memory = '16MB'; SET jit = off")
            searcher.execute("SET vector_ann.filter_strategy = index; SET enable_sort = off")
            assert "Vector Search" in plan(searcher, statement)
            before, peak = status(searcher, "RssAnon"), [0]

            def watch(_, __, searcher=searcher, peak=peak):
                peak[0] = max(peak[0], status(searcher, "RssAnon"))

            with Load([(connect, watch)]):
                searcher.execute(statement)
            print(method, rest, peak[0] - before, "kB")
            assert peak[0] - before < 1.5 * (16 << 10)


INDEX = "CREATE INDEX ON items USING"
PAST_A_LIMIT = [
    "SELECT array_fill(1, ARRAY[16001])::vector",
    "SELECT ('[' || repeat('1,', 100000) || '1]')::halfvec",
    "SELECT '{1:1}/1000000001'::sparsevec",
    "SELECT '{1:1}/1000000000'::sparsevec::vector",
    f"{INDEX} hnsw ((id::bit(128001)) bit_hamming_ops)",
    f"{INDEX} hnsw (hnsw vector_l2_ops) WITH (m = 101)",
    f"{INDEX} hnsw (hnsw vector_l2_ops) WITH (ef_construction = 1001)",
    f"{INDEX} ivfpq (ivfpq) WITH (lists = 32769)",
    f"{INDEX} ivfpq (ivfpq) WITH (code_bytes = 100000)",
    "SELECT * FROM knn_join('SELECT id, hnsw FROM items', 'SELECT id, hnsw FROM items', 100001)",
    "SELECT * FROM knn_graph('SELECT id, hnsw FROM items', 2000000000)",
    "SELECT * FROM vector_ann_recall('hnsw', 10001)",
    "SELECT * FROM vector_ann_recall('ivfpq', queries => 10001)",
    "SET hnsw.ef_search = 100001",
    "SET ivfpq.probes = 32769",
]


def test_each_limit_is_refused_for_its_own_sake_under_a_memory_cap(cluster, items_db):
    with cluster.connect(items_db.info.dbname) as capped:
        capped.execute("SET jit = off; SELECT vector_ann_simd()")
        limit(items_db, capped, f"--as={(status(capped, 'VmSize') + (96 << 10)) << 10}")
        for statement in PAST_A_LIMIT:
            with pytest.raises(psycopg.Error) as refusal:
                capped.execute(statement)
            assert refusal.value.sqlstate in ("22023", "54000"), statement
