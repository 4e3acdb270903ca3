"""knn_join against plain SQL: its sides, its methods, what it may see, and what it refuses."""

from collections import Counter

import pytest
from neighbours import make_table, recall
from psycopg import errors

USERS, ITEMS = "SELECT id, v FROM users", "SELECT id, v FROM items"
OPERATORS = {"l2": "<->", "cosine": "<=>", "ip": "<#>", "l1": "<+>"}
SOME = 60


@pytest.fixture(scope="module")
def db(module_db):
    make_table(module_db, "users", 900, seed=1)
    make_table(module_db, "items", 9000, seed=2)
    module_db.execute("""
        ALTER TABLE items SET (autovacuum_enabled = off);
        DELETE FROM items WHERE id % 10 = 5""")
    module_db.execute("VACUUM items")
    # The room that VACUUM made lets these updates stay on their pages, unknown to the indexes.
    module_db.execute("""
        CREATE INDEX items_l2 ON items USING ivfpq (v vector_l2_ops);
        CREATE INDEX items_cosine ON items USING ivfpq (v vector_cosine_ops);
        CREATE INDEX items_ip ON items USING ivfpq (v vector_ip_ops) WHERE tenant < 3;
        UPDATE items SET title = 'updated' WHERE id % 13 = 0;
        DELETE FROM items WHERE id % 41 = 0;
        INSERT INTO items SELECT id + 9000, tenant, title, v + v FROM items WHERE id < 300;
        CREATE VIEW some_items AS SELECT v AS embedding, id FROM items WHERE tenant > 0;
        ANALYZE items""")
    return module_db


def join(db, targets=ITEMS, more="", queries=USERS, k=5):
    call = f"SELECT * FROM knn_join(%s, %s, {k}{more})"
    return db.execute(call, [queries, targets]).fetchall()


def indexes_used(db, targets, more):
    call = f"SELECT indexes FROM knn_join_explain(%s, %s, 5{more})"
    return db.execute(call, [USERS, targets]).fetchone()[0]


def check(db, targets, metric="l2", more="", exact_distances=True):
    """Checks counts, ranks and distances. Returns the recall of the first queries."""
    found = join(db, targets, f", metric => '{metric}'{more}")
    measured = f"""
        SELECT q.id, t.id, q.v {OPERATORS[metric]} t.v AS d FROM users q, ({targets}) t (id, v)
        WHERE q.id < {SOME} AND q.v IS NOT NULL AND t.v IS NOT NULL"""
    truth = db.execute(f"""
        SELECT * FROM (
            SELECT *, row_number() OVER (PARTITION BY q ORDER BY d) FROM ({measured}) p (q, t, d)
        ) ranked WHERE row_number <= 5""").fetchall()
    count = max(row[3] for row in truth)
    assert Counter(row[3] for row in found) == dict.fromkeys(range(1, count + 1), 898)
    assert all(b[3] == 1 or not a[2] > b[2] for a, b in zip(found, found[1:], strict=False))
    some = [row for row in found if row[0] < SOME]
    if exact_distances:
        pairs = db.execute(
            f"{measured} AND t.id = ANY(%s)".replace(" % ", " %% "), [[row[1] for row in some]]
        )
        assert {repr(row[:3]) for row in some} <= set(map(repr, pairs))
        return recall(*([(row[0], repr(row[2])) for row in rows] for rows in (some, truth)))
    return recall(*([row[:2] for row in rows if row[0] != 8] for rows in (some, truth)))


@pytest.mark.parametrize("metric", OPERATORS)
@pytest.mark.parametrize("where", ["true", "tenant = 2"])
def test_each_metric_reaches_the_recall_and_can_be_exact(db, metric, where):
    assert check(db, f"{ITEMS} WHERE {where}", metric) >= 0.91
    assert check(db, f"{ITEMS} WHERE {where}", metric, ", recall => 1") == 1


@pytest.mark.parametrize(
    ("targets", "index"),
    [
        (f"{ITEMS} WHERE title = 'updated'", "items_l2"),
        (f"{ITEMS} WHERE (v::real[])[1] > 0.5", "items_l2"),
        (f"{ITEMS} WHERE id IN (SELECT id * 3 FROM users)", "items_l2"),
        ("SELECT id, embedding FROM some_items ORDER BY id DESC LIMIT 3000", "items_l2"),
        ("SELECT i.id, i.v FROM items i, generate_series(1, 2) WHERE tenant = 1", "items_l2"),
        ("SELECT u.id, i.v FROM users u LEFT JOIN items i ON i.id = 11 * u.id", "items_l2"),
        (f"{ITEMS} WHERE tenant = 99", "items_l2"),
        (f"{ITEMS} WHERE tenant = 1 UNION ALL {USERS} WHERE id > 500", "items_l2"),
        ("SELECT id, v + v FROM items WHERE tenant = 1", None),
        ("SELECT id, s.v FROM items i, LATERAL (SELECT i.v OFFSET 0) s WHERE id < 900", None),
        (
            "SELECT id, embedding FROM some_items s JOIN generate_series(1, 900) id USING (id)"
            " WHERE to_jsonb(s) - 'id' - 'embedding' = '{}'",
            None,
        ),
        ("SELECT DISTINCT id, v FROM items WHERE id < 2500", None),
    ],
)
def test_any_select_can_be_the_targets(db, targets, index):
    assert check(db, targets) >= 0.91
    assert check(db, targets, more=", method => 'pq_verify'") >= 0.91
    assert indexes_used(db, targets, ", method => 'pq_verify'") == index


def test_a_partial_index_serves_only_a_filter_that_implies_it(db):
    forced = ", metric => 'ip', method => 'pq_verify'"
    assert indexes_used(db, f"{ITEMS} WHERE tenant = 2", forced) == "items_ip"
    assert indexes_used(db, f"{ITEMS} WHERE tenant > 1", forced) is None
    assert check(db, f"{ITEMS} WHERE tenant > 1", "ip", ", method => 'pq_verify'") >= 0.91


def test_the_papers_controls(db):
    targets = f"{ITEMS} WHERE tenant < 2"
    long, short = (
        check(
            db,
            targets,
            more=f", method => 'pq', alpha => 100, codes => '{codes}'",
            exact_distances=False,
        )
        for codes in ("long", "short")
    )
    narrow = check(db, targets, more=", alpha => 2, pvf => 10, confidence => 0.5")
    wide = check(db, targets, more=", alpha => 100, pvf => 10")
    assert 0.5 < long == short < wide
    assert narrow < 0.9 < wide


def test_little_memory_changes_nothing_in_an_exact_join(db):
    whole = join(db, more=", recall => 1", k=60)
    with db.transaction():
        db.execute("SET LOCAL vector_ann.join_memory = '4MB'; SET LOCAL max_parallel_workers = 0")
        assert join(db, more=", recall => 1", k=60) == whole
        assert check(db, ITEMS) >= 0.91


def test_empty_sides_and_null_keys(db):
    assert join(db, f"{ITEMS} WHERE false") == join(db, queries=f"{USERS} WHERE id < 0") == []
    extremes = "VALUES (NULL, '[1]'::vector), (-9223372036854775808, '[2]'), (2 ^ 62, '[4]')"
    extremes = f"SELECT id::bigint, v FROM ({extremes}) s (id, v);"
    assert join(db, extremes, queries="VALUES (NULL::int, '[0]'::vector)") == [
        (None, None, 1, 1),
        (None, -(2**63), 2, 2),
        (None, 2**62, 4, 3),
    ]


@pytest.mark.parametrize("more", ["", ", method => 'pq_verify'"])
@pytest.mark.parametrize("queries", [USERS, f"{USERS} WHERE id = 1"])
def test_it_sees_what_the_selects_see(db, cluster, queries, more):
    with db.transaction(force_rollback=True), cluster.connect(db.info.dbname) as other:
        db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        other.execute("INSERT INTO items SELECT -1, 1, '', v FROM users WHERE id = 1")
        db.execute("INSERT INTO items SELECT -2, 1, '', v FROM users WHERE id = 1")
        found = {row[1] for row in join(db, more=more, queries=queries)}
        other.execute("DELETE FROM items WHERE id = -1")
        assert found & {-1, -2} == {-2}

        db.execute(
            "CREATE ROLE ann; GRANT SELECT ON users TO ann; GRANT SELECT (id) ON items TO ann"
        )
        with pytest.raises(errors.InsufficientPrivilege), db.transaction():
            db.execute("SET ROLE ann")
            join(db, more=more, queries=queries)
        db.execute("""
            GRANT SELECT (v) ON items TO ann; ALTER TABLE items ENABLE ROW LEVEL SECURITY;
            CREATE POLICY own ON items USING (id % 7 = 3); SET LOCAL ROLE ann""")
        found = join(db, more=more, queries=queries)
        assert {row[1] % 7 for row in found} == {3}
        assert set(Counter(row[0] for row in found).values()) == {5}


@pytest.mark.parametrize(
    ("targets", "more", "error", "text"),
    [
        ("items", "", errors.InvalidParameterValue, "SELECT id, embedding FROM"),
        ("", "", errors.InvalidParameterValue, "SELECT id, embedding FROM"),
        ("SELECT v FROM items", "", errors.DatatypeMismatch, "not .vector."),
        ("SELECT v, id FROM items", "", errors.DatatypeMismatch, "SELECT id, embedding FROM"),
        ("SELECT * FROM items", "", errors.DatatypeMismatch, "must yield .key, vector."),
        ("SELECT title, v FROM items", "", errors.DatatypeMismatch, "must be bigint, not text"),
        ("SELECT id, w FROM items", "", errors.UndefinedColumn, '"w" does not exist'),
        ("SELECT 1, '[1,2]'::vector", "", errors.DataException, "dimensions 24 and 2"),
        (f"{ITEMS}; DROP TABLE users", "", errors.InvalidParameterValue, "one SELECT"),
        ("DELETE FROM items RETURNING id, v", "", errors.InvalidParameterValue, "one SELECT"),
        (f"{ITEMS} FOR UPDATE", "", errors.ReadOnlySqlTransaction, "only read"),
        ("SELECT id, v INTO copy FROM items", "", errors.ReadOnlySqlTransaction, "only read"),
        (f"WITH d AS (DELETE FROM users) {ITEMS}", "", errors.ReadOnlySqlTransaction, "only read"),
        (ITEMS, ", metric => 'cos'", errors.InvalidParameterValue, "'l2', 'cosine', 'ip', 'l1'"),
        (ITEMS, ", recall => 95", errors.InvalidParameterValue, "such as 0.95"),
        (ITEMS, ", alpha => 'NaN'", errors.InvalidParameterValue, "alpha cannot be"),
        (ITEMS, ", confidence => 1", errors.InvalidParameterValue, "between 0 and 1"),
    ],
)
def test_bad_input_is_refused_with_the_way_to_mend_it(db, targets, more, error, text):
    with pytest.raises(error, match=text):
        join(db, targets, more)
    assert db.execute("SHOW transaction_read_only").fetchone() == ("off",)


def test_a_function_in_a_side_cannot_write(db):
    with db.transaction(force_rollback=True):
        db.execute("""CREATE FUNCTION wipe() RETURNS bool LANGUAGE sql
                      AS 'DELETE FROM users; SELECT true'""")
        with pytest.raises(errors.ReadOnlySqlTransaction), db.transaction():
            join(db, f"{ITEMS} WHERE wipe()")
        assert db.execute("DELETE FROM users WHERE id = 1").rowcount == 1
