"""What people type before they have read the manual."""

import psycopg
import pytest
from neighbours import clustered, make_table

QUERY = clustered(1, seed=9)[0].tolist()


@pytest.fixture(scope="module")
def loaded(module_db):
    make_table(module_db, "items", 3000, seed=1)
    module_db.execute("ALTER TABLE items ADD h halfvec; UPDATE items SET h = v")
    return module_db


@pytest.mark.parametrize(("column", "kind"), [("v", "vector"), ("h", "halfvec")])
@pytest.mark.parametrize(
    ("operator", "metric"), [("<->", "l2"), ("<=>", "cosine"), ("<#>", "ip"), ("<+>", "l1")]
)
def test_a_list_is_a_query_and_uses_the_index(loaded, column, kind, operator, metric):
    search = f"SELECT id, {column} {operator} %s FROM items ORDER BY 2 LIMIT 5"
    with loaded.transaction(force_rollback=True):
        loaded.execute(f"CREATE INDEX nearest ON items USING hnsw ({column} {kind}_{metric}_ops)")
        for query in (QUERY, [round(value) for value in QUERY]):
            assert "Index Name: nearest" in str(
                loaded.execute(f"EXPLAIN {search}", [query]).fetchall()
            )
            found = loaded.execute(search, [query]).fetchall()
            assert found == loaded.execute(search, [str(query)]).fetchall() and len(found) == 5


def test_arrays_keep_their_own_operators(loaded):
    assert loaded.execute("SELECT '{1}'::float8[] || '{2}'::float8[]").fetchall() == [([1, 2],)]


@pytest.mark.parametrize("source", ["json", "jsonb"])
@pytest.mark.parametrize("kind", ["vector", "halfvec"])
def test_a_column_of_json_becomes_one_of_vectors(db, source, kind):
    db.execute(f"CREATE TABLE t AS SELECT '[0.5, 2e1]'::{source} AS v")
    with pytest.raises(psycopg.DataError, match="expected 3 dimensions, not 2"):
        db.execute(f"ALTER TABLE t ALTER v TYPE {kind}(3)")
    db.execute(f"ALTER TABLE t ALTER v TYPE {kind}(2)")
    assert db.execute("TABLE t").fetchall() == [("[0.5,20]",)]


@pytest.mark.parametrize(
    ("call", "state", "said"),
    [
        (
            "knn_join('SELECT id, v FROM items', 'SELECT 1, w FROM items', 1)",
            "42703",
            "In targets",
        ),
        ("knn_join('SELEC id, v FROM items', 'SELECT id, v FROM items', 1)", "42601", "In queries"),
        ("knn_graph('SELECT idd, v FROM items', 1)", "42703", "Perhaps you meant"),
        ("knn_graph('SELECT title, v FROM items', 1)", "42804", "knn_graph(NULL::text, rows"),
        ("'{{1,2}}'::float8[]::vector", "22000", "one at a time"),
    ],
)
def test_an_error_says_where_to_look(loaded, call, state, said):
    with pytest.raises(psycopg.Error) as raised:
        loaded.execute(f"SELECT {call}")
    assert raised.value.sqlstate == state
    assert said in f"{raised.value.diag.message_detail} {raised.value.diag.message_hint}"


def test_the_inner_product_is_also_called_dot(loaded):
    graph = "SELECT * FROM knn_graph('SELECT id, v FROM items WHERE id < 50', 2, %s) ORDER BY 1, 4"
    assert loaded.execute(graph, ["dot"]).fetchall() == loaded.execute(graph, ["ip"]).fetchall()
