//! What inserts and VACUUM do to segments: pack the tail, remove dead rows, and merge.

use super::directory::{Directory, Tail};
use super::pack::{Packer, most_bytes};
use super::segment::{MOST_ROWS, Segment};
use crate::codec::Metric;
use crate::job::Job;
use crate::store::records::Reaper;
use crate::store::{Block, NO_BLOCK, Store, Writers};
use crate::{Error, Result, Tid};
use std::ops::Range;

/// Every search reads all of the tail.
const MOST_TAIL_PAGES: usize = 16;
/// An insert merges no more records than this, since the other inserts wait for it.
const MOST_BYTES_IN_INSERT: usize = 12 << 20;
/// VACUUM rewrites a segment in which more than one row in this many is dead.
const DEAD_SHARE: u32 = 5;

fn merged(store: &dyn Store, metric: Metric, segments: &[Segment], job: &Job) -> Result<Vec<Segment>> {
    let mut packer = Packer::new(store, metric, job);
    segments.iter().try_for_each(|segment| segment.for_each_record(store, |record| packer.add(record)))?;
    packer.finish()
}

fn pages(segments: &[Segment]) -> Vec<Range<Block>> {
    segments.iter().map(|segment| segment.extent.blocks()).collect()
}

/// Moves the tail's rows to a segment, and returns the pages that this leaves over.
fn pack_tail(store: &dyn Store, metric: Metric, directory: &mut Directory) -> Result<Vec<Range<Block>>> {
    let job = Job::small();
    let mut packer = Packer::new(store, metric, &job);
    directory.tail.for_each_record(store, |record| packer.add(record))?;
    directory.segments.extend(packer.finish()?);
    std::mem::replace(&mut directory.tail, Tail::create(store)?).pages(store)
}

/// Packs a long tail, and merges the newest segments once there are about four of a size.
pub fn after_insert(store: &dyn Store, metric: Metric) -> Result<()> {
    let is_due = || Ok(Tail::current(store)?.pages(store)?.len() > MOST_TAIL_PAGES + 1);
    // Another insert may be replacing the tail.
    if matches!(is_due(), Ok(false) | Err(Error::Reused(_))) {
        return Ok(());
    }
    let _alone = store.writers(Writers::Exclusive);
    if !is_due()? {
        return Ok(());
    }
    let mut directory = Directory::read(store)?;
    let obsolete = pack_tail(store, metric, &mut directory)?;
    directory.publish(store, obsolete)?;

    let (mut newer, mut first) = (0, None);
    for (at, segment) in directory.segments.iter().enumerate().skip(directory.frozen).rev() {
        if newer + segment.live_bytes() > MOST_BYTES_IN_INSERT || segment.live() > MOST_ROWS / 2 {
            break;
        }
        first = if 2 * newer >= 5 * segment.live_bytes() { Some(at) } else { first };
        newer += segment.live_bytes();
    }
    let Some(first) = first else { return Ok(()) };
    let old = directory.segments.split_off(first);
    directory.segments.extend(merged(store, metric, &old, &Job::small())?);
    directory.publish(store, pages(&old))
}

/// Puts every row so far in a segment that inserts leave alone, and returns those segments.
fn freeze(store: &dyn Store, metric: Metric) -> Result<Vec<Segment>> {
    let _alone = store.writers(Writers::Exclusive);
    let mut directory = Directory::read(store)?;
    let has_tail = directory.tail.chain().top(store)? != NO_BLOCK;
    let obsolete = if has_tail { pack_tail(store, metric, &mut directory)? } else { Vec::new() };
    if directory.frozen < directory.segments.len() {
        directory.frozen = directory.segments.len();
        directory.publish(store, obsolete)?;
    }
    Ok(directory.segments)
}

/// Exchanges frozen segments for others, and frees `obsolete`.
fn replace(store: &dyn Store, old: &[Segment], new: Vec<Segment>, obsolete: Vec<Range<Block>>) -> Result<()> {
    let _alone = store.writers(Writers::Exclusive);
    let mut directory = Directory::read(store)?;
    let newer = directory.segments.split_off(directory.frozen);
    directory.segments.retain(|segment| old.iter().all(|old| old.extent != segment.extent));
    directory.segments.extend(new);
    directory.frozen = directory.segments.len();
    directory.segments.extend(newer);
    directory.publish(store, obsolete)
}

pub fn delete(store: &dyn Store, metric: Metric, reaper: &mut Reaper) -> Result<()> {
    let mut changed = Vec::new();
    for segment in freeze(store, metric)? {
        let (mut offset, mut dead, mut doomed) = (0, 0, Vec::new());
        segment.for_each_record(store, |record| {
            match Tid::read(record) {
                Tid::DEAD => dead += 1,
                tid if (reaper.is_dead)(tid) => doomed.push(segment.extent.locate(offset)),
                _ => reaper.tally.live += 1,
            }
            offset += record.len();
            Ok(())
        })?;
        for same in doomed.chunk_by(|a, b| a.0 == b.0) {
            store.update(same[0].0, segment.extent.tag, |page| {
                same.iter().for_each(|(_, at)| page.body[*at..][..Tid::BYTES].fill(0));
                Some(())
            })?;
        }
        reaper.tally.removed += doomed.len();
        let dead = segment.rows.min(dead + doomed.len() as u32);
        changed.extend((dead != segment.dead).then_some(Segment { dead, ..segment }));
    }
    if changed.is_empty() { Ok(()) } else { replace(store, &changed, changed.clone(), Vec::new()) }
}

/// Rewrites the segments that are small or have many dead rows, about one full segment at a time.
pub fn in_vacuum(store: &dyn Store, metric: Metric, job: &Job) -> Result<()> {
    let is_stale = |segment: &Segment| segment.dead > segment.rows / DEAD_SHARE;
    let fullness = |segment: &Segment| {
        (segment.live() as f32 / MOST_ROWS as f32).max(segment.live_bytes() as f32 / most_bytes(job) as f32)
    };
    let mut due = freeze(store, metric)?;
    due.retain(|segment| is_stale(segment) || fullness(segment) < 0.5);
    due.sort_by_key(Segment::live_bytes);
    // A few new rows are not worth rewriting many old ones.
    let mut smaller: usize = due.iter().map(Segment::live_bytes).sum();
    let mut outweighs_the_rest = |segment: &mut Segment| {
        smaller -= segment.live_bytes();
        !is_stale(segment) && segment.live_bytes() > 4 * smaller
    };
    while due.pop_if(&mut outweighs_the_rest).is_some() {}

    let (mut batch, mut filled) = (Vec::new(), 0.0);
    while let Some(segment) = due.pop() {
        batch.push(segment);
        filled += fullness(&segment);
        if due.last().is_none_or(|next| filled + fullness(next) > 1.0) {
            if batch.len() > 1 || is_stale(&segment) {
                replace(store, &batch, merged(store, metric, &batch, job)?, pages(&batch))?;
            }
            (batch, filled) = (Vec::new(), 0.0);
        }
    }
    Ok(())
}
