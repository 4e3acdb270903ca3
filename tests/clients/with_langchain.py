"""langchain-postgres has two stores. The argument names one."""

import sys
import uuid

import psycopg
from job import queries, rows
from langchain_core.embeddings import Embeddings
from langchain_postgres import Column, PGEngine, PGVector, PGVectorStore
from langchain_postgres.v2.indexes import HNSWIndex, HNSWQueryOptions


class Lookup(Embeddings):
    """A text is the number of its row or query."""

    def embed_documents(self, texts):
        return [rows[int(text)] for text in texts]

    def embed_query(self, text):
        return queries[int(text)]


if sys.argv[1] == "PGVector":
    store = PGVector(Lookup(), connection="postgresql+psycopg://", embedding_length=len(rows[0]))
else:
    engine = PGEngine.from_connection_string("postgresql+asyncpg://")
    engine.init_vectorstore_table(
        "items", len(rows[0]), metadata_columns=[Column("category", "int")]
    )
    store = PGVectorStore.create_sync(
        engine,
        Lookup(),
        "items",
        metadata_columns=["category"],
        index_query_options=HNSWQueryOptions(),
    )

numbers = range(len(rows))
store.add_texts(
    [str(n) for n in numbers],
    [{"category": n % 4} for n in numbers],
    ids=[str(uuid.UUID(int=n)) for n in numbers],
)
if isinstance(store, PGVector):
    with psycopg.connect() as db:
        db.execute(
            "CREATE INDEX ON langchain_pg_embedding USING hnsw (embedding vector_cosine_ops)"
        )
        db.execute("ANALYZE")
else:
    store.apply_vector_index(HNSWIndex())

chosen = {"category": {"$eq": 1}}
found = (store.similarity_search(str(n), k=10, filter=chosen) for n in range(len(queries)))
print([[int(document.page_content) for document in documents] for documents in found])
