"""Seeded tables for the join's tests."""

import numpy as np

DIMENSIONS = 24


def literal(vector):
    return "[" + ",".join(f"{value:.4f}" for value in vector) + "]"


def clustered(rows, seed):
    centres = np.random.default_rng(0).normal(size=(20, DIMENSIONS))
    rng = np.random.default_rng(seed)
    return centres[rng.integers(20, size=rows)] + 0.7 * rng.normal(size=(rows, DIMENSIONS))


def make_table(db, name, rows, seed):
    """Rows (id, tenant, title, v). Some vectors are NULL or zero, and some tenants NULL or tiny."""
    db.execute(f"CREATE TABLE {name} (id int, tenant int, title text, v vector({DIMENSIONS}))")
    with db.cursor().copy(f"COPY {name} FROM STDIN") as copy:
        for at, vector in enumerate(clustered(rows, seed)):
            text = {7: None, 8: literal(0 * vector)}.get(at % 499, literal(vector))
            tenant = 99 if at in (6, 7, 8, 9) else None if at % 53 == 11 else at % 4
            copy.write_row((at, tenant, f"{name} {at}", text))
    db.execute(f"ANALYZE {name}")


def make_partitioned(db, name, source):
    """A copy of `source` in three partitions, of which one has its columns in another order."""
    db.execute(f"""
        CREATE TABLE {name} (LIKE {source}) PARTITION BY LIST (tenant);
        CREATE TABLE {name}_a PARTITION OF {name} FOR VALUES IN (0, 1);
        CREATE TABLE {name}_b (v vector({DIMENSIONS}), title text, tenant int, id int);
        ALTER TABLE {name} ATTACH PARTITION {name}_b FOR VALUES IN (2);
        CREATE TABLE {name}_c PARTITION OF {name} DEFAULT;
        INSERT INTO {name} SELECT * FROM {source};
        ANALYZE {name}""")


def make_shop(db):
    """The manual's tables `items`, `users` and `incoming`.

    Item n lies near corner n % 8, which is its category. Items 900 to 902 are copies of 0 to 2.
    """
    db.execute("""
        SELECT setseed(0);
        CREATE TABLE items AS
            SELECT n AS id, 'item' AS title, n % 3 > 0 AS in_stock, n % 5 AS shop,
                CASE WHEN n % 9 > 0 THEN n % 8 END AS category,
                (SELECT array_agg(random() - 0.5 + 5 * (d = n % 8)::int)
                 FROM generate_series(0, 63) d)::vector(64) AS embedding
            FROM generate_series(0, 799) n;
        CREATE TABLE users AS SELECT id, shop, embedding FROM items WHERE id < 100;
        CREATE TABLE incoming AS
            SELECT 'r' || id AS code, embedding FROM items WHERE id BETWEEN 10 AND 59
            UNION ALL SELECT 'new', array_fill(1, '{64}')::vector;
        INSERT INTO items SELECT id + 900, title, false, 0, id, embedding FROM items WHERE id < 3;
        CREATE INDEX ON items USING ivfpq (embedding vector_cosine_ops);
        ANALYZE items, users, incoming""")


def recall(found, truth):
    return len(set(found) & set(truth)) / len(set(truth))


def make_other_types(db, name, source):
    """Rows (id, b, s, v): vectors as bits, their large parts in a billion dimensions, and whole."""
    db.execute(f"""
        CREATE TABLE {name} AS
        SELECT id, binary_quantize(v)::bit({DIMENSIONS}) AS b, (
            SELECT format('{{%s}}/1000000000', string_agg(40000000 * at || ':' || x, ','))
            FROM unnest(v::real[]) WITH ORDINALITY parts (x, at)
            WHERE abs(x) > 1.2 HAVING v IS NOT NULL
        )::sparsevec(1000000000) AS s, v
        FROM {source};
        ANALYZE {name}""")


OTHER_DISTANCES = [
    ("b", "hamming", "<~>", "bit_hamming_ops"),
    ("b", "jaccard", "<%>", "bit_jaccard_ops"),
    ("s", "l2", "<->", "sparsevec_l2_ops"),
    ("s", "cosine", "<=>", "sparsevec_cosine_ops"),
    ("s", "ip", "<#>", "sparsevec_ip_ops"),
    ("s", "l1", "<+>", "sparsevec_l1_ops"),
    ("v", "l1", "<+>", "vector_l1_ops"),
]
