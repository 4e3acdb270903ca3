//! Reads a table's rows into a slot, by an index's pointers.
//!
//! It takes the steps of PostgreSQL's heap scans, with PostgreSQL's visibility tests. What it adds is
//! asking for pages and rows ahead of time, since waiting for memory is most of what those scans do.

use super::pins::Pins;
use super::unguarded;
use pgrx::itemptr::{item_pointer_get_both, item_pointer_set_all};
use pgrx::pg_sys::{self, ItemIdData, ItemPointerData};
use std::ptr::null_mut;
use vector_ann_kernels::prefetch_span;
use vector_ann_search::Tid;

/// How many rows are asked for before they are needed.
const ROWS_AHEAD: usize = 4;
/// More than a page can hold.
const MAX_PAGE_ROWS: usize = pg_sys::BLCKSZ as usize / 16;

pub fn tid_of(pointer: ItemPointerData) -> Tid {
    let (page, place) = item_pointer_get_both(pointer);
    Tid::new(page, place)
}

pub fn item_pointer(tid: Tid) -> ItemPointerData {
    let mut pointer = ItemPointerData::default();
    item_pointer_set_all(&mut pointer, tid.page(), tid.place());
    pointer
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
        if !tid.is_valid() {
            return false;
        }
        // SAFETY: the promise made to `new`. The page is locked for the test, and the slot takes over a new pin.
        // Inside the guard nothing panics or has to be dropped.
        unsafe {
            let held = Some((*self.heap_slot()).buffer)
                .filter(|held| *held != 0 && self.loaded().page() == tid.page());
            let buffer = held.unwrap_or_else(|| self.pins.pin(tid.page(), null_mut()));
            pg_sys::ffi::pg_guard_ffi_boundary(|| {
                let (mut pointer, mut row) = (item_pointer(tid), pg_sys::HeapTupleData::default());
                unguarded::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
                let is_visible = unguarded::heap_hot_search_buffer(
                    &mut pointer,
                    self.table,
                    buffer,
                    self.snapshot,
                    &mut row,
                    null_mut(),
                    true,
                );
                unguarded::LockBuffer(buffer, pg_sys::BUFFER_LOCK_UNLOCK as i32);
                let store = if held.is_some() {
                    unguarded::ExecStoreBufferHeapTuple
                } else {
                    unguarded::ExecStorePinnedBufferHeapTuple
                };
                if is_visible {
                    let stored = &raw mut (*self.heap_slot()).base.tupdata;
                    stored.write(pg_sys::HeapTupleData { t_self: pointer, ..row });
                    store(stored, self.slot, buffer);
                } else if held.is_none() {
                    unguarded::ReleaseBuffer(buffer);
                }
                is_visible
            })
        }
    }

    /// Loads the very version that was in the slot when [`Heap::loaded`] returned `tid`.
    pub fn fetch_again(&self, tid: Tid) -> bool {
        // SAFETY: the promise made to `new`.
        unsafe {
            pg_sys::table_tuple_fetch_row_version(
                self.table,
                &mut item_pointer(tid),
                self.snapshot,
                self.slot,
            )
        }
    }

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
        // A page's head must have arrived before the row's place in it can be read.
        for step in 0..tids.len() + 2 * ROWS_AHEAD {
            let behind = |rows: usize| step.checked_sub(rows).filter(|at| *at < tids.len());
            behind(0).and_then(|at| self.pins.foresee(tids[at].page()));
            if let Some(tid) = behind(ROWS_AHEAD).map(|at| tids[at]) {
                self.foresee_rows(tid.page(), tid.place()..=tid.place(), usize::MAX);
            }
            if let Some(at) = behind(2 * ROWS_AHEAD).filter(|at| self.fetch(tids[*at])) {
                visit(at)?;
            }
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
        // SAFETY: the reads stay inside a shared buffer. Whatever it holds, the worst is a useless prefetch.
        unsafe {
            let header = page.cast::<pg_sys::PageHeaderData>();
            let rows = ((&raw const (*header).pd_lower).read_volatile() as usize)
                .saturating_sub(size_of_val(&*header))
                / 4;
            for place in
                (*places.start()).max(1) as usize..=rows.min(MAX_PAGE_ROWS).min(*places.end() as usize)
            {
                let item = header.add(1).cast::<ItemIdData>().add(place - 1).read_volatile();
                prefetch_span(
                    page.wrapping_add(item.lp_off() as usize),
                    most_bytes.min(item.lp_len() as usize),
                );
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
            let row = page.add((*pg_sys::PageGetItemId(page, version.place())).lp_off() as usize);
            if (*row.cast::<pg_sys::HeapTupleHeaderData>()).t_infomask2 as u32 & pg_sys::HEAP_ONLY_TUPLE != 0
            {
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
        // SAFETY: the caller's promise. The flag is set when a version is made, and stays.
        unsafe {
            let header = (*(*self.slot.cast::<pg_sys::HeapTupleTableSlot>()).tuple).t_data;
            let is_root = (*header).t_infomask2 as u32 & pg_sys::HEAP_ONLY_TUPLE == 0;
            if is_root { self.loaded() } else { self.root_of(self.loaded()) }
        }
    }
}
