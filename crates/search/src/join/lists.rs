//! The join through an ivfpq index: each query picks lists, and each list is read once for all its queries.

use super::queries::Coded;
use super::rounds::Rounds;
use super::verify::Side;
use super::{Answers, JoinMethod, Queries, Report, Settings};
use crate::Result;
use crate::codec::Uncoded;
use crate::error::push;
use crate::index::{Bag, Found, Retries};
use crate::job::Job;
use crate::shortlist::Shortlists;
use std::time::Instant;
use vector_ann_kernels::prefetch;
use zerocopy::IntoBytes;

/// Answers what it can, and returns the other queries: those without a code, or with too many dead candidates.
pub fn join(
    side: &mut Side,
    queries: &Queries,
    todo: Vec<u32>,
    settings: &Settings,
    answers: &mut Answers,
    job: &Job,
    report: &mut Report,
) -> Result<Vec<u32>> {
    let Some(codec) = side.index.codec().filter(|_| !(side.index.is_compact() && settings.is_exact())) else {
        return Ok(todo);
    };
    let (mut todo, mut left) = (todo, Vec::new());
    // A second, deeper round is for a table with many dead rows.
    for depth in
        [1.0, 8.0].map(|times| (times * settings.pvf.unwrap_or(1.0) * settings.k as f32).ceil() as usize)
    {
        let coded = report.timed("encode queries", || queries.encode(codec, &todo, job))?;
        let shortlists = Retries::default().run(side.index.store(), || {
            Rounds::new(side, codec, &coded.queries, settings, depth, job)?.run(report)
        })?;
        let start = Instant::now();
        todo = verify(side, queries, &coded, &shortlists, settings, answers, report)?;
        report.spent("verify", start);
        report.used("lists", coded.numbers.len() - todo.len());
        left.extend(coded.uncoded.iter().map(|(query, _)| query));
        if todo.len() < 256 || todo.len() * Shortlists::bytes_per_query(8 * depth) > job.memory / 2 {
            break;
        }
    }
    let over_k = |total: usize| Some(total as f32 / (report.queries * settings.k) as f32);
    (report.alpha, report.pvf) = (over_k(report.compared), over_k(report.verified));
    left.append(&mut todo);
    Ok(left)
}

/// Returns the queries whose shortlists did not settle their answers.
fn verify(
    side: &mut Side,
    queries: &Queries,
    coded: &Coded,
    shortlists: &Shortlists,
    settings: &Settings,
    answers: &mut Answers,
    report: &mut Report,
) -> Result<Vec<u32>> {
    let mut remote = side.index.bag(Bag::Uncoded(Uncoded::Remote))?;
    remote.retain(|tid| side.may_be_target(*tid));
    let (mut candidates, mut missing) = (Vec::new(), Vec::new());
    for at in 0..coded.queries.len() {
        let before = candidates.len();
        shortlists.for_each(at, |entry| push(&mut candidates, (entry.tid, (at as u32, entry.score))))?;
        remote.iter().try_for_each(|tid| push(&mut candidates, (*tid, (at as u32, f32::NAN))))?;
        missing.push(candidates.len() - before);
    }
    report.verified += candidates.len();
    let mut found: Vec<Vec<Found>> = missing.iter().map(|count| Vec::with_capacity(*count)).collect();
    let foresee = |(at, _): (u32, f32)| prefetch(queries.get(coded.numbers[at as usize]).as_bytes());
    side.verify(candidates, foresee, |(at, score), key, vector| {
        let at = at as usize;
        let distance = if settings.method == JoinMethod::Pq && !score.is_nan() {
            coded.queries[at].gauge.distance(score)
        } else {
            settings.metric.distance(vector, queries.get(coded.numbers[at]))
        };
        missing[at] = missing[at].saturating_sub(1);
        push(&mut found[at], Found { distance, tid: key })
    })?;

    let mut left = Vec::new();
    for (at, found) in found.into_iter().enumerate() {
        // A dead candidate has kept live ones off the shortlist, unless enough others are within its limit.
        let within =
            |row: &&Found| coded.queries[at].gauge.score(row.distance).next_down() <= shortlists.limit(at);
        let is_settled = match missing[at] {
            _ if shortlists.overflowed(at) => false,
            0 => found.len() >= settings.k || settings.max_distance < f64::INFINITY,
            _ if settings.uses_product_codes() => found.len() >= settings.k,
            _ => found.iter().filter(within).count() >= settings.k,
        };
        if is_settled { answers.offer(coded.numbers[at], found)? } else { left.push(coded.numbers[at]) }
    }
    Ok(left)
}
