"""Every long operation answers a cancel within a second.

The second is one of the backend's CPU time, all threads together, so a busy machine fails no test.
"""

import threading
import time

import numpy as np
import psycopg
import pytest
from workload import METHODS, amount, cpu_seconds, create_items, load

SPOTS = "(SELECT n, ivfpq q FROM items, generate_series(1, 4000) n) spots"
WORDS = "(SELECT string_agg(md5(n::text), ' ') FROM generate_series(1, {}) n)"
# Each would run for many seconds.
ENDLESS = [
    "SELECT count((SELECT id FROM items ORDER BY {method} <-> q LIMIT 1)) FROM " + SPOTS,
    f"SELECT count(*) FROM {SPOTS},"
    " LATERAL (SELECT FROM items ORDER BY {method} <-> q LIMIT 99) _",
    f"SELECT count(*) FROM knn_join('SELECT * FROM {SPOTS}',"
    " 'SELECT id, {method} FROM items', 99)",
    "SELECT * FROM vector_ann_recall('{method}', 2000, queries => 10000)",
]


@pytest.fixture(scope="module")
def items_db(module_db):
    create_items(module_db)
    module_db.execute("SET jit = off")
    return module_db


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("statement", ENDLESS)
def test_a_timeout_ends_it(items_db, method, statement):
    before = cpu_seconds(items_db)
    with pytest.raises(psycopg.errors.QueryCanceled), items_db.transaction():
        items_db.execute("SET LOCAL statement_timeout = 50")
        items_db.execute(statement.format(method=method))
    assert cpu_seconds(items_db) - before < 1


def longest_deafness(cluster, db, watcher, statement):
    """The most CPU time between two moments at which the statement could have been cancelled.

    A backend logs its memory when asked to, at just those moments, and goes on.
    """
    is_done, longest = threading.Event(), [0]

    def ask_again_and_again():
        while not is_done.wait(0.05):
            logged, before = cluster.log.stat().st_size, cpu_seconds(db)
            watcher.execute("SELECT pg_log_backend_memory_contexts(%s)", [db.info.backend_pid])
            while cluster.log.stat().st_size == logged and not is_done.is_set():
                time.sleep(0.01)
            longest[0] = max(longest[0], cpu_seconds(db) - before)

    thread = threading.Thread(target=ask_again_and_again)
    thread.start()
    try:
        db.execute(statement)
    finally:
        is_done.set()
        thread.join()
    return round(longest[0], 2)


NEAR = "v <-> (SELECT v FROM t LIMIT 1)"
SOME = "SELECT n, v FROM t LIMIT {}"
EXACTLY = "SET LOCAL vector_ann.target_recall = 1;"
LATERAL = "SELECT count(*) FROM ({}) q, LATERAL (SELECT FROM t {} ORDER BY t.v <-> q.v LIMIT 10) _"


def searched(where, limit):
    return f"SELECT count(*) FROM (SELECT FROM t WHERE {where} ORDER BY {NEAR} LIMIT {limit}) _"


def joined(queries, k, options="", targets="SELECT n, v FROM t"):
    return f"SELECT count(*) FROM knn_join('{SOME.format(queries)}', '{targets}', {k} {options})"


WITH_AN_INDEX = {
    "a large LIMIT": searched("true", 100_000),
    "a huge LIMIT": searched("true", 100_000_000),
    "no row passes": f"SET LOCAL vector_ann.filter_strategy = index; {searched('n + 0 < 0', 10)}",
    "an exact sweep": EXACTLY + searched("true", 100_000),
    "a threshold": searched(f"{NEAR} < 0.1", 10),
    "a plain index scan": "SET LOCAL enable_sort = off;" + searched("true", "ALL"),
    "a join": joined(100_000, 10),
    "a join for many rows": joined(30, 100_000),
    "an exact join": joined(5000, 10, ", recall => 1"),
    "LATERAL": LATERAL.format(SOME.format(50_000), "WHERE t.n <> q.n"),
    "a radius join": f"SELECT count(*) FROM ({SOME.format(3000)}) q JOIN t ON t.v <-> q.v < 1",
    "recall": "SELECT * FROM vector_ann_recall('i', 1000, queries => 10)",
    "info": "SELECT * FROM vector_ann_info('i')",
    "check": "SELECT * FROM vector_ann_check('i')",
}
WITHOUT = {
    "a join": joined(50_000, 10),
    "a join for many rows": joined(30, 100_000),
    "a join under l1": joined(300, 10, ", metric => 'l1'"),
    "knn_graph": f"SELECT count(*) FROM knn_graph('{SOME.format(300_000)}', 10)",
    "shingles": f"SELECT cardinality(shingles({WORDS.format(500_000)}, 9))",
    "minhash": f"SELECT minhash(shingles({WORDS.format(100_000)}, 9), 1024)",
    "jaccard": f"SELECT jaccard_similarity(s, s) FROM shingles({WORDS.format(200_000)}, 9) s",
    "lsh": "SELECT lsh_probes(array_fill(1, ARRAY[16000])::vector, 40, 1024, 65536)",
}


@pytest.mark.skipif(not amount(0, 100), reason="for make soak")
@pytest.mark.parametrize("method", [*METHODS, None])
def test_no_phase_is_deaf_for_a_second(cluster, db, connect, method):
    rng, watcher = np.random.default_rng(4), connect()
    axes = rng.normal(size=(12, 32))
    db.execute("CREATE UNLOGGED TABLE t (n int, v vector(32)) WITH (autovacuum_enabled = off)")
    for _ in range(amount(1, 100)):
        load(db, rng.normal(size=(10_000, 12)) @ axes)
    db.execute("SET statement_timeout = 0; SET maintenance_work_mem = '1GB'; ANALYZE t")
    statements = WITHOUT
    if method:
        statements = {"a build": f"CREATE INDEX i ON t USING {method} (v vector_l2_ops)"}
        statements |= WITH_AN_INDEX
        statements |= {"a delete": "DELETE FROM t WHERE n % 5 = 0", "VACUUM": "VACUUM t"}
    seconds = {}
    for name, statement in statements.items():
        seconds[name] = longest_deafness(cluster, db, watcher, statement)
        print(f"{method}, {name}: {seconds[name]} s", flush=True)
    assert 0 < max(seconds.values()) < 1
