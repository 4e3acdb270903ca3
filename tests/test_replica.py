"""Standbys, point-in-time recovery, dumps and pg_upgrade."""

import os

import pytest
from asking import one, wait_for
from workload import (
    METHODS,
    Load,
    add_items,
    amount,
    assert_sound,
    check,
    create_items,
    join,
    lateral_join,
    search,
    upkeep,
    vacuum,
    writer,
)

from scripts.cluster import Cluster
from scripts.installation import Installation

CONTENTS = "SELECT md5(string_agg(items::text, '' ORDER BY id)) FROM items"


def assert_usable(db, contents):
    assert one(db, CONTENTS) == contents
    assert_sound(db)
    add_items(db, 100, first=9000)
    db.execute("DELETE FROM items WHERE id % 9 = 0")
    vacuum(db, None)
    assert_sound(db)


def test_a_standby_under_load_and_after_promotion(own_cluster):
    # The table's clean-up waits for the standby's queries. The index reuses its pages regardless.
    settings = own_cluster.settings | {"max_standby_streaming_delay": -1}
    with own_cluster.connect() as primary:
        create_items(primary)
        primary.execute("SELECT pg_create_physical_replication_slot('keep_wal', true)")
        with Cluster(settings, standby_of=own_cluster) as standby, standby.connect() as db:
            changes = [(own_cluster.connect, each) for each in (writer(0, 2), writer(1, 2), upkeep)]
            reads = [
                (standby.connect, each) for each in (search, search, join, lateral_join, check)
            ]
            with Load(changes + reads) as load:
                load.run_for(amount(1, 300), rounds=5)
            end = one(primary, "SELECT pg_current_wal_flush_lsn()")
            wait_for(lambda: one(db, "SELECT pg_last_wal_replay_lsn() >= %s", end))
            assert_sound(db)
            assert one(db, "SELECT pg_promote()")
            assert_usable(db, one(primary, CONTENTS))


def test_point_in_time_recovery(own_cluster):
    with own_cluster.connect() as primary:
        primary.execute("SELECT pg_create_physical_replication_slot('keep_wal', true)")
        with Cluster(own_cluster.settings, standby_of=own_cluster) as copy:
            copy.settings |= {"recovery_target_name": "then", "recovery_target_action": "promote"}
            copy.restart()
            create_items(primary)
            primary.execute("DELETE FROM items WHERE id % 4 = 0")
            vacuum(primary, None)
            contents = one(primary, CONTENTS)
            primary.execute("SELECT pg_create_restore_point('then')")
            primary.execute("TRUNCATE items")
            with copy.connect() as db:
                wait_for(lambda: one(db, "SELECT NOT pg_is_in_recovery()"))
                assert_usable(db, contents)


def test_dump_and_restore(cluster, database, db):
    create_items(db)
    db.execute("ALTER INDEX hnsw SET (m = 24); ALTER INDEX ivfpq SET (lists = 20)")
    dump, contents = cluster.run("pg_dump", cluster.dsn(database)), one(db, CONTENTS)
    db.execute("DROP TABLE items; DROP EXTENSION vector_ann CASCADE")
    cluster.run("psql", "-X", "-v", "ON_ERROR_STOP=1", cluster.dsn(database), stdin=dump)
    db.execute("ANALYZE items")
    options = [
        one(db, "SELECT reloptions FROM pg_class WHERE relname = %s", name) for name in METHODS
    ]
    assert options == [["lists=20"], ["m=24"]]
    assert_usable(db, contents)


@pytest.mark.skipif("OLD_PG_CONFIG" not in os.environ, reason="needs an older installation too")
def test_pg_upgrade():
    older = Installation(os.environ["OLD_PG_CONFIG"])
    with Cluster(installation=older) as old, Cluster() as new:
        with old.connect() as db:
            db.execute("CREATE EXTENSION vector_ann")
            create_items(db)
            add_items(db, 100, first=5000)
            contents = one(db, CONTENTS)
        old.stop()
        new.stop()
        places = ["-b", old.bindir, "-B", new.bindir, "-d", old.data, "-D", new.data]
        new.run("pg_upgrade", "-U", "postgres", "--no-sync", *places)
        new.start()
        with new.connect() as db:
            db.execute("ANALYZE items")
            assert_usable(db, contents)
