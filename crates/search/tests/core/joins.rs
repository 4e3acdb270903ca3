//! Every strategy of the join, against brute force.

use crate::table::{COMPACT, COMPACT_LEARNED, LEARNED, METRICS, Table, cloud, tid};
use vector_ann_search::codec::Metric;
use vector_ann_search::index::{Found, MethodId};
use vector_ann_search::job::Job;
use vector_ann_search::join::{
    self, Codes, Estimate, Join, JoinMethod, Key, Queries, Report, Settings, Source, Visit, VisitRow,
};
use vector_ann_search::{Result, Tid};

type Filter<'a> = Option<&'a dyn Fn(Tid) -> bool>;

struct Targets<'a> {
    table: &'a Table,
    filter: Filter<'a>,
    has_run: bool,
}

impl Targets<'_> {
    fn rows(&self) -> impl Iterator<Item = (&Tid, &Vec<f32>)> {
        self.table.rows.iter().filter(|(tid, _)| self.filter.is_none_or(|filter| filter(**tid)))
    }
}

impl join::Table for Targets<'_> {
    fn fetch(&mut self, tids: &[Tid], test: bool, visit: VisitRow) -> Result<()> {
        let passes = |tid: &Tid| !test || self.filter.is_none_or(|filter| filter(*tid));
        let mut rows = tids.iter().enumerate().filter(|(_, tid)| passes(tid));
        rows.try_for_each(|(at, tid)| self.table.rows.get(tid).map_or(Ok(()), |row| visit(at, *tid, row)))
    }
}

impl Source for Targets<'_> {
    /// Vectors that are dear to read make a small table behave like a large one.
    fn estimate(&self) -> Estimate {
        let (rows, table_rows) = (self.rows().count() as f64, self.table.rows.len() as f64);
        let is_whole_table = self.filter.is_none();
        Estimate {
            rows,
            table_rows,
            scan_nanos: 400.0 * table_rows,
            is_toasted: true,
            can_test: true,
            is_whole_table,
        }
    }

    fn read(&mut self, visit: Visit) -> Result<()> {
        assert!(!std::mem::replace(&mut self.has_run, true));
        self.rows().try_for_each(|(tid, row)| visit(*tid, row))
    }

    fn select(&mut self, visit: &mut dyn FnMut(Tid, Key) -> Result<()>) -> Result<()> {
        assert!(!std::mem::replace(&mut self.has_run, true));
        self.rows().try_for_each(|(tid, _)| visit(*tid, *tid))
    }
}

struct Case<'a> {
    table: &'a Table,
    queries: &'a [Vec<f32>],
    filter: Filter<'a>,
    indexed: bool,
    memory: usize,
}

impl Case<'_> {
    fn new<'a>(table: &'a Table, queries: &'a [Vec<f32>]) -> Case<'a> {
        Case { table, queries, filter: None, indexed: true, memory: 64 << 20 }
    }

    /// Checks the number, order and distances of the answers, and returns their recall.
    fn run(&self, settings: Settings) -> (f32, Report) {
        let helpers = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        let (job, index) =
            (Job { host: &(), helpers: Some(&helpers), memory: self.memory }, self.table.index());
        let mut source = Targets { table: self.table, filter: self.filter, has_run: false };
        let mut join = Join::new(settings, &mut source, self.indexed.then_some(&index), &job);
        let (mut batch, mut answers) = (Queries::default(), Vec::new());
        for (at, query) in self.queries.iter().enumerate() {
            batch.push(query).unwrap();
            if at + 1 == self.queries.len() || batch.is_full(&settings, self.memory) {
                answers.extend(join.run(&batch, at + 1 == self.queries.len()).unwrap());
                batch.clear();
            }
        }
        let (mut hits, mut wanted) = (0, 0);
        for (query, found) in self.queries.iter().zip(&answers).step_by(self.queries.len().div_ceil(250)) {
            let mut truth =
                self.table.exact(query, settings.k, |tid| self.filter.is_none_or(|filter| filter(tid)));
            truth.retain(|row| settings.max_distance.is_infinite() || row.distance <= settings.max_distance);
            assert!(
                found.len() == truth.len() || found.len() < truth.len() && settings.max_distance.is_finite()
            );
            assert!(found.is_sorted_by(|a, b| a < b));
            let exact = |row: &Found| Found {
                distance: settings.metric.distance(&self.table.rows[&row.tid], query),
                ..*row
            };
            assert!(settings.method == JoinMethod::Pq || found.iter().all(|row| exact(row) == *row));
            hits += found
                .iter()
                .filter(|row| truth.last().is_some_and(|last| Found { tid: last.tid, ..exact(row) } <= *last))
                .count();
            wanted += truth.len();
        }
        (hits as f32 / wanted as f32, join.report)
    }

    #[track_caller]
    fn expect(&self, settings: Settings, least_recall: f32, strategy: &str) -> Report {
        let (recall, report) = self.run(settings);
        assert!(recall >= least_recall, "{:?}: recall {recall}, {report:?}", settings.metric);
        assert!(report.strategies.iter().any(|used| used.0 == strategy), "{:?}: {report:?}", settings.metric);
        report
    }
}

#[test]
fn each_strategy_reaches_the_recall() {
    for metric in METRICS {
        let (table, queries) =
            (Table::new(MethodId::Ivfpq, metric, cloud(1, 20_000, 32)), cloud(2, 1000, 32));
        let (case, settings) = (Case::new(&table, &queries), Settings::new(metric, 5, 0.95));
        let far_side = |tid: Tid| table.rows[&tid][0] > -0.3;
        assert!(case.expect(settings, 0.93, "lists").compared < 20_000 * 1000 / 3);
        Case { filter: Some(&|tid| tid.0.is_multiple_of(2)), ..case }.expect(settings, 0.93, "lists");
        Case { filter: Some(&far_side), ..case }.expect(settings, 0.93, "lists");
        Case { filter: Some(&|tid| tid < crate::table::tid(3)), ..case }.expect(settings, 1.0, "all pairs");
        Case { queries: &queries[..40], filter: Some(&far_side), ..case }.run(settings);
        Case { queries: &queries[..2], ..case }.expect(settings, 0.7, "one search a query");
        Case { indexed: false, ..case }.expect(settings, 1.0, "all pairs");
        for indexed in [false, true] {
            assert_eq!(Case { indexed, ..case }.run(Settings { recall: 1.0, ..settings }).0, 1.0);
        }
    }
}

#[test]
fn all_pairs_are_exact_for_any_k_among_ties() {
    for metric in METRICS {
        let thrice = cloud(1, 1500, 16).into_iter().flat_map(|row| vec![row; 3]).collect();
        let (table, queries) = (Table::new(MethodId::Ivfpq, metric, thrice), cloud(2, 60, 16));
        for k in [1, 16, 17, 200, 1100] {
            let case = Case { indexed: false, ..Case::new(&table, &queries) };
            case.expect(Settings::new(metric, k, 1.0), 1.0, "all pairs");
        }
    }
}

#[test]
fn product_codes_alone_and_learned_axes_reach_it_too() {
    for (variant, metric) in [
        (COMPACT, Metric::Ip),
        (COMPACT, Metric::Cosine),
        (COMPACT_LEARNED, Metric::L2),
        (LEARNED, Metric::L2),
    ] {
        let (mut table, queries) = (Table::new(variant, metric, cloud(1, 10_000, 32)), cloud(2, 1000, 32));
        table.favour(&queries[..9], 0.05);
        table.insert(cloud(3, 500, 32));
        table.rows.retain(|row, _| row.0 % 16 > 0);
        let (case, settings) = (Case::new(&table, &queries), Settings::new(metric, 5, 0.95));
        let far_side = |tid: Tid| table.rows[&tid][0] > -0.3;
        let by_codes = Settings { method: JoinMethod::PqVerify, ..settings };
        assert!(case.run(settings).0 >= 0.93);
        case.expect(by_codes, 0.93, "lists");
        Case { filter: Some(&far_side), ..case }.expect(by_codes, 0.93, "lists");
        for queries in [&queries[..2], &queries[..60]] {
            assert_eq!(Case { queries, ..case }.run(Settings { recall: 1.0, ..settings }).0, 1.0);
        }
    }
}

#[test]
fn queries_unlike_the_rows_get_a_calibration_of_their_own() {
    let table = Table::new(MethodId::Ivfpq, Metric::L2, cloud(3, 20_000, 32));
    let mut rng = fastrand::Rng::with_seed(4);
    let queries: Vec<Vec<f32>> =
        (0..1000).map(|_| (0..32).map(|_| 6.0 * rng.f32() - 3.0).collect()).collect();
    let report = Case::new(&table, &queries).expect(Settings::new(Metric::L2, 5, 0.95), 0.93, "lists");
    assert!(report.phases.iter().any(|phase| phase.0 == "calibrate"));
}

#[test]
fn the_papers_variants_agree_and_improve_with_their_controls() {
    for metric in METRICS {
        let (mut table, queries) =
            (Table::new(MethodId::Ivfpq, metric, cloud(5, 5000, 64)), cloud(6, 120, 64));
        table.insert(cloud(7, 500, 64));
        let case = Case { filter: Some(&|tid| tid.0.is_multiple_of(3)), ..Case::new(&table, &queries) };
        let base = Settings { alpha: Some(150.0), ..Settings::new(metric, 5, 0.95) };
        let pq = |codes| case.run(Settings { method: JoinMethod::Pq, codes, ..base }).0;
        let verified = case.run(Settings { pvf: Some(10.0), ..base }).0;
        assert_eq!(pq(Codes::Long), pq(Codes::Short));
        assert!(0.5 < pq(Codes::Long) && pq(Codes::Long) < verified && verified > 0.97);
        let (narrow, report) =
            case.run(Settings { alpha: Some(4.0), pvf: Some(10.0), confidence: 0.5, ..base });
        assert!(narrow < verified && report.fell_short > 0);
        for indexed in [false, true] {
            let chosen = Settings { method: JoinMethod::PqVerify, alpha: None, ..base };
            Case { indexed, ..case }.expect(chosen, 0.93, "lists");
        }
    }
}

#[test]
fn dead_zero_and_remote_rows_leave_answers_full() {
    for metric in METRICS {
        let (mut rows, mut queries) = (cloud(8, 12_000, 20), cloud(9, 700, 20));
        rows[..40].fill(vec![0.0; 20]);
        rows[500] = vec![-1e30; 20];
        (queries[0], queries[3]) = (vec![0.0; 20], vec![-1e31; 20]);
        let mut table = Table::new(MethodId::Ivfpq, metric, rows);
        table.rows.retain(|row, _| row.0 % 3 > 0 || *row == tid(500));
        let (case, settings) = (Case::new(&table, &queries), Settings::new(metric, 5, 0.95));
        for indexed in [false, true] {
            assert!(Case { indexed, ..case }.run(settings).0 >= 0.92);
            assert_eq!(Case { indexed, filter: Some(&|row| row < tid(43)), ..case }.run(settings).0, 1.0);
        }
    }
}

#[test]
fn little_memory_means_batches_and_the_same_recall() {
    let (table, queries) =
        (Table::new(MethodId::Ivfpq, Metric::L2, cloud(10, 16_000, 32)), cloud(11, 1000, 32));
    let settings = Settings::new(Metric::L2, 5, 0.95);
    for (indexed, method) in
        [(true, JoinMethod::Auto), (false, JoinMethod::Auto), (false, JoinMethod::PqVerify)]
    {
        let case = Case {
            indexed,
            filter: Some(&|tid| tid.0 % 5 > 0),
            memory: 1 << 20,
            ..Case::new(&table, &queries)
        };
        assert!(case.run(Settings { method, ..settings }).0 >= 0.93);
    }
}

#[test]
fn thousands_of_equal_targets_overflow_no_shortlist_unnoticed() {
    let (mut rows, mut queries) = (cloud(15, 9000, 16), cloud(16, 700, 16));
    let copied = rows[0].clone();
    rows[..5000].fill(copied.clone());
    queries[..350]
        .iter_mut()
        .for_each(|query| query.iter_mut().zip(&copied).for_each(|(at, near)| *at = near + *at / 99.0));
    let table = Table::new(MethodId::Ivfpq, Metric::L2, rows);
    for max_distance in [f64::INFINITY, 9.0] {
        let settings =
            Settings { max_distance, method: JoinMethod::PqVerify, ..Settings::new(Metric::L2, 5, 0.95) };
        let (recall, report) = Case { memory: 16 << 20, ..Case::new(&table, &queries) }.run(settings);
        assert!(recall >= 0.93 && report.verified < 700 * 1000, "{recall}, {report:?}");
    }
}

#[test]
fn l1_and_a_maximum_distance() {
    let (table, queries) = (Table::new(MethodId::Ivfpq, Metric::L2, cloud(12, 9000, 16)), cloud(13, 700, 16));
    let near = Settings { max_distance: 1.3, ..Settings::new(Metric::L2, 20, 0.95) };
    assert!(Case::new(&table, &queries).run(near).0 >= 0.93);
    assert_eq!(Case::new(&table, &queries).run(Settings { recall: 1.0, ..near }).0, 1.0);
    let table = Table { metric: Metric::L1, ..Table::new(MethodId::Ivfpq, Metric::L2, cloud(14, 900, 16)) };
    Case { indexed: false, ..Case::new(&table, &queries) }.expect(
        Settings::new(Metric::L1, 5, 0.5),
        1.0,
        "all pairs",
    );
}
