import numpy as np
import psycopg
from job import queries, rows
from pgvector import Bit, HalfVector, SparseVector, Vector
from pgvector.psycopg import register_vector

db = psycopg.connect(autocommit=True)
db.execute("CREATE EXTENSION IF NOT EXISTS vector")
register_vector(db)

db.execute("CREATE TABLE kinds (v vector, h halfvec, s sparsevec, b varbit)")
values = Vector(rows[0]), HalfVector(rows[0]), SparseVector([0, 1.5, 0]), Bit([True, False])
db.execute("INSERT INTO kinds VALUES (%t, %t, %t, %t), (%b, %b, %b, %b)", values * 2)
for binary in (False, True):
    for v, h, s in db.execute("SELECT v, h, s FROM kinds", binary=binary):
        assert (Vector(v) if isinstance(v, np.ndarray) else v, h, s) == values[:3]

db.execute(f"CREATE TABLE items (id int, category int, embedding vector({len(rows[0])}))")
with db.cursor().copy("COPY items FROM STDIN WITH (FORMAT BINARY)") as copy:
    copy.set_types(["int4", "int4", "vector"])
    for n, row in enumerate(rows):
        copy.write_row([n, n % 4, np.array(row)])
db.execute("CREATE INDEX ON items USING hnsw (embedding vector_l2_ops)")

search = "SELECT id FROM items WHERE category = %s ORDER BY embedding <-> %s LIMIT %s"
print([[n for (n,) in db.execute(search, (1, np.array(query), 10))] for query in queries])
