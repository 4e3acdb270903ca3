//! How much effort reaches a recall, measured on the index's own rows.
//!
//! Rows that training never saw serve as queries. Their true neighbours come from comparing them with every
//! row, and the toll of each neighbour's list says how much effort would have found it.

use super::directory::{Directory, Route};
use crate::codec::Codec;
use crate::job::{Job, Phase};
use crate::query::{Caution, Query};
use crate::rows::Row;
use crate::shortlist::{Entry, Shortlists, Targets};
use crate::store::Store;
use crate::{Result, Tid};
use serde::{Deserialize, Serialize};
use vector_ann_kernels::rotation::mix;

const QUERIES: usize = 1000;
const RANKS: [f32; 5] = [1.0, 4.0, 16.0, 64.0, 256.0];
/// Shares of the true neighbours that go unfound.
const MISSES: [f32; 10] = [0.5, 0.3, 0.15, 0.08, 0.04, 0.02, 0.01, 0.005, 0.002, 0.001];

/// One row in 16 is kept out of training, so that it can stand in for an unseen query.
pub fn is_held_out(tid: Tid) -> bool {
    mix(0, tid.0).is_multiple_of(16)
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Calibration {
    /// The logarithm of one more than the toll, for each of `RANKS` and `MISSES`.
    tolls: [[f32; MISSES.len()]; RANKS.len()],
    /// The mean of [`Route::nearest`]. Queries that differ in it are not like the rows.
    pub typical_nearest: f32,
}

impl Calibration {
    /// The toll up to which lists hold all but the share `miss` of a query's nearest `rank` rows.
    pub fn budget(&self, rank: f32, miss: f32) -> f32 {
        let by_rank =
            self.tolls.map(|tolls| interpolate(&MISSES.map(|miss| -miss.ln()), &tolls, -miss.ln(), 0.5));
        interpolate(&RANKS.map(f32::ln), &by_rank, rank.ln(), 0.6).exp_m1()
    }

    pub fn measure(
        store: &dyn Store,
        codec: &Codec,
        directory: &Directory,
        job: &Job,
    ) -> Result<Option<Calibration>> {
        let depth = RANKS[RANKS.len() - 1] as usize;
        let query_bytes = Shortlists::bytes_per_query(depth) + 5 * codec.width();
        let queries =
            held_out_queries(store, codec, directory, (job.memory / 2 / query_bytes).clamp(200, QUERIES))?;
        if queries.is_empty() {
            return Ok(None);
        }
        let (queries, twins): (Vec<Query>, Vec<f32>) = queries.into_iter().unzip();
        let everyone: Vec<u32> = (0..queries.len() as u32).collect();
        let nearest = Shortlists::new(depth, everyone.iter().map(|_| f32::INFINITY));
        let read = |submit: &mut dyn FnMut((u32, Targets))| {
            directory.lists().enumerate().try_for_each(|(at, list)| {
                job.host.progress(Phase::Calibrating, at, directory.len());
                list.read_targets(store, codec, |_| true, &mut |targets| submit((at as u32, targets)))
            })
        };
        job.feed(read, |(list, targets)| {
            let limit = |query| nearest.limit(query);
            targets.compare(&queries, &everyone, Caution::NONE, limit, |query, row, entry| {
                // The row itself and its copies, which have its very norm, would be found too easily.
                if targets.blur(row).norm_squared == twins[query] {
                    return Ok(nearest.limit(query));
                }
                nearest.offer(query, Entry { list, ..entry }.taken_as_exact())
            })
        })?;

        let panel = directory.panel(store)?;
        let routed = job.map(queries.iter().enumerate(), |(at, query)| {
            let mut route = directory.route_in(&panel, query);
            Ok((
                tolls_of(&nearest.entries(at), &mut route, directory.len(), directory.sizes()),
                route.nearest(),
            ))
        })?;
        let typical_nearest =
            routed.iter().filter_map(|(_, nearest)| *nearest).sum::<f32>() / routed.len() as f32;
        let mut tolls = RANKS.map(|rank| {
            let mut tolls: Vec<f32> =
                routed.iter().flat_map(|(tolls, _)| tolls.iter().take(rank as usize)).copied().collect();
            tolls.sort_unstable_by(f32::total_cmp);
            MISSES.map(|miss| toll_missing(&tolls, miss).ln_1p())
        });
        for rank in 1..RANKS.len() {
            tolls[rank] = std::array::from_fn(|miss| tolls[rank][miss].max(tolls[rank - 1][miss]));
        }
        Ok(Some(Calibration { tolls, typical_nearest }))
    }
}

/// The toll of each entry's list.
pub fn tolls_of(
    entries: &[Entry],
    route: &mut Route,
    lists: usize,
    sizes: impl Fn(usize) -> u32,
) -> Vec<f32> {
    let mut tolls = vec![None; lists];
    let mut toll_of = |entry: &Entry| loop {
        if let Some(toll) = tolls[entry.list as usize] {
            return toll;
        }
        let Some(stop) = route.next(&sizes) else { return f32::MAX };
        tolls[stop.list] = Some(stop.toll.min(f32::MAX));
    };
    entries.iter().map(&mut toll_of).collect()
}

/// The least of `sorted` tolls that no more than the share `miss` of them exceed.
pub fn toll_missing(sorted: &[f32], miss: f32) -> f32 {
    sorted.iter().nth_back((sorted.len() as f32 * miss) as usize).copied().unwrap_or(0.0)
}

/// Reads `ys` at `x`, going on at `slope` past the last of `xs`.
fn interpolate(xs: &[f32], ys: &[f32], x: f32, slope: f32) -> f32 {
    match xs.iter().position(|known| x < *known) {
        Some(0) => ys[0],
        Some(at) => ys[at - 1] + (ys[at] - ys[at - 1]) * (x - xs[at - 1]) / (xs[at] - xs[at - 1]),
        None => ys[ys.len() - 1] + slope * (x - xs[xs.len() - 1]),
    }
}

/// About `count` queries from all over the index, each with its row's squared norm.
fn held_out_queries(
    store: &dyn Store,
    codec: &Codec,
    directory: &Directory,
    count: usize,
) -> Result<Vec<(Query, f32)>> {
    let rows: usize = directory.lists().map(|list| list.entry.packed as usize).sum();
    let (origin, one_in) = (codec.origin(), (rows / 16).div_ceil(count).max(1) as u64);
    let mut queries = Vec::new();
    for list in directory.lists() {
        list.read_packed(store, &mut |records| {
            let chosen = |row: &Row| is_held_out(row.tid) && mix(1, row.tid.0).is_multiple_of(one_in);
            let query = |row| (Query::of_row(codec.metric, origin.as_deref(), row), row.norm_squared);
            queries.extend(Row::live(records, codec.stride()).filter(chosen).map(query));
            Ok(())
        })?;
    }
    Ok(queries)
}
