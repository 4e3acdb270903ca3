//! Reads a table's rows into a slot: by an index's pointer, or all of them.

use pgrx::itemptr::{item_pointer_get_both, item_pointer_set_all};
use pgrx::pg_sys::{self, Buffer, ItemPointerData};
use std::ptr::null_mut;
use vector_ann_kernels::prefetch_span;
use vector_ann_search::Tid;

/// Rows are fetched this many at a time, so that their waits for memory overlap.
const WINDOW: usize = 16;
/// More than a page can hold.
const MAX_PAGE_ROWS: usize = pg_sys::BLCKSZ as usize / 16;

pub fn tid_of(pointer: ItemPointerData) -> Tid {
    let (page, place) = item_pointer_get_both(pointer);
    Tid::new(page, place)
}

pub fn item_pointer(tid: Tid) -> ItemPointerData {
    let mut pointer = ItemPointerData::default();
    item_pointer_set_all(&mut pointer, tid.page().min(super::LAST_BLOCK), tid.place());
    pointer
}

pub struct Heap {
    table: pg_sys::Relation,
    snapshot: pg_sys::Snapshot,
    pub slot: *mut pg_sys::TupleTableSlot,
    fetch: *mut pg_sys::IndexFetchTableData,
}

impl Heap {
    /// # Safety
    /// `slot` suits `table`. All three, and the current memory context, last until [`Heap::close`].
    pub unsafe fn new(
        table: pg_sys::Relation,
        snapshot: pg_sys::Snapshot,
        slot: *mut pg_sys::TupleTableSlot,
    ) -> Heap {
        // SAFETY: the caller's promise.
        Heap { table, snapshot, slot, fetch: unsafe { pg_sys::table_index_fetch_begin(table) } }
    }

    /// Whether its pages are those of PostgreSQL's own table method.
    ///
    /// # Safety
    /// `table` is open.
    pub unsafe fn is_standard(table: pg_sys::Relation) -> bool {
        // SAFETY: the caller's promise.
        unsafe { (*table).rd_tableam == pg_sys::GetHeapamTableAmRoutine() }
    }

    /// Loads the visible version of the row that an index points at, if there is one.
    pub fn fetch(&self, tid: Tid) -> bool {
        let (mut pointer, mut again) = (item_pointer(tid), false);
        // SAFETY: the promise made to `new`.
        unsafe {
            pg_sys::table_index_fetch_tuple(
                self.fetch,
                &mut pointer,
                self.snapshot,
                self.slot,
                &mut again,
                null_mut(),
            )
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
        for (window, tids) in tids.chunks(WINDOW).enumerate() {
            pg_sys::check_for_interrupts!();
            if tids.len() > 1 {
                self.warm(tids);
            }
            (0..tids.len())
                .filter(|at| self.fetch(tids[*at]))
                .try_for_each(|at| visit(window * WINDOW + at))?;
        }
        Ok(())
    }

    fn warm(&self, tids: &[Tid]) {
        let mut buffers = [0; WINDOW];
        // SAFETY: the table is open, and each buffer is pinned while its page is looked at.
        unsafe {
            if !Heap::is_standard(self.table) {
                return;
            }
            for (buffer, tid) in buffers.iter_mut().zip(tids) {
                *buffer = pg_sys::ReadBuffer(self.table, tid.page().min(super::LAST_BLOCK));
                prefetch_span(pg_sys::BufferGetPage(*buffer).cast(), 64);
            }
            for (buffer, tid) in buffers.iter().zip(tids) {
                prefetch_row(*buffer, tid.place(), usize::MAX);
                pg_sys::ReleaseBuffer(*buffer);
            }
        }
    }

    /// Calls `visit` for each visible row, once it is loaded. `row_bytes` says how much of a row it reads.
    pub fn scan<E>(&self, row_bytes: usize, mut visit: impl FnMut() -> Result<(), E>) -> Result<(), E> {
        // SAFETY: the promise made to `new`. A standard table's slot holds a pin on the row's page.
        unsafe {
            let scan = pg_sys::table_beginscan(self.table, self.snapshot, 0, null_mut());
            let (is_standard, mut page, mut outcome) = (Heap::is_standard(self.table), None, Ok(()));
            while outcome.is_ok()
                && pg_sys::table_scan_getnextslot(
                    scan,
                    pg_sys::ScanDirection::ForwardScanDirection,
                    self.slot,
                )
            {
                if is_standard && page.replace(self.loaded().page()) != page {
                    let buffer = (*self.slot.cast::<pg_sys::BufferHeapTupleTableSlot>()).buffer;
                    let rows = pg_sys::PageGetMaxOffsetNumber(pg_sys::BufferGetPage(buffer));
                    (self.loaded().place()..=rows).for_each(|place| prefetch_row(buffer, place, row_bytes));
                }
                outcome = visit();
            }
            pg_sys::table_endscan(scan);
            outcome
        }
    }

    /// Where indexes point for a row version: an update may have left them pointing at an earlier one.
    ///
    /// # Safety
    /// The table [is standard](Heap::is_standard), and the snapshot sees `version`.
    pub unsafe fn root_of(&self, version: Tid) -> Tid {
        // SAFETY: the caller's promise means that the row is on the page, which is pinned and locked.
        unsafe {
            let buffer = pg_sys::ReadBuffer(self.table, version.page());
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
    /// The table [is standard](Heap::is_standard), and a row is loaded.
    #[inline]
    pub unsafe fn loaded_root(&self) -> Tid {
        // SAFETY: the caller's promise. The flag is set when a version is made, and stays.
        unsafe {
            let header = (*(*self.slot.cast::<pg_sys::HeapTupleTableSlot>()).tuple).t_data;
            let is_root = (*header).t_infomask2 as u32 & pg_sys::HEAP_ONLY_TUPLE == 0;
            if is_root { self.loaded() } else { self.root_of(self.loaded()) }
        }
    }

    /// # Safety
    /// Nothing is fetched afterwards.
    pub unsafe fn close(&mut self) {
        // SAFETY: the promise made to `new`, and the caller's.
        unsafe { pg_sys::table_index_fetch_end(self.fetch) };
    }
}

/// # Safety
/// `buffer` is pinned, and holds a page of a standard table.
unsafe fn prefetch_row(buffer: Buffer, place: u16, most_bytes: usize) {
    // SAFETY: the item lies inside the page. Without a lock it may be stale, which only wastes a prefetch.
    unsafe {
        let page = pg_sys::BufferGetPage(buffer);
        let item = pg_sys::PageGetItemId(page, place.clamp(1, MAX_PAGE_ROWS as u16)).read_volatile();
        prefetch_span(
            page.wrapping_add(item.lp_off() as usize).cast(),
            most_bytes.min(item.lp_len() as usize),
        );
    }
}
