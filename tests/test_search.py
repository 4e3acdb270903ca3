"""An index changes which near rows you get: never how many, their order or their distances."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from neighbours import clustered, literal, make_partitioned, make_table, recall
from psycopg import errors

QUERIES = [f"'{literal(vector)}'::vector" for vector in clustered(40, seed=5)]
KNOBS = {"ivfpq": "ivfpq.probes", "hnsw": "hnsw.ef_search"}
ROWS = 12_000


@pytest.fixture(scope="module", params=KNOBS)
def method(request, module_db):
    """Tables t and parts, with indexes of this method, and `plain`, which has t's rows and none."""
    module_db.execute("DROP TABLE IF EXISTS t, plain, parts, tenants")
    make_table(module_db, "t", ROWS, seed=1)
    make_partitioned(module_db, "parts", "t")
    module_db.execute(f"""
        CREATE INDEX t_l2 ON t USING {request.param} (v vector_l2_ops);
        CREATE INDEX t_cosine ON t USING {request.param} (v vector_cosine_ops);
        CREATE INDEX t_ip ON t USING {request.param} (v vector_ip_ops);
        CREATE INDEX t_half ON t USING {request.param} ((v::halfvec(24)) halfvec_l2_ops)
            WHERE tenant = 1;
        CREATE INDEX ON parts USING {request.param} (v vector_l2_ops);
        CREATE INDEX ON t (id);
        ALTER TABLE t SET (autovacuum_enabled = off);
        DELETE FROM t WHERE id % 31 = 30;
        DELETE FROM parts WHERE id % 31 = 30;
        UPDATE t SET title = 'updated' WHERE id % 17 = 0;
        CREATE TABLE plain AS TABLE t;
        CREATE TABLE tenants AS SELECT * FROM (VALUES (1, 'one'), (2, 'two')) v (tenant, name);
        ANALYZE t, plain, tenants""")
    return request.param


@pytest.fixture
def db(module_db, method):
    yield module_db
    module_db.execute("RESET ROLE; RESET ALL; DEALLOCATE ALL")


def rows(db, query):
    return db.execute(query).fetchall()


def plan(db, query):
    return "\n".join(row[0] for row in db.execute(f"EXPLAIN (ANALYZE, COSTS OFF) {query}"))


def comparable(found):
    """NaN is not equal to itself."""
    return [tuple(map(repr, row)) for row in found]


# Each yields a distance first, and must be answered by a search.
FORMS = [
    "SELECT v <-> {q}, id FROM {t} ORDER BY 1 LIMIT 10",
    "SELECT {q} <-> v, id FROM {t} ORDER BY 1 LIMIT 10 OFFSET 25",
    "SELECT l2_distance(v, {q}), id FROM {t} ORDER BY 1 LIMIT (SELECT 7)",
    "SELECT v <=> {q}, id FROM {t} ORDER BY cosine_distance(v, {q}) LIMIT 10",
    "SELECT v <#> {q}, id FROM {t} WHERE v IS NOT NULL ORDER BY inner_product(v, {q}) DESC LIMIT 9",
    "SELECT v <#> {q}, id FROM {t} ORDER BY (v <#> {q}) * -1 DESC NULLS LAST LIMIT 10",
    "SELECT v <=> {q}, id FROM {t} WHERE id % 499 NOT IN (7, 8)"
    " ORDER BY 1 - (v <=> {q}) / 2 DESC LIMIT 10",
    "SELECT v <-> {q}, id FROM {t} ORDER BY 1, id DESC LIMIT 10",
    "SELECT v <-> {q}, id FROM {t} ORDER BY 1 FETCH FIRST 10 ROWS WITH TIES",
    "SELECT v <-> {q}, id FROM {t} WHERE id % 50 = 3 ORDER BY 1 LIMIT 20",
    "SELECT v <-> {q}, id FROM {t} WHERE id < 3000 AND tenant = 2 ORDER BY 1 LIMIT 20",
    "SELECT v <-> {q}, id FROM {t} WHERE (v::real[])[1] > 1.5 ORDER BY 1 LIMIT 5",
    "SELECT v <-> {q}, id FROM {t} WHERE v <-> {q} < 50 ORDER BY 1 LIMIT 10",
    "SELECT v::halfvec(24) <-> {q}::halfvec, id FROM {t} WHERE tenant = 1 ORDER BY 1 LIMIT 10",
    "SELECT v <-> {q}, id, name FROM {t} JOIN tenants USING (tenant) ORDER BY 1 LIMIT 30",
    "SELECT v <-> {q}, id FROM {t} JOIN tenants USING (tenant) ORDER BY 1, id LIMIT 9 OFFSET 40",
    "SELECT v <-> {q}, id, rank() OVER (ORDER BY v <-> {q}) FROM {t} ORDER BY 1 LIMIT 20",
    "SELECT v <=> {q}, id, row_number() OVER (ORDER BY v <=> {q}) FROM {t} ORDER BY 3 LIMIT 20",
    "SELECT v <-> {q}, id, row_number() OVER (ORDER BY v <-> {q})"
    " FROM {t} JOIN tenants USING (tenant) ORDER BY 1 LIMIT 40",
    "SELECT v <-> {q}, id FROM {t} WHERE tenant = 3 ORDER BY 1 LIMIT 15 FOR UPDATE SKIP LOCKED",
    "SELECT * FROM (SELECT v <-> {q} AS d, id FROM {t}) s ORDER BY d LIMIT 10",
    "SELECT v <-> {q}, id FROM {parts} ORDER BY 1 LIMIT 50",
    "SELECT v <-> {q}, id FROM {parts} JOIN tenants USING (tenant) ORDER BY 1 LIMIT 25",
]


def both(form, query):
    return form.format(q=query, t="t", parts="parts"), form.format(
        q=query, t="plain", parts="plain"
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_form_keeps_its_meaning_at_any_effort(db, method, form):
    db.execute("SET enable_hashjoin = off; SET enable_mergejoin = off")
    assert "Vector Search" in plan(db, both(form, QUERIES[0])[0])
    truths = [rows(db, both(form, query)[1]) for query in QUERIES[:12]]

    def answers():
        found = [rows(db, both(form, query)[0]) for query in QUERIES[:12]]
        for answer, truth in zip(found, truths, strict=True):
            assert len({row[1] for row in answer}) == len(answer) == len(truth)
            assert [row[0] for row in answer] == sorted(row[0] for row in answer)
            if "OVER" in form:
                assert [row[2] for row in answer] == list(range(1, len(answer) + 1))
        return found

    def numbered(answers):
        return [(at, *row[:2]) for at, answer in enumerate(answers) for row in answer]

    # A miss before an OFFSET shifts the whole page.
    assert recall(numbered(answers()), numbered(truths)) >= (0.7 if "OFFSET" in form else 0.88)
    db.execute("SET vector_ann.target_recall = 1")
    assert answers() == truths
    db.execute(f"SET {KNOBS[method]} = 1")
    answers()


@pytest.mark.parametrize(
    "form",
    [
        "SELECT v <-> {q} FROM {t} ORDER BY 1",
        "SELECT v <=> {q} FROM {t} ORDER BY 1 LIMIT ALL",
        "SELECT v <#> {q} FROM {t} ORDER BY 1 LIMIT (SELECT NULL::int)",
        "SELECT v <=> {q} FROM {t} ORDER BY 1 LIMIT 9223372036854775807 OFFSET 11000",
        "SELECT v <=> {q} FROM {t} ORDER BY 1 DESC LIMIT 60",
        "SELECT v <=> {q} FROM {t} ORDER BY 1 NULLS FIRST LIMIT 10",
        "SELECT 1 - (v <=> {q}) FROM {t} ORDER BY 1 DESC LIMIT 40",
        "SELECT v <=> {q} FROM {t} WHERE tenant = 99 ORDER BY 1 LIMIT 10",
        "SELECT v <-> {q} FROM {t} JOIN tenants USING (tenant) ORDER BY 1 LIMIT 20000",
        "SELECT v <-> NULL, id FROM {t} ORDER BY v <-> (SELECT NULL::vector), id LIMIT 12",
        "SELECT id FROM {t} ORDER BY v <=> ({q} - {q}), id LIMIT 12",
        "SELECT count(*) FROM {t} WHERE v <-> {q} < 5",
        "SELECT count(*) FROM {t} WHERE tenant = 1",
        "SELECT (SELECT min(s.v <-> q.v * {q}) FROM {t} s) FROM plain q WHERE id < 20 ORDER BY id",
        "SELECT id FROM (SELECT * FROM {t} WHERE tenant = 1 ORDER BY tenant, v <-> {q}) s"
        " ORDER BY tenant, id LIMIT 5",
        "SELECT row_number() OVER (ORDER BY v <-> {q}) FROM {t} WHERE tenant = 1"
        " ORDER BY tenant FETCH FIRST 3 ROWS WITH TIES",
        "SELECT DISTINCT v <-> {q} FROM {t} ORDER BY 1 LIMIT 30",
        "SELECT v <-> {q}, rank() OVER (ORDER BY v <-> {q}) FROM {t} ORDER BY 2 DESC LIMIT 40",
        "SELECT v <-> {q}, count(*) OVER () FROM {t} ORDER BY 1 LIMIT 30",
        "SELECT v <-> {q}, lead(id, 50) OVER (ORDER BY v <-> {q}) FROM {t} ORDER BY 1 LIMIT 30",
        "SELECT * FROM (SELECT v <-> {q}, id FROM {t} ORDER BY 1) s WHERE id % 9 = 0 LIMIT 30",
    ],
)
@pytest.mark.parametrize("sequential", ["on", "off"])
def test_these_are_exact_at_the_least_effort(db, method, form, sequential):
    search, plain = both(form, QUERIES[1])
    truth = rows(db, plain)
    db.execute(f"SET {KNOBS[method]} = 1; SET enable_seqscan = {sequential}; SET jit = off")
    assert comparable(rows(db, search)) == comparable(truth)


@pytest.mark.parametrize(("k", "target"), [(1, 0.95), (10, 0.8), (10, 0.99), (100, 0.95)])
def test_recall_follows_the_target(db, k, target):
    db.execute(f"SET vector_ann.target_recall = {target}")
    [(searches, measured)] = rows(
        db, f"SELECT searches, recall FROM vector_ann_recall('t_cosine', {k}, queries => 400)"
    )
    assert searches > 350
    assert measured >= target - 0.03


@pytest.mark.parametrize(
    ("where", "strategy"),
    [
        ("true", "index, checking rows as it goes"),
        ("id % 5 = 0", "index, checking rows as it goes"),
        ("id BETWEEN 100 AND 140", "exact, over a bitmap's rows"),
        ("id + 0 > 11980", "exact, over the table"),
        # The planner expects a row or so to pass, and nearly all do.
        ("id / 20000 = 0 AND id / 30000 = 0", "index, checking rows as it goes"),
    ],
)
def test_the_strategy_follows_the_rows_that_really_pass(db, where, strategy):
    query = f"SELECT id FROM t WHERE {where} ORDER BY v <-> {QUERIES[2]} LIMIT 10"
    assert f"Strategy: {strategy}\n" in plan(db, query)


def test_null_rows_are_not_read_where_the_filter_rules_them_out(db):
    query = f"SELECT id FROM t WHERE v <-> {QUERIES[2]} < 0.001 ORDER BY v <-> {QUERIES[2]} LIMIT 9"
    assert "Rows Checked: 0" in plan(db, query)


def test_a_bitmap_that_outgrows_work_mem_loses_no_row(db):
    db.execute("SET work_mem = '64kB'; SET vector_ann.target_recall = 1")
    search, plain = both(
        "SELECT id FROM {t} WHERE id < 4000 AND id % 400 = 1 ORDER BY v <-> {q} LIMIT 20",
        QUERIES[3],
    )
    assert rows(db, search) == rows(db, plain)


def test_generic_plans_and_rescans_take_their_parameters(db):
    db.execute("SET plan_cache_mode = force_generic_plan; SET vector_ann.target_recall = 1")
    for table in ("t", "plain"):
        db.execute(f"""
            PREPARE {table}_search (vector, int, bigint, float8) AS SELECT id FROM {table}
            WHERE id < $2 AND v <-> $1 < $4 ORDER BY v <-> $1 LIMIT $3""")
    for arguments in ("30, 5, 99", "11000, 200, 99", "11000, 200, 4.5", "500, NULL, 6", "9, 0, 9"):
        found, truth = (
            rows(db, f"EXECUTE {table}_search ({QUERIES[4]}, {arguments})")
            for table in ("t", "plain")
        )
        assert found == truth
    search, plain = both(
        """SELECT ARRAY(SELECT id FROM {t} WHERE id < 9 * q.id ORDER BY v <-> q.v, id LIMIT 3)
           FROM plain q WHERE q.id IN (1, 7, 8, 40, 1000) ORDER BY q.id""",
        None,
    )
    assert rows(db, search) == rows(db, plain)


def test_a_cursor_scrolls_and_a_volatile_filter_is_applied_once(db):
    with db.transaction():
        search = f"SELECT id FROM t ORDER BY v <-> {QUERIES[5]} LIMIT 8"
        db.execute(f"DECLARE c SCROLL CURSOR FOR {search}")
        forwards = rows(db, "FETCH ALL c")
        assert rows(db, "FETCH BACKWARD ALL c") == forwards[::-1] == rows(db, search)[::-1]
    assert len(rows(db, search.replace("ORDER", "WHERE random() < 0.1 ORDER"))) == 8


def test_row_security_comes_before_the_distance_and_hides_the_effort(db):
    with db.transaction(force_rollback=True):
        db.execute("""
            CREATE ROLE searcher; GRANT SELECT ON t, plain TO searcher;
            ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON t USING (id % 100 = 1);
            SET ROLE searcher""")
        search, plain = both("SELECT id FROM {t} ORDER BY v <-> {q} LIMIT 15", QUERIES[6])
        truth = rows(db, plain.replace("ORDER", "WHERE id % 100 = 1 ORDER"))
        found = rows(db, search)
        assert len(found) == 15
        assert all(row[0] % 100 == 1 for row in found)
        assert recall(found, truth) > 0.7
        assert "Rows Checked" not in plan(db, search)
        with pytest.raises(errors.InsufficientPrivilege):
            rows(db, "SELECT * FROM vector_ann_info('t_l2')")


def test_a_first_query_is_planned_as_a_search_and_counts_as_a_scan(db, cluster):
    with cluster.connect(db.info.dbname) as fresh, fresh.transaction():
        search = f"SELECT id FROM t ORDER BY 1 - cosine_distance(v, {QUERIES[7]}) DESC LIMIT 60"
        assert "Index Name: t_cosine" in plan(fresh, search)
        assert rows(fresh, "SELECT pg_stat_get_xact_numscans('t_cosine'::regclass)") == [(1,)]


def test_a_row_lock_sees_a_concurrent_update(db, cluster):
    search = f"SELECT id, v <-> {QUERIES[8]} FROM parts WHERE tenant < 9 ORDER BY 2 LIMIT 3"
    nearest = rows(db, search)[0][0]
    with cluster.connect(db.info.dbname) as writer, ThreadPoolExecutor() as pool:
        with writer.transaction():
            writer.execute(f"UPDATE parts SET v = v + v WHERE id = {nearest}")
            locking = pool.submit(rows, db, f"{search} FOR UPDATE")
            while not rows(writer, "SELECT 1 FROM pg_locks WHERE NOT granted"):
                assert not locking.done()
        [(moved,)] = rows(writer, f"SELECT v <-> {QUERIES[8]} FROM parts WHERE id = {nearest}")
        assert locking.result()[-1] == (nearest, moved)
        writer.execute(f"UPDATE parts p SET v = t.v FROM t WHERE p.id = t.id AND t.id = {nearest}")


def test_a_cursor_changes_the_row_that_it_is_at(db):
    search = f"SELECT id FROM t ORDER BY v <-> {QUERIES[8]} LIMIT 4 FOR UPDATE"
    assert "Vector Search" in plan(db, search)
    with db.transaction(force_rollback=True):
        db.execute(f"DECLARE near CURSOR FOR {search}")
        for _ in range(4):
            current = rows(db, "FETCH near")
            assert rows(db, "DELETE FROM t WHERE CURRENT OF near RETURNING id") == current


@pytest.mark.parametrize(
    ("source", "inside", "limit"),
    [
        ("{t} WHERE", 11, 10),
        ("{t} WHERE", 250, 300),
        ("{t} WHERE id < 9000 AND", 10, 10),
        ("{t} WHERE id < 900 AND", 5, 10),
        ("{t} JOIN tenants USING (tenant) WHERE", 11, 10),
        ("{t} JOIN tenants USING (tenant) WHERE", 9, 12),
    ],
)
def test_a_threshold_gives_as_many_rows_as_without_an_index(db, method, source, inside, limit):
    db.execute(f"SET {KNOBS[method]} = 1; SET enable_hashjoin = off; SET enable_mergejoin = off")
    form = f"SELECT v <-> {{q}}, id FROM {source} v <-> {{q}} <= %s ORDER BY 1 LIMIT %s"
    for query, strategy in zip(QUERIES, ["auto", "index"] * 4, strict=False):
        db.execute(f"SET vector_ann.filter_strategy = {strategy}")
        search, plain = both(form, query)
        truth = rows(db, plain % (99, inside))
        search %= (truth[-1][0], limit)
        assert "Vector Search" in plan(db, search)
        found = rows(db, search)
        assert len(found) == len(set(found) & set(truth)) == min(limit, inside)
        assert found == sorted(found)


def test_other_dimensions_are_refused_once_a_row_passes_the_filter(db):
    search = "SELECT id FROM t WHERE id + 0 < {} ORDER BY v <-> '[1,2]' LIMIT 1"
    assert "Vector Search" in plan(db, search.format(0))
    with pytest.raises(errors.DataException, match="dimensions 24 and 2"):
        rows(db, search.format(1))


@pytest.mark.parametrize(
    "form",
    [
        "SELECT v <#> {q} FROM {t} ORDER BY 1 LIMIT 11900",
        "SELECT v <#> ({q} - {q}), id FROM {t} ORDER BY 1, id LIMIT 20",
        "SELECT 1 - (v <=> {q}) FROM {t} ORDER BY 1 DESC LIMIT 5000",
        "SELECT v <-> {q}, id FROM {t} WHERE id < 9000 AND id % 500 = 1 ORDER BY 1 LIMIT 9",
        "SELECT v <-> {q} FROM {t} JOIN tenants n ON sign(id % 300 - n.tenant) <> 1"
        " ORDER BY 1 LIMIT 10",
    ],
)
def test_a_search_that_outgrows_its_memory_sorts_the_table(db, form):
    search, plain = both(form, QUERIES[9])
    truth = comparable(rows(db, plain))
    db.execute("SET vector_ann.search_memory = 64; SET vector_ann.filter_strategy = index")
    db.execute("SET enable_hashjoin = off; SET enable_mergejoin = off")
    db.execute("SET vector_ann.target_recall = 1")
    assert "Strategy: exact, over the table" in plan(db, search)
    assert comparable(rows(db, search)) == truth
    assert rows(db, "SELECT * FROM pg_ls_tmpdir()") == []


def test_info_and_recall_describe_the_index(db, method):
    info = dict(rows(db, "SELECT * FROM vector_ann_info('t_cosine')"))
    assert (info["method"], info["metric"], info["dimensions"]) == (method, "cosine", "24")
    assert int(info["rows"]) >= ROWS
    assert int(info["null rows"]) >= math.ceil((ROWS - 7) / 499)
    assert [(int(info["bytes"]), info["simd"])] == rows(
        db, "SELECT pg_relation_size('t_cosine'), vector_ann_simd()"
    )
    db.execute("SET vector_ann.target_recall = 1")
    own = "queries => 'SELECT id, v FROM plain WHERE id < 10'"
    assert rows(db, f"SELECT searches, recall FROM vector_ann_recall('t_l2', {own})") == [(9, 1.0)]
    for wrong in ("'t'", "'t_id_idx'", "'parts_v_idx'"):
        with pytest.raises(errors.WrongObjectType):
            rows(db, f"SELECT * FROM vector_ann_info({wrong})")
    with pytest.raises(errors.InvalidParameterValue):
        rows(db, "SELECT * FROM vector_ann_recall('t_l2', queries => 'SELECT 1')")


def test_every_simd_level_gives_the_same_answer(db):
    answers = []
    for level in ("scalar", "avx2", "auto"):
        db.execute(f"SET vector_ann.simd = {level}")
        answers.append(rows(db, f"SELECT id, v <=> {QUERIES[9]} FROM t ORDER BY 2 LIMIT 30"))
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize("index", ["ivfpq", "hnsw"])
def test_a_threshold_ends_the_search_of_a_large_table(db, index):
    search = "SELECT n FROM line WHERE v <-> '[0,0,0]' < 3.5 ORDER BY v <-> '[0,0,0]' LIMIT 50"
    with db.transaction(force_rollback=True):
        db.execute(f"""
            CREATE TABLE line AS
                SELECT n, ARRAY[n, 0, 0]::vector(3) AS v FROM generate_series(1, 60000) n;
            CREATE INDEX ON line USING {index} (v vector_l2_ops);
            ANALYZE line""")
        assert rows(db, search) == [(1,), (2,), (3,)]
        [([told],)] = rows(db, f"EXPLAIN (ANALYZE, BUFFERS, FORMAT json) {search}")
        assert told["Plan"]["Shared Hit Blocks"] < 150
