// ../job.py describes the input and the output.
import assert from 'node:assert';
import { json } from 'node:stream/consumers';
import pg from 'pg';
import pgvector from 'pgvector/pg';

const [rows, queries] = await json(process.stdin);
const db = new pg.Client();
await db.connect();
await db.query('CREATE EXTENSION IF NOT EXISTS vector');
await pgvector.registerTypes(db);

await db.query(`CREATE TABLE items (id int, category int, embedding vector(${rows[0].length}))`);
for (const [n, row] of rows.entries()) {
  await db.query('INSERT INTO items VALUES ($1, $2, $3)', [n, n % 4, pgvector.toSql(row)]);
}
await db.query('CREATE INDEX ON items USING hnsw (embedding vector_cosine_ops)');

const search =
  'SELECT *, 1 - (embedding <=> $1) AS similarity FROM items WHERE category = $2 ' +
  'ORDER BY embedding <=> $1 LIMIT 10';
const found = [];
for (const query of queries) {
  const { rows: nearest } = await db.query(search, [pgvector.toSql(query), 1]);
  assert.deepStrictEqual(nearest[0].embedding.map(Math.fround), rows[nearest[0].id]);
  found.push(nearest.map((item) => item.id));
}
console.log(JSON.stringify(found));
await db.end();
