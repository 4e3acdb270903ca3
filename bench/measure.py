"""The measurements of one engine on one set, over a connection."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bench.client import load, run_prepared, tid_array, timed, value
from bench.curves import Point, recall, speed_at, sweep
from bench.datasets import TAGS, Dataset
from bench.engines import Engine
from bench.report import Figure
from bench.sources import Array
from bench.turns import Turns, medians
from scripts.cluster import Connection

ALL = range(TAGS)
SEARCH_K = 10
JOIN_QUERIES, JOIN_K, JOIN_RECALL, JOIN_TARGETS = 5000, 5, 0.95, 50_000
CHECKED_QUERIES = 500
FILTER_ROWS, FILTER_QUERIES, INSERTS = 100_000, 200, 2000


def join_cases(data: Dataset) -> list[range]:
    """The tags of the targets: about 50,000 rows, or half of a small set; then every row."""
    return [range(min(round(TAGS * JOIN_TARGETS / len(data.base)), TAGS // 2)), ALL]


def join_figure(data: Dataset, tags: range, speed: float | None, exact: bool = False) -> Figure:
    """`speed` is in queries a second."""
    mode = "exact" if exact else f"recall {JOIN_RECALL}"
    name = f"join with {len(data.tagged(tags)):,} targets, {mode}, s"
    return Figure(name, speed and JOIN_QUERIES / speed)


def where(tags: range) -> str:
    return "" if tags == ALL else f"WHERE tag < {tags.stop}"


@dataclass(frozen=True)
class Searches:
    """A statement for each of some queries, under some settings."""

    db: Connection
    statement: str
    parameters: tuple[Array, *tuple[Sequence[bytes], ...]]
    settings: Mapping[str, object]

    def run(self) -> tuple[float, list[list[int]]]:
        self.db.execute("".join(f"SET {name} = {to};" for name, to in self.settings.items()))
        result = run_prepared(self.db, self.statement, *self.parameters, rounds=1)
        self.db.execute("".join(f"RESET {name};" for name in self.settings))
        return result

    def speed(self) -> float:
        return self.run()[0]


@dataclass
class Trial:
    db: Connection
    data: Dataset
    engine: Engine
    ours: bool

    def run(self, parts: Sequence[str]) -> Iterator[Figure | None]:
        self.db.execute(self.engine.setup)
        yield from self.build()
        if "search" in parts:
            yield from self.search()
        if "join" in parts:
            yield from self.join()
        if {"filters", "writes"} & set(parts) and len(self.data.base) > FILTER_ROWS:
            self.data = self.data.first(FILTER_ROWS)
            self.build()
        if "filters" in parts:
            yield from self.filters()
        if "writes" in parts:
            yield from self.writes()

    def build(self) -> list[Figure]:
        load(self.db, "items", self.data.base)
        self.db.execute("CHECKPOINT")
        seconds, _ = timed(lambda: self.db.execute(f"CREATE INDEX ON items {self.engine.index}"))
        size = int(value(self.db, "SELECT pg_indexes_size('items')"))
        self.db.execute("CHECKPOINT")
        return [Figure("build, s", seconds), Figure("index size, MB", size / 2**20)]

    def search(self) -> Iterator[Figure | None]:
        plain = self._searches(CHECKED_QUERIES, "", {}) if self.ours else self._no_search()
        found = plain.run()[1]
        curve, [speed] = yield from self._search_curve(CHECKED_QUERIES, 0.99, others=[plain])
        if self.ours:
            truth = self.data.exact(CHECKED_QUERIES, SEARCH_K)
            yield Figure("searches/s, nothing set", speed, rate=True)
            yield Figure("recall, nothing set", recall(found, truth))
        else:
            yield Figure("fetches/s with no search", speed, rate=True)
        for target in (0.95, 0.99):
            yield Figure(f"searches/s, recall {target}", speed_at(curve, target), True, curve)

    def filters(self) -> Iterator[Figure | None]:
        for percent in (1, 10):
            tags = range(TAGS * percent // 100)
            curve, _ = yield from self._search_curve(FILTER_QUERIES, 0.95, tags, where(tags))
            yield Figure(f"searches/s, {percent}% pass a filter", speed_at(curve, 0.95), rate=True)

    def writes(self) -> Iterator[Figure | None]:
        self.db.execute("SET synchronous_commit = off")
        self.db.execute("CHECKPOINT")
        start = value(self.db, "SELECT pg_current_wal_insert_lsn()")
        insert = "INSERT INTO items VALUES (-1, -1, $1::vector)"
        speed, _ = run_prepared(self.db, insert, self.data.queries[-INSERTS:], rounds=1)
        wal = int(value(self.db, "SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", [start]))
        yield Figure("inserts/s", speed, rate=True)
        yield Figure("WAL an insert, kB", wal / INSERTS / 1000)

        self.db.execute(f"DELETE FROM items WHERE tag < {TAGS // 2}")
        yield Figure(
            "VACUUM of half the rows, s", timed(lambda: self.db.execute("VACUUM items"))[0]
        )
        curve, _ = yield from self._search_curve(FILTER_QUERIES, 0.95, range(TAGS // 2, TAGS))
        yield Figure("searches/s after VACUUM", speed_at(curve, 0.95), rate=True)

    def join(self) -> Iterator[Figure]:
        # A LATERAL join's time is in proportion to its queries, so the peers run only a tenth.
        queries = JOIN_QUERIES if self.ours else CHECKED_QUERIES
        load(self.db, "queries", self.data.queries[:queries])
        for tags in join_cases(self.data):
            if self.ours:
                point = self._join_point(self._knn_join, tags, queries)
                curve = sweep((0.93, 0.95, 0.97, 0.99), point, JOIN_RECALL)
                yield join_figure(self.data, tags, speed_at(curve, JOIN_RECALL))
                # Not 1: the float32 oracle breaks near ties its own way.
                yield join_figure(self.data, tags, speed_at([point(1)], 0.998), exact=True)
            else:
                self._help_with_filter(tags != ALL)
                point = self._join_point(self._lateral_join, tags, queries)
                curve = sweep(self.engine.steps, point, JOIN_RECALL)
                yield join_figure(self.data, tags, speed_at(curve, JOIN_RECALL))

    def _no_search(self) -> Searches:
        """Fetches and sorts each query's right rows, given their places in the table."""
        places: dict[int, str] = dict(self.db.execute("SELECT id, ctid::text FROM items"))
        truth = self.data.exact(CHECKED_QUERIES, SEARCH_K)
        rows = [tid_array([places[row] for row in nearest]) for nearest in truth]
        order = f"ORDER BY (v {self.data.operator} $1::vector) + 0 LIMIT {SEARCH_K}"
        fetch = f"SELECT id FROM items WHERE ctid = ANY($2::tid[]) {order}"
        parameters = (self.data.queries[:CHECKED_QUERIES], rows)
        return Searches(self.db, fetch, parameters, {"plan_cache_mode": "force_generic_plan"})

    def _searches(self, queries: int, condition: str, settings: Mapping[str, object]) -> Searches:
        order = f"ORDER BY v {self.data.operator} $1::vector LIMIT {SEARCH_K}"
        search = f"SELECT id FROM items {condition} {order}"
        return Searches(self.db, search, (self.data.queries[:queries],), settings)

    def _help_with_filter(self, filtered: bool) -> None:
        if self.engine.filter_knob:
            setting = self.engine.filter_value if filtered else "off"
            self.db.execute(f"SET {self.engine.filter_knob} = {setting}")

    def _search_curve(
        self,
        queries: int,
        until: float,
        tags: range = ALL,
        condition: str = "",
        others: Sequence[Searches] = (),
    ) -> Turns[tuple[list[Point], list[float]]]:
        """Also gives the speeds of `others`, which are timed in the same turns."""
        truth, tried = self.data.exact(queries, SEARCH_K, tags), []

        def point(step: float) -> Point:
            settings = {self.engine.knob: step, "enable_seqscan": "off"}
            tried.append(self._searches(queries, condition, settings))
            speed, found = tried[-1].run()
            return Point(recall(found, truth), speed)

        self._help_with_filter(bool(condition))
        first = sweep(self.engine.steps, point, until)
        speeds = yield from medians([searches.speed for searches in (*tried, *others)])
        curve = [Point(p.recall, speed) for p, speed in zip(first, speeds, strict=False)]
        return curve, speeds[len(curve) :]

    def _knn_join(self, tags: range, wanted_recall: float) -> str:
        return (
            "SELECT query_id, target_id FROM knn_join("
            f"'SELECT id, v FROM queries', 'SELECT id, v FROM items {where(tags)}', "
            f"k => {JOIN_K}, metric => '{self.data.metric}', recall => {wanted_recall})"
        )

    def _lateral_join(self, tags: range, step: float) -> str:
        self.db.execute(f"SET {self.engine.knob} = {step}")
        return (
            "SELECT q.id, t.id FROM queries q CROSS JOIN LATERAL (SELECT id FROM items "
            f"{where(tags)} ORDER BY v {self.data.operator} q.v LIMIT {JOIN_K}) t"
        )

    def _join_point(
        self, join: Callable[[range, float], str], tags: range, queries: int
    ) -> Callable[[float], Point]:
        truth = self.data.exact(CHECKED_QUERIES, JOIN_K, tags)

        def point(step: float) -> Point:
            pairs = f"({join(tags, step)}) pairs (q, t)"
            groups = self.db.execute(f"SELECT q, array_agg(t) FROM {pairs} GROUP BY q")
            found = {query: targets for query, targets in groups}
            seconds, _ = timed(lambda: self.db.execute(f"SELECT sum(t) FROM {pairs}"), rounds=2)
            checked = [found.get(query, []) for query in range(CHECKED_QUERIES)]
            return Point(recall(checked, truth), queries / seconds)

        return point
