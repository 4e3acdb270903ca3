"""Plain SQL's joins in batches, against the same SQL in PostgreSQL's ordinary plan."""

import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from asking import plan
from neighbours import (
    OTHER_DISTANCES,
    clustered,
    literal,
    make_other_types,
    make_partitioned,
    make_table,
    recall,
)
from psycopg import errors

INDEXED = ["with_ivfpq", "with_hnsw", "parts"]
TABLES = ["items", *INDEXED]
BLOCKED = "SELECT FROM pg_locks WHERE NOT granted"


@pytest.fixture(scope="module")
def loaded(module_db):
    make_table(module_db, "users", 64, seed=1)
    make_table(module_db, "items", 1500, seed=2)
    make_partitioned(module_db, "parts", "items")
    for method in ("ivfpq", "hnsw"):
        module_db.execute(f"""
            CREATE TABLE with_{method} WITH (fillfactor = 80) AS TABLE items;
            CREATE INDEX ON with_{method} USING {method} (v vector_cosine_ops);
            UPDATE with_{method} SET title = title WHERE id % 10 = 0""")
    module_db.execute("""
        CREATE INDEX ON parts_a USING ivfpq (v vector_cosine_ops);
        CREATE INDEX ON parts_b USING hnsw (v vector_cosine_ops);
        CREATE INDEX ON items (id);
        ALTER TABLE users ADD PRIMARY KEY (id);
        ANALYZE;
        SET jit = off""")
    return module_db


@pytest.fixture
def db(loaded):
    with loaded.transaction(force_rollback=True):
        yield loaded


def ordinary(db, query):
    """The exact answer, with none of the extension's plan nodes or indexes."""
    with db.transaction(force_rollback=True):
        db.execute("SET LOCAL vector_ann.enable_knn_join = off; SET LOCAL enable_indexscan = off")
        assert "Custom Scan" not in plan(db, query)
        return db.execute(query).fetchall()


def batched(db, query):
    assert "kNN Join" in plan(db, query)
    return db.execute(query).fetchall()


def check_exact(db, query, run=batched):
    db.execute("SET LOCAL vector_ann.target_recall = 1")
    truth = ordinary(db, query)
    assert truth
    assert Counter(map(repr, run(db, query))) == Counter(map(repr, truth))


def nearest(where="true", limit="LIMIT 5", table="{t}", order="d"):
    """Outputs an id only where the distance settles it: rows at NaN or NULL tie."""
    return f"""LATERAL (
        SELECT CASE WHEN t.v <=> q.v < 9 THEN t.id END AS id, t.v <=> q.v AS d
        FROM {table} t WHERE {where} ORDER BY {order} {limit}) n"""


def each_user(*arguments, **named):
    return f"SELECT q.id, n.* FROM users q, {nearest(*arguments, **named)}"


FORMS = {
    "plain": each_user(),
    "filter": each_user("t.id % 7 = 0"),
    "filter by an index": each_user("t.id < 12"),
    "filter by a subquery": each_user("t.id % 64 NOT IN (SELECT id / 2 FROM users)"),
    "equality": each_user("t.tenant = q.tenant"),
    "equalities": each_user("q.tenant::int8 = t.tenant AND right(t.title, 1) = right(q.title, 1)"),
    "others": f"SELECT q.id, n.* FROM items q, {nearest('t.id <> q.id')} WHERE q.id < 60",
    "other tenants": each_user("t.tenant <> q.tenant"),
    "rare matches": each_user("t.id < q.id"),
    "threshold": each_user("t.v <=> q.v < 0.2"),
    "similarity": each_user("1 - (t.v <=> q.v) >= 0.8"),
    "by similarity": each_user(order="1 - (t.v <=> q.v) DESC", limit="LIMIT 9"),
    "by similarity, few": each_user("t.tenant = q.tenant", order="-(t.v <=> q.v) DESC NULLS LAST"),
    "by similarity, near": each_user("t.v <=> q.v < 0.2", order="1 - (t.v <=> q.v) DESC"),
    "nulls first": each_user(order="d NULLS FIRST"),
    "outer condition": each_user("q.v IS NOT NULL"),
    "offset": each_user(limit="OFFSET 2 LIMIT 3"),
    "limit past the rows": each_user("t.id < 30", "LIMIT 9000000000000000000"),
    "second sort key": """SELECT q.id, n.* FROM users q,
        LATERAL (SELECT * FROM {t} ORDER BY v <=> q.v, id DESC LIMIT 3) n""",
    "ties": each_user("t.id < 100", "FETCH FIRST 2 ROWS WITH TIES"),
    "rank": """SELECT q.id, n.* FROM users q, LATERAL (
        SELECT v <=> q.v, row_number() OVER (ORDER BY v <=> q.v) FROM {t} ORDER BY 1 LIMIT 4) n""",
    "left": f"""SELECT q.id, n.*, q.title FROM users q
        LEFT JOIN {nearest("t.tenant = q.tenant")} ON n.d < 0.25""",
    "whole rows": """SELECT q, n.* FROM users q LEFT JOIN LATERAL (
        SELECT t, t.ctid, t.tableoid, upper(t.title) || q.title, (SELECT max(id) FROM users)
        FROM {t} t ORDER BY q.v <=> t.v LIMIT 2) n ON true WHERE vector_norm(q.v) > 0""",
    "outer side is an outer join": f"""SELECT q.id, n.* FROM generate_series(50, 99) g
        LEFT JOIN (SELECT id, coalesce(v, v) AS v, 1 AS one FROM users) q ON q.id = g,
        {nearest("t.tenant = q.one")}""",
    "twice": f"""SELECT q.id, n.*, m.* FROM users q, {nearest()},
        LATERAL (SELECT v <-> q.v FROM items ORDER BY 1 LIMIT 2) m""",
    "rescans": f"""SELECT g, (SELECT array_agg(n.d ORDER BY q.id, n.d) FROM users q,
        {nearest("t.id % 3 = g AND t.id < 500 * g", "LIMIT g")} WHERE q.id > g)
        FROM generate_series(0, 2) g""",
    "radius": "SELECT q.id, t.id FROM users q JOIN {t} t ON t.v <=> q.v < 0.2",
    "wide radius": "SELECT q.id, sum(t.id) FROM users q JOIN {t} t ON 1 >= q.v <=> t.v GROUP BY 1",
    "radius by similarity": "SELECT q.id, t.id FROM users q, {t} t WHERE 1 - (t.v <=> q.v) > 0.8",
    "radius in a self join": """SELECT a.id, b.id FROM {t} a JOIN {t} b
        ON a.v <-> b.v < 3 AND a.id < b.id AND a.tenant = b.tenant""",
    "left radius": """SELECT q.id, t.title FROM users q
        LEFT JOIN {t} t ON t.v <#> q.v < -38 AND t.id > 9 WHERE t.id IS DISTINCT FROM q.id""",
    "exists": "SELECT id FROM users q WHERE EXISTS (SELECT FROM {t} WHERE v <=> q.v < 0.15)",
    "not exists": "SELECT id FROM users q WHERE NOT EXISTS (SELECT FROM {t} WHERE v <+> q.v < 13)",
}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("form", FORMS)
def test_exact_results_are_the_ordinary_plans(db, form, table):
    check_exact(db, FORMS[form].format(t=table))


@pytest.mark.parametrize("table", INDEXED)
@pytest.mark.parametrize("form", ["plain", "filter", "equality", "others", "other tenants"])
def test_an_index_changes_only_which_rows(db, form, table):
    query = FORMS[form].format(t=table)
    found, truth = batched(db, query), ordinary(db, query)
    assert "target recall 0.95" in plan(db, query)
    assert Counter(row[0] for row in found) == Counter(row[0] for row in truth)
    assert recall(map(repr, found), list(map(repr, truth))) >= 0.93


@pytest.mark.parametrize(
    ("form", "table"), [("plain", "items"), ("radius", "with_ivfpq"), ("radius", "with_hnsw")]
)
def test_a_radius_or_a_table_without_an_index_is_exact(db, form, table):
    db.execute("SET LOCAL vector_ann.target_recall = 0.1")
    query = FORMS[form].format(t=table)
    assert "Effort: exact" in plan(db, query)
    assert sorted(map(repr, batched(db, query))) == sorted(map(repr, ordinary(db, query)))


@pytest.mark.parametrize(
    "query",
    [
        each_user(order="d DESC"),
        each_user(limit="LIMIT q.id % 3"),
        each_user("random() < 2"),
        each_user("t.id BETWEEN q.id AND q.id + 9"),
        each_user("t.id > (SELECT 20 * q.id)"),
        each_user("EXISTS (SELECT FROM users u WHERE u.id = t.id AND u.id > q.id OFFSET 0)"),
        each_user(limit="LIMIT 2 FOR SHARE"),
        """SELECT q.id, t.id FROM users q LEFT JOIN items t ON t.id = q.id + 1000
            WHERE coalesce(t.v, q.v) <=> q.v < 0.9""",
    ],
)
def test_other_forms_keep_the_ordinary_plan(db, query):
    query = query.format(t="items")
    assert "kNN" not in plan(db, query)
    check_exact(db, query, lambda db, query: db.execute(query).fetchall())


def test_each_rows_neighbours_come_in_order(db):
    rows = batched(db, each_user(table="with_ivfpq") + " WHERE vector_norm(q.v) > 0")
    assert rows == sorted(rows, key=lambda row: (row[0], row[2]))


@pytest.mark.parametrize("mode", ["force_generic_plan", "force_custom_plan"])
def test_parameters(db, mode):
    db.execute(f"SET LOCAL plan_cache_mode = {mode}; SET LOCAL vector_ann.target_recall = 1")
    query = f"""SELECT q.at, n.* FROM unnest($1::vector[]) WITH ORDINALITY q (v, at),
        {nearest("t.id % 3 = $2 AND t.v <=> q.v < $4", "LIMIT $3", "with_ivfpq")}"""
    db.execute(f"PREPARE {mode} AS {query}")
    vectors = "'{NULL," + ",".join(f'"{literal(each)}"' for each in clustered(30, 5)) + "}'"
    for values in ("1, 4, 9", "2, NULL, 0.3", "0, 0, 9", "0, 2, NULL", "0, 2, 'NaN'"):
        inlined = query
        for at, value in enumerate([vectors, *values.split(", ")], 1):
            inlined = inlined.replace(f"${at}", value)
        call = f"EXECUTE {mode}({vectors}, {values})"
        assert db.execute(call).fetchall() == ordinary(db, inlined)
    assert "kNN Join" in plan(db, f"EXECUTE {mode}({vectors}, 1, 4, 9)")


def test_a_small_limit_reads_few_queries(db):
    query = f"SELECT q.id, n.* FROM items q, {nearest(table='with_ivfpq')} LIMIT 100"
    told = plan(db, query, "ANALYZE")
    assert "Queries: 19\n" in told  # twenty rows, of which one has no vector
    told = plan(
        db, query.replace("LIMIT 100", "WHERE n.id % 10 + q.id * 0 < 1 LIMIT 100"), "ANALYZE"
    )
    assert int(re.search(r"Queries: (\d+)", told)[1]) < 1499


def test_cursors_and_many_batches(db):
    db.execute("SET LOCAL vector_ann.join_memory = '4MB'; SET LOCAL vector_ann.target_recall = 1")
    query = f"""SELECT q.id, n.* FROM (SELECT u.id, u.v FROM users u, generate_series(1, 100)) q,
        {nearest("t.id < 40", table="items")} ORDER BY q.id"""
    truth = list(map(repr, ordinary(db, query)))
    assert int(re.search(r"Batches: (\d+)", plan(db, query, "ANALYZE"))[1]) > 1
    assert "kNN Join" in plan(db, f"DECLARE c SCROLL CURSOR FOR {query}")
    db.execute(f"DECLARE c SCROLL CURSOR FOR {query}")
    rows = db.execute("FETCH 7 FROM c").fetchall()
    db.execute("DELETE FROM items")
    assert db.execute("FETCH BACKWARD 1 FROM c").fetchall() == [rows.pop(-2)]
    db.execute("MOVE ABSOLUTE 0 IN c")
    assert sorted(map(repr, db.execute("FETCH ALL FROM c"))) == sorted(truth)


def test_explain_tells_choices_and_times(db):
    told = plan(db, each_user("t.id <> q.id AND t.id > 3", table="with_ivfpq"), "ANALYZE")
    for line in (
        r"Custom Scan \(kNN Batch\)",
        r"Index Name: with_ivfpq_v_idx",
        r"Order By: \(t.v <=> q.v\)",
        r"Join Filter: \(t.id <> q.id\)",
        r"Filter: \(id > 3\)",
        r"Strategy: \w+",
        r"Pairs Compared: \d+",
        r"Time to [a-z ]+: [\d.]+ ms",
    ):
        assert re.search(line, told), told


@pytest.mark.parametrize("table", TABLES)
def test_privileges_and_row_security(db, table):
    db.execute(f"""
        CREATE ROLE lateral_reader;
        GRANT SELECT ON users TO lateral_reader;
        GRANT SELECT (id, v) ON {table} TO lateral_reader;
        ALTER TABLE {table} ENABLE ROW LEVEL SECURITY;
        CREATE POLICY even ON {table} USING (id % 2 = 0);
        CREATE FUNCTION peek(id int) RETURNS int LANGUAGE plpgsql IMMUTABLE COST 0.001
            AS 'BEGIN ASSERT id % 2 = 0; RETURN id % 3; END';
        SET LOCAL ROLE lateral_reader""")
    query = each_user("peek(t.id) = q.id % 3 AND peek(t.id) >= 0", table=table)
    check_exact(db, query)
    check_exact(db, FORMS["radius"].format(t=table))
    assert all(row[1] % 2 == 0 for row in batched(db, query) if row[1])
    assert "Pairs" not in plan(db, query, "ANALYZE")
    with pytest.raises(errors.InsufficientPrivilege):
        db.execute(each_user("t.tenant = q.tenant", table=table))


@pytest.mark.parametrize(
    "join",
    [
        "LATERAL (SELECT v FROM items WHERE q.fits ORDER BY v <-> {0} LIMIT 2) t ON true",
        "items t ON q.fits AND t.v <-> {0} < 5",
    ],
)
@pytest.mark.parametrize("vector", ["q.v", "q.written::vector"])
def test_a_condition_on_the_outer_row_keeps_a_bad_vector_out(db, join, vector):
    db.execute("""
        CREATE TABLE uneven AS
            SELECT id, true AS fits, v::vector, v::text AS written FROM users
            UNION ALL SELECT -1, false, '[1,2]', 'none';
        ANALYZE uneven""")
    query = f"SELECT q.id, count(t.v) FROM uneven q LEFT JOIN {join.format(vector)} GROUP BY 1"
    assert sorted(db.execute(query)) == sorted(ordinary(db, query))


def test_dimensions_may_differ_between_groups_but_not_within(db):
    db.execute("""
        CREATE TABLE mixed AS
            SELECT id, id % 2 AS model, subvector(v, 1, 4 + id % 2)::vector AS v
            FROM items WHERE id < 300;
        ANALYZE mixed""")
    check_exact(db, f"SELECT q.id, n.d FROM mixed q, {nearest('t.model = q.model', table='mixed')}")
    with pytest.raises(errors.DataException, match="different vector dimensions"):
        batched(db, f"SELECT q.id, n.d FROM mixed q, {nearest(table='mixed')}")


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(
    "where", ["t.id + 0 < 0", "t.tenant = q.tenant + 100", "t.id - t.id <> q.id - q.id"]
)
def test_other_dimensions_are_no_error_where_no_row_passes(db, table, where):
    db.execute("CREATE TABLE narrow AS SELECT id, tenant, subvector(v, 1, 3) v FROM users")
    db.execute("ANALYZE narrow")
    query = f"SELECT q.id, n.d FROM narrow q, {nearest(where, table=table)}"
    assert batched(db, query) == ordinary(db, query) == []
    with pytest.raises(errors.DataException, match="different vector dimensions"):
        batched(db, query.replace(where, "true"))


@pytest.mark.parametrize("method", ["ivfpq", "hnsw"])
def test_a_threshold_gives_as_many_rows_as_the_ordinary_plan(db, method):
    make_table(db, "many", 12_000, seed=3)
    db.execute(f"CREATE INDEX ON many USING {method} (v vector_l2_ops)")
    db.execute("SET LOCAL vector_ann.target_recall = 0.3")
    query = """SELECT q.id, count(*) FROM users q, LATERAL (
        SELECT FROM many t WHERE t.v <-> q.v < 3.3 ORDER BY t.v <-> q.v LIMIT 20) n GROUP BY 1"""
    counts = dict(ordinary(db, query))
    assert min(counts.values()) < max(counts.values()) == 20
    assert dict(batched(db, query)) == counts


@pytest.mark.parametrize("operator", ["<->", "<=>", "<#>", "<+>"])
@pytest.mark.parametrize("cast", ["vector", "halfvec(24)"])
def test_distances_are_the_operators_own(db, cast, operator):
    distance = f"t.v::{cast} {operator} q.v::{cast}"
    inner = f"SELECT {distance} FROM items t WHERE id < 500 ORDER BY 1 LIMIT 3"
    check_exact(db, f"SELECT q.id, n.* FROM users q, LATERAL ({inner}) n")


@pytest.mark.parametrize(("column", "metric", "operator", "operator_class"), OTHER_DISTANCES)
def test_bits_sparse_vectors_and_l1(db, column, metric, operator, operator_class):
    make_other_types(db, "q", "users")
    make_other_types(db, "t", "items WHERE id < 600")
    db.execute(f"CREATE INDEX ON t USING hnsw ({column} {operator_class})")
    distance = f"t.{column} {operator} q.{column}"
    query = f"""SELECT q.id, n.* FROM q, LATERAL (
        SELECT {distance} FROM t WHERE t.id <> q.id ORDER BY 1 LIMIT 3) n"""
    assert recall(map(repr, batched(db, query)), list(map(repr, ordinary(db, query)))) > 0.9
    check_exact(db, query)
    radius = sorted(row[1] for row in ordinary(db, query) if row[0] > 8)[80]
    check_exact(db, f"SELECT q.id, t.id FROM q JOIN t ON -({distance}) >= {-radius}")


def test_a_connections_first_query(cluster, loaded):
    for form in ("plain", "radius"):
        with cluster.connect(loaded.info.dbname) as fresh:
            assert "kNN Join" in plan(fresh, FORMS[form].format(t="items"))


def test_an_update_that_meets_a_concurrent_one(cluster, loaded):
    """The row is checked again with the neighbour that it had."""
    loaded.execute("CREATE TABLE labelled AS SELECT *, 0 AS near FROM users; ANALYZE labelled")
    source = f"labelled q, {nearest(limit='LIMIT 1', table='items')}"
    update = f"UPDATE labelled l SET near = l.near + n.id FROM {source} WHERE l.id = q.id"
    assert "kNN Join" in plan(loaded, update)
    truth = dict(ordinary(loaded, f"SELECT q.id, n.id FROM {source}"))
    with cluster.connect(loaded.info.dbname) as other, ThreadPoolExecutor() as pool:
        with other.transaction():
            other.execute("UPDATE labelled SET near = 5000 WHERE id IN (3, 30)")
            waiting = pool.submit(loaded.execute, update)
            while not (waiting.done() or other.execute(BLOCKED).fetchall()):
                time.sleep(0.01)
        waiting.result()
    truth |= {at: truth[at] + 5000 for at in (3, 30)}
    assert dict(loaded.execute("SELECT id, near FROM labelled").fetchall()) == truth
