"""LSH and MinHash: their formulas, their pinned keys, their errors and the manual's recipes."""

import itertools
import math
import random
import re
from pathlib import Path

import numpy as np
import psycopg
import pytest
from asking import one

from bench.client import wire
from bench.hashing import recipe, shingles, similar

NUMBERS = "(SELECT string_agg(n::text, ' ') FROM generate_series(1e6::int, 1.6e6::int) n)"


@pytest.fixture
def db(module_db):
    with module_db.transaction(force_rollback=True):
        yield module_db


def ids(db, statement, parameter):
    """Runs a recipe whose $1 has no declared type."""
    return [row[0] for row in psycopg.RawCursor(db).execute(statement, [parameter])]


def assert_uses_index(db, statement, parameter):
    assert "Bitmap Index Scan" in "".join(ids(db, f"EXPLAIN {statement}", parameter))


def assert_rate(hits, trials, chance):
    assert abs(hits - trials * chance) <= 4 * math.sqrt(trials * chance * (1 - chance)) + 1


def lsh_chance(similarity, bits, tables):
    return 1 - (1 - (1 - math.acos(similarity) / math.pi) ** bits) ** tables


def pairs_of_vectors(db, pairs, dimensions, similarity):
    """Fills items(id, embedding), where rows i and i + pairs have this cosine similarity."""
    a, b = np.random.default_rng(dimensions).normal(size=(2, pairs, dimensions))
    a /= np.linalg.norm(a, axis=1, keepdims=True)
    b -= a * (a * b).sum(axis=1, keepdims=True)
    b /= np.linalg.norm(b, axis=1, keepdims=True)
    vectors = np.vstack([a, similarity * a + math.sqrt(1 - similarity**2) * b])
    db.execute("CREATE TABLE items (id int PRIMARY KEY, embedding vector)")
    with db.cursor().copy("COPY items FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(["int4", "bytea"])
        for row in enumerate(map(wire, vectors)):
            copy.write_row(row)
    return vectors


PINNED = {
    "lsh_keys('[1,-2,3]', 12, 2)": [864691128455135559, 864692227966763189],
    "lsh_probes('[1,-2,3]', 12, 1, 3)": [
        864691128455135559,
        864691128455135687,
        864691128455135495,
    ],
    "minhash('{a,bc,é}', 3)": [431248432, 642558077, 203029191],
    "minhash_keys('{1,-2,3,4,5}', 2)": [-1890165833276388394, -7427525957819413348],
}


def test_keys_never_change(db):
    assert {call: one(db, f"SELECT {call}") for call in PINNED} == PINNED


@pytest.mark.parametrize(
    ("dimensions", "similarity", "bits", "tables"),
    [(8, 0.9, 12, 8), (100, 0.5, 6, 10), (384, 0.8, 12, 16), (1536, 0.95, 24, 16), (384, 0, 4, 8)],
)
def test_lsh_collisions_follow_the_formula(db, dimensions, similarity, bits, tables):
    pairs_of_vectors(db, 2000, dimensions, similarity)
    hits = one(
        db,
        f"""SELECT count(*) FROM items a JOIN items b ON b.id = a.id + 2000 WHERE
        lsh_keys(a.embedding, {bits}, {tables}) && lsh_keys(b.embedding, {bits}, {tables})""",
    )
    chance = lsh_chance(similarity, bits, tables)
    assert_rate(hits, 2000, chance)
    stated = one(db, "SELECT lsh_probability(%s, %s, %s)", similarity, bits, tables)
    assert stated == pytest.approx(chance)


@pytest.mark.parametrize(
    "truth",
    [
        "lsh_keys('[1,-1,1]', 40, 9) = lsh_keys('[3e38,-3e38,3e38]', 40, 9)",
        "lsh_keys('[1,-1,1]', 40, 9) = lsh_keys('[1e-45,-1e-45,1e-45]', 40, 9)",
        "lsh_keys('[0,0]', 40, 9) = lsh_keys('[-0,0]', 40, 9)",
        "lsh_keys('[1,2]', 12, 3) = (lsh_keys('[1,2]', 12, 1024))[:3]",
        "lsh_keys('[1,2]', 12, 3) = lsh_keys('[1,2]'::halfvec::vector, 12, 3)",
        "lsh_keys('[1,2]', 12, 16) = lsh_probes('[1,2]', 12, 16, 16)",
        "NOT lsh_keys('[1,2]', 1, 99) && lsh_keys('[1,2]', 2, 99)",
        "NOT lsh_keys('[0.3,0.77]', 1, 99) && lsh_keys('[-0.3,-0.77]', 1, 99)",
        "lsh_probes(NULL, 12, 16, 16) IS NULL",
        "cardinality(lsh_probes('[1,2]', 3, 2, 100)) = 16",
        "(SELECT count(DISTINCT p) FROM unnest(lsh_probes('[0]', 40, 1024, 65536)) p) = 65536",
        "lsh_probability(1, 40, 1) = 1 AND lsh_probability(-1, 1, 1024) = 0",
        "minhash('{b,a,NULL,a}', 9) = minhash('{{a},{b}}', 9)",
        "minhash(ARRAY[1,2]::text[], 9) = minhash('{1,2}'::varchar[], 9)",
        "minhash('{ab,c}', 9) <> minhash('{a,bc}', 9)",
        "minhash('{}', 9) IS NULL AND minhash('{NULL}', 9) IS NULL",
        "minhash(ARRAY[''], 9) IS NOT NULL",
        "cardinality(minhash_keys(minhash('{a}', 128), 20)) = 20",
        "NOT minhash_keys('{1,2}', 2) && minhash_keys('{2,1}', 2)",
        "minhash_similarity('{1,2,3,4}', '{1,2,4,4}') = 0.75",
        "jaccard_similarity('{a,b,b,NULL,c}', '{{b,c},{d,d}}') = 0.5",
        "jaccard_similarity('{a}', '{}') = 0 AND jaccard_similarity('{}', '{}') IS NULL",
        "shingles('', 3) = '{}' AND shingles(' ', 3, 'Word') = '{}'",
        "shingles(repeat('ab', 1 << 20), 3) = '{aba,bab}'",
    ],
)
def test_properties(db, truth):
    assert one(db, f"SELECT {truth}") is True


def test_parameters_reach_the_probability_with_no_table_to_spare(db):
    for similarity, wanted in itertools.product((0, 0.5, 0.8, 0.99, 1), (0.5, 0.95, 0.9999)):
        query = "SELECT * FROM lsh_parameters(%s, %s)"
        [(bits, tables)] = db.execute(query, [similarity, wanted])
        assert lsh_chance(similarity, bits, tables - 1) < wanted
        assert lsh_chance(similarity, bits, tables) >= wanted - 1e-12
    bits = [
        one(db, f"SELECT bits FROM lsh_parameters(0.9, row_count => 1e{e}::int)") for e in "369"
    ]
    assert bits[0] < bits[1] < bits[2]
    assert db.execute(recipe("Choose bits and tables")).fetchone()[2] >= 0.95


def test_vector_search_recipe(db):
    vectors = pairs_of_vectors(db, 5000, 64, 0.8)
    queries = [str(vector.tolist()) for vector in vectors[:200]]
    search = recipe("Search vectors")
    scanned = [ids(db, search, query) for query in queries[:5]]
    db.execute(recipe("Index vectors"))
    assert_uses_index(db, search, queries[0])
    found = [ids(db, search, query) for query in queries]
    assert found[:5] == scanned
    # Without the extra probes, the formula gives 0.64.
    assert sum(rows[:2] == [at, at + 5000] for at, rows in enumerate(found)) >= 0.85 * 200


def test_many_probes_for_rare_keys_use_the_index(db):
    query = str(pairs_of_vectors(db, 5000, 64, 0)[0].tolist())
    db.execute("CREATE INDEX ON items USING gin (lsh_keys(embedding, 20, 8)); ANALYZE items")
    for probes in (8, 256, 4096):
        near = f"lsh_keys(embedding, 20, 8) && lsh_probes($1, 20, 8, {probes})"
        assert_uses_index(db, f"SELECT id FROM items WHERE {near}", query)


def test_close_vectors_recipe(db):
    pairs_of_vectors(db, 1000, 64, 0.951)
    found = db.execute(recipe("All pairs of close vectors")).fetchall()
    assert {b - a for a, b in found} == {1000}
    assert len(set(found)) == len(found) >= 950


def test_shingles_and_jaccard_match_python(db):
    rng = random.Random(1)
    for _ in range(200):
        text = "".join(rng.choices('aé語😀,"  \n\u3000', k=rng.choice([1, 2, 3, 5, 40, 200])))
        n = rng.randint(1, 5)
        for unit, parts, joint in (("characters", text, ""), ("words", text.split(), " ")):
            runs = [joint.join(parts[at : at + n]) for at in range(max(1, len(parts) - n + 1))]
            expected = list(dict.fromkeys(filter(None, runs)))
            assert one(db, "SELECT shingles(%s, %s, %s)", text, n, unit) == expected
        a, b = ([str(rng.randrange(200)) * 2 for _ in range(len(text))] for _ in "ab")
        exact = len({*a} & {*b}) / len({*a, *b})
        assert one(db, "SELECT jaccard_similarity(%s, %s)", a, b) == exact


def test_stored_and_toasted_values(db):
    db.execute(
        """CREATE TABLE t AS
        SELECT size, body, shingles(body, 9) e, minhash(shingles(body, 9), size) m
        FROM unnest('{1,20,4096}'::int[]) size,
        LATERAL (SELECT string_agg(at::text, ' ') body FROM generate_series(1, size) at) s"""
    )
    same = """jaccard_similarity(e, shingles(body, 9)) = 1
        AND minhash_similarity(m, minhash(e, size)) = 1"""
    assert one(db, f"SELECT count(*) FROM t WHERE {same}") == 3


@pytest.mark.parametrize("encoding", ["LATIN1", "EUC_JP", "SQL_ASCII"])
def test_other_encodings_give_the_same_keys(db, cluster, encoding):
    query = "SELECT s, minhash(s, 16) FROM shingles('±3° × 2 ÷ x', 3) s"
    name = f"hashing_{encoding.lower()}"
    with cluster.connect() as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING {encoding}")
    with cluster.connect(name, client_encoding="UTF8") as other:
        other.execute("CREATE EXTENSION vector_ann")
        assert other.execute(query).fetchall() == db.execute(query).fetchall()


def test_the_table_of_bands(db):
    page = (Path(__file__).parents[1] / "docs/hashing.md").read_text()
    rows = re.findall(r"^\| (0\.\d) \| (\d+) \| (\d+) \| (\S+) \| (\S+) \|$", page, re.MULTILINE)
    assert len(rows) == 4
    for threshold, hashes, bands, *chances in rows:
        for s, chance in zip((float(threshold), float(threshold) / 2), chances, strict=True):
            assert f"{1 - (1 - s ** (int(hashes) // int(bands))) ** int(bands):.3f}" == chance
            keys = f"""minhash_keys(minhash(ARRAY(
                SELECT pair || ' ' || at FROM generate_series(%s::int, %s) at
            ), {hashes}), {bands})"""
            query = f"SELECT count(*) FROM generate_series(1, 1000) pair WHERE {keys} && {keys}"
            size = 100 + round(100 * s)  # of each set, in a union of 200
            assert_rate(one(db, query, 1, size, 201 - size, 200), 1000, float(chance))


def test_text_recipes(db):
    rng = random.Random(2)
    texts = ["".join(rng.choices("abcdefghé ", k=100)) for _ in range(1000)]
    texts += [text[: rng.randint(70, 100)] for text in texts]
    truth = {(a, a + 1000) for a in range(1000) if similar(*map(shingles, texts[a::1000]))}
    db.execute("CREATE TABLE documents (id bigint PRIMARY KEY, body text)")
    insert = (
        "INSERT INTO documents SELECT at - 1, t FROM unnest(%s::text[]) WITH ORDINALITY u(t, at)"
    )
    db.execute(insert, [[*texts, "", "", None]])
    found = {(a, b) for a, b, _ in db.execute(recipe("All near-duplicate pairs"))}
    assert found <= truth
    assert len(found) >= 0.95 * len(truth) > 500

    db.execute(recipe("Index texts"))
    search = recipe("Near-duplicates of one text")
    assert_uses_index(db, search, texts[0])
    for at in range(50):
        copies = [at + 1000] if (at, at + 1000) in found else []
        assert sorted(ids(db, search, texts[at])) == [at, *copies]


@pytest.mark.parametrize(
    ("call", "state", "message"),
    [
        ("lsh_keys('[1]', 0, 1)", "22023", "bits must be between 1 and 40, not 0"),
        ("lsh_keys('[1]', 41, 1)", "22023", "bits must"),
        ("lsh_keys('[1]', 1, -1)", "22023", "tables must be between 1 and 1024, not -1"),
        ("lsh_probes('[1]', 1, 1025, 2000)", "22023", "tables must"),
        ("lsh_probes('[1]', 12, 16, 15)", "22023", "probes must be between 16 and 65536"),
        ("lsh_probes('[1]', 12, 16, 65537)", "22023", "probes must"),
        ("lsh_probability('NaN', 1, 1)", "22023", "similarity must"),
        ("lsh_parameters(80)", "22023", "similarity must be between -1 and 1, not 80"),
        ("lsh_parameters(0.8, 1)", "22023", "probability must"),
        ("lsh_parameters(0.8, 'NaN')", "22023", "probability must"),
        ("lsh_parameters(0.8, 0.9, 0)", "22023", "row_count must"),
        ("lsh_parameters(-1)", "22023", "1024 tables cannot reach"),
        ("shingles('a', 0)", "22023", "n must be between 1 and 256"),
        ("shingles('a', 257)", "22023", "n must"),
        ("shingles('a', 1, 'lines')", "22023", "unit must be 'characters' or 'words'"),
        ("shingles(repeat('a', (16 << 20) + 1), 1)", "54000", "too long"),
        (f"shingles({NUMBERS}, 256, 'words')", "54000", "do not fit in an array"),
        ("minhash('{}', 0)", "22023", "hashes must be between 1 and 4096"),
        ("minhash('{a}', 4097)", "22023", "hashes must"),
        ("minhash_similarity('{1}', '{1,2}')", "22000", "different signature lengths 1 and 2"),
        ("minhash_similarity('{}', '{}')", "22023", "not a MinHash signature"),
        ("minhash_keys('{1,NULL}', 1)", "22023", "not a MinHash signature"),
        ("minhash_keys('{{1},{2}}', 1)", "22023", "not a MinHash signature"),
        ("minhash_keys('{1,2}', 3)", "22023", "bands must be between 1 and 2, not 3"),
        ("minhash_keys('{1,2}', 0)", "22023", "bands must"),
    ],
)
def test_errors(db, call, state, message):
    with pytest.raises(psycopg.Error, match=message) as raised:
        db.execute(f"SELECT {call}")
    assert raised.value.sqlstate == state
    assert raised.value.diag.message_hint
