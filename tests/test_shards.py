"""Searches and joins of a sharded table, against a copy on the coordinator that has no index."""

import pytest
from asking import column, plan
from neighbours import OTHER_DISTANCES, make_other_types, recall

import shards
from scripts.fleet import Citus, Foreign
from shards import (
    COLUMNS,
    EXACT,
    QUERIES,
    ROWS,
    SEARCH,
    Q,
    agrees,
    join,
    joins_alike,
    rows,
    sessions_of,
)

db = shards.db


# Searches


@pytest.mark.parametrize("where", ["true", "tenant = 1", "title LIKE '%7' AND id > 100"])
def test_a_search_reaches_the_target_recall(db, where):
    query = f"SELECT id, v <-> %s FROM @ WHERE {where} ORDER BY 2 LIMIT 10".replace("%7", "%%7")
    recalls = []
    for vector in QUERIES:
        found, truth = (
            db.execute(query.replace("@", table), [vector]).fetchall()
            for table in ("items", "plain")
        )
        assert len(found) == 10
        assert found == sorted(found, key=lambda row: row[1])
        recalls.append(recall(found, truth))
    assert sum(recalls) / len(recalls) >= 0.93


def test_every_shard_searches_its_index_with_the_callers_settings(fleet, db):
    """The shards' own plans, as auto_explain logs them. The statement is prepared once."""
    role = "explained"
    fleet.add_reader(role, "items")
    logged = {"session_preload_libraries": "auto_explain", "auto_explain.log_min_duration": 0}
    for name, value in {**logged, "auto_explain.log_analyze": "on"}.items():
        fleet.run(f"ALTER ROLE {role} SET {name} = {value}", fleet.shards)
    with fleet.connect(user=role) as session:
        for setting, effort in [
            ("RESET ALL", "target recall 0.95"),
            ("SET vector_ann.target_recall = 0.7", "target recall 0.7"),
            ("SET ivfpq.probes = 3", "set to 3"),
            ("BEGIN; SET LOCAL ivfpq.probes = 0", "target recall 0.7"),
            ("SELECT", "set to 3"),
            ("SET vector_ann.filter_strategy = exact", "set to 3"),
            (f"RESET ALL; {EXACT}", "exact"),
        ]:
            session.execute(setting)
            before = [shard.log.stat().st_size for shard in fleet.shards]
            assert len(session.execute(SEARCH, prepare=True).fetchall()) == 10
            session.commit()
            for shard, start in zip(fleet.shards, before, strict=True):
                log = shard.log.read_bytes()[start:].decode()
                assert "Vector Search" in log and f"Effort: {effort}\n" in log
                assert ("exact, over the table" in log) == ("filter_strategy" in setting)


def test_turning_index_scans_off_is_exact(db):
    db.execute("SET vector_ann.target_recall = 0.01")
    query = "SELECT id FROM @ ORDER BY v <-> %s, id LIMIT 300"
    with pytest.raises(AssertionError):
        for vector in QUERIES:
            agrees(db, query, [vector])
    db.execute("SET enable_indexscan = off")
    for vector in QUERIES:
        agrees(db, query, [vector])


FORMS = [
    "SELECT * FROM @ ORDER BY v <-> {q} LIMIT 7 OFFSET 4",
    "SELECT id, 1 - (v <=> {q}) FROM @ ORDER BY 2 DESC NULLS LAST, id LIMIT 60",
    "SELECT id, 2 * l2_distance(v, {q}) FROM @ WHERE v <-> {q} < 4 ORDER BY v <-> {q} LIMIT 500",
    "SELECT id, inner_product(v, {q}) FROM @ WHERE v IS NOT NULL ORDER BY 2 DESC LIMIT 5",
    "SELECT id FROM @ WHERE tenant = 99 ORDER BY v <=> {q}, id LIMIT 10",
    "SELECT id FROM @ ORDER BY v <-> {q} NULLS FIRST, id LIMIT 55",
    "SELECT id FROM @ ORDER BY v::halfvec(24) <-> {q} LIMIT 5",
    "SELECT id FROM @ ORDER BY binary_quantize(v) <~> binary_quantize({q}::vector), id LIMIT 9",
    "SELECT id FROM @ WHERE id = 77 ORDER BY v <-> {q} LIMIT 5",
    "SELECT id FROM @ WHERE id > 5 ORDER BY v <-> (SELECT v FROM queries WHERE id = 5) LIMIT 5",
    "SELECT id FROM @ WHERE tenant IN (1, length(current_user) - 6) ORDER BY v <-> {q} LIMIT 5",
    "SELECT id FROM @ WHERE to_jsonb(tenant) #>> '{{}}' = '2' ORDER BY v <-> {q} LIMIT 5",
    "SELECT id FROM @ WHERE tenant = 2 AND random() < 2 ORDER BY v <-> {q} LIMIT 5",
    "SELECT id FROM @ WHERE id IN (SELECT 3 * id FROM queries) ORDER BY v <-> {q} LIMIT 5",
    "SELECT t.id FROM @ t JOIN queries USING (id) ORDER BY t.v <-> {q} LIMIT 5",
    "SELECT id, rank() OVER (ORDER BY v <-> {q}) FROM @ ORDER BY 2 LIMIT 5",
    "SELECT * FROM (SELECT id, v <-> {q} FROM @ ORDER BY 2) ordered ORDER BY 2 LIMIT 5",
    "SELECT count(*) FROM (SELECT id FROM @ ORDER BY v <-> {q} LIMIT 4000) many",
    "SELECT (t::text) FROM (SELECT t FROM @ t ORDER BY v <-> {q} LIMIT 3) whole",
]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_oracles_rows(db, form):
    db.execute(EXACT)
    assert agrees(db, form.format(q=f"'{Q}'"))


@pytest.mark.parametrize("mode", ["auto", "force_custom_plan"])
def test_prepared_statements(fleet, db, mode):
    generic = isinstance(fleet, Foreign) and mode == "auto"
    db.execute(f"{EXACT}; SET plan_cache_mode = {'force_generic_plan' if generic else mode}")
    query = "SELECT id, title FROM @ WHERE tenant = ANY(%s) ORDER BY v <-> %s LIMIT %s OFFSET %s"
    for at, vector in enumerate(QUERIES[:8]):
        assert len(agrees(db, query, [[at % 4, 99], vector, at, at % 3], prepare=True)) == at
    assert len(rows(db, query.replace("@", "items"), [[1], None, 4, 0], prepare=True)) == 4


def test_a_transaction_sees_its_own_writes(db):
    db.execute(f"{EXACT}; BEGIN")
    db.execute("DELETE FROM items WHERE id = %s", column(db, SEARCH)[:1])
    db.execute(f"INSERT INTO items VALUES (-1, 0, 'new', '{Q}')")
    assert column(db, SEARCH) == [-1, *column(db, SEARCH.replace("items", "plain"))[1:]]
    nearest = join("SELECT id, v FROM items", "k => 1", f"SELECT 1, '{Q}'::vector")
    assert column(db, f"SELECT target_id FROM {nearest}") == [-1]
    db.execute("ROLLBACK")
    assert -1 not in column(db, SEARCH)


def test_a_search_inside_a_write_has_the_settings(fleet, db):
    db.execute(f"{EXACT}; BEGIN")
    nearest = "ARRAY(SELECT id FROM @ ORDER BY v <-> %s LIMIT 20)"
    marking = f"UPDATE @ SET title = '' WHERE id = ANY ({nearest})"
    assert agrees(db, f"WITH marked AS ({marking} RETURNING id) TABLE marked ORDER BY id", [Q])
    if isinstance(fleet, Citus):
        # It sends a write of one shard whole.
        one = SEARCH.replace("ORDER", "WHERE id = 77 ORDER")
        for write in (
            f"UPDATE items SET title = '' WHERE id = 77 AND id IN ({one})",
            f"WITH gone AS (DELETE FROM items WHERE id = 77 AND id IN ({one})) SELECT",
            f"INSERT INTO items {one}",
        ):
            assert "One-Time Filter: vector_ann_shard_settings('1'" in plan(db, write)
            db.execute(write)


def test_row_locks_are_taken(fleet, db):
    # Citus locks rows of one shard only.
    where = "id = 77" if isinstance(fleet, Citus) else "tenant = 99"
    db.execute(f"{EXACT}; BEGIN")
    agrees(db, f"SELECT id FROM @ WHERE {where} ORDER BY v <-> '{Q}' LIMIT 2 FOR UPDATE")
    assert sum(sessions_of(fleet, db.info.backend_pid, "backend_xid IS NOT NULL")) > 0


def test_text_stays_text(fleet, db):
    nasty = ["it's", "back\\slash'", "\\'); DROP TABLE odd; --", '"; é $1 %s', "'", "\\"]
    db.execute(f"CREATE TABLE odd_source ({COLUMNS})")
    for at, title in enumerate(nasty * 3):
        db.execute("INSERT INTO odd_source VALUES (%s, 0, %s, %s)", [at, title, QUERIES[at]])
    fleet.spread("odd", COLUMNS, "odd_source")
    name = '"a\'b""c\\"'
    if isinstance(fleet, Foreign):
        fleet.run("ALTER DATABASE postgres SET standard_conforming_strings = off", fleet.shards)
        for at in range(3):
            db.execute(f"ALTER FOREIGN TABLE odd_{at} ALTER title OPTIONS (column_name 'title')")
    db.execute(f"ALTER TABLE odd RENAME title TO {name}")
    db.execute(f"ALTER TABLE odd_source RENAME title TO {name}")
    tables = {"table": "odd", "oracle": "odd_source"}
    for title in nasty:
        query = f"SELECT * FROM @ WHERE {name} = %s ORDER BY v <-> '{Q}' LIMIT 5"
        assert len(agrees(db, query, [title], **tables)) == 3
        targets = f"SELECT id, v FROM @ WHERE {name} = $x${title}$x$"
        assert joins_alike(db, targets, **tables)
    sides = f"NULL::int, 'SELECT id, v FROM queries', NULL::text, $$SELECT {name}, v FROM @$$"
    keyed = f"knn_join({sides}, k => 4)"
    assert agrees(db, f"SELECT * FROM {keyed} ORDER BY 1, 4", **tables)
    fleet.run("ALTER DATABASE postgres RESET standard_conforming_strings", fleet.shards)


# Joins


@pytest.mark.parametrize(
    ("targets", "more"),
    [
        ("SELECT id, v FROM @", "k => 5"),
        ("SELECT id, v FROM @ WHERE tenant = 99", "k => 10, metric => 'ip'"),
        ("SELECT id + 1, v::halfvec FROM @ WHERE tenant = 1", "k => 3, metric => 'l1'"),
        (
            "SELECT id, v FROM @ WHERE length(title) > length(current_user)",
            "k => 50, max_distance => 3.6",
        ),
        ("SELECT id, v FROM (SELECT * FROM @ WHERE id < 200) t", "k => 90"),
        ("SELECT tenant, v FROM @ WHERE id < 999", "k => 3, exclude_self => true"),
    ],
)
def test_an_exact_join_is_the_oracles(db, targets, more):
    assert joins_alike(db, targets, more)


@pytest.mark.parametrize(
    "targets",
    [
        "SELECT id, v FROM @ WHERE id > 9 ORDER BY id LIMIT 50",
        "SELECT id, v FROM @ WHERE id < 500 AND random() < 2",
        "SELECT tenant, sum(v::halfvec::vector) FROM @ WHERE id = 12 GROUP BY 1",
        "WITH few AS MATERIALIZED (SELECT * FROM @ WHERE id < 99) SELECT DISTINCT id, v FROM few",
    ],
)
def test_targets_that_do_not_split_are_fetched(db, targets):
    assert joins_alike(db, targets, on_shards=False)


@pytest.mark.parametrize("where", ["true", "tenant = 2"])
def test_a_join_reaches_its_recall_through_each_index(db, where):
    def pairs(table, more):
        call = join(f"SELECT id, v FROM {table} WHERE {where}", f"k => 5, {more}")
        return db.execute(f"SELECT query_id, target_id, distance FROM {call}").fetchall()

    truth, found = pairs("plain", "recall => 1"), pairs("items", "recall => 0.95")
    assert len(found) == len(truth)
    assert recall(found, truth) >= 0.93
    # Only an index has product codes, and with them a shard compares few of its rows.
    call = join(f"SELECT id, v FROM items WHERE {where}", "k => 5, alpha => 20, pvf => 4")
    (compared,) = column(db, f"SELECT pairs_compared FROM {call.replace('join', 'join_explain')}")
    assert 0 < compared < 200 * ROWS / 20


def test_sharded_queries_in_batches_and_a_graph(db):
    db.execute("SET vector_ann.join_memory = '4MB'")
    graph = "knn_graph('SELECT id, v FROM @ WHERE id < 2500 AND id % 499 <> 8', 3, recall => 1)"
    assert len(agrees(db, f"SELECT * FROM {graph} ORDER BY 1, 4")) > 7000
    first = "SELECT * FROM (SELECT id, v FROM @ WHERE id > 9 ORDER BY id LIMIT 20) t WHERE id > 12"
    call = join("SELECT id, v FROM @", "k => 2, recall => 1", first)
    assert agrees(db, f"SELECT j.*, title FROM {call} j JOIN @ ON id = target_id ORDER BY 1, 4")


def test_a_batch_that_is_too_large_for_one_request(db):
    wide = "SELECT id, v || array_fill(0, '{3976}')::vector FROM "
    call = join(wide + "@ WHERE id < 60", "k => 2, recall => 1", wide + "plain WHERE id < 600")
    assert len(agrees(db, f"SELECT * FROM {call} ORDER BY 1, 4")) == 2 * 598


def test_bits_and_sparse_vectors(fleet, db):
    make_other_types(db, "other_source", "queries")
    columns = "id int, b bit(24), s sparsevec(1000000000), v vector(24)"
    fleet.spread("other", columns, "other_source")
    for name, metric, operator, _ in OTHER_DISTANCES:
        side = f"SELECT id, {name} FROM "
        call = join(side + "@", f"k => 4, metric => '{metric}'", side + "other_source")
        tables = {"table": "other", "oracle": "other_source"}
        assert agrees(db, f"SELECT query_id, rank, distance FROM {call} ORDER BY 1, 2", **tables)
        (value,) = column(db, f"SELECT {name}::text FROM other_source WHERE id = 3")
        search = f"SELECT id FROM @ ORDER BY {name} {operator} '{value}', id LIMIT 6"
        assert agrees(db, search, **tables)
