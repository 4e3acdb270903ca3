"""Many connections at once, judged by brute force in each reader's own snapshot."""

import contextlib

import psycopg
import pytest
from asking import plan
from workload import (
    INDEXES,
    METHODS,
    ROWS,
    Load,
    add_items,
    amount,
    assert_sound,
    check,
    create_items,
    faults,
    join,
    judge,
    lateral_join,
    lost_pages,
    search,
    search_of,
    truth_of,
    upkeep,
    vacuum,
    writer,
)


def maintain(db, rng):
    upkeep(db, rng)
    if rng.random() < 0.15:
        db.execute(f"REINDEX INDEX CONCURRENTLY {rng.choice(INDEXES)}")


def test_a_mixed_load(cluster, db, connect):
    create_items(db)
    writers = min(12, amount(3, 1000))
    readers = [search, search, join] * (writers // 2) + [check, lateral_join]
    actions = [writer(share, writers) for share in range(writers)] + readers + [maintain]
    with Load([(connect, action) for action in actions]) as load:
        load.run_for(amount(2, 1800), rounds=4)
    print("rounds:", load.rounds)
    vacuum(db, None)
    assert_sound(db)
    assert [lost_pages(cluster, db, method) for method in INDEXES] == [0, 0, 0]


def test_growing_from_nothing_while_indexes_are_built(db, connect):
    create_items(db, rows=0)

    def insert(db, rng):
        add_items(db, 20, rng.randrange(1 << 20))

    with Load([(connect, action) for action in (insert, insert, insert, vacuum, search)]) as load:
        load.run_for(0, rounds=ROWS // 60)
    with Load([(connect, writer(0, 1))]):
        for method in METHODS:
            db.execute(
                f"CREATE INDEX CONCURRENTLY late_{method} ON items"
                f" USING {method} ({method} vector_l2_ops)"
            )
    for method in METHODS:
        assert faults(db, method) == faults(db, f"late_{method}") == []


@pytest.mark.parametrize("exact", [False, True])
def test_an_open_cursor_outlives_its_pages(db, connect, exact):
    create_items(db)
    db.execute("DELETE FROM items WHERE id % 3 = 0")
    reader, found = connect(), {}
    reader.execute(f"SET vector_ann.target_recall = {1 if exact else 0.95}")
    reader.execute("SET cursor_tuple_fraction = 0.0001; SET enable_sort = off")
    reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    truth = {method: truth_of(reader, method, -1) for method in METHODS}
    for method in METHODS:
        cursor = f"DECLARE {method} CURSOR FOR {search_of(method, -1, 'ALL')}"
        assert method in plan(reader, cursor).splitlines()[0] + plan(reader, cursor).splitlines()[1]
        reader.execute(cursor)
        found[method] = reader.execute(f"FETCH 5 FROM {method}").fetchall()
    for round in range(3):
        vacuum(db, None)
        add_items(db, 400, first=10_000 * (round + 1))
        db.execute(f"UPDATE items SET version = version + 1 WHERE id % 5 = {round}")
        vacuum(db, None)
        for method in METHODS:
            count = "ALL" if round == 2 else 100
            found[method] += reader.execute(f"FETCH {count} FROM {method}").fetchall()
    for method in METHODS:
        judge(found[method], truth[method], ROWS, exact=True)


@pytest.fixture(scope="module")
def items_db(module_db):
    create_items(module_db)
    return module_db


@pytest.fixture
def pair(cluster, items_db):
    """Two connections to a table that tests leave much as they found it."""
    name = items_db.info.dbname
    with (
        contextlib.closing(cluster.connect(name)) as a,
        contextlib.closing(cluster.connect(name)) as b,
    ):
        yield a, b


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("queries", [None, 1, 300])
def test_serializable_refuses_write_skew(pair, method, queries):
    """Each sees that nothing is near a spot, and puts a row there."""
    spots = f"SELECT n, spot(-5) FROM generate_series(1, {queries}) n"
    sides = f"'{spots}', 'SELECT id, {method} FROM items'"
    read = f"SELECT * FROM knn_join({sides}, 1)" if queries else search_of(method, -5, 1)
    for db in pair:
        db.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
        db.execute(read)
    with pytest.raises(psycopg.errors.SerializationFailure):
        for db in pair:
            db.execute(f"INSERT INTO items ({method}) VALUES (spot(-5))")
        for db in pair:
            db.execute("COMMIT")


@pytest.mark.parametrize("method", METHODS)
def test_savepoints(pair, method):
    db, nearest = pair[0], search_of(method, -7, 1)
    before = db.execute(nearest).fetchall()
    db.execute("BEGIN; SAVEPOINT outside")
    db.execute(f"DECLARE open CURSOR FOR {search_of(method, -7, 20)}")
    found = db.execute("FETCH 2 FROM open").fetchall()
    db.execute("SAVEPOINT inside")
    db.execute(f"INSERT INTO items ({method}) VALUES (spot(-7))")
    assert db.execute(nearest).fetchone()[2] == 0
    found += db.execute("FETCH 8 FROM open").fetchall()
    with pytest.raises(psycopg.errors.DivisionByZero):
        db.execute(search_of(method, -7, 50, where="1 / (id % 5) >= 0"))
    db.execute("ROLLBACK TO inside")
    assert db.execute(nearest).fetchall() == before
    found += db.execute("FETCH ALL FROM open").fetchall()
    judge(found, truth_of(db, method, -7), 20)
    notices = []
    db.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    db.execute("ROLLBACK TO outside; COMMIT")
    assert notices == []


@pytest.mark.parametrize("method", INDEXES)
def test_parallel_plans(pair, method):
    db = pair[0]
    force = "force_parallel_mode" if db.info.server_version < 160000 else "debug_parallel_query"
    for setting in ["parallel_setup_cost", "parallel_tuple_cost", "min_parallel_table_scan_size"]:
        db.execute(f"SET {setting} = 0")
    db.execute(f"SET {force} = on; SET vector_ann.target_recall = 1")
    judge(
        db.execute(search_of(method, -1, 10)).fetchall(), truth_of(db, method, -1), 10, exact=True
    )
    nearest = (
        f"SELECT min(d) FROM (SELECT {method} <-> q.{method} d FROM items ORDER BY 1 LIMIT 2) _"
    )
    assert db.execute(f"SELECT max(({nearest})) FROM items q WHERE id % 200 = 0").fetchone() == (0,)
    db.execute("SET min_parallel_index_scan_size = 0")
    db.execute(
        "UPDATE items SET ivfpq = spot(id + 5000), hnsw = spot(id + 5000) WHERE id % 100 = 1"
    )
    db.execute("CREATE INDEX IF NOT EXISTS second_btree ON items (version)")
    db.execute("VACUUM (PARALLEL 2, INDEX_CLEANUP ON) items")
    assert faults(db, method) == []
