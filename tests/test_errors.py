"""An error in a user's own code, and a name in any encoding, come through as they went in."""

import psycopg
import pytest
from asking import plan
from neighbours import clustered, literal, make_table

Q = literal(clustered(1, seed=3)[0])
ALL, REFUSED = "SELECT id, v FROM items", "SELECT id, v FROM items WHERE refuse(id)"
FIELDS = ["sqlstate", "message_primary", "message_detail", "message_hint", "constraint_name"]


def lateral(outer="true", inner="true"):
    return f"""
        SELECT n.id FROM items q, LATERAL (
            SELECT id FROM items t WHERE {inner} ORDER BY t.v <-> q.v LIMIT 3) n WHERE {outer}"""


# Each statement, and what its plan or its error's context says of ours.
STATEMENTS = [
    (f"{REFUSED} ORDER BY v <-> '{Q}' LIMIT 5", "Vector Search"),
    (f"SELECT refuse(id) FROM items ORDER BY v <-> '{Q}' LIMIT 5 FOR UPDATE", "Vector Search"),
    (lateral(outer="refuse(q.id)"), "kNN Batch"),
    (lateral(inner="refuse(t.id)"), "kNN Join"),
    (f"SELECT * FROM knn_join('{REFUSED}', '{ALL}', 3)", "while reading queries"),
    (f"SELECT * FROM knn_join('{ALL}', '{REFUSED}', 3)", "while reading targets"),
    (f"SELECT * FROM knn_graph('{REFUSED}', 3)", "while reading rows"),
    (f"SELECT * FROM vector_ann_recall('café', 3, '{REFUSED}')", ""),
    ("CREATE INDEX ON items USING hnsw (v vector_l2_ops) WHERE refuse(id)", ""),
]


@pytest.fixture(scope="module", params=["UTF8", "EUC_JP"])
def db(cluster, request):
    name = f"errors_{request.param.lower()}"
    with cluster.connect() as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING {request.param}")
    with cluster.connect(name, client_encoding="UTF8") as db:
        db.execute("CREATE EXTENSION vector_ann")
        make_table(db, "items", 600, seed=1)
        db.execute("""
            CREATE INDEX café ON items USING hnsw (v vector_l2_ops);
            CREATE FUNCTION refuse(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$
            BEGIN
                RAISE 'refusé' USING ERRCODE = 'PT403', DETAIL = 'd', HINT = 'h', CONSTRAINT = 'c';
            EXCEPTION WHEN others THEN
                RAISE;
            END $$""")
        yield db


def error_of(db, statement):
    with pytest.raises(psycopg.Error) as caught:
        db.execute(statement)
    return caught.value.diag


@pytest.mark.parametrize("statement, ours", STATEMENTS)
def test_an_error_keeps_its_code_its_fields_and_its_context(db, statement, ours):
    found, expected = error_of(db, statement), error_of(db, REFUSED)
    assert [getattr(found, name) for name in FIELDS] == [getattr(expected, name) for name in FIELDS]
    assert found.context.count(expected.context) == 1
    assert ours in found.context or ours in plan(db, statement)


def test_so_does_one_from_an_index_expression(db):
    db.execute("""
        CREATE FUNCTION touchy(v vector) RETURNS vector IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN
            IF current_setting('application_name') = 'touchy' THEN PERFORM public.refuse(0); END IF;
            RETURN v;
        END $$;
        CREATE TABLE grown (v vector) WITH (autovacuum_enabled = off);
        CREATE INDEX small ON grown USING ivfpq (touchy(v)) WITH (refine = off);
        INSERT INTO grown SELECT ARRAY[n % 50, n / 50] FROM generate_series(1, 2100) n;
        SET application_name = touchy""")
    checks = [f"SELECT vector_ann_{name}('small')" for name in ("check", "recall")]
    for statement in ["VACUUM grown", *checks]:
        assert error_of(db, statement).sqlstate == "PT403", statement


def test_errors_that_a_filter_catches_are_not_taken_for_a_later_one(db):
    db.execute("""
        CREATE FUNCTION lenient(int) RETURNS bool STABLE LANGUAGE plpgsql AS $$
        BEGIN RETURN refuse($1); EXCEPTION WHEN SQLSTATE 'PT403' THEN RETURN true; END $$""")
    call = f"SELECT * FROM knn_join('{ALL} WHERE lenient(id)', '{ALL} WHERE {{}}', 1)"
    assert db.execute(call.format("true")).fetchall()
    assert error_of(db, call.format("1 / (id - id) = 1")).sqlstate == "22012"


def test_a_mistake_in_a_side_is_pointed_at(db):
    side = "SELECT id, é FROM items"
    error = error_of(db, f"SELECT * FROM knn_join('{ALL}', '{side}', 1)")
    assert error.message_primary == 'column "é" does not exist'
    assert (error.internal_query, error.internal_position) == (side, "12")
    assert (error.message_detail, error.statement_position) == (f"In targets: {side}", None)


def test_an_index_may_have_any_name(db):
    assert "Index Name: café" in plan(db, f"{ALL} ORDER BY v <-> '{Q}' LIMIT 5")
    assert "Index Name: café" in plan(db, lateral())
    told = db.execute(f"SELECT indexes FROM knn_join_explain('{ALL}', '{ALL}', 1)")
    assert told.fetchall() == [("café",)]
    db.execute("CREATE INDEX thé ON items (id)")
    assert error_of(db, "SELECT vector_ann_info('thé')").sqlstate == "42809"
    assert error_of(db, f"SELECT knn_join('{ALL}', '{ALL}', 1, 'métrique')").sqlstate == "22023"
