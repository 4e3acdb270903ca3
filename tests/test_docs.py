"""The manual's SQL runs as it is written. A new page or block is run with no change here."""

import re

import pytest
from neighbours import literal, make_shop

from scripts.manual import PAGES, ROOT, blocks, fenced

SQL_START = r"(?i)^\s*(--|(SELECT|WITH|CREATE|INSERT|UPDATE|DELETE|ALTER|SET|EXPLAIN|VACUUM|COPY) )"
INLINE = r"`((?:ALTER TABLE \w+ \w|SET \S+ = )[^`]*)`"
TEXT = "A text that is long enough to have shingles, and is in the table twice."


def assert_runs_the_readme(db):
    """On a database without the extension."""
    cursor = db.execute(blocks("README.md")[0])
    nearest, joined = (result.fetchall() for result in cursor.results() if result.description)
    assert nearest == [(1,), (2,)]
    ranks = [(query, target, rank) for query, target, _, rank in joined]
    assert ranks == [(1, 1, 1), (1, 2, 2), (3, 2, 1), (3, 1, 2)]


def examples(page):
    """Its blocks, with a value for $1, and then the whole statements in its prose."""
    for block in blocks(page)[page == "README.md" :]:
        parameter = TEXT if "shingles($1" in block else literal([5] + [0] * 63)
        yield block.replace("$1", f"'{parameter}'")
    for statement in re.findall(INLINE, (ROOT / page).read_text()):
        if "..." not in statement:
            yield f"{statement};"


# The sharding page needs several servers, which test_shards_docs.py has.
ON_ONE_SERVER = [page for page in PAGES if page != "docs/sharding.md"]


@pytest.mark.parametrize("page", [p for p in ON_ONE_SERVER if p == "README.md" or any(examples(p))])
def test_a_page_runs_in_psql_and_its_queries_return_rows(cluster, db, page):
    db.execute("DROP EXTENSION vector_ann")
    assert_runs_the_readme(db)
    make_shop(db)
    db.execute("INSERT INTO items SELECT 999, 'item', true, 0, 0, %s", [literal([5] + [0] * 63)])
    db.execute("CREATE TABLE documents AS SELECT generate_series(1, 2) id, %s::text body", [TEXT])
    script = "".join(f"\\echo @@\n{example}\n" for example in examples(page))
    dsn = cluster.dsn(db.info.dbname)
    _, *outputs = cluster.run("psql", "-Xv", "ON_ERROR_STOP=1", dsn, stdin=script).split("@@\n")
    for example, output in zip(examples(page), outputs, strict=True):
        assert output, f"this ran no statement:\n{example}"
        finds_faults = "vector_ann_check" in example
        assert ("(0 rows)" in output) == finds_faults, example + output


@pytest.mark.parametrize("page", PAGES)
def test_no_sql_hides_under_another_label(page):
    for label, text in fenced(page):
        assert label in ("sql", "sh", "text", "python", "rust", "toml", "conf"), text
        assert label == "sql" or not re.match(SQL_START, text), text


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]

    links = [
        (page.parent / target if target else page, anchor)
        for page in map(ROOT.joinpath, PAGES)
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 20
    assert [(f, at) for f, at in links if not f.exists() or at and at not in anchors(f)] == []
