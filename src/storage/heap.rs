//! Reads a table's rows into a slot, by an index's pointers.
//!
//! It takes the steps of PostgreSQL's heap scans, with PostgreSQL's visibility tests. What it adds is
//! asking for pages and rows ahead of time, since waiting for memory is most of what those scans do.

use super::heap_page::{HeapPage, MAX_PAGE_ROWS, Version};
use super::pins::Pins;
use super::unguarded;
use pgrx::itemptr::{item_pointer_get_both, item_pointer_set_all};
use pgrx::pg_sys::{self, HeapTupleData, ItemPointerData};
use std::ptr::null_mut;
use vector_ann_kernels::{prefetch_span, set_bits};
use vector_ann_search::Tid;

/// How many rows are asked for before they are needed.
const ROWS_AHEAD: usize = 4;
/// The most rows of one page that are looked up under one lock.
const ROWS_TOGETHER: usize = 16;

#[inline]
pub fn tid_of(pointer: ItemPointerData) -> Tid {
    let (page, place) = item_pointer_get_both(pointer);
    Tid::new(page, place)
}

#[inline]
pub fn item_pointer(tid: Tid) -> ItemPointerData {
    let mut pointer = ItemPointerData::default();
    item_pointer_set_all(&mut pointer, tid.page(), tid.place());
    pointer
}

#[derive(Clone, Copy)]
enum Pointer {
    /// From an index, so to the first of a row's versions on the page.
    Indexed,
    /// To a version that has been loaded before.
    Loaded,
}

pub struct Heap {
    pub(super) table: pg_sys::Relation,
    pub(super) pins: Pins,
    pub(super) snapshot: pg_sys::Snapshot,
    pub slot: *mut pg_sys::TupleTableSlot,
}

impl Heap {
    /// # Safety
    /// `table` [is standard](Heap::is_standard) and `slot` suits it. All three outlast the result.
    pub unsafe fn new(
        table: pg_sys::Relation,
        snapshot: pg_sys::Snapshot,
        slot: *mut pg_sys::TupleTableSlot,
    ) -> Heap {
        // SAFETY: the caller's promise.
        Heap { table, pins: unsafe { Pins::new(table) }, snapshot, slot }
    }

    /// Whether its pages are those of PostgreSQL's own table method.
    ///
    /// # Safety
    /// `table` is open.
    pub unsafe fn is_standard(table: pg_sys::Relation) -> bool {
        // SAFETY: the caller's promise.
        unsafe { (*table).rd_tableam == pg_sys::GetHeapamTableAmRoutine() }
    }

    /// The same for a table that is not open.
    ///
    /// # Safety
    /// `table` is locked.
    pub unsafe fn is_standard_table(table: pg_sys::Oid) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let table = pg_sys::table_open(table, pg_sys::NoLock as i32);
            let is_standard = Heap::is_standard(table);
            pg_sys::table_close(table, pg_sys::NoLock as i32);
            is_standard
        }
    }

    pub(super) fn heap_slot(&self) -> *mut pg_sys::BufferHeapTupleTableSlot {
        self.slot.cast()
    }

    /// Loads the visible version of the row that an index points at, if there is one.
    pub fn fetch(&self, tid: Tid) -> bool {
        self.find_on_page(&[tid], Pointer::Indexed, &mut [HeapTupleData::default()]) != 0
    }

    /// Loads the very version that was in the slot when [`Heap::loaded`] returned `tid`.
    pub fn fetch_again(&self, tid: Tid) -> bool {
        self.find_on_page(&[tid], Pointer::Loaded, &mut [HeapTupleData::default()]) != 0
    }

    /// Fills `row`, and returns whether it is visible.
    ///
    /// # Safety
    /// `buffer` holds the row's page and is locked. The call is inside a guard.
    #[inline]
    unsafe fn find(
        &self,
        tid: Tid,
        pointer: Pointer,
        buffer: pg_sys::Buffer,
        row: &mut HeapTupleData,
    ) -> bool {
        let (table, snapshot) = (self.table, self.snapshot);
        // SAFETY: the caller's promise, and that made to `new`.
        unsafe {
            match pointer {
                Pointer::Indexed => {
                    let (mut place, search) = (item_pointer(tid), unguarded::heap_hot_search_buffer);
                    let is_visible = search(&mut place, table, buffer, snapshot, row, null_mut(), true);
                    row.t_self = place;
                    is_visible
                }
                Pointer::Loaded => {
                    HeapPage::new(pg_sys::BufferGetPage(buffer)).version(tid).is_some_and(|version| {
                        version.fill(row);
                        row.t_tableOid = (*table).rd_id;
                        unguarded::HeapTupleSatisfiesVisibility(row, snapshot, buffer)
                    })
                }
            }
        }
    }

    /// Fills `rows` with the visible versions of `tids`, which are on one page, under one lock. It returns a bit
    /// for each that has one, and loads the first, so that the slot's pin keeps them all where they are.
    #[inline]
    fn find_on_page(&self, tids: &[Tid], pointer: Pointer, rows: &mut [HeapTupleData]) -> u32 {
        if !tids.iter().any(|tid| tid.is_valid()) {
            return 0;
        }
        // SAFETY: the promise made to `new`. The page is locked for the tests, and the slot takes over a new pin.
        // Inside the guard nothing panics or has to be dropped.
        unsafe {
            let held = Some((*self.heap_slot()).buffer)
                .filter(|held| *held != 0 && self.loaded().page() == tids[0].page());
            let buffer = held.unwrap_or_else(|| self.pins.pin(tids[0].page(), null_mut()));
            pg_sys::ffi::pg_guard_ffi_boundary(|| {
                let mut visible = 0u32;
                unguarded::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
                for (at, (tid, row)) in tids.iter().zip(&mut *rows).enumerate() {
                    let is_visible = tid.is_valid() && self.find(*tid, pointer, buffer, row);
                    visible |= u32::from(is_visible) << at;
                }
                unguarded::LockBuffer(buffer, pg_sys::BUFFER_LOCK_UNLOCK as i32);
                let store = if held.is_some() {
                    unguarded::ExecStoreBufferHeapTuple
                } else {
                    unguarded::ExecStorePinnedBufferHeapTuple
                };
                match rows.get(visible.trailing_zeros() as usize) {
                    Some(first) => {
                        let stored = &raw mut (*self.heap_slot()).base.tupdata;
                        stored.write(*first);
                        store(stored, self.slot, buffer);
                    }
                    None if held.is_none() => unguarded::ReleaseBuffer(buffer),
                    None => {}
                }
                visible
            })
        }
    }

    /// Loads another row of the page that the slot holds, which is all that storing it would do.
    ///
    /// # Safety
    /// The slot holds a row that we loaded, and `version` lies in the same page.
    #[inline]
    pub(super) unsafe fn load_neighbour(&self, version: Version) {
        // SAFETY: the caller's promise.
        let slot = unsafe { &mut (*self.heap_slot()).base };
        version.fill(&mut slot.tupdata);
        (slot.base.tts_nvalid, slot.off, slot.base.tts_tid) = (0, 0, item_pointer(version.tid));
    }

    /// Whether the slot holds a row that we loaded from `buffer`.
    #[inline]
    pub(super) fn holds(&self, buffer: pg_sys::Buffer) -> bool {
        // SAFETY: the promise made to `new`.
        let slot = unsafe { &mut *self.heap_slot() };
        slot.buffer == buffer && slot.base.tuple == &raw mut slot.base.tupdata
    }

    #[inline]
    pub fn loaded(&self) -> Tid {
        // SAFETY: the promise made to `new`.
        tid_of(unsafe { (*self.slot).tts_tid })
    }

    /// Calls `visit` with the position of each of `tids` that is visible, once it is loaded.
    pub fn fetch_each<E>(
        &self,
        tids: &[Tid],
        mut visit: impl FnMut(usize) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut rows, mut start, mut pages_asked, mut rows_asked) =
            ([HeapTupleData::default(); ROWS_TOGETHER], 0, 0, 0);
        for run in tids.chunk_by(|a, b| a.page() == b.page()).flat_map(|page| page.chunks(ROWS_TOGETHER)) {
            // A page's head must have arrived before the row's place in it can be read.
            let ahead = |asked: &mut usize, rows: usize| {
                let end = tids.len().min(start + run.len() + rows);
                &tids[std::mem::replace(asked, end)..end]
            };
            ahead(&mut pages_asked, 2 * ROWS_AHEAD).iter().for_each(|tid| _ = self.pins.foresee(tid.page()));
            for tid in ahead(&mut rows_asked, ROWS_AHEAD) {
                self.foresee_rows(tid.page(), tid.place()..=tid.place(), usize::MAX);
            }
            let visible = self.find_on_page(run, Pointer::Indexed, &mut rows[..run.len()]);
            // SAFETY: the promise made to `new`.
            let buffer = unsafe { (*self.heap_slot()).buffer };
            for at in set_bits(visible) {
                if at > visible.trailing_zeros() as usize {
                    assert!(self.holds(buffer), "a visitor leaves the slot alone");
                    // SAFETY: the slot holds the run's page.
                    unsafe { self.load_neighbour(Version::of(&rows[at])) };
                }
                visit(start + at)?;
            }
            start += run.len();
            pg_sys::check_for_interrupts!();
        }
        Ok(())
    }

    /// Asks for the page of a row that will be fetched later, and for a row whose page was asked for before.
    #[inline]
    pub fn foresee(&self, later: Tid, sooner: Tid) {
        self.pins.foresee(later.page());
        self.foresee_rows(sooner.page(), sooner.place()..=sooner.place(), 128);
    }

    #[inline]
    pub(super) fn foresee_rows(&self, block: u32, places: std::ops::RangeInclusive<u16>, most_bytes: usize) {
        let Some(page) = self.pins.foresee(block) else { return };
        // SAFETY: it is a shared buffer. Whatever it holds, the worst is a useless prefetch.
        let page = unsafe { HeapPage::new(page) };
        for place in *places.start()..=page.last_place().min(*places.end()) {
            if let Some(row) = page.version(Tid::new(block, place)) {
                prefetch_span(row.start, most_bytes.min(row.len as usize));
            }
        }
    }

    /// Where indexes point for a row version: an update may have left them pointing at an earlier one.
    ///
    /// # Safety
    /// The snapshot sees `version`.
    pub unsafe fn root_of(&self, version: Tid) -> Tid {
        // SAFETY: the caller's promise means that the row is on the page, which is pinned and locked.
        unsafe {
            let buffer = self.pins.pin(version.page(), null_mut());
            pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
            let (page, mut root) = (pg_sys::BufferGetPage(buffer), version);
            if HeapPage::new(page).version(version).is_some_and(|version| version.is_heap_only()) {
                let mut roots = [0; MAX_PAGE_ROWS];
                pg_sys::heap_get_root_tuples(page, roots.as_mut_ptr());
                root = Tid::new(version.page(), roots[version.place() as usize - 1]);
            }
            pg_sys::UnlockReleaseBuffer(buffer);
            root
        }
    }

    /// Where indexes point for the row that is loaded.
    ///
    /// # Safety
    /// A row is loaded.
    #[inline]
    pub unsafe fn loaded_root(&self) -> Tid {
        // SAFETY: the caller's promise.
        unsafe {
            let version = Version::of(&*(*self.heap_slot()).base.tuple);
            if version.is_heap_only() { self.root_of(version.tid) } else { version.tid }
        }
    }
}
