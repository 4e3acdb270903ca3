import asyncio

import asyncpg
from job import queries, rows
from pgvector.asyncpg import register_vector


async def main():
    db = await asyncpg.connect()
    await db.execute("CREATE EXTENSION IF NOT EXISTS vector")
    await register_vector(db)
    await db.execute(f"CREATE TABLE items (id int, category int, embedding vector({len(rows[0])}))")
    await db.copy_records_to_table("items", records=[(n, n % 4, v) for n, v in enumerate(rows)])
    await db.execute(
        "CREATE INDEX ON items USING ivfflat (embedding vector_ip_ops) WITH (lists = 20)"
    )
    search = "SELECT id FROM items WHERE category = $1 ORDER BY embedding <#> $2 LIMIT $3"
    print([[row["id"] for row in await db.fetch(search, 1, query, 10)] for query in queries])


asyncio.run(main())
