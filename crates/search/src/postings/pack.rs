//! Turns rows into segments, within the job's memory.

use super::records::UNIT;
use super::segment::{self, MOST_ROWS, Segment, Term};
use crate::codec::Metric;
use crate::job::Job;
use crate::rows::Row;
use crate::spool::{Grouped, Spool};
use crate::store::{BODY_BYTES, Extent, Page, Store, allocator};
use crate::{Error, Result, sparse};
use zerocopy::{FromBytes, IntoBytes};

/// The most bytes of records in a segment. A sort in little memory could not keep track of more.
pub fn most_bytes(job: &Job) -> usize {
    job.memory.saturating_mul(16).min(128 << 20)
}

pub struct Packer<'a> {
    store: &'a dyn Store,
    metric: Metric,
    job: &'a Job<'a>,
    open: Draft<'a>,
    segments: Vec<Segment>,
}

/// The rows of the next segment.
struct Draft<'a> {
    records: Spool<'a>,
    starts: Vec<u32>,
    lengths: Vec<f32>,
    /// A term's key above a posting's rank.
    entries: Spool<'a>,
}

impl<'a> Packer<'a> {
    pub fn new(store: &'a dyn Store, metric: Metric, job: &'a Job<'a>) -> Packer<'a> {
        Packer { store, metric, job, open: Draft::new(job), segments: Vec::new() }
    }

    /// Leaves out a dead row.
    pub fn add(&mut self, record: &[u8]) -> Result<()> {
        let Some(row) = Row::live(record, record.len()).next() else { return Ok(()) };
        let (open, (indices, values)) = (&mut self.open, sparse::entries(row));
        if !indices.is_sorted_by(|a, b| a < b) || !values.iter().all(|value| value.is_finite()) {
            return Err(Error::Damaged(crate::store::fixed::ROOT, "one of its rows is not a sparse vector"));
        }
        for (index, value) in indices.iter().zip(values) {
            let rank = segment::rank(segment::posting(open.starts.len() as u16, *value));
            open.entries.extend(((segment::key(*index) as u64) << 32 | rank as u64).as_bytes())?;
        }
        open.starts.push(open.records.len() as u32);
        open.lengths.extend(segment::length(self.metric, row));
        open.records.extend(record)?;
        if open.starts.len() == MOST_ROWS || open.records.len() * UNIT >= most_bytes(self.job) {
            self.close()?;
        }
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        let draft = std::mem::replace(&mut self.open, Draft::new(self.job));
        if !draft.starts.is_empty() {
            self.segments.push(draft.write(self.store, self.job)?);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<Segment>> {
        self.close().map(|()| self.segments)
    }
}

impl<'a> Draft<'a> {
    fn new(job: &Job<'a>) -> Draft<'a> {
        let [records, entries] = [UNIT, 8].map(|stride| Spool::new(job.host, stride, job.memory / 8));
        Draft { records, starts: Vec::new(), lengths: Vec::new(), entries }
    }

    fn write(mut self, store: &dyn Store, job: &Job<'a>) -> Result<Segment> {
        let rows = self.starts.len() as u32;
        let (terms, lists) = sort(self.entries, job)?;
        let homes = (terms.len() + terms.len() / 2) as u32;
        let whole = |bytes: &[u8]| {
            let mut spool = Spool::new(job.host, 4, usize::MAX);
            spool.extend(bytes).map(|()| spool)
        };
        self.starts.push(self.records.len() as u32);
        let (starts, lengths) = (whole(self.starts.as_bytes())?, whole(self.lengths.as_bytes())?);
        let parts = [self.records, table(&terms, homes, job)?, starts, lengths, lists];
        let mut bounds = [0; 6];
        for (at, part) in parts.iter().enumerate() {
            bounds[at + 1] = bounds[at] + (part.len() * part.stride()).next_multiple_of(UNIT) as u32;
        }
        Ok(Segment { extent: write_parts(store, &parts, bounds[5] as usize)?, rows, dead: 0, homes, bounds })
    }
}

/// Returns the terms, in the order of their keys, and their lists.
fn sort<'a>(entries: Spool<'a>, job: &Job<'a>) -> Result<(Spool<'a>, Spool<'a>)> {
    let words =
        |bytes: &[u8]| -> Vec<u64> { bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect() };
    let key = |entry: &u64| (entry >> 32) as u32;
    let run_bytes = (job.memory / 16).clamp(1 << 16, 1 << 20);
    let groups = (8 * entries.len()).div_ceil(run_bytes).max(1);
    let entries = Grouped::new(entries, groups, run_bytes, job, |run| {
        Ok(words(run).iter().map(|entry| Term::home(key(entry), groups as u32) as u32).collect())
    })?;
    let mut terms = Spool::new(job.host, size_of::<Term>(), job.memory / 32);
    let (mut lists, mut group) = (Spool::new(job.host, 4, job.memory / 16), Vec::new());
    for at in 0..groups {
        job.host.poll();
        group.clear();
        entries.read(at, |piece| {
            group.try_reserve(piece.len() / 8)?;
            group.extend(words(piece));
            Ok(())
        })?;
        group.sort_unstable();
        for same in group.chunk_by(|a, b| key(a) == key(b)) {
            let postings: Vec<u32> = same.iter().map(|entry| segment::rank(*entry as u32)).collect();
            terms.extend(Term::of(key(&same[0]), lists.len(), &postings).as_bytes())?;
            lists.extend(postings.as_bytes())?;
        }
    }
    Ok((terms, lists))
}

/// Puts each term at its home, or at the first free place after it.
fn table<'a>(terms: &Spool, homes: u32, job: &Job<'a>) -> Result<Spool<'a>> {
    let mut table = Spool::new(job.host, size_of::<Term>(), job.memory / 32);
    for range in terms.ranges(1 << 16) {
        job.host.poll();
        for bytes in terms.read(range)?.chunks_exact(size_of::<Term>()) {
            let home = Term::home(Term::read_from_bytes(bytes).expect("a whole term").key, homes);
            (table.len()..home).try_for_each(|_| table.extend(Term::default().as_bytes()))?;
            table.extend(bytes)?;
        }
    }
    Ok(table)
}

/// Writes the parts end to end, each padded to whole units, which makes `len` bytes.
fn write_parts(store: &dyn Store, parts: &[Spool], len: usize) -> Result<Extent> {
    let (first, tag) = allocator::allocate(store, len.div_ceil(BODY_BYTES) as u32)?;
    let (mut block, mut page) = (first, Page::new(tag, &[]));
    let mut append = |mut bytes: &[u8]| {
        while !bytes.is_empty() {
            if page.room() == 0 {
                store.put(block, &page);
                (block, page.used) = (block + 1, 0);
            }
            let fitting;
            (fitting, bytes) = bytes.split_at(page.room().min(bytes.len()));
            page.append(fitting);
        }
    };
    for part in parts {
        part.ranges(1 << 16).try_for_each(|range| part.read(range).map(|bytes| append(&bytes)))?;
        append(&[0; UNIT][..(part.len() * part.stride()).wrapping_neg() % UNIT]);
    }
    store.put(block, &page);
    Ok(Extent { first, tag, len })
}
