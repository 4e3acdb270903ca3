//! The kNN join: for each of many queries, the nearest of a set of targets.
//!
//! After Günther, Thiele and Lehner, "Fast Approximated Nearest Neighbor Joins For Relational Database
//! Systems", BTW 2019. This file chooses among the strategies; `docs/join.md` describes them.

mod answers;
mod choices;
mod compare;
mod confidence;
mod cost;
mod direct;
mod graph;
mod layout;
mod lists;
mod pace;
mod packed;
mod product;
mod queries;
mod report;
mod rounds;
mod scratch;
mod settings;
mod single;
mod source;
mod verify;

pub use cost::Estimate;
pub use graph::Graph;
pub use layout::Layout;
pub use queries::Queries;
pub use report::Report;
pub use settings::{Codes, JoinMethod, Settings};
pub use source::{Key, Source, Table, Visit, VisitRow};

use crate::index::{Found, Index, MethodId, Nearest};
use crate::job::Job;
use crate::space::Space;
use crate::spool::Spool;
use crate::{Result, Tid, TidSet};
use answers::Answers;
use cost::Costs;
use scratch::{Kept, ScratchIndex};
use settings::LEAST_RECALL;
use std::time::Instant;
use verify::{Selection, Side};
use zerocopy::{FromBytes, IntoBytes};

/// What has been learned about the targets, and is kept for the next batch of queries.
enum Known<'a> {
    Nothing,
    /// Pairs of a row pointer and a key.
    Selected(Spool<'a>),
    Kept(Kept<'a>),
    Indexed(ScratchIndex<'a>),
}

pub struct Join<'a> {
    settings: Settings,
    job: &'a Job<'a>,
    source: &'a mut dyn Source,
    /// It holds every target that has a vector, under the join's metric.
    index: Option<&'a Index>,
    /// The same for an index whose codes the join cannot compare, and which it can only search.
    graph: Option<&'a Index>,
    known: Known<'a>,
    /// How many queries there may be in all, for sharing out the time before a deadline.
    pub expected_queries: f64,
    pub report: Report,
}

impl<'a> Join<'a> {
    pub fn new(
        settings: Settings,
        source: &'a mut dyn Source,
        index: Option<&'a Index>,
        job: &'a Job,
    ) -> Join<'a> {
        let is_rotated = |index: &&Index| index.codec().is_some_and(|codec| codec.space() == Space::Rotated);
        let may_search = settings.method == JoinMethod::Auto && settings.recall < 1.0;
        let graph = index.filter(|index| may_search && index.codec().is_some() && !is_rotated(index));
        let settings = settings.settled();
        let has_lists =
            |index: &&Index| !settings.uses_product_codes() || index.method_id() == MethodId::Ivfpq;
        let index = index.filter(is_rotated).filter(has_lists);
        Join {
            settings,
            job,
            source,
            index,
            graph,
            known: Known::Nothing,
            expected_queries: 0.0,
            report: Report::default(),
        }
    }

    /// Each query's nearest targets, in order. Unless `is_last`, more batches will follow.
    pub fn run(&mut self, queries: &Queries, is_last: bool) -> Result<Vec<Vec<Found>>> {
        let asked = self.settings;
        if let Some(deadline) = asked.deadline {
            self.fit_into(deadline, queries, is_last)?;
        }
        let mut answers = Answers::new(&self.settings, queries.len());
        let mut todo: Vec<u32> = (0..queries.len() as u32).collect();
        self.report.queries += queries.len();
        if let (Some(index), Known::Nothing) = (self.index, &self.known) {
            todo = self.without_reading(index, queries, todo, &mut answers)?;
        }
        if let (Some(graph), Known::Nothing) =
            (self.graph.filter(|_| self.settings.recall < 1.0), &self.known)
        {
            todo = self.by_searching(graph, queries, todo, &mut answers)?;
        }
        if !todo.is_empty() && queries.layout() != Layout::Dense {
            packed::join(
                self.source,
                queries,
                &todo,
                &self.settings,
                &mut answers,
                self.job,
                &mut self.report,
            )?;
        } else if !todo.is_empty() {
            match self.index.filter(|_| self.should_select(queries, todo.len())) {
                Some(index) => self.by_selection(index, queries, &todo, &mut answers)?,
                None => self.by_reading(queries, &todo, is_last, &mut answers)?,
            }
        }
        self.settings = asked;
        Ok(answers.0.into_iter().map(Nearest::into_sorted).collect())
    }

    /// For another join on the same targets, between two batches of this one.
    pub fn source(&mut self) -> &mut dyn Source {
        self.source
    }

    /// Sets this batch's share of the time, and the highest recall that is likely to fit.
    fn fit_into(&mut self, deadline: Instant, queries: &Queries, is_last: bool) -> Result<()> {
        let batches = if is_last {
            1.0
        } else {
            ((self.expected_queries - self.report.queries as f64) / queries.len() as f64).max(2.0)
        };
        let time = deadline.saturating_duration_since(Instant::now()).div_f64(batches);
        let (asked, rows) = (self.settings, self.source.estimate().rows);
        for recall in [1.0, 0.999, 0.997, 0.99, 0.98, 0.965, 0.95, 0.92, 0.87, 0.8, 0.65, LEAST_RECALL] {
            self.settings = Settings { recall, deadline: Some(Instant::now() + time), ..asked }.settled();
            // Lists that fall behind drop their least likely pairs. An exact join could only drop targets.
            let margin = if recall < 1.0 { 1.35 } else { 1.6 };
            if margin * self.costs(queries, queries.len())?.best(rows) < time.as_nanos() as f64 {
                break;
            }
        }
        Ok(())
    }

    fn costs(&self, queries: &Queries, count: usize) -> Result<Costs> {
        Costs::new(
            &self.settings,
            self.source.estimate(),
            self.index,
            queries.words(),
            count,
            self.job.threads(),
        )
    }

    /// Tests only the index's candidates, where that beats a pass over the targets. Returns the queries left.
    fn without_reading(
        &mut self,
        index: &Index,
        queries: &Queries,
        todo: Vec<u32>,
        answers: &mut Answers,
    ) -> Result<Vec<u32>> {
        let (estimate, costs) = (self.source.estimate(), self.costs(queries, todo.len())?);
        let by_pass = costs.reading(estimate.rows).min(costs.scan() + costs.selected(estimate.rows));
        let by_lists = if estimate.is_whole_table { costs.lists(estimate.rows) } else { f64::INFINITY };
        let forced = self.settings.uses_product_codes();
        let mut side = Side { index, table: &mut *self.source, selection: None };
        let todo =
            if estimate.is_whole_table && (forced || by_lists < by_pass.min(costs.single(estimate.rows))) {
                lists::join(&mut side, queries, todo, &self.settings, answers, self.job, &mut self.report)?
            } else if estimate.can_test && !forced {
                todo
            } else {
                return Ok(todo);
            };
        if costs.single(estimate.rows) * todo.len() as f64 > by_pass * queries.len() as f64 {
            return Ok(todo);
        }
        single::join(
            &mut side,
            queries,
            todo,
            &self.settings,
            costs.tests_worth(by_pass),
            answers,
            &mut self.report,
        )
    }

    /// One search for each query, where that beats comparing all pairs. Returns the queries left.
    fn by_searching(
        &mut self,
        index: &Index,
        queries: &Queries,
        todo: Vec<u32>,
        answers: &mut Answers,
    ) -> Result<Vec<u32>> {
        let (estimate, settings) =
            (self.source.estimate(), Settings { method: JoinMethod::Auto, ..self.settings });
        let (words, threads) = (queries.words(), self.job.threads());
        let costs = Costs::new(&settings, estimate, Some(index), words, todo.len(), threads)?;
        let pairs = todo.len() as f64 * packed::pair_nanos(queries) / threads as f64;
        let by_pass = costs.scan() + estimate.rows * (50.0 + pairs);
        if !estimate.can_test || costs.single(estimate.rows) > by_pass {
            return Ok(todo);
        }
        let mut side = Side { index, table: &mut *self.source, selection: None };
        single::join(
            &mut side,
            queries,
            todo,
            &settings,
            costs.tests_worth(by_pass),
            answers,
            &mut self.report,
        )
    }

    fn should_select(&self, queries: &Queries, count: usize) -> bool {
        match self.known {
            Known::Nothing => {}
            Known::Selected(_) => return true,
            Known::Kept(_) | Known::Indexed(_) => return false,
        }
        // Selecting tells the true number of targets, so it wins wherever a wrong estimate would hurt.
        let estimate = self.source.estimate();
        let rows = (4.0 * estimate.rows).min(estimate.table_rows).max(estimate.rows);
        self.settings.uses_product_codes()
            || self
                .costs(queries, count)
                .is_ok_and(|costs| costs.scan() + costs.selected(rows) < costs.reading(rows))
    }

    fn by_selection(
        &mut self,
        index: &Index,
        queries: &Queries,
        todo: &[u32],
        answers: &mut Answers,
    ) -> Result<()> {
        let costs = self.costs(queries, todo.len())?;
        if let Known::Nothing = self.known {
            let mut pairs = Spool::new(self.job.host, 16, self.job.memory / 16);
            let select = || self.source.select(&mut |tid, key| pairs.extend([tid.0, key.0].as_bytes()));
            self.report.timed("select targets", select)?;
            self.report.targets = pairs.len();
            self.known = Known::Selected(pairs);
        }
        let Known::Selected(pairs) = &self.known else { unreachable!("the targets were just selected") };
        for range in pairs.ranges(self.job.memory / 4 / (TidSet::BYTES_PER_MEMBER + 40) * 16) {
            let pair = |bytes: &[u8]| <[u64; 2]>::read_from_bytes(bytes).map_or([0; 2], |pair| pair).map(Tid);
            let selection = Selection::new(pairs.read(range)?.chunks_exact(16).map(pair))?;
            let rows = selection.len() as f64;
            let mut side = Side { index, table: &mut *self.source, selection: Some(&selection) };
            let mut todo = todo.to_vec();
            if self.settings.uses_product_codes() || costs.lists(rows) < costs.fetching(rows) {
                todo = lists::join(
                    &mut side,
                    queries,
                    todo,
                    &self.settings,
                    answers,
                    self.job,
                    &mut self.report,
                )?;
            }
            side.finish(queries, todo, &self.settings, &costs, answers, self.job, &mut self.report)?;
        }
        Ok(())
    }

    /// Compares targets as they are read. Once there are too many for that, the rest get an index.
    fn by_reading(
        &mut self,
        queries: &Queries,
        todo: &[u32],
        is_last: bool,
        answers: &mut Answers,
    ) -> Result<()> {
        let (settings, job, costs) = (&self.settings, self.job, self.costs(queries, todo.len())?);
        let fits = |deadline: Instant| {
            costs.reading(self.source.estimate().rows)
                < deadline.saturating_duration_since(Instant::now()).as_nanos() as f64
        };
        let enough =
            if settings.deadline.is_none_or(fits) { costs.rows_worth_indexing() } else { f64::INFINITY };
        if let Known::Nothing = self.known {
            // Later batches need all the targets again.
            let streamed = if is_last && self.source.estimate().rows < enough { enough as usize } else { 0 };
            let (mut kept, mut count, mut is_whole) = (Kept::new(job, queries.dimensions()), 0, false);
            self.report.targets = self.source.estimate().rows as usize;
            let read = |visit: Visit| {
                self.source.read(&mut |key, vector| {
                    queries.check(vector)?;
                    count += 1;
                    if count <= streamed { visit(key, vector) } else { kept.push(key, vector) }
                })?;
                is_whole = true;
                Ok(())
            };
            direct::join(read, queries, todo, settings, answers, job, &mut self.report)?;
            self.report.targets = if is_whole { count } else { self.report.targets.max(count) };
            self.known = if kept.len() as f64 > enough / 2.0 {
                Known::Indexed(self.report.timed("build an index", || kept.index(settings.metric, job))?)
            } else {
                Known::Kept(kept)
            };
        }
        match &mut self.known {
            Known::Kept(kept) => direct::join(
                |visit| kept.read(visit),
                queries,
                todo,
                settings,
                answers,
                job,
                &mut self.report,
            ),
            Known::Indexed(ScratchIndex { index, kept }) => {
                let mut side = Side { index, table: kept, selection: None };
                let todo =
                    lists::join(&mut side, queries, todo.to_vec(), settings, answers, job, &mut self.report)?;
                let todo =
                    single::join(&mut side, queries, todo, settings, usize::MAX, answers, &mut self.report)?;
                debug_assert!(todo.is_empty());
                Ok(())
            }
            Known::Nothing | Known::Selected(_) => unreachable!("the targets were just read"),
        }
    }
}
