//! Joins a batch's queries with a table, and settles each query's answer under its own conditions.

use super::batch::{Batch, Group};
use super::members::{Members, Places};
use super::spec::Spec;
use crate::custom_scan::Hit;
use crate::index::{IndexRelation, OrRaise};
use crate::join::table::{Choice, FILTER_BYTES, Loaded, NANOS_PER_COST, Rows, TableTargets};
use crate::join::with_spare_rows;
use crate::settings::JOIN_MEMORY;
use crate::storage::{Work, with_job};
use pgrx::pg_sys::{self, ExprState};
use std::ptr::null_mut;
use vector_ann_search::codec::{Metric, Uncoded};
use vector_ann_search::index::{Bag, Found, Index};
use vector_ann_search::job::Job;
use vector_ann_search::join::{Estimate, Join, Queries, Report, Settings};
use vector_ann_search::{Result, Tid};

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
    candidates: Vec<Vec<Hit>>,
    places: Places,
}

/// Queries that can be joined together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    group: Group,
    /// Zero for NULL.
    dimensions: usize,
    /// Its every distance is NaN.
    is_zero: bool,
}

impl Answers {
    pub fn covers(&self, batch: &Batch) -> bool {
        self.batch == batch.number && batch.current - self.first < self.candidates.len()
    }
}

impl Table {
    /// PostgreSQL takes NaN for the greatest number, so `1 - distance > 0.9` holds for a zero vector's cosine.
    fn nan_passes(&self, request: Request) -> bool {
        self.metric == Metric::Cosine
            && self.spec.threshold.0 < 0.0
            && request.radius.is_some_and(f64::is_finite)
    }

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
        answers.candidates.resize(count, Vec::new());
        self.batches += 1;
        let index = self.index.map(IndexRelation::open);
        with_job(Work::Join, |job| {
            for alike in queries.chunk_by(|a, b| a.0 == b.0) {
                let rows: Vec<usize> = alike.iter().map(|(_, at)| *at).collect();
                let search =
                    Search { class: alike[0].0, depth, conditions: null_mut(), index: index.as_ref(), job };
                let found =
                    self.search(&search, batch, &rows, request, &mut answers.places).or_raise(self.index);
                rows.iter().zip(found).for_each(|(at, found)| answers.candidates[at - first] = found);
            }
        });
        answers
    }

    /// The current query's rows, in order.
    pub fn answer(&mut self, batch: &Batch, answers: &mut Answers) -> Vec<Hit> {
        let (request, mut depth) = (answers.request, answers.depth);
        let at = batch.current - answers.first;
        let ahead =
            |rows: usize| answers.candidates.get(at + rows).into_iter().flatten().take(32).map(|hit| hit.tid);
        ahead(2).zip(ahead(1)).for_each(|(later, sooner)| self.rows.heap.foresee(later, sooner));
        let mut hits = answers.candidates[at].clone();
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
            let class = self.class(batch, batch.current, request).filter(|_| !is_settled);
            let Some(class) = class else {
                hits.truncate(request.rows.filter(|_| !self.spec.ties).unwrap_or(usize::MAX));
                return hits;
            };
            // Alone, a query can have its own conditions tested as part of the search.
            let is_first_time = depth == answers.depth;
            self.asked_again += is_first_time as usize;
            depth = if is_first_time && needed.is_none() && request.rows.is_some() {
                depth + 1
            } else {
                64 * depth
            };
            let (index, report) = (self.index.map(IndexRelation::open), std::mem::take(&mut self.report));
            let start = std::time::Instant::now();
            let found = with_job(Work::Join, |job| {
                let search = Search { class, depth, conditions: self.conditions, index: index.as_ref(), job };
                self.search(&search, batch, &[batch.current], request, &mut answers.places)
            });
            (hits, self.report) = (found.or_raise(self.index).remove(0), report);
            self.report.spent("ask again", start);
        }
    }

    /// Each query's first `depth` rows in the order of SQL's sort, which has places for NaN and NULL too.
    fn search(
        &mut self,
        search: &Search,
        batch: &Batch,
        queries: &[usize],
        request: Request,
        places: &mut Places,
    ) -> Result<Vec<Vec<Hit>>> {
        let Search { class, depth, conditions, index, job } = *search;
        let nan_passes = self.nan_passes(request);
        let layout = self.rows.reader.format.layout;
        let mut estimate = Estimate {
            is_whole_table: self.estimate.is_whole_table && conditions.is_null(),
            // One pass serves every group.
            scan_nanos: self.spec.pass_cost * NANOS_PER_COST / places.groups.len() as f64,
            ..self.estimate
        };
        if let Some(members) = places.groups[&class.group].as_ref() {
            (estimate.rows, estimate.scan_nanos) = (members.len() as f64, members.len() as f64 * 100.0);
        }
        let choice = Members { group: class.group, hashes: &self.hashes, conditions, places };
        let mut targets = TableTargets { rows: &mut self.rows, choice, estimate };
        let Some(set) = batch.set(queries[0]) else {
            return Ok(vec![first_rows(&mut targets, None, depth, None, |_| true)?; queries.len()]);
        };

        let wanted = Settings::new(self.metric, request.rows.unwrap_or(depth), request.recall);
        let mut settings = with_spare_rows(wanted, depth);
        settings.max_distance =
            request.radius.filter(|_| !(class.is_zero && nan_passes)).unwrap_or(f64::INFINITY);
        let (mut join, mut answers) = (Join::new(settings, &mut targets, index, job), Vec::new());
        join.report = std::mem::take(&mut self.report);
        let mut run = |some: &Queries, is_last: bool| -> Result<()> {
            let hit = |Found { tid, distance }| Hit { tid, distance: Some(distance) };
            answers.extend(
                join.run(some, is_last)?
                    .into_iter()
                    .map(|found| found.into_iter().map(hit).collect::<Vec<_>>()),
            );
            Ok(())
        };
        if set.len() == queries.len() && !set.is_full(&settings, job.memory) {
            run(set, true)?;
        } else {
            let (mut some, mut vectors) =
                (Queries::new(layout), queries.iter().filter_map(|at| batch.vector(*at)).peekable());
            while let Some(vector) = vectors.next() {
                some.push(vector)?;
                if vectors.peek().is_none() || some.is_full(&settings, job.memory) {
                    run(&some, vectors.peek().is_none())?;
                    some.clear();
                }
            }
        }
        self.report = std::mem::take(&mut join.report);
        drop(join);

        // The join puts NaN last or, within a radius, leaves it out. It knows nothing of NULL.
        let Spec { nan_first, nulls_first, .. } = self.spec;
        let is_unbounded = settings.max_distance == f64::INFINITY;
        let adds_nan =
            self.metric == Metric::Cosine && !class.is_zero && (nan_passes || nan_first && is_unbounded);
        let is_short = answers.iter().any(|answer| answer.len() < depth);
        let is_few = !self.hashes.is_empty() && targets.choice.places.groups[&class.group].is_some();
        for (distance, is_wanted, is_first) in
            [(Some(f64::NAN), adds_nan, nan_first), (None, request.radius.is_none(), nulls_first)]
        {
            if !(is_wanted && (is_first || is_short)) {
                continue;
            }
            let bag = if distance.is_some() { Bag::Uncoded(Uncoded::Zero) } else { Bag::Null };
            let among = index.filter(|_| !is_few).map(|index| index.bag(bag)).transpose()?;
            let rest = first_rows(&mut targets, among, depth, distance, |loaded| match distance {
                Some(_) => loaded.vector().is_some_and(|vector| layout.is_zero(vector)),
                None => loaded.is_null(),
            })?;
            for answer in &mut answers {
                answer.retain(|hit| !(distance.is_some() && hit.is_nan()));
                let at = if is_first { 0 } else { answer.len() };
                answer.splice(at..at, rest.iter().copied());
                answer.truncate(depth);
            }
        }
        Ok(answers)
    }
}

#[derive(Clone, Copy)]
struct Search<'a> {
    class: Class,
    depth: usize,
    conditions: *mut ExprState,
    index: Option<&'a Index>,
    job: &'a Job<'a>,
}

/// Up to `count` targets that `fit`, all at one `distance`.
fn first_rows(
    targets: &mut TableTargets<Members>,
    among: Option<Vec<Tid>>,
    count: usize,
    distance: Option<f64>,
    fit: impl Fn(&mut Loaded) -> bool,
) -> Result<Vec<Hit>> {
    let among =
        if let Some(tids) = among { Some(tids.into()) } else { targets.choice.among(targets.rows)? };
    let mut hits = Vec::new();
    // It ends early with no error once it has enough.
    let outcome = targets.rows.for_each(among.as_deref(), FILTER_BYTES, |_, tid, loaded| {
        if targets.choice.key(loaded.row, tid).is_some() && fit(loaded) {
            hits.try_reserve(1).map_err(|error| Some(error.into()))?;
            hits.push(Hit { tid, distance });
        }
        if hits.len() < count { Ok(()) } else { Err(None) }
    });
    outcome.err().flatten().map_or(Ok(hits), Err)
}
