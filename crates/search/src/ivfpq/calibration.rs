//! How much effort reaches a recall, measured on the index's own rows.
//!
//! Rows that training never saw serve as queries, and a true neighbour's toll is that of its list.

use super::directory::Directory;
use super::route::Route;
pub use crate::calibration::toll_missing;
use crate::calibration::{RANKS, Tolls, Trial};
use crate::codec::{Codec, Metric};
use crate::job::{Job, Phase};
use crate::rows::Rows;
use crate::shortlist::Entry;
use crate::store::Store;
use crate::{Result, Tid};
use serde::{Deserialize, Serialize};
use vector_ann_kernels::rotation::mix;

/// The share of the allowed misses that unread lists may cause; the rest is for the product codes.
pub const LIST_MISS_SHARE: f32 = 0.85;

/// One row in 16 is kept out of training, so that it can stand in for an unseen query.
pub fn is_held_out(tid: Tid) -> bool {
    mix(0, tid.0).is_multiple_of(16)
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Calibration {
    tolls: Tolls,
    /// The mean of [`Route::nearest`]. Queries that differ in it are not like the rows.
    pub typical_nearest: f32,
}

impl Calibration {
    /// The toll up to which lists hold all but the share `miss` of a query's nearest `rank` rows.
    pub fn budget(&self, rank: f32, miss: f32) -> f32 {
        self.tolls.budget(rank, miss)
    }

    /// The share of a query's nearest `rank` rows that lie beyond `budget`.
    pub fn miss(&self, rank: f32, budget: f32) -> f32 {
        let misses =
            std::iter::successors(Some(1e-4), |miss| Some(miss * 1.05)).take_while(|miss| *miss < 0.5);
        misses.into_iter().find(|miss| self.budget(rank, *miss) <= budget).unwrap_or(0.5)
    }

    pub fn measure(
        store: &dyn Store,
        codec: &Codec,
        directory: &Directory,
        job: &Job,
    ) -> Result<Option<Calibration>> {
        let trial = Trial::new(codec, held_out_rows(store, codec, directory, Trial::size(codec, job))?);
        if trial.queries.is_empty() {
            return Ok(None);
        }
        let read = |submit: &mut dyn FnMut((u32, Rows))| {
            directory.lists().enumerate().try_for_each(|(at, list)| {
                job.host.progress(Phase::Calibrating, at, directory.len());
                list.rows(store, false, |_| true, &mut |rows| submit((at as u32, rows)))
            })
        };
        job.feed(read, |(list, rows)| trial.compare(list, &rows))?;

        let router = directory.router(store, codec.metric == Metric::Ip)?;
        let everyone: Vec<u32> = (0..trial.queries.len() as u32).collect();
        let routed = job
            .map(everyone.chunks(24), |some| {
                let mut routed = Vec::new();
                router.for_each(&trial.queries, some, |at, mut route| {
                    routed.push((
                        tolls_of(&trial.nearest(at), &mut route, directory.len(), directory.sizes()),
                        route.nearest(),
                    ));
                });
                Ok(routed)
            })?
            .concat();
        let typical_nearest =
            routed.iter().filter_map(|(_, nearest)| *nearest).sum::<f32>() / routed.len() as f32;
        let of_nearest =
            |rank| routed.iter().flat_map(|(tolls, _)| tolls.iter().take(rank as usize)).copied().collect();
        Ok(Some(Calibration { tolls: Tolls::of(RANKS.map(of_nearest)).rising(), typical_nearest }))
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

/// About `count` rows from all over the index.
fn held_out_rows(store: &dyn Store, codec: &Codec, directory: &Directory, count: usize) -> Result<Rows> {
    let rows: usize = directory.lists().map(|list| list.entry.packed as usize).sum();
    let (mut sample, one_in) = (Rows::new(codec.width()), (rows / 16).div_ceil(count).max(1) as u64);
    let is_chosen = |tid| tid != Tid::DEAD && is_held_out(tid) && mix(1, tid.0).is_multiple_of(one_in);
    for list in directory.lists() {
        list.read_packed(store, &mut |records| {
            let mut chosen =
                records.chunks_exact(codec.stride()).filter(|record| is_chosen(Tid::read(record)));
            chosen.try_for_each(|record| sample.extend(record))
        })?;
    }
    Ok(sample)
}
