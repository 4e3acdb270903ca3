//! Joins queries that are alike with a table, and puts in the rows whose distance is NaN or NULL.

use super::answers::{Class, Request, Table};
use super::batch::Batch;
use super::members::{Members, Places};
use super::spec::Spec;
use crate::custom_scan::Hit;
use crate::join::table::{Choice, Loaded, NANOS_PER_COST, TableTargets};
use crate::join::with_spare_rows;
use crate::storage::FILTER_BYTES;
use pgrx::pg_sys::ExprState;
use std::time::Instant;
use vector_ann_search::codec::{Metric, Uncoded};
use vector_ann_search::index::{Bag, Found, Index};
use vector_ann_search::job::Job;
use vector_ann_search::join::{Estimate, Join, Queries, Report, Settings};
use vector_ann_search::{Result, Tid};

impl Table {
    /// PostgreSQL takes NaN for the greatest number, so `1 - distance > 0.9` holds for a zero vector's cosine.
    fn nan_passes(&self, request: Request) -> bool {
        self.metric == Metric::Cosine
            && self.spec.threshold.0 < 0.0
            && request.radius.is_some_and(f64::is_finite)
    }

    /// Each query's first `depth` rows in the order of SQL's sort, which has places for NaN and NULL too.
    pub fn search(
        &mut self,
        search: &Search,
        batch: &Batch,
        queries: &[usize],
        request: Request,
        places: &mut Places,
    ) -> Result<Vec<Vec<Hit>>> {
        let Search { class, depth, conditions, index, .. } = *search;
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
        if batch.set(queries[0]).is_none() {
            return Ok(vec![first_rows(&mut targets, None, depth, None, |_| true)?; queries.len()]);
        }

        let wanted = Settings::new(self.metric, request.rows.unwrap_or(depth), request.recall);
        let mut settings = with_spare_rows(wanted, depth);
        settings.max_distance =
            request.radius.filter(|_| !(class.is_zero && nan_passes)).unwrap_or(f64::INFINITY);
        // The index refuses other dimensions, but the ordinary plan only does if a row passes the filter.
        let fits = |index: &&Index| index.codec().is_none_or(|codec| codec.dimensions() == class.dimensions);
        let search = &Search { index: index.filter(fits), ..*search };
        let mut answers = search.join(settings, &mut targets, batch, queries, &mut self.report)?;

        // Only an exact join can tell that no more rows lie within a radius.
        let is_unsure = settings.recall < 1.0 && settings.max_distance.is_finite();
        let short: Vec<_> = (0..queries.len()).filter(|at| is_unsure && answers[*at].len() < depth).collect();
        if !short.is_empty() {
            let again: Vec<_> = short.iter().map(|at| queries[*at]).collect();
            let (exact, start) = (Settings { recall: 1.0, ..settings }, Instant::now());
            let found = search.join(exact, &mut targets, batch, &again, &mut Report::default())?;
            short.into_iter().zip(found).for_each(|(at, found)| answers[at] = found);
            self.report.spent("make sure of the radius", start);
        }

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
pub struct Search<'a> {
    pub class: Class,
    pub depth: usize,
    /// Those of the current outer row, or null.
    pub conditions: *mut ExprState,
    pub index: Option<&'a Index>,
    pub job: &'a Job<'a>,
}

impl Search<'_> {
    /// `queries` are rows of the batch that have vectors.
    fn join(
        &self,
        settings: Settings,
        targets: &mut TableTargets<Members>,
        batch: &Batch,
        queries: &[usize],
        report: &mut Report,
    ) -> Result<Vec<Vec<Hit>>> {
        let set = batch.set(queries[0]).expect("the query has a vector");
        let (mut join, mut answers) = (Join::new(settings, targets, self.index, self.job), Vec::new());
        join.report = std::mem::take(report);
        let mut run = |some: &Queries, is_last: bool| -> Result<()> {
            let hit = |Found { tid, distance }| Hit { tid, distance: Some(distance) };
            answers.extend(
                join.run(some, is_last)?.into_iter().map(|found| found.into_iter().map(hit).collect()),
            );
            Ok(())
        };
        let is_full = |some: &Queries| some.is_full(&settings, self.job.memory);
        let outcome = if set.len() == queries.len() && !is_full(set) {
            run(set, true)
        } else {
            let mut some = Queries::new(set.layout());
            queries.iter().filter_map(|at| batch.vector(*at)).zip(1..).try_for_each(|(vector, count)| {
                some.push(vector)?;
                if count == queries.len() || is_full(&some) {
                    run(&some, count == queries.len())?;
                    some.clear();
                }
                Ok(())
            })
        };
        *report = std::mem::take(&mut join.report);
        outcome.map(|()| answers)
    }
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
