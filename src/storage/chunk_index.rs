//! Finds a value's chunks in a TOAST table's btree, reading its pages ourselves.
//!
//! PostgreSQL's look-up waits for memory some fifteen times, which is a quarter of a search on wide vectors. But
//! identifiers are given out in turn, so interpolation finds an entry almost at once. The outcome is only a guess:
//! each chunk's own row says what it is, and on anything unusual PostgreSQL's code takes over.

use super::heap_page::HeapPage;
use super::pins::Pins;
use super::tid_of;
use pgrx::pg_sys::{self, IndexTupleData};
use std::ops::Range;
use std::ptr::null_mut;
use vector_ann_kernels::prefetch_address;
use vector_ann_search::Tid;

/// As the number of a sibling or of the root, it stands for none.
const META_PAGE: u32 = 0;
/// `btm_root`, the third word after the page's header.
const ROOT_AT: usize = size_of::<pg_sys::PageHeaderData>() + 8;
const TRAILER_AT: usize = pg_sys::BLCKSZ as usize - size_of::<Trailer>();
/// `BTP_DELETED`, `BTP_META` and `BTP_HALF_DEAD`.
const HAS_NO_ENTRIES: u16 = 0b1_1100;
/// Far more than the levels of any tree. It ends a loop of damaged pages.
const MOST_DETOURS: usize = 32;

/// `BTPageOpaqueData`, at the end of every page.
#[repr(C)]
struct Trailer {
    _left: u32,
    right: u32,
    level: u32,
    flags: u16,
    _cycle: u16,
}

/// A page, and the identifiers that it lies between, where those are known.
#[derive(Clone, Copy, Default)]
struct Stop {
    block: u32,
    low: Option<u32>,
    high: Option<u32>,
}

pub struct ChunkIndex {
    pins: Pins,
    root: u32,
    /// Rows that are read in the table's order have their values in the index's order.
    last_leaf: Stop,
}

impl ChunkIndex {
    /// # Safety
    /// `index` is a TOAST table's, and stays open and locked for as long as the result is used.
    pub unsafe fn new(index: pg_sys::Relation) -> ChunkIndex {
        // SAFETY: the caller's promise.
        ChunkIndex { pins: unsafe { Pins::new(index) }, root: META_PAGE, last_leaf: Stop::default() }
    }

    fn read<T>(&self, block: u32, read: impl FnOnce(*const u8) -> T) -> T {
        self.pins.foresee(block).into_iter().for_each(|page| prefetch_address(page.wrapping_add(TRAILER_AT)));
        let buffer = self.pins.pin(block, null_mut());
        // SAFETY: the buffer is pinned.
        unsafe {
            pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
            let outcome = read(pg_sys::BufferGetPage(buffer).cast());
            pg_sys::UnlockReleaseBuffer(buffer);
            outcome
        }
    }

    /// Fills `chunks` with the rows of the first `count` entries for `value`.
    pub fn find(&mut self, value: u32, count: usize, chunks: &mut Vec<Tid>) -> Option<()> {
        chunks.clear();
        chunks.try_reserve(count).ok()?;
        if self.root == META_PAGE {
            // SAFETY: the word lies in the page. A root that has split since still leads everywhere, to its right.
            self.root = self.read(META_PAGE, |page| unsafe { page.add(ROOT_AT).cast::<u32>().read() });
        }
        let Stop { low, high, .. } = self.last_leaf;
        let is_near = low.is_some_and(|low| low < value) && high.is_some_and(|high| value < high);
        let mut stop =
            if is_near { self.last_leaf } else { Stop { block: self.root, low: None, high: None } };
        for _ in 0..MOST_DETOURS + count {
            // SAFETY: the page is one of the index's, and locked.
            let next = self.read(stop.block, |page| unsafe { step(page, stop, value, count, chunks) })?;
            if chunks.len() == count {
                self.last_leaf = stop;
                return Some(());
            }
            stop = Some(next).filter(|next| next.block != META_PAGE)?;
        }
        None
    }
}

/// Takes what a leaf has of the value's chunks, and says where to go next.
///
/// # Safety
/// `start` is a locked page of a TOAST table's index.
unsafe fn step(
    start: *const u8,
    stop: Stop,
    value: u32,
    count: usize,
    chunks: &mut Vec<Tid>,
) -> Option<Stop> {
    // SAFETY: the caller's promise.
    let (page, trailer) = unsafe { (HeapPage::new(start), &*start.add(TRAILER_AT).cast::<Trailer>()) };
    if trailer.flags & HAS_NO_ENTRIES != 0 {
        return None;
    }
    // SAFETY: an entry is a header and then, if it is long enough, an identifier.
    let entry = |place: u16| unsafe {
        let entry = page.version(Tid::new(stop.block, place)).filter(|_| place <= page.last_place())?;
        let header = entry.start.cast::<IndexTupleData>();
        let has_key = entry.len as usize > size_of::<IndexTupleData>();
        Some((tid_of((*header).t_tid), has_key.then(|| header.add(1).cast::<u32>().read()), (*header).t_info))
    };
    let key = |place| entry(place)?.1;
    // A page with a right sibling starts with its upper bound, and an inner page's first child has no key.
    let (first, end) = (1 + u16::from(trailer.right != META_PAGE), page.last_place() + 1);
    let keyed = first + u16::from(trailer.level > 0)..end;
    let bounds = || Some((stop.low.or_else(|| key(keyed.start))?, stop.high.or_else(|| key(end - 1))?));
    let found = if keyed.is_empty() { end } else { first_not_below(value, keyed.clone(), bounds()?, key)? };
    let right = || Some(Stop { block: trailer.right, low: Some(key(1)?), high: None });
    if trailer.level > 0 {
        let bound = if found < end { key(found) } else { (first > 1).then(|| key(1)).flatten() };
        if found == end && bound.is_some_and(|bound| bound < value) {
            return right();
        }
        let (child, low, _) = entry(Some(found - 1).filter(|place| *place >= first)?)?;
        return Some(Stop { block: child.page(), low: low.or(stop.low), high: bound });
    }
    for place in (found..end).take(count - chunks.len()) {
        // That bit marks an entry that stands for several rows.
        let is_plain = |info: u16| info as u32 & pg_sys::INDEX_AM_RESERVED_BIT == 0;
        chunks.push(entry(place).filter(|(_, key, info)| *key == Some(value) && is_plain(*info))?.0);
    }
    if chunks.len() == count { Some(stop) } else { right() }
}

/// The first of `places` whose key is `value` or more, or their end. It starts where evenly spread keys would have it.
fn first_not_below(
    value: u32,
    mut places: Range<u16>,
    (low, high): (u32, u32),
    key: impl Fn(u16) -> Option<u32>,
) -> Option<u16> {
    let share =
        places.len() as u64 * value.saturating_sub(low) as u64 / (high.saturating_sub(low) as u64 + 1);
    let (mut place, mut stride) = (places.start + share.min(places.len() as u64 - 1) as u16, 1u16);
    while !places.is_empty() {
        if !places.contains(&place) {
            place = places.start.midpoint(places.end - 1);
        }
        if key(place)? < value {
            (places.start, place) = (place + 1, place.saturating_add(stride));
        } else {
            (places.end, place) = (place, place.saturating_sub(stride));
        }
        stride = stride.saturating_mul(2);
    }
    Some(places.start)
}
