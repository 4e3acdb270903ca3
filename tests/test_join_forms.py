"""knn_join's radius, self and typed forms, knn_graph and knn_join_explain, against plain SQL."""

from collections import Counter

import pytest
from neighbours import OTHER_DISTANCES, make_other_types, make_partitioned, make_table, recall
from psycopg import errors

QUERIES, ITEMS = "SELECT id, v FROM users", "SELECT id, v FROM items"


@pytest.fixture(scope="module")
def db(module_db):
    make_table(module_db, "users", 120, seed=1)
    make_table(module_db, "items", 4000, seed=2)
    make_partitioned(module_db, "parts", "items")
    make_other_types(module_db, "typed_users", "users")
    make_other_types(module_db, "typed_items", "items WHERE id < 1500")
    module_db.execute("""
        CREATE INDEX ON items USING ivfpq (v vector_l2_ops);
        CREATE INDEX ON parts_a USING ivfpq (v vector_l2_ops);
        CREATE INDEX ON parts_b USING ivfpq (v vector_l2_ops);
        UPDATE items SET title = 'updated' WHERE id % 40 = 0;
        UPDATE parts SET title = 'updated' WHERE id % 40 = 0""")
    return module_db


def brute_force(db, queries, targets, k, operator="<->", where="true"):
    """Has no LIMIT, so no index or join of ours takes part."""
    return db.execute(f"""
        SELECT * FROM (
            SELECT q.key, t.key, d, row_number() OVER (PARTITION BY q.n ORDER BY d) AS rank
            FROM (SELECT row_number() OVER (), * FROM ({queries}) q) q (n, key, v),
                 ({targets}) t (key, v), LATERAL (SELECT q.v {operator} t.v OFFSET 0) d (d)
            WHERE d IS NOT NULL AND {where}) pairs
        WHERE rank <= {k}""").fetchall()  # fmt: skip


def join(db, queries, targets, k, more="", types=None):
    sides = f"NULL::{types[0]}, %s, NULL::{types[1]}, %s" if types else "%s, %s"
    return db.execute(
        f"SELECT * FROM knn_join({sides}, k => %s{more})", [queries, targets, k]
    ).fetchall()


def distances(rows):
    """What is left to compare where targets may tie."""
    return Counter((str(query), repr(distance), rank) for query, _, distance, rank in rows)


def pairs(rows):
    return [row[:2] for row in rows]


def explain(db, queries, targets, more=""):
    cursor = db.execute(f"SELECT * FROM knn_join_explain(%s, %s, 5{more})", [queries, targets])
    [row] = cursor.fetchall()
    return dict(zip([column.name for column in cursor.description], row, strict=True))


@pytest.mark.parametrize("targets", [ITEMS, f"{ITEMS} WHERE tenant = 1", "SELECT id, v FROM parts"])
def test_max_distance(db, targets):
    truth = brute_force(db, QUERIES, targets, 8, where="d <= 3.6")
    assert 0 < len(truth) < 8 * 100
    exact = join(db, QUERIES, targets, 8, ", recall => 1, max_distance => 3.6")
    assert distances(exact) == distances(truth)
    found = join(db, QUERIES, targets, 8, ", max_distance => 3.6")
    assert recall(distances(found), distances(truth)) > 0.8
    assert max(row[2] for row in found) <= 3.6
    assert join(db, QUERIES, targets, 8, ", max_distance => -1") == []


@pytest.mark.parametrize("key", ["id", "id / 50", "tenant + 0 * random()::int", "nullif(id, 3)"])
@pytest.mark.parametrize("table", ["items", "parts"])
def test_exclude_self_leaves_out_every_equal_key_and_still_fills_k(db, key, table):
    targets = f"SELECT {key}, v FROM {table} WHERE id < 1500"
    queries = f"{targets} AND id < 60"
    truth = brute_force(db, queries, targets, 4, where="q.key IS DISTINCT FROM t.key")
    found = join(db, queries, targets, 4, ", recall => 1, exclude_self => true")
    assert distances(found) == distances(truth)
    assert all(query != target for query, target in pairs(found))


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("repeat(id::text, 300)", "text"),
        ("id::varchar", "text"),
        ("md5(id::text)::uuid", "uuid"),
        ("id / 3.0", "numeric"),
        ("-id::float8", "float8"),
        ("id::int2", "int2"),
        ("id + 9000000000000000000", "bigint"),
        ("ARRAY[id, 1]::text", "text"),
    ],
)
def test_keys_of_any_type(db, key, name):
    targets = f"SELECT {key}, v FROM items WHERE id % 499 <> 8 AND id < 600"
    queries = f"{targets} AND id < 20"
    truth = brute_force(db, queries, targets, 3, where="q.key <> t.key")
    found = join(db, queries, targets, 3, ", recall => 1, exclude_self => true", (name, name))
    assert sorted(found) == sorted(truth)


def test_the_two_keys_may_differ_in_type(db):
    queries = "SELECT title, v FROM users WHERE id < 5"
    found = join(db, queries, ITEMS, 2, ", recall => 1", ("text", "int"))
    assert sorted(found) == sorted(brute_force(db, queries, ITEMS, 2))
    by_position = "SELECT * FROM knn_join(%s, %s, 2, 'l2', 1)"
    assert len(db.execute(by_position, [f"{QUERIES} WHERE id < 5", ITEMS]).fetchall()) == 10
    with pytest.raises(errors.NullValueNotAllowed, match="k => 5"):
        db.execute("SELECT knn_join(NULL::text, %s, NULL::int, %s, 2)", [queries, ITEMS])
    with pytest.raises(errors.DatatypeMismatch, match="NULL::text"):
        join(db, queries, ITEMS, 2)
    with pytest.raises(errors.DatatypeMismatch, match="must be uuid, not integer"):
        join(db, queries, ITEMS, 2, types=("text", "uuid"))
    with pytest.raises(errors.DatatypeMismatch, match="equality"):
        join(db, queries, ITEMS, 2, ", exclude_self => true", ("text", "int"))


@pytest.mark.parametrize("where", ["true", "id % 3 = 0", "tenant = 2"])
def test_partitions_use_their_indexes(db, where):
    queries, targets = f"{QUERIES} WHERE id < 40", f"SELECT id, v FROM parts WHERE {where}"
    truth = brute_force(db, queries, targets, 5)
    assert distances(join(db, queries, targets, 5, ", recall => 1")) == distances(truth)
    found = join(db, queries, targets, 5, ", method => 'pq_verify'")
    assert len(found) == len(truth)
    assert recall(pairs(found), pairs(truth)) > 0.88
    assert "parts_b_v_idx" in explain(db, queries, targets)["indexes"]


def test_an_inherited_table_has_its_childrens_rows(db):
    with db.transaction(force_rollback=True):
        db.execute("""
            CREATE TABLE more_items () INHERITS (items);
            INSERT INTO more_items SELECT -id, tenant, title, v FROM users""")
        queries = f"{QUERIES} WHERE id < 30"
        truth = brute_force(db, queries, ITEMS, 3)
        assert distances(join(db, queries, ITEMS, 3, ", recall => 1")) == distances(truth)
        assert explain(db, queries, ITEMS)["indexes"] == "items_v_idx"


@pytest.mark.parametrize("rows", [f"{ITEMS} WHERE id < 300", f"{ITEMS} ORDER BY id LIMIT 300"])
def test_graph(db, rows):
    found = db.execute("SELECT * FROM knn_graph(%s, 3, 'cosine', 1)", [rows]).fetchall()
    assert distances(found) == distances(brute_force(db, rows, rows, 3, "<=>", "q.key <> t.key"))
    assert db.execute("SELECT * FROM knn_graph(%s, 3)", [f"{ITEMS} WHERE id < 1"]).fetchall() == []
    assert db.execute("SELECT * FROM knn_graph(%s, 3)", [f"{ITEMS} LIMIT 0"]).fetchall() == []


@pytest.mark.parametrize("sample", ["WHERE random() < 0.05", "TABLESAMPLE BERNOULLI (5)"])
def test_a_graph_of_random_rows_is_of_one_set(db, sample):
    rows = f"SELECT id::text, v FROM items {sample}"
    found = db.execute("SELECT * FROM knn_graph(NULL::text, %s, 3, recall => 1)", [rows]).fetchall()
    same = f"SELECT id::text, v FROM items WHERE id IN ({','.join({row[0] for row in found})})"
    assert distances(found) == distances(brute_force(db, same, same, 3, where="q.key <> t.key"))


def test_a_graph_in_many_batches(db):
    with db.transaction(force_rollback=True):
        truth = db.execute("SELECT * FROM knn_graph(%s, 5, recall => 1)", [ITEMS]).fetchall()
        db.execute("SET LOCAL vector_ann.join_memory = '4MB'")
        for rows in (ITEMS, f"{ITEMS} OFFSET 0"):
            found = db.execute("SELECT * FROM knn_graph(%s, 5)", [rows]).fetchall()
            assert len(found) == len(truth) == 5 * (4000 - 9)
            assert recall(pairs(found), pairs(truth)) > 0.93


@pytest.mark.parametrize(
    ("rows", "metric"),
    [
        ("id, v", "l2"),
        ("id / 2, v", "l2"),
        ("id::text, CASE WHEN id % 900 = 5 THEN v - v ELSE v END", "cosine"),
    ],
)
def test_a_large_graph(db, rows, metric):
    """Large enough for pairs to serve both their rows; with keys that repeat, and rows of zeros."""
    with db.transaction(force_rollback=True):
        make_table(db, "many", 9000, seed=3)
        key = "NULL::text" if "text" in rows else "NULL::int"
        graph = f"SELECT * FROM knn_graph({key}, %s, k => 4, metric => '{metric}', recall => %s)"
        side = f"SELECT {rows} FROM many"
        truth, found = (db.execute(graph, [side, asked]).fetchall() for asked in (1.0, 0.95))
    assert [(row[0], row[3]) for row in found] == [(row[0], row[3]) for row in truth]
    assert all(row[0] != row[1] for row in found)
    assert not any(ours[2] < exact[2] for ours, exact in zip(found, truth, strict=True))
    assert (
        0.93 < len(set(row[:3] for row in found) & set(row[:3] for row in truth)) / len(truth) < 1
    )


def test_explain(db):
    told = explain(db, "SELECT title, v FROM users", ITEMS, ", method => 'pq_verify', pvf => 12")
    assert "lists" in told["plan"]
    assert (told["indexes"], told["query_rows"], told["result_rows"]) == ("items_v_idx", 119, 595)
    assert told["codes_used"]
    assert told["alpha_used"] > told["pvf_used"] >= 10
    assert 0.9 < told["estimated_recall"] <= 1
    assert told["pairs_compared"] > told["pairs_verified"] >= 595
    assert 0 < sum(told["phase_ms"].values()) <= told["total_ms"]


@pytest.mark.parametrize("table", ["items", "parts", "(SELECT * FROM shown) s"])
def test_hidden_rows_stay_hidden(db, table):
    targets = f"SELECT id, v FROM {table}"
    truth = brute_force(db, QUERIES, f"{ITEMS} WHERE id % 2 = 0", 5)
    with db.transaction(force_rollback=True):
        db.execute("""
            CREATE ROLE join_reader;
            CREATE VIEW shown AS SELECT * FROM items WHERE id % 2 = 0;
            GRANT SELECT ON users, items, parts, shown TO join_reader;
            ALTER TABLE items ENABLE ROW LEVEL SECURITY;
            ALTER TABLE parts ENABLE ROW LEVEL SECURITY;
            CREATE POLICY even ON items USING (id % 2 = 0);
            CREATE POLICY even ON parts USING (id % 2 = 0);
            SET LOCAL ROLE join_reader""")
        assert distances(join(db, QUERIES, targets, 5, ", recall => 1")) == distances(truth)
        told = explain(db, QUERIES, targets, ", method => 'pq_verify'")
        assert told["target_rows"] in (None, *range(1995, 2001))
        assert told["pairs_compared"] is told["pairs_verified"] is told["alpha_used"] is None


@pytest.mark.parametrize(("column", "metric", "operator", "operator_class"), OTHER_DISTANCES)
def test_every_type_has_its_operators_distances(db, column, metric, operator, operator_class):
    queries, targets = (f"SELECT id, {column} FROM typed_{side}" for side in ("users", "items"))
    for some in (f"{queries} WHERE id < 12", f"{queries} WHERE id < 40"):
        truth = brute_force(db, some, targets, 5, operator)
        assert distances(join(db, some, targets, 5, f", metric => '{metric}'")) == distances(truth)
    radius = sorted(row[2] for row in truth if row[2] == row[2])[len(truth) // 2]
    near = join(db, some, targets, 5, f", metric => '{metric}', max_distance => {radius}")
    assert distances(near) == distances(row for row in truth if row[2] <= radius)
    rows = f"{targets} WHERE id < 90 AND random() < 2"
    graph = db.execute("SELECT * FROM knn_graph(%s, 2, %s)", [rows, metric]).fetchall()
    assert distances(graph) == distances(brute_force(db, rows, rows, 2, operator, "q.key <> t.key"))

    with db.transaction(force_rollback=True):
        db.execute(f"CREATE INDEX ON typed_items USING hnsw ({column} {operator_class})")
        one = f"{queries} WHERE id = 3"
        assert explain(db, one, targets, f", '{metric}'")["plan"] == "one search a query"
        found = join(db, one, targets, 5, f", metric => '{metric}'")
        every = {row[:3] for row in brute_force(db, one, targets, 30, operator)}
        assert len(every & {row[:3] for row in found}) == 5
        exact = join(db, some, targets, 5, f", metric => '{metric}', recall => 1")
        assert distances(exact) == distances(truth)


def test_types_that_mix_and_those_that_do_not(db):
    sparse = "SELECT id, v::sparsevec FROM users WHERE id < 9"
    dense = sparse.replace("::sparsevec", "")
    assert join(db, sparse, ITEMS, 3, ", recall => 1") == join(db, dense, ITEMS, 3, ", recall => 1")
    bits = "SELECT id, b FROM typed_users"
    with pytest.raises(errors.DatatypeMismatch, match="'hamming' or 'jaccard' for bit"):
        join(db, bits, bits, 3)
    with pytest.raises(errors.DatatypeMismatch, match="does not apply to type vector"):
        join(db, QUERIES, ITEMS, 3, ", metric => 'hamming'")
    with pytest.raises(errors.DatatypeMismatch, match="cannot be compared"):
        join(db, bits, ITEMS, 3, ", metric => 'hamming'")
    with pytest.raises(errors.DataException, match="dimensions 24 and 23"):
        join(db, bits, "SELECT id, b::bit(23) FROM typed_users", 3, ", metric => 'hamming'")
    with pytest.raises(errors.DataException, match="dimensions 24 and 1000000000"):
        join(db, sparse, "SELECT id, s FROM typed_users", 3)


@pytest.mark.parametrize("targets", [ITEMS, "SELECT id, v FROM parts"])
def test_time_budget(db, targets):
    truth = brute_force(db, QUERIES, targets, 5)
    assert distances(join(db, QUERIES, targets, 5, ", time_budget => '1 year'")) == distances(truth)
    assert len(join(db, QUERIES, targets, 5, ", time_budget => '1 microsecond'")) == len(truth)
    with pytest.raises(errors.InvalidParameterValue, match="time_budget"):
        join(db, QUERIES, targets, 5, ", time_budget => '-1 s'")
