//! How much effort reaches a recall, measured on the index's own rows.
//!
//! Rows that training never saw serve as queries, and a true neighbour's toll is that of its list.

use super::directory::Directory;
use super::route::Route;
pub use crate::calibration::toll_missing;
use crate::calibration::{RANKS, Tolls, Trial};
use crate::codec::{Codec, Metric};
use crate::error::{filled, push};
use crate::job::{Job, Phase};
use crate::rows::Rows;
use crate::shortlist::Entry;
use crate::store::Store;
use crate::store::chain::Mark;
use crate::targets::Targets;
use crate::{Result, Tid, TidSet};
use serde::{Deserialize, Serialize};
use vector_ann_kernels::rotation::mix;

/// The share of the allowed misses that unread lists may cause; the rest is for the product codes.
pub const LIST_MISS_SHARE: f32 = 0.85;

/// One row in 16 is kept out of training, so that it can stand in for an unseen query.
pub fn is_held_out(tid: Tid) -> bool {
    mix(0, tid.0).is_multiple_of(16)
}

/// Shows its second argument the records of those of a compact index's rows that its first accepts, in any order.
pub type Records<'a> = &'a dyn Fn(&dyn Fn(Tid) -> bool, &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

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
        records: Option<Records>,
        job: &Job,
    ) -> Result<Option<Calibration>> {
        let trial =
            Trial::new(codec, held_out_rows(store, codec, directory, records, Trial::size(codec, job))?);
        if trial.queries.is_empty() {
            return Ok(None);
        }
        let read = |submit: &mut dyn FnMut((u32, Rows))| {
            let Some(records) = records else {
                return directory.lists().enumerate().try_for_each(|(at, list)| {
                    job.host.progress(Phase::Calibrating, at, directory.len());
                    list.rows(store, false, |_| true, &mut |rows| submit((at as u32, rows)))
                });
            };
            let (mut rows, mut done) = (Rows::new(codec.width()), 0);
            records(&|_| true, &mut |records| {
                if rows.len() >= Targets::capacity(codec.width()) {
                    done += rows.len();
                    job.host.progress(Phase::Calibrating, done, directory.model.trained_rows as usize);
                    submit((0, std::mem::replace(&mut rows, Rows::new(codec.width()))));
                }
                rows.extend(records)
            })?;
            submit((0, rows));
            Ok(())
        };
        job.feed(read, |(list, rows)| trial.compare(list, &rows))?;
        let homes = records.map(|_| Homes::find(store, codec, directory, &trial)).transpose()?;
        let nearest = |query: usize| {
            let mut entries = trial.nearest(query);
            homes
                .iter()
                .for_each(|homes| entries.iter_mut().for_each(|entry| entry.list = homes.of(entry.tid)));
            entries
        };

        let router = directory.router(store, codec.metric == Metric::Ip)?;
        let everyone: Vec<u32> = (0..trial.queries.len() as u32).collect();
        let routed = job
            .map(everyone.chunks(24), |some| {
                let mut routed = Vec::new();
                router.for_each(&trial.queries, some, |at, mut route| {
                    routed.push((
                        tolls_of(&nearest(at), &mut route, directory.len(), directory.sizes()),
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

/// The lists of a trial's neighbours, where the rows did not come list by list.
struct Homes(TidSet, Vec<u32>);

impl Homes {
    fn find(store: &dyn Store, codec: &Codec, directory: &Directory, trial: &Trial) -> Result<Homes> {
        let mut tids = Vec::new();
        for query in 0..trial.queries.len() {
            trial.nearest(query).iter().try_for_each(|entry| push(&mut tids, entry.tid))?;
        }
        tids.sort_unstable();
        tids.dedup();
        let (mut lists, tids) = (filled(0, tids.len())?, TidSet::new(tids)?);
        for (at, list) in directory.lists().enumerate() {
            let mut note = |tid: Tid| tids.position(tid).into_iter().for_each(|row| lists[row] = at as u32);
            list.read_tids(store)?.into_iter().for_each(&mut note);
            list.tail().read(store, Mark::default(), &mut |records| {
                records.chunks_exact(codec.stride()).map(Tid::read).for_each(&mut note);
                Ok(())
            })?;
        }
        Ok(Homes(tids, lists))
    }

    fn of(&self, tid: Tid) -> u32 {
        self.0.position(tid).map_or(0, |row| self.1[row])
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
fn held_out_rows(
    store: &dyn Store,
    codec: &Codec,
    directory: &Directory,
    records: Option<Records>,
    count: usize,
) -> Result<Rows> {
    let rows: usize = directory.lists().map(|list| list.entry.packed as usize).sum();
    let (mut sample, one_in) = (Rows::new(codec.width()), (rows / 16).div_ceil(count).max(1) as u64);
    let is_chosen = |tid| tid != Tid::DEAD && is_held_out(tid) && mix(1, tid.0).is_multiple_of(one_in);
    if let Some(records) = records {
        let is_room = |sample: &Rows| sample.len() < 2 * count;
        records(&is_chosen, &mut |record| if is_room(&sample) { sample.extend(record) } else { Ok(()) })?;
        return Ok(sample);
    }
    for list in directory.lists() {
        list.read_packed(store, &mut |records| {
            let mut chosen =
                records.chunks_exact(codec.stride()).filter(|record| is_chosen(Tid::read(record)));
            chosen.try_for_each(|record| sample.extend(record))
        })?;
    }
    Ok(sample)
}
