from job import queries, rows
from pgvector.sqlalchemy import HALFVEC, VECTOR
from sqlalchemy import Index, cast, create_engine, insert, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    category: Mapped[int]
    embedding = mapped_column(VECTOR(len(rows[0])))


halved = cast(Item.embedding, HALFVEC(len(rows[0])))
with Session(create_engine("postgresql+psycopg://")) as session:
    session.execute(text("CREATE EXTENSION IF NOT EXISTS vector"))
    Base.metadata.create_all(session.connection())
    items = [{"id": n, "category": n % 4, "embedding": row} for n, row in enumerate(rows)]
    session.execute(insert(Item), items)
    Index(
        "nearest",
        halved.label("embedding"),
        postgresql_using="hnsw",
        postgresql_with={"m": 16, "ef_construction": 64},
        postgresql_ops={"embedding": "halfvec_cosine_ops"},
    ).create(session.connection())
    session.commit()

    chosen = select(Item).filter(Item.category == 1)
    searches = (chosen.order_by(halved.cosine_distance(query)).limit(10) for query in queries)
    print([[item.id for item in session.scalars(search)] for search in searches])
