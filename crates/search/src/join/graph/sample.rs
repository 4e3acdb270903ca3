//! Some rows' true neighbours, by which the graph's effort is set and its recall measured.

use super::sweep::{Run, Sweeper, stops};
use crate::Result;
use crate::job::Job;
use crate::join::Settings;
use crate::join::scratch::Kept;
use crate::query::{Caution, Query};
use crate::rows::{Row, Rows};
use crate::shortlist::{Entry, Shortlists};
use crate::space::Space;
use crate::targets::Targets;
use crate::tid::Tid;

/// So many misses, which come in bunches, measure their rate to about a fifteenth.
const MISSES: f32 = 800.0;
/// The share of the allowed misses that rough codes may cause.
const CODES_SHARE: f32 = 0.1;

/// A row of the sample and one of its true neighbours.
struct Pair {
    row: u32,
    other: u32,
    /// A little more than their codes' score.
    score: f32,
    /// The neighbour's place when rows are ranked by their codes.
    place: usize,
    /// The least toll at which either takes the other's list.
    toll: f32,
}

pub struct Sample {
    rows: Rows,
    pairs: Vec<Pair>,
    /// How many pairs there would be if the codes had told every row's neighbours apart.
    wanted: usize,
    k: usize,
    miss: f32,
}

impl Sample {
    pub fn new(sweeper: &Sweeper, kept: &Kept, settings: &Settings, job: &Job) -> Result<Sample> {
        let (k, miss, lists) = (settings.k, 1.0 - settings.recall, sweeper.lists);
        let size = ((MISSES / miss) as usize / k).min(2 * lists.rows.len().isqrt()).max(400);
        let size =
            size.min(job.memory / 4 / (Shortlists::bytes_per_query(k) + 6 * lists.rows.stride())).max(50);
        let chosen = fastrand::Rng::with_seed(0).choose_multiple(0..lists.rows.len(), size);
        let mut rows = Rows::new(lists.centres.width());
        chosen.iter().try_for_each(|row| rows.extend(&lists.rows.read(*row..row + 1)?))?;
        let shortlists = shortlist(sweeper, &rows, &chosen, k, job)?;

        let mut pairs = Vec::new();
        for (at, (own, row)) in rows.iter().zip(chosen).enumerate() {
            let vector_of = |row: Row| {
                let number = row.tid.0 as usize - 1;
                kept.piece(number..number + 1).map(|piece| piece.vector(number).to_vec())
            };
            let (vector, mut nearest) = (vector_of(own)?, Vec::new());
            for (place, entry) in shortlists.entries(at).into_iter().enumerate() {
                job.host.poll();
                let other = entry.tid.0 as usize;
                let run = sweeper.run(other..other + 1)?;
                let distance = settings.metric.distance(&vector, &vector_of(run.row(other as u32))?);
                nearest.push((distance, place, entry, run));
            }
            nearest.sort_by(|a, b| a.0.total_cmp(&b.0));
            nearest.truncate(k);
            let mut travellers = vec![own];
            travellers.extend(nearest.iter().map(|(.., run)| run.row(run.rows.start)));
            let ends: Vec<usize> = nearest.iter().map(|(_, _, entry, _)| entry.list as usize).collect();
            let tolls = mutual_tolls(sweeper, &travellers, lists.list_of(row), &ends);
            pairs.try_reserve(k)?;
            pairs.extend(nearest.iter().zip(tolls).map(|((_, place, entry, _), toll)| {
                let score = entry.score + 1e-5 * own.norm_squared;
                Pair { row: row as u32, other: entry.tid.0 as u32, score, place: *place, toll }
            }));
        }
        Ok(Sample { rows, pairs, wanted: size * k, k, miss })
    }

    /// How many candidates a row needs for its true neighbours to be among them. `None` if that is many.
    pub fn depth(&self) -> Option<usize> {
        (self.k..=2 * self.k + 16).find(|depth| self.lost(*depth) as f32 <= CODES_SHARE * self.allowed())
    }

    fn allowed(&self) -> f32 {
        self.miss * self.wanted as f32
    }

    /// The true neighbours that codes rank too low for `depth` candidates.
    fn lost(&self, depth: usize) -> usize {
        self.wanted - self.pairs.iter().filter(|pair| pair.place < depth).count()
    }

    /// The tolls of the pairs that `depth` candidates can hold, but that are yet to be found.
    fn missing(&self, depth: usize, is_found: impl Fn(u32, u32, f32) -> bool) -> Vec<f32> {
        let is_missing = |pair: &&Pair| pair.place < depth && !is_found(pair.row, pair.other, pair.score);
        self.pairs.iter().filter(is_missing).map(|pair| pair.toll).collect()
    }

    /// `is_found` is asked about a row, a true neighbour of it, and their score.
    pub fn recall(&self, depth: usize, is_found: impl Fn(u32, u32, f32) -> bool) -> f32 {
        1.0 - (self.lost(depth) + self.missing(depth, is_found).len()) as f32 / self.wanted as f32
    }

    /// The toll that leaves `times` the misses that are allowed, or `None` if there are no more than that.
    pub fn toll_to_go(
        &self,
        depth: usize,
        times: f32,
        is_found: impl Fn(u32, u32, f32) -> bool,
    ) -> Option<f32> {
        // The sample may have been lucky.
        let allowed = (times * (self.allowed() - 2.5 * self.allowed().sqrt())) as usize;
        let mut tolls = self.missing(depth, is_found);
        tolls.sort_unstable_by(f32::total_cmp);
        tolls.into_iter().nth_back(allowed.saturating_sub(self.lost(depth)))
    }

    /// The mean number of rows in the lists that a row takes by `toll`.
    pub fn rows_within(&self, sweeper: &Sweeper, toll: f32) -> f64 {
        let (sizes, mut total) = (&sweeper.sizes, 0.0);
        let some: Vec<Row> = self.rows.iter().take(100).collect();
        sweeper.router.for_rows(&some, |_, route| {
            total += stops(route, sizes, toll, 0).map(|(list, _)| sizes[list] as f64).sum::<f64>()
        });
        total / some.len() as f64
    }
}

/// For each of `rows`, which lie at `places`, the others that may be among its nearest `k`.
fn shortlist(sweeper: &Sweeper, rows: &Rows, places: &[usize], k: usize, job: &Job) -> Result<Shortlists> {
    let queries: Vec<Query> = rows.iter().map(|row| Query::for_linking(Space::Rotated, row)).collect();
    let everyone: Vec<u32> = (0..queries.len() as u32).collect();
    let shortlists = Shortlists::new(k, job.memory / 32, queries.iter().map(|_| f32::INFINITY));
    // These queries do not know their own codes' errors, which are about those of the rows near them.
    let caution = Caution::deviations(4.0, rows.width());
    let pieces = (0..sweeper.sizes.len()).flat_map(|list| sweeper.pieces(list).map(move |rows| (list, rows)));
    job.for_each(
        pieces.map(|(list, rows)| (list as u32, sweeper.run(rows))),
        |(list, run): (u32, Result<Run>)| {
            let (run, limit) = (run?, |query| shortlists.limit(query));
            let first = run.rows.start as usize;
            Targets::new(&run.into_rows(), false).compare(
                &queries,
                &everyone,
                caution,
                limit,
                |query, at, entry| {
                    let entry = Entry { tid: Tid((first + at) as u64), list, ..entry };
                    if first + at == places[query] {
                        Ok(limit(query))
                    } else {
                        shortlists.offer(query, entry)
                    }
                },
            )
        },
    )?;
    Ok(shortlists)
}

/// The first of `rows` lies in the list `home`, and the others in `ends`. For each other, the lesser of the
/// tolls at which it and the first reach each other's list.
fn mutual_tolls(sweeper: &Sweeper, rows: &[Row], home: usize, ends: &[usize]) -> Vec<f32> {
    let (sizes, mut tolls) = (&sweeper.sizes, vec![f32::INFINITY; ends.len()]);
    sweeper.router.for_rows(rows, |at, route| {
        let Some(other) = at.checked_sub(1) else {
            for (list, toll) in stops(route, sizes, f32::INFINITY, 0) {
                tolls
                    .iter_mut()
                    .zip(ends)
                    .filter(|(_, end)| **end == list)
                    .for_each(|(known, _)| *known = toll);
                if tolls.iter().all(|toll| toll.is_finite()) {
                    break;
                }
            }
            return;
        };
        let back = stops(route, sizes, tolls[other], 0).find(|stop| stop.0 == home);
        tolls[other] = back.map_or(tolls[other], |stop| stop.1);
    });
    tolls
}
