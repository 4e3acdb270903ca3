//! Looks for damage: in the pages themselves, and against the table's rows. It changes and blocks nothing.

use super::{Bag, BagRows, Index, Retries};
use crate::error::{filled, push};
use crate::rows::Row;
use crate::space::Space;
use crate::store::allocator::Usage;
use crate::store::{Block, Store, fixed};
use crate::{Error, Result, Tid, Value, sparse};
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

/// Writers make a sound index seem faulty for a moment, so a fault counts once this many passes have met it.
const PASSES: usize = 3;
/// Sorting them answers no cancel, so it must be brief.
const MOST_ENTRIES: usize = 8_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Page(Block, &'static str),
    Row(Tid, &'static str),
}

impl Fault {
    /// Fails for an error that is not about damage.
    pub fn of(error: Error) -> Result<Fault> {
        Ok(match error {
            Error::Damaged(block, cause) => Fault::Page(block, cause),
            Error::Reused(block) => Fault::Page(block, "it does not belong to what points at it"),
            Error::Foreign => Fault::Page(fixed::META, "it is not the first page of a vector_ann index"),
            Error::Version(_) => Fault::Page(fixed::META, "it has an unknown format version"),
            other => return Err(other),
        })
    }
}

/// One pass over the pages.
#[derive(Default)]
pub struct Audit {
    faults: BTreeSet<Fault>,
    claimed: Vec<Range<Block>>,
}

impl Audit {
    pub fn require(&mut self, holds: bool, block: Block, problem: &'static str) {
        if !holds {
            self.faults.insert(Fault::Page(block, problem));
        }
    }

    /// Notes the damage that stops one part of the check, so that the others can go on.
    pub fn attempt(&mut self, part: impl FnOnce(&mut Audit) -> Result<()>) -> Result<()> {
        part(self).or_else(|error| Fault::of(error).map(|fault| _ = self.faults.insert(fault)))
    }

    /// Says that pages are in use. None may be claimed twice.
    pub fn claim(&mut self, blocks: Range<Block>) -> Result<()> {
        push(&mut self.claimed, blocks)
    }

    fn run(&mut self, store: Rc<dyn Store>) -> Result<()> {
        let (index, store) = (Index::open(store.clone())?, &*store);
        let before = Usage::read(store)?;
        self.claim(0..fixed::COUNT)?;
        index.meta.frame.iter().try_for_each(|extent| self.claim(extent.blocks()))?;
        for chain in Bag::ALL.map(Bag::chain) {
            self.attempt(|audit| chain.check(store, audit))?;
        }
        if let Some(codec) = index.codec() {
            self.attempt(|audit| index.method().check(store, codec, audit))?;
        }

        // A page that was handed out or freed meanwhile is free in only one of the two.
        let after = Usage::read(store)?;
        let mut is_used = filled(false, store.page_count() as usize)?;
        for blocks in std::mem::take(&mut self.claimed) {
            for (block, is_used) in blocks.clone().zip(is_used.iter_mut().skip(blocks.start as usize)) {
                self.require(!std::mem::replace(is_used, true), block, "two parts of the index use it");
                self.require(
                    !before.is_free(block) || !after.is_free(block),
                    block,
                    "it is both used and free",
                );
            }
        }
        Ok(())
    }
}

/// The faults in an index's own pages.
pub fn check_pages(store: Rc<dyn Store>) -> Result<BTreeSet<Fault>> {
    let pass = || {
        let mut audit = Audit::default();
        audit.attempt(|audit| audit.run(store.clone())).map(|()| audit.faults)
    };
    let mut faults = pass()?;
    for _ in 1..PASSES {
        if !faults.is_empty() {
            faults = &faults & &pass()?;
        }
    }
    Ok(faults)
}

/// What is remembered of a row's entry. It allows for rounding, so it is not a hash.
#[derive(Clone, Copy)]
enum Print {
    Bag(Bag),
    Code {
        projection: f32,
        length: f32,
    },
    /// Of a row whose code is not kept.
    Length(f32),
}

impl Print {
    /// Also returns how far rounding may move its numbers.
    fn of(space: Space, row: Row) -> (Print, f32) {
        let sign = |at: usize| 1 - 2 * (at.count_ones() as i32 & 1);
        let sum =
            || row.code.iter().enumerate().map(|(at, value)| *value as i32 * sign(at)).sum::<i32>() as f32;
        let length = row.norm_squared.sqrt();
        if row.code.is_empty() {
            return (Print::Length(length), 0.0);
        }
        let (projection, slack) = match space {
            Space::Rotated | Space::Manhattan => {
                (row.scale * sum(), row.scale * (3 + row.code.len() / 256) as f32 + 1e-5)
            }
            Space::Hamming | Space::Jaccard => (sum(), 0.0),
            Space::SparseL2 | Space::SparseL1 | Space::SparseAngle => {
                let (indices, values) = sparse::entries(row);
                let signed = indices.iter().zip(values).map(|(at, value)| sign(*at as usize) as f32 * value);
                (signed.sum(), 1e-4 * length)
            }
        };
        (Print::Code { projection, length }, slack)
    }

    fn fits(self, (wanted, slack): (Print, f32)) -> bool {
        match (self, wanted) {
            (Print::Bag(bag), Print::Bag(wanted)) => bag == wanted,
            (
                Print::Code { projection, length },
                Print::Code { projection: wanted, length: wanted_length },
            ) => (projection - wanted).abs() <= slack && (length - wanted_length).abs() <= slack,
            (Print::Length(length), Print::Code { length: wanted, .. }) => {
                (length - wanted).abs() <= slack / 8.0
            }
            _ => false,
        }
    }
}

/// The index's entries for some of the table's pages, to compare with rows that were there before it was read.
pub struct Entries<'a> {
    index: &'a Index,
    pages: Range<u32>,
    sorted: Vec<(Tid, Print)>,
    record: Vec<u8>,
}

impl<'a> Entries<'a> {
    /// Starts at the table's page `first`, and takes as many pages as fit in `memory`.
    pub fn read(index: &'a Index, first: u32, memory: usize) -> Result<Entries<'a>> {
        let space = index.codec().map_or(Space::Rotated, |codec| codec.space());
        let most = (memory / 2 / size_of::<(Tid, Print)>()).clamp(1024, MOST_ENTRIES);
        let (pages, mut sorted) = Retries::default().run(index.store(), || {
            let (mut pages, mut entries) = (first..u32::MAX, Vec::new());
            let mut add = |tid: Tid, print: &dyn Fn() -> Print| {
                if entries.len() >= most && pages.len() > 1 {
                    let middle =
                        entries.select_nth_unstable_by_key(most * 3 / 4, |entry: &(Tid, _)| entry.0).1.0;
                    pages.end = middle.page().max(first + 1);
                    entries.retain(|entry| pages.contains(&entry.0.page()));
                }
                if pages.contains(&tid.page()) { push(&mut entries, (tid, print())) } else { Ok(()) }
            };
            for bag in Bag::ALL {
                let mut rows = BagRows::new(bag);
                while let Some(tid) = rows.next(index.store())? {
                    add(tid, &|| Print::Bag(bag))?;
                }
            }
            index.for_each_row(&mut |row| add(row.tid, &|| Print::of(space, row).0))?;
            Ok((pages, entries))
        })?;
        sorted.sort_unstable_by_key(|entry| entry.0);
        let record = vec![0; index.codec().map_or(0, |codec| codec.stride())];
        Ok(Entries { index, pages, sorted, record })
    }

    /// The first of the table's pages that is left for another round, if any is.
    pub fn rest(&self) -> Option<u32> {
        (self.pages.end < u32::MAX).then_some(self.pages.end)
    }

    /// The entries that point past the end of a table with this many pages.
    pub fn strays(&self, table_pages: u32) -> impl Iterator<Item = Fault> {
        let strays = self.sorted.iter().filter(move |(tid, _)| tid.page() >= table_pages || !tid.is_valid());
        strays.map(|(tid, _)| Fault::Row(*tid, "the index has it, but it lies outside the table"))
    }

    /// What is wrong with a row's entry. Rows of other rounds pass.
    pub fn compare(&mut self, tid: Tid, value: Option<&Value>) -> Option<Fault> {
        if !self.pages.contains(&tid.page()) {
            return None;
        }
        let rest = &self.sorted[self.sorted.partition_point(|entry| entry.0 < tid)..];
        let print = match rest {
            [_, (second, _), ..] if *second == tid => {
                return Some(Fault::Row(tid, "it is in the index twice"));
            }
            [(first, print), ..] if *first == tid => *print,
            _ => return Some(Fault::Row(tid, "it is missing from the index")),
        };
        let fits = match (value, self.index.codec()) {
            (None, _) => print.fits((Print::Bag(Bag::Null), 0.0)),
            (Some(value), Some(codec)) if codec.check(value).is_ok() => {
                print.fits(match codec.encode(tid, value, &mut self.record) {
                    Ok(()) => Print::of(codec.space(), Row::parse(&self.record)),
                    Err(reason) => (Print::Bag(Bag::Uncoded(reason)), 0.0),
                })
            }
            _ => false,
        };
        (!fits).then_some(Fault::Row(tid, "its entry does not match its value"))
    }
}
