"""The manual's SQL runs as it is written."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"```sql\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_readme(db):
    """Returns the rows of each of its SELECTs."""
    db.execute("DROP EXTENSION vector_ann")
    cursor = db.execute(examples("README.md")[0])
    return [result.fetchall() for result in cursor.results() if result.description]


def test_the_readme_gives_what_it_says(db):
    nearest, joined = run_readme(db)
    assert nearest == [(1,), (2,)]
    assert [(query, target, rank) for query, target, _, rank in joined] == [
        (1, 1, 1),
        (1, 2, 2),
        (3, 2, 1),
        (3, 1, 2),
    ]


@pytest.mark.parametrize("page", ["searching", "ivfpq", "join"])
def test_each_select_of_a_page_returns_rows(db, page):
    run_readme(db)
    results = [
        bool(result.fetchall()) if result.description else result.statusmessage == "CREATE INDEX"
        for example in examples(f"docs/{page}.md")
        for result in db.execute(example).results()
    ]
    assert set(results) == {True}


def test_every_link_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert len(links) > 20
    assert [link for link in links if not link.exists()] == []
