"""ivfpq WITH (refine = off) and WITH (rotation = ...), and vector_ann_refine."""

import numpy as np
import psycopg
import pytest
from asking import one, plan
from neighbours import clustered, literal, make_table, recall
from psycopg import errors
from test_ivfpq import info, measured
from workload import faults, load

from scripts.cluster import Cluster

PAST = "SELECT v FROM t WHERE id < 12"


@pytest.fixture
def t(db):
    make_table(db, "t", 3000, seed=1)
    db.execute("CREATE INDEX t_v ON t USING ivfpq (v) WITH (refine = off, code_bytes = 4)")
    return db


def refine(db, queries=PAST, share=0.1):
    return one(db, "SELECT vector_ann_refine('t_v', %s, %s)", queries, share)


def rows_checked(db):
    search = "SELECT 1 FROM t ORDER BY v <-> (SELECT v FROM t WHERE id = 3) LIMIT 10"
    [plan] = one(db, f"EXPLAIN (ANALYZE, FORMAT json) {search}")
    return sum(node.get("Rows Checked", 0) for node in plan["Plan"]["Plans"])


def test_options_are_used_and_checked(t):
    small = info(t)
    assert (small["refined rows"], small["bytes: refinement codes"]) == (0, 0)
    for options, axes, refined in [
        ("rotation = fixed", False, True),
        ("rotation = 'Learned', refine", True, True),
        ("ROTATION = LEARNED, refine = false", True, False),
    ]:
        t.execute(f"DROP INDEX t_v; CREATE INDEX t_v ON t USING ivfpq (v) WITH ({options})")
        assert (info(t)["learned axes"] > 0, info(t)["refined rows"] > 0) == (axes, refined)
        assert measured(t) > 0.92
        assert faults(t, "t_v") == []
    for option, message in [("rotation = opq", '"auto", "fixed"'), ("refine = some", "boolean")]:
        with pytest.raises(errors.InvalidParameterValue, match=message):
            t.execute(f"CREATE INDEX ON t USING ivfpq (v) WITH ({option})")


def test_every_kind_of_query_is_right(t):
    t.execute("ALTER INDEX t_v SET (refine = on)")  # which changes nothing until REINDEX
    distance = f"v <-> '{literal(clustered(1, seed=2)[0])}'"
    search = f"SELECT id, {distance} FROM t WHERE tenant = 1 ORDER BY 2"
    truth = sorted(
        t.execute(search.removesuffix("ORDER BY 2")), key=lambda row: (row[1] is None, row[1])
    )
    assert recall(t.execute(f"{search} LIMIT 100").fetchall(), truth[:100]) > 0.9
    t.execute("SET enable_seqscan = off")
    assert "Index Scan" in plan(t, search)
    assert [row[1] for row in t.execute(search)] == [row[1] for row in truth]
    t.execute("ALTER INDEX t_v SET (refine = off); SET vector_ann.target_recall = 1")
    assert "Sort" in plan(t, search)
    assert t.execute(f"{search} LIMIT 100").fetchall() == truth[:100]

    make_table(t, "q", 400, seed=3)
    lateral = """
        SELECT q.id, near.id FROM q,
        LATERAL (SELECT id FROM t WHERE v IS NOT NULL ORDER BY v <-> q.v LIMIT 5) near
        WHERE q.id > 8"""
    t.execute("RESET enable_seqscan")
    exact = t.execute(lateral).fetchall()
    joined = "SELECT query_id, target_id FROM knn_join(%s, 'SELECT id, v FROM t', 5, method => %s)"
    queries = "SELECT id, v FROM q WHERE id > 8"
    assert sorted(t.execute(joined, [queries, "exact"])) == sorted(exact)
    t.execute("RESET vector_ann.target_recall")
    for found in (t.execute(lateral), t.execute(joined, [queries, "pq_verify"])):
        assert found.rowcount == len(exact)
        assert recall(found.fetchall(), exact) > 0.92


@pytest.mark.parametrize(
    ("storage", "key"), [("EXTERNAL", "v"), ("EXTENDED", "(v::halfvec(1100)) halfvec_l2_ops")]
)
def test_vacuum_clusters_from_dead_and_toasted_rows(db, connect, storage, key):
    """An old snapshot still finds its rows. Those whose values have gone are dropped."""
    db.execute(f"""
        CREATE TABLE t (n int, v vector(1100)) WITH (autovacuum_enabled = off, fillfactor = 70);
        ALTER TABLE t ALTER v SET STORAGE {storage}""")
    vectors = np.random.default_rng(4).normal(size=(2300, 1100))
    vectors[:, 700:] = 0  # compressible, and still out of line
    load(db, vectors[:300])
    db.execute(f"CREATE INDEX t_v ON t USING ivfpq ({key}) WITH (refine = off, rotation = fixed)")
    db.execute("DELETE FROM t WHERE n < 10")
    toast = one(db, "SELECT reltoastrelid::regclass::text FROM pg_class WHERE relname = 't'")
    old = connect()
    old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    db.execute(f"VACUUM {toast}")
    db.execute("UPDATE t SET n = n WHERE n % 2 = 0; DELETE FROM t WHERE n % 3 = 0")
    load(db, vectors[300:])
    # Unlike VACUUM, this leaves the table's dead rows where they are.
    assert refine(db, "SELECT v FROM t LIMIT 1", 0) == 0
    assert info(db)["lists"] > 1
    assert 2290 <= info(db)["rows"] < 2300 + 145
    column, kind = key.split()[0], "vector" if key == "v" else "halfvec"
    for n in (12, 15, 298):
        search = f"SELECT n FROM t ORDER BY {column} <-> '{literal(vectors[n])}'::{kind} LIMIT 1"
        assert "t_v" in plan(old, search)
        assert one(old, search) == n
    old.execute("COMMIT")
    db.execute("DELETE FROM t WHERE n > 400")
    db.execute("VACUUM t")
    assert info(db)["rows"] == one(db, "SELECT count(*) FROM t")
    assert faults(db, "t_v") == []


def test_versions_from_before_the_index_are_not_read(db, connect):
    db.execute(
        "CREATE TABLE t (n int, v vector(24)) WITH (autovacuum_enabled = off, fillfactor = 30)"
    )
    load(db, clustered(100, seed=5))
    connect().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    db.execute("UPDATE t SET v = v + v")
    with db.transaction(force_rollback=True):
        db.execute("UPDATE t SET v = v + v")
    db.execute("CREATE INDEX t_v ON t USING ivfpq (v) WITH (refine = off)")
    load(db, clustered(2000, seed=6))
    db.execute("VACUUM t")
    assert info(db)["lists"] > 1
    assert faults(db, "t_v") == []


def test_finer_codes_spare_the_table_and_last(own_cluster):
    with own_cluster.connect() as db:
        make_table(db, "t", 3000, seed=1)
        db.execute("CREATE INDEX t_v ON t USING ivfpq (v) WITH (refine = off, code_bytes = 4)")
        before = rows_checked(db)
        assert refine(db, "SELECT id, v::halfvec FROM t WHERE id IN (3, 7);") == 299
    own_cluster.restart("immediate")
    with own_cluster.connect() as db:
        assert info(db)["refined rows"] == 299
        assert rows_checked(db) < before / 2
        db.execute("INSERT INTO t SELECT -id - n, 0, '', v + v FROM t, generate_series(1, 2) n")
        db.execute("VACUUM t")
        assert (info(db)["refined rows"], info(db)["rows when trained"] > 8000) == (299, True)
        with (
            Cluster(own_cluster.settings, standby_of=own_cluster) as standby,
            standby.connect() as reader,
        ):
            assert (info(reader)["refined rows"], faults(reader, "t_v")) == (299, [])
            with pytest.raises(errors.ReadOnlySqlTransaction, match="during recovery"):
                refine(reader)
        assert refine(db, f"{PAST} AND false", 0) == 0


def test_bad_arguments_change_nothing(t):
    refine(t)
    t.execute("CREATE INDEX whole ON t USING ivfpq (v); CREATE INDEX ordinary ON t (id)")
    for arguments, sqlstate, message in [
        (f"'t', '{PAST}'", "42809", "not an hnsw or ivfpq index"),
        (f"'ordinary', '{PAST}'", "42809", "not an hnsw or ivfpq index"),
        (f"'whole', '{PAST}'", "55000", "refine = off"),
        (f"'t_v', '{PAST}', 10", "22023", "share cannot be 10"),
        (f"'t_v', '{PAST}', 'NaN'", "22023", "share cannot be NaN"),
        ("'t_v', 't'", "22023", "not a name"),
        ("'t_v', 'SELECT v, id FROM t'", "22023", "last column"),
        ("'t_v', 'SELECT v::sparsevec FROM t'", "22023", "vector or halfvec"),
        ("'t_v', 'SELECT NULL::vector'", "22023", "yields no vector"),
        ("'t_v', $$SELECT '[1,2]'::vector$$", "22000", "dimensions 24 and 2"),
        ("'t_v', 'DELETE FROM t RETURNING v'", "22023", "one SELECT"),
        ("'t_v', 'SELECT v FROM t; DROP TABLE t'", "22023", "one SELECT"),
        ("'t_v', 'SELECT v FROM t FOR UPDATE'", "25006", "only read"),
    ]:
        with pytest.raises(psycopg.Error, match=message) as raised:
            t.execute(f"SELECT vector_ann_refine({arguments})")
        assert raised.value.sqlstate == sqlstate
    with pytest.raises(errors.ReadOnlySqlTransaction), t.transaction():
        t.execute("SET TRANSACTION READ ONLY")
        refine(t)
    assert info(t)["refined rows"] == 299


def test_it_is_for_the_owner_and_lends_no_rights(t):
    with t.transaction(force_rollback=True):
        t.execute("""
            CREATE ROLE keeper; CREATE ROLE visitor;
            CREATE TABLE secret AS SELECT v FROM t LIMIT 5;
            CREATE FUNCTION same(v vector) RETURNS vector IMMUTABLE LANGUAGE plpgsql
                AS $$BEGIN ASSERT current_user = 'keeper'; RETURN v; END$$;
            ALTER TABLE t OWNER TO keeper; GRANT ALL ON t TO visitor;
            DROP INDEX t_v; CREATE INDEX t_v ON t USING ivfpq (same(v)) WITH (refine = off)""")
        assert refine(t, "TABLE secret") == 299
        for role, queries, message in [
            ("visitor", PAST, "owner"),
            ("keeper", "TABLE secret", "secret"),
        ]:
            with pytest.raises(errors.InsufficientPrivilege, match=message), t.transaction():
                t.execute(f"SET LOCAL ROLE {role}")
                refine(t, queries)
        t.execute("SET LOCAL ROLE keeper")
        assert refine(t, share=0.05) == 150
