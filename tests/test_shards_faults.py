"""Shards that are slow or down, users without rights, and bad requests."""

import base64
import functools
import re
import socket
import struct
import threading

import psycopg
import pytest
from asking import column, wait_for
from psycopg import errors

import shards
from scripts.fleet import HOST, Citus
from shards import (
    COLUMNS,
    EXACT,
    JOIN,
    SEARCH,
    Q,
    agrees,
    joins_alike,
    name_of,
    rows,
    sessions_of,
    shard_table,
    stalled,
)

db = shards.db


def test_the_users_own_privileges_and_row_security_apply(fleet):
    fleet.spread("secret", COLUMNS, "plain WHERE id < 600")
    fleet.add_reader("ann", "secret")
    fleet.run("GRANT SELECT ON plain, queries TO ann")
    fleet.run("ALTER TABLE secret ENABLE ROW LEVEL SECURITY")
    fleet.run("CREATE POLICY own ON secret USING (tenant = length(current_user))")
    tables = {"table": "secret", "oracle": "(SELECT * FROM plain WHERE id < 600 AND tenant = 3) t"}
    with fleet.connect(user="ann") as ann:
        assert agrees(ann, f"SELECT id FROM @ ORDER BY v <-> '{Q}' LIMIT 20", **tables)
        assert joins_alike(ann, "SELECT id, v FROM @", **tables)
        for query in (SEARCH, JOIN):
            with pytest.raises(errors.InsufficientPrivilege):
                ann.execute(query)
        with fleet.connect(fleet.shards[1]) as shard:
            shard.execute(f"REVOKE SELECT ON {shard_table(shard, 'secret')} FROM ann")
        for query in (SEARCH, JOIN):
            with pytest.raises(errors.InsufficientPrivilege, match=name_of(fleet, 1)):
                ann.execute(query.replace("items", "secret"))


@pytest.mark.parametrize("query", [SEARCH, JOIN], ids=["search", "join"])
def test_a_cancel_or_a_timeout_reaches_a_slow_shard(fleet, db, query):
    waiting = "wait_event_type = 'Lock'"
    sessions = functools.partial(sessions_of, fleet, db.info.backend_pid)
    expected = rows(db, query)
    with stalled(fleet, 1):
        cancel = threading.Thread(
            target=lambda: (wait_for(lambda: any(sessions(waiting))), db.cancel_safe())
        )
        cancel.start()
        with pytest.raises(errors.QueryCanceled):
            db.execute(query)
        cancel.join()
        wait_for(lambda: not any(sessions(waiting)))
        db.execute("SET statement_timeout = '300ms'")
        with pytest.raises(errors.QueryCanceled) as timeout:
            db.execute(query)
        # Citus does not tell which worker it was waiting for.
        assert isinstance(fleet, Citus) or re.search(name_of(fleet, 1), str(timeout.value))
        wait_for(lambda: not any(sessions(waiting)))
    db.execute("RESET statement_timeout")
    assert rows(db, query) == expected
    assert sessions() == [1, 1, 1]
    assert not any(sessions("state <> 'idle'"))
    db.close()
    wait_for(lambda: not any(sessions()))


def test_a_shards_own_timeout_names_it(fleet):
    fleet.add_reader("hasty", "items")
    fleet.run("GRANT SELECT ON queries TO hasty")
    fleet.run("ALTER ROLE hasty SET statement_timeout = '200ms'", fleet.shards)
    with fleet.connect(user="hasty") as hasty, stalled(fleet, 2):
        for query in (SEARCH, JOIN):
            with pytest.raises(errors.QueryCanceled, match=name_of(fleet, 2)):
                hasty.execute(query)


@pytest.mark.parametrize("query", [SEARCH, JOIN], ids=["search", "join"])
def test_a_shard_that_is_lost_in_mid_query_is_named(fleet, db, query):
    expected, waiting = rows(db, query), "wait_event_type = 'Lock'"

    def lose_it():
        wait_for(lambda: any(sessions_of(fleet, db.info.backend_pid, waiting)))
        ending = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {waiting}"
        fleet.run(ending, fleet.shards[:1])

    with stalled(fleet, 0):
        losing = threading.Thread(target=lose_it)
        losing.start()
        with pytest.raises(psycopg.OperationalError, match=name_of(fleet, 0)):
            db.execute(query)
        losing.join()
    assert rows(db, query) == expected


@pytest.mark.parametrize("query", [SEARCH, JOIN])
def test_a_shards_error_keeps_its_code_and_shows_no_sql(foreign, query):
    foreign.run(
        """
        CREATE OR REPLACE FUNCTION refuse() RETURNS bool STABLE LANGUAGE plpgsql
            AS $$BEGIN RAISE 'refused' USING ERRCODE = 'PT403'; END$$;
        CREATE OR REPLACE VIEW refusing AS SELECT * FROM items WHERE refuse()""",
        [foreign.shards[1]],
    )
    with foreign.connect() as db, db.transaction(force_rollback=True):
        db.execute("ALTER FOREIGN TABLE items_1 OPTIONS (SET table_name 'refusing')")
        with pytest.raises(psycopg.Error, match='^refused .shard "items_1" on server') as raised:
            db.execute(query)
    assert raised.value.sqlstate == "PT403"
    assert "SELECT" not in (raised.value.diag.context or "")


def test_a_shard_that_does_not_answer_a_connection_is_named(foreign):
    with foreign.connect() as db, socket.create_server((HOST, 0)) as silent:
        # In PostgreSQL 15, postgres_fdw answers no cancel while it connects.
        error = (
            errors.QueryCanceled if db.info.server_version >= 160000 else psycopg.OperationalError
        )
        port = silent.getsockname()[1]
        for query in (SEARCH, JOIN):
            db.execute(f"""
                BEGIN;
                ALTER SERVER server_1 OPTIONS (SET port '{port}', ADD connect_timeout '2');
                SET LOCAL statement_timeout = '500ms'""")
            with pytest.raises(error, match=name_of(foreign, 1)):
                db.execute(query)
            db.rollback()


def test_settings_are_not_lost_by_a_late_load(citus):
    first = "SELECT id FROM @ ORDER BY v <-> (SELECT v FROM queries WHERE id = 5) LIMIT 5"
    with citus.connect() as db:
        db.execute(EXACT)
        with pytest.raises(errors.ObjectNotInPrerequisiteState, match="shared_preload_libraries"):
            db.execute(first.replace("@", "items"))
        assert agrees(db, first)


def test_a_shard_that_is_down_is_named(fleet, db):
    expected = [rows(db, query) for query in (SEARCH, JOIN)]
    fleet.shards[2].stop()
    try:
        for query in (SEARCH, JOIN, SEARCH):
            with pytest.raises(psycopg.OperationalError, match=name_of(fleet, 2)):
                db.execute(query)
    finally:
        fleet.shards[2].start()
    assert [rows(db, query) for query in (SEARCH, JOIN)] == expected


def test_a_shard_refuses_a_request_that_is_not_ours(fleet, db):
    def ask(words, k=1, layout=0, recall=1.0):
        nan = float("nan")
        head = struct.pack("<I4BI5fd", 1, layout, 0, 0, 0, k, recall, 0.8, nan, nan, nan, 1e30)
        request = base64.b64encode(head + words).decode()
        targets = f"SELECT id, v{'::sparsevec' if layout else ''} FROM queries"
        return column(db, "SELECT vector_ann_shard_join(%s, %s)", targets, request)

    dense = struct.pack("<I24f", 24, *range(24))
    sparse = struct.Struct("<4I2f").pack
    assert len(ask(dense, k=10**9)[0]) == len(ask(sparse(5, 24, 1, 23, 1, 1), 999, 2)[0]) > 199 * 24
    for bad in (
        {"words": dense[:-4]},
        {"words": dense[:-1]},
        {"words": dense[:-4] + struct.pack("<f", float("inf"))},
        {"words": dense, "k": 0},
        {"words": dense, "recall": 2},
        {"words": dense, "layout": 3},
        {"words": sparse(5, 24, 1, 24, 1, 1), "layout": 2},
        {"words": sparse(5, 24, 2, 1, 1, 1), "layout": 2},
    ):
        with pytest.raises(errors.ProtocolViolation):
            ask(**bad)
    with pytest.raises(errors.InvalidParameterValue):
        db.execute("SELECT vector_ann_shard_settings(0.9, 4, 0, 0, 0, true)")
    db.execute("SELECT vector_ann_shard_settings(0.5, 0, 0, 0, 0, true)")
    assert column(db, "SHOW vector_ann.target_recall") == ["0.95"]
