import os

import django
from django.conf import settings
from django.db import connection, models
from django.db.migrations.state import ProjectState
from job import queries, rows
from pgvector.django import CosineDistance, HnswIndex, VectorExtension, VectorField

database = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
settings.configure(DATABASES={"default": database}, INSTALLED_APPS=["django.contrib.postgres"])
django.setup()


class Item(models.Model):
    id = models.IntegerField(primary_key=True)
    category = models.IntegerField()
    embedding = VectorField(dimensions=len(rows[0]))

    class Meta:
        app_label = "shop"
        indexes = [
            HnswIndex(
                name="nearest",
                fields=["embedding"],
                m=16,
                ef_construction=64,
                opclasses=["vector_cosine_ops"],
            )
        ]


with connection.schema_editor() as editor:
    VectorExtension().database_forwards("shop", editor, ProjectState(), ProjectState())
    editor.create_model(Item)
Item.objects.bulk_create(Item(n, n % 4, row) for n, row in enumerate(rows))


def search(query):
    measured = Item.objects.annotate(distance=CosineDistance("embedding", query))
    return [item.id for item in measured.filter(category=1).order_by("distance")[:10]]


print([search(query) for query in queries])
