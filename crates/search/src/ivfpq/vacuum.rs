//! Keeps the lists in shape: packs tails, splits and merges lists, and trains anew as the table changes.
//!
//! Each step copies some lists to new pages and then replaces the root page, so a crash or a cancel loses
//! one step at most. Inserts wait only while the last few rows that they added are carried over.

use super::Model;
use super::build::{self, Clusters, ListWriter, MAX_LIST_BYTES, MIN_ROWS_TO_TRAIN};
use super::directory::{Directory, Lists};
use super::list::{Census, List};
use crate::codec::Codec;
use crate::index::Options;
use crate::job::Job;
use crate::query::Scored;
use crate::rows::{Row, Rows};
use crate::spool::Spool;
use crate::store::chain::Mark;
use crate::store::{Store, Writers, allocator, fixed};
use crate::{Result, Tid, kmeans};
use vector_ann_kernels::int8;

/// The most that one step clusters, and that one step packs. Small steps let the next one reuse the pages.
const CLUSTER_STEP_BYTES: usize = 1 << 30;
const PACK_STEP_BYTES: usize = 32 << 20;
/// A list is packed once this share of it is dead or unpacked.
const UNTIDY_SHARE: f32 = 0.1;
/// A list this many times the mean size is split, and one this many times smaller than it was is merged.
const IMBALANCE: usize = 4;
/// How many of its neighbours such a list is clustered with.
const NEIGHBOURS: usize = 4;
/// Inserts are held up once no more than this many rows arrived during a round of carrying over.
const FEW_ROWS: usize = 64;

pub fn maintain(store: &dyn Store, codec: &Codec, options: &Options, job: &Job) -> Result<()> {
    let directory = Directory::read(store, codec)?;
    let census: Vec<Census> = directory.lists().map(|list| list.census(store)).collect::<Result<_>>()?;
    let lists = directory.contents(store)?;
    let mut upkeep = Upkeep { store, codec, job, model: directory.model.clone(), directory, lists, census };
    let rows = upkeep.mark_outdated(options);
    while let Some(group) = upkeep.outdated_group() {
        upkeep.cluster(&group, rows, options)?;
    }
    while let Some(group) = upkeep.untidy_group() {
        upkeep.pack(&group)?;
    }
    if upkeep.model.moved_rows > rows as u64 / 10 {
        build::calibrate(store, codec, &mut upkeep.directory, job)?;
        store.put_value(fixed::ROOT, &upkeep.directory.model);
    }
    Ok(())
}

struct Upkeep<'a> {
    store: &'a dyn Store,
    codec: &'a Codec,
    job: &'a Job<'a>,
    /// The version in force, and the model of the next.
    directory: Directory,
    model: Model,
    lists: Lists,
    /// Of each list, when this VACUUM began or wrote it, so that inserts cannot keep it going.
    census: Vec<Census>,
}

impl Upkeep<'_> {
    /// Decides which lists to cluster anew, and returns the number of rows.
    fn mark_outdated(&mut self, options: &Options) -> usize {
        let rows: usize = self.census.iter().map(Census::live).sum();
        let added =
            self.model.added_rows as usize + self.census.iter().map(|list| list.unpacked).sum::<usize>();
        let trained = self.model.trained_rows as usize;
        let all = match trained {
            ..MIN_ROWS_TO_TRAIN => rows >= MIN_ROWS_TO_TRAIN,
            _ => added > trained || rows < trained / IMBALANCE,
        };
        if all {
            self.lists.entries.iter_mut().for_each(|entry| entry.outdated = 1);
            (self.model.trained_rows, self.model.added_rows) = (rows as u64, 0);
        } else if trained >= MIN_ROWS_TO_TRAIN {
            let mean = rows / build::list_count(rows, options);
            for (at, list) in self.census.iter().enumerate() {
                // Data may be lopsided by nature, so only a list that has changed is out of shape.
                let overgrown = list.live() > IMBALANCE * mean && list.unpacked > list.packed / IMBALANCE;
                if overgrown || list.live() < list.packed.min(mean) / IMBALANCE {
                    for near in self.by_distance(at).into_iter().take(1 + NEIGHBOURS) {
                        self.lists.entries[near].outdated = 1;
                    }
                }
            }
        }
        rows
    }

    fn by_distance(&self, from: usize) -> Vec<usize> {
        self.job.host.poll();
        let from = self.lists.centroids.get(from).decode();
        let distance =
            |(at, other): (usize, Row)| Scored::new(int8::l2_squared(&from, other.code, other.scale), at);
        let mut lists: Vec<_> = self.lists.centroids.iter().enumerate().map(distance).collect();
        lists.sort_unstable();
        lists.into_iter().map(|list| list.1).collect()
    }

    /// The first of `lists`, and as many more as make `bytes`.
    fn step_of(&self, lists: impl Iterator<Item = usize>, bytes: usize) -> Option<Vec<usize>> {
        let mut rows = 0;
        let fits = |at: &usize| {
            let before = rows;
            rows += self.census[*at].live();
            before * self.codec.stride() < bytes
        };
        Some(lists.take_while(fits).collect::<Vec<_>>()).filter(|group| !group.is_empty())
    }

    fn outdated_group(&self) -> Option<Vec<usize>> {
        let is_outdated = |at: &usize| self.lists.entries[*at].outdated != 0;
        let first = (0..self.census.len()).find(is_outdated)?;
        self.step_of(self.by_distance(first).into_iter().filter(is_outdated), CLUSTER_STEP_BYTES)
    }

    fn untidy_group(&self) -> Option<Vec<usize>> {
        let is_untidy =
            |list: &Census| (list.dead + list.unpacked) as f32 > UNTIDY_SHARE * list.packed as f32;
        self.step_of((0..self.census.len()).filter(|at| is_untidy(&self.census[*at])), PACK_STEP_BYTES)
    }

    fn cluster(&mut self, group: &[usize], all_rows: usize, options: &Options) -> Result<()> {
        let (store, codec, job) = (self.store, self.codec, self.job);
        let mut rows = Spool::new(job.host, codec.stride(), job.memory / 2);
        let read = |at: &usize| self.directory.list(*at).read_live(store, |record| rows.extend(record));
        let marks = group.iter().map(read).collect::<Result<_>>()?;
        let share = rows.len() as f64 / all_rows.max(1) as f64;
        let count = (build::list_count(all_rows, options) as f64 * share.min(1.0)).round().max(1.0) as usize;
        let clusters = Clusters::find(codec, &rows, count, job)?;
        if group.len() == self.census.len() {
            self.model.quantizer = clusters.train_quantizer(options, job)?;
            // The old tolls mean nothing for the new lists; searches are exact until there are new ones.
            self.model.calibration = None;
        }
        let fresh = clusters.write(store, codec, &self.model.quantizer, rows, job)?;
        self.replace(group, marks, fresh)
    }

    fn pack(&mut self, group: &[usize]) -> Result<()> {
        let mut writer = ListWriter::new(self.store, self.codec, &self.model.quantizer, self.job);
        let mut marks = Vec::new();
        for at in group {
            // The writer needs the store, so it cannot be called while a page is being read.
            let mut rows = Spool::new(self.job.host, self.codec.stride(), 2 * MAX_LIST_BYTES);
            marks.push(self.directory.list(*at).read_live(self.store, |record| rows.extend(record))?);
            writer.start(self.lists.centroids.records(*at..at + 1))?;
            rows.ranges(MAX_LIST_BYTES / 8).try_for_each(|range| writer.extend(&rows.read(range)?))?;
            self.model.added_rows += self.census[*at].unpacked as u64;
        }
        let fresh = writer.finish()?;
        self.replace(group, marks, fresh)
    }

    /// Puts `fresh` in the place of the lists of `group`, whose tails had been read up to `marks`.
    fn replace(&mut self, group: &[usize], marks: Vec<Mark>, fresh: Lists) -> Result<()> {
        let (store, codec) = (self.store, self.codec);
        let mut old: Vec<(List, Mark)> = group.iter().map(|at| self.directory.list(*at)).zip(marks).collect();
        let mut kept = vec![true; self.census.len()];
        group.iter().for_each(|at| kept[*at] = false);
        let mut lists = Lists::new(codec.width());
        for at in (0..kept.len()).filter(|at| kept[*at]) {
            lists.push(self.lists.centroids.records(at..at + 1), self.lists.entries[at])?;
        }
        let (first_fresh, mut kept) = (lists.entries.len(), kept.into_iter());
        self.census.retain(|_| kept.next().unwrap_or(true));
        for (at, entry) in fresh.entries.iter().enumerate() {
            lists.push(fresh.centroids.records(at..at + 1), *entry)?;
            self.model.moved_rows += entry.packed as u64;
            self.census.push(Census { packed: entry.packed as usize, unpacked: 0, dead: 0, tail_pages: 0 });
        }
        let mut directory = Directory::write(store, codec, self.model.clone(), &lists)?;
        if directory.model.calibration.is_none() {
            build::calibrate(store, codec, &mut directory, self.job)?;
        }

        let centroids = fresh.centroids.panel();
        let mut carry_over = || -> Result<usize> {
            let mut late = Rows::new(codec.width());
            for (list, mark) in &mut old {
                *mark = list.tail().read(store, *mark, &mut |records| late.extend(records))?;
            }
            let homes = kmeans::assign(late.bytes(), late.stride(), &centroids, self.job)?;
            for (record, home) in late.bytes().chunks_exact(late.stride()).zip(homes) {
                if Tid::read(record) != Tid::DEAD {
                    directory.list(first_fresh + home as usize).tail().append(store, record)?;
                }
            }
            Ok(late.len())
        };
        let mut behind = usize::MAX;
        loop {
            let late = carry_over()?;
            if late <= FEW_ROWS || late >= std::mem::replace(&mut behind, late) {
                break;
            }
        }
        {
            let _no_inserts = store.writers(Writers::Exclusive);
            carry_over()?;
            store.put_value(fixed::ROOT, &directory.model);
        }

        let mut freed = vec![self.directory.model.directory.blocks()];
        for (list, _) in old {
            freed.extend(list.blocks(store)?);
        }
        (self.model, self.directory, self.lists) = (directory.model.clone(), directory, lists);
        allocator::free(store, freed)
    }
}
