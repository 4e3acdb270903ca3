"""What only foreign tables have: our own plan node, user mappings and local partitions."""

import contextlib
import re
import threading

import psycopg
import pytest
from asking import column, plan, wait_for
from psycopg import errors

import shards
from shards import COLUMNS, EXACT, JOIN, SEARCH, Q, agrees, join, joins_alike, sessions_of, stalled

db = shards.db
pytestmark = pytest.mark.parametrize("fleet", ["foreign"], indirect=True)


def test_only_keys_and_distances_travel(foreign, db):
    told = plan(db, SEARCH, "ANALYZE, VERBOSE")
    assert len(re.findall(r"Shard Search.*actual.* rows=\d\b", told)) == 3
    sent = re.findall(r"Remote Output: \(\S+ <-> \S+\), items_\d.(.*)", told)
    assert sent == ["id"] * 3


@pytest.mark.parametrize("kind", ["search", "join"])
def test_shards_work_side_by_side(foreign, db, kind):
    """Each shard's rows come only once all three are waiting for a lock."""
    foreign.run(
        f"""
        CREATE FUNCTION gate_{kind}() RETURNS bool STABLE LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN true; END';
        CREATE VIEW gated_{kind} AS SELECT * FROM items WHERE gate_{kind}()""",
        foreign.shards,
    )
    db.execute("BEGIN")
    for at in range(3):
        db.execute(f"ALTER FOREIGN TABLE items_{at} OPTIONS (SET table_name 'gated_{kind}')")
    with contextlib.ExitStack() as held:
        for shard in foreign.shards:
            held.enter_context(shard.connect()).execute("SELECT pg_advisory_lock(1)")
        asking = threading.Thread(target=db.execute, args=[SEARCH if kind == "search" else JOIN])
        asking.start()
        wait_for(
            lambda: (
                sessions_of(foreign, db.info.backend_pid, "wait_event = 'advisory'") == [1, 1, 1]
            )
        )
    asking.join()
    assert db.info.transaction_status == psycopg.pq.TransactionStatus.INTRANS


def test_local_partitions_and_several_on_one_server(foreign, db):
    db.execute(f"""
        {EXACT}; BEGIN;
        CREATE TABLE mixed ({COLUMNS}) PARTITION BY RANGE (id);
        CREATE TABLE mixed_0 PARTITION OF mixed FOR VALUES FROM (0) TO (3000);
        INSERT INTO mixed SELECT * FROM plain WHERE id < 3000;
        CREATE INDEX ON mixed_0 USING hnsw (v vector_l2_ops)""")
    for at in (1, 2, 3):
        server, bounds = at // 3, f"id >= {3000 * at} AND id < {3000 * at + 3000}"
        foreign.run(
            f"CREATE VIEW mixed_{at} AS SELECT * FROM items WHERE {bounds}",
            [foreign.shards[server]],
        )
        db.execute(f"""
            CREATE FOREIGN TABLE mixed_{at} (v vector(24), gone int, title text, id int, tenant int)
                SERVER server_{server};
            ALTER TABLE mixed_{at} DROP gone;
            ALTER TABLE mixed ATTACH PARTITION mixed_{at}
                FOR VALUES FROM ({3000 * at}) TO ({3000 * at + 3000})""")
    db.execute("CREATE TABLE copied AS SELECT * FROM mixed")
    tables = {"table": "mixed", "oracle": "copied"}
    told = plan(db, SEARCH.replace("items", "mixed"))
    assert (told.count("Shard Search"), told.count("Vector Search")) == (3, 1)
    assert agrees(db, f"SELECT t::text FROM @ t ORDER BY v <-> '{Q}' LIMIT 40", **tables)
    homes = f"SELECT tableoid::regclass::text, id FROM mixed ORDER BY v <-> '{Q}' LIMIT 40"
    assert all(home == f"mixed_{key // 3000}" for home, key in db.execute(homes))
    assert joins_alike(db, "SELECT id, v FROM @ WHERE tenant <> 1", **tables)


def test_a_single_foreign_table(foreign, db):
    db.execute(f"{EXACT}; CREATE TEMP TABLE copied AS SELECT * FROM items_1")
    tables = {"table": "items_1", "oracle": "copied"}
    assert "Shard Search" in plan(db, SEARCH.replace("items", "items_1"))
    assert agrees(db, SEARCH.replace("items", "@"), **tables)
    assert joins_alike(db, "SELECT id, v FROM @", **tables)
    # The shard would search approximately under a LIMIT that came without the settings.
    assert "LIMIT" not in plan(db, SEARCH.replace("items", "items_1") + " FOR UPDATE")


@pytest.mark.parametrize(
    "targets",
    [
        "SELECT id, v FROM @ ORDER BY id LIMIT 20",
        "SELECT id, v FROM @ ORDER BY id OFFSET 7000",
        "SELECT * FROM (SELECT id, v FROM (SELECT * FROM @) a ORDER BY id LIMIT 20) b",
        "(SELECT id, v FROM @ ORDER BY id LIMIT 20) UNION ALL SELECT id, v FROM @ WHERE id > 23000",
    ],
)
def test_a_limit_that_postgres_fdw_sends_holds_for_the_targets(db, targets):
    db.execute("CREATE TEMP TABLE copied AS SELECT * FROM items_1")
    assert joins_alike(db, targets, on_shards=False, table="items_1", oracle="copied")


def test_lateral_joins_ask_again_for_each_row(foreign, db):
    db.execute(EXACT)
    for where in ("t.id <> q.id", "t.tenant = q.tenant", "t.id = 7 * q.id", "q.id > 12"):
        query = f"""
            SELECT q.id, near.id FROM queries q, LATERAL (
                SELECT id FROM @ t WHERE {where} ORDER BY t.v <-> q.v LIMIT q.id - 9) near
            WHERE q.id BETWEEN 10 AND 16 ORDER BY 1, 2"""
        assert "Shard Search" in plan(db, query.replace("@", "items"))
        assert agrees(db, query)


def test_a_pruned_shard_is_not_asked(foreign, db):
    (key,) = column(db, "SELECT max(id) FROM items_0")
    with stalled(foreign, 1):
        db.execute("SET statement_timeout = '10s'")
        for value in (key, f"(SELECT {key})"):
            assert column(db, SEARCH.replace("ORDER", f"WHERE id = {value} ORDER")) == [key]


def test_what_a_shard_cannot_work_out_stays_here(foreign, db):
    db.execute(f"""
        {EXACT}; BEGIN;
        CREATE FUNCTION odd(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN $1 % 2 = 1; END'""")
    for where in ("odd(id)", "title COLLATE \"POSIX\" > 'plain 2'"):
        search = f"SELECT id FROM @ WHERE {where} AND id < 999 ORDER BY v <-> '{Q}' LIMIT 5"
        assert "Shard Search" not in plan(db, search.replace("@", "items"))
        assert agrees(db, search)
        assert joins_alike(db, f"SELECT id, v FROM @ WHERE {where} AND id < 999", on_shards=False)
    # This side of the OR is not reached, and would fail.
    db.execute("SET plan_cache_mode = force_generic_plan")
    guarded = SEARCH.replace("items", "@ WHERE %(t)s::text = '' OR tenant = %(t)s::text::int")
    assert len(agrees(db, guarded, {"t": ""}, prepare=True)) == 10
    db.execute("ALTER SERVER server_0 OPTIONS (DROP extensions)")
    assert plan(db, SEARCH).count("Shard Search") == 2
    assert agrees(db, SEARCH.replace("items", "@"))


def test_a_view_uses_its_owners_mapping(foreign, db):
    db.execute("""
        CREATE ROLE unmapped LOGIN;
        CREATE VIEW shown AS SELECT * FROM items WHERE tenant = 1;
        GRANT SELECT ON shown, items, plain, queries TO unmapped""")
    tables = {"table": "shown", "oracle": "(SELECT * FROM plain WHERE tenant = 1) t"}
    with foreign.connect(user="unmapped") as session:
        session.execute(EXACT)
        assert "Shard Search" in plan(session, SEARCH.replace("items", "shown"))
        assert agrees(session, SEARCH.replace("items", "@"), **tables)
        assert joins_alike(session, "SELECT id, v FROM @", **tables)
        for query in (SEARCH, JOIN):
            with pytest.raises(errors.UndefinedObject, match="user mapping not found"):
                session.execute(query)


def test_a_condition_that_could_leak_hidden_rows_stays_here(foreign, db):
    db.execute("""
        BEGIN;
        CREATE ROLE guest;
        GRANT SELECT ON items, queries TO guest;
        ALTER TABLE items ENABLE ROW LEVEL SECURITY;
        CREATE POLICY few ON items USING (id < 9)""")
    for at in range(3):
        db.execute(f"""
            CREATE USER MAPPING FOR guest SERVER server_{at}
            OPTIONS (user 'postgres', password_required 'false')""")
    db.execute("SET ROLE guest")
    for where, is_sent in [("tenant = 1", True), ("substr(title, 7)::int > 0", False)]:
        search = SEARCH.replace("ORDER", f"WHERE {where} ORDER")
        call = join(f"SELECT id, v FROM items WHERE {where}").replace("join", "join_explain")
        assert ("Shard Search" in plan(db, search)) == is_sent
        assert (column(db, f"SELECT plan FROM {call}") == ["on shards"]) == is_sent
