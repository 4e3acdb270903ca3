"""Finds the pairs of nouns that mean almost the same, and those that are worded almost alike."""

from examples.database import connect, show

BY_MEANING = """
    SELECT 1 - (a.embedding <=> b.embedding) AS similarity, a.word, b.word
    FROM nouns a JOIN nouns b ON a.embedding <=> b.embedding < 0.05 AND a.id < b.id
    ORDER BY similarity DESC, a.id, b.id"""

# Definitions that share a MinHash key are candidates, and each of those is checked exactly.
# Short ones are left out, because many rightly read the same: "a genus of Anatidae".
BY_WORDING = """
    WITH keys AS (
        SELECT id, unnest(minhash_keys(minhash(shingles(definition, 5), 72), 12)) AS key
        FROM nouns WHERE length(definition) >= 50
    ), candidates AS (
        SELECT DISTINCT a.id AS a, b.id AS b FROM keys a JOIN keys b USING (key) WHERE a.id < b.id
    )
    SELECT similarity, x.word, y.word
    FROM candidates JOIN nouns x ON x.id = a JOIN nouns y ON y.id = b,
        jaccard_similarity(shingles(x.definition, 5), shingles(y.definition, 5)) AS similarity
    WHERE similarity >= 0.8
    ORDER BY similarity DESC, a, b"""

if __name__ == "__main__":
    with connect() as db:
        for name, query in (("meaning", BY_MEANING), ("wording", BY_WORDING)):
            pairs = db.execute(query).fetchall()
            print(f"{len(pairs)} pairs by {name}")
            show(pairs[:5])
