from job import queries, rows
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, VectorStoreQuery
from llama_index.vector_stores.postgres import PGVectorStore

store = PGVectorStore.from_params(
    connection_string="postgresql+psycopg2://",
    async_connection_string="postgresql+asyncpg://",
    embed_dim=len(rows[0]),
    hnsw_kwargs={
        "hnsw_m": 16,
        "hnsw_ef_construction": 64,
        "hnsw_ef_search": 40,
        "hnsw_dist_method": "vector_cosine_ops",
    },
)
store.add(
    [TextNode(id_=str(n), embedding=v, metadata={"category": n % 4}) for n, v in enumerate(rows)]
)

chosen = MetadataFilters(filters=[MetadataFilter(key="category", value=1)])
searches = (VectorStoreQuery(query, similarity_top_k=10, filters=chosen) for query in queries)
print([[int(n) for n in store.query(search).ids] for search in searches])
