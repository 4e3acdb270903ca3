//! What each strategy would take, in nanoseconds of elapsed time.
//!
//! The constants were measured on one machine. Only their ratios matter, and only roughly: near a
//! crossover the strategies cost about the same.

use super::Settings;
use super::direct::FEWEST_TO_CODE;
use crate::Result;
use crate::codec::Metric;
use crate::index::{Index, MAX_DIMENSIONS, MethodId};
use crate::ivfpq::Model;
use crate::ivfpq::calibration::Calibration;
use vector_ann_kernels::Level;

/// What the planner expects of the target side.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    pub rows: f64,
    /// The rows in the index.
    pub table_rows: f64,
    /// Running the SELECT, without reading its vectors.
    pub scan_nanos: f64,
    /// The vectors are stored out of line.
    pub is_toasted: bool,
    /// The table can tell whether one row is a target.
    pub can_test: bool,
    /// Every visible row is one.
    pub is_whole_table: bool,
}

/// One pair in the int8 matrix product.
pub fn pair_nanos(dimensions: f64) -> f64 {
    let per_nano = match Level::current() {
        Level::Avx512 => 420.0,
        Level::Avx2 | Level::Neon => 95.0,
        Level::Scalar => 8.0,
    };
    0.03 + dimensions / per_nano
}

#[derive(Clone)]
pub struct Costs {
    settings: Settings,
    estimate: Estimate,
    /// The lists of an ivfpq index, and its calibration.
    lists: Option<(f64, Option<Calibration>)>,
    has_index: bool,
    is_compact: bool,
    dimensions: f64,
    queries: f64,
    threads: f64,
}

impl Costs {
    pub fn new(
        settings: &Settings,
        estimate: Estimate,
        index: Option<&Index>,
        dimensions: usize,
        queries: usize,
        threads: usize,
    ) -> Result<Costs> {
        let ivfpq = index.filter(|index| index.method_id() == MethodId::Ivfpq);
        let model = ivfpq.and_then(|index| Some(Model::read(index.store(), index.codec()?))).transpose()?;
        let lists = model.map(|model| (model.lists as f64, model.calibration));
        let (dimensions, queries, threads) = (dimensions as f64, queries as f64, threads as f64);
        Ok(Costs {
            settings: *settings,
            estimate,
            lists,
            has_index: index.is_some(),
            is_compact: index.is_some_and(Index::is_compact),
            dimensions,
            queries,
            threads,
        })
    }

    pub fn for_queries(&self, queries: usize) -> Costs {
        Costs { queries: queries as f64, ..self.clone() }
    }

    fn pair(&self) -> f64 {
        pair_nanos(self.dimensions)
    }

    fn encode(&self) -> f64 {
        200.0 + 1.3 * self.dimensions
    }

    /// Getting one vector out of a row that is at hand.
    fn vector(&self) -> f64 {
        if self.estimate.is_toasted { 1200.0 + 0.9 * self.dimensions } else { 30.0 + 0.35 * self.dimensions }
    }

    fn fetch(&self) -> f64 {
        250.0 + self.vector()
    }

    fn k(&self) -> f64 {
        self.settings.k as f64
    }

    /// The rows that enter a query's answer on the way through `rows` targets, each at a cost.
    fn offers(&self, rows: f64) -> f64 {
        self.queries * (self.k() * (1.0 + (rows / self.k()).max(1.0).ln())).min(rows)
    }

    /// Work that only the backend's thread can do, beside work that any thread can.
    fn overlapped(&self, serial: f64, parallel: f64) -> f64 {
        serial.max((serial + parallel) / self.threads)
    }

    fn all_pairs(&self, rows: f64) -> f64 {
        let exact = 8.0 + self.dimensions / 25.0;
        if self.queries < FEWEST_TO_CODE as f64 || self.settings.metric == Metric::L1 {
            return self.queries * rows * exact;
        }
        (rows + self.queries) * self.encode()
            + self.queries * rows * self.pair()
            + self.offers(rows) * (60.0 + 4.0 * exact)
    }

    /// The cheapest strategy.
    pub fn best(&self, rows: f64) -> f64 {
        let by_index = match self.estimate {
            _ if !self.has_index => f64::INFINITY,
            Estimate { is_whole_table: true, .. } => self.lists(rows).min(self.single(rows)),
            Estimate { can_test: true, .. } => (self.scan() + self.selected(rows)).min(self.single(rows)),
            _ => self.scan() + self.selected(rows),
        };
        by_index.min(self.reading(rows))
    }

    pub fn scan(&self) -> f64 {
        self.estimate.scan_nanos
    }

    /// Runs the SELECT, and compares or indexes what it returns.
    pub fn reading(&self, rows: f64) -> f64 {
        let read = self.scan() + rows * self.vector();
        self.overlapped(read, self.all_pairs(rows)).min(read + self.indexing(rows))
    }

    /// Compares all pairs, given the targets' rows.
    pub fn fetching(&self, rows: f64) -> f64 {
        self.overlapped(rows * self.fetch(), self.all_pairs(rows))
    }

    /// The best way on from a selection, with what selecting adds to the scan.
    pub fn selected(&self, rows: f64) -> f64 {
        rows * 120.0 + self.fetching(rows).min(self.lists(rows))
    }

    /// The rows in the lists that hold a query's nearest `rank` of `rows`.
    fn rows_probed(&self, rank: f64, rows: f64) -> f64 {
        match &self.lists {
            _ if self.settings.is_exact() => rows,
            Some((_, None)) => rows,
            // Tolls run to about three times the rows.
            Some((_, Some(calibration))) => {
                calibration.budget(rank as f32, 1.0 - self.settings.recall) as f64 / 3.0
            }
            None => 4.0 * (rank * rows).sqrt(),
        }
        .max(2.0 * rank)
        .min(rows)
    }

    fn through_lists(&self, lists: f64, compared: f64) -> f64 {
        let route = self.encode() + 1000.0 + lists * (0.5 + self.dimensions / 110.0);
        self.queries * (route + compared * self.pair()) + self.offers(compared) * 60.0
    }

    /// Whether the index is compact, and would have to read every row to be sure.
    fn is_blind(&self) -> bool {
        self.is_compact && (self.settings.is_exact() || matches!(self.lists, Some((_, None))))
    }

    /// How many times as many rows are read from the table as with int8 codes.
    fn coarseness(&self) -> f64 {
        if self.is_compact { 3.0 } else { 1.0 }
    }

    /// Through the lists of the table's index.
    pub fn lists(&self, rows: f64) -> f64 {
        let (Some((lists, _)), false) = (&self.lists, self.is_blind()) else { return f64::INFINITY };
        let table_rows = self.estimate.table_rows.max(rows).max(1.0);
        let share = self.rows_probed(self.k() * table_rows / rows.max(1.0), table_rows) / table_rows;
        let share_read = 1.0 - (-share * self.queries).exp();
        let read = share_read
            * (table_rows * (6.0 + self.dimensions / 40.0) + rows * (8.0 + self.dimensions / 12.0));
        let verified =
            (self.queries * self.k() * if self.settings.is_exact() { 2.5 } else { 1.2 * self.coarseness() })
                .min(self.queries * rows);
        let compare = self.through_lists(*lists, rows * share * self.coarseness());
        50_000.0 + self.overlapped(read, compare) + verified.min(rows) * self.fetch() + verified * 100.0
    }

    /// One index search for each query.
    pub fn single(&self, rows: f64) -> f64 {
        let table_rows = self.estimate.table_rows.max(rows).max(1.0);
        let rank = (self.k() * table_rows / rows.max(1.0)).min(table_rows);
        let search = match &self.lists {
            _ if self.is_blind() => table_rows * self.fetch(),
            Some((lists, Some(_))) if !self.settings.is_exact() => {
                lists * self.dimensions / 50.0
                    + self.rows_probed(rank, table_rows) * (1.0 + self.dimensions / 150.0)
            }
            None if !self.settings.is_exact() => 30_000.0,
            _ => table_rows * (10.0 + self.dimensions / 15.0),
        };
        self.queries * (8000.0 + search + self.coarseness() * (rank * 1200.0 + self.k() * self.vector()))
    }

    /// How many candidates can be tested, one by one, in `nanos`.
    pub fn tests_worth(&self, nanos: f64) -> usize {
        (nanos / 1200.0 + 2.0 * self.queries * self.k()) as usize
    }

    /// Builds an index for the targets and joins through it.
    fn indexing(&self, rows: f64) -> f64 {
        if self.settings.is_exact() || self.dimensions > MAX_DIMENSIONS as f64 {
            return f64::INFINITY;
        }
        let lists = 2.0 * rows.sqrt();
        let training =
            (lists * (320.0 * lists + 4.0 * rows.min(200.0 * lists) + rows) + 1000.0 * rows) * self.pair();
        let join = self.through_lists(lists, (4.0 * (self.k() * rows).sqrt()).max(0.04 * rows).min(rows));
        60e6 + rows * 2.0 * self.encode() + (training + join) / self.threads + self.queries * self.k() * 400.0
    }

    /// The fewest targets for which an index of the join's own pays.
    pub fn rows_worth_indexing(&self) -> f64 {
        if self.settings.uses_product_codes() && self.dimensions <= MAX_DIMENSIONS as f64 {
            return 0.0;
        }
        let pays = |rows: &f64| self.indexing(*rows) < self.all_pairs(*rows) / self.threads;
        (12..40).map(|doublings| 2f64.powi(doublings)).find(pays).unwrap_or(f64::INFINITY)
    }
}
