"""Nothing shows a role more than its SELECTs would, or lends it another's rights."""

import psycopg
import pytest
from asking import one, plan
from workload import METHODS, create_items, faults, judge, search_of, truth_of

INSPECTORS = ["vector_ann_info", "vector_ann_check", "vector_ann_recall"]


@pytest.fixture(scope="module")
def items_db(module_db):
    create_items(module_db)
    return module_db


@pytest.fixture
def db(items_db):
    """A superuser, in a transaction that is rolled back. There is a role `visitor`."""
    with items_db.transaction(force_rollback=True):
        items_db.execute("CREATE ROLE visitor")
        yield items_db


def assert_denied(db, statement):
    with pytest.raises(psycopg.errors.InsufficientPrivilege), db.transaction():
        db.execute(statement)


def join_of(method, queries=1, table="items"):
    side = f"SELECT n, spot(-1) FROM generate_series(1, {queries}) n"
    joined = f"knn_join('{side}', 'SELECT id, {method} FROM {table}', 10)"
    return f"SELECT target_id, 0, distance FROM {joined} WHERE query_id = 1 ORDER BY rank"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("grant", ["INSERT", "SELECT (id, version)"])
def test_no_reading_without_select(db, method, grant):
    db.execute(f"GRANT {grant} ON items TO visitor; SET LOCAL ROLE visitor")
    for statement in [search_of(method, -1, 10), join_of(method), join_of(method, 300)]:
        assert_denied(db, statement)
    for function in INSPECTORS:
        assert_denied(db, f"SELECT * FROM {function}('{method}')")


@pytest.mark.parametrize("method", METHODS)
def test_row_security(db, method):
    truth = truth_of(db, method, -1, "id % 3 = 0")
    db.execute("""
        GRANT SELECT ON items TO visitor;
        ALTER TABLE items ENABLE ROW LEVEL SECURITY;
        CREATE POLICY thirds ON items USING (id % 3 = 0);
        CREATE FUNCTION peek(id bigint) RETURNS bool LANGUAGE plpgsql COST 0.0001
            AS 'BEGIN ASSERT id % 3 = 0; RETURN true; END';
        SET LOCAL ROLE visitor
    """)
    for statement in [search_of(method, -1, 10, "peek(id)"), join_of(method), join_of(method, 300)]:
        judge(db.execute(statement).fetchall(), truth, 10)
    for function in INSPECTORS:
        assert_denied(db, f"SELECT * FROM {function}('{method}')")
    told = plan(db, search_of(method, -1, 10), "ANALYZE")
    assert f"Index Name: {method}" in told
    assert not any(count in told for count in ["Rows Checked", "Codes Read", "Nodes Read"])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("options", ["security_barrier", "security_invoker = off"])
def test_a_view_gives_just_its_rows(db, method, options):
    truth = truth_of(db, method, -1, "id % 3 = 0")
    db.execute(f"CREATE VIEW thirds WITH ({options}) AS SELECT * FROM items WHERE id % 3 = 0")
    db.execute("GRANT SELECT ON thirds TO visitor; SET LOCAL ROLE visitor")
    searched = search_of(method, -1, 10).replace("items", "thirds")
    for statement in [searched, join_of(method, 1, "thirds"), join_of(method, 300, "thirds")]:
        judge(db.execute(statement).fetchall(), truth, 10)


@pytest.mark.parametrize("function", ["vector_ann_check", "vector_ann_recall"])
def test_an_index_expression_runs_as_its_owner(db, function):
    db.execute("""
        CREATE SCHEMA own AUTHORIZATION visitor;
        SET LOCAL ROLE visitor;
        CREATE FUNCTION own.same(v vector) RETURNS vector IMMUTABLE LANGUAGE plpgsql
            AS $$ BEGIN ASSERT current_user = 'visitor'; RETURN v; END $$;
        CREATE TABLE own.t AS SELECT spot(n) v FROM generate_series(1, 20) n;
        CREATE INDEX i ON own.t USING ivfpq (own.same(v)) WHERE own.same(v) IS NOT NULL;
        RESET ROLE
    """)
    db.execute(f"SELECT * FROM {function}('own.i')")
    assert one(db, "SELECT current_user") == "postgres"


def test_the_queries_of_a_recall_run_as_the_caller(db):
    db.execute("CREATE TABLE secret AS SELECT spot(1); GRANT SELECT ON items TO visitor")
    db.execute("SET LOCAL ROLE visitor")
    assert one(db, "SELECT searches FROM vector_ann_recall('ivfpq', 'SELECT spot(1)')") == 1
    assert_denied(db, "SELECT * FROM vector_ann_recall('ivfpq', 'TABLE secret')")


@pytest.mark.parametrize("method", METHODS)
def test_odd_names_and_a_misleading_search_path(db, method):
    table, column, index = '"a ""b""; --"', '"v\'); --"', '"%s {} \'"'
    db.execute(f"CREATE TABLE {table} AS SELECT id, {method} {column} FROM items")
    db.execute(f"CREATE INDEX {index} ON {table} USING {method} ({column} vector_l2_ops)")
    db.execute("""
        CREATE SCHEMA decoy;
        CREATE TYPE decoy.vector AS (n int);
        CREATE FUNCTION decoy.l2_distance(public.vector, public.vector) RETURNS float8 RETURN 1 / 0;
        CREATE OPERATOR decoy.<-> (
            FUNCTION = decoy.l2_distance, LEFTARG = public.vector, RIGHTARG = public.vector
        );
        CREATE FUNCTION decoy.vector_ann_recall(regclass, int, text) RETURNS int RETURN 1 / 0;
        SET LOCAL search_path = decoy, public, pg_catalog
    """)
    assert faults(db, index) == []
    assert one(db, "SELECT recall FROM vector_ann_recall(%s, 'SELECT spot(1)')", index) > 0.5
    sides = ["SELECT 1, spot(1)", f"SELECT id, {column} FROM {table}"]
    assert one(db, "SELECT distance FROM knn_join(%s, %s, 1)", *sides) == 0
