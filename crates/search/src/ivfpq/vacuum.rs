//! Keeps the lists in shape: packs tails, splits and merges lists, and trains anew as the table changes.
//!
//! Each step copies some lists to new pages and then replaces the root page, so a crash or a cancel loses
//! one step at most. Inserts wait only while the last few rows that they added are carried over.
//!
//! A compact index packs a list by copying its codes, and reads the table in order to cluster or calibrate.

use super::Model;
use super::build::{self, Clusters, ListWriter, MAX_LIST_BYTES, MIN_ROWS_TO_TRAIN};
use super::calibration::Records;
use super::directory::{Directory, Lists};
use super::favour::Traffic;
use super::list::{Census, List};
use super::originals::Recoder;
use super::quantizer::Encoder;
use crate::codec::Codec;
use crate::error::push;
use crate::index::Options;
use crate::job::Job;
use crate::query::Scored;
use crate::rows::{Row, Rows};
use crate::spool::Spool;
use crate::store::chain::Mark;
use crate::store::{Store, Writers, allocator, fixed};
use crate::{Result, Tid, TidSet, kmeans};
use vector_ann_kernels::int8;

/// The most that one step clusters, and that one step packs. Small steps let the next one reuse the pages.
const CLUSTER_STEP_BYTES: usize = 1 << 30;
const PACK_STEP_BYTES: usize = 32 << 20;
/// A compact index packs in at least this many steps, since the last one's old pages stay in the file.
const COMPACT_STEPS: usize = 24;
/// A list is packed once this share of it is dead or unpacked.
const UNTIDY_SHARE: f32 = 0.1;
/// A list this many times the mean size is split, and one this many times smaller than it was is merged.
const IMBALANCE: usize = 4;
/// How many of its neighbours such a list is clustered with.
const NEIGHBOURS: usize = 4;
/// Inserts are held up once no more than this many rows arrived during a round of carrying over.
const FEW_ROWS: usize = 64;

pub fn maintain(recoder: Recoder, options: &Options) -> Result<()> {
    Upkeep::new(recoder, options)?.tidy(UNTIDY_SHARE)
}

/// Gives records to the `share` of a compact index's rows that `traffic` makes likeliest to be read, and takes
/// them from the others. Returns how many rows have them.
pub fn favour(recoder: Recoder, options: &Options, traffic: &Traffic, share: f64) -> Result<usize> {
    let (Recoder { store, codec, .. }, mut upkeep) = (recoder, Upkeep::new(recoder, options)?);
    upkeep.tidy(0.0)?;
    let rows: usize = upkeep.census.iter().map(|list| list.packed).sum();
    let mut chosen =
        traffic.likeliest(store, codec, &upkeep.directory, (share * rows as f64).round() as usize)?;
    for list in upkeep.directory.lists() {
        if chosen[&list.tag()].iter().copied().eq(0..list.fine) {
            chosen.remove(&list.tag());
        }
    }
    while let Some(group) = upkeep.step_to_pack(|at| chosen.contains_key(&upkeep.directory.list(at).tag())) {
        let favoured = upkeep.tids_in(&group, |list, row| chosen[&list.tag()].binary_search(&row).is_ok())?;
        upkeep.pack(&group, favoured)?;
    }
    Ok(upkeep.directory.lists().map(|list| list.fine).sum())
}

struct Upkeep<'a> {
    store: &'a dyn Store,
    codec: &'a Codec,
    job: &'a Job<'a>,
    recoder: Recoder<'a>,
    options: &'a Options,
    /// The version in force, and the model of the next.
    directory: Directory,
    model: Model,
    lists: Lists,
    /// Of each list, when this VACUUM began or wrote it, so that inserts cannot keep it going.
    census: Vec<Census>,
}

impl<'a> Upkeep<'a> {
    fn new(recoder: Recoder<'a>, options: &'a Options) -> Result<Upkeep<'a>> {
        let Recoder { store, codec, job, .. } = recoder;
        let directory = Directory::read(store, codec)?;
        let census = directory.lists().map(|list| list.census(store)).collect::<Result<_>>()?;
        let (lists, model) = (directory.contents(store)?, directory.model.clone());
        Ok(Upkeep { store, codec, job, recoder, options, model, directory, lists, census })
    }

    /// Packs the lists of which more than `untidy_share` is dead or unpacked.
    fn tidy(&mut self, untidy_share: f32) -> Result<()> {
        let (rows, has_record) = (self.mark_outdated(), |list: List, row| row < list.fine);
        while let Some(group) = self.outdated_group() {
            self.cluster(&group, self.tids_in(&group, has_record)?, rows)?;
        }
        let is_untidy =
            |list: &Census| (list.dead + list.unpacked) as f32 > untidy_share * list.packed as f32;
        while let Some(group) = self.step_to_pack(|at| is_untidy(&self.census[at])) {
            self.pack(&group, self.tids_in(&group, has_record)?)?;
        }
        if self.model.moved_rows > rows as u64 / 10 {
            self.directory = self.calibrated(self.directory.clone())?;
            self.model = self.directory.model.clone();
            self.store.put_value(fixed::ROOT, &self.model);
        }
        Ok(())
    }

    fn calibrated(&self, directory: Directory) -> Result<Directory> {
        let records: Records = &|keep, visit| {
            for list in directory.lists() {
                list.read_live(
                    self.store,
                    |record| if keep(Tid::read(record)) { visit(record) } else { Ok(()) },
                )?;
            }
            self.recoder.read(directory.lists(), keep, visit)
        };
        let (mut calibrated, records) = (directory.clone(), self.options.is_compact.then_some(records));
        build::calibrate(self.store, self.codec, &mut calibrated, records, self.job)?;
        Ok(calibrated)
    }

    /// In a compact index, the packed rows of `group` that `is_favoured` picks by their list and their number.
    fn tids_in(&self, group: &[usize], is_favoured: impl Fn(List, usize) -> bool) -> Result<Option<TidSet>> {
        if !self.options.is_compact {
            return Ok(None);
        }
        let mut tids = Vec::new();
        for list in group.iter().map(|at| self.directory.list(*at)) {
            let rows = list.read_tids(self.store)?.into_iter().enumerate();
            rows.filter(|(row, tid)| *tid != Tid::DEAD && is_favoured(list, *row))
                .try_for_each(|(_, tid)| push(&mut tids, tid))?;
        }
        tids.sort_unstable();
        TidSet::new(tids).map(Some)
    }

    /// Decides which lists to cluster anew, and returns the number of rows.
    fn mark_outdated(&mut self) -> usize {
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
            let mean = rows / build::list_count(rows, self.options);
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

    fn step_to_pack(&self, is_due: impl Fn(usize) -> bool) -> Option<Vec<usize>> {
        let all = self.census.iter().map(Census::live).sum::<usize>() * self.codec.stride();
        let bytes = if self.options.is_compact { (all / COMPACT_STEPS).max(1 << 20) } else { usize::MAX };
        self.step_of((0..self.census.len()).filter(|at| is_due(*at)), bytes.min(PACK_STEP_BYTES))
    }

    fn cluster(&mut self, group: &[usize], favoured: Option<TidSet>, all_rows: usize) -> Result<()> {
        let (store, codec, job, options) = (self.store, self.codec, self.job, self.options);
        let lists = || group.iter().map(|at| self.directory.list(*at));
        let mut rows = Spool::new(job.host, codec.stride(), job.memory / 2);
        let marks =
            lists().map(|list| list.read_live(store, |record| rows.extend(record))).collect::<Result<_>>()?;
        self.recoder.read(lists(), &|_| true, &mut |record| rows.extend(record))?;
        let share = rows.len() as f64 / all_rows.max(1) as f64;
        let count = (build::list_count(all_rows, options) as f64 * share.min(1.0)).round().max(1.0) as usize;
        let clusters = Clusters::find(codec, &rows, count, job)?;
        let encoder = if group.len() == self.census.len() {
            // The old tolls mean nothing for the new lists; searches are exact until there are new ones.
            self.model.calibration = None;
            clusters.train_encoder(store, codec, all_rows, options, job)?
        } else {
            Encoder::load(store, &self.model.quantizer, codec.width())?
        };
        self.model.moved_rows += rows.len() as u64;
        let fresh = clusters.write(ListWriter::new(store, codec, &encoder, favoured.as_ref(), job), rows)?.0;
        self.model.quantizer = encoder.quantizer;
        self.replace(group, marks, fresh)
    }

    fn pack(&mut self, group: &[usize], favoured: Option<TidSet>) -> Result<()> {
        let encoder = Encoder::load(self.store, &self.model.quantizer, self.codec.width())?;
        let mut writer = ListWriter::new(self.store, self.codec, &encoder, favoured.as_ref(), self.job);
        let is_favoured = |tid| favoured.as_ref().is_some_and(|favoured| favoured.position(tid).is_some());
        let mut marks = Vec::new();
        for at in group {
            let (list, census) = (self.directory.list(*at), &self.census[*at]);
            // The writer needs the store, so it cannot be called while a page is being read.
            let mut rows = Spool::new(self.job.host, self.codec.stride(), 2 * MAX_LIST_BYTES);
            marks.push(list.read_live(self.store, |record| rows.extend(record))?);
            self.recoder.read([list].into_iter(), &is_favoured, &mut |record| rows.extend(record))?;
            let coarse = list.coarse(self.store, &encoder.quantizer, |tid| !is_favoured(tid))?;
            writer.start(self.lists.centroids.records(*at..at + 1), coarse)?;
            rows.ranges(MAX_LIST_BYTES / 8).try_for_each(|range| writer.extend(&rows.read(range)?))?;
            self.model.added_rows += census.unpacked as u64;
            // Calibrating reads a compact index's whole table, so only the rows that came or went count there.
            let moved = if favoured.is_some() { census.unpacked + census.dead } else { rows.len() };
            self.model.moved_rows += moved as u64;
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
            self.census.push(Census { packed: entry.packed as usize, unpacked: 0, dead: 0, tail_pages: 0 });
        }
        let mut directory = Directory::write(store, codec, self.model.clone(), &lists)?;
        if directory.model.calibration.is_none() {
            directory = self.calibrated(directory)?;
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
        let old_axes = self.directory.model.quantizer.axes;
        freed.extend(
            old_axes.filter(|_| old_axes != directory.model.quantizer.axes).map(|axes| axes.blocks()),
        );
        for (list, _) in old {
            freed.extend(list.blocks(store)?);
        }
        (self.model, self.directory, self.lists) = (directory.model.clone(), directory, lists);
        allocator::free(store, freed)
    }
}
