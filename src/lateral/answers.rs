//! Joins a batch's queries with a table, and settles each query's answer under its own conditions.

use super::batch::{Batch, Group};
use super::members::Places;
use super::search::Search;
use super::spec::Spec;
use crate::custom_scan::Hit;
use crate::index::{IndexRelation, run_on};
use crate::join::table::Rows;
use crate::settings::JOIN_MEMORY;
use crate::storage::{Work, with_job};
use pgrx::pg_sys::{self, ExprState};
use std::ptr::null_mut;
use vector_ann_search::Error;
use vector_ann_search::codec::Metric;
use vector_ann_search::join::{Estimate, Report};

/// A batch finds no more rows than this for each query within a radius. A query with more is asked again.
const RADIUS_DEPTH: usize = 256;

/// What every query of a batch asks for.
#[derive(Clone, Copy)]
pub struct Request {
    /// `None` for all within the radius.
    pub rows: Option<usize>,
    /// It has a margin for rounding; the conditions have the last word.
    pub radius: Option<f64>,
    pub recall: f32,
}

pub struct Table {
    pub spec: Spec,
    pub metric: Metric,
    pub rows: Rows,
    pub index: Option<IndexRelation>,
    pub bitmap: *mut pg_sys::PlanState,
    pub hashes: Vec<*mut ExprState>,
    pub conditions: *mut ExprState,
    pub estimate: Estimate,
    pub report: Report,
    pub batches: usize,
    pub asked_again: usize,
}

/// The candidates of some of a batch's queries, from `first` on.
pub struct Answers {
    batch: usize,
    first: usize,
    request: Request,
    /// A query that has so many candidates may have more.
    depth: usize,
    /// `None` where a target has other dimensions. That is an error only once the query is reached, and if
    /// the target passes its own conditions.
    candidates: Vec<Option<Vec<Hit>>>,
    places: Places,
}

/// Queries that can be joined together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    pub group: Group,
    /// Zero for NULL.
    pub dimensions: usize,
    /// Its every distance is NaN.
    pub is_zero: bool,
}

impl Answers {
    pub fn covers(&self, batch: &Batch) -> bool {
        self.batch == batch.number && batch.current - self.first < self.candidates.len()
    }
}

impl Table {
    /// `None` for a query that can match nothing.
    fn class(&self, batch: &Batch, at: usize, request: Request) -> Option<Class> {
        let (vector, layout) = (batch.vector(at), self.rows.reader.format.layout);
        let dimensions = vector.map_or(0, |vector| layout.dimensions(vector));
        let is_zero = self.metric == Metric::Cosine && vector.is_some_and(|vector| layout.is_zero(vector));
        let can_match = request.radius.is_none_or(|radius| radius > f64::NEG_INFINITY && vector.is_some());
        Some(Class { group: batch.group(at)?, dimensions, is_zero }).filter(|_| can_match)
    }

    /// How many candidates to find, so that a query's own conditions seldom leave too few.
    fn depth(&self, request: Request) -> usize {
        let Some(rows) = request.rows else { return RADIUS_DEPTH };
        let spare = match self.spec.matching_share {
            1.0.. => 0,
            0.99.. => 1,
            share => ((rows as f64 + 3.0 * (rows as f64).sqrt()) / share) as usize - rows,
        };
        rows + spare + self.spec.ties as usize
    }

    /// Joins the batch's queries from the current one on, as far as there is room for their answers.
    pub fn join(&mut self, batch: &Batch, request: Request) -> Answers {
        let (first, depth) = (batch.current, self.depth(request));
        let room = ((JOIN_MEMORY.get() as usize) << 10) / 4 / self.spec.tables;
        let count = (batch.len() - first).min(1 + room / size_of::<Hit>() / (depth + 2));
        let mut queries: Vec<_> =
            (first..first + count).filter_map(|at| Some((self.class(batch, at, request)?, at))).collect();
        queries.sort_unstable();
        let groups = queries.iter().map(|(class, _)| (class.group, None)).collect();
        let places = Places { source: self.bitmap, bitmap: None, groups };
        let mut answers =
            Answers { batch: batch.number, first, request, depth, candidates: Vec::new(), places };
        answers.candidates.resize(count, Some(Vec::new()));
        self.batches += 1;
        let (relation, index) = (self.index, self.index.map(IndexRelation::open));
        with_job(Work::Join, |job| {
            for alike in queries.chunk_by(|a, b| a.0 == b.0) {
                let rows: Vec<usize> = alike.iter().map(|(_, at)| *at).collect();
                let search =
                    Search { class: alike[0].0, depth, conditions: null_mut(), index: index.as_ref(), job };
                let work = || match self.search(&search, batch, &rows, request, &mut answers.places) {
                    Err(Error::Dimensions { .. }) => Ok(Vec::new()),
                    found => found,
                };
                let mut found = run_on(relation, work).into_iter();
                rows.iter().for_each(|at| answers.candidates[at - first] = found.next());
            }
        });
        answers
    }

    /// The current query's rows, in order.
    pub fn answer(&mut self, batch: &Batch, answers: &mut Answers) -> Vec<Hit> {
        let (request, mut depth) = (answers.request, answers.depth);
        let at = batch.current - answers.first;
        let ahead = |rows: usize| {
            answers.candidates.get(at + rows).into_iter().flatten().flatten().take(32).map(|hit| hit.tid)
        };
        ahead(2).zip(ahead(1)).for_each(|(later, sooner)| self.rows.heap.foresee(later, sooner));
        let mut hits =
            answers.candidates[at].clone().unwrap_or_else(|| self.ask_alone(batch, answers, depth));
        loop {
            let last = hits.last().filter(|_| hits.len() >= depth).copied();
            if !self.conditions.is_null() {
                hits.retain(|hit| {
                    self.rows.row.reset();
                    self.rows.heap.fetch(hit.tid) && self.rows.row.passes(self.conditions)
                });
            }
            let needed = request.rows.and_then(|rows| hits.get(rows - 1));
            let is_settled = last
                .is_none_or(|last| needed.is_some_and(|needed| !self.spec.ties || !needed.ties_with(last)));
            if is_settled {
                hits.truncate(request.rows.filter(|_| !self.spec.ties).unwrap_or(usize::MAX));
                return hits;
            }
            let is_first_time = depth == answers.depth;
            self.asked_again += is_first_time as usize;
            depth = if is_first_time && needed.is_none() && request.rows.is_some() {
                depth + 1
            } else {
                64 * depth
            };
            hits = self.ask_alone(batch, answers, depth);
        }
    }

    /// Alone, a query can have its own conditions tested as part of the search.
    fn ask_alone(&mut self, batch: &Batch, answers: &mut Answers, depth: usize) -> Vec<Hit> {
        let Some(class) = self.class(batch, batch.current, answers.request) else { return Vec::new() };
        let (index, report) = (self.index.map(IndexRelation::open), std::mem::take(&mut self.report));
        let start = std::time::Instant::now();
        let found = with_job(Work::Join, |job| {
            let search = Search { class, depth, conditions: self.conditions, index: index.as_ref(), job };
            run_on(self.index, || {
                self.search(&search, batch, &[batch.current], answers.request, &mut answers.places)
            })
        });
        self.report = report;
        self.report.spent("ask again", start);
        found.into_iter().next().unwrap_or_default()
    }
}
