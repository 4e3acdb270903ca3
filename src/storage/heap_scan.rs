//! Reads all of a table's rows, a page at a time, as PostgreSQL's sequential scan does.

use super::Heap;
use super::heap_page::{HeapPage, MAX_PAGE_ROWS, Version};
use super::unguarded::{self, ExecStoreBufferHeapTuple, MemoryContextReset};
use pgrx::pg_sys::{self, Buffer, ExprContext, ExprState};
use std::ptr::null_mut;
use vector_ann_kernels::prefetch_span;
use vector_ann_search::Tid;

/// How many pages are asked for before they are needed.
const PAGES_AHEAD: u32 = 2;

/// Enough of a row for a filter on its first columns.
pub const FILTER_BYTES: usize = 64;

/// How much of each row a scan should ask for, if it reads the whole of those that pass.
pub fn row_bytes(passing_rows: f64, table_rows: f64) -> usize {
    if passing_rows > table_rows / 2.0 { usize::MAX } else { FILTER_BYTES }
}

impl Heap {
    /// Calls `visit` for each visible row that passes `filter`, once it is loaded. `row_bytes` says
    /// how much of a row is usually read.
    ///
    /// # Safety
    /// `filter` is null or compiled for this slot, to be evaluated in `context`.
    pub unsafe fn scan<E>(
        &self,
        filter: *mut ExprState,
        context: *mut ExprContext,
        row_bytes: usize,
        mut visit: impl FnMut() -> Result<(), E>,
    ) -> Result<(), E> {
        // SAFETY: the caller's promise, and that made to `new`. A page's rows stay where they are while it is pinned.
        unsafe {
            super::note_scan(self.table, self.snapshot);
            let pages = pg_sys::RelationGetNumberOfBlocksInFork(self.table, pg_sys::ForkNumber::MAIN_FORKNUM);
            // A large table goes through a small ring of buffers, so that it does not push out all else.
            let is_large = pages > pg_sys::NBuffers as u32 / 4;
            let ring = if is_large {
                pg_sys::GetAccessStrategy(pg_sys::BufferAccessStrategyType::BAS_BULKREAD)
            } else {
                null_mut()
            };
            let (mut rows, mut outcome) = (Vec::with_capacity(MAX_PAGE_ROWS), Ok(()));
            for block in 0..pages {
                pg_sys::check_for_interrupts!();
                self.pins
                    .foresee(block + 2 * PAGES_AHEAD)
                    .into_iter()
                    .for_each(|page| prefetch_span(page, 128));
                self.foresee_rows(block + PAGES_AHEAD, 1..=u16::MAX, row_bytes);
                let buffer = self.pins.pin(block, ring);
                self.visible_rows(buffer, block, &mut rows);
                self.filter(filter, context, buffer, &mut rows);
                outcome = rows.iter().try_for_each(|row| {
                    self.load(*row, buffer, |row| pg_sys::ExecStoreBufferHeapTuple(row, self.slot, buffer));
                    visit()
                });
                pg_sys::ReleaseBuffer(buffer);
                if outcome.is_err() {
                    break;
                }
            }
            pg_sys::FreeAccessStrategy(ring);
            outcome
        }
    }

    /// `rows` has room for a page's rows.
    unsafe fn visible_rows(&self, buffer: Buffer, block: u32, rows: &mut Vec<Version>) {
        rows.clear();
        // SAFETY: the buffer is pinned, and then locked. Inside the guard nothing panics or has to be dropped.
        unsafe {
            pg_sys::ffi::pg_guard_ffi_boundary(|| {
                unguarded::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
                let (page, table, snapshot) =
                    (HeapPage::new(pg_sys::BufferGetPage(buffer)), self.table, self.snapshot);
                rows.extend(
                    (1..page.last_place() + 1).filter_map(|place| page.version(Tid::new(block, place))),
                );
                // On a standby, a page can be marked before this snapshot may see all of it.
                let is_all_visible = page.is_all_visible() && !(*snapshot).takenDuringRecovery;
                let is_serializable = pg_sys::XactIsoLevel == pg_sys::XACT_SERIALIZABLE as i32;
                let mut row = pg_sys::HeapTupleData { t_tableOid: (*table).rd_id, ..Default::default() };
                let is_visible = |version: &Version| {
                    version.fill(&mut row);
                    let is_visible =
                        is_all_visible || unguarded::HeapTupleSatisfiesVisibility(&mut row, snapshot, buffer);
                    if is_serializable {
                        unguarded::HeapCheckForSerializableConflictOut(
                            is_visible, table, &mut row, buffer, snapshot,
                        );
                    }
                    is_visible
                };
                if is_serializable || !is_all_visible {
                    keep_in_place(rows, is_visible);
                }
                unguarded::LockBuffer(buffer, pg_sys::BUFFER_LOCK_UNLOCK as i32);
            })
        }
    }

    /// Keeps the `rows` that pass. It is one guarded call for the page, since a guard costs as much as a test.
    unsafe fn filter(
        &self,
        filter: *mut ExprState,
        context: *mut ExprContext,
        buffer: Buffer,
        rows: &mut Vec<Version>,
    ) {
        // SAFETY: as in `scan`. Inside the guard nothing panics or has to be dropped.
        unsafe {
            (*context).ecxt_scantuple = self.slot;
            if filter.is_null() {
                return;
            }
            let (memory, tested) = ((*context).ecxt_per_tuple_memory, rows.len());
            let _context = crate::nodes::in_context(memory);
            pg_sys::ffi::pg_guard_ffi_boundary(|| {
                keep_in_place(rows, |row| {
                    if !(*memory).isReset {
                        MemoryContextReset(memory);
                    }
                    self.load(*row, buffer, |row| ExecStoreBufferHeapTuple(row, self.slot, buffer));
                    (*filter).evalfunc.is_some_and(|test| test(filter, context, &mut false).value() != 0)
                })
            });
            if let Some(counts) = (*filter).parent.as_ref().and_then(|node| node.instrument.as_mut()) {
                counts.nfiltered1 += (tested - rows.len()) as f64;
            }
        }
    }

    /// `store` is `ExecStoreBufferHeapTuple`, guarded or not.
    #[inline]
    unsafe fn load<T>(&self, version: Version, buffer: Buffer, store: impl FnOnce(pg_sys::HeapTuple) -> T) {
        // SAFETY: `version` lies in `buffer`, which is pinned.
        unsafe {
            if self.holds(buffer) {
                return self.load_neighbour(version);
            }
            let row = &mut (*self.heap_slot()).base.tupdata;
            version.fill(row);
            row.t_tableOid = (*self.table).rd_id;
            store(row);
        }
    }
}

/// As `Vec::retain`, but with nothing to drop if PostgreSQL jumps out of `keep`.
#[inline]
fn keep_in_place(rows: &mut Vec<Version>, mut keep: impl FnMut(&Version) -> bool) {
    let (all, mut kept) = (rows.as_mut_slice(), 0);
    for at in 0..all.len() {
        let row = all[at];
        if keep(&row) {
            all[kept] = row;
            kept += 1;
        }
    }
    rows.truncate(kept);
}
