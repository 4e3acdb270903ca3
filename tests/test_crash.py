"""Crashes, cancels and a full disk. Recovery compares each replayed page with the original."""

import os
import random
import signal
import threading
import time

import psycopg
import pytest
from asking import one
from workload import (
    INDEXES,
    METHODS,
    Load,
    add_items,
    amount,
    assert_sound,
    create_items,
    define_spot,
    faults,
    limit,
    lost_pages,
    upkeep,
    vacuum,
    writer,
)


def crash(cluster, by_killing):
    if not by_killing:
        return cluster.restart("immediate")
    restarts = cluster.log.read_text().count("reinitializing")
    with cluster.connect() as db:
        others = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
        os.kill(one(db, f"SELECT max(pid) FROM pg_stat_activity WHERE {others}"), signal.SIGKILL)
    while cluster.log.read_text().count("reinitializing") == restarts:
        time.sleep(0.02)
    cluster.wait_until_ready()


def test_crashes_under_load(own_cluster):
    # A short delay lets the WAL of unfinished work reach the disk, so recovery stops inside it.
    own_cluster.settings |= {"wal_consistency_checking": "generic", "wal_writer_delay": "1ms"}
    own_cluster.restart()
    with own_cluster.connect() as db:
        create_items(db)
    rng, committed = random.Random(1), []

    def keep(db, rng):
        row = (
            f"(-nextval('items_id_seq'), spot({rng.randrange(1 << 20)}), spot({rng.random()}::int))"
        )
        committed.append(one(db, f"INSERT INTO items (id, ivfpq, hnsw) VALUES {row} RETURNING id"))
        time.sleep(0.02)

    # A negative id belongs to no writer's share.
    actions = [
        (own_cluster.connect, action) for action in (writer(1, 3), writer(2, 3), upkeep, keep)
    ]
    for round in range(amount(2, 200)):
        with Load(actions, seed=round, crashing=True) as load:
            load.run_for(rng.uniform(0.1, 0.5))
            crash(own_cluster, by_killing=round % 2 == 1)
        with own_cluster.connect() as db:
            assert_sound(db)
            assert one(db, "SELECT count(*) FROM items WHERE id = ANY(%s)", committed) == len(
                committed
            )
    with own_cluster.connect() as db:
        vacuum(db, None)
        assert_sound(db)
        assert [lost_pages(own_cluster, db, method) for method in INDEXES] == [0, 0, 0]


def test_unlogged_tables_and_builds_without_wal(own_cluster):
    own_cluster.settings |= {"wal_level": "minimal", "max_wal_senders": 0, "wal_skip_threshold": 0}
    own_cluster.restart()
    own_cluster.create_database("unlogged", "vector_ann")
    with own_cluster.connect() as db, own_cluster.connect("unlogged") as unlogged:
        create_items(unlogged, kind="UNLOGGED")
        with db.transaction():
            create_items(db)
        add_items(db, 50, first=5000)
    own_cluster.restart("immediate")
    with own_cluster.connect() as db, own_cluster.connect("unlogged") as unlogged:
        assert_sound(db)
        assert one(unlogged, "SELECT count(*) FROM items") == 0
        assert [faults(unlogged, method) for method in INDEXES] == [[], [], []]
        add_items(unlogged, 2100)
        unlogged.execute("VACUUM ANALYZE items")
        assert_sound(unlogged)


@pytest.mark.parametrize("method", METHODS)
def test_a_cancel_in_each_phase_of_a_build(db, connect, method):
    rows = amount(20_000, 500_000)
    columns = ", ".join(f"hashint4(n * 16 + {at})" for at in range(16))
    db.execute(
        f"CREATE TABLE t AS SELECT ARRAY[{columns}]::vector v FROM generate_series(1, {rows}) n"
    )
    db.execute("SET maintenance_work_mem = '16MB'")
    watcher, cancelled, is_built = connect(), {}, threading.Event()
    progress = "SELECT max(phase) FROM pg_stat_progress_create_index WHERE pid = %s"

    def cancel_new_phases():
        while not is_built.wait(0.001):
            phase = one(watcher, progress, db.info.backend_pid)
            if phase and phase.startswith("building") and phase not in cancelled:
                cancelled[phase] = time.monotonic()
                db.cancel_safe()

    thread, delays = threading.Thread(target=cancel_new_phases), []
    thread.start()
    try:
        while not is_built.is_set():
            try:
                db.execute(f"CREATE INDEX i ON t USING {method} (v vector_l2_ops)")
                is_built.set()
            except psycopg.errors.QueryCanceled:
                delays.append(time.monotonic() - max(cancelled.values()))
    finally:
        is_built.set()
        thread.join()
    print(dict(zip(cancelled, delays, strict=False)))
    assert len(delays) >= 2
    assert faults(db, "i") == []
    assert one(db, "SELECT count(*) FROM pg_ls_tmpdir()") == 0
    assert max(delays) < 1 or not amount(0, 100)


def test_cancelled_vacuums_lose_nothing(cluster, db):
    create_items(db)
    db.execute("DELETE FROM items WHERE id % 3 = 0")
    add_items(db, 500, first=5000)
    for milliseconds in (int(1.5**step) for step in range(1, 30)):
        try:
            db.execute(f"SET statement_timeout = {milliseconds}")
            vacuum(db, None)
            break
        except psycopg.errors.QueryCanceled:
            reset_timeout(db)
            assert [faults(db, method) for method in INDEXES] == [[], [], []]
    reset_timeout(db)
    vacuum(db, None)
    assert_sound(db)
    assert [lost_pages(cluster, db, method) for method in INDEXES] == [0, 0, 0]


def reset_timeout(db):
    try:
        db.execute("RESET statement_timeout")
    except psycopg.errors.QueryCanceled:
        reset_timeout(db)


@pytest.mark.parametrize("method", METHODS)
def test_a_full_disk(cluster, db, connect, method):
    """One backend may make no file longer than the index. Unlogged, since the WAL is longer."""
    define_spot(db)
    db.execute(
        "CREATE UNLOGGED TABLE t WITH (autovacuum_enabled = off)"
        " AS SELECT generate_series(1, 2100) id"
    )
    db.execute(f"CREATE INDEX i ON t USING {method} (spot(id, 64) vector_l2_ops)")
    cramped, size = connect(), one(db, "SELECT pg_relation_size('i')")
    cramped.execute("SET synchronous_commit = off; SELECT spot(1)")
    limit(db, cramped, f"--fsize={size}")
    for statement in ["INSERT INTO t SELECT generate_series(3000, 3300)"] * 50:
        with pytest.raises(psycopg.Error, match="could not extend file"):
            cramped.execute(statement)
    with pytest.raises(psycopg.Error, match="could not extend file"):
        cramped.execute(f"CREATE INDEX wider ON t USING {method} (spot(id, 200) vector_l2_ops)")
    assert one(db, "SELECT to_regclass('wider')") is None
    assert faults(db, "i") == []
    db.execute("INSERT INTO t VALUES (4000)")
    assert one(db, "SELECT pg_relation_size('i')") <= size + 3 * 8192
    db.execute("VACUUM (INDEX_CLEANUP ON) t")
    assert faults(db, "i") == []
    assert one(db, "SELECT id FROM t ORDER BY spot(id, 64) <-> spot(4000, 64) LIMIT 1") == 4000
