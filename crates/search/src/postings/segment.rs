//! Some rows and their posting lists, on adjacent pages that are written once.

use super::records::{self, BROKEN, Splitter, UNIT};
use crate::codec::Metric;
use crate::rows::Row;
use crate::store::{BODY_BYTES, Extent, Store};
use crate::{Error, Result, sparse};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// A row's number fits in half a posting, and the rows' scores in the CPU's cache.
pub const MOST_ROWS: usize = u16::MAX as usize;
const SIGN: u32 = 1 << 31;

/// The parts of a segment, in their order.
#[derive(Clone, Copy)]
pub enum Part {
    Records,
    /// A hash table of [`Term`], sorted by key.
    Terms,
    /// Where each record starts, and the last ends, in [`UNIT`]s.
    Starts,
    /// Each row's [`length`], for the metrics that need it.
    Lengths,
    /// Each term's postings with positive values, and then those with negative ones, the largest first.
    Lists,
}

/// A dimension's hash. No two have the same.
#[inline]
pub fn key(index: u32) -> u32 {
    let mixed = index.wrapping_mul(0x9e37_79b1);
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b)
}

/// The nearest float, away from zero, that has the row's number for its low half.
#[inline]
pub fn posting(row: u16, value: f32) -> u32 {
    (value.to_bits() + (u16::MAX - row) as u32) & !(u16::MAX as u32) | row as u32
}

#[inline]
pub fn magnitude(posting: u32) -> f32 {
    f32::from_bits(posting & !SIGN)
}

/// Turns a posting into a number that sorts as [`Part::Lists`] does, and back.
#[inline]
pub fn rank(posting: u32) -> u32 {
    posting ^ !SIGN
}

/// What a row adds to its score against any query, where that differs from row to row.
pub fn length(metric: Metric, row: Row) -> Option<f32> {
    match metric {
        Metric::L2 => Some(row.norm_squared),
        Metric::L1 => Some(sparse::entries(row).1.iter().map(|value| value.abs() as f64).sum::<f64>() as f32),
        _ => None,
    }
}

/// A dimension's two lists. An empty place in the table is all zeros.
#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Term {
    pub key: u32,
    /// In postings.
    pub start: u32,
    pub counts: [u16; 2],
    /// The high half of each list's first posting.
    pub tops: [u16; 2],
}

impl Term {
    /// Describes `postings`, which are in their order.
    pub fn of(key: u32, start: usize, postings: &[u32]) -> Term {
        let lists: [&[u32]; 2] = postings.split_at(postings.partition_point(|each| each & SIGN == 0)).into();
        let tops = lists.map(|list| list.first().map_or(0, |first| (first >> 16) as u16));
        Term { key, start: start as u32, counts: lists.map(|list| list.len() as u16), tops }
    }

    pub fn len(&self) -> usize {
        self.counts[0] as usize + self.counts[1] as usize
    }

    /// The first place where a key may be, in a table with this many `homes`.
    #[inline]
    pub fn home(key: u32, homes: u32) -> usize {
        ((key as u64 * homes as u64) >> 32) as usize
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Segment {
    pub extent: Extent,
    pub rows: u32,
    /// As of the last VACUUM that got through it.
    pub dead: u32,
    pub homes: u32,
    /// Where each [`Part`] starts, and the last ends.
    pub bounds: [u32; 6],
}

impl Segment {
    /// Its length in the directory.
    pub const BYTES: usize = 52;

    pub fn is_sound(&self) -> bool {
        let (rows, bounds) = (self.rows as usize, self.bounds);
        (self.dead <= self.rows && (1..=MOST_ROWS).contains(&rows))
            && (bounds[0] == 0 && bounds.is_sorted() && bounds[5] as usize == self.extent.len)
            && bounds.iter().all(|bound| (*bound as usize).is_multiple_of(UNIT))
            && self.part(Part::Starts).len() == (4 * rows + 4).next_multiple_of(UNIT)
            && [0, (4 * rows).next_multiple_of(UNIT)].contains(&self.part(Part::Lengths).len())
    }

    pub fn live(&self) -> usize {
        (self.rows - self.dead) as usize
    }

    /// About how many bytes the live rows' records have.
    pub fn live_bytes(&self) -> usize {
        self.part(Part::Records).len() * self.live() / self.rows as usize
    }

    #[inline]
    pub fn part(&self, part: Part) -> Range<usize> {
        self.bounds[part as usize] as usize..self.bounds[part as usize + 1] as usize
    }

    /// Starts loading some bytes of a part, as far as they are on one page.
    #[inline]
    pub fn foresee(&self, store: &dyn Store, part: Part, bytes: Range<usize>) {
        let (block, start) = self.extent.locate(self.part(part).start + bytes.start);
        store.foresee(block, start..BODY_BYTES.min(start + bytes.len()));
    }

    /// Shows `visit` a part's items from `first` to the end of their page, or of the part.
    #[inline]
    pub fn read<T: FromBytes + Immutable, R>(
        &self,
        store: &dyn Store,
        part: Part,
        first: usize,
        visit: impl FnOnce(&[T]) -> R,
    ) -> Result<R> {
        let offset = self.part(part).start + first * size_of::<T>();
        let (block, start) = self.extent.locate(offset);
        let end = BODY_BYTES.min(start + self.part(part).end.saturating_sub(offset));
        store.read(block, self.extent.tag, |page| {
            let bytes = page.bytes().get(start..end).filter(|bytes| !bytes.is_empty());
            let items = bytes.and_then(|bytes| <[T]>::ref_from_bytes(bytes).ok());
            items.map(visit).ok_or(Error::Damaged(block, "it is shorter than its owner says"))
        })
    }

    /// Appends some of a part's items to `items`.
    pub fn copy<T: FromBytes + Immutable + Copy>(
        &self,
        store: &dyn Store,
        part: Part,
        mut wanted: Range<usize>,
        items: &mut Vec<T>,
    ) -> Result<()> {
        while !wanted.is_empty() {
            let first = wanted.start;
            self.read(store, part, first, |found: &[T]| {
                let found = &found[..found.len().min(wanted.len())];
                items.extend_from_slice(found);
                wanted.start += found.len();
            })?;
        }
        Ok(())
    }

    pub fn places(&self) -> usize {
        self.part(Part::Terms).len() / size_of::<Term>()
    }

    #[inline]
    pub fn term(&self, store: &dyn Store, key: u32) -> Result<Option<Term>> {
        let mut place = Term::home(key, self.homes);
        while place < self.places() {
            let (last, seen) = self.read(store, Part::Terms, place, |terms: &[Term]| {
                (terms.iter().find(|term| term.key >= key || term.len() == 0).copied(), terms.len())
            })?;
            if let Some(last) = last {
                return Ok(Some(last).filter(|term| term.key == key));
            }
            place += seen;
        }
        Ok(None)
    }

    /// Where in [`Part::Records`] a row is.
    pub fn locate(&self, store: &dyn Store, row: usize) -> Result<Range<usize>> {
        let (start, end) =
            self.read(store, Part::Starts, row, |starts: &[u32]| (starts[0], starts.get(1).copied()))?;
        let end = end.map_or_else(|| self.read(store, Part::Starts, row + 1, |rest: &[u32]| rest[0]), Ok)?;
        let bytes = start as usize * UNIT..end as usize * UNIT;
        Some(bytes)
            .filter(|bytes| records::is_sound(bytes.len()))
            .ok_or(Error::Damaged(self.extent.first, BROKEN))
    }

    /// Copies the record at `bytes`.
    pub fn fetch(&self, store: &dyn Store, bytes: Range<usize>, record: &mut Vec<u8>) -> Result<()> {
        record.clear();
        self.copy(store, Part::Records, bytes, record)?;
        let is_whole = records::length(record) == Some(record.len());
        is_whole.then_some(()).ok_or(Error::Damaged(self.extent.first, BROKEN))
    }

    /// Dead ones too. No page is locked meanwhile.
    pub fn for_each_record(
        &self,
        store: &dyn Store,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut splitter, mut piece) = (Splitter::default(), Vec::new());
        for bytes in crate::spool::ranges(self.part(Part::Records).end, BODY_BYTES) {
            let block = self.extent.locate(bytes.start).0;
            piece.clear();
            self.copy(store, Part::Records, bytes, &mut piece)?;
            store.foresee(block.saturating_add(1), 0..0);
            splitter.feed(&piece, block, &mut visit)?;
        }
        splitter.finish(self.extent.first)
    }
}
