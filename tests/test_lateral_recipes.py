"""The SQL of docs/lateral.md, on tables where each job has one right answer."""

import pytest
from asking import plan
from neighbours import make_shop
from test_lateral import batched

from scripts.manual import blocks


@pytest.fixture(scope="module")
def shop(module_db):
    make_shop(module_db)
    module_db.execute("SET jit = off")
    return module_db


@pytest.fixture
def db(shop):
    with shop.transaction(force_rollback=True):
        yield shop


@pytest.fixture
def recipes():
    names = ["first", "recommend", "link", "duplicates", "near duplicates", "label"]
    return dict(zip(names, blocks("docs/lateral.md"), strict=True))


def test_recommendations(db, recipes):
    assert len(batched(db, recipes["first"])) == 500
    rows = batched(db, recipes["recommend"])
    assert len(rows) == 1000
    assert all(item % 3 > 0 and item % 5 == user % 5 for user, item, _ in rows)
    assert sum(item % 8 == user % 8 for user, item, _ in rows) > 950


def test_record_linkage(db, recipes):
    links = dict(batched(db, recipes["link"]))
    assert links == {"new": None} | {f"r{at}": at for at in range(10, 60)}


def test_duplicate_detection(db, recipes):
    copies = [(0, 900), (1, 901), (2, 902)]
    assert sorted(batched(db, recipes["duplicates"])) == copies
    assert sorted(db.execute(recipes["near duplicates"]).fetchall()) == copies


def test_labelling(db, recipes):
    assert "kNN Join" in plan(db, recipes["label"])
    assert db.execute(recipes["label"]).rowcount == 89
    wrong = "SELECT FROM items WHERE category IS DISTINCT FROM id % 900 % 8"
    assert db.execute(wrong).fetchall() == []
